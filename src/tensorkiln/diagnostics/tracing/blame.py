"""An interpreter that knows, for each bad tensor, the node at which the trouble began."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorkiln import ops
from tensorkiln.diagnostics.statistics import Summary
from tensorkiln.diagnostics.tracing import causes
from tensorkiln.diagnostics.tracing.causes import Blame
from tensorkiln.diagnostics.tracing.trace import Cause, Kind
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Interpreter, Node, Tensor
from tensorkiln.ops.control.if_loop import Loop

#: A mask may come out of these as plus infinity, and still be one.
_KEEP_MASKS = ("select", "minimum", "maximum", "negate", "subtract", "cast", "reduce")
_PRODUCTS = ("multiply", "divide", "matmul", "conv")


class Blamer(Interpreter):
    """A bad value that is masked or clipped away takes its blame with it, so it cannot hide a later fault."""

    def __init__(self) -> None:
        super().__init__()
        #: Every blame that a node's result has borne, in order.
        self.history: dict[Blame, None] = {}
        #: By name: the first fault that a tensor has borne, or else its excuse; and the names that were not all zeros.
        self.by_name: dict[str, Blame] = {}
        self.never_zeros: dict[str, bool] = {}
        self._blames: dict[Tensor, Blame | None] = {}
        #: For each branch or loop that is running: its node, and the blames that have entered or left its body.
        self._controls: list[tuple[Node, list[Blame | None]]] = []

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        _, passing = self._controls[-1]
        for tensor, array in zip(graph.inputs, inputs, strict=True):
            self._blames[tensor] = _inherited(Summary.of(array), passing)
        results = super().run(graph, inputs)
        passing += {self._blames[tensor] for tensor in graph.outputs}.difference(passing)
        return results

    def run_node(self, node: Node, inputs: Sequence[Array]) -> list[Array]:
        blames = [self._blame_on(tensor, array) for tensor, array in zip(node.inputs, inputs, strict=True)]
        self._controls.append((node, blames))
        results = super().run_node(node, inputs)
        self._controls.pop()
        for tensor, array in zip(node.outputs, results, strict=True):
            is_clean_view = isinstance(node.operator, ops.View) and not any(blames)
            blame = None if is_clean_view else self._judge(node, inputs, blames, tensor, array)
            self._blames[tensor] = blame = blame and self._placed(blame, node)
            if blame and not tensor.is_constant:
                self.history[blame] = None
                if tensor.name not in self.by_name or self.by_name[tensor.name].is_excused:
                    self.by_name[tensor.name] = blame
            if tensor.name and not tensor.is_constant:
                self.never_zeros[tensor.name] = self.never_zeros.get(tensor.name, True) and bool(array.any())
        return results

    def _blame_on(self, tensor: Tensor, array: Array) -> Blame | None:
        if tensor not in self._blames:
            self._blames[tensor] = None if tensor.node else causes.of_given(tensor, array, Cause.INPUT)
        return self._blames[tensor]

    def _judge(
        self, node: Node, operands: Sequence[Array], blames: list[Blame | None], tensor: Tensor, array: Array
    ) -> Blame | None:
        if not node.inputs and not node.operator.graphs:
            return causes.of_given(tensor, array, Cause.WEIGHT)
        result = Summary.of(array)
        inherited = _inherited(result, blames)
        if node.operator.graphs or (inherited and not inherited.is_excused):
            return inherited
        if result.is_finite:
            return causes.of_zeros(node, operands, array) if result.is_all_zeros else None
        if inherited and (verdict := _after_excuse(node, operands, inherited, result)):
            return verdict
        return causes.of_non_finite(node, operands, tensor.dtype, result)

    def _placed(self, blame: Blame, node: Node) -> Blame:
        only_passes_on = node.outputs[0].is_constant or isinstance(node.operator, ops.View) or node.operator.graphs
        if blame.node or not node.origins or (only_passes_on and blame.cause in (Cause.WEIGHT, Cause.INPUT)):
            return blame
        loops = [
            (control.origins[0], self.sizes[control.operator.iteration])
            for control, _ in self._controls
            if isinstance(control.operator, Loop) and control.origins
        ]
        return replace(blame, node=node.origins[0], loop=loops[-1] if loops else None)


def _inherited(result: Summary, blames: Iterable[Blame | None]) -> Blame | None:
    """A fault comes before an excuse. Zeros may come of an infinity, by a division."""
    if result.is_finite:
        fitting = [blame for blame in blames if blame and not blame.is_excused and result.is_all_zeros]
    else:
        fitting = [blame for blame in blames if blame and blame.kind is not Kind.ZEROS]
    return min(fitting, key=lambda blame: blame.is_excused, default=None)


def _after_excuse(node: Node, operands: Sequence[Array], excused: Blame, result: Summary) -> Blame | None:
    """What an excused infinity has led to. None if the node has overflowed by itself."""
    name = node.operator.name
    only_moves = isinstance(node.operator, ops.Map) and node.operator.moves_only
    if not result.nans and (not result.plus_infinities or only_moves or name.startswith(_KEEP_MASKS)):
        return excused
    reads_plus_infinity = any(Summary.of(array).plus_infinities for array in operands)
    if not result.nans and not reads_plus_infinity and name not in _PRODUCTS:
        return None
    if result.nans and excused.is_mask and not reads_plus_infinity:
        return causes.of_misused_mask(node, excused)
    return replace(excused, is_excused=False, is_mask=False)

"""Root-cause analysis by taint tracking: an interpreter that knows at which node, and why, each bad tensor began."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln import ops
from tensorkiln.diagnostics.statistics import Summary, is_float, upcast
from tensorkiln.diagnostics.tracing.trace import MIN_COLLAPSED, MIN_DEAD, Cause, Kind
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Graph, Interpreter, Node, Tensor
from tensorkiln.ops.control.if_loop import Loop

#: What each operation does wrong if it gives NaN, and if it gives infinity though nothing overflows.
_DOMAINS = {
    "log": ("takes the logarithm of a negative number", "takes the logarithm of zero"),
    "log1p": ("takes the logarithm of a negative number", "takes the logarithm of zero"),
    "sqrt": ("takes the square root of a negative number", ""),
    "divide": ("divides zero by zero", "divides by zero"),
    "fmod": ("divides by zero", ""),
    "remainder": ("divides by zero", ""),
    "power": ("raises a negative number to a fractional power", "raises zero to a negative power"),
    "asin": ("takes the arcsine of a number beyond 1", ""),
    "acos": ("takes the arccosine of a number beyond 1", ""),
    "acosh": ("takes the inverse hyperbolic cosine of a number below 1", ""),
    "atanh": ("takes the inverse hyperbolic tangent of a number beyond 1", "takes the inverse hyperbolic tangent of 1"),
}
#: Which operand must hold a zero for an infinity to be no overflow.
_POLES = {"divide": 1, "power": 0}


@dataclass(frozen=True)
class Taint:
    """Where bad values began, and why. It propagates with the values that they spoil."""

    kind: Kind
    cause: Cause
    #: Continues "Node 'name' ".
    action: str
    #: A weight's or an input's taint gets its node from the first that computes with it.
    node: str | None = None
    #: The innermost loop around that node, and its iteration.
    loop: tuple[str, int] | None = None
    #: An infinity that may be a mask is benign until it does harm. A certain mask is never at fault.
    is_benign: bool = False
    is_mask: bool = False


def _of_given(tensor: Tensor, array: Array, cause: Cause) -> Taint | None:
    """For a weight or an input."""
    summary = Summary.of(array)
    if summary.is_finite:
        return None
    what = _described(tensor, "weight" if cause is Cause.WEIGHT else "input")
    kind, count, word = (
        (Kind.NAN, summary.nans, "NaN") if summary.nans else (Kind.INFINITY, summary.infinities, "infinity")
    )
    first = tuple(map(int, np.unravel_index(np.argmin(np.isfinite(upcast(array))), array.shape)))
    places = f" in {count:,} of {summary.count:,} places, first at {list(first)}" if first else ""
    is_mask = not summary.nans and not summary.is_varied
    is_benign = is_mask or not (summary.nans or summary.plus_infinities)
    return Taint(kind, cause, f"reads {what}, which holds {word}{places}", is_benign=is_benign, is_mask=is_mask)


def _of_non_finite(node: Node, operands: Sequence[Array], dtype: DType, result: Summary) -> Taint:
    name, summaries = node.operator.name, [Summary.of(array) for array in operands]
    kind = Kind.NAN if result.nans else Kind.INFINITY
    action = _DOMAINS.get(name, ("", ""))[kind is Kind.INFINITY]
    if kind is Kind.INFINITY and name in _POLES and not summaries[_POLES[name]].zeros:
        action = ""
    cause = Cause.DOMAIN if action else Cause.OVERFLOW
    action = f"{action or f'overflows {dtype} in {name}'}: {_spans(summaries)}"
    if result.nans or result.plus_infinities:
        return Taint(kind, cause, action)
    # Masks are made by scaling ones and zeros or by taking their logarithm, and two very negative ones may be added.
    is_mask = all(map(_has_two_values, operands))
    adds_masks = name == "add" and all(each.minimum < -dtype.limits.largest / 4 for each in summaries)
    return Taint(kind, cause, action, is_benign=is_mask or adds_masks, is_mask=is_mask)


def _of_misused_mask(node: Node, mask: Taint) -> Taint:
    made = f"The infinities come from node '{mask.node}'" if mask.node else f"It {mask.action}"
    if isinstance(node.operator, ops.Softmax):
        return Taint(Kind.NAN, Cause.MASK, f"takes the softmax of a row that is masked in every place. {made}")
    return Taint(Kind.NAN, Cause.MASK, f"computes {node.operator.name} on infinities, which gives NaN. {made}")


def _of_zeros(node: Node, operands: Sequence[Array], result: Array) -> Taint | None:
    """None unless the node itself has lost what its operands held."""
    name, summaries = node.operator.name, [Summary.of(array) for array in operands]
    computed = [each for each, tensor in zip(summaries, node.inputs, strict=True) if not _is_weight(tensor)]
    only_moves = name == "select" or (isinstance(node.operator, ops.Map) and node.operator.moves_only)
    if only_moves or result.size < MIN_COLLAPSED or not is_float(result):
        return None
    if any(each.is_all_zeros for each in computed) or not any(each.is_varied for each in computed):
        return None
    if name in ("maximum", "minimum"):
        action = f"cuts every one of {result.size:,} values off at zero: {_spans(computed)}"
        return Taint(Kind.ZEROS, Cause.DEAD, action) if result.size >= MIN_DEAD else None
    for tensor, summary in zip(node.inputs, summaries, strict=True):
        if summary.is_all_zeros:
            return Taint(Kind.ZEROS, Cause.WEIGHT, f"multiplies by {_described(tensor, 'weight')}, which is all zeros")
    if name in ("add", "subtract", "normalize"):
        return Taint(Kind.ZEROS, Cause.CANCELLATION, f"cancels every value to zero in {name}: {_spans(summaries)}")
    return Taint(Kind.ZEROS, Cause.UNDERFLOW, f"rounds every value to zero in {name}: {_spans(summaries)}")


def _is_weight(tensor: Tensor) -> bool:
    """A constant that is broadcast to a dynamic shape is no longer marked as one."""
    while tensor.node and isinstance(tensor.node.operator, ops.View):
        tensor = tensor.node.inputs[0]
    return tensor.is_constant


def _described(tensor: Tensor, role: str) -> str:
    while not tensor.name and tensor.node and tensor.node.inputs:
        tensor = tensor.node.inputs[0]
    return f"the {role} '{tensor.name}'" if tensor.name else f"a {role}"


def _spans(operands: Sequence[Summary]) -> str:
    spans = [operand.span() for operand in operands]
    return f"its operand holds {spans[0]}" if len(spans) == 1 else f"its operands hold {', and '.join(spans)}"


def _has_two_values(array: Array) -> bool:
    values = upcast(array)
    return bool(np.all((values == values.min()) | (values == values.max())))


#: A mask may come out of these as plus infinity, and still be one.
_KEEP_MASKS = ("select", "minimum", "maximum", "negate", "subtract", "cast", "reduce")
_PRODUCTS = ("multiply", "divide", "matmul", "conv")


class TaintInterpreter(Interpreter):
    """A bad value that is masked or clipped away takes its taint with it, so it cannot hide a later fault."""

    def __init__(self) -> None:
        super().__init__()
        #: Every taint that a node's result has had, in order.
        self.history: dict[Taint, None] = {}
        #: By name: the first fault that a tensor has had, or else a benign one; and the names that were not all zeros.
        self.by_name: dict[str, Taint] = {}
        self.never_zeros: dict[str, bool] = {}
        self._taints: dict[Tensor, Taint | None] = {}
        #: For each branch or loop that is running: its node, and the taints that have entered or left its body.
        self._controls: list[tuple[Node, list[Taint | None]]] = []

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        _, passing = self._controls[-1]
        for tensor, array in zip(graph.inputs, inputs, strict=True):
            self._taints[tensor] = _inherited(Summary.of(array), passing)
        results = super().run(graph, inputs)
        passing += {self._taints[tensor] for tensor in graph.outputs}.difference(passing)
        return results

    def run_node(self, node: Node, inputs: Sequence[Array]) -> list[Array]:
        taints = [self._taint_on(tensor, array) for tensor, array in zip(node.inputs, inputs, strict=True)]
        self._controls.append((node, taints))
        results = super().run_node(node, inputs)
        self._controls.pop()
        for tensor, array in zip(node.outputs, results, strict=True):
            is_clean_view = isinstance(node.operator, ops.View) and not any(taints)
            taint = None if is_clean_view else self._propagate(node, inputs, taints, tensor, array)
            self._taints[tensor] = taint = taint and self._placed(taint, node)
            if taint and not tensor.is_constant:
                self.history[taint] = None
                if tensor.name not in self.by_name or self.by_name[tensor.name].is_benign:
                    self.by_name[tensor.name] = taint
            if tensor.name and not tensor.is_constant:
                self.never_zeros[tensor.name] = self.never_zeros.get(tensor.name, True) and bool(array.any())
        return results

    def _taint_on(self, tensor: Tensor, array: Array) -> Taint | None:
        if tensor not in self._taints:
            self._taints[tensor] = None if tensor.node else _of_given(tensor, array, Cause.INPUT)
        return self._taints[tensor]

    def _propagate(
        self, node: Node, operands: Sequence[Array], taints: list[Taint | None], tensor: Tensor, array: Array
    ) -> Taint | None:
        if not node.inputs and not node.operator.graphs:
            return _of_given(tensor, array, Cause.WEIGHT)
        result = Summary.of(array)
        inherited = _inherited(result, taints)
        if node.operator.graphs or (inherited and not inherited.is_benign):
            return inherited
        if result.is_finite:
            return _of_zeros(node, operands, array) if result.is_all_zeros else None
        if inherited and (verdict := _after_benign(node, operands, inherited, result)):
            return verdict
        return _of_non_finite(node, operands, tensor.dtype, result)

    def _placed(self, taint: Taint, node: Node) -> Taint:
        only_passes_on = node.outputs[0].is_constant or isinstance(node.operator, ops.View) or node.operator.graphs
        if taint.node or not node.origins or (only_passes_on and taint.cause in (Cause.WEIGHT, Cause.INPUT)):
            return taint
        loops = [
            (control.origins[0], self.sizes[control.operator.iteration])
            for control, _ in self._controls
            if isinstance(control.operator, Loop) and control.origins
        ]
        return replace(taint, node=node.origins[0], loop=loops[-1] if loops else None)


def _inherited(result: Summary, taints: Iterable[Taint | None]) -> Taint | None:
    """A fault comes before a benign taint. Zeros may come of an infinity, by a division."""
    if result.is_finite:
        fitting = [taint for taint in taints if taint and not taint.is_benign and result.is_all_zeros]
    else:
        fitting = [taint for taint in taints if taint and taint.kind is not Kind.ZEROS]
    return min(fitting, key=lambda taint: taint.is_benign, default=None)


def _after_benign(node: Node, operands: Sequence[Array], benign: Taint, result: Summary) -> Taint | None:
    """What a benign infinity has led to. None if the node has overflowed by itself."""
    name = node.operator.name
    only_moves = isinstance(node.operator, ops.Map) and node.operator.moves_only
    if not result.nans and (not result.plus_infinities or only_moves or name.startswith(_KEEP_MASKS)):
        return benign
    reads_plus_infinity = any(Summary.of(array).plus_infinities for array in operands)
    if not result.nans and not reads_plus_infinity and name not in _PRODUCTS:
        return None
    if result.nans and benign.is_mask and not reads_plus_infinity:
        return _of_misused_mask(node, benign)
    return replace(benign, is_benign=False, is_mask=False)

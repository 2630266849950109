"""Dependence analysis: a proof that each row of a graph's outputs follows from the same row of its inputs alone.

A server may then join requests along the first axis. No operator has a rule of its own here. Each one's lowering is run
on symbolic indices, with operands that note where they are read. If an element of row `r` reads only row `r`, and
neither `r` nor the number of rows occurs anywhere else in its code, then by induction every row is computed as it would
be alone. `DynamicQuantizeLinear` is a common counter-example: it takes its range over the whole batch.

Checks of sizes change no value, and are left out. So a batch may pass one that a part of it would fail. The proof is
for inputs whose first axes agree, as do any other axes that have one name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tensorkiln import ops, sizes, targets
from tensorkiln.graph import Graph, Network, Node, Tensor, building
from tensorkiln.kernel import Buffer, KernelBuilder, Value
from tensorkiln.ops.checks import Require, require_equal
from tensorkiln.ops.control.if_loop import If, Loop
from tensorkiln.ops.views import Broadcast
from tensorkiln.sizes import Index, Shape, Size, Symbol, symbols_of


class DependenceError(Exception):
    """The proof has failed. The message says where."""


def equate_axes(network: Network) -> None:
    """To be called before the passes, which then use one symbol for all the first axes, and one for each other name."""
    for port in network.inputs:
        if not port.type.shape or isinstance(port.type.shape[0], int):
            raise DependenceError(f"input '{port.name}' has no first axis that varies")
    if not network.inputs:
        raise DependenceError("the model has no inputs")
    with building(network.graph):
        named: dict[int | str | None, Size] = {}
        for port in network.inputs:
            for name, size in zip((None, *port.labels[1:]), port.type.shape, strict=True):
                require_equal(named.setdefault(name, size), size)


def prove(network: Network) -> None:
    """Raises `DependenceError` unless the rows are independent."""
    graph = network.graph
    rows = sizes.as_atom(count := graph.inputs[0].shape[0])
    if not isinstance(rows, Symbol):
        raise DependenceError("the model fixes its inputs' first axes")
    proof = _Proof(rows, symbols_of(*(port.type.shape[0] for port in network.inputs)))
    if any(tensor.shape[0] != count or proof.axis_of(tensor.shape) != 0 for tensor in graph.inputs):
        raise DependenceError("the model ties its inputs' first axes to other sizes")
    proof.inner = dict.fromkeys(graph.inputs, 1)
    proof.follow(graph.nodes)
    for port, tensor in zip(network.outputs, graph.outputs, strict=True):
        if tensor.shape[:1] != (count,) or proof.inner.get(tensor) != 1:
            raise DependenceError(f"output '{port.name}' does not have one row for each row of the inputs")


class _Proof:
    """A tensor has rows if its shape holds their number. That is then a factor of just one axis."""

    def __init__(self, rows: Symbol, aliases: frozenset[Symbol]) -> None:
        self.rows, self.row = rows, Symbol("row", below=rows.size)
        self._forbidden = aliases | {rows, self.row}
        #: For each tensor that has rows, how many neighbours along that axis belong to one, as after a reshape.
        self.inner: dict[Tensor, Size] = {}
        #: Those that are the same all along that axis, which may therefore be read anywhere.
        self.uniform: set[Tensor] = set()

    def is_blind(self, *values: Size) -> bool:
        """Whether these are the same for every row, however many there are."""
        return self._forbidden.isdisjoint(symbols_of(*values))

    def axis_of(self, shape: Shape) -> int | None:
        axes = [axis for axis, size in enumerate(shape) if not self.is_blind(size)]
        return axes[0] if len(axes) == 1 else None

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            shapes = (size for tensor in (*node.inputs, *node.outputs) for size in tensor.shape)
            is_blind = self.is_blind(*shapes) and self._forbidden.isdisjoint(node.operator.symbols)
            if not is_blind and not self._keeps_rows_apart(node):
                name = f"node '{node.origins[-1]}'" if node.origins else f"a {node.operator.name}"
                raise DependenceError(f"{name} may mix rows, or depend on their number or their order")

    def _keeps_rows_apart(self, node: Node) -> bool:
        match node.operator:
            case Require():
                return True
            case ops.Composite() as composite:
                with building(Graph(), node.origins) as expansion:
                    results = composite.expand(*node.inputs)
                self.follow(expansion.nodes)
                return self._pass_on([results] if isinstance(results, Tensor) else results, node.outputs)
            case If() | Loop() as control:
                return self._follow_bodies(control, node)
            case ops.Map() | ops.Procedure():
                return any(self._lowers_by_row(node, inner) for inner in self._guesses(node))
        return False

    def _pass_on(self, sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> bool:
        for source, destination in zip(sources, destinations, strict=True):
            if (inner := self.inner.get(source)) is None:
                if not self.is_blind(*destination.shape):
                    return False
            elif self.axis_of(destination.shape) is None or self.inner.setdefault(destination, inner) != inner:
                return False
        return True

    def _follow_bodies(self, control: If | Loop, node: Node) -> bool:
        for body in control.graphs:
            if not self._pass_on(node.inputs, body.inputs):
                return False
            self.follow(body.nodes)
            if not (self.is_blind(*body.exports) and self._pass_on(body.outputs, node.outputs)):
                return False
        if isinstance(control, If):
            return self.is_blind(control.condition)
        initial = (size.initial for size in control.carried_sizes)
        carried = control.body.outputs[: control.carried], control.body.inputs[: control.carried]
        limit = 0 if control.limit is None else control.limit
        return self.is_blind(control.condition, limit, *initial) and self._pass_on(*carried)

    def _guesses(self, node: Node) -> Iterator[Size]:
        """For the results' `inner`: an operand's own, what a reshape would make of that, or all that it can be."""
        shape = node.outputs[0].shape
        if (axis := self.axis_of(shape)) is None:
            return
        for tensor in node.inputs:
            if tensor in self.inner and (own := self.axis_of(tensor.shape)) is not None:
                yield self.inner[tensor]
                stride = self.inner[tensor] * sizes.product(tensor.shape[own + 1 :])
                if (inner := sizes.divide_exactly(stride, sizes.product(shape[axis + 1 :]))) is not None:
                    yield inner
        if (inner := sizes.divide_exactly(shape[axis], self.rows.size)) is not None:
            yield inner

    def _lowers_by_row(self, node: Node, inner: Size) -> bool:
        k, operator = _Recorder(self), node.operator
        operands = [_Access(k, tensor, self.inner.get(tensor)) for tensor in node.inputs]
        with suppress(DependenceError):
            indices = [self._index_in_row(tensor.shape, inner) for tensor in node.outputs]
            if isinstance(operator, ops.Map):
                operator.element(k, indices[0], *operands)
            elif isinstance(operator, ops.Procedure):
                if operator.updates_first and self.inner.get(node.inputs[0]) != inner:
                    return False
                index = self._index_in_row(operator.space(*(tensor.type for tensor in node.inputs)), inner)
                operator.run(k, index, operands, [_Access(k, tensor, inner) for tensor in node.outputs])
            self.inner |= dict.fromkeys(node.outputs, inner)
            if isinstance(operator, Broadcast) and (node.inputs[0] in self.uniform or node.inputs[0] not in self.inner):
                self.uniform.add(node.output)
            return True
        return False

    def _index_in_row(self, shape: Shape, inner: Size) -> Index:
        axis = self.axis_of(shape)
        outer = None if axis is None else sizes.divide_exactly(shape[axis], self.rows.size * inner)
        if axis is None or outer is None or not self.is_blind(outer, inner):
            raise DependenceError
        own = (_any_below(outer) * self.rows.size + self.row.size) * inner + _any_below(inner)
        return tuple(own if place == axis else _any_below(size) for place, size in enumerate(shape))

    def check_access(self, tensor: Tensor, index: Index, inner: Size | None) -> None:
        within = list(index)
        if inner is not None and (axis := self.axis_of(tensor.shape)) is not None:
            position, count = within.pop(axis), self.rows.size
            if tensor not in self.uniform:
                if position // inner % count != self.row.size:
                    raise DependenceError
                within += position % inner, position // inner // count
        if not self.is_blind(*within):
            raise DependenceError


def _any_below(size: Size) -> Size:
    return 0 if size == 1 else Symbol("index", below=size).size


class _Recorder(KernelBuilder):
    """Its code is thrown away. Indices are outer symbols here, so any arithmetic on one passes through `outer`."""

    def __init__(self, proof: _Proof) -> None:
        super().__init__(targets.host(), "proof")
        self.proof = proof

    def outer(self, size: Size) -> Value:
        if not self.proof.is_blind(size):
            raise DependenceError
        return super().outer(size)

    def let(self, index: Size, *, below: Size) -> Size:
        return super().let(index, below=below) if self.proof.is_blind(index) else index


class _Access:
    """An operand or a result that checks where it is read and written."""

    def __init__(self, k: _Recorder, tensor: Tensor, inner: Size | None) -> None:
        self._k, self._tensor, self._inner = k, tensor, inner
        self.dtype, self.shape = tensor.type

    def __getitem__(self, index: Index) -> Value:
        self._k.proof.check_access(self._tensor, index, self._inner)
        return self._k.buffer(Buffer("anything", self.dtype.computed, 1)).load(0, self._k.lanes)

    def __setitem__(self, index: Index, value: Value) -> None:
        self._k.proof.check_access(self._tensor, index, self._inner)

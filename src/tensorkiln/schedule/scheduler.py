"""From one graph to the steps that compute it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Node, Operator, Tensor, merge_origins
from tensorkiln.host.program import Check, Launch, ReadSize, Room, Step, Stored
from tensorkiln.kernel import Buffer, KernelBuilder, Value
from tensorkiln.library.cpu.work import share_out
from tensorkiln.library.plan import Order, Read, row_major
from tensorkiln.runtime.watching import VANISHING_FACTOR
from tensorkiln.schedule.appending import missing_part, with_room
from tensorkiln.schedule.constants import find_folded, has_vanishing_factor, repeats_elements
from tensorkiln.schedule.epilogue import Epilogue
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.layout import any_index, is_dense, new_stored, offset_in
from tensorkiln.schedule.loops import map_elements
from tensorkiln.schedule.operands import Fused, Source
from tensorkiln.schedule.selection import choose_plans
from tensorkiln.sizes import Index, Size, Symbol, guess, product
from tensorkiln.targets import Target

Handler = Callable[["Scheduler", Node], None]


@dataclass
class Context:
    """What the schedules of a graph and of its bodies share."""

    target: Target
    #: How to schedule each operator that is no kernel. A handler adds steps, and `provide`s the node's results.
    handlers: Mapping[type[Operator], Handler]
    weights: dict[Buffer, Callable[[], Array]] = field(default_factory=dict)
    #: What the passes have to say of a node, such as why it stayed in float.
    remarks: Mapping[Node, str] = field(default_factory=dict)
    #: For the diagnostics: the nodes inside each dispatch, and the tensor in each place.
    nodes: dict[Launch, list[Node]] = field(default_factory=dict)
    tensors: dict[Stored, Tensor] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self, context: Context, graph: Graph, inputs: Sequence[Stored], rooms: Mapping[Tensor, Room] | None = None
    ) -> None:
        self.context = context
        self.steps: list[Step] = []
        self._outputs = graph.outputs
        self._rooms = {tensor: room for tensor, room in (rooms or {}).items() if tensor.node}
        self._places = dict(zip(graph.inputs, inputs, strict=True))
        self._copies: dict[tuple[Tensor, Order], Stored] = {}
        nodes, self._plans = choose_plans(graph, context.target)
        self._folded = find_folded(nodes)
        self._kept = dict.fromkeys(map(_before_reshapes, graph.outputs))
        self._fusion = Fusion(nodes, self._plans, self._folded, list(self._kept))

    def run(self) -> list[Stored]:
        """Add the steps, and give the outputs in row-major order. They may share buffers with anything."""
        sequence = self._fusion.sequence
        checks = [node for node in sequence if isinstance(node.operator, ops.Require)]
        unknown = {symbol for node in sequence for symbol in node.operator.defines}
        checks = self._check(checks, unknown)
        for node in sequence:
            if not isinstance(node.operator, ops.Require):
                self._schedule(node)
            if node.operator.defines:
                unknown.difference_update(node.operator.defines)
                checks = self._check(checks, unknown)
        return [self._places[x] if x in self._rooms else self._row_major(x) for x in self._outputs]

    # Where tensors are

    def find(self, tensor: Tensor) -> Stored | None:
        if tensor in self._folded and not repeats_elements(tensor):
            return self._weight(tensor, row_major(tensor.rank))
        return None if isinstance(tensor.operator, ops.View) else self._places.get(tensor)

    def provide(self, tensor: Tensor, stored: Stored) -> None:
        self._places[tensor] = stored
        self.context.tensors[stored] = tensor

    def dense(self, tensor: Tensor, order: Order | None = None) -> Stored:
        """The tensor at the start of a buffer, in this order or in row-major. It is copied only if it must be."""
        order = row_major(tensor.rank) if order is None else order
        if tensor in self._folded:
            return self._weight(tensor, order)
        index = any_index(tensor.shape)
        wanted = Stored(tensor.name, Buffer("", tensor.dtype, 0), tensor.shape, order)
        own = self._places.get(tensor)
        place = (own, index) if own else self._fused("probe").locate(tensor, index)
        if place and offset_in(*place) == offset_in(wanted, index):
            return replace(wanted, buffer=place[0].buffer)
        return self._shared_copy(tensor, order, "it is needed whole and in order")

    def copy(self, tensor: Tensor, order: Order, reason: str) -> Stored:
        """Add a dispatch that writes the tensor into a new buffer."""
        fused = self._fused("copy")
        return self._store_elements(fused, Source(fused, tensor), tensor, order, reason)

    def _row_major(self, tensor: Tensor) -> Stored:
        return replace(self.dense(_before_reshapes(tensor)), shape=tensor.shape, order=row_major(tensor.rank))

    def _shared_copy(self, tensor: Tensor, order: Order, reason: str) -> Stored:
        if (tensor, order) not in self._copies:
            self._copies[tensor, order] = self.copy(tensor, order, reason)
        return self._copies[tensor, order]

    def _weight(self, tensor: Tensor, order: Order) -> Stored:
        if (tensor, order) not in self._copies:
            self._copies[tensor, order] = stored = new_stored(tensor, order)
            self.context.tensors[stored] = tensor
            self.context.weights[stored.buffer] = partial(_compute_weight, tensor, order)
        return self._copies[tensor, order]

    def _source(self, fused: Fused, read: Read) -> Source:
        tensor, order = read.tensor, read.order
        if order is None:
            return Source(fused, tensor)
        if tensor in self._folded:
            return Source(fused, tensor, self._weight(tensor, order))
        index = any_index(tensor.shape)
        place = fused.locate(tensor, index)
        if place and is_dense(offset_in(*place), index, tensor.shape, order[len(order) - read.dense_axes :]):
            return Source(fused, tensor)
        return Source(fused, tensor, self._shared_copy(tensor, order, "the next kernel needs another layout"))

    # Steps

    def _check(self, checks: list[Node], unknown: set[Symbol]) -> list[Node]:
        """Add the checks whose sizes are known, ahead of every kernel that relies on them, and give the rest."""
        for node in checks:
            if isinstance(check := node.operator, ops.Require) and unknown.isdisjoint(check.symbols):
                self.steps.append(Check(check.condition, check.message, check.culprits, node.origins))
        return [node for node in checks if not unknown.isdisjoint(node.operator.symbols)]

    def _schedule(self, node: Node) -> None:
        operator = node.operator
        if node in self._fusion.groups:
            self._schedule_group(node)
        elif isinstance(operator, ops.Concat) and node.output in self._rooms:
            self._schedule_append(node.output)
        elif isinstance(operator, ops.Map):
            tensor, fused = node.output, self._fused("elementwise")
            source = Source(fused, tensor, is_made_here=True)
            order = self._fusion.wishes.get(tensor) or source.order
            reason = self._fusion.reasons.get(tensor, "it is an output")
            self.provide(tensor, self._store_elements(fused, source, tensor, order, reason))
        elif isinstance(operator, ops.Procedure):
            self._schedule_procedure(node, operator)
        elif isinstance(operator, ops.ReadSize):
            self._read_size(node.inputs[0], operator.symbol)
        else:
            self.context.handlers[type(operator)](self, node)

    def _read_size(self, tensor: Tensor, symbol: Symbol) -> None:
        place = self._fused("probe").locate(tensor, (0,) * tensor.rank)
        if place and isinstance(position := offset_in(*place), int):
            self.steps.append(ReadSize(symbol, place[0].buffer, position))
        else:
            self.steps.append(ReadSize(symbol, self.dense(tensor).buffer))

    def _schedule_group(self, node: Node) -> None:
        plan = self._plans.get(node)
        kind = plan.kind if plan else node.operator.name
        fused = self._fused(kind, node)
        epilogue = Epilogue(fused, self._fusion.groups[node], self._fusion, self._kept)
        remarks = (self.context.remarks[node],) if node in self.context.remarks else ()
        others = {tensor: new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs[1:]}
        if plan:
            sources = [self._source(fused, read) for read in plan.reads]
            plan.build(fused.k, epilogue.arrange, *sources, *(_Written(fused, stored) for stored in others.values()))
            flops = plan.flops
        else:
            source, cost = Source(fused, node.output, is_made_here=True), _cost(node)
            map_elements(fused.k, source, source.order, epilogue.arrange(source.order), guess(cost), joins=False)
            flops, remarks = cost * node.output.count, (*remarks, "it has no tuned kernel, and runs as generated loops")
        writes = epilogue.writes | others
        for tensor, stored in writes.items():
            self.provide(tensor, stored)
        self._launch(fused, kind, list(writes.values()), flops, remarks)

    def _store_elements(self, fused: Fused, source: Source, tensor: Tensor, order: Order, reason: str) -> Stored:
        stored = new_stored(tensor, order)
        self.context.tensors[stored] = tensor
        cost = sum(guess(_cost(node)) for node in source.nodes)
        map_elements(fused.k, source, order, _Written(fused, stored).__setitem__, cost, joins=True)
        moves_only = all(isinstance(node.operator, ops.View | ops.Concat | ops.Pad) for node in fused.nodes)
        kind = "copy" if moves_only else "elementwise"
        self._launch(
            fused, kind, [stored], 0 if moves_only else cost * tensor.count, (f"stored because {reason}",), tensor
        )
        return stored

    def _schedule_append(self, tensor: Tensor) -> None:
        fused, room = self._fused("append"), self._rooms[tensor]
        stored = with_room(new_stored(tensor, row_major(tensor.rank)), room)
        part, start = missing_part(tensor, room)
        source, written = Source(fused, part), _Written(fused, stored)

        def store(index: Index, value: Value) -> None:
            written[tuple(a + b for a, b in zip(start, index, strict=True))] = value

        map_elements(fused.k, source, stored.order, store, sum(guess(_cost(x)) for x in source.nodes), joins=False)
        self.provide(tensor, stored)
        self._launch(fused, "copy", [stored], 0, ("in a stream, only the new elements are written",), tensor)

    def _schedule_procedure(self, node: Node, procedure: ops.Procedure) -> None:
        results = [new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs]
        fused = self._fused(procedure.name, node)
        if procedure.updates_first:
            results[0] = self.copy(node.inputs[0], results[0].order, f"{procedure.name} changes it in place")
            fused.reads[results[0]] = None
        space = procedure.space(*(tensor.type for tensor in node.inputs))
        touched = [*node.inputs[procedure.updates_first :], *node.outputs[procedure.updates_first :]]
        work = 16 * sum(guess(tensor.count) for tensor in touched) // max(guess(product(space)), 1)
        for index in share_out(fused.k, space, work):
            sources = [Source(fused, tensor) for tensor in node.inputs]
            procedure.run(fused.k, index, sources, [_Written(fused, stored) for stored in results])
        for tensor, stored in zip(node.outputs, results, strict=True):
            self.provide(tensor, stored)
        self._launch(fused, procedure.name, results, 0, ())

    def _fused(self, name: str, node: Node | None = None) -> Fused:
        fused = Fused(KernelBuilder(self.context.target, name.replace(" ", "_")), self)
        if node:
            fused.nodes[node], fused.k.origins = None, node.origins
        return fused

    def _launch(
        self,
        fused: Fused,
        kind: str,
        writes: list[Stored],
        flops: Size,
        remarks: tuple[str, ...],
        of: Tensor | None = None,
    ) -> None:
        nodes = sorted(
            (node for node in fused.nodes if node in self._fusion.positions), key=self._fusion.positions.__getitem__
        )
        origins = merge_origins(*(node.origins for node in nodes)) or (of.node.origins if of and of.node else ())
        operators = tuple(node.operator.name for node in nodes)
        remarks += (VANISHING_FACTOR,) if any(map(has_vanishing_factor, nodes)) else ()
        launch = Launch(fused.k.finish(), kind, origins, operators, list(fused.reads), writes, flops, remarks)
        self.context.nodes[launch] = nodes
        self.steps.append(launch)


class _Written:
    """A tensor that the kernel writes, and may read back."""

    def __init__(self, fused: Fused, stored: Stored) -> None:
        self._k, self._stored = fused.k, stored
        self.dtype, self.shape = stored.buffer.dtype, stored.shape

    def __getitem__(self, index: Index) -> Value:
        return self._k.buffer(self._stored.buffer)[offset_in(self._stored, index)]

    def __setitem__(self, index: Index, value: Value) -> None:
        self._k.buffer(self._stored.buffer)[offset_in(self._stored, index)] = value


def _cost(node: Node) -> Size:
    assert isinstance(node.operator, ops.Map)
    return node.operator.cost(*(tensor.type for tensor in node.inputs))


def _before_reshapes(tensor: Tensor) -> Tensor:
    while tensor.node and isinstance(tensor.node.operator, ops.Reshape):
        tensor = tensor.node.inputs[0]
    return tensor


def _compute_weight(tensor: Tensor, order: Order) -> Array:
    return np.ascontiguousarray(ops.value_of(tensor).transpose(order))

"""From one graph to the steps that compute it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.host.program import Alias, Check, ReadSize, Stored
from tensorkiln.kernel import Value
from tensorkiln.library.plan import Order, Plan, SplitK, Store, row_major
from tensorkiln.schedule.aliasing import missing_part, with_room
from tensorkiln.schedule.constants import find_folded
from tensorkiln.schedule.context import Context
from tensorkiln.schedule.epilogue import Epilogue
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.layout import new_stored, offset_in
from tensorkiln.schedule.operands import Source, Written
from tensorkiln.schedule.places import Places, cost_of
from tensorkiln.schedule.selection import choose_plans
from tensorkiln.schedule.walks import Walk
from tensorkiln.sizes import Index, Symbol, guess


class Scheduler(Places):
    def __init__(
        self, context: Context, graph: Graph, inputs: Sequence[Stored], rooms: Mapping[Tensor, Alias] | None = None
    ) -> None:
        self._outputs = graph.outputs
        self._rooms = {tensor: room for tensor, room in (rooms or {}).items() if tensor.node}
        self._kept = dict(map(_kept_for, graph.outputs))
        nodes, self._plans = choose_plans(graph, context.processor)
        folded = find_folded(nodes)
        self._storage = context.half_storage.choose(nodes, self._plans, graph.outputs) if context.half_storage else {}
        self._fusion = Fusion(nodes, self._plans, folded, self._kept, context.processor.budget())
        super().__init__(context, dict(zip(graph.inputs, inputs, strict=True)), folded, self._fusion.positions)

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

    def find(self, tensor: Tensor) -> Stored | None:
        return self._places.get(tensor) if tensor in self._fusion.opaque else super().find(tensor)

    def _row_major(self, tensor: Tensor) -> Stored:
        return replace(self.dense(_before_reshapes(tensor)), shape=tensor.shape, order=row_major(tensor.rank))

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
            order = self._fusion.shape_options.get(tensor) or source.order
            reason = self._fusion.reasons.get(tensor, "it is an output")
            self.provide(tensor, self._store_elements(fused, source, tensor, order, reason, self._storage.get(tensor)))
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
        partials = self._schedule_parts(node, plan, plan.split) if plan and plan.split else None
        kind = "join" if partials else plan.kind if plan else node.operator.name
        fused = self._fused(kind, node)
        epilogue = Epilogue(fused, self._fusion.groups[node], self._fusion, self._kept, self._storage)
        remarks: tuple[str, ...] = (self.context.remarks[node],) if node in self.context.remarks else ()
        others = {tensor: new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs[1:]}
        if plan and plan.split and partials:
            plan.split.join(fused.k, epilogue.arrange, Source(fused, Tensor(plan.split.partials), partials))
            flops = partials.buffer.count
        elif plan:
            sources = [self._source(fused, read) for read in plan.reads]
            plan.build(fused.k, epilogue.arrange, *sources, *(Written(fused, stored) for stored in others.values()))
            flops = plan.flops
        else:
            source, cost = Source(fused, node.output, is_made_here=True), cost_of(node)
            store, walk = epilogue.arrange(source.order), Walk.of(source, source.order, joins=False)
            self.context.processor.map_elements(fused.k, walk, store, guess(cost))
            flops, remarks = cost * node.output.count, (*remarks, "it has no tuned kernel, and runs as generated loops")
        writes = epilogue.writes | others
        for tensor, stored in writes.items():
            self.provide(tensor, stored)
        self._launch(fused, kind, list(writes.values()), flops, remarks)

    def _schedule_parts(self, node: Node, plan: Plan, split: SplitK) -> Stored:
        fused, partials = self._fused(plan.kind, node), new_stored(Tensor(split.partials), ())

        def arrange(order: Order) -> Store:
            partials.order = order
            return Written(fused, partials).__setitem__

        plan.build(fused.k, arrange, *(self._source(fused, read) for read in plan.reads))
        self._launch(fused, plan.kind, [partials], plan.flops, ("it is cut into parts, to occupy more cores",))
        return partials

    def _schedule_append(self, tensor: Tensor) -> None:
        fused, room = self._fused("append"), self._rooms[tensor]
        stored = with_room(new_stored(tensor, row_major(tensor.rank)), room)
        part, start = missing_part(tensor, room)
        source, written = Source(fused, part), Written(fused, stored)

        def store(index: Index, value: Value) -> None:
            written[tuple(a + b for a, b in zip(start, index, strict=True))] = value

        cost = sum(guess(cost_of(x)) for x in source.nodes)
        self.context.processor.map_elements(fused.k, Walk.of(source, stored.order, joins=False), store, cost)
        self.provide(tensor, stored)
        self._launch(fused, "copy", [stored], 0, ("in a stream, only the new elements are written",), tensor)

    def _schedule_procedure(self, node: Node, procedure: ops.Procedure) -> None:
        results = [new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs]
        fused = self._fused(procedure.name, node)
        if procedure.updates_first:
            results[0] = self.copy(node.inputs[0], results[0].order, f"{procedure.name} changes it in place")
            fused.reads[results[0]] = None
        for index in self.context.processor.procedure_indices(fused.k, node, procedure):
            sources = [Source(fused, tensor) for tensor in node.inputs]
            procedure.run(fused.k, index, sources, [Written(fused, stored) for stored in results])
        for tensor, stored in zip(node.outputs, results, strict=True):
            self.provide(tensor, stored)
        self._launch(fused, procedure.name, results, 0, ())


def _kept_for(output: Tensor) -> tuple[Tensor, Order]:
    """What is stored for an output, and in which order. A transpose of what others read too is only its layout."""
    tensor = _before_reshapes(output)
    if tensor.node and isinstance(transpose := tensor.operator, ops.Transpose):
        (source,) = tensor.node.inputs
        if (
            source.node
            and len(source.uses) > 1
            and not source.is_constant
            and not isinstance(source.operator, ops.View)
        ):
            return source, transpose.axes
    return tensor, row_major(tensor.rank)


def _before_reshapes(tensor: Tensor) -> Tensor:
    while tensor.node and isinstance(tensor.node.operator, ops.Reshape):
        tensor = tensor.node.inputs[0]
    return tensor

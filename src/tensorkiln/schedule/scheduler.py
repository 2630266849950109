"""The scheduler: from one graph to the steps of the host program. The bodies of `If` and `Loop` are scheduled alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tensorkiln import ops
from tensorkiln.errors import Code, Coded
from tensorkiln.graph import Graph, Node, Tensor, TensorType
from tensorkiln.graph.structure import in_order
from tensorkiln.host.program import Check, ReadSize, Stored
from tensorkiln.kernel import Buffer, Value
from tensorkiln.library.plan import Order, Plan, Prologue, SplitK, Store, row_major
from tensorkiln.ops.indexing import Scatter
from tensorkiln.schedule.buffer_assignment import BufferAssignment, ScheduleContext, cost_of, find_folded, guessed_cost
from tensorkiln.schedule.epilogue import FusedEpilogue
from tensorkiln.schedule.fusion import Fusion, is_sole_update
from tensorkiln.schedule.in_place import Aliasing, Chain, Update, find_updates
from tensorkiln.schedule.kernel_cache import Built, Writes
from tensorkiln.schedule.layout import any_index, new_stored, offset_in, with_alias
from tensorkiln.schedule.operands import FusedAccessor, FusedKernel, ResultAccessor
from tensorkiln.schedule.processor import LoopNest, Processor, choose_plans
from tensorkiln.sizes import Index, Size, Symbol, guess

GENERIC_KERNEL = Coded("it has no tuned kernel, and runs as generated loops", Code.GENERIC_KERNEL)


class Scheduler(BufferAssignment):
    def __init__(
        self,
        context: ScheduleContext,
        graph: Graph,
        inputs: Sequence[Stored],
        donated: Iterable[tuple[Tensor, Tensor]] = (),
        aliasings: Mapping[Tensor, Aliasing] | None = None,
    ) -> None:
        """`donated` pairs each input whose buffer may be written with its new value."""
        self._outputs, self._aliased = graph.outputs, aliasings or {}
        self._aliasings = {each.base: each for each in self._aliased.values()}
        self._kept = dict(map(_kept_for, graph.outputs))
        nodes, self._plans = choose_plans(graph, context.processor)
        folded = find_folded(nodes)
        self._storage = context.half_storage.choose(nodes, self._plans, graph.outputs) if context.half_storage else {}
        self._fusion = Fusion(nodes, self._plans, folded, self._kept, context.processor.fusion_limit())
        #: The donated inputs that are updated in place.
        self.updated = find_updates(donated, self._fusion.sequence)
        chains: list[Chain | Aliasing] = [*self.updated.values(), *self._aliased.values()]
        self._updates = {node: update for chain in chains for node, update in chain.updates.items()}
        super().__init__(context, dict(zip(graph.inputs, inputs, strict=True)), folded, self._fusion.positions)

    def run(self) -> list[Stored]:
        """Add the steps, and give the outputs in row-major order. They may share buffers with anything."""
        sequence = self._fusion.sequence
        checks = [node for node in sequence if isinstance(node.operator, ops.Require)]
        unknown = {symbol for node in sequence for symbol in node.operator.defines}
        checks = self._check(checks, unknown)
        for node, *siblings in self._with_siblings(sequence):
            if isinstance(node.operator, ops.Procedure) and node not in self._fusion.groups:
                self._schedule_procedures([node, *siblings])
            elif not isinstance(node.operator, ops.Require):
                self._schedule(node)
            if node.operator.defines:
                unknown.difference_update(node.operator.defines)
                checks = self._check(checks, unknown)
        return [self._stored[x] if x in self._aliased else self._row_major(x) for x in self._outputs]

    def find(self, tensor: Tensor) -> Stored | None:
        return self._stored.get(tensor) if tensor in self._fusion.opaque else super().find(tensor)

    def _row_major(self, tensor: Tensor) -> Stored:
        return replace(self.dense(_before_reshapes(tensor)), shape=tensor.shape, order=row_major(tensor.rank))

    def _check(self, checks: list[Node], unknown: set[Symbol]) -> list[Node]:
        """Add the checks whose sizes are known, ahead of every kernel that relies on them, and give the rest."""
        for node in checks:
            if isinstance(check := node.operator, ops.Require) and unknown.isdisjoint(check.symbols):
                self.steps.append(Check(check.condition, check.message, check.bad_values, node.origins))
        return [node for node in checks if not unknown.isdisjoint(node.operator.symbols)]

    def _with_siblings(self, sequence: Sequence[Node]) -> list[list[Node]]:
        """Horizontal fusion: two updates that are alike, as of a cache's keys and values, share a dispatch."""
        steps: list[list[Node]] = []
        for node in sequence:
            if steps and len(steps[-1]) == 1 and self._are_siblings(steps[-1][0], node):
                steps[-1].append(node)
            else:
                steps.append([node])
        return steps

    def _are_siblings(self, first: Node, second: Node) -> bool:
        if not all(node in self._updates and is_sole_update(node) for node in (first, second)):
            return False
        if first.operator != second.operator or [x.type for x in first.inputs] != [x.type for x in second.inputs]:
            return False

        def needs(node: Node) -> list[Node]:
            return [x.node for x in node.inputs if x.node and self._positions.get(x.node, -1) >= self._positions[first]]

        return first not in in_order([second], needs)

    def _schedule(self, node: Node) -> None:
        operator = node.operator
        if node in self._fusion.groups:
            self._schedule_group(node)
        elif isinstance(operator, ops.Concat) and node.output in self._aliasings:
            self.provide(node.output, self._take_over(node.output, node))
        elif isinstance(operator, ops.Concat) and node in self._updates:
            self._schedule_update(node, self._updates[node])
        elif isinstance(operator, ops.Map):
            tensor, fused = node.output, self._fused("elementwise")
            source = FusedAccessor(fused, tensor, is_made_here=True)
            order = self._fusion.preferred_layouts.get(tensor)
            reason = self._fusion.reasons.get(tensor, Coded("it is an output", Code.STORED_AS_OUTPUT))
            self.provide(tensor, self._store_elements(fused, source, order, reason, self._storage.get(tensor)))
        elif isinstance(operator, ops.ReadSize):
            self._read_size(node.inputs[0], operator.symbol)
        else:
            self.context.handlers[type(operator)](self, node)

    def _read_size(self, tensor: Tensor, symbol: Symbol) -> None:
        location = self._fused("probe").locate(tensor, (0,) * tensor.rank)
        if location and isinstance(position := offset_in(*location), int):
            self.steps.append(ReadSize(symbol, location[0].buffer, position))
        else:
            self.steps.append(ReadSize(symbol, self.dense(tensor).buffer))

    def _schedule_group(self, node: Node) -> None:
        plan = self._plans.get(node)
        writes = self._schedule_version(node, plan, {})
        while plan and (plan := plan.otherwise):
            self._schedule_version(node, plan, writes)

    def _schedule_version(self, node: Node, plan: Plan | None, earlier: Writes) -> Writes:
        """It writes to the buffers of an `earlier` version, if there is one."""
        prepared = self._schedule_prologue(node, plan, plan.prologue) if plan and plan.prologue else []
        partials = self._schedule_split_k(node, plan, plan.split_k, prepared) if plan and plan.split_k else None
        kind = "split-K combine" if partials else plan.kind if plan else node.operator.name
        fused = self._fused(kind, node)
        epilogue = FusedEpilogue(fused, self._fusion.groups[node], self._fusion, self._kept, self._storage)
        remarks: tuple[str, ...] = (self.context.remarks[node],) if node in self.context.remarks else ()
        others = {tensor: new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs[1:]}
        if plan and plan.split_k and partials:
            source = FusedAccessor(fused, Tensor(plan.split_k.partials), partials)
            built = self._build(fused, _build_plan, plan.split_k.combine, epilogue, [source], list(others.values()))
            flops = partials.buffer.count
        elif plan:
            sources = self._sources(fused, plan, prepared)
            built = self._build(fused, _build_plan, plan.build, epilogue, sources, list(others.values()))
            flops = plan.flops
        else:
            source, cost = FusedAccessor(fused, node.output, is_made_here=True), cost_of(node)
            built = self._build(fused, _build_loops, self.context.processor, source, epilogue, guess(cost))
            flops, remarks = cost * node.output.count, (*remarks, GENERIC_KERNEL)
        writes = built.writes | others
        if earlier:
            built, writes = _redirected(built, [(writes[tensor], earlier[tensor]) for tensor in writes]), earlier
        for tensor, stored in writes.items():
            self.provide(tensor, stored)
        self._launch_version(node, plan, built, kind, list(writes.values()), flops, remarks)
        return writes

    def _schedule_prologue(self, node: Node, plan: Plan, prologue: Prologue) -> list[Stored]:
        fused = self._fused(prologue.kind, node)
        sources = tuple(self._source(fused, read) for read in plan.reads[: prologue.operands])
        results = [new_stored(Tensor(type), row_major(type.rank)) for type in prologue.results]
        built = self._build(fused, _build_prologue, prologue.build, sources, results)
        self._launch_version(node, plan, built, prologue.kind, results, 4 * node.inputs[0].count, ())
        return results

    def _schedule_split_k(self, node: Node, plan: Plan, split_k: SplitK, prepared: list[Stored]) -> Stored:
        fused, type = self._fused(plan.kind, node), split_k.partials
        sources = self._sources(fused, plan, prepared)
        tensor = Tensor(type._replace(shape=(type.shape[0] * plan.condition, *type.shape[1:])))
        built = self._build(fused, _build_splits, plan.build, tensor, sources)
        (partials,) = built.writes.values()
        remarks = (Coded("it uses split-K, to occupy more cores", Code.SPLIT_K),)
        self._launch_version(node, plan, built, plan.kind, [partials], plan.flops, remarks)
        return partials

    def _sources(self, fused: FusedKernel, plan: Plan, prepared: list[Stored]) -> list[FusedAccessor]:
        converted = [FusedAccessor(fused, Tensor(TensorType(x.buffer.dtype, x.shape)), x) for x in prepared]
        reads = plan.reads[plan.prologue.operands :] if plan.prologue else plan.reads
        return [*converted, *(self._source(fused, read) for read in reads)]

    def _launch_version(
        self,
        node: Node,
        plan: Plan | None,
        built: Built,
        kind: str,
        writes: list[Stored],
        flops: Size,
        remarks: tuple[str, ...],
    ) -> None:
        """A version that is not chosen has no tasks, and so costs no launch."""
        if plan and plan.condition != 1:
            built = built._replace(kernel=replace(built.kernel, tasks=built.kernel.tasks * plan.condition))
            flops *= plan.condition
        self._launch(built, kind, writes, flops, remarks, anchor=node)

    def _take_over(self, target: Tensor, node: Node) -> Stored:
        """The memory in which a node makes its result, which holds the target's elements."""
        if not (aliasing := self._aliasings.get(target)):
            return replace(self._stored[target], name=node.outputs[0].name)
        stored = with_alias(new_stored(node.outputs[0], row_major(target.rank)), aliasing.alias)
        if target.node is node:
            name, remark = "append", "in a stream, only the new elements are written"
        else:
            reason = f"stored because {node.operator.name} changes it in place, unless its input is donated"
            name, remark = "copy", Coded(reason, Code.STORED_FOR_UPDATE)
        self._write_block(name, node, *aliasing.unwritten(), stored, remark)
        return stored

    def _schedule_update(self, node: Node, update: Update) -> None:
        assert update.block
        stored = self._take_over(update.target, node)
        self._write_block("update", node, update.block, update.starts, stored, "only the new elements are written")
        self.provide(node.output, stored)

    def _write_block(self, name: str, node: Node, block: Tensor, starts: Index, stored: Stored, remark: str) -> None:
        fused, tensor = self._fused(name), node.outputs[0]
        built = self._build(fused, _build_block, self.context.processor, FusedAccessor(fused, block), stored, starts)
        if name != "copy":
            built = built._replace(nodes=list(dict.fromkeys([*built.nodes, node])))
            self.context.tensors[stored] = tensor
        self._launch(built, "copy", [stored], 0, (remark,), of=tensor, touched=block.count)

    def _schedule_procedures(self, nodes: Sequence[Node]) -> None:
        first, results = nodes[0], list(map(self._results_of, nodes))
        fused = self._fused(first.operator.name, first)
        sources = [[FusedAccessor(fused, tensor) for tensor in node.inputs] for node in nodes]
        built = self._build(fused, _build_procedures, self.context.processor, nodes, sources, results)
        for node, own in zip(nodes, results, strict=True):
            for tensor, stored in zip(node.outputs, own, strict=True):
                self.provide(tensor, stored)
        touched: Size | None = first.inputs[1].count if isinstance(first.operator, Scatter) else None
        writes = [stored for own in results for stored in own]
        self._launch(built, first.operator.name, writes, 0, (), anchor=first, touched=touched)

    def _results_of(self, node: Node) -> list[Stored]:
        procedure = node.operator
        assert isinstance(procedure, ops.Procedure)
        results = [new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs]
        if node in self._updates:
            results[0] = self._take_over(node.inputs[0], node)
        elif procedure.updates_first:
            reason = Coded(f"{procedure.name} changes it in place", Code.STORED_FOR_UPDATE)
            results[0] = self.copy(node.inputs[0], results[0].order, reason)
        return results


# Each of these builds a kernel from its arguments alone, as `KernelCache` needs.


def _build_plan(
    fused: FusedKernel,
    build: Callable[..., None],
    epilogue: FusedEpilogue,
    sources: Sequence[FusedAccessor],
    others: Sequence[Stored],
) -> Writes:
    build(fused.k, epilogue.arrange, *sources, *(ResultAccessor(fused, stored) for stored in others))
    return epilogue.writes


def _build_prologue(
    fused: FusedKernel, build: Callable[..., None], sources: Sequence[FusedAccessor], results: Sequence[Stored]
) -> Writes:
    build(fused.k, sources, *(ResultAccessor(fused, stored) for stored in results))
    return {}


def _build_splits(
    fused: FusedKernel, build: Callable[..., None], partials: Tensor, sources: Sequence[FusedAccessor]
) -> Writes:
    stored = new_stored(partials, ())

    def arrange(order: Order) -> Store:
        stored.order = order
        return ResultAccessor(fused, stored).__setitem__

    build(fused.k, arrange, *sources)
    return {partials: stored}


def _build_loops(
    fused: FusedKernel, processor: Processor, source: FusedAccessor, epilogue: FusedEpilogue, cost: int
) -> Writes:
    store, nest = epilogue.arrange(source.order), LoopNest.of(source, source.order, coalesces=False)
    processor.map_elements(fused.k, nest, store, cost)
    return epilogue.writes


def _build_block(
    fused: FusedKernel, processor: Processor, source: FusedAccessor, stored: Stored, start: Index
) -> Writes:
    def store(index: Index, value: Value) -> None:
        ResultAccessor(fused, stored)[tuple(a + b for a, b in zip(start, index, strict=True))] = value

    # What is not written leaves gaps only between the positions on the axes in front of the last partial one.
    partial = [axis for axis, size in enumerate(source.shape) if size != stored.extents[axis]]
    nest = LoopNest.of(
        source, stored.order, coalesces=all(size == 1 for size in source.shape[: max(partial, default=0)])
    )
    processor.map_elements(fused.k, nest, store, guessed_cost(source.nodes))
    return {}


def _build_procedures(
    fused: FusedKernel,
    processor: Processor,
    nodes: Sequence[Node],
    sources: Sequence[Sequence[FusedAccessor]],
    results: Sequence[Sequence[Stored]],
) -> Writes:
    procedure = nodes[0].operator
    assert isinstance(procedure, ops.Procedure)
    fused.nodes |= dict.fromkeys(nodes)
    if procedure.updates_first:
        fused.reads |= dict.fromkeys(own[0] for own in results)
    for index in processor.procedure_indices(fused.k, nodes[0], procedure):
        for node, operands, own in zip(nodes, sources, results, strict=True):
            fused.k.origins = node.origins
            procedure.run(fused.k, index, operands, [ResultAccessor(fused, stored) for stored in own])
    return {}


def _redirected(built: Built, moves: Sequence[tuple[Stored, Stored]]) -> Built:
    """The same code, writing to other buffers that are laid out alike."""
    for old, new in moves:
        assert offset_in(old, index := any_index(old.shape)) == offset_in(new, index)
    buffers: dict[Buffer | Size, Buffer] = {old.buffer: new.buffer for old, new in moves}
    return built._replace(kernel=replace(built.kernel, arguments=[buffers.get(x, x) for x in built.kernel.arguments]))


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
    """An output's buffer must spell its size as the output does, and a reshape may make `n` of `32 * (n // 32)`."""
    while tensor.node and isinstance(tensor.operator, ops.Reshape) and tensor.node.inputs[0].count == tensor.count:
        tensor = tensor.node.inputs[0]
    return tensor

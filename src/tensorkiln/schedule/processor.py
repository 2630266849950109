"""Kernel selection and generated loop nests: all that the schedule does differently for a CPU and for a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.graph import Graph, Node, Replacement, Rewriter, Rule, building, rule
from tensorkiln.host.program import Check, Stored
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.plan import Order, Plan, Planners, Store, innermost
from tensorkiln.ops.reduction import with_axes
from tensorkiln.schedule.fusion import FusionLimit
from tensorkiln.schedule.operands import FusedAccessor
from tensorkiln.sizes import Index, Shape
from tensorkiln.targets import Target


class Processor(ABC):
    planners: ClassVar[Planners]
    #: What limits fusion, and the rewrites that bring single nodes within that limit.
    fusion_limit: ClassVar[type[FusionLimit]] = FusionLimit
    rules: ClassVar[Sequence[Rule]] = ()

    def __init__(self, target: Target) -> None:
        self._target = target

    def plan_for(self, node: Node) -> Plan | None:
        plans = (planner(node, self._target) for planner in self.planners.get(type(node.operator), ()))
        return next((plan for plan in plans if plan is not None), None)

    def checks_for(self, nodes: Sequence[Node], stored: Sequence[Stored]) -> Iterator[Check]:
        """What must hold of the sizes of a kernel's nodes, given the tensors that it has in memory."""
        return iter(())

    @abstractmethod
    def map_elements(self, k: KernelBuilder, nest: LoopNest, store: Store, cost: int) -> None:
        """Store every element of the nest's source. `cost` is the work of making one."""

    @abstractmethod
    def procedure_indices(self, k: KernelBuilder, node: Node, procedure: ops.Procedure) -> Iterator[Index]:
        """Loop over this task's share of a procedure's space."""


#: Axes that are coalesced into one loop, outermost first.
LoopAxes = list[int]


class LoopNest(NamedTuple):
    """The loops of a generated kernel, after loop coalescing: axes share a loop wherever addresses allow."""

    source: FusedAccessor
    #: The layout that is stored, and its axes as loops.
    order: Order
    loops: list[LoopAxes]
    #: The loop along which loads are contiguous, if stores are so along another. The kernel then transposes.
    load_loop: LoopAxes | None
    #: Whether the store is a plain one, which allows any axes to be coalesced.
    coalesces: bool

    @staticmethod
    def of(source: FusedAccessor, order: Order, *, coalesces: bool) -> LoopNest:
        footprint = source.footprint
        loops: list[LoopAxes] = []
        for axis in order:
            if footprint.shape[axis] == 1:
                continue
            if coalesces and loops and footprint.can_coalesce(loops[-1][-1], axis):
                loops[-1].append(axis)
            else:
                loops.append([axis])
        read_along = innermost(source.order, source.shape)
        load_loop = next((loop for loop in loops[:-1] if read_along in loop), None)
        return LoopNest(source, order, loops, load_loop, coalesces)


def extents_of(shape: Shape, loops: Sequence[LoopAxes]) -> Shape:
    return tuple(sizes.product(shape[axis] for axis in loop) for loop in loops)


def index_at(shape: Shape, loops: Sequence[LoopAxes], positions: Index) -> Index:
    index: Index = (0,) * len(shape)
    for loop, position in zip(loops, positions, strict=True):
        index = with_axes(index, loop, sizes.unflatten(position, [shape[axis] for axis in loop]))
    return index


def choose_plans(graph: Graph, processor: Processor) -> tuple[list[Node], dict[Node, Plan]]:
    """The graph's nodes, with those that prepare the operands of tuned kernels in front of each, and the plans."""
    with_preparations = Graph()
    plans = {}
    for node in graph.nodes:
        if not all(tensor.is_constant for tensor in node.outputs):
            with building(with_preparations, node.origins):
                if plan := processor.plan_for(node):
                    plans[node] = plan
        with_preparations.nodes.append(node)
    return with_preparations.nodes, plans


def expand_composites(graph: Graph, processor: Processor) -> None:
    """Replace each composite that no tuned kernel takes by its expansion."""

    @rule(ops.Composite)
    def expand(node: Node) -> Replacement:
        assert isinstance(node.operator, ops.Composite)
        is_taken = not node.outputs[0].is_constant and processor.plan_for(node)
        return None if is_taken else node.operator.expand(*node.inputs)

    Rewriter().run(graph, [expand, *processor.rules])

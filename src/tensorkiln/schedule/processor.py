"""All that the schedule does differently for a CPU and for a GPU. `cpu` and `gpu` each give one of these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from tensorkiln import ops
from tensorkiln.graph import Node, Rule
from tensorkiln.host.program import Check, Stored
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.plan import Plan, Planners, Store
from tensorkiln.schedule.budget import Budget
from tensorkiln.schedule.walks import Walk
from tensorkiln.sizes import Index
from tensorkiln.targets import Target


class Processor(ABC):
    planners: ClassVar[Planners]
    #: What limits fusion, and the rewrites that bring single nodes within that limit.
    budget: ClassVar[type[Budget]] = Budget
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
    def map_elements(self, k: KernelBuilder, walk: Walk, store: Store, cost: int) -> None:
        """Store every element of the walk's source. `cost` is the work of making one."""

    @abstractmethod
    def procedure_indices(self, k: KernelBuilder, node: Node, procedure: ops.Procedure) -> Iterator[Index]:
        """Loop over this task's share of a procedure's space."""

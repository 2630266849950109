"""The tuned kernels for GPUs."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.graph import Node, Operator
from tensorkiln.library.plan import Plan
from tensorkiln.targets import Target

#: The first planner that gives a plan wins. A planner may add nodes to prepare its operands, once it has decided.
_PLANNERS: dict[type[Operator], tuple[Callable[[Node, Target], Plan | None], ...]] = {}


def plan_for(node: Node, target: Target) -> Plan | None:
    plans = (planner(node, target) for planner in _PLANNERS.get(type(node.operator), ()))
    return next((plan for plan in plans if plan is not None), None)

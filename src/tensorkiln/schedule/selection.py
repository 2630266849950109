"""Choosing a kernel for each node."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Replacement, Rewriter, building, rule
from tensorkiln.library import cpu, gpu
from tensorkiln.library.plan import Plan
from tensorkiln.schedule.budget import concatenate_in_rounds
from tensorkiln.targets import Target


def choose_plans(graph: Graph, target: Target) -> tuple[list[Node], dict[Node, Plan]]:
    """The graph's nodes, with those that prepare the operands of tuned kernels in front of each, and the plans."""
    with_preparations = Graph()
    plans = {}
    for node in graph.nodes:
        if not all(tensor.is_constant for tensor in node.outputs):
            with building(with_preparations, node.origins):
                if plan := _plan_for(node, target):
                    plans[node] = plan
        with_preparations.nodes.append(node)
    return with_preparations.nodes, plans


def expand_composites(graph: Graph, target: Target) -> None:
    """Replace each composite that no tuned kernel takes by its expansion."""

    @rule(ops.Composite)
    def expand(node: Node) -> Replacement:
        assert isinstance(node.operator, ops.Composite)
        is_taken = not node.outputs[0].is_constant and _plan_for(node, target)
        return None if is_taken else node.operator.expand(*node.inputs)

    Rewriter().run(graph, [expand, concatenate_in_rounds] if target.gpu else [expand])


def _plan_for(node: Node, target: Target) -> Plan | None:
    return gpu.plan_for(node, target) if target.gpu else cpu.plan_for(node, target)

"""Choosing a kernel for each node."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Replacement, Rewriter, building, rule
from tensorkiln.library.plan import Plan
from tensorkiln.schedule.processor import Processor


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

"""What the modes of reduced arithmetic share: choosing the products that take it, and saying why the others do not."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Graph, Node, Replacement, Rewriter, Rule, rule
from tensorkiln.passes.precision.cost_model import Arithmetic, Layer
from tensorkiln.passes.precision.size_deciders import DECIDES_A_SIZE, size_deciders


class ReducedArithmetic(ABC):
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic

    @abstractmethod
    def rewrite(self, product: Node) -> Replacement:
        """The product in this arithmetic."""

    def reason_for_float(self, product: Node) -> str | None:
        if (dtype := product.inputs[0].dtype).computed is not FLOAT32:
            return f"it is in {dtype}"
        if isinstance(product.operator, ops.Attention):
            return None
        return self.arithmetic.reason_for_float(Layer.of(product))

    def reasons(self, graph: Graph) -> dict[Node, str | None]:
        """For each product, why it stays in float, or None if it does not."""
        deciders = size_deciders(graph)
        return {
            node: DECIDES_A_SIZE if node in deciders else self.reason_for_float(node) for node in products_of(graph)
        }

    def apply(self, graph: Graph, rewriter: Rewriter, cleanup: Sequence[Rule] = ()) -> dict[Node, str | None]:
        """Rewrite the products that gain, and give the `reasons` of those that are left."""
        reasons = self.reasons(graph)
        chosen = {node for node, reason in reasons.items() if not reason}

        @rule(ops.MatMul, ops.Conv, ops.Attention)
        def reduce_arithmetic(node: Node) -> Replacement:
            return self.rewrite(node) if node in chosen else None

        if chosen:
            rewriter.run(graph, [reduce_arithmetic])
        if chosen and cleanup:
            rewriter.run(graph, cleanup)
        return reasons


def products_of(graph: Graph) -> list[Node]:
    """The matmuls, convolutions and attention that run in fp32 or fp64, in the graph and its bodies."""
    return [
        node
        for body in graph.walk()
        for node in body.nodes
        if isinstance(operator := node.operator, ops.MatMul | ops.Conv | ops.Attention)
        and not (operator.arithmetic or node.outputs[0].is_constant)
    ]


def has_one_weight(product: Node) -> bool:
    """Whether its second operand is one constant matrix, or constant filters."""
    weights = product.inputs[1]
    is_matrix = isinstance(product.operator, ops.MatMul) and weights.rank == 2
    return weights.is_constant and (is_matrix or isinstance(product.operator, ops.Conv))

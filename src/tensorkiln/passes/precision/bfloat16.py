"""Native bf16 products, for `precision="bf16"` and for models that are stored so. Their sums are in fp32."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16
from tensorkiln.graph import Graph, Node, Replacement, add_node
from tensorkiln.passes.precision.arithmetic import ReducedArithmetic, has_one_weight, products_of
from tensorkiln.passes.precision.cost_model import Arithmetic, Layer

#: Shorter sums gain little, and are often of positions or coordinates, which need their digits.
_MIN_DEPTH = 16
_MIN_ROUNDED_WEIGHTS = 1 << 18


class Bfloat16(ReducedArithmetic):
    def __init__(self, arithmetic: Arithmetic, *, rounds: bool) -> None:
        """Unless it `rounds`, it takes only the products whose operands are in bf16 already."""
        super().__init__(arithmetic)
        self._rounds = rounds

    def reasons(self, graph: Graph) -> dict[Node, str | None]:
        if self._rounds:
            return super().reasons(graph)
        stored_so = (node for node in products_of(graph) if node.inputs[0].dtype is BFLOAT16)
        return {node: self.reason_for_float(node) for node in stored_so}

    def reason_for_float(self, product: Node) -> str | None:
        x, weights = product.inputs[:2]
        depth = sizes.product(weights.shape[1:]) if isinstance(product.operator, ops.Conv) else x.shape[-1]
        if sizes.proves_at_most(depth, _MIN_DEPTH - 1):
            return "it sums too little to pay for converting"
        return super().reason_for_float(product)

    def unrounded(self, graph: Graph) -> set[Node]:
        """The layers that stay in float, and whose weights are so few that rounding them would only cost."""
        floats = (node for node in products_of(graph) if self._rounds and has_one_weight(node))
        return {node for node in floats if Layer.of(node).weights < _MIN_ROUNDED_WEIGHTS}

    def rewrite(self, product: Node) -> Replacement:
        assert isinstance(product.operator, ops.MatMul | ops.Conv | ops.Attention)
        return add_node(replace(product.operator, arithmetic=BFLOAT16), *product.inputs).outputs

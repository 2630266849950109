"""Native bf16 products, for `precision="bf16"` and for models that are stored so. Their sums are in fp32."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16
from tensorkiln.graph import Graph, Node, Replacement
from tensorkiln.library.plan import as_stored
from tensorkiln.passes.precision.arithmetic import ReducedArithmetic, products_of
from tensorkiln.passes.precision.cost_model import Arithmetic

#: Shorter sums gain little, and are often of positions or coordinates, which need their digits.
_MIN_DEPTH = 16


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
        is_attention = isinstance(product.operator, ops.Attention)
        if weights.is_constant and not is_attention and as_stored(weights).dtype is not BFLOAT16:
            return "its weights are too few to be rounded"
        return super().reason_for_float(product)

    def rewrite(self, product: Node) -> Replacement:
        assert isinstance(product.operator, ops.MatMul | ops.Conv | ops.Attention)
        return ops.apply(replace(product.operator, arithmetic=BFLOAT16), *product.inputs)

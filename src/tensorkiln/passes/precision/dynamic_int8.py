"""Dynamic int8 quantisation, for `precision="int8"`: needs no calibration, and takes only the layers that gain.

Weights are quantised per channel. Activations get a scale and a zero point for each row, in every run. A row of a
convolution is one im2col patch, so an outlier in one part of an image or a sound leaves the rest intact.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT8
from tensorkiln.graph import Graph, Node, Replacement, Tensor
from tensorkiln.ops.nn.conv_pool import im2col
from tensorkiln.ops.quantized.matmul import LARGEST_SAFE_PAIR
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE, dequantize, quantize_rows
from tensorkiln.passes.precision.arithmetic import ReducedArithmetic, has_one_weight
from tensorkiln.passes.precision.cost_model import FLOAT, Layer
from tensorkiln.passes.precision.integer_lowering import obstacle
from tensorkiln.passes.precision.qdq_propagation import quantized

#: Weights that are only stored as integers must be so many that fetching them as floats would take longer.
_MIN_STORED_WEIGHTS = 1 << 18
#: With fewer rows, a product on a GPU is as fast as its weights can be read.
_MIN_GPU_ROWS = 16
#: Quantising a smaller share of a model costs accuracy, and does not show in its time.
_MIN_SHARE = 0.05


class Int8(ReducedArithmetic):
    def _multiplies_integers(self, product: Node) -> bool:
        """If not, weights are only stored so. On a GPU, quantising the input must repay its dispatch."""
        if not (launch := self.arithmetic.launch_cost) or self.arithmetic.microkernel.rate <= 1:
            return self.arithmetic.microkernel.rate > 1
        layer = Layer.of(product)
        return layer.rows >= _MIN_GPU_ROWS and layer.rows * layer.weights >= 2 * launch

    def reason_for_float(self, product: Node) -> str | None:
        if isinstance(operator := product.operator, ops.Attention):
            return obstacle(product)
        if not has_one_weight(product):
            return "its second operand is not one constant matrix"
        if isinstance(operator, ops.Conv) and operator.groups > 1:
            return "each of its groups sums too little to pay for quantising its input"
        if product.output.dtype.computed is not FLOAT32 or self._multiplies_integers(product):
            return super().reason_for_float(product)
        if isinstance(operator, ops.MatMul):
            return "it is too small to gain" if Layer.of(product).weights < _MIN_STORED_WEIGHTS else None
        return super().reason_for_float(product) or "it is too small to gain"

    def reasons(self, graph: Graph) -> dict[Node, str | None]:
        reasons = super().reasons(graph)
        if any(node.operator.graphs for node in graph.nodes):
            return reasons  # Nobody knows how often a body runs.
        layers = {node: Layer.of(node) for node in reasons if has_one_weight(node)}
        gaining = [layer for node, layer in layers.items() if not reasons[node]]
        # On small inputs the time is that of fetching the weights.
        costs = (lambda layer: layer.weights, FLOAT.time)
        if any(sum(map(cost, gaining)) >= _MIN_SHARE * sum(map(cost, layers.values())) for cost in costs):
            return reasons
        negligible = f"all the layers that would gain are under {_MIN_SHARE:.0%} of the model's weights and of its work"
        return {node: reason or negligible for node, reason in reasons.items()}

    def rewrite(self, product: Node) -> Replacement:
        x, weights = product.inputs
        if quantized(weights):
            return None
        if not isinstance(conv := product.operator, ops.Conv):
            return self._multiply(x, weights, in_integers=self._multiplies_integers(product))
        filters = ops.transpose(weights, (*range(2, x.rank), 1, 0))
        return ops.move_axis(self._multiply(im2col(x, conv.windows), filters, in_integers=True), -1, 1)

    def _multiply(self, x: Tensor, filters: Tensor, *, in_integers: bool) -> Tensor:
        """Sums over all axes of the filters but their last, and as many of the last axes of `x`."""
        rank, depth = filters.rank - 1, sizes.product(filters.shape[:-1])
        rows, matrix = ops.cast(x, FLOAT32), ops.reshape(ops.cast(filters, FLOAT32), (depth, filters.shape[-1]))
        if in_integers:
            parts = zip(quantize_rows(rows, rank), (depth, 1, 1), strict=True)
            rows = dequantize(*(ops.reshape(part, (*x.shape[:-rank], length)) for part, length in parts))
        scale = ops.maximum(ops.divide(_abs_max(matrix), INT8.highest), SMALLEST_SCALE)
        if self.arithmetic.avoids_saturation:
            pairs = ops.add(*(ops.narrow(matrix, 0, first, depth // 2, step=2) for first in (0, 1)))
            # Rounding can add half a code to each of the two.
            scale = ops.maximum(scale, ops.divide(_abs_max(pairs), LARGEST_SAFE_PAIR - 1))
        weights = dequantize(ops.cast(ops.elementwise("round", ops.divide(matrix, scale)), INT8), scale)
        return ops.cast(ops.matmul(rows, weights), x.dtype)


def _abs_max(matrix: Tensor) -> Tensor:
    return ops.reduce("maximum", ops.elementwise("absolute", matrix), [0])

"""Dynamic int8 quantisation, for `precision="int8"`: needs no calibration, and takes only the layers that gain.

Weights are quantised per channel. Activations get a scale and a zero point for each row, in every run. A row of a
convolution is one im2col patch, so an outlier in one part of an image or a sound leaves the rest intact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT8
from tensorkiln.graph import Graph, Node, Replacement, Rule, Tensor, rule
from tensorkiln.ops.nn.conv_pool import im2col
from tensorkiln.ops.quantized.matmul import LARGEST_SAFE_PAIR
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE, dequantize, quantize_rows
from tensorkiln.passes.precision.qdq_propagation import quantized
from tensorkiln.targets import Target

# What a row costs beside its product, in float multiply-adds of single elements.
_ROW_COST = 4000
_INPUT_COST = 40
_OUTPUT_COST = 12
#: Fewer weights than this take less time than one more dispatch.
_MIN_WEIGHTS = 1 << 15
#: Weights that are only stored as integers must be so many that fetching them as floats would take longer.
_MIN_STORED_WEIGHTS = 1 << 18
#: Midway between small maps and large ones, since one program serves every size.
_WINOGRAD_SPEEDUP = 2.5
#: Quantising a smaller share of a model costs accuracy, and does not show in its time.
MIN_SHARE = 0.05
_LARGE_SIZE = 1 << 16


@dataclass(frozen=True)
class Int8:
    #: How many times as fast as floats the slowest of the targets multiplies integers.
    speedup: float
    #: Whether weights give up about half a bit, so that x86 can add pairs of products in 16 bits without saturating.
    avoids_saturation: bool

    @staticmethod
    def for_targets(targets: Sequence[Target]) -> Int8:
        can_saturate = any("+avx2" in each.features and not each.integer_dot for each in targets)
        return Int8(min(map(_speedup, targets)), can_saturate)

    def reason_to_skip(self, product: Node) -> str | None:
        """Why a product should stay in float, if it should."""
        (x, weights), conv = product.inputs, product.operator
        if x.dtype.computed is not FLOAT32:
            return f"it is in {x.dtype}"
        if not weights.is_constant or (isinstance(conv, ops.MatMul) and weights.rank != 2):
            return "its second operand is not one constant matrix"
        if isinstance(conv, ops.Conv) and conv.groups > 1:
            return "each of its groups sums too little to pay for quantising its input"
        columns = weights.shape[0 if isinstance(conv, ops.Conv) else 1]
        assert isinstance(columns, int) and isinstance(weights.count, int)
        if weights.count < (_MIN_WEIGHTS if self.speedup > 1 else _MIN_STORED_WEIGHTS):
            return "it is too small to gain"
        if self.speedup <= 1:
            return "this target multiplies integers no faster than floats" if isinstance(conv, ops.Conv) else None
        overhead = _ROW_COST + _INPUT_COST * weights.count // columns + _OUTPUT_COST * columns
        cost = weights.count / self.speedup + overhead
        if cost >= weights.count:
            return "it is too thin to pay for quantising its input"
        return "Winograd's algorithm is as fast" if cost >= _float_row_cost(product) else None

    def is_negligible(self, graph: Graph) -> bool:
        """Whether the layers that gain are too small a share of the model, on small and on large inputs alike."""
        if any(node.operator.graphs for node in graph.nodes):
            return False  # Nobody knows how often a body runs.
        products = (node for node in graph.nodes if isinstance(node.operator, ops.MatMul | ops.Conv))
        layers = [node for node in products if node.inputs[1].is_constant and not node.output.is_constant]
        gaining = [layer for layer in layers if not self.reason_to_skip(layer)]
        costs = (_cost_on_small_inputs, _cost_on_large_inputs)
        return all(sum(map(cost, gaining)) < MIN_SHARE * sum(map(cost, layers)) for cost in costs)

    def rule(self) -> Rule:
        @rule(ops.MatMul, ops.Conv)
        def quantize_layer(node: Node) -> Replacement:
            x, weights = node.inputs
            if x.is_constant or quantized(weights) or self.reason_to_skip(node):
                return None
            if not isinstance(conv := node.operator, ops.Conv):
                return self._multiply(x, weights)
            filters = ops.transpose(weights, (*range(2, x.rank), 1, 0))
            return ops.move_axis(self._multiply(im2col(x, conv.windows), filters), -1, 1)

        return quantize_layer

    def _multiply(self, x: Tensor, filters: Tensor) -> Tensor:
        """Sums over all axes of the filters but their last, and as many of the last axes of `x`."""
        rank, depth = filters.rank - 1, sizes.product(filters.shape[:-1])
        rows, matrix = ops.cast(x, FLOAT32), ops.reshape(ops.cast(filters, FLOAT32), (depth, filters.shape[-1]))
        if self.speedup > 1:
            parts = zip(quantize_rows(rows, rank), (depth, 1, 1), strict=True)
            rows = dequantize(*(ops.reshape(part, (*x.shape[:-rank], length)) for part, length in parts))
        scale = ops.maximum(ops.divide(_abs_max(matrix), INT8.highest), SMALLEST_SCALE)
        if self.avoids_saturation:
            pairs = ops.add(*(ops.narrow(matrix, 0, first, depth // 2, step=2) for first in (0, 1)))
            # Rounding can add half a code to each of the two.
            scale = ops.maximum(scale, ops.divide(_abs_max(pairs), LARGEST_SAFE_PAIR - 1))
        weights = dequantize(ops.cast(ops.elementwise("round", ops.divide(matrix, scale)), INT8), scale)
        return ops.cast(ops.matmul(rows, weights), x.dtype)


def _float_row_cost(layer: Node) -> float:
    conv = layer.operator
    is_winograd = isinstance(conv, ops.Conv) and [window[:3] for window in conv.windows] == [(3, 1, 1)] * 2
    return _at_large_size(layer.inputs[1].count) / (_WINOGRAD_SPEEDUP if is_winograd else 1)


def _cost_on_small_inputs(layer: Node) -> float:
    """Memory-bound: the cost is that of fetching the weights."""
    return _at_large_size(layer.inputs[1].count)


def _cost_on_large_inputs(layer: Node) -> float:
    columns = layer.output.shape[1 if isinstance(layer.operator, ops.Conv) else -1]
    return _float_row_cost(layer) * _at_large_size(layer.output.count) / max(_at_large_size(columns), 1)


def _at_large_size(size: sizes.Size) -> int:
    """The size with every symbol large. Its guess will not do, since no result may depend on one."""
    return sizes.evaluate(size, dict.fromkeys(sizes.symbols_of(size), _LARGE_SIZE))


def _abs_max(matrix: Tensor) -> Tensor:
    return ops.reduce("maximum", ops.elementwise("absolute", matrix), [0])


def _speedup(target: Target) -> float:
    """From the instructions that four products take: one with a dot product, three on x86, four on plain NEON."""
    return 3.3 if target.integer_dot else 4 / 3 if target.architecture == "x86-64" else 1

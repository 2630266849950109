"""Lowering of QDQ matmuls and convolutions to integer ones, with zero-point compensation.

With `a` and `b` for codes, `Σ (a - a₀)(b - b₀) = Σ ab - a₀ Σ b - b₀ Σ (a - a₀)` (Jacob et al., CVPR 2018). The sums of
the weights are constants, and most files have `b₀ = 0`, so the kernel computes little but the first term.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT8, INT32, UINT8
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import (
    operator_of,
    source_of,
)
from tensorkiln.ops.quantized.matmul import IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import Dequantize, Quantize, with_sign
from tensorkiln.ops.quantized.weight_only import pack_codes, weight_only_matmul
from tensorkiln.ops.views import numbers
from tensorkiln.passes.precision.qdq_propagation import (
    Quantized,
    quantized,
    sink_dequantize_past_pad_or_resize,
)

#: Fewer weights with one scale would take more memory in a padded block than as floats.
_MIN_RUN = 6
_MAX_TERMS = int(INT32.highest // UINT8.highest**2)


def obstacle(product: Node) -> str | None:
    """What keeps a product off the integer kernels, if anything does."""
    if isinstance(product.operator, ops.Attention):
        return "attention multiplies activations by activations"
    a, b = map(quantized, product.inputs)
    if not a or not b:
        return f"its {'weights are' if a else 'input is' if b else 'operands are'} not quantised to eight bits"
    if isinstance(product.operator, ops.Conv):
        others = range(1, b.codes.rank)
        is_factorable = a.zero.count == 1 and a.is_uniform(*others) and b.is_uniform(*others)
    else:
        is_factorable = a.is_uniform(-1) and b.is_uniform(-2)
    if not is_factorable:
        return "a scale or a zero point varies along an axis that it sums over"
    if product.output.dtype.is_float and not b.codes.is_constant:
        return "both its operands are activations, and packing one in every run would cost what integers gain"
    depth = sizes.product(b.codes.shape[1:]) if isinstance(product.operator, ops.Conv) else b.codes.shape[-2]
    if product.output.dtype.is_float and not sizes.proves_at_most(depth, _MAX_TERMS):
        return "it sums so many products that an int32 could overflow"
    return None


@rule(ops.MatMul, ops.Conv)
def lower_to_integer_product(node: Node) -> Replacement:
    a, b = map(quantized, node.inputs)
    if not a or not b or obstacle(node):
        return None
    a = a._replace(codes=with_sign(a.codes, UINT8), zero=with_sign(a.zero, UINT8))
    b = b._replace(codes=with_sign(b.codes, INT8), zero=with_sign(b.zero, INT8))
    if isinstance(conv := node.operator, ops.Conv):
        sums, b_scale = _convolve(conv, a, b), ops.along(b.scale, 1, b.scale.rank)
    else:
        sums, b_scale = _multiply(a, b), b.scale

    computed = node.output.dtype.computed
    sums, a_scale, b_scale = (ops.cast(x, computed) for x in (sums, a.scale, b_scale))
    if a_scale.is_constant and a_scale.count == 1:
        return ops.cast(ops.multiply(sums, ops.multiply(a_scale, b_scale)), node.output.dtype)
    return ops.cast(ops.multiply(ops.multiply(sums, b_scale), a_scale), node.output.dtype)


def _multiply(a: Quantized, b: Quantized) -> Tensor:
    sums = ops.apply(IntegerMatMul(), a.codes, b.codes)
    if not _is_zero(a.zero):
        sums = ops.subtract(sums, ops.multiply(_int32(a.zero), ops.reduce("add", _int32(b.codes), [-2])))
    if not _is_zero(b.zero):
        rows = ops.subtract(ops.reduce("add", _int32(a.codes), [-1]), ops.multiply(_int32(a.zero), a.codes.shape[-1]))
        sums = ops.subtract(sums, ops.multiply(_int32(b.zero), rows))
    return sums


def _convolve(conv: ops.Conv, a: Quantized, b: Quantized) -> Tensor:
    rank = b.codes.rank

    def centered_sums(weights: Tensor) -> Tensor:
        sums = ops.apply(IntegerConv(conv.windows, conv.groups), a.codes, weights, ops.reshape(a.zero, ()))
        totals = ops.along(ops.reduce("add", _int32(weights), range(1, rank)), 1, rank)
        return sums if _is_zero(a.zero) else ops.subtract(sums, ops.multiply(_int32(a.zero), totals))

    if _is_zero(b.zero):
        return centered_sums(b.codes)
    # The second term is built first, so that it is ready when the main product's epilogue wants it.
    ones = ops.full(ops.with_axis(b.codes.shape, 0, 1) if conv.groups == 1 else b.codes.shape, 1, INT8)
    excess = ops.multiply(centered_sums(ones), ops.along(_int32(b.zero), 1, rank))
    return ops.subtract(centered_sums(b.codes), excess)


def _int32(codes: Tensor) -> Tensor:
    return ops.cast(codes, INT32)


def _is_zero(zero: Tensor) -> bool:
    return zero.is_constant and not ops.value_of(zero).any()


@rule(ops.MatMul)
def keep_weights_quantized(node: Node) -> Replacement:
    """Weight-only quantisation: with float activations, per-channel or block-wise weights stay quantised in memory."""
    x, weights = node.inputs
    if not weights.is_constant or weights.rank != 2 or x.is_constant or x.dtype.computed is not FLOAT32:
        return None
    blocks = _as_blocks(weights) if obstacle(node) else None
    if not blocks or not blocks.is_uniform(1) or not blocks.codes.dtype.is_integer:
        return None
    count, run, columns = numbers(blocks.codes.shape)
    if not count * columns or run < _MIN_RUN:
        return None
    codes, scales, zeros = (ops.move_axis(each, 2, 0) for each in blocks)
    zeros = ops.add(ops.cast(zeros, UINT8), -codes.dtype.lowest)
    scales, zeros = (
        ops.reshape(ops.broadcast_to(each, (columns, count, 1)), (columns, count)) for each in (scales, zeros)
    )
    packed, bits = pack_codes(codes)
    return weight_only_matmul(x, packed, scales, zeros, bits, run)


def _as_blocks(matrix: Tensor) -> Quantized | None:
    """The parts of a quantised matrix, as `[blocks, block, columns]`."""
    if parts := quantized(matrix):
        return Quantized(*(ops.unsqueeze(part, 0) for part in parts))
    is_transposed = isinstance(matrix.operator, ops.Transpose)
    joined = source_of(matrix) if is_transposed else matrix
    if not isinstance(joined.operator, ops.Reshape) or not (parts := quantized(source_of(joined))):
        return None
    if parts.codes.rank != 3 or parts.codes.shape[0 if is_transposed else 2] != matrix.shape[1]:
        return None
    return Quantized(*(ops.move_axis(part, 0, 2) for part in parts)) if is_transposed else parts


@rule(Quantize, Dequantize)
def expand_quantization(node: Node) -> Replacement:
    return operator_of(node, ops.Composite).expand(*node.inputs)


RULES = (sink_dequantize_past_pad_or_resize, lower_to_integer_product, keep_weights_quantized)

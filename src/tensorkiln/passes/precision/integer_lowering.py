"""Lowering of QDQ matmuls and convolutions to integer ones, with zero-point compensation and requantisation.

With `a` and `b` for codes, `Σ (a - a₀)(b - b₀) = Σ ab - a₀ Σ b - b₀ Σ (a - a₀)` (Jacob et al., CVPR 2018). The sums of
the weights are constants, and most files have `b₀ = 0`, so the kernel computes little but the first term.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT8, INT32, UINT8
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import (
    both_orders,
    inputs_of,
    only_reader,
    operands,
    operator_of,
    source_of,
    unbroadcast,
)
from tensorkiln.ops.quantized.matmul import BlockQuantizedMatMul, IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import Dequantize, Quantize, dequantize, saturate, to_codes, with_sign
from tensorkiln.passes.precision.qdq_propagation import (
    Quantized,
    is_positive,
    quantized,
    sink_dequantize_past_pad_or_resize,
)

_MAX_DEPTH = 12
_MAX_TERMS = int(INT32.highest // UINT8.highest**2)
#: Scales between this and its reciprocal can be combined with no fear of leaving the range of a float.
_SMALLEST_MODERATE_SCALE = 2.0**-40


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
    if not blocks or not blocks.is_uniform(1):
        return None
    shape = ops.with_axis(blocks.codes.shape, 1, 1)
    return ops.apply(BlockQuantizedMatMul(), x, blocks.codes, *(ops.broadcast_to(each, shape) for each in blocks[1:]))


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


@rule(Quantize)
def fold_requantization(node: Node) -> Replacement:
    """Nothing can rely on the last bit of a sum, so the division may fold into the scales that precede it."""
    x, scale, zero = node.inputs[0], *map(unbroadcast, node.inputs[1:])
    if x.dtype is not FLOAT32 or x.is_constant or scale.count != 1 or not is_positive(scale):
        return None
    size = ops.value_of(scale).item()
    if not _SMALLEST_MODERATE_SCALE < size < 1 / _SMALLEST_MODERATE_SCALE or not _follows_sum(x, _MAX_DEPTH):
        return None
    scaled, restored = _scaled(x, 1 / size), _round_trip(node.output)
    if not restored or (middle := ops.number_in(zero)) is None or not _stays_in_epilogue(restored):
        return to_codes(scaled, zero)
    steps = saturate(ops.elementwise("round", scaled), zero.dtype.lowest - middle, zero.dtype.highest - middle)
    return {restored: ops.multiply(steps, size)}


def _round_trip(codes: Tensor) -> Tensor | None:
    """The result of dequantising the codes with their own scale and zero point, if nothing else reads them."""
    reader = only_reader(codes)
    if not reader or not isinstance(reader.operator, Dequantize) or not isinstance(codes.operator, Quantize):
        return None
    is_inverse = list(map(unbroadcast, reader.inputs[1:])) == list(map(unbroadcast, inputs_of(codes)[1:]))
    return reader.output if is_inverse else None


def _stays_in_epilogue(restored: Tensor) -> bool:
    """Whether it goes on in the same epilogue, and so need never be an integer. Of two that meet, one must wait."""
    if not (reader := only_reader(restored)) or not isinstance(reader.operator, ops.Elementwise):
        return False
    others = [parts.codes for x in reader.inputs if x is not restored and (parts := quantized(x))]
    return not any(only_reader(codes) and only_reader(codes.uses[0].output) for codes in others)


def _follows_sum(x: Tensor, depth: int) -> bool:
    operator = x.operator
    if isinstance(operator, IntegerConv | IntegerMatMul | ops.MatMul | ops.Conv | ops.Normalize | ops.Attention):
        return True
    if (terms := operands(x, "add")) and all(map(quantized, terms)):
        return True
    passes_on = isinstance(operator, ops.Elementwise | ops.Cast | ops.View) and not x.is_constant
    return passes_on and depth > 0 and any(_follows_sum(source, depth - 1) for source in inputs_of(x))


def _scaled(x: Tensor, factor: float) -> Tensor:
    """Multiply by a positive factor, folding it into constants where possible."""
    return _absorbing(x, factor, _MAX_DEPTH) or ops.multiply(x, factor)


def _absorbing(x: Tensor, factor: float, depth: int) -> Tensor | None:
    if unbroadcast(x).is_constant:
        return ops.broadcast_to(ops.multiply(unbroadcast(x), factor), x.shape)
    if (parts := quantized(x)) and parts.scale.is_constant:
        return dequantize(parts.codes, ops.multiply(parts.scale, factor), parts.zero)
    if not only_reader(x) or not depth or not isinstance(operator := x.operator, ops.Elementwise):
        return None
    for source, other in both_orders(operands(x, "multiply")):
        if unbroadcast(other).is_constant:
            return ops.multiply(source, _scaled(other, factor))
    if operator.operation not in ("add", "subtract", "maximum", "minimum"):
        return None
    first, second = (_absorbing(source, factor, depth - 1) for source in inputs_of(x))
    return first and second and ops.apply(operator, first, second)


@rule(Quantize, Dequantize)
def expand_quantization(node: Node) -> Replacement:
    return operator_of(node, ops.Composite).expand(*node.inputs)


RULES = (sink_dequantize_past_pad_or_resize, lower_to_integer_product, keep_weights_quantized)

"""ONNX Runtime's contrib operators (`com.microsoft`) other than attention.

Fused ones are decomposed, and the schedule fuses them in its own way. Quantised ones become their float operator
between `Dequantize` and `Quantize`.
"""

from __future__ import annotations

from functools import reduce

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32, UINT8, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.operators.activations import activate
from tensorkiln.frontends.onnx.operators.arithmetic import gemm, scaled
from tensorkiln.frontends.onnx.operators.conv_pool import avg_pool, conv, global_average_pool
from tensorkiln.frontends.onnx.operators.quantization import quantize_dynamically
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import divide_evenly
from tensorkiln.ops.data_checks import embedding_lookup
from tensorkiln.ops.nn.activations import leaky_relu, swish
from tensorkiln.ops.nn.normalization import affine, group_norm, norm_statistics
from tensorkiln.ops.quantized.qdq import dequantize, quantize

_EPSILON = 1e-12


def _total(*terms: Tensor | None) -> Tensor:
    return reduce(ops.add, filter(None, terms))


@converter("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: SourceNode, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.elementwise("gelu_tanh" if node.op_type == "FastGelu" else "gelu", _total(x, bias))


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: SourceNode, x: Tensor) -> Tensor:
    return swish(x, node.number("alpha", 1.702))


@converter("BiasSplitGelu", domain=MICROSOFT)
def split_gelu(node: SourceNode, x: Tensor, bias: Tensor) -> Tensor:
    x = ops.add(x, bias)
    half = divide_evenly(x.shape[-1], 2)
    return ops.multiply(ops.narrow(x, -1, 0, half), ops.elementwise("gelu", ops.narrow(x, -1, half, half)))


@converter("BiasAdd", domain=MICROSOFT)
def bias_add(node: SourceNode, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return _total(x, bias, skip)


@converter("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, letter: str) -> Tensor:
        x = ops.move_axis(x, 0, -2) if node.flag(f"transBatch{letter}") else x
        return ops.move_axis(x, -1, -2) if node.flag(f"trans{letter}") and x.rank > 1 else x

    return scaled(ops.matmul(arranged(a, "A"), arranged(b, "B")), node.number("alpha", 1))


@converter("FusedGemm", domain=MICROSOFT, ignorable=["c"])
def fused_gemm(node: SourceNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    names = (f"activation_{letter}" for letter in ("alpha", "beta", "gamma"))
    return _activated(node, gemm(node, a, b, c), [node.number(name) for name in names if node.has(name)])


@converter("FusedConv", domain=MICROSOFT)
def fused_conv(
    node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    return _activated(node, _total(conv(node, x, weights, bias), skip), node.numbers("activation_params", []))


def _activated(node: SourceNode, x: Tensor, parameters: list[float]) -> Tensor:
    return activate(name, x, parameters) if (name := node.text("activation", "")) else x


@converter("NhwcConv", domain=MICROSOFT)
def channels_last_conv(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.move_axis(conv(node, ops.move_axis(x, -1, 1), ops.move_axis(weights, -1, 1), bias), 1, -1)


@converter("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    node: SourceNode, x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    require_rank(x, "an input", 4)
    axis = -1 if node.flag("channels_last", True) else 1
    if skip is not None and skip.rank == 2:
        skip = ops.move_axis(ops.unsqueeze(skip, 2, 3), 1, axis)
    x = _total(x, skip, bias and ops.along(bias, axis, 4))
    y = group_norm(ops.move_axis(x, axis, 1), node.integer("groups"), node.number("epsilon", 1e-5), scale, shift)
    return [ops.move_axis(swish(y) if node.flag("activation") else y, 1, axis), x]


@converter("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    node: SourceNode, x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    x, epsilon = _total(x, bias, skip), node.number("epsilon", _EPSILON)
    is_centered = node.op_type == "SkipLayerNormalization"
    y = affine(ops.normalize(x, [-1], epsilon, is_centered=is_centered), scale, shift)
    return [y, *norm_statistics(x, [-1], epsilon, FLOAT32, is_centered=is_centered), x]


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(node: SourceNode, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    return skip_layer_norm(node, x, skip, scale, None, bias)


@converter("EmbedLayerNormalization", domain=MICROSOFT, ignorable=["mask_index_type"])
def embed_layer_norm(
    node: SourceNode,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> list[Tensor]:
    require_rank(tokens, "input_ids", 2)
    (batch, length), longest = tokens.shape, position_table.shape[0]
    if positions is None:
        ops.require(sizes.at_most(length, longest), "got {0} tokens, but has only {1} positions", length, longest)
    x = _total(
        embedding_lookup(token_table, tokens, "input_ids"),
        embedding_lookup(position_table, positions, "position_ids")
        if positions
        else ops.narrow(position_table, 0, 0, length),
        segments
        and segment_table
        and embedding_lookup(segment_table, ops.with_shape(segments, tokens.shape), "segment_ids"),
    )
    counts = ops.full([batch], 0, INT32)
    if mask is not None:
        is_token = ops.equal(ops.with_shape(mask, tokens.shape), 1)
        counts = ops.squeeze(ops.reduce("add", ops.cast(is_token, INT32), [1]), 1)
    return [affine(ops.normalize(x, [-1], node.number("epsilon", _EPSILON)), scale, shift), counts, x]


def _parameter(parameter: Tensor) -> Tensor:
    return ops.reshape(parameter, []) if parameter.count == 1 else parameter


def _dequantized(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantize(codes, _parameter(scale), zero and _parameter(zero))


def _quantized(x: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: DType) -> Tensor:
    if scale is None:
        raise ModelError("needs a scale for its result")
    return quantize(x, ops.cast(_parameter(scale), x.dtype), _parameter(zero) if zero else ops.scalar(0, dtype))


@converter("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_binary(
    node: SourceNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    operation = ops.add if node.op_type == "QLinearAdd" else ops.multiply
    y = operation(_dequantized(a, a_scale, a_zero), _dequantized(b, b_scale, b_zero))
    return _quantized(y, scale, zero, a.dtype)


@converter("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=MICROSOFT)
def quantized_activation(
    node: SourceNode, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    y = _dequantized(x, x_scale, x_zero)
    if node.op_type == "QLinearSigmoid":
        y = ops.elementwise("sigmoid", y)
    elif node.op_type == "QLinearLeakyRelu":
        y = leaky_relu(y, node.number("alpha", 0.01))
    else:
        axis = node.axis(x.rank, default=-1)
        shape = (*x.shape[:axis], sizes.product(x.shape[axis:])) if node.integer("opset", 13) < 13 else x.shape
        y = ops.reshape(ops.softmax(ops.reshape(y, shape), axis), x.shape)
    return _quantized(y, scale, zero, x.dtype)


@converter("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def quantized_average_pool(
    node: SourceNode, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    channels = -1 if node.flag("channels_last") else 1
    pool = avg_pool if node.op_type == "QLinearAveragePool" else global_average_pool
    y = pool(node, _dequantized(ops.move_axis(x, channels, 1), x_scale, x_zero))
    return ops.move_axis(_quantized(y, scale, zero, x.dtype), 1, channels)


@converter("QLinearConcat", domain=MICROSOFT)
def quantized_concat(node: SourceNode, scale: Tensor, zero: Tensor, *triples: Tensor) -> Tensor:
    if not triples or len(triples) % 3:
        raise ModelError(f"needs a scale and a zero point for each tensor, but got {len(triples)} inputs for them all")
    pieces = [_dequantized(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _quantized(ops.concat(pieces, node.axis(pieces[0].rank)), scale, zero, zero.dtype)


@converter("QGemm", domain=MICROSOFT)
def quantized_gemm(
    node: SourceNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    axis = 0 if node.flag("transB") else 1
    weights = _dequantized(b, ops.along(b_scale, axis, 2), ops.along(b_zero, axis, 2))
    y = gemm(node, _dequantized(a, a_scale, a_zero), weights)
    if bias is not None:
        unit = ops.multiply(ops.multiply(_parameter(a_scale), b_scale), node.number("alpha", 1))
        y = ops.add(y, ops.multiply(ops.cast(bias, FLOAT32), unit))
    return y if scale is None else _quantized(y, scale, zero, a.dtype)


@converter("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_matmul(
    node: SourceNode,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = ops.matmul(_dequantized(a, a_scale, a_zero), _dequantized(b, b_scale, b_zero))
    return y if bias is None else ops.add(y, bias)


@converter("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    node: SourceNode, x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(node, x)
    return scaled_matmul(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converter(
    "MatMulNBits",
    domain=MICROSOFT,
    limits="2, 4 or 8 bits, and no `g_idx` or `weight_prepacked`.",
    ignorable=["accuracy_level"],
)
def matmul_n_bits(
    node: SourceNode,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    depth, columns, block, bits = *map(node.integer, ("K", "N", "block_size")), node.integer("bits", 4)
    if groups is not None or bits not in (2, 4, 8) or node.flag("weight_prepacked"):
        raise UnsupportedError("is supported with 2, 4 or 8 bits, and without g_idx or weight_prepacked")
    if min(depth, columns, block) < 1 or block % 8:
        raise ModelError(f"needs a positive K and N and blocks of whole bytes, but got {depth}, {columns} and {block}")
    ops.require_equal(x.shape[-1] if x.rank else 0, depth, "got rows of {0} elements, but its weights are for {1}")
    blocks = -(-depth // block)
    codes = ops.reshape(_unpacked(packed, bits, columns, blocks * block, "weights"), (columns, blocks, block))
    scales = _shaped(scales, (columns, blocks, 1), "scales")
    if zeros is None:
        weights = dequantize(codes, scales, ops.scalar(1 << (bits - 1), codes.dtype))
    elif zeros.dtype is UINT8:
        weights = dequantize(codes, scales, ops.unsqueeze(_unpacked(zeros, bits, columns, blocks, "zero points"), 2))
    else:
        centered = ops.subtract(ops.cast(codes, zeros.dtype), _shaped(zeros, scales.shape, "zero points"))
        weights = ops.multiply(centered, scales)
    if blocks * block > depth:
        # What fills the last block is arbitrary, and meets zeros.
        x = ops.pad_axis(x, -1, 0, blocks * block - depth)
    y = ops.matmul(x, ops.transpose(ops.reshape(weights, (columns, blocks * block)), (1, 0)))
    return y if bias is None else ops.add(y, bias)


def _shaped(x: Tensor, shape: sizes.Shape, what: str) -> Tensor:
    ops.require_equal(x.count, sizes.product(shape), f"got {{0}} elements of {what}, but needs {{1}}")
    return ops.reshape(x, shape)


def _unpacked(packed: Tensor, bits: int, rows: int, length: int, what: str) -> Tensor:
    """`[rows, length]` codes. Each row starts a new byte, and fills each from its lowest bit."""
    if packed.dtype is not UINT8:
        raise ModelError(f"needs {what} of type uint8, but got {packed.dtype}")
    fields = _shaped(packed, (rows, -(-length * bits // 8), 1), what)
    if bits < 8:
        shifted = ops.elementwise("shift_right", fields, ops.constant(range(0, 8, bits), UINT8))
        fields = ops.cast(ops.elementwise("and", shifted, (1 << bits) - 1), DType.of(f"uint{bits}"))
    return ops.narrow(ops.reshape(fields, (rows, fields.count // rows)), 1, 0, length)

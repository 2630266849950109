"""ONNX Runtime's operators on 8-bit tensors. Each becomes its float operator between `Dequantize` and `Quantize`.

The passes then find the integer products, as they do in a QDQ file.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.operators.arithmetic import gemm
from tensorkiln.frontends.onnx.operators.attention import contrib_attention
from tensorkiln.frontends.onnx.operators.conv_pool import avg_pool, global_average_pool
from tensorkiln.frontends.onnx.operators.microsoft import embed_layer_norm
from tensorkiln.frontends.onnx.operators.quantization import quantize_dynamically, quantized_conv
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.activations import leaky_relu
from tensorkiln.ops.quantized.qdq import dequantize, quantize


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


@converter("QLinearWhere", domain=MICROSOFT)
def quantized_select(
    node: SourceNode,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    y = ops.select(condition, _dequantized(a, a_scale, a_zero), _dequantized(b, b_scale, b_zero))
    return _quantized(y, scale, zero, a.dtype)


@converter("QLinearConv", domain=MICROSOFT)
def quantized_conv_in_any_layout(node: SourceNode, x: Tensor, *others: Tensor) -> Tensor:
    channels = -1 if node.flag("channels_last") else 1
    return ops.move_axis(quantized_conv(node, ops.move_axis(x, channels, 1), *others), 1, channels)


@converter("QAttention", domain=MICROSOFT, limits="As for Attention.", ignorable=["mask_filter_value"])
def quantized_attention(
    node: SourceNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Only the projections are in integers."""
    x, weights = _dequantized(x, x_scale, x_zero), _dequantized(weights, weights_scale, weights_zero)
    return contrib_attention(node, x, weights, bias, mask, past)


@converter("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_norm(
    node: SourceNode,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gains: Tensor,
    shifts: Tensor,
    mask: Tensor | None,
    *parameters: Tensor | None,
) -> list[Tensor]:
    """The parameters are the scales of the five quantised inputs, and then their zero points."""

    def restored(number: int, codes: Tensor) -> Tensor:
        if len(parameters) != 10 or (scale := parameters[number]) is None:
            raise ModelError("needs a scale and a zero point for each quantised input")
        return _dequantized(codes, scale, parameters[5 + number])

    tables = restored(0, token_table), restored(1, position_table), segment_table and restored(2, segment_table)
    return embed_layer_norm(node, tokens, segments, *tables, restored(3, gains), restored(4, shifts), mask)[:2]

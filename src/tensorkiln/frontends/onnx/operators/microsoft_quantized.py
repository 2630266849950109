"""What ONNX Runtime's quantisers write. Each becomes its float operator between `Dequantize` and `Quantize`."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, UINT8, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.operators.conv_pool import global_average_pool, mean_pool
from tensorkiln.frontends.onnx.operators.linalg import gemm
from tensorkiln.frontends.onnx.operators.quantization import quantize_dynamically
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.activations import leaky_relu
from tensorkiln.ops.quantized.qdq import dequantize, quantize


def _parameter(parameter: Tensor) -> Tensor:
    return ops.reshape(parameter, []) if parameter.count == 1 else parameter


def _floats(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantize(levels, _parameter(scale), zero and _parameter(zero))


def _levels(x: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: DType) -> Tensor:
    if scale is None:
        raise ModelError("needs a scale for its result")
    return quantize(x, ops.cast(_parameter(scale), x.dtype), _parameter(zero) if zero else ops.scalar(0, dtype))


@converter("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def combine(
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
    return _levels(operation(_floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero)), scale, zero, a.dtype)


@converter("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=MICROSOFT)
def activate(
    node: SourceNode, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    y = _floats(x, x_scale, x_zero)
    if node.op_type == "QLinearSigmoid":
        y = ops.elementwise("sigmoid", y)
    elif node.op_type == "QLinearLeakyRelu":
        y = leaky_relu(y, node.number("alpha", 0.01))
    else:
        axis = node.axis(x.rank, default=-1)
        shape = (*x.shape[:axis], sizes.product(x.shape[axis:])) if node.integer("opset", 13) < 13 else x.shape
        y = ops.reshape(ops.softmax(ops.reshape(y, shape), axis), x.shape)
    return _levels(y, scale, zero, x.dtype)


@converter("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def average(
    node: SourceNode, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    channels = -1 if node.flag("channels_last") else 1
    pool = mean_pool if node.op_type == "QLinearAveragePool" else global_average_pool
    y = pool(node, _floats(ops.move_axis(x, channels, 1), x_scale, x_zero))
    return ops.move_axis(_levels(y, scale, zero, x.dtype), 1, channels)


@converter("QLinearConcat", domain=MICROSOFT)
def concat(node: SourceNode, scale: Tensor, zero: Tensor, *triples: Tensor) -> Tensor:
    if not triples or len(triples) % 3:
        raise ModelError(f"needs a scale and a zero point for each tensor, but got {len(triples)} inputs for them all")
    pieces = [_floats(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _levels(ops.concat(pieces, node.axis(pieces[0].rank)), scale, zero, zero.dtype)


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
    weights = _floats(b, ops.along(b_scale, axis, 2), ops.along(b_zero, axis, 2))
    y = gemm(node, _floats(a, a_scale, a_zero), weights)
    if bias is not None:
        unit = ops.multiply(ops.multiply(_parameter(a_scale), b_scale), node.number("alpha", 1))
        y = ops.add(y, ops.multiply(ops.cast(bias, FLOAT32), unit))
    return y if scale is None else _levels(y, scale, zero, a.dtype)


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
    y = ops.matmul(_floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero))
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
    harmless=["accuracy_level"],
)
def blockwise_matmul(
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
    levels = ops.reshape(_unpacked(packed, bits, columns, blocks * block, "weights"), (columns, blocks, block))
    scales = _shaped(scales, (columns, blocks, 1), "scales")
    if zeros is None:
        weights = dequantize(levels, scales, ops.scalar(1 << (bits - 1), levels.dtype))
    elif zeros.dtype is UINT8:
        weights = dequantize(levels, scales, ops.unsqueeze(_unpacked(zeros, bits, columns, blocks, "zero points"), 2))
    else:
        centered = ops.subtract(ops.cast(levels, zeros.dtype), _shaped(zeros, scales.shape, "zero points"))
        weights = ops.multiply(centered, scales)
    if blocks * block > depth:
        # What fills the last block is arbitrary, and meets zeros.
        x = ops.pad(x, (0,) * x.rank, ops.with_axis((0,) * x.rank, -1, blocks * block - depth))
    y = ops.matmul(x, ops.transpose(ops.reshape(weights, (columns, blocks * block)), (1, 0)))
    return y if bias is None else ops.add(y, bias)


def _shaped(x: Tensor, shape: sizes.Shape, what: str) -> Tensor:
    ops.require_equal(x.count, sizes.product(shape), f"got {{0}} elements of {what}, but needs {{1}}")
    return ops.reshape(x, shape)


def _unpacked(packed: Tensor, bits: int, rows: int, length: int, what: str) -> Tensor:
    """`[rows, length]` levels. Each row starts a new byte, and fills each from its lowest bit."""
    if packed.dtype is not UINT8:
        raise ModelError(f"needs {what} of type uint8, but got {packed.dtype}")
    fields = _shaped(packed, (rows, -(-length * bits // 8), 1), what)
    if bits < 8:
        shifted = ops.elementwise("shift_right", fields, ops.constant(range(0, 8, bits), UINT8))
        fields = ops.cast(ops.elementwise("and", shifted, (1 << bits) - 1), DType.of(f"uint{bits}"))
    return ops.narrow(ops.reshape(fields, (rows, fields.count // rows)), 1, 0, length)

"""Quantisation operators: QDQ, dynamic, GGUF blocks, and the integer and QLinear products, which sum in int32."""

from __future__ import annotations

import math

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32, UINT8, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, require_rank
from tensorkiln.frontends.onnx.operators.conv_pool import conv
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import saturating_cast
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.nn.resize import CoordinateMap, resize_nearest
from tensorkiln.ops.quantized import qdq
from tensorkiln.ops.quantized.blocks import decode_blocks
from tensorkiln.ops.quantized.formats import FORMATS
from tensorkiln.ops.quantized.qdq import to_codes


def _broadcastable(node: SourceNode, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, for the whole tensor, for an axis or for blocks, so that it broadcasts over `x`."""
    block = node.integer("block_size", 0)
    if parameter.count == 1 and not block:
        return ops.reshape(parameter, [])
    axis = node.axis(x.rank, default=1 if x.rank > 1 else 0)
    if block <= 0:
        require_rank(parameter, "scales and zero points", 1)
        return ops.along(ops.broadcast_to(parameter, [x.shape[axis]]), axis, x.rank)
    blocks = ops.with_shape(parameter, ops.with_axis(x.shape, axis, sizes.ceil_divide(x.shape[axis], block)))
    return resize_nearest(blocks, axis, CoordinateMap(x.shape[axis], 1, 0, block), "floor")


def _centered(codes: Tensor, zero: Tensor | None) -> Tensor:
    return qdq.dequantize(codes, ops.scalar(1, INT32), zero)


def _output_type(node: SourceNode, name: str, default: DType) -> DType:
    return node.dtype(name) if node.integer(name, 0) else default


@converter("QuantizeLinear", ignorable=["axis", "saturate"])
@converter("QuantizeLinear", domain=MICROSOFT, ignorable=["axis", "saturate"])
def quantize(node: SourceNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = _output_type(node, "output_dtype", UINT8 if zero is None else zero.dtype)
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"should give {dtype}, but got a zero point of type {zero.dtype}")
    precision = _output_type(node, "precision", x.dtype if x.dtype is scale.dtype and x.dtype.is_float else FLOAT32)
    scale, zero = ops.cast(_broadcastable(node, scale, x), precision), zero and _broadcastable(node, zero, x)
    x = ops.cast(x, precision)
    if dtype.is_integer:
        return qdq.quantize(x, scale, zero or ops.scalar(0, dtype))
    scaled = ops.divide(x, scale)
    if zero is not None and (dtype.bits < 8 or ops.number_in(zero) != 0):
        scaled = ops.add(ops.upcast(scaled), ops.upcast(zero))
    return saturating_cast(scaled, dtype) if node.flag("saturate", True) else ops.cast(scaled, dtype)


@converter("DequantizeLinear", ignorable=["axis"])
@converter("DequantizeLinear", domain=MICROSOFT, ignorable=["axis"])
def dequantize(node: SourceNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = _output_type(node, "output_dtype", scale.dtype)
    scale = scale if scale.dtype is dtype else ops.cast(scale, FLOAT32)
    if not x.dtype.is_integer:
        computed = ops.cast(x, FLOAT32)
        if zero is not None and ops.number_in(zero) != 0:
            computed = ops.subtract(computed, ops.cast(_broadcastable(node, zero, x), FLOAT32))
        return ops.cast(ops.multiply(computed, ops.cast(_broadcastable(node, scale, x), FLOAT32)), dtype)
    block = node.integer("block_size", 0)
    if block <= 0 or x.shape[axis := node.axis(x.rank, default=1 if x.rank > 1 else 0)] % block != 0:
        scale, zero = _broadcastable(node, scale, x), zero and _broadcastable(node, zero, x)
        return ops.cast(qdq.dequantize(x, scale, zero), dtype)

    # With an axis for the blocks, a product can tell that they are blocks, and leave its weights quantised.
    coarse = ops.with_axis(x.shape, axis, x.shape[axis] // block)
    scale = ops.unsqueeze(ops.with_shape(scale, coarse), axis + 1)
    zero = zero and ops.unsqueeze(ops.with_shape(zero, coarse), axis + 1)
    codes = ops.reshape(x, ops.with_axis(scale.shape, axis + 1, block))
    return ops.cast(ops.reshape(qdq.dequantize(codes, scale, zero), x.shape), dtype)


@converter("DynamicQuantizeLinear")
def quantize_dynamically(node: SourceNode, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if x.dtype is not FLOAT32:
        raise ModelError(f"needs float32, but got {x.dtype}")
    # Reducing by rows first uses all threads, and leaves little serial work.
    lowest, highest = qdq.row_ranges(_as_rows(x))
    lowest = ops.minimum(ops.reshape(ops.reduce("minimum", lowest, range(lowest.rank)), []), 0)
    highest = ops.maximum(ops.reshape(ops.reduce("maximum", highest, range(highest.rank)), []), 0)
    scale = ops.select(ops.equal(lowest, highest), 1, ops.divide(ops.subtract(highest, lowest), UINT8.highest))
    zero = to_codes(ops.divide(ops.subtract(0, lowest), scale), ops.scalar(0, UINT8))
    return qdq.quantize(x, scale, zero), scale, zero


def _as_rows(x: Tensor) -> Tensor:
    """Images lie in memory with their channels last."""
    return ops.move_axis(x, 1, -1) if x.rank > 3 else x if x.rank else ops.unsqueeze(x, 0)


def _per_row(parameter: Tensor, a: Tensor) -> Tensor:
    return ops.unsqueeze(parameter, 1) if parameter.rank == 1 and a.rank > 1 else parameter


def _per_filter(parameter: Tensor, axis: int, weights: Tensor) -> Tensor:
    if parameter.count == 1:
        return ops.reshape(parameter, [])
    return ops.along(ops.broadcast_to(parameter, weights.shape[:1]), axis, weights.rank)


@converter("MatMulInteger")
def integer_matmul(
    node: SourceNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return ops.matmul(_centered(a, a_zero and _per_row(a_zero, a)), _centered(b, b_zero))


@converter("ConvInteger")
def integer_conv(
    node: SourceNode, x: Tensor, weights: Tensor, x_zero: Tensor | None = None, weights_zero: Tensor | None = None
) -> Tensor:
    centered = _centered(x, x_zero and as_scalar(x_zero, "x_zero_point"))
    return conv(node, centered, _centered(weights, weights_zero and _per_filter(weights_zero, 0, weights)))


def _requantize(sums: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    factor = ops.upcast(ops.divide(ops.multiply(a_scale, b_scale), scale))
    return to_codes(ops.multiply(ops.cast(sums, factor.dtype), factor), zero)


@converter("QLinearMatMul")
def quantized_matmul(
    node: SourceNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = integer_matmul(node, a, b, a_zero, b_zero)
    a_scale, b_scale, scale, zero = (ops.reshape(x, []) if x.count == 1 else x for x in (a_scale, b_scale, scale, zero))
    return _requantize(sums, _per_row(a_scale, a), b_scale, _per_row(scale, a), _per_row(zero, a))


@converter("QLinearConv")
def quantized_conv(
    node: SourceNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    sums = integer_conv(node, x, weights, x_zero, weights_zero)
    if bias is not None:
        sums = ops.add(sums, _per_filter(bias, 1, weights))
    x_scale, scale, zero = as_scalar(x_scale, "x_scale"), as_scalar(scale, "y_scale"), as_scalar(zero, "y_zero_point")
    return _requantize(sums, x_scale, _per_filter(weights_scale, 1, weights), scale, zero)


@converter("DequantizePacked", limits=f"Only GGUF's formats {', '.join(FORMATS)}.")
def dequantize_packed(node: SourceNode, x: Tensor) -> Tensor:
    name, shape = node.text("format"), node.integers("shape")
    if not name.startswith("gguf:") or (format := FORMATS.get(name.removeprefix("gguf:"))) is None:
        raise UnsupportedError(f"has the format '{name}', which is not supported")
    if x.dtype is not UINT8 or not shape or shape[-1] % format.elements:
        raise ModelError(f"cannot make the shape {shape} from {x.type} in blocks of {format.elements}")
    lengths = [as_length(size, "sizes") for size in shape]
    rows, row_bytes = math.prod(shape[:-1]), format.row_bytes(shape[-1])
    data = ops.reshape(ops.with_shape(x, [rows * row_bytes]), [rows, row_bytes])
    return ops.cast(ops.reshape(decode_blocks(data, format), lengths), node.dtype("output_dtype", FLOAT32))

"""Dense layers, convolutions, pooling, resizing and norms. Images are channels-last, and get there by views."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT8
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import require_rank
from tensorkiln.frontends.tflite.node import SourceNode, fused_activation, sizes_from
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.frontends.tflite.tensors import scale_and_zero, stored
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.checks import as_length, divide_evenly
from tensorkiln.ops.nn.conv_pool import average_pool, same_padding
from tensorkiln.ops.nn.conv_transpose import conv_transpose, padded_to_fit
from tensorkiln.ops.nn.resize import Filter, coordinate_map, interpolate, resize_nearest, scaling_between
from tensorkiln.ops.quantized.qdq import dequantize, quantize_rows
from tensorkiln.ops.reduction import vector_norm
from tensorkiln.ops.shapes import depth_to_space, space_to_depth
from tensorkiln.sizes import Size

#: The least norm that the interpreter divides by.
_SMALLEST_NORM = 1e-6


def _channels_first(x: Tensor) -> Tensor:
    return ops.move_axis(x, -1, 1)


def _channels_last(x: Tensor) -> Tensor:
    return ops.move_axis(x, 1, -1)


def _biased(node: SourceNode, y: Tensor, bias: Tensor | None, axis: int, operands: tuple[int, int] = (0, 1)) -> Tensor:
    """An integer bias is added to the integer sums, so it has their scale, whatever the file declares for it."""
    if bias is None or bias.count == 0:
        return y
    declared, factors = node.operation.inputs[-1], list(filter(None, map(node.quantized_input, operands)))
    if declared and declared.dtype.is_integer and declared.data is not None and len(factors) == 2:
        scales = (scale_and_zero(factor, len(factor.shape))[0] for factor in factors)
        bias = ops.multiply(ops.cast(stored(declared), FLOAT32), ops.multiply(*(ops.along(x, 0, 1) for x in scales)))
    ops.require_equal(bias.count, y.shape[axis], "has {0} biases for {1} channels")
    return ops.add(y, ops.along(ops.cast(bias, y.dtype), axis, y.rank))


def _rounded_if_hybrid(node: SourceNode, x: Tensor) -> Tensor:
    """Dynamic-range quantisation: floats that meet int8 weights are quantised in each run, row by row."""
    weights = node.quantized_input(1)
    if not weights or weights.dtype is not INT8 or weights.quantization.detailsType or node.quantized_input(0):
        return x
    return dequantize(*quantize_rows(x)) if x.dtype is FLOAT32 else x


@converter("FULLY_CONNECTED")
def fully_connected(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    options = node.options("FullyConnected")
    require_rank(weights, "weights", 2)
    if options.weightsFormat or options.quantSpec is not None:
        raise UnsupportedError("has weights that are packed for one kind of processor")
    filters, depth = weights.shape
    if options.keepNumDims or x.shape[-1:] == (depth,):
        ops.require_equal(x.shape[-1], depth, "got rows of {0}, but its weights are for {1}")
    else:
        x = ops.reshape(x, [divide_evenly(x.count, depth), depth])
    y = ops.matmul(_rounded_if_hybrid(node, x), ops.transpose(ops.cast(weights, x.dtype), (1, 0)))
    y = fused_activation(options)(_biased(node, y, bias, -1))
    return y if options.keepNumDims else ops.reshape(y, [sizes.product(y.shape[:-1]), filters])


@converter("BATCH_MATMUL")
def batch_matmul(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    options = node.options("BatchMatMul")
    if min(a.rank, b.rank) < 2:
        raise ModelError(f"needs matrices, but got {a.type} and {b.type}")
    a, b = (ops.move_axis(x, -1, -2) if is_adjoint else x for x, is_adjoint in ((a, options.adjX), (b, options.adjY)))
    return ops.matmul(_rounded_if_hybrid(node, a), b)


def _windows(options: Any, kernel: Sequence[Size], space: Sequence[Size]) -> list[Window]:
    """`space` is the size of the image that the window slides over."""
    axes = "DHW"[-len(kernel) :]
    strides = [getattr(options, f"stride{axis}") for axis in axes]
    dilations = [getattr(options, f"dilation{axis}Factor", 1) for axis in axes]
    if min(*strides, *dilations) < 1:
        raise ModelError(f"needs positive strides and dilations, but got {strides} and {dilations}")
    windows = list(map(Window, kernel, strides, dilations))
    if options.padding == schema.Padding.VALID:
        return windows
    return [same_padding(window, length, is_upper=True) for window, length in zip(windows, space, strict=True)]


#: The family of each one's options, and where its weights have their filters, their channels and their window.
_CONVOLUTIONS = {
    "CONV_2D": ("Conv2D", (0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", (3, 0, 1, 2)),
    "CONV_3D": ("Conv3D", (4, 3, 0, 1, 2)),
}


@converter(*_CONVOLUTIONS)
def conv(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    family, axes = _CONVOLUTIONS[node.type]
    require_rank(x, "an image", len(axes))
    require_rank(weights, "weights", len(axes))
    options, weights = node.options(family), ops.transpose(ops.cast(weights, x.dtype), axes)
    channels, declared = x.shape[-1], node.operation.inputs[0]
    if not isinstance(channels, int):
        # A size that the converter knew may be computed here.
        known = declared.shape[-1] if declared and declared.shape else None
        channels = known or (weights.shape[1] if family != "DepthwiseConv2D" else weights.shape[0])
    groups = divide_evenly(channels, weights.shape[1])
    assert isinstance(groups, int)
    y = ops.conv(_channels_first(x), weights, _windows(options, weights.shape[2:], x.shape[1:-1]), groups)
    return _channels_last(fused_activation(options)(_biased(node, y, bias, 1)))


def _transposed_conv(x: Tensor, weights: Tensor, options: Any, space: Sequence[Size]) -> Tensor:
    """The gradient of a convolution of an image of that size. Weights are `[channels, filters, *window]`."""
    ops.require_equal(x.shape[-1], weights.shape[0], "got {0} channels, but its weights are for {1}")
    windows = map(padded_to_fit, _windows(options, weights.shape[2:], space), x.shape[1:-1], space)
    return conv_transpose(_channels_first(x), ops.cast(weights, x.dtype), list(windows))


@converter("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transposed_conv(node: SourceNode, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    family, axes = ("TransposeConv", (3, 0, 1, 2)) if node.type == "TRANSPOSE_CONV" else ("Conv3D", (4, 3, 0, 1, 2))
    require_rank(x, "an image", len(axes))
    require_rank(weights, "weights", len(axes))
    space = [as_length(size, "sizes") for size in sizes_from(shape, "its result's shape", x.rank)[1:-1]]
    y = _transposed_conv(x, ops.transpose(weights, axes), options := node.options(family), space)
    return _channels_last(fused_activation(options)(_biased(node, y, bias, 1, operands=(2, 1))))


@converter("Convolution2DTransposeBias")
def mediapipe_transposed_conv(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """MediaPipe's custom operator, which LiteRT's delegates know too. Its options are a C struct."""
    require_rank(x, "an image", 4)
    require_rank(weights, "weights", 4)
    options = schema.TransposeConvOptionsT()
    padding, options.strideW, options.strideH = struct.unpack_from("<3i", node.operation.options)
    options.padding = schema.Padding.SAME if padding == 1 else schema.Padding.VALID
    space = []
    for length, size, stride in zip(x.shape[1:3], weights.shape[1:3], (options.strideH, options.strideW), strict=True):
        cut = sizes.maximum(size - (length - 1) % max(stride, 1) - 1, 0) if padding == 1 else 0
        space.append(stride * (length - 1) + size - cut)
    return _channels_last(_biased(node, _transposed_conv(x, ops.move_axis(weights, 3, 0), options, space), bias, 1))


@converter("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "an image", 4)
    options, x = node.options("Pool2D"), _channels_first(x)
    windows = _windows(options, (options.filterHeight, options.filterWidth), x.shape[2:])
    if node.type == "MAX_POOL_2D":
        y = ops.pool("maximum", x, windows)
    elif node.type == "AVERAGE_POOL_2D":
        y = average_pool(x, windows, None)
    else:
        y = ops.sqrt(average_pool(ops.multiply(x, x), windows, None))
    return _channels_last(fused_activation(options)(y))


@converter("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(node: SourceNode, x: Tensor, size: Tensor) -> Tensor:
    require_rank(x, "an image", 4)
    is_nearest, x = node.type == "RESIZE_NEAREST_NEIGHBOR", _channels_first(x)
    options = node.options("ResizeNearestNeighbor" if is_nearest else "ResizeBilinear")
    centered = "tf_half_pixel_for_nn" if is_nearest else "half_pixel"
    transform = "align_corners" if options.alignCorners else centered if options.halfPixelCenters else "asymmetric"
    mappings = {
        axis: coordinate_map(transform, x.shape[axis], scaling_between(x.shape[axis], as_length(length, "sizes")))
        for axis, length in enumerate(sizes_from(size, "the new size", 2), 2)
        if length != x.shape[axis]
    }
    if not is_nearest:
        return _channels_last(interpolate(x, {axis: each.points(FLOAT32) for axis, each in mappings.items()}, Filter()))
    for axis, mapping in mappings.items():
        x = resize_nearest(x, axis, mapping, "round_prefer_ceil" if options.alignCorners else "floor")
    return _channels_last(x)


@converter("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", only_moves=True)
def move_blocks(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "an image", 4)
    is_to_space = node.type == "DEPTH_TO_SPACE"
    if (block := node.options("DepthToSpace" if is_to_space else "SpaceToDepth").blockSize) < 1:
        raise ModelError(f"needs a positive block size, but got {block}")
    move = depth_to_space if is_to_space else space_to_depth
    return _channels_last(move(_channels_first(x), block, is_depth_last=True))


@converter("L2_NORMALIZATION")
def l2_normalize(node: SourceNode, x: Tensor) -> Tensor:
    normalized = ops.divide(x, ops.maximum(vector_norm(x, 2, [-1]), _SMALLEST_NORM))
    return fused_activation(node.options("L2Norm"))(normalized)


@converter("LOCAL_RESPONSE_NORMALIZATION")
def local_response_norm(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "an image", 4)
    options = node.options("LocalResponseNormalization")
    radius = sizes.minimum(options.radius, x.shape[-1])
    windows = [Window(1), Window(2 * radius + 1, before=radius, after=radius)]
    base = ops.add(ops.multiply(ops.pool("add", ops.multiply(x, x), windows), options.alpha), options.bias)
    return ops.divide(x, ops.elementwise("power", base, options.beta))

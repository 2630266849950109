"""Convolution and pooling; transposed and deformable convolution, unpooling and Col2Im."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank, required_sizes
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.checks import as_length, require_groups
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.nn.col2im import col2im
from tensorkiln.ops.nn.conv_pool import average_pool, same_padding, unpadded, with_ceil_mode
from tensorkiln.ops.nn.conv_transpose import conv_transpose, flat_max_indices, transposed_length
from tensorkiln.ops.nn.sampling import deformed_patches
from tensorkiln.ops.views import per_channel
from tensorkiln.sizes import Size


def windows_of(node: SourceNode, x: Tensor, kernel: Sequence[Size]) -> list[Window]:
    """From the attributes `strides`, `dilations`, `pads` and `auto_pad`."""
    rank = len(kernel)
    strides, dilations = (node.integers(name, []) or [1] * rank for name in ("strides", "dilations"))
    pads = node.integers("pads", []) or [0] * (2 * rank)
    if not rank or not x.rank - 2 == rank == len(strides) == len(dilations) == len(pads) / 2:
        raise ModelError(f"has a kernel {list(kernel)}, strides {strides} or pads {pads} that do not fit {x.type}")
    if min(*strides, *dilations) < 1:
        raise ModelError(f"needs positive strides and dilations, but got {strides} and {dilations}")
    mode = node.choice("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""], "NOTSET")
    windows = [Window(*fields) for fields in zip(kernel, strides, dilations, pads, pads[rank:], strict=False)]
    if mode == "VALID":
        return list(unpadded(windows))
    if mode.startswith("SAME"):
        is_upper = mode == "SAME_UPPER"
        return [same_padding(window, length, is_upper) for window, length in zip(windows, x.shape[2:], strict=True)]
    return windows


def pool_windows(node: SourceNode, x: Tensor) -> list[Window]:
    windows = windows_of(node, x, node.integers("kernel_shape"))
    if not node.flag("ceil_mode") or (mode := node.text("auto_pad", "NOTSET")).startswith("SAME"):
        return windows
    if mode == "VALID" and not node.scope.context.readings.follows_onnxruntime("ceil_mode with VALID"):
        return windows
    return with_ceil_mode(windows)


@converter("Conv")
def conv(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    if kernel := node.integers("kernel_shape", []):
        weights = ops.with_shape(weights, [*weights.shape[:2], *kernel])
    windows, groups = windows_of(node, x, weights.shape[2:]), node.integer("group", 1)
    ops.require_equal(x.shape[1], weights.shape[1] * groups, "got {0} channels, but its weights are for {1}")
    y = ops.conv(x, weights, windows, groups)
    return y if bias is None else ops.add(y, per_channel(bias, y))


@converter("MaxPool", ignorable=["storage_order"])
def max_pool(node: SourceNode, x: Tensor) -> tuple[Tensor, Tensor | None]:
    windows = pool_windows(node, x)
    maxima = ops.pool("maximum", x, windows)
    return maxima, flat_max_indices(x, maxima, windows, node.flag("storage_order")) if node.wants(1) else None


@converter("AveragePool")
def avg_pool(node: SourceNode, x: Tensor) -> Tensor:
    counted = windows_of(node, x, node.integers("kernel_shape")) if node.flag("count_include_pad") else None
    return average_pool(x, pool_windows(node, x), counted)


@converter("LpPool", "GlobalLpPool")
def lp_pool(node: SourceNode, x: Tensor) -> Tensor:
    order = node.number("p", 2) if node.opset < 2 else node.integer("p", 2)
    if order <= 0:
        raise ModelError(f"needs a positive p, but got {order}")
    powers = ops.elementwise("power", ops.elementwise("absolute", ops.upcast(x)), order)
    if node.op_type == "LpPool":
        total = ops.pool("add", powers, pool_windows(node, x))
    else:
        total = ops.reduce("add", powers, range(2, x.rank))
    return ops.cast(ops.elementwise("power", total, 1 / order), x.dtype)


@converter("GlobalAveragePool")
def global_average_pool(node: SourceNode, x: Tensor) -> Tensor:
    return ops.cast(ops.mean(ops.upcast(x), range(2, x.rank)), x.dtype)


@converter("GlobalMaxPool")
def global_max_pool(node: SourceNode, x: Tensor) -> Tensor:
    return ops.reduce("maximum", x, range(2, x.rank))


def _with_kernel(node: SourceNode, x: Tensor, weights: Tensor) -> Tensor:
    require_rank(weights, "weights", x.rank)
    return ops.with_shape(weights, [*weights.shape[:2], *(node.integers("kernel_shape", []) or weights.shape[2:])])


@converter("ConvTranspose")
def transposed_conv(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    weights = _with_kernel(node, x, weights)
    windows, mode = windows_of(node, x, weights.shape[2:]), node.text("auto_pad", "NOTSET")
    ops.require_equal(x.shape[1], weights.shape[0], "got {0} channels, but its weights are for {1}")
    extras = node.integers("output_padding", []) or [0] * len(windows)
    lengths = node.integers("output_shape", [])[-len(windows) :]
    if len(extras) != len(windows) or len(lengths) not in (0, len(windows)):
        raise ModelError(f"has an output padding {extras} or an output shape {lengths} that does not fit {x.type}")
    for axis, (window, outputs, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        if lengths or mode.startswith("SAME"):
            whole = transposed_length(window._replace(before=0, after=0), outputs) + extra
            excess = whole - (lengths[axis] if lengths else outputs * window.stride)
            before = sizes.maximum(excess if mode == "SAME_UPPER" else excess + 1, 0) // 2
            windows[axis] = window._replace(before=before, after=excess - before - extra)
        else:
            windows[axis] = window._replace(after=window.after - extra)
    return conv_transpose(x, weights, windows, node.integer("group", 1), bias)


@converter("DeformConv")
def deform_conv(
    node: SourceNode,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    weights = _with_kernel(node, x, weights)
    windows = windows_of(node, x, weights.shape[2:])
    groups, offset_groups = node.integer("group", 1), node.integer("offset_group", 1)
    if min(groups, offset_groups) < 1:
        raise ModelError(f"needs positive numbers of groups, but got {groups} and {offset_groups}")
    x = ops.with_shape(x, ops.with_axis(x.shape, 1, weights.shape[1] * groups))
    require_groups(x.shape[1], offset_groups, "channels")
    patches = deformed_patches(x, offsets, windows, offset_groups, mask)
    batch, channels, taps, *outputs = patches.shape
    weights = ops.reshape(weights, [weights.shape[0], weights.shape[1] * taps, *[1] * len(outputs)])
    columns = ops.reshape(patches, [batch, channels * taps, *outputs])
    y = ops.conv(columns, weights, [Window(1)] * len(outputs), groups)
    return y if bias is None else ops.add(y, per_channel(bias, y))


@converter("MaxUnpool")
def max_unpool(node: SourceNode, x: Tensor, positions: Tensor, output_shape: Tensor | None = None) -> Tensor:
    windows = windows_of(node, x, node.integers("kernel_shape"))
    shape = [*x.shape[:2], *map(transposed_length, windows, x.shape[2:])]
    if output_shape is not None:
        shape = required_sizes(node, "output_shape", ops.with_shape(output_shape, [x.rank]))
    shape = [as_length(size, "sizes") for size in shape]
    zeros = ops.full([sizes.product(shape)], 0, x.dtype)
    return ops.reshape(scatter(zeros, [None], [ops.with_shape(positions, x.shape)], x, nonnegative="indices"), shape)


@converter("Col2Im")
def fold_columns(node: SourceNode, patches: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    require_rank(patches, "patches", 3)
    space = [as_length(size, "sizes") for size in required_sizes(node, "image_shape", image_shape)]
    kernel = [as_length(size, "sizes") for size in required_sizes(node, "block_shape", block_shape)]
    windows = windows_of(node, ops.full([1, 1, *space], 0, patches.dtype), kernel)
    if any(pad < 0 for pad in node.integers("pads", [])):
        raise ModelError(f"needs pads that are not negative, but got {node.integers('pads')}")
    return col2im(patches, windows, space)

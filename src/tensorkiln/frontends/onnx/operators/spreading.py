"""Windows that spread their input, or that move: transposed and deformable convolution, unpooling and folding."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.arguments import as_length, required_sizes
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.operators.sliding import windows_of
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.bounds import in_range
from tensorkiln.ops.layers import per_channel
from tensorkiln.ops.sampling import deformed_patches
from tensorkiln.ops.scattering import scatter
from tensorkiln.ops.spreading import add_patches, conv_transpose, spread_length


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
    for axis, (window, places, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        if lengths or mode.startswith("SAME"):
            whole = spread_length(window._replace(before=0, after=0), places) + extra
            excess = whole - (lengths[axis] if lengths else places * window.stride)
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
    windows, groups, movers = (
        windows_of(node, x, weights.shape[2:]),
        node.integer("group", 1),
        node.integer("offset_group", 1),
    )
    if min(groups, movers) < 1:
        raise ModelError(f"needs positive numbers of groups, but got {groups} and {movers}")
    x = ops.with_shape(x, ops.with_axis(x.shape, 1, weights.shape[1] * groups))
    ops.require(sizes.equals(x.shape[1] % movers, 0), "cannot cut {0} channels into {1} groups", x.shape[1], movers)
    patches = deformed_patches(x, offsets, windows, movers, mask)
    batch, channels, taps, *places = patches.shape
    weights = ops.reshape(weights, [weights.shape[0], weights.shape[1] * taps, *[1] * len(places)])
    y = ops.conv(
        ops.reshape(patches, [batch, channels * taps, *places]), weights, [ops.Window(1)] * len(places), groups
    )
    return y if bias is None else ops.add(y, per_channel(bias, y))


@converter("MaxUnpool")
def max_unpool(node: SourceNode, x: Tensor, positions: Tensor, output_shape: Tensor | None = None) -> Tensor:
    windows = windows_of(node, x, node.integers("kernel_shape"))
    shape = [*x.shape[:2], *map(spread_length, windows, x.shape[2:])]
    if output_shape is not None:
        shape = required_sizes(node, "output_shape", ops.with_shape(output_shape, [x.rank]))
    shape = [as_length(size, "sizes") for size in shape]
    zeros = ops.full([sizes.product(shape)], 0, x.dtype)
    positions = in_range(positions, "indices", 0, zeros.count - 1)
    return ops.reshape(scatter(zeros, [None], [ops.with_shape(positions, x.shape)], x), shape)


@converter("Col2Im")
def col2im(node: SourceNode, patches: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    require_rank(patches, "patches", 3)
    space = [as_length(size, "sizes") for size in required_sizes(node, "image_shape", image_shape)]
    kernel = [as_length(size, "sizes") for size in required_sizes(node, "block_shape", block_shape)]
    windows = windows_of(node, ops.full([1, 1, *space], 0, patches.dtype), kernel)
    if any(pad < 0 for pad in node.integers("pads", [])):
        raise ModelError(f"needs pads that are not negative, but got {node.integers('pads')}")
    return add_patches(patches, windows, space)

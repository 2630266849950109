"""NCHWc, the blocked layout in the convolutional networks that ONNX Runtime saves at its highest level of optimisation.

A blocked tensor is declared as `[N, C, H, W]`, but its elements lie as `[N, C / block, H, W, block]`. Each operator
here is the plain one between views that undo and restore that, and the views between two such operators cancel.
"""

from __future__ import annotations

from tensorkiln import ops, sizes, targets
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.operators.conv_pool import avg_pool, global_average_pool, global_max_pool, max_pool
from tensorkiln.frontends.onnx.operators.microsoft import fused_conv
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.matching import inputs_of, unbroadcast
from tensorkiln.ops.nn import resize
from tensorkiln.sizes import Size

_NCHWC = "com.microsoft.nchwc"
_BLOCK_KEY = "nchwc_block"
_TO_BLOCKS, _FROM_BLOCKS = (0, 1, 3, 4, 2), (0, 1, 4, 2, 3)
#: How many elementwise operators between two of these are looked through.
_MAX_DEPTH = 8


def _block(node: SourceNode) -> int:
    """ONNX Runtime does not record it. It takes that of the CPU at hand, and so does a session of the drop-in."""
    context, host = node.scope.context, targets.host()
    own = 16 if host.has("avx512f") or host.has("neon") else 8
    if (stated := context.metadata.get(_BLOCK_KEY)) in ("8", "16"):
        return int(stated)
    if context.readings.prefers_onnxruntime:
        return own
    raise UnsupportedError(
        "has its channels in blocks whose size the file does not record, and a wrong guess would give wrong results.\n"
        f"Compile the file that it was optimised from. Or set '{_BLOCK_KEY}' in its metadata: to 16 if it was saved "
        f"on a CPU with AVX-512 or on Arm, and else to 8. On this CPU it is {own}"
    )


def _blocks_of(channels: Size, block: int) -> Size:
    message = f"has {{0}} channels, which are not blocks of {block}. The file was optimised for another kind of CPU"
    ops.require(sizes.equals(channels % block, 0), message, channels)
    return channels // block


def _blocked(x: Tensor, block: int) -> Tensor:
    batch, channels, height, width = x.shape
    split = ops.reshape(x, [batch, _blocks_of(channels, block), block, height, width])
    return ops.reshape(ops.transpose(split, _TO_BLOCKS), x.shape)


def _plain(x: Tensor, block: int, depth: int = _MAX_DEPTH) -> Tensor:
    """The inverse of `_blocked`. Elementwise operators and concatenations are built anew on plain tensors."""
    require_rank(x, "an input", 4)
    operator, (batch, channels, height, width) = x.operator, x.shape
    if unbroadcast(x).count == 1:
        return x
    is_joined = isinstance(operator, ops.Concat) and operator.axis == 1
    if depth and operator and (is_joined or isinstance(operator, ops.Elementwise)):
        return ops.apply(operator, *(_plain(source, block, depth - 1) for source in inputs_of(x)))
    split = ops.reshape(x, [batch, _blocks_of(channels, block), height, width, block])
    return ops.reshape(ops.transpose(split, _FROM_BLOCKS), x.shape)


@converter(
    "ReorderInput",
    domain=_NCHWC,
    limits=f"Outside the drop-in, the file's metadata must give the size of its blocks as `{_BLOCK_KEY}`.",
)
def reorder_input(node: SourceNode, x: Tensor) -> Tensor:
    block = _block(node)
    require_rank(x, "an input", 4)
    x = ops.move_axis(x, -1, 1) if node.flag("channels_last") else x
    return _blocked(ops.pad_axis(x, 1, 0, -x.shape[1] % block), block)


@converter("ReorderOutput", domain=_NCHWC)
def reorder_output(node: SourceNode, x: Tensor) -> Tensor:
    block = _block(node)
    x, channels = _plain(x, block), node.integer("channels")
    message = "cannot take {0} of {1} channels. The file is damaged, or was optimised for another kind of CPU"
    ops.require(sizes.within(x.shape[1] - channels, block) * (channels > 0), message, channels, x.shape[1])
    x = ops.narrow(x, 1, 0, channels)
    return ops.move_axis(x, 1, -1) if node.flag("channels_last") else x


@converter("Conv", domain=_NCHWC, ignorable=["skip"])
def blocked_conv(
    node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    """Filters are blocked, and so are their channels if there are enough. An input of fewer is not blocked."""
    block = _block(node)
    require_rank(weights, "weights", 4)
    filters, channels, height, width = weights.shape
    inner = block if sizes.proves_at_most(block, channels) else 1
    groups = _blocks_of(channels, block) if inner > 1 else channels
    split = ops.reshape(weights, [_blocks_of(filters, block), groups, height, width, inner, block])
    weights = ops.reshape(ops.transpose(split, (0, 5, 1, 4, 2, 3)), weights.shape)
    x = x if inner == 1 and node.integer("group", 1) == 1 else _plain(x, block)
    return _blocked(fused_conv(node, x, weights, bias, skip and _plain(skip, block)), block)


@converter("MaxPool", domain=_NCHWC, ignorable=["storage_order"])
def blocked_max_pool(node: SourceNode, x: Tensor) -> Tensor:
    block = _block(node)
    return _blocked(max_pool(node, _plain(x, block))[0], block)


@converter("AveragePool", "GlobalAveragePool", "GlobalMaxPool", domain=_NCHWC)
def blocked_pool(node: SourceNode, x: Tensor) -> Tensor:
    block = _block(node)
    pools = {"AveragePool": avg_pool, "GlobalAveragePool": global_average_pool, "GlobalMaxPool": global_max_pool}
    return _blocked(pools[node.op_type](node, _plain(x, block)), block)


@converter("Upsample", domain=_NCHWC)
def blocked_upsample(node: SourceNode, x: Tensor) -> Tensor:
    block = _block(node)
    x, scales = _plain(x, block), node.integers("scales")
    if len(scales) != 4 or scales[:2] != [1, 1] or min(scales) < 1:
        raise ModelError(f"needs whole scales for the height and the width alone, but has {scales}")
    transform = node.choice(
        "coordinate_transformation_mode", ("asymmetric", "align_corners", "half_pixel"), "asymmetric"
    )
    maps = {
        axis: resize.coordinate_map(
            transform, x.shape[axis], resize.Scaling(x.shape[axis] * scales[axis], scales[axis], 1)
        )
        for axis in (2, 3)
    }
    if node.choice("mode", ("nearest", "linear"), "nearest") == "linear":
        points = {axis: mapping.points(x.dtype) for axis, mapping in maps.items()}
        return _blocked(resize.interpolate(x, points, resize.Filter()), block)
    for axis, mapping in maps.items():
        x = resize.resize_nearest(x, axis, mapping, "floor")
    return _blocked(x, block)

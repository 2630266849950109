"""Shape manipulation: reshape, transpose, expand, tile, slice, split, concat and pad."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError, ReshapeError
from tensorkiln.frontends.onnx.node import (
    SourceNode,
    as_scalar,
    axes_from,
    checked_axes,
    checked_axis,
    one_size,
    require_rank,
    required_sizes,
    sizes_from,
)
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import shapes
from tensorkiln.ops.checks import as_length, divide_evenly, is_from_data
from tensorkiln.ops.control.bodies import with_equal_shape
from tensorkiln.sizes import Size
from tensorkiln.sizes.choices import BroadcastSize


@converter("Reshape", ignorable=["allowzero"])
def reshape(node: SourceNode, x: Tensor, shape: Tensor | None = None) -> Tensor:
    wanted = required_sizes(node, "shape", shape)
    if -1 in wanted and node.name not in node.scope.context.exact_reshapes:
        x = _assuming_no_broadcast(x, wanted)
    copied = [None if node.flag("allowzero") or axis >= x.rank else x.shape[axis] for axis in range(len(wanted))]
    computed = [not isinstance(size, int) and not is_from_data(size) for size in wanted]
    if any(computed) and not _may_take_as_sizes(node, x, wanted, copied, computed):
        computed = [False] * len(wanted)
    return ops.reshape(x, shapes.resolve_shape(x.count, wanted, copied, computed))


def _assuming_no_broadcast(x: Tensor, wanted: Sequence[Size]) -> Tensor:
    """A size in the new shape that was broadcast to make an axis is taken to equal that axis. Runs check it.

    A decoder writes `view(batch, -1, width)` after attending to a cache, whose batch size is a symbol of its own.
    The -1 would otherwise be a quotient of the two, and each layer would nest that in another.
    """

    def members(size: Size) -> set[Size]:
        return set(atom.operands) if isinstance(atom := sizes.as_atom(size), BroadcastSize) else {size}

    shape = list(x.shape)
    for axis, size in enumerate(x.shape):
        named = next((each for each in wanted if not isinstance(each, int) and members(each) < members(size)), None)
        if named is not None and size not in wanted and named not in shape and sizes.guess(sizes.equals(size, named)):
            ops.require(sizes.equals(size, named), ReshapeError.CHECK)
            shape[axis] = named
    return with_equal_shape(x, tuple(shape))


def _may_take_as_sizes(
    node: SourceNode, x: Tensor, wanted: Sequence[Size], copied: Sequence[Size | None], computed: Sequence[bool]
) -> bool:
    """Whether the entries that are computed from the sizes of tensors can stand as they are. If so, runs check it.

    To allow for a 0 or a -1 in each would bury every later size in conditions. A 0 that cannot be a copy, because the
    elements would not add up, stays a 0: exporters mean an empty tensor by it.
    """
    if node.name in node.scope.context.exact_reshapes:
        return False
    rows = list(zip(wanted, copied, computed, strict=True))
    holds = sizes.all_of(sizes.at_most(0, size) for size, _, is_computed in rows if is_computed)
    copies = sizes.total(
        sizes.equals(size, 0) * own
        for size, own, is_computed in rows
        if is_computed and own is not None and own != size
    )
    if copies != 0:
        given = sizes.product(
            size if own is None or own == size else size + sizes.equals(size, 0) * own
            for size, own, _ in rows
            if size != -1
        )
        if -1 in wanted:
            adds_up = sizes.differs(given, 0) * sizes.equals(x.count % sizes.maximum(given, 1), 0)
        else:
            adds_up = sizes.equals(x.count, given)
        holds *= sizes.equals(sizes.differs(copies, 0) * adds_up, 0)
    if not sizes.guess(holds):
        return False
    ops.require(holds, ReshapeError.CHECK)
    return True


def as_matrix(x: Tensor, axis: int) -> Tensor:
    return ops.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@converter("Flatten")
def flatten(node: SourceNode, x: Tensor) -> Tensor:
    axis = node.integer("axis", 1)
    return as_matrix(x, axis if axis == x.rank else checked_axis(axis, x.rank))


@converter("Squeeze", limits="Without `axes`, a size that depends on data must not be 1.")
def squeeze(node: SourceNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    named = node.integers("axes", []) if axes is None else node.known_integers(axes)
    dropped = sorted({checked_axis(axis, x.rank) for axis in named})
    if not named and (axes is None or node.scope.context.readings.follows_onnxruntime("empty axes")):
        dropped = [axis for axis, size in enumerate(x.shape) if node.scope.context.is_one(size)]
        for axis, size in enumerate(x.shape):
            if axis not in dropped:
                ops.require(sizes.differs(size, 1), f"was compiled to keep axis {axis}, which now has the size 1")
    for axis in dropped:
        ops.require_equal(x.shape[axis], 1, f"cannot drop axis {axis}, whose size is {{0}}")
    return ops.squeeze(ops.with_shape(x, [1 if i in dropped else size for i, size in enumerate(x.shape)]), *dropped)


@converter("Unsqueeze")
def unsqueeze(node: SourceNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    added = node.integers("axes") if axes is None else node.known_integers(axes)
    return ops.unsqueeze(x, *checked_axes(added, x.rank + len(added)))


@converter("Transpose")
def transpose(node: SourceNode, x: Tensor) -> Tensor:
    order = checked_axes(node.integers("perm", range(x.rank)[::-1]), x.rank)
    if len(order) != x.rank:
        raise ModelError(f"cannot permute {x.type} by {order}")
    return ops.transpose(x, order)


@converter("Expand")
def expand(node: SourceNode, x: Tensor, shape: Tensor) -> Tensor:
    wanted = [as_length(size, "sizes") for size in required_sizes(node, "shape", shape)]
    full = ops.broadcast_shape(x.shape, wanted)
    for size, result in zip(reversed(wanted), reversed(full), strict=False):
        fits = sizes.any_of([sizes.equals(size, result), sizes.equals(size, 1)])
        ops.require(fits, "needs the sizes {0} and {1} to agree", size, result)
    return ops.broadcast_to(x, full)


@converter("Tile")
def repeat(node: SourceNode, x: Tensor, repeats: Tensor, axis: Tensor | None = None) -> Tensor:
    if axis is None:
        counts: Sequence[Size] = required_sizes(node, "repeats", repeats)
    else:
        tiled = checked_axis(int(node.known(axis)), x.rank)
        counts = ops.with_axis([1] * x.rank, tiled, one_size(node, "tiles", repeats))
    if len(counts) != x.rank:
        raise ModelError(f"needs a count for each axis of {x.type}, but got {len(counts)}")
    return shapes.tile(x, [as_length(count, "counts") for count in counts])


@converter("DepthToSpace", "SpaceToDepth")
def move_blocks(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "an input", 4)
    if (block := node.integer("blocksize")) < 1:
        raise ModelError(f"needs a positive blocksize, but got {block}")
    move = shapes.depth_to_space if node.op_type == "DepthToSpace" else shapes.space_to_depth
    return move(x, block, is_depth_last=node.choice("mode", ["DCR", "CRD"], "DCR") == "DCR")


@converter("Slice", "DynamicSlice")
def strided_slice(
    node: SourceNode,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = required_sizes(node, "starts", starts), required_sizes(node, "ends", ends)
    strides = sizes_from(node, "steps", steps) or [1] * len(firsts)
    sliced = axes_from(node, axes, x.rank) or range(min(len(firsts), x.rank))
    if not len(firsts) == len(lasts) == len(strides) == len(sliced):
        raise ModelError(f"needs as many starts, ends, axes and steps, and no more than {x.type} has axes")
    ranges: list[tuple[Size, Size, Size]] = [(0, 1, length) for length in x.shape]
    for axis, first, last, stride in zip(sliced, firsts, lasts, strides, strict=True):
        ranges[axis] = shapes.slice_range(first, last, stride, x.shape[axis])
    return ops.strided_slice(x, *zip(*ranges, strict=True)) if ranges else x


@converter("Split")
def split_axis(node: SourceNode, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis, count = node.axis(x.rank, default=0), node.output_count
    whole = x.shape[axis]
    if not (parts := sizes_from(node, "split", lengths)):
        longest = sizes.ceil_divide(whole, count) if node.opset >= 18 else divide_evenly(whole, count)
        parts = [longest] * (count - 1) + [whole - longest * (count - 1)]
    if len(parts) != count or node.integer("num_outputs", count) != count:
        raise ModelError(f"has {count} outputs, which is not the number of its parts")
    parts = [as_length(part, "parts of a size") for part in parts]
    total = sizes.total(parts)
    ops.require(sizes.equals(total, whole), "has parts that add up to {0}, for an axis of size {1}", total, whole)
    return shapes.split(x, axis, parts)


@converter("Concat")
def concat(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    axis = node.axis(first.rank, default=1) if node.opset < 4 else node.axis(first.rank)
    return ops.concat([first, *rest], axis)


@converter("Pad", ignorable=["value"])
def pad(
    node: SourceNode, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    amounts = required_sizes(node, "paddings" if node.opset < 2 else "pads", pads)
    padded = range(x.rank) if (named := axes_from(node, axes, x.rank)) is None else named
    if len(amounts) != 2 * len(padded):
        raise ModelError(f"needs {2 * len(padded)} pads, but got {len(amounts)}")
    before: list[Size] = [0] * x.rank
    after: list[Size] = [0] * x.rank
    for axis, front, back in zip(padded, amounts, amounts[len(padded) :], strict=False):
        before[axis], after[axis] = front, back
        for amount in filter(is_from_data, (front, back)):
            as_length(sizes.maximum(amount, -amount), "pads of a size")
        as_length(front + x.shape[axis] + back, "a padded size")

    mode = node.choice("mode", ["constant", "reflect", "edge", "wrap"], "constant")
    if mode == "constant":
        fill = node.number("value", 0) if value is None or value.count == 0 else as_scalar(value, "constant_value")
        return ops.pad(x, before, after, ops.cast(fill, x.dtype) if isinstance(fill, Tensor) else fill)
    for axis in padded:
        as_length(x.shape[axis] + sizes.minimum(before[axis], 0) + sizes.minimum(after[axis], 0), "a cropped size")
        x = shapes.pad_from_edges(x, axis, before[axis], after[axis], mode)
    return x

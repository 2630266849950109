"""Views and copies. A tensor of ours has no strides, so the two are alike here; `specs` tells them apart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensorkiln import ops, sizes
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call, Operand, axes_of, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.frontends.torch.strides import restored, storage_order
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import bitcast
from tensorkiln.ops.indexing import BAD_INDEX, follows_except, scatter
from tensorkiln.ops.shapes import pad_from_edges, slice_range, split, strided, tile
from tensorkiln.sizes import Size


@converter("alias", "detach", "clone", "lift_fresh_copy", "_to_copy", "prims::convert_element_type")
def identity(call: Call, x: Tensor) -> Tensor:
    return x


@converter("copy")
def copy(call: Call, destination: Tensor, source: Operand) -> Tensor:
    return ops.broadcast_to(typed(source, call.dtype), destination.shape)


@converter("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def reshape(call: Call, x: Tensor) -> Tensor:
    count = sizes.product(shape := call.shape)
    ops.require(sizes.equals(x.count, count), "cannot arrange {0} elements in a shape that holds {1}", x.count, count)
    return ops.reshape(x, shape)


@converter("view.dtype")
def reinterpret(call: Call, x: Tensor) -> Tensor:
    if x.dtype.itemsize != call.dtype.itemsize:
        raise UnsupportedError("between types of different widths is not supported")
    return bitcast(x, call.dtype)


@converter("permute")
def permute(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.transpose(x, [axis % x.rank for axis in axes])


@converter("t", "transpose.int")
def transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    axes = list(range(x.rank))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return ops.transpose(x, axes)


@converter("expand")
def expand(call: Call, x: Tensor) -> Tensor:
    return ops.broadcast_to(x, call.shape)


@converter("repeat")
def repeat(call: Call, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    return tile(x, repeats)


@converter("flip")
def flip(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(ops.flip, axes_of(x, axes) if axes else [], x)


def _range(length: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size, Size]:
    return slice_range(0 if start is None else start, sizes.LARGEST_AXIS if end is None else end, step, length)


@converter("slice.Tensor")
def slice_axis(call: Call, x: Tensor, axis: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    first, step, count = _range(x.shape[axis], start, end, step)
    return ops.narrow(x, axis, first, count, step)


@converter("slice_scatter")
def slice_scatter(
    call: Call, x: Tensor, new: Tensor, axis: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    first, step, count = _range(x.shape[axis], start, end, step)
    new = ops.with_shape(ops.cast(new, x.dtype), ops.with_axis(x.shape, axis, count))
    return _update_slice(x, axis, first, step, new)


def _update_slice(x: Tensor, axis: int, first: Size, step: Size, new: Tensor) -> Tensor:
    count, axis = new.shape[axis], axis % x.rank
    if step == 1:
        behind = ops.narrow(x, axis, first + count, x.shape[axis] - first - count)
        return ops.concat([ops.narrow(x, axis, 0, first), new, behind], axis)
    positions = ops.along(ops.add(ops.multiply(ops.iota(count), step), first), axis, x.rank)
    return scatter(x, follows_except(axis, x.rank), [positions], new)


def _position(index: Size, length: Size) -> Size:
    ops.require(sizes.within(index + length, 2 * length), BAD_INDEX, index, length)
    return index + length * sizes.less(index, 0)


@converter("select.int")
def select(call: Call, x: Tensor, axis: int, index: Size) -> Tensor:
    return ops.index_axis(x, axis, _position(index, x.shape[axis]))


@converter("select_scatter")
def select_scatter(call: Call, x: Tensor, new: Tensor, axis: int, index: Size) -> Tensor:
    new = ops.with_shape(ops.unsqueeze(ops.cast(new, x.dtype), axis), ops.with_axis(x.shape, axis, 1))
    return _update_slice(x, axis, _position(index, x.shape[axis]), 1, new)


@converter("split_with_sizes")
def split_with_sizes(call: Call, x: Tensor, parts: Sequence[Size], axis: int) -> list[Tensor]:
    ops.require(sizes.all_of(sizes.at_most(0, part) for part in parts), "needs parts of a size of 0 or more")
    ops.require_equal(sizes.total(parts), x.shape[axis], "has parts that add up to {0}, for an axis of size {1}")
    return split(x, axis, parts)


@converter("cat")
def concat(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    # PyTorch lets an empty vector join tensors of any rank.
    pieces = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    return ops.concat([ops.cast(x, call.dtype) for x in pieces], axis)


def _paddings(x: Tensor, amounts: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """PyTorch lists them from the last axis on."""
    filled = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return filled[::2][::-1], filled[1::2][::-1]


@converter("constant_pad_nd")
def pad(call: Call, x: Tensor, amounts: Sequence[Size], fill: Operand) -> Tensor:
    return ops.pad(x, *_paddings(x, amounts), typed(fill, x.dtype))


@converter(*(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def pad_from_inside(call: Call, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    for axis, (before, after) in enumerate(zip(*_paddings(x, amounts), strict=True)):
        if (before, after) != (0, 0):
            grown = (sizes.maximum(before, 0), sizes.maximum(after, 0))
            x = pad_from_edges(x, axis, *grown, "reflect" if call.name.startswith("reflection") else "edge")
            x = ops.pad_axis(x, axis, sizes.minimum(before, 0), sizes.minimum(after, 0))
    return x


def _restrided(x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Tensor:
    return strided(ops.reshape(x, [x.count]), shape, strides, offset)


def _diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    strides, (first, second) = sizes.strides_of(x.shape), axes_of(x, [first, second])
    down, right = max(-offset, 0), max(offset, 0)
    length = sizes.maximum(sizes.minimum(x.shape[first] - down, x.shape[second] - right), 0)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    shape, steps = ([values[axis] for axis in others] for values in (x.shape, strides))
    start = down * strides[first] + right * strides[second]
    return _restrided(x, [*shape, length], [*steps, strides[first] + strides[second]], start)


@converter("diagonal")
def diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return _diagonal(x, offset, first, second)


def _scatter_flat(flat: Tensor, positions: Tensor, new: Tensor) -> Tensor:
    return scatter(flat, [None], [positions], ops.with_shape(ops.cast(new, flat.dtype), positions.shape))


@converter("diagonal_scatter")
def diagonal_scatter(call: Call, x: Tensor, new: Tensor, offset: int, first: int, second: int) -> Tensor:
    positions = _diagonal(ops.reshape(ops.iota(x.count), x.shape), offset, first, second)
    return ops.reshape(_scatter_flat(ops.reshape(x, [x.count]), positions, new), x.shape)


@converter("unfold")
def unfold(call: Call, x: Tensor, axis: int, size: Size, step: Size) -> Tensor:
    if not x.rank:
        return ops.broadcast_to(x, [size])
    strides = sizes.strides_of(x.shape)
    shape = ops.with_axis(x.shape, axis, (x.shape[axis] - size) // step + 1)
    return _restrided(x, [*shape, size], [*ops.with_axis(strides, axis, strides[axis] * step), strides[axis]], 0)


@converter("as_strided")
def as_strided(call: Call, x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> Tensor:
    stored = ops.transpose(x, storage_order(call.argument_example(0)))
    return _restrided(stored, shape, strides, 0 if offset is None else offset)


@converter("as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Tensor, new: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    stored = ops.transpose(x, order := storage_order(call.argument_example(0)))
    positions = strided(ops.iota(x.count), shape, strides, 0 if offset is None else offset)
    stored = ops.reshape(_scatter_flat(ops.reshape(stored, [x.count]), positions, new), stored.shape)
    return restored(stored, order)

"""Shape manipulation: slice ranges, strided views, edge padding, split, tile, inferred reshape and depth-to-space."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.checks import as_length, divide_evenly
from tensorkiln.ops.concatenation import EdgeMode, PadFromEdges
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.forms import View
from tensorkiln.ops.indexing import BAD_INDEX, follows_except
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import LARGEST_AXIS, Index, Shape, Size

_BEYOND_ANY_AXIS = 1 << 40


@dataclass(frozen=True)
class Strided(View):
    """`as_strided`: element `i` is the vector's at `offset + sum(i * strides)`. Elements may repeat."""

    shape: Shape
    strides: tuple[Size, ...]
    offset: Size

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.rank == 1, "a vector", x)
        return TensorType(x.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        steps = [stride * x.strides[0] for stride in numbers(self.strides)]
        return np.lib.stride_tricks.as_strided(x[self.offset :], numbers(self.shape), steps)

    def source_index(self, index: Index, source: Shape) -> Index:
        return (self.offset + sizes.offset_of(index, self.strides),)


def strided(vector: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Tensor:
    last = offset + sizes.offset_of([size - 1 for size in shape], strides)
    is_inside = sizes.all_of([*(sizes.at_most(0, step) for step in (offset, *strides)), sizes.less(last, vector.count)])
    is_empty = sizes.equals(sizes.product(shape), 0)
    ops.require(sizes.any_of([is_inside, is_empty]), "reaches element {0} of {1}", last, vector.count)
    return ops.apply(Strided(tuple(shape), tuple(strides), offset), vector)


def slice_range(start: Size, end: Size, step: Size, length: Size) -> tuple[Size, Size, Size]:
    """The first position, the step and the count."""
    ops.require(sizes.differs(step, 0), "needs steps other than 0")
    is_backward = sizes.less(step, 0)
    # Exporters also write the ends of int32 for "to the end".
    end = end * _BEYOND_ANY_AXIS if end in (LARGEST_AXIS, -LARGEST_AXIS, -LARGEST_AXIS - 1) else end
    last = _position(end, length, -is_backward, length - is_backward)
    if start == 0 and step == 1:
        return 0, 1, last
    first = _position(start, length, 0, length - is_backward)
    distance = sizes.maximum(sizes.select(is_backward, first - last, last - first), 0)
    count = sizes.ceil_divide(distance, sizes.maximum(step, -step, 1))
    return first, 1 if count in (0, 1) else step, count


def _position(given: Size, length: Size, lowest: Size, highest: Size) -> Size:
    # A reshape can make an axis longer than `LARGEST_AXIS`, and its bounds may not show that it is shorter than this.
    if isinstance(given, int) and abs(given) >= _BEYOND_ANY_AXIS:
        return highest if given > 0 else sizes.minimum(lowest, highest)
    return sizes.clamp(given + length * sizes.less(given, 0), lowest, highest)


def take_or_view(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `numpy.take`, along an axis that is counted from the front."""
    if indices.count != 1 or not indices.dtype.is_integer or (known := ops.sizes_in(indices)) is None:
        return ops.take(data, indices, axis)
    # One known index is a view, which costs nothing.
    index, length = known.flat[0], data.shape[axis]
    position = index + length * sizes.less(index, 0)
    ops.require(sizes.within(position, length), BAD_INDEX, index, length)
    return ops.reshape(ops.narrow(data, axis, position, 1), data.shape[:axis] + indices.shape + data.shape[axis + 1 :])


def reverse_sequences(x: Tensor, lengths: Tensor, batch: int, time: int) -> Tensor:
    """Each sequence is reversed up to its own length, and keeps the rest."""
    if batch == time:
        raise ModelError("needs its batch and time axes to differ")
    lengths = in_range(lengths, "sequence_lens", 0, x.shape[time])
    lengths = ops.along(ops.with_shape(lengths, [x.shape[batch]]), batch, x.rank)
    steps = ops.along(ops.iota(x.shape[time]), time, x.rank)
    sources = ops.select(ops.less(steps, lengths), ops.subtract(ops.subtract(lengths, 1), steps), steps)
    return ops.gather(x, follows_except(time, x.rank), [sources], x.shape)


def broadcast_along(x: Tensor, axes: Sequence[int], shape: Sequence[Size | None]) -> Tensor:
    """Each axis goes where `axes` says. A size of None is left as it is, or 1 for a new axis."""
    x = ops.transpose(x, sorted(range(x.rank), key=axes.__getitem__))
    x = ops.unsqueeze(x, *(axis for axis in range(len(shape)) if axis not in axes))
    return ops.broadcast_to(x, [own if size is None else size for own, size in zip(x.shape, shape, strict=True)])


def pad_from_edges(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """Pad in the mode "edge", "reflect" or "wrap". A negative amount crops."""
    length = x.shape[axis] + sizes.minimum(before, 0) + sizes.minimum(after, 0)
    x = ops.narrow(x, axis, sizes.maximum(-before, 0), length)
    before, after = sizes.maximum(before, 0), sizes.maximum(after, 0)
    can_fill = sizes.any_of([sizes.less(0, length), sizes.equals(before + after, 0)])
    ops.require(can_fill, f"cannot pad an empty axis in the mode '{mode}'")
    return x if before == after == 0 else ops.apply(PadFromEdges(axis % x.rank, before, after, cast(EdgeMode, mode)), x)


def split(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    """The caller guarantees that the lengths add up to the axis's size."""
    ends = itertools.accumulate(lengths)
    return [ops.narrow(x, axis, end - length, length) for end, length in zip(ends, lengths, strict=True)]


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    """As `numpy.tile`, with at least one count for each axis."""
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.shape, strict=True))
    spaced = ops.reshape(x, [size for _, length in pairs for size in (1, length)])
    return ops.reshape(ops.broadcast_to(spaced, [size for pair in pairs for size in pair]), [a * b for a, b in pairs])


def dilate(x: Tensor, spacings: Sequence[Size], fill: Tensor) -> Tensor:
    """Put each axis's elements that far apart, with `fill` between them."""
    for axis, (length, spacing) in enumerate(zip(x.shape, spacings, strict=True)):
        if spacing != 1 and length not in (0, 1):
            spaced = ops.pad_axis(ops.unsqueeze(x, axis + 1), axis + 1, 0, spacing - 1, fill)
            spaced = ops.reshape(spaced, ops.with_axis(x.shape, axis, length * spacing))
            x = ops.narrow(spaced, axis, 0, sizes.maximum((length - 1) * spacing + 1, 0))
    return x


def update_slice(x: Tensor, update: Tensor, starts: Sequence[Size]) -> Tensor:
    """The tensor with a block replaced. The caller guarantees that it lies inside."""
    axis = next((axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), None)
    if axis is None:
        return update
    start, end = starts[axis], starts[axis] + update.shape[axis]
    middle = update_slice(ops.narrow(x, axis, start, end - start), update, ops.with_axis(starts, axis, 0))
    return ops.concat([ops.narrow(x, axis, 0, start), middle, ops.narrow(x, axis, end, x.shape[axis] - end)], axis)


def resolve_shape(
    count: Size, wanted: Sequence[Size], copied: Sequence[Size | None], is_plain: Sequence[bool]
) -> list[Size]:
    """The shape for `count` elements, where -1 is inferred, and a 0 means the axis's `copied` size if it has one.

    The caller guarantees that an entry which `is_plain` has neither special meaning.
    """
    entries = [
        (as_length(size, "sizes"), 0) if plain else _shape_entry(size, own)
        for size, own, plain in zip(wanted, copied, is_plain, strict=True)
    ]
    inferred = sizes.total(is_inferred for _, is_inferred in entries)
    ops.require(sizes.at_most(inferred, 1), "can infer only one size, but got -1 for {0}", inferred)
    given = sizes.product(size for size, _ in entries)
    rest = 0 if given == 0 else count // given
    shape = []
    for size, is_inferred in entries:
        chosen = sizes.select(is_inferred, rest, size)
        shape.append(chosen if isinstance(is_inferred, int) else as_length(chosen, "sizes"))
    fields = ", ".join(f"{{{axis + 1}}}" for axis in range(len(wanted)))
    message = f"cannot reshape {{0}} elements to ({fields})"
    ops.require(sizes.equals(count, sizes.product(shape)), message, count, *wanted)
    return shape


def _shape_entry(size: Size, copied: Size | None) -> tuple[Size, Size]:
    """An entry of a new shape as a factor, and whether it is the -1 that stands for the rest. A 0 copies a size."""
    ops.require(sizes.at_most(-1, size), "cannot reshape to the size {0}", size)
    factor = size if copied is None else size + sizes.equals(size, 0) * copied
    is_inferred = sizes.less(size, 0)
    factor = sizes.select(is_inferred, 1, factor) if isinstance(size, int) else sizes.maximum(factor, -size)
    return factor, is_inferred


def depth_to_space(x: Tensor, block: int, *, is_depth_last: bool) -> Tensor:
    batch, channels, height, width = x.shape
    depth = divide_evenly(channels, block * block)
    channel_axes = (block, block, depth) if is_depth_last else (depth, block, block)
    blocks = ops.reshape(x, [batch, *channel_axes, height, width])
    moved = ops.transpose(blocks, (0, 3, 4, 1, 5, 2) if is_depth_last else (0, 1, 4, 2, 5, 3))
    return ops.reshape(moved, [batch, depth, height * block, width * block])


def space_to_depth(x: Tensor, block: int, *, is_depth_last: bool) -> Tensor:
    (batch, depth), (height, width) = x.shape[:2], (divide_evenly(size, block) for size in x.shape[2:])
    blocks = ops.reshape(x, [batch, depth, height, block, width, block])
    moved = ops.transpose(blocks, (0, 3, 5, 1, 2, 4) if is_depth_last else (0, 1, 3, 5, 2, 4))
    return ops.reshape(moved, [batch, depth * block * block, height, width])

"""Gather and scatter of windows, by StableHLO's dimension numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64, UINT64
from tensorkiln.graph import Tensor
from tensorkiln.ops.shapes import broadcast_along
from tensorkiln.sizes import Size


class DimensionNumbers(NamedTuple):
    #: The axis of the indices that holds a start's coordinates.
    vector: int
    #: The axes of the result, or of the updates, that run along a window.
    window_axes: Sequence[int]
    #: The axes of the data on which a window is one element and has no axis, and those that the coordinates name.
    collapsed: Sequence[int]
    indexed: Sequence[int]
    #: The axes that the data and the indices share, as each numbers them.
    batched: Sequence[int] = ()
    index_batches: Sequence[int] = ()


class Windows:
    """Where each element of a gather's result, or of a scatter's updates, lies in the data.

    Some of that tensor's axes run along a window. The others are those of the indices, which give the window's start.
    """

    def __init__(self, numbers: DimensionNumbers, data: Tensor, indices: Tensor) -> None:
        vector, window_axes, collapsed, indexed, batched, index_batches = numbers
        if indices.dtype is UINT64:
            indices = ops.minimum(indices, sizes.LARGEST_AXIS + 1)
        indices = indices if indices.dtype is INT32 else ops.cast(indices, INT64)
        indices = ops.unsqueeze(indices, -1) if vector == indices.rank else ops.move_axis(indices, vector, -1)
        self._data, self._rank = data, len(window_axes) + indices.rank - 1
        index_axes = [axis for axis in range(self._rank) if axis not in window_axes]
        #: The sizes along the axes of the indices.
        self.index_sizes = dict(zip(index_axes, indices.shape, strict=False))
        #: For each axis of the data that a window spans, the axis that runs along it.
        spanned = (axis for axis in range(data.rank) if axis not in collapsed and axis not in batched)
        self.window_axes = dict(zip(spanned, window_axes, strict=True))
        self._batch_axes = {axis: index_axes[i - (i > vector)] for axis, i in zip(batched, index_batches, strict=True)}
        for axis, own in self._batch_axes.items():
            ops.require_equal(data.shape[axis], self.index_sizes[own])
        indices = ops.with_shape(indices, (*indices.shape[:-1], len(indexed)))
        self.starts = {
            axis: broadcast_along(ops.index_axis(indices, -1, i), index_axes, [None] * self._rank)
            for i, axis in enumerate(indexed)
        }

    def slack(self, axis: int, shape: Sequence[Size]) -> Size:
        """The last start from which a window fits."""
        length, size = shape[self.window_axes[axis]] if axis in self.window_axes else 1, self._data.shape[axis]
        fits = sizes.any_of([sizes.at_most(length, size), sizes.equals(sizes.product(shape), 0)])
        ops.require(fits, "got a window of {0} for an axis of size {1}", length, size)
        return size - length

    def positions(self, starts: dict[int, Tensor], shape: Sequence[Size]) -> tuple[list[int | None], list[Tensor]]:
        """The `follows` and the indices of `ops.gather`."""
        follows: list[int | None] = []
        indices = []
        for axis in range(self._data.rank):
            own = self.window_axes.get(axis, self._batch_axes.get(axis))
            follows.append(None if axis in starts else own)
            if axis in self.window_axes:
                self.slack(axis, shape)
            if follows[-1] is None:
                start = starts.get(axis) or ops.scalar(0, INT32)
                indices.append(start if own is None else ops.add(start, _offsets(shape, own, start)))
        return follows, indices

    def scatter_positions(self, shape: Sequence[Size]) -> tuple[list[int | None], list[Tensor]]:
        """For a scatter that drops what lies outside. A window that would not fit then lies outside whole."""
        starts = {}
        for axis, start in self.starts.items():
            if axis in self.window_axes:
                fits = ops.minimum(ops.less_equal(0, start), ops.less_equal(start, self.slack(axis, shape)))
                start = ops.select(fits, start, start.dtype.lowest)
            starts[axis] = start
        return self.positions(starts, shape)


def _offsets(shape: Sequence[Size], axis: int, like: Tensor) -> Tensor:
    return ops.along(ops.cast(ops.iota(shape[axis]), like.dtype), axis, len(shape))


def gather_windows(data: Tensor, indices: Tensor, numbers: DimensionNumbers, lengths: Sequence[Size]) -> Tensor:
    """A window that would not fit is moved until it does."""
    windows = Windows(numbers, data, indices)
    by_axis = windows.index_sizes | {own: lengths[axis] for axis, own in windows.window_axes.items()}
    shape = [by_axis[axis] for axis in sorted(by_axis)]
    if 0 in shape or not data.rank:
        return ops.broadcast_to(ops.scalar(0, data.dtype) if data.rank else data, shape)
    starts = {axis: ops.clip(start, 0, windows.slack(axis, shape)) for axis, start in windows.starts.items()}
    follows, positions = windows.positions(starts, shape)
    if not positions:
        data, follows, positions = ops.unsqueeze(data, 0), [None, *follows], [ops.scalar(0, INT32)]
    return ops.gather(data, follows, positions, shape)

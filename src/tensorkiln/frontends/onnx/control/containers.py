"""Sequences and optionals. They exist only while a model is imported: the graph sees the tensors that they hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT64, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Tensor
from tensorkiln.sizes import Shape, Size, Symbol

_UNEVEN = "puts tensors of the sizes {0} and {1} into a sequence of varying length, which Tensorkiln does not support"


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known. Its tensors may have any shapes."""

    dtype: DType
    items: tuple[Tensor, ...] = ()

    @property
    def length(self) -> int:
        return len(self.items)

    @property
    def shapes(self) -> list[Shape]:
        return [item.shape for item in self.items]

    @property
    def uneven_axes(self) -> set[int]:
        return {axis for axis, along in enumerate(zip(*self.shapes, strict=False)) if len(set(along)) > 1}

    def joined(self, axis: int | None) -> Joined:
        """See `Joined` for the axis. There must be an item."""
        if len({item.rank for item in self.items}) > 1:
            raise UnsupportedError("needs a sequence of varying length whose tensors differ in rank")
        if axis is None:
            return Joined(ops.stack(self.items, 0))
        return Joined(ops.concat(self.items, axis), axis, ops.from_sizes(item.shape[axis] for item in self.items))


@dataclass(frozen=True)
class Joined:
    """A sequence whose length is known only at run time, in one tensor.

    With no `axis`, its tensors have one shape and are stacked. Otherwise they differ along that axis, where they have
    the given `lengths`, and are concatenated.
    """

    data: Tensor
    axis: int | None = None
    lengths: Tensor | None = None

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def length(self) -> Size:
        return (self.lengths or self.data).shape[0]

    @property
    def shapes(self) -> list[Shape]:
        return [self.data.shape[1:] if self.axis is None else self.data.shape]

    @property
    def uneven_axes(self) -> set[int]:
        return set() if self.axis is None else {self.axis}

    def joined(self, axis: int | None) -> Joined:
        if axis == self.axis:
            return self
        if axis is not None and self.axis is None:
            lengths = ops.full([self.length], self.data.shape[axis + 1], INT64)
            return Joined(self.concatenated(axis), axis, lengths)
        assert self.axis is not None
        assert self.lengths is not None
        longest, shortest = (self._measure(ops.reduce(way, self.lengths, [0])) for way in ("maximum", "minimum"))
        ops.require(sizes.at_most(longest, shortest), _UNEVEN, shortest, longest)
        shape = self.data.shape
        split = ops.reshape(self.data, (*shape[: self.axis], self.length, longest, *shape[self.axis + 1 :]))
        return Joined(ops.move_axis(split, self.axis, 0)).joined(axis)

    def concatenated(self, axis: int) -> Tensor:
        if axis == self.axis:
            return self.data
        moved = ops.move_axis(self.joined(None).data, 0, axis)
        shape = moved.shape
        return ops.reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    def at(self, position: Size) -> Tensor:
        if self.axis is None or self.lengths is None:
            return ops.index_axis(self.data, 0, position)
        length = self._measure(ops.narrow(self.lengths, 0, position, 1))
        return ops.narrow(self.data, self.axis, self._start(position), length)

    def replacing(self, start: Size, stop: Size, item: Tensor | None) -> Joined:
        """With the item, if any, in the place of those from `start` to just before `stop`."""
        axis, data = self.axis or 0, self.data
        pieces = [] if item is None else [ops.unsqueeze(item, 0) if self.axis is None else item]
        for piece in pieces:
            if piece.rank != data.rank:
                raise UnsupportedError("needs a sequence of varying length whose tensors differ in rank")
            shape = ops.with_axis(piece.shape, axis, data.shape[axis])
            for own, given in zip(data.shape, shape, strict=True):
                ops.require(sizes.any_of([sizes.equals(self.length, 0), sizes.equals(own, given)]), _UNEVEN, own, given)
            data = ops.reshape(data, shape)
        data = _replaced(data, axis, self._start(start), self._start(stop), pieces)
        if self.lengths is None:
            return Joined(data)
        added = [ops.from_sizes([piece.shape[axis]]) for piece in pieces]
        return Joined(data, axis, _replaced(self.lengths, 0, start, stop, added))

    def _start(self, position: Size) -> Size:
        if self.axis is None or self.lengths is None or position == 0:
            return position
        if position == self.length:
            return self.data.shape[self.axis]
        return self._measure(ops.reduce("add", ops.narrow(self.lengths, 0, 0, position), [0]))

    def _measure(self, x: Tensor) -> Size:
        """A length, or a sum of lengths. Reducing none at all gives an extreme, hence the clamp."""
        whole = self.data.shape[self.axis or 0]
        return ops.read_size(ops.minimum(ops.maximum(x, 0), whole), Symbol("piece", below=whole + 1))


def _replaced(x: Tensor, axis: int, start: Size, stop: Size, pieces: Sequence[Tensor]) -> Tensor:
    return ops.concat([ops.narrow(x, axis, 0, start), *pieces, ops.narrow(x, axis, stop, x.shape[axis] - stop)], axis)


@dataclass(frozen=True)
class Maybe:
    """An optional that may be empty. One that surely is not is simply its content."""

    #: 1 or 0.
    is_present: Size = 0
    content: Tensor | Listed | Joined | None = None


TensorSequence: TypeAlias = Listed | Joined
Value: TypeAlias = Tensor | Listed | Joined | Maybe


def joining_axis(uneven_axes: Collection[int]) -> int | None:
    if len(uneven_axes) > 1:
        raise UnsupportedError("needs a sequence of varying length whose tensors differ along several axes")
    return next(iter(uneven_axes), None)

"""Sequences and optionals. They exist only while a model is imported: the graph sees the tensors that they hold."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.builders import as_condition
from tensorkiln.sizes import Shape, Size, Symbol, symbols_of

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


@dataclass(frozen=True)
class Single:
    dtype: DType
    rank: int

    def take_apart(self, value: Value | None) -> list[Tensor]:
        """None stands for the content of an empty optional."""
        if value is None:
            return [ops.full((0,) * self.rank, 0, self.dtype)]
        if not isinstance(value, Tensor):
            raise ModelError("gives a tensor one time and a sequence or an optional another")
        return [value]

    def assemble(self, tensors: Iterator[Tensor]) -> Tensor:
        return next(tensors)


@dataclass(frozen=True)
class Items:
    dtype: DType
    ranks: tuple[int, ...]

    def take_apart(self, value: Value | None) -> list[Tensor]:
        if value is None:
            return [ops.full((0,) * rank, 0, self.dtype) for rank in self.ranks]
        if not isinstance(value, Listed) or value.length != len(self.ranks):
            raise UnsupportedError("has a sequence whose length starts to change only after the first turn")
        return list(value.items)

    def assemble(self, tensors: Iterator[Tensor]) -> Listed:
        return Listed(self.dtype, tuple(next(tensors) for _ in self.ranks))


@dataclass(frozen=True)
class Pieces:
    dtype: DType
    #: As in `Joined`.
    axis: int | None
    #: What the tensors of an empty sequence are taken to be like.
    shape: Shape

    def take_apart(self, value: Value | None) -> list[Tensor]:
        if isinstance(value, Tensor | Maybe):
            raise ModelError("gives a sequence one time and a tensor or an optional another")
        if value is not None and value.length != 0:
            joined = value.joined(self.axis)
            return [joined.data, joined.lengths] if joined.lengths else [joined.data]
        if self.axis is None:
            return [ops.full((0, *self.shape), 0, self.dtype)]
        return [ops.full(ops.with_axis(self.shape, self.axis, 0), 0, self.dtype), ops.full([0], 0, INT64)]

    def assemble(self, tensors: Iterator[Tensor]) -> Joined:
        return Joined(next(tensors), self.axis, None if self.axis is None else next(tensors))


@dataclass(frozen=True)
class Flagged:
    content: Single | Items | Pieces | None

    def take_apart(self, value: Value | None) -> list[Tensor]:
        is_present, content = (value.is_present, value.content) if isinstance(value, Maybe) else (1, value)
        if self.content is None and content is not None:
            raise UnsupportedError("has an optional that is filled only after the first turn")
        return [ops.from_sizes([is_present], (), BOOL), *self.content.take_apart(content)] if self.content else []

    def assemble(self, tensors: Iterator[Tensor]) -> Maybe:
        return Maybe(as_condition(next(tensors)), self.content.assemble(tensors)) if self.content else Maybe()


Layout: TypeAlias = Single | Items | Pieces | Flagged


def shared_layout(values: Sequence[Value], inner: Set[Symbol], *, is_repeated: bool = False) -> Layout:
    """One that fits each of the values, whose sizes may hold `inner` symbols. Raises `UnsupportedError` if none does.

    If `is_repeated`, those symbols take new values while a sequence grows.
    """
    contents = [value.content if isinstance(value, Maybe) else value for value in values]
    present = [content for content in contents if content is not None]
    layout = _layout_of(present, inner, is_repeated) if present else None
    return Flagged(layout) if layout is None or any(isinstance(value, Maybe) for value in values) else layout


def _layout_of(
    values: Sequence[Tensor | Listed | Joined], inner: Set[Symbol], is_repeated: bool
) -> Single | Items | Pieces:
    dtype = values[0].dtype
    if others := [value.dtype for value in values if value.dtype is not dtype]:
        raise ModelError(f"gives {dtype} one time and {others[0]} another")
    sequences = [value for value in values if not isinstance(value, Tensor)]
    if not sequences:
        return Single(dtype, _one_rank([value.shape for value in values if isinstance(value, Tensor)]))
    if len(sequences) != len(values):
        raise ModelError("gives a tensor one time and a sequence another")
    ranks = {tuple(map(len, sequence.shapes)) for sequence in sequences}
    if len(ranks) == 1 and all(isinstance(sequence, Listed) for sequence in sequences):
        return Items(dtype, ranks.pop())

    shapes = [shape for sequence in sequences for shape in sequence.shapes]
    _one_rank(shapes)
    unknown = {axis for shape in shapes for axis, size in enumerate(shape) if symbols_of(size) & inner}
    uneven = set().union(unknown if is_repeated else (), *(sequence.uneven_axes for sequence in sequences))
    likely = tuple(0 if axis in unknown else size for axis, size in enumerate(shapes[-1]))
    return Pieces(dtype, joining_axis(uneven), likely)


def _one_rank(shapes: Sequence[Shape]) -> int:
    first, *others = dict.fromkeys(map(len, shapes))
    if others:
        raise UnsupportedError(f"gives a tensor of rank {first} one time and of rank {others[0]} another")
    return first


def take_apart(layouts: Sequence[Layout], values: Sequence[Value]) -> list[Tensor]:
    return [tensor for layout, value in zip(layouts, values, strict=True) for tensor in layout.take_apart(value)]


def assemble(layouts: Sequence[Layout], tensors: Sequence[Tensor]) -> list[Value]:
    remaining = iter(tensors)
    return [layout.assemble(remaining) for layout in layouts]

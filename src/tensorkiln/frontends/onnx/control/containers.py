"""Sequences and optionals, which exist only during import: the graph sees the tensors that they hold.

`If` and `Loop` take only tensors of fixed ranks, so a `ValueSpec` flattens such a value and rebuilds it, like a pytree.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.if_loop import as_condition
from tensorkiln.sizes import Shape, Size, Symbol, symbols_of

_RAGGED = "puts tensors of the sizes {0} and {1} into a sequence of varying length, which Tensorkiln does not support"


@dataclass(frozen=True)
class StaticSequence:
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
    def ragged_axes(self) -> set[int]:
        return {axis for axis, along in enumerate(zip(*self.shapes, strict=False)) if len(set(along)) > 1}

    def packed(self, axis: int | None) -> DynamicSequence:
        """See `DynamicSequence` for the axis. There must be an item."""
        if len({item.rank for item in self.items}) > 1:
            raise UnsupportedError("needs a sequence of varying length whose tensors differ in rank")
        if axis is None:
            return DynamicSequence(ops.stack(self.items, 0))
        lengths = ops.from_sizes(item.shape[axis] for item in self.items)
        return DynamicSequence(ops.concat(self.items, axis), axis, lengths)


@dataclass(frozen=True)
class DynamicSequence:
    """A sequence whose length is known only at run time, packed into one tensor.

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
    def ragged_axes(self) -> set[int]:
        return set() if self.axis is None else {self.axis}

    def packed(self, axis: int | None) -> DynamicSequence:
        if axis == self.axis:
            return self
        if axis is not None and self.axis is None:
            lengths = ops.full([self.length], self.data.shape[axis + 1], INT64)
            return DynamicSequence(self.concatenated(axis), axis, lengths)
        assert self.axis is not None
        assert self.lengths is not None
        longest, shortest = (self._measure(ops.reduce(each, self.lengths, [0])) for each in ("maximum", "minimum"))
        ops.require(sizes.at_most(longest, shortest), _RAGGED, shortest, longest)
        shape = self.data.shape
        split = ops.reshape(self.data, (*shape[: self.axis], self.length, longest, *shape[self.axis + 1 :]))
        return DynamicSequence(ops.move_axis(split, self.axis, 0)).packed(axis)

    def concatenated(self, axis: int) -> Tensor:
        if axis == self.axis:
            return self.data
        moved = ops.move_axis(self.packed(None).data, 0, axis)
        shape = moved.shape
        return ops.reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    def at(self, position: Size) -> Tensor:
        if self.axis is None or self.lengths is None:
            return ops.index_axis(self.data, 0, position)
        length = self._measure(ops.narrow(self.lengths, 0, position, 1))
        return ops.narrow(self.data, self.axis, self._start(position), length)

    def replacing(self, start: Size, stop: Size, item: Tensor | None) -> DynamicSequence:
        """With the item, if any, in the place of those from `start` to just before `stop`."""
        axis, data = self.axis or 0, self.data
        pieces = [] if item is None else [ops.unsqueeze(item, 0) if self.axis is None else item]
        for piece in pieces:
            if piece.rank != data.rank:
                raise UnsupportedError("needs a sequence of varying length whose tensors differ in rank")
            shape = ops.with_axis(piece.shape, axis, data.shape[axis])
            for own, given in zip(data.shape, shape, strict=True):
                ops.require(sizes.any_of([sizes.equals(self.length, 0), sizes.equals(own, given)]), _RAGGED, own, given)
            data = ops.reshape(data, shape)
        data = _replaced(data, axis, self._start(start), self._start(stop), pieces)
        if self.lengths is None:
            return DynamicSequence(data)
        added = [ops.from_sizes([piece.shape[axis]]) for piece in pieces]
        return DynamicSequence(data, axis, _replaced(self.lengths, 0, start, stop, added))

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
class OptionalValue:
    """An optional that may be empty. One that surely is not is simply its content."""

    #: 1 or 0.
    is_present: Size = 0
    content: Tensor | StaticSequence | DynamicSequence | None = None


TensorSequence: TypeAlias = StaticSequence | DynamicSequence
Value: TypeAlias = Tensor | StaticSequence | DynamicSequence | OptionalValue


def packing_axis(ragged_axes: Collection[int]) -> int | None:
    if len(ragged_axes) > 1:
        raise UnsupportedError("needs a sequence of varying length whose tensors differ along several axes")
    return next(iter(ragged_axes), None)


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    rank: int

    def flatten(self, value: Value | None) -> list[Tensor]:
        """None stands for the content of an empty optional."""
        if value is None:
            return [ops.full((0,) * self.rank, 0, self.dtype)]
        if not isinstance(value, Tensor):
            raise ModelError("gives a tensor one time and a sequence or an optional another")
        return [value]

    def unflatten(self, tensors: Iterator[Tensor]) -> Tensor:
        return next(tensors)


@dataclass(frozen=True)
class StaticSequenceSpec:
    dtype: DType
    ranks: tuple[int, ...]

    def flatten(self, value: Value | None) -> list[Tensor]:
        if value is None:
            return [ops.full((0,) * rank, 0, self.dtype) for rank in self.ranks]
        if not isinstance(value, StaticSequence) or value.length != len(self.ranks):
            raise UnsupportedError("has a sequence whose length starts to change only after the first iteration")
        return list(value.items)

    def unflatten(self, tensors: Iterator[Tensor]) -> StaticSequence:
        return StaticSequence(self.dtype, tuple(next(tensors) for _ in self.ranks))


@dataclass(frozen=True)
class DynamicSequenceSpec:
    dtype: DType
    #: As in `DynamicSequence`.
    axis: int | None
    #: What the tensors of an empty sequence are taken to be like.
    shape: Shape

    def flatten(self, value: Value | None) -> list[Tensor]:
        if isinstance(value, Tensor | OptionalValue):
            raise ModelError("gives a sequence one time and a tensor or an optional another")
        if value is not None and value.length != 0:
            packed = value.packed(self.axis)
            return [packed.data, packed.lengths] if packed.lengths else [packed.data]
        if self.axis is None:
            return [ops.full((0, *self.shape), 0, self.dtype)]
        return [ops.full(ops.with_axis(self.shape, self.axis, 0), 0, self.dtype), ops.full([0], 0, INT64)]

    def unflatten(self, tensors: Iterator[Tensor]) -> DynamicSequence:
        return DynamicSequence(next(tensors), self.axis, None if self.axis is None else next(tensors))


@dataclass(frozen=True)
class OptionalSpec:
    content: TensorSpec | StaticSequenceSpec | DynamicSequenceSpec | None

    def flatten(self, value: Value | None) -> list[Tensor]:
        is_present, content = (value.is_present, value.content) if isinstance(value, OptionalValue) else (1, value)
        if self.content is None and content is not None:
            raise UnsupportedError("has an optional that is filled only after the first iteration")
        return [ops.from_sizes([is_present], (), BOOL), *self.content.flatten(content)] if self.content else []

    def unflatten(self, tensors: Iterator[Tensor]) -> OptionalValue:
        if self.content is None:
            return OptionalValue()
        return OptionalValue(as_condition(next(tensors)), self.content.unflatten(tensors))


ValueSpec: TypeAlias = TensorSpec | StaticSequenceSpec | DynamicSequenceSpec | OptionalSpec


def common_spec(values: Sequence[Value], inner: Set[Symbol], *, is_repeated: bool = False) -> ValueSpec:
    """One that fits each of the values, whose sizes may hold `inner` symbols. Raises `UnsupportedError` if none does.

    If `is_repeated`, those symbols take new values while a sequence grows.
    """
    contents = [value.content if isinstance(value, OptionalValue) else value for value in values]
    present = [content for content in contents if content is not None]
    spec = _spec_of(present, inner, is_repeated) if present else None
    return OptionalSpec(spec) if spec is None or any(isinstance(value, OptionalValue) for value in values) else spec


def _spec_of(
    values: Sequence[Tensor | StaticSequence | DynamicSequence], inner: Set[Symbol], is_repeated: bool
) -> TensorSpec | StaticSequenceSpec | DynamicSequenceSpec:
    dtype = values[0].dtype
    if others := [value.dtype for value in values if value.dtype is not dtype]:
        raise ModelError(f"gives {dtype} one time and {others[0]} another")
    sequences = [value for value in values if not isinstance(value, Tensor)]
    if not sequences:
        return TensorSpec(dtype, _one_rank([value.shape for value in values if isinstance(value, Tensor)]))
    if len(sequences) != len(values):
        raise ModelError("gives a tensor one time and a sequence another")
    ranks = {tuple(map(len, sequence.shapes)) for sequence in sequences}
    if len(ranks) == 1 and all(isinstance(sequence, StaticSequence) for sequence in sequences):
        return StaticSequenceSpec(dtype, ranks.pop())

    shapes = [shape for sequence in sequences for shape in sequence.shapes]
    _one_rank(shapes)
    unknown = {axis for shape in shapes for axis, size in enumerate(shape) if symbols_of(size) & inner}
    ragged = set().union(unknown if is_repeated else (), *(sequence.ragged_axes for sequence in sequences))
    likely = tuple(0 if axis in unknown else size for axis, size in enumerate(shapes[-1]))
    return DynamicSequenceSpec(dtype, packing_axis(ragged), likely)


def _one_rank(shapes: Sequence[Shape]) -> int:
    first, *others = dict.fromkeys(map(len, shapes))
    if others:
        raise UnsupportedError(f"gives a tensor of rank {first} one time and of rank {others[0]} another")
    return first


def flatten(specs: Sequence[ValueSpec], values: Sequence[Value]) -> list[Tensor]:
    return [tensor for spec, value in zip(specs, values, strict=True) for tensor in spec.flatten(value)]


def unflatten(specs: Sequence[ValueSpec], tensors: Sequence[Tensor]) -> list[Value]:
    remaining = iter(tensors)
    return [spec.unflatten(remaining) for spec in specs]

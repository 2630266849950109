"""How values of any kind pass through an `If` or a `Loop`, which take only tensors of fixed ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, INT64, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import Joined, Listed, Maybe, Value, joining_axis
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.builders import as_condition
from tensorkiln.sizes import Shape, Symbol, symbols_of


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

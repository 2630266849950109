"""Views: reshape, transpose, broadcast and slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.checks import require, require_equal
from tensorkiln.ops.constants import apply
from tensorkiln.ops.forms import View
from tensorkiln.sizes import Index, Shape, Size


def numbers(values: Sequence[Size]) -> tuple[int, ...]:
    """Sizes that are known to be numbers, as all are in a reference."""
    known = tuple(value for value in values if isinstance(value, int))
    assert len(known) == len(values)
    return known


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape(numbers(self.shape))

    def source_index(self, index: Index, source: Shape) -> Index:
        return sizes.reshape_index(index, self.shape, source)

    def result_index(self, index: Index, source: Shape) -> Index:
        return sizes.reshape_index(index, source, self.shape)


@dataclass(frozen=True)
class Transpose(View):
    """Axis `i` of the result is axis `axes[i]` of the source."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        self.expect(sorted(self.axes) == list(range(x.rank)), "a tensor of that rank", x)
        return TensorType(x.dtype, self.result_index(x.shape, x.shape))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(index[self.axes.index(axis)] for axis in range(len(index)))

    def result_index(self, index: Index, source: Shape) -> Index:
        return tuple(index[axis] for axis in self.axes)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats the axes of size 1. Whether a symbolic size is 1 or already the full one is found at run time."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.rank == len(self.shape), "a tensor of that rank", x)
        return TensorType(x.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, numbers(self.shape))

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(
            position if size == full else position * sizes.differs(size, 1)
            for position, size, full in zip(index, source, self.shape, strict=True)
        )


@dataclass(frozen=True)
class Slice(View):
    """Along each axis, `shape` elements from `starts` on, `steps` apart. All of them lie inside the source."""

    starts: Index
    steps: tuple[Size, ...]
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.rank == len(self.shape), "a tensor of that rank", x)
        return TensorType(x.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        ranges: list[Any] = [
            slice(start, None if start + step * count < 0 else start + step * count, step) if count else slice(0)
            for start, step, count in zip(*map(numbers, (self.starts, self.steps, self.shape)), strict=True)
        ]
        return x[*ranges, ...]

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(start + step * i for start, step, i in zip(self.starts, self.steps, index, strict=True))


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """The caller guarantees that the number of elements stays the same."""
    return x if x.shape == tuple(shape) else apply(Reshape(tuple(shape)), x)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """Add axes of size 1, at these positions of the result."""
    rank, rest = x.rank + len(axes), iter(x.shape)
    return reshape(x, [1 if axis in axes or axis - rank in axes else next(rest) for axis in range(rank)])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    """Drop axes that the caller knows to have size 1."""
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes and axis - x.rank not in axes])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector as a tensor of that rank, which broadcasts along every axis but one."""
    return reshape(vector, [vector.count if other == axis % rank else 1 for other in range(rank)])


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == list(range(x.rank)) else apply(Transpose(tuple(axes)), x)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = [axis for axis in range(x.rank) if axis != source % x.rank]
    axes.insert(destination % x.rank, source % x.rank)
    return transpose(x, axes)


def strided_slice(x: Tensor, starts: Sequence[Size], steps: Sequence[Size], shape: Sequence[Size]) -> Tensor:
    is_whole = x.shape == tuple(shape) and all(start == 0 for start in starts) and all(step == 1 for step in steps)
    return x if is_whole else apply(Slice(tuple(starts), tuple(steps), tuple(shape)), x)


def narrow(x: Tensor, axis: int, start: Size, count: Size, step: Size = 1) -> Tensor:
    """A slice along one axis. The caller guarantees that it lies inside."""
    zeros, ones = (0,) * x.rank, (1,) * x.rank
    return strided_slice(x, with_axis(zeros, axis, start), with_axis(ones, axis, step), with_axis(x.shape, axis, count))


def index_axis(x: Tensor, axis: int, position: Size) -> Tensor:
    """Index one axis and drop it. The caller guarantees that the position is in bounds."""
    return squeeze(narrow(x, axis, position, 1), axis)


def flip(x: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    return x if length in (0, 1) else narrow(x, axis, length - 1, length, -1)


def with_axis(values: Sequence[Size], axis: int, value: Size) -> tuple[Size, ...]:
    """A shape or an index with one entry changed."""
    return tuple(value if other == axis % len(values) else old for other, old in enumerate(values))


def with_shape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Check that the tensor has this shape, and retype it with these expressions for its sizes."""
    require(int(x.rank == len(shape)), f"needs a tensor of rank {len(shape)}, but got one of rank {x.rank}")
    for size, wanted in zip(x.shape, shape, strict=True):
        require_equal(size, wanted)
    return strided_slice(x, (0,) * x.rank, (1,) * x.rank, shape)


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    require(int(x.rank <= len(shape)), f"cannot broadcast a tensor of rank {x.rank} to rank {len(shape)}")
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    for size, full in zip(x.shape, shape, strict=True):
        if size not in (1, full):
            fits = sizes.any_of([sizes.equals(size, full), sizes.equals(size, 1)])
            require(fits, "needs the sizes {0} and {1} to agree", size, full)
    return x if x.shape == tuple(shape) else apply(Broadcast(tuple(shape)), x)


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    """The shape that these broadcast to. `broadcast_to` checks that they can."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(sizes.broadcast(*axis) for axis in zip(*padded, strict=True))


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = broadcast_shape(*(tensor.shape for tensor in tensors))
    return [broadcast_to(tensor, shape) for tensor in tensors]


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return along(with_shape(vector, [x.shape[1]]), 1, x.rank)

"""Prefix scans and stream compaction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64, Array, DType
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.kernel import KernelBuilder, Value, math, where
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.sizes import Index, Shape, Symbol

Accumulator: TypeAlias = Combiner | Literal["logaddexp"]


@dataclass(frozen=True)
class Accumulate(Procedure):
    """A prefix scan along an axis."""

    accumulator: Accumulator
    axis: int
    #: Whether an element's own value is left out of its result.
    is_exclusive: bool = False
    is_reversed: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def _identity(self, dtype: DType) -> float:
        return -np.inf if self.accumulator == "logaddexp" else identity_of(self.accumulator, dtype)

    def reference(self, x: Array) -> Array:
        steps = np.moveaxis(x, self.axis, 0)[:: -1 if self.is_reversed else 1]
        if self.is_exclusive:
            steps = np.concatenate([np.full_like(steps[:1], self._identity(DType.of(x.dtype))), steps[:-1]])
        totals: Array = getattr(np, self.accumulator).accumulate(steps, 0, x.dtype)
        return np.moveaxis(totals[:: -1 if self.is_reversed else 1], 0, self.axis)

    def space(self, x: TensorType) -> Shape:
        return self.finest_space(x)[:-1]

    def finest_space(self, x: TensorType) -> Shape:
        return ops.with_axis(x.shape, self.axis, 1)

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (x,), (result,) = operands, results
        combine = _log_add_exp if self.accumulator == "logaddexp" else SCALARS[self.accumulator].lower
        last = len(x.shape) - 1
        width = ops.with_axis(x.shape, self.axis, 1)[last]
        # Several registers hide the latency of the chain, and each step down a long stride uses several cache lines.
        for column in index[last:] or k.peeled_vectors(width, 4 * k.width):
            total = k.variable(self._identity(x.dtype), x.dtype.computed)
            for step in k.loop(length := x.shape[self.axis]):
                at = ops.with_axis((*index[:last], column), self.axis, length - 1 - step if self.is_reversed else step)
                before = total.get()
                total.set(combine(before, x[at]))
                result[at] = before if self.is_exclusive else total.get()


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = where(a.equals(b), 0, abs(a - b))  # Equal infinities have no difference.
    return SCALARS["maximum"].lower(a, b) + math.log1p(math.exp(-gap))


@dataclass(frozen=True)
class Compact(Procedure):
    """Stream compaction: the positions of a vector's true elements, followed by zeros; and their count."""

    def infer(self, mask: TensorType) -> Sequence[TensorType]:
        self.expect(mask.dtype is BOOL and mask.rank == 1, "a vector of bools", mask)
        return TensorType(INT64, mask.shape), TensorType(INT64, ())

    def reference(self, mask: Array) -> Sequence[Array]:
        found = np.flatnonzero(mask)
        return np.pad(found, (0, len(mask) - len(found))), np.array(len(found))

    def space(self, mask: TensorType) -> Shape:
        return ()

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (mask,), (positions, total) = operands, results
        (length,) = mask.shape
        count = k.variable(0)
        for position in k.loop(length):
            # Writing every position and keeping only some costs less than a branch that cannot be predicted.
            positions[k.size(count.get(), below=length),] = k.value(position)
            count.set(count.get() + mask[position,].to(INT64))
        total[()] = count.get()
        found = k.size(count.get(), below=length + 1)
        for position in k.vectors(length - found):
            positions[k.let(found + position, below=length),] = k.value(0)


def accumulate(
    accumulator: Accumulator, x: Tensor, axis: int, *, is_exclusive: bool = False, is_reversed: bool = False
) -> Tensor:
    return ops.apply(Accumulate(accumulator, axis % x.rank, is_exclusive, is_reversed), x)


def flat_nonzero(mask: Tensor, name: str = "count") -> Tensor:
    """Where a tensor is not zero, in row-major order. The result's length is a new symbol of that name."""
    length = mask.count
    positions, count = add_node(Compact(), ops.reshape(ops.cast(mask, BOOL), [length])).outputs
    symbol = Symbol(name, below=length + 1, guess=sizes.guess(length))
    return ops.narrow(positions, 0, 0, ops.read_size(count, symbol))


def unravel(positions: Tensor, shape: Shape) -> list[Tensor]:
    """Row-major positions as one tensor of indices for each axis."""
    indices = []
    for axis, (size, stride) in enumerate(zip(shape, sizes.strides_of(shape), strict=True)):
        index = positions if stride == 1 else ops.divide(positions, stride)
        is_outermost = all(outer == 1 for outer in shape[:axis])
        if size == 1:
            index = ops.full(positions.shape, 0, INT64)
        indices.append(index if is_outermost or size == 1 else ops.elementwise("fmod", index, size))
    return indices

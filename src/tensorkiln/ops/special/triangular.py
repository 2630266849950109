"""Triangular matrices: Cholesky factorisation and substitution, with one matrix for each task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, sqrt, where
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.sizes import Index, Shape, Size


@dataclass(frozen=True)
class Cholesky(Procedure):
    """The upper factor, from the upper triangle, a row at a time. From a negative pivot on, it is NaN."""

    def infer(self, a: TensorType) -> TensorType:
        self.expect(a.dtype.is_float and a.rank >= 2 and a.shape[-1] == a.shape[-2], "square matrices", a)
        return a

    def reference(self, a: Array) -> Array:
        factor = np.zeros_like(a)
        for row in range(a.shape[-1]):
            rest = a[..., row, row:] - (factor[..., :row, row, None] * factor[..., :row, row:]).sum(-2)
            factor[..., row, row:] = rest / np.sqrt(rest[..., :1])
        return factor

    def space(self, a: TensorType) -> Shape:
        return a.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (a,), (factor,) = operands, results
        side = a.shape[-1]
        for row in k.loop(side):
            for column in k.vectors(side):
                rest = k.variable(a[*index, row, column])
                for above in k.loop(row):
                    rest.set(rest.get() - factor[*index, above, row] * factor[*index, above, column])
                factor[*index, row, column] = rest.get()
            root = sqrt(factor[*index, row, row])
            for column in k.vectors(side):
                factor[*index, row, column] = where(k.value(column) < row, 0, factor[*index, row, column] / root)


@dataclass(frozen=True)
class SolveLower(Procedure):
    """The `x` for which `a @ x` is `b`. Only the lower triangle of `a` is read."""

    has_unit_diagonal: bool

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        self.expect(a.dtype is b.dtype and a.shape == (*b.shape[:-1], b.shape[-2]), "matching matrices", a, b)
        return b

    def reference(self, a: Array, b: Array) -> Array:
        x = np.zeros_like(b)
        for row in range(a.shape[-1]):
            rest = b[..., row, :] - (a[..., row, :row, None] * x[..., :row, :]).sum(-2)
            x[..., row, :] = rest if self.has_unit_diagonal else rest / a[..., row, row, None]
        return x

    def space(self, a: TensorType, b: TensorType) -> Shape:
        return a.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (a, b), (x,) = operands, results
        for row in k.loop(b.shape[-2]):
            for column in k.vectors(b.shape[-1]):
                rest = k.variable(b[*index, row, column])
                for above in k.loop(row):
                    rest.set(rest.get() - a[*index, row, above] * x[*index, above, column])
                x[*index, row, column] = rest.get() if self.has_unit_diagonal else rest.get() / a[*index, row, row]


def copy_matrix(k: KernelBuilder, index: Index, source: Operand, target: Result) -> None:
    for row in k.loop(source.shape[-2]):
        for column in k.vectors(source.shape[-1]):
            target[*index, row, column] = source[*index, row, column]


def swapped(x: Tensor) -> Tensor:
    """Each matrix transposed."""
    return ops.move_axis(x, -1, -2)


def diagonal(x: Tensor) -> Tensor:
    *batch, rows, columns = x.shape
    return ops.narrow(ops.reshape(x, [*batch, rows * columns]), -1, 0, sizes.minimum(rows, columns), columns + 1)


def identity(rows: Size, columns: Size, dtype: DType) -> Tensor:
    return ops.cast(ops.equal(ops.unsqueeze(ops.iota(rows), 1), ops.iota(columns)), dtype)


def upper_triangle(x: Tensor, below: ops.TensorLike = 0) -> Tensor:
    """With the diagonal."""
    return ops.select(ops.less_equal(ops.unsqueeze(ops.iota(x.shape[-2]), 1), ops.iota(x.shape[-1])), x, below)


def cholesky(a: Tensor) -> Tensor:
    """See `Cholesky`."""
    square = ops.with_shape(ops.upcast(a), ops.with_axis(a.shape, -2, a.shape[-1]))
    return ops.cast(ops.apply(Cholesky(), square), a.dtype)


def solve_triangular(a: Tensor, b: Tensor, *, is_lower: bool, has_unit_diagonal: bool = False) -> Tensor:
    """The `x` for which `a @ x` is `b`. The batches broadcast. Reversing its axes makes an upper matrix lower."""
    if not is_lower:
        a, b = ops.flip(ops.flip(a, -1), -2), ops.flip(b, -2)
        return ops.flip(solve_triangular(a, b, is_lower=True, has_unit_diagonal=has_unit_diagonal), -2)
    batch, side = ops.broadcast_shape(a.shape[:-2], b.shape[:-2]), b.shape[-2]
    square = ops.broadcast_to(ops.with_shape(ops.upcast(a), (*a.shape[:-2], side, side)), (*batch, side, side))
    sides = ops.broadcast_to(ops.upcast(b), (*batch, *b.shape[-2:]))
    return ops.cast(ops.apply(SolveLower(has_unit_diagonal), square, sides), b.dtype)

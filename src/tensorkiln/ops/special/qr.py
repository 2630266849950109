"""Householder QR, with LAPACK's signs and its storage of the reflectors, and with one matrix for each task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.kernel import KernelBuilder, Value, copy_sign, greater, sqrt, where
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.ops.special.triangular import copy_matrix, identity
from tensorkiln.sizes import Index, Shape, Size


def _reflect_reference(vectors: Array, step: int, scale: Array, x: Array) -> None:
    vector = vectors[..., step:, step, None].copy()
    vector[..., 0, :] = 1
    x[..., step:, :] -= scale[..., None, None] * vector * (vector * x[..., step:, :]).sum(-2, keepdims=True)


def _reflect(
    k: KernelBuilder, index: Index, vectors: Operand, step: Size, scale: Value, x: Result, first: Size = 0
) -> None:
    """Applies one reflector to the columns of `x` from `first` on."""
    rows, columns = x.shape[-2:]
    for offset in k.vectors(columns - first):
        column = k.let(first + offset, below=columns)
        product = k.variable(x[*index, step, column])
        for row in k.loop(rows, start=step + 1):
            product.set(product.get() + vectors[*index, row, step] * x[*index, row, column])
        change = product.get() * scale
        x[*index, step, column] = x[*index, step, column] - change
        for row in k.loop(rows, start=step + 1):
            x[*index, row, column] = x[*index, row, column] - vectors[*index, row, step] * change


@dataclass(frozen=True)
class Triangularize(Procedure):
    """As `geqrf`: R, with each reflector's vector below the diagonal, less its leading 1; and their scales."""

    def infer(self, a: TensorType) -> Sequence[TensorType]:
        self.expect(a.dtype.is_float and a.rank >= 2, "matrices", a)
        return a, TensorType(a.dtype, (*a.shape[:-2], sizes.minimum(*a.shape[-2:])))

    def reference(self, a: Array) -> Sequence[Array]:
        transposed, scales = np.linalg.qr(a, "raw")
        return transposed.swapaxes(-1, -2), scales

    def space(self, a: TensorType) -> Shape:
        return a.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (a,), (factors, scales) = operands, results
        rows = a.shape[-2]
        copy_matrix(k, index, a, factors)
        for step in k.loop(scales.shape[-1]):
            head, largest = factors[*index, step, step], k.variable(0, a.dtype)
            for row in k.loop(rows, start=step + 1):
                largest.set(greater(largest.get(), abs(factors[*index, row, step])))
            # In units of the largest element, no square overflows or vanishes.
            unit, squares = greater(largest.get(), abs(head)), k.variable(0, a.dtype)
            for row in k.loop(rows, start=step):
                element = factors[*index, row, step] / unit
                squares.set(squares.get() + element * element)
            is_done, image = largest.get().equals(0), -copy_sign(sqrt(squares.get()) * unit, head)
            scales[*index, step] = scale = where(is_done, 0, (image - head) / image)
            factors[*index, step, step] = where(is_done, head, image)
            for row in k.loop(rows, start=step + 1):
                factors[*index, row, step] = factors[*index, row, step] / where(is_done, 1, head - image)
            _reflect(k, index, factors, step, scale, factors, step + 1)


@dataclass(frozen=True)
class Reflect(Procedure):
    """As `ormqr`: the Q that `Triangularize`'s results stand for, or its transpose, times a third matrix."""

    is_transposed: bool

    def infer(self, vectors: TensorType, scales: TensorType, x: TensorType) -> TensorType:
        fits = vectors.shape[:-1] == x.shape[:-1] and scales.shape[:-1] == x.shape[:-2]
        self.expect(fits and vectors.dtype is scales.dtype is x.dtype, "matching matrices", vectors, scales, x)
        return x

    def reference(self, vectors: Array, scales: Array, x: Array) -> Array:
        result = x.copy()
        for step in range(scales.shape[-1])[:: 1 if self.is_transposed else -1]:
            _reflect_reference(vectors, step, scales[..., step], result)
        return result

    def space(self, vectors: TensorType, scales: TensorType, x: TensorType) -> Shape:
        return x.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (vectors, scales, x), (result,) = operands, results
        copy_matrix(k, index, x, result)
        for turn in k.loop(count := scales.shape[-1]):
            step = turn if self.is_transposed else k.let(count - 1 - turn, below=count)
            _reflect(k, index, vectors, step, scales[*index, step], result)


class QR(NamedTuple):
    """See `Triangularize`."""

    factors: Tensor
    scales: Tensor

    @staticmethod
    def of(a: Tensor) -> QR:
        return QR(*add_node(Triangularize(), ops.upcast(a)).outputs)

    def times(self, x: Tensor, *, is_transposed: bool = False) -> Tensor:
        """Q, or its transpose, times `x`, which is broadcast to the batch."""
        *batch, rows, columns = self.factors.shape
        count = self.scales.shape[-1]
        ops.require(sizes.at_most(count, sizes.minimum(rows, columns)), "has too few vectors for {0} scales", count)
        x, scales = ops.broadcast_to(x, (*batch, rows, x.shape[-1])), ops.with_shape(self.scales, (*batch, count))
        return ops.apply(Reflect(is_transposed), self.factors, scales, x)

    def q(self, columns: Size) -> Tensor:
        return self.times(identity(self.factors.shape[-2], columns, self.factors.dtype))

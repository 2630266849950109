"""LU factorisation with partial pivoting, with one matrix for each task; and the solves and determinants from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, Array
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.kernel import KernelBuilder, where
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.ops.indexing import follows_except
from tensorkiln.ops.special.sort import sort
from tensorkiln.ops.special.triangular import copy_matrix, diagonal, solve_triangular
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size


@dataclass(frozen=True)
class Eliminate(Procedure):
    """Gaussian elimination, as LAPACK's `getrf`: L below the diagonal and U from it on; and the pivots.

    Step `i` exchanges row `i` with row `pivots[i]`. A column of zeros is left as it is.
    """

    def infer(self, a: TensorType) -> Sequence[TensorType]:
        self.expect(a.dtype.is_float and a.rank >= 2, "matrices", a)
        return a, TensorType(INT32, (*a.shape[:-2], sizes.minimum(*a.shape[-2:])))

    def reference(self, a: Array) -> Sequence[Array]:
        factors, pivots = a.copy(), np.zeros((*a.shape[:-2], min(a.shape[-2:])), np.int32)
        for *index, step in np.ndindex(pivots.shape):
            matrix = factors[*index]
            pivots[*index, step] = best = step + np.argmax(np.abs(matrix[step:, step]))
            matrix[[step, best]] = matrix[[best, step]]
            matrix[step + 1 :, step] /= matrix[step, step] or 1
            matrix[step + 1 :, step + 1 :] -= np.outer(matrix[step + 1 :, step], matrix[step, step + 1 :])
        return factors, pivots

    def space(self, a: TensorType) -> Shape:
        return a.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (a,), (factors, pivots) = operands, results
        rows, columns = a.shape[-2:]
        copy_matrix(k, index, a, factors)
        for step in k.loop(pivots.shape[-1]):
            best, largest = k.variable(step), k.variable(abs(factors[*index, step, step]))
            for row in k.loop(rows, start=step + 1):
                is_larger = (size := abs(factors[*index, row, step])) > largest.get()
                best.set(where(is_larger, k.value(row), best.get()))
                largest.set(where(is_larger, size, largest.get()))
            pivots[*index, step] = best.get().to(INT32)
            other = k.size(best.get(), below=rows)
            for column in k.vectors(columns):
                here, there = (*index, step, column), (*index, other, column)
                factors[here], factors[there] = factors[there], factors[here]
            pivot = factors[*index, step, step]
            for row in k.loop(rows, start=step + 1):
                multiplier = factors[*index, row, step] / where(pivot.equals(0), 1, pivot)
                # Whole rows keep each vector in one place, so that a load can be forwarded from the last store.
                for column in k.vectors(columns):
                    old, place = factors[*index, row, column], k.value(column, INT32)
                    kept = where(place.equals(k.value(step, INT32)), multiplier, old)
                    new = old - multiplier * factors[*index, step, column]
                    factors[*index, row, column] = where(place > k.value(step, INT32), new, kept)


@dataclass(frozen=True)
class Exchange(Procedure):
    """The order of `count` rows after the exchanges that a vector of pivots lists. Each pivot must be below `count`."""

    count: Size

    def infer(self, pivots: TensorType) -> TensorType:
        return TensorType(INT32, (*pivots.shape[:-1], self.count))

    def reference(self, pivots: Array) -> Array:
        order = np.tile(np.arange(numbers([self.count])[0], dtype=np.int32), (*pivots.shape[:-1], 1))
        for *index, step in np.ndindex(pivots.shape):
            pair = [step, pivots[*index, step]]
            order[*index, pair] = order[*index, pair[::-1]]
        return order

    def space(self, pivots: TensorType) -> Shape:
        return pivots.shape[:-1]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (pivots,), (order,) = operands, results
        for row in k.loop(self.count):
            order[*index, row] = k.value(row, INT32)
        for step in k.loop(pivots.shape[-1]):
            here, there = (*index, step), (*index, k.size(pivots[*index, step], below=self.count))
            order[here], order[there] = order[there], order[here]


class LU(NamedTuple):
    """See `Eliminate`."""

    factors: Tensor
    pivots: Tensor

    @staticmethod
    def of(a: Tensor) -> LU:
        return LU(*add_node(Eliminate(), ops.upcast(a)).outputs)

    def order(self) -> Tensor:
        """For each row of L times U, its place in the matrix."""
        return ops.apply(Exchange(self.factors.shape[-2]), self.pivots)

    def determinant_factors(self) -> Tensor:
        """U's diagonal, negated at each step that exchanged two rows."""
        elements = diagonal(self.factors)
        is_unmoved = ops.equal(self.pivots, ops.cast(ops.iota(self.pivots.shape[-1]), self.pivots.dtype))
        return ops.select(is_unmoved, elements, ops.elementwise("negate", elements))

    def determinant(self) -> Tensor:
        return ops.squeeze(ops.reduce("multiply", self.determinant_factors(), [-1]), -1)

    def solve(self, b: Tensor, *, is_transposed: bool = False) -> Tensor:
        """The `x` that the square matrix, or its transpose, takes to `b`. The batches broadcast."""
        order = self.order()
        if is_transposed:
            transposed = ops.move_axis(self.factors, -1, -2)
            x = solve_triangular(transposed, b, is_lower=True)
            x = solve_triangular(transposed, x, is_lower=False, has_unit_diagonal=True)
            return take_rows(x, sort(order, -1)[1])
        x = solve_triangular(self.factors, take_rows(b, order), is_lower=True, has_unit_diagonal=True)
        return solve_triangular(self.factors, x, is_lower=False)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Each matrix has its own vector of rows. The batches broadcast."""
    batch = ops.broadcast_shape(x.shape[:-2], rows.shape[:-1])
    x, shape = ops.broadcast_to(x, (*batch, *x.shape[-2:])), (*batch, rows.shape[-1], x.shape[-1])
    return ops.gather(x, follows_except(x.rank - 2, x.rank), [ops.unsqueeze(rows, -1)], shape)

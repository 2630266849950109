"""Gaussian elimination."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, where
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.sizes import Index, Shape


@dataclass(frozen=True)
class Determinant(Procedure):
    """Of each matrix of `[..., side, side]`, with partial pivoting."""

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.dtype.is_float and x.rank >= 2 and x.shape[-1] == x.shape[-2], "square matrices", x)
        return TensorType(x.dtype, x.shape[:-2])

    def reference(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x))

    def space(self, x: TensorType) -> Shape:
        return x.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (x,), (result,) = operands, results
        side, dtype = x.shape[-1], x.dtype.computed
        matrix, product = k.scratch(dtype, side * side), k.variable(1, dtype)
        for row in k.loop(side):
            for column in k.vectors(side):
                matrix[row * side + column] = x[*index, row, column]
        for step in k.loop(side):
            corner = matrix + step * (side + 1)
            left, best = side - step, k.variable(0)
            for row in k.loop(left, start=1):
                with k.when(abs(corner[row * side]) > abs(corner[k.size(best.get()) * side])):
                    best.set(row)
            other = corner + k.size(best.get()) * side
            for column in k.vectors(left):
                corner[column], other[column] = other[column], corner[column]
            pivot = corner[0]
            product.set(product.get() * where(best.get() > 0, -pivot, pivot))
            with k.when(pivot.differs(0)):
                for row in k.loop(left, start=1):
                    factor = corner[row * side] / pivot
                    for column in k.vectors(left):
                        corner[row * side + column] -= factor * corner[column]
        result[index] = product.get()

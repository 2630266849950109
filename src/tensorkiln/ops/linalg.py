"""Matrix product and determinant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, multiply_add, where
from tensorkiln.ops.constants import apply
from tensorkiln.ops.forms import Map, Operand, Procedure, Result
from tensorkiln.ops.views import broadcast_shape, broadcast_to, reshape, squeeze, unsqueeze, with_axis, with_shape
from tensorkiln.sizes import Index, Shape, Size


@dataclass(frozen=True)
class MatMul(Map):
    """`[..., rows, depth]` times either one `[depth, columns]` matrix, or a batch of them of the same shape."""

    is_heavy = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        is_batch_right = a.rank >= 2 and b.rank >= 2 and b.shape[:-2] in ((), a.shape[:-2])
        self.expect(a.dtype is b.dtype and is_batch_right and a.shape[-1] == b.shape[-2], "matching matrices", a, b)
        return TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def element(self, k: KernelBuilder, index: Index, a: Operand, b: Operand) -> Value:
        batch = index[:-2] if len(b.shape) > 2 else ()
        result = k.variable(0, a.dtype.computed)
        for step in k.loop(a.shape[-1]):
            result.set(multiply_add(a[*index[:-1], step], b[*batch, step, index[-1]], result.get()))
        return result.get()

    def cost(self, a: TensorType, b: TensorType) -> Size:
        return 2 * a.shape[-1]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `numpy.matmul`."""
    if a.dtype is not b.dtype or a.dtype.kind == "bool" or not a.rank or not b.rank:
        raise ModelError(f"cannot multiply {a.type} by {b.type}")
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -1 if b.rank == 1 else -2)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)

    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a, b = with_shape(a, with_axis(a.shape, -1, depth)), with_shape(b, with_axis(b.shape, -2, depth))
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    is_shared = all(size == 1 for size in b.shape[:-2])
    b = reshape(b, b.shape[-2:]) if is_shared else broadcast_to(b, batch + b.shape[-2:])
    return apply(MatMul(), broadcast_to(a, batch + a.shape[-2:]), b)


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

"""Support vector machines: squared distances, and class probabilities by pairwise coupling (Wu, Lin and Weng, 2004)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, greater
from tensorkiln.ops.reduction import sum_of_squares
from tensorkiln.sizes import Index, Shape, Size

#: LIBSVM's rule for stopping, which decides the third digit of the result.
_MAX_ITERATIONS, _TOLERANCE = 100, 0.005
#: A sum of squares that is expanded loses digits. Up to here, an exponent's error stays near 1e-6.
_LARGEST_EXPANDED = 16
#: As far from every support vector as infinity is, but with a finite square.
_FAR = 1e15


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """From each row of one matrix to each row of another. The differences fuse into the sum, and are never stored."""
    differences = ops.subtract(ops.unsqueeze(a, 2), ops.unsqueeze(ops.transpose(b, [1, 0]), 0))
    return ops.squeeze(sum_of_squares(differences, [1]), 1)


def radial_basis(x: Tensor, vectors: Array, gamma: float) -> Tensor:
    """`exp(-gamma * |x - v|²)` for each row and vector: as a GEMM around the vectors' mean, where that is accurate."""
    with np.errstate(all="ignore"):
        center = vectors.mean(0)
        centered = vectors - center
        exponents = gamma * np.square(centered, dtype=np.float64).sum(1)
    if not (gamma > 1 / _FAR and exponents.max() <= _LARGEST_EXPANDED):
        return ops.exp(ops.multiply(squared_distances(x, ops.constant(vectors)), -gamma))
    x = ops.clip(ops.subtract(x, ops.constant(center)), -_FAR, _FAR)
    products = ops.subtract(ops.matmul(x, ops.constant(2 * gamma * centered.T)), ops.constant(exponents, x.dtype))
    return ops.exp(ops.subtract(products, ops.multiply(sum_of_squares(x, [1]), gamma)))


@dataclass(frozen=True)
class PairwiseCoupling(ops.Procedure):
    """For each of `[rows, classes, classes]`, the probabilities `p` that minimise `p Q p`, by coordinate descent."""

    def infer(self, q: TensorType) -> TensorType:
        self.expect(q.rank == 3 and q.shape[1] == q.shape[2] and q.dtype.is_float, "square matrices", q)
        return TensorType(q.dtype, q.shape[:2])

    def reference(self, q: Array) -> Array:
        classes = q.shape[1]
        result = np.full(q.shape[:2], 1 / classes, q.dtype)
        for matrix, p in zip(q, result, strict=True):
            for _ in range(_MAX_ITERATIONS):
                if np.abs(matrix @ p - p @ matrix @ p).max() < _TOLERANCE / classes:
                    break
                for own in range(classes):
                    p[own] += (p @ matrix @ p - matrix[own] @ p) / matrix[own, own]
                    p /= p.sum()
        return result

    def space(self, q: TensorType) -> Shape:
        return q.shape[:1]

    def run(
        self, k: KernelBuilder, index: Index, operands: Sequence[ops.Operand], results: Sequence[ops.Result]
    ) -> None:
        (row,), (q,), (p,) = index, operands, results
        classes, dtype = q.shape[1], q.dtype.computed
        count = k.value(classes, dtype)
        gradient, objective, iterations = k.scratch(dtype, classes), k.variable(0, dtype), k.variable(0)
        for own in k.loop(classes):
            p[row, own] = 1 / count

        def fold(combine: Callable[[Value, Value], Value], term: Callable[[Size], Value]) -> Value:
            total = k.variable(0, dtype)
            for each in k.loop(classes):
                total.set(combine(total.get(), term(each)))
            return total.get()

        def goes_on() -> Value:
            for own in k.loop(classes):
                gradient[own] = fold(Value.__add__, lambda other, own=own: q[row, own, other] * p[row, other])  # type: ignore[misc]
            objective.set(fold(Value.__add__, lambda own: p[row, own] * gradient[own]))
            error = fold(greater, lambda own: abs(gradient[own] - objective.get()))
            return ~(error < _TOLERANCE / count) & (iterations.get() < _MAX_ITERATIONS)

        with k.repeat(goes_on):
            iterations.set(iterations.get() + 1)
            for own in k.loop(classes):
                step = (objective.get() - gradient[own]) / q[row, own, own]
                shrink = 1 / (1 + step)
                p[row, own] = p[row, own] + step
                objective.set(
                    (objective.get() + step * (step * q[row, own, own] + 2 * gradient[own])) * shrink * shrink
                )
                for other in k.loop(classes):
                    gradient[other] = (gradient[other] + step * q[row, own, other]) * shrink
                    p[row, other] = p[row, other] * shrink


def coupled_probabilities(wins: Tensor) -> Tensor:
    """From `[rows, classes, classes]` of the probabilities that one class beats another, with 0 on the diagonal."""
    losses, classes = ops.transpose(wins, [0, 2, 1]), ops.iota(wins.shape[1])
    is_diagonal = ops.equal(ops.unsqueeze(classes, 1), classes)
    q = ops.select(is_diagonal, sum_of_squares(losses, [2]), ops.elementwise("negate", ops.multiply(wins, losses)))
    return ops.apply(PairwiseCoupling(), q)

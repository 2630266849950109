"""Singular values and symmetric eigenvalues by the one-sided Jacobi method (Hestenes, 1958)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, Array
from tensorkiln.errors import DynamicSizeError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, Variable, copy_sign, sqrt
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.ops.reduction import sum_of_squares
from tensorkiln.ops.special.lu import take_rows
from tensorkiln.ops.special.qr import QR
from tensorkiln.ops.special.sort import sort
from tensorkiln.ops.special.triangular import diagonal, identity, swapped
from tensorkiln.sizes import Index, Shape, Size

#: Convergence is quadratic, and takes under ten sweeps.
_MAX_SWEEPS = 30
LANES = 16


@dataclass(frozen=True)
class Orthogonalize(Procedure):
    """Rotates pairs of rows until all are orthogonal in their first `width` columns. The others are carried along.

    The matrices are `[groups, rows, columns, lanes]`. A rotation is a long chain of divisions and roots, so each lane
    of a vector takes a matrix of its own. The rows' order and signs are unspecified.
    """

    width: Size

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.dtype.is_float and x.rank == 4, "groups of matrices", x)
        return x

    def reference(self, x: Array) -> Array:
        matrices = np.moveaxis(x, -1, 1)
        vectors = np.linalg.svd(np.nan_to_num(matrices[..., : self.width]))[0]
        return np.moveaxis(np.asarray(vectors.swapaxes(-1, -2) @ matrices), 1, -1)

    def space(self, x: TensorType) -> Shape:
        return x.shape[:1]

    def finest_space(self, x: TensorType) -> Shape:
        return x.shape[0], x.shape[-1]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (x,), (result,) = operands, results
        _, rows, columns, lanes = x.shape
        for lane in index[1:] or k.vectors(lanes):
            for row, column in k.loops([rows, columns]):
                result[index[0], row, column, lane] = x[index[0], row, column, lane]
            sweeps, has_rotated = k.variable(0, lanes=1), k.variable(True, BOOL)
            with k.repeat(partial(_goes_on, sweeps, has_rotated)):
                sweeps.set(sweeps.get() + 1)
                has_rotated.set(False)
                for first in k.loop(rows):
                    for second in k.loop(rows, start=first + 1):
                        is_skew = self._rotate(k, result, (index[0], first), (index[0], second), lane)
                        has_rotated.set(has_rotated.get() | is_skew)

    def _rotate(self, k: KernelBuilder, x: Result, first: Index, second: Index, lane: Size) -> Value:
        """Gives whether the two rows needed it."""
        sums = [k.variable(0, x.dtype) for _ in range(3)]
        for column in k.loop(self.width):
            a, b = x[*first, column, lane], x[*second, column, lane]
            for total, term in zip(sums, (a * a, b * b, a * b), strict=True):
                total.set(total.get() + term)
        own, other, shared = (total.get() for total in sums)
        epsilon = float(np.finfo(x.dtype.numpy).eps)
        # The second term spares rows that are mere rounding errors, whose squares would underflow.
        is_skew = abs(shared) > sqrt(own * other) * epsilon + epsilon**4
        with k.when(is_skew):
            cotangent = (other - own) / (shared * 2)
            tangent = copy_sign(1 / (abs(cotangent) + sqrt(cotangent * cotangent + 1)), cotangent)
            cosine = 1 / sqrt(tangent * tangent + 1)
            for column in k.loop(x.shape[2]):
                here, there = (*first, column, lane), (*second, column, lane)
                a, b = x[here], x[there]
                x[here], x[there] = (a - tangent * b) * cosine, (b + tangent * a) * cosine
        return is_skew


def _goes_on(sweeps: Variable, has_rotated: Variable) -> Value:
    return has_rotated.get() & (sweeps.get() < _MAX_SWEEPS)


def _normalized(a: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix in units of its largest element, and those units as `[..., 1]`."""
    unit = ops.reduce("maximum", ops.elementwise("absolute", a := ops.upcast(a)), [-2, -1])
    unit = ops.select(ops.less_equal(unit, 0), 1, unit)
    return ops.divide(a, unit), ops.squeeze(unit, -1)


def _orthogonalized(a: Tensor, *, tracks_rotation: bool) -> tuple[Tensor, Tensor]:
    """Orthogonal rows, and the rotation that made them, which has no columns unless it is tracked."""
    *batch, rows, width = a.shape
    start = ops.broadcast_to(identity(rows, tracked := rows * tracks_rotation, a.dtype), (*batch, rows, tracked))
    count, matrix = sizes.product(batch), (rows, width + tracked)
    groups = sizes.ceil_divide(count, lanes := 1 if count == 1 else LANES)
    flat = ops.reshape(ops.concat([a, start], -1) if tracks_rotation else a, (count, *matrix))
    grouped = ops.reshape(ops.pad_axis(flat, 0, 0, groups * lanes - count), (groups, lanes, *matrix))
    grouped = ops.move_axis(ops.apply(Orthogonalize(width), ops.move_axis(grouped, 1, -1)), -1, 1)
    both = ops.reshape(ops.narrow(ops.reshape(grouped, (groups * lanes, *matrix)), 0, 0, count), (*batch, *matrix))
    return ops.narrow(both, -1, 0, width), ops.narrow(both, -1, width, tracked)


def _is_wide(a: Tensor) -> bool:
    rows, columns = a.shape[-2:]
    if not (sizes.proves_at_most(rows, columns) or sizes.proves_at_most(columns, rows)):
        raise DynamicSizeError("needs to know which side of its matrices is the longer", rows - columns)
    return sizes.proves_at_most(rows, columns)


def _lengths(rows: Tensor) -> Tensor:
    return ops.squeeze(ops.sqrt(sum_of_squares(rows, [-1])), -1)


def singular_values(a: Tensor) -> Tensor:
    """From the largest down."""
    a, unit = _normalized(a if _is_wide(a) else swapped(a))
    return ops.multiply(sort(_lengths(_orthogonalized(a, tracks_rotation=False)[0]), -1, is_descending=True)[0], unit)


def svd(a: Tensor, *, is_full: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """U, the singular values and V's transpose."""
    if not _is_wide(a):
        left, values, right = svd(swapped(a), is_full=is_full)
        return swapped(right), values, swapped(left)
    a, unit = _normalized(a)
    rows, rotation = _orthogonalized(a, tracks_rotation=True)
    values, order = sort(_lengths(rows), -1, is_descending=True)
    # Dividing rows by their lengths would fail for those of zeros, which QR replaces with the rest of a basis.
    basis = QR.of(swapped(take_rows(rows, order)))
    rotation, is_flipped = take_rows(rotation, order), ops.unsqueeze(ops.less(diagonal(basis.factors), 0), -1)
    left = swapped(ops.select(is_flipped, ops.elementwise("negate", rotation), rotation))
    return left, ops.multiply(values, unit), swapped(basis.q(a.shape[-1 if is_full else -2]))


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """Of symmetric matrices: the eigenvalues from the lowest up, and the eigenvectors as columns.

    Shifted by its norm, a matrix has no negative eigenvalue, and its singular vectors are then its eigenvectors.
    """
    a, unit = _normalized(a)
    shift = ops.multiply(ops.sqrt(sum_of_squares(a, [-2, -1])), identity(a.shape[-2], a.shape[-1], a.dtype))
    vectors = _orthogonalized(ops.add(a, shift), tracks_rotation=True)[1]
    values, order = sort(ops.squeeze(ops.reduce("add", ops.multiply(ops.matmul(vectors, a), vectors), [-1]), -1), -1)
    return ops.multiply(values, unit), swapped(take_rows(vectors, order))

"""`torch.linalg`: factorisations, and what follows from them. `declined` says which are better left to LAPACK."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT32
from tensorkiln.errors import Code, Coded, UnsupportedError
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import asserted, in_range
from tensorkiln.ops.special import jacobi
from tensorkiln.ops.special.lu import LU
from tensorkiln.ops.special.qr import QR
from tensorkiln.ops.special.triangular import cholesky, diagonal, identity, solve_triangular, swapped, upper_triangle


def _swapped_if(condition: bool, x: Tensor) -> Tensor:
    return swapped(x) if condition else x


def _square(a: Tensor) -> Tensor:
    return ops.with_shape(a, ops.with_axis(a.shape, -2, a.shape[-1]))


def _identity_like(a: Tensor) -> Tensor:
    return identity(a.shape[-2], a.shape[-1], a.dtype.computed)


def _status(call: Call, is_bad: Tensor, *, checks: bool) -> Tensor:
    """LAPACK's `info`: the place of the first bad pivot, counted from 1, or else 0."""
    places = ops.select(is_bad, ops.cast(ops.add(ops.iota(is_bad.shape[-1]), 1), INT32), INT32.highest)
    first = ops.squeeze(ops.reduce("minimum", places, [-1]), -1)
    status = ops.select(ops.equal(first, INT32.highest), 0, first)
    if checks:
        check_status(call, status, call.name)
    return status


@converter("_linalg_check_errors")
def check_status(call: Call, status: Tensor, name: str) -> None:
    worst = ops.maximum(ops.reduce("maximum", status, range(status.rank)), 0)
    place = ops.read_size(worst, sizes.Symbol("pivot"))
    if "cholesky" in name:
        message = "got a matrix that is not positive-definite: its leading minor of order {0} is not"
    else:
        message = "got a singular matrix: its pivot {0} is zero"
    ops.require(sizes.equals(place, 0), Coded(message, Code.BAD_MATRIX), place)


def _listed(lu: LU) -> list[Tensor]:
    """PyTorch counts pivots from 1."""
    return [lu.factors, ops.add(lu.pivots, 1)]


def _given(factors: Tensor, pivots: Tensor) -> LU:
    return LU(factors, ops.cast(ops.subtract(in_range(pivots, "pivots", 1, factors.shape[-2]), 1), INT32))


def _lu_status(call: Call, lu: LU, checks: bool) -> Tensor:
    return _status(call, ops.equal(diagonal(lu.factors), 0), checks=checks)


def _pivoted(a: Tensor, pivots: bool) -> LU:
    if not pivots:
        raise UnsupportedError("without pivoting is not supported")
    return LU.of(a)


@converter("linalg_lu_factor_ex")
def lu_factor(call: Call, a: Tensor, *, pivot: bool, check_errors: bool) -> list[Tensor]:
    return [*_listed(lu := _pivoted(a, pivot)), _lu_status(call, lu, check_errors)]


def _unpacked(lu: LU) -> list[Tensor]:
    """P, L and U."""
    rows, count = lu.factors.shape[-2], sizes.minimum(*lu.factors.shape[-2:])
    permutation = ops.equal(ops.unsqueeze(lu.order(), -2), ops.unsqueeze(ops.cast(ops.iota(rows), INT32), 1))
    left = ops.narrow(lu.factors, -1, 0, count)
    right = ops.narrow(lu.factors, -2, 0, count)
    return [permutation, upper_triangle(_identity_like(left), left), upper_triangle(right)]


@converter("linalg_lu")
def lu_matrices(call: Call, a: Tensor, *, pivot: bool) -> list[Tensor]:
    return _unpacked(_pivoted(a, pivot))


@converter("lu_unpack")
def lu_unpack(call: Call, factors: Tensor, pivots: Tensor, unpacks_data: bool, unpacks_pivots: bool) -> list[Tensor]:
    results = _unpacked(_given(factors, pivots) if unpacks_pivots else LU(factors, ops.cast(diagonal(factors), INT32)))
    wanted = unpacks_pivots, unpacks_data, unpacks_data
    return [x if is_wanted else _nothing(factors) for x, is_wanted in zip(results, wanted, strict=True)]


def _nothing(like: Tensor) -> Tensor:
    """What stands for a result that was not asked for."""
    return ops.full([0], 0, like.dtype)


def _solve(lu: LU, b: Tensor, *, is_left: bool, is_transposed: bool = False) -> Tensor:
    return _swapped_if(not is_left, lu.solve(_swapped_if(not is_left, b), is_transposed=is_transposed == is_left))


@converter("linalg_lu_solve")
def lu_solve(call: Call, factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    return _solve(_given(factors, pivots), b, is_left=left, is_transposed=adjoint)


@converter("_linalg_solve_ex")
def solve(call: Call, a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> list[Tensor]:
    lu, is_vector = LU.of(_square(a)), b.rank == 1 or (b.rank == a.rank - 1 == call.example.dim())
    x = _solve(lu, ops.unsqueeze(b, -1) if is_vector else b, is_left=left)
    return [ops.squeeze(x, -1) if is_vector else x, *_listed(lu), _lu_status(call, lu, check_errors)]


@converter("linalg_inv_ex")
def invert(call: Call, a: Tensor, *, check_errors: bool) -> list[Tensor]:
    lu = LU.of(_square(a))
    return [lu.solve(_identity_like(a)), _lu_status(call, lu, check_errors)]


def _for_determinant(call: Call, a: Tensor) -> LU:
    """PyTorch factorises the transpose of a row-major matrix, and its backward pass counts on that."""
    return LU.of(_swapped_if(call.argument_example(0).is_contiguous(), _square(a)))


@converter("_linalg_det")
def determinant(call: Call, a: Tensor) -> list[Tensor]:
    lu = _for_determinant(call, a)
    return [lu.determinant(), *_listed(lu)]


@converter("_linalg_slogdet")
def log_determinant(call: Call, a: Tensor) -> list[Tensor]:
    lu = _for_determinant(call, a)
    factors = lu.determinant_factors()
    sign = ops.reduce("multiply", ops.select(ops.equal(factors, factors), ops.elementwise("sign", factors), 0), [-1])
    logarithm = ops.reduce("add", ops.log(ops.elementwise("absolute", factors)), [-1])
    return [ops.squeeze(sign, -1), ops.squeeze(logarithm, -1), *_listed(lu)]


@converter("linalg_cholesky_ex", "cholesky")
def cholesky_factor(call: Call, a: Tensor, *, upper: bool, check_errors: bool = True) -> Tensor | list[Tensor]:
    factor = cholesky(_swapped_if(not upper, a))
    status = _status(call, ops.elementwise("not", ops.less(0, diagonal(factor))), checks=check_errors)
    factor = _swapped_if(not upper, factor)
    return factor if call.name == "cholesky" else [factor, status]


@converter("cholesky_solve")
def cholesky_solve(call: Call, b: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    lower = _swapped_if(is_upper, factor)
    return solve_triangular(swapped(lower), solve_triangular(lower, b, is_lower=True), is_lower=False)


@converter("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Tensor, is_upper: bool) -> Tensor:
    check_status(call, _status(call, ops.equal(diagonal(factor), 0), checks=False), "inverse")
    return cholesky_solve(call, _identity_like(factor), factor, is_upper)


@converter("linalg_solve_triangular")
def substitute(call: Call, a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    a, b = _swapped_if(not left, a), _swapped_if(not left, b)
    return _swapped_if(not left, solve_triangular(a, b, is_lower=upper != left, has_unit_diagonal=unitriangular))


@converter("triangular_solve")
def triangular_solve(
    call: Call, b: Tensor, a: Tensor, is_upper: bool, is_transposed: bool, is_unit: bool
) -> list[Tensor]:
    x = solve_triangular(
        _swapped_if(is_transposed, a), b, is_lower=is_upper == is_transposed, has_unit_diagonal=is_unit
    )
    return [x, ops.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


@converter("geqrf")
def reflectors(call: Call, a: Tensor) -> Sequence[Tensor]:
    return QR.of(a)


@converter("linalg_qr")
def qr(call: Call, a: Tensor, mode: str) -> list[Tensor]:
    found, count = QR.of(a), a.shape[-2] if mode == "complete" else sizes.minimum(*a.shape[-2:])
    return [_nothing(a) if mode == "r" else found.q(count), upper_triangle(ops.narrow(found.factors, -2, 0, count))]


@converter("linalg_householder_product")
def householder_product(call: Call, vectors: Tensor, scales: Tensor) -> Tensor:
    return QR(vectors, scales).q(vectors.shape[-1])


@converter("ormqr")
def reflect(call: Call, vectors: Tensor, scales: Tensor, x: Tensor, is_left: bool, is_transposed: bool) -> Tensor:
    product = QR(vectors, scales).times(_swapped_if(not is_left, x), is_transposed=is_transposed == is_left)
    return _swapped_if(not is_left, product)


def _finite(a: Tensor) -> Tensor:
    message = Coded("cannot converge, since its matrix is not finite", Code.BAD_MATRIX)
    return asserted(a, ops.cast(ops.less(ops.elementwise("absolute", a), np.inf), BOOL), message)


@converter("_linalg_svd")
def svd(call: Call, a: Tensor, is_full: bool, has_vectors: bool) -> Sequence[Tensor | None]:
    if has_vectors and (call.wants(0) or call.wants(2)):
        return jacobi.svd(_finite(a), is_full=is_full)
    vectors = None if has_vectors else _nothing(a)
    return [vectors, jacobi.singular_values(_finite(a)), vectors]


def _symmetric(a: Tensor, *, from_upper: bool) -> Tensor:
    a = _swapped_if(not from_upper, _square(a))
    return upper_triangle(a, swapped(a))


@converter("_linalg_eigh")
def eigh(call: Call, a: Tensor, triangle: str, has_vectors: bool) -> list[Tensor]:
    values, vectors = jacobi.eigh(_symmetric(a, from_upper=triangle.upper() == "U"))
    return [values, vectors if has_vectors else _nothing(a)]


@converter("linalg_pinv.atol_rtol_tensor")
def pseudoinverse(call: Call, a: Tensor, *, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Tensor:
    left, values, right = jacobi.svd(_finite(_symmetric(a, from_upper=False) if hermitian else a))
    absolute = ops.scalar(0, values.dtype) if atol is None else ops.cast(atol, values.dtype)
    if rtol is None:
        usual = ops.multiply(ops.scalar(sizes.maximum(*a.shape[-2:]), values.dtype), float(np.finfo(a.dtype.numpy).eps))
        rtol = ops.select(ops.less(0, absolute), 0, usual)
    relative = ops.multiply(ops.unsqueeze(ops.cast(rtol, values.dtype), -1), ops.reduce("maximum", values, [-1]))
    is_kept = ops.less(ops.maximum(ops.unsqueeze(absolute, -1), relative), values)
    inverses = ops.unsqueeze(ops.select(is_kept, ops.divide(1, values), 0), -2)
    return ops.matmul(ops.multiply(swapped(right), inverses), swapped(left))

"""LU, QR, the SVD and symmetric eigenvalues: each against its reference, and against what it must satisfy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensorkiln.ops.special import jacobi
from tensorkiln.ops.special.lu import LU
from tensorkiln.ops.special.qr import QR
from tests.library.networks import Compiled, random


def test_lu_and_qr_of_any_shape():
    def factorize(a):
        return *(lu := LU.of(a)), lu.order(), *(qr := QR.of(a)), qr.q(a.shape[1]), qr.times(a, is_transposed=True)

    compiled = Compiled(factorize, ("b", "m", "n"))
    for batch, rows, columns in (2, 5, 5), (1, 19, 3), (3, 2, 35), (1, 1, 1), (0, 2, 2), (2, 0, 3):
        compiled.check(b=batch, m=rows, n=columns)
    compiled.check(np.zeros((1, 3, 3), np.float32))
    for scale in 1e-30, 1e30:
        compiled.check(random(1, 4, 4) * np.float32(scale))


def test_solving_broadcasts():
    def solve(a, b):
        return [LU.of(a).solve(b, is_transposed=is_transposed) for is_transposed in (False, True)]

    a, b = random(2, 1, 5, 5), random(3, 5, 2)
    plain, transposed = Compiled(solve, a.shape, b.shape).check(a, b, tolerance=1e-4)
    assert_allclose([a @ plain, a.swapaxes(-1, -2) @ transposed], np.broadcast_to(b, (2, 2, 3, 5, 2)), atol=1e-4)


def awkward_matrices(rows, columns):
    a = random(19, rows, columns)
    a[0], a[1], a[2], a[3] = 0, 1, np.eye(rows, columns), a[3, :, :1] * a[3, :1]
    return a * np.float32([1e-30, 1e30, *[1] * 17])[::-1, None, None]


def assert_decomposes(a, left, values, right):
    unit = np.abs(a).max((1, 2), keepdims=True).clip(1e-37)
    assert_allclose(left * (values[:, None] / unit) @ right, a / unit, atol=5e-6)
    for product in left.swapaxes(1, 2) @ left, right @ right.swapaxes(1, 2):
        assert_allclose(product, np.broadcast_to(np.eye(values.shape[1]), product.shape), atol=5e-6)


@pytest.mark.parametrize("shape", [(6, 4), pytest.param((1, 3), marks=pytest.mark.extended)])
def test_svd(shape):
    a = awkward_matrices(*shape)
    left, values, right = Compiled(jacobi.svd, ("b", *shape)).model(a)
    assert_decomposes(a, left, values, right)
    assert (np.diff(values) <= 0).all()
    assert (values >= 0).all()


def test_eigenvalues():
    a = (a := awkward_matrices(5, 5)) + a.swapaxes(1, 2)
    a[4] = np.eye(5)[::-1]  # Its eigenvalues come in opposite pairs.
    compiled = Compiled(jacobi.eigh, ("b", 5, 5))
    values, vectors = compiled.model(a)
    assert_decomposes(a, vectors, values, vectors.swapaxes(1, 2))
    assert (np.diff(values) >= 0).all()
    Compiled(lambda a: jacobi.eigh(a)[0], (5, 5)).check(a[5])

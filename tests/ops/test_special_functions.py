"""The special functions, in kernels and as NumPy references, against SciPy."""

from functools import partial

import numpy as np
import pytest

from tensorkiln.dtypes import FLOAT32, FLOAT64
from tensorkiln.ops.special.functions import SpecialFunction, special
from tests.library.networks import Compiled

scipy = pytest.importorskip("scipy.special")

LINE = np.concatenate([np.linspace(-30, 30, 601) + 0.013, np.geomspace(1e-20, 80, 99), [np.nan]])
UNIT = np.concatenate(
    [np.linspace(-1, 1, 401), np.geomspace(1e-30, 1, 200), 1 - np.geomspace(1e-7, 1, 98), [2, np.nan]]
)
#: For each, SciPy's function, the points, and the size of result below which its error counts as absolute.
UNARY = {
    "log_gamma": (scipy.gammaln, LINE, 1),
    "digamma": (scipy.digamma, LINE, 1),
    "trigamma": (partial(scipy.polygamma, 1), np.maximum(abs(LINE), 1e-9), 0),
    "erfcx": (scipy.erfcx, np.where(LINE < 0, LINE / 10, LINE), 0),
    "erfinv": (scipy.erfinv, UNIT, 0),
    "normal_quantile": (scipy.ndtri, UNIT, 0),
    "airy": (lambda x: scipy.airy(x)[0], LINE / 4, 1),
    "spherical_j0": (lambda x: np.sinc(x / np.pi), LINE, 1),
    **{f"bessel_{name}": (getattr(scipy, name), LINE, 0) for name in ("i0", "i1", "k0", "k1")},
    **{f"bessel_{name}": (getattr(scipy, name), LINE, 1) for name in ("j0", "j1", "y0", "y1")},
    **{f"bessel_scaled_{name}": (getattr(scipy, f"{name}e"), LINE, 0) for name in ("i0", "i1", "k0", "k1")},
}
SHAPES = np.geomspace(0.01, 1e7, len(LINE))
#: Beyond 4.5 deviations, SciPy's own series is cut short for a large shape.
NEARBY = abs(SHAPES + np.sqrt(SHAPES) * np.random.default_rng(0).uniform(-4, 4, len(LINE)))
POINTS, DEGREES = np.linspace(-1.2, 1.2, len(LINE)), np.arange(len(LINE)) % 7
BINARY = {
    "zeta": (scipy.zeta, 2 + DEGREES * 1.5, abs(LINE) + 0.1, 0),
    "lower_gamma": (scipy.gammainc, SHAPES, NEARBY, 1),
    "upper_gamma": (scipy.gammaincc, SHAPES, NEARBY, 1),
    "chebyshev_t": (lambda x, n: scipy.eval_chebyt(n, x), POINTS, DEGREES, 1),
    "shifted_chebyshev_u": (lambda x, n: scipy.eval_sh_chebyu(n, x), POINTS, DEGREES, 1),
    "hermite_h": (lambda x, n: scipy.eval_hermite(n.astype(int), x), POINTS, DEGREES, 100),
    "laguerre_l": (lambda x, n: scipy.eval_laguerre(n, x), POINTS, DEGREES, 1),
    "legendre_p": (lambda x, n: scipy.eval_legendre(n, x), POINTS, DEGREES, 1),
}
CASES = UNARY | BINARY


def assert_near(name, actual, operands, tolerance):
    exact, *_, floor = CASES[name]
    expected = exact(*(x.astype(np.float64) for x in operands))
    tolerance *= 8 if name.endswith("er_gamma") else 1
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * floor, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_references(name):
    operands = [x.astype(np.float64) for x in CASES[name][1:-1]]
    assert_near(name, SpecialFunction(name).reference(*operands), operands, 1e-13)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(FLOAT32, 2e-6), pytest.param(FLOAT64, 1e-13, marks=pytest.mark.extended)]
)
def test_kernels(dtype, tolerance):
    operands = {name: [x.astype(dtype.numpy) for x in case[1:-1]] for name, case in CASES.items()}
    arrays = [x for each in operands.values() for x in each]

    def all_functions(*inputs):
        rest = iter(inputs)
        return [special(name, *(next(rest) for _ in each)) for name, each in operands.items()]

    compiled = Compiled(all_functions, *[(dtype, LINE.shape)] * len(arrays))
    for (name, given), actual in zip(operands.items(), compiled.model(*arrays), strict=True):
        assert_near(name, actual, given, tolerance)

"""The tails of the normal distribution: the scaled complementary error function, and the inverses of erf."""

from __future__ import annotations

import math

from tensorkiln.ops.special.functions import series
from tensorkiln.ops.special.functions.numerics import Number, chebyshev, exp, log, sqrt, where


def _erfcx_of_positive(x: Number) -> Number:
    return chebyshev(series.ERFCX, 4 / (x + 4)) / (x + 0.5)


def erfcx(x: Number) -> Number:
    """`exp(x * x) * erfc(x)`."""
    positive = _erfcx_of_positive(abs(x))
    return where(x < 0, exp(x * x) * 2 - positive, positive)


def _inverse(erf: Number, erfc: Number) -> Number:
    """The point with that erf, given the erfc of its magnitude too.

    Their ratio is smooth in `-log(1 - erf**2)` (Giles, "Approximating the erfinv function", 2011).
    """
    depth = -log(erfc * (2 - erfc))
    root = sqrt(depth)
    tail = where(root < 6, chebyshev(series.ERFINV_FAR, root), chebyshev(series.ERFINV_FARTHEST, 1 / root) * root)
    return where(depth < 4, chebyshev(series.ERFINV_NEAR, depth), tail) * erf


def erfinv(y: Number) -> Number:
    return _inverse(y, 1 - abs(y))


def normal_quantile(p: Number) -> Number:
    return _inverse(p * 2 - 1, where(p < 0.5, p, 1 - p) * 2) * math.sqrt(2)

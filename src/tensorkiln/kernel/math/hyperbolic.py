"""Hyperbolic functions and their inverses."""

from __future__ import annotations

import math

from tensorkiln.kernel.math import avx512
from tensorkiln.kernel.math.coefficients import SINH, TANH_PIECES
from tensorkiln.kernel.math.exponential import scaled_exp, scaled_expm1
from tensorkiln.kernel.math.floats import odd_series
from tensorkiln.kernel.math.logarithm import log1p
from tensorkiln.kernel.values import Value, copy_sign, lesser, multiply_add, sqrt, where

# From here on, 1 is lost beside a square, which may also overflow.
_LARGE = 2.0**30


def tanh(x: Value) -> Value:
    """Within 4 ulp, and never beyond ±1."""
    if avx512.serves(x):
        return avx512.by_register(lambda x: copy_sign(avx512.piecewise(x, TANH_PIECES)[1], x), x)
    size = lesser(20, abs(x))
    grown = scaled_expm1(size + size, 0)
    return copy_sign(grown / (grown + 2), x)


def sinh(x: Value) -> Value:
    """Within 4 ulp."""
    size = abs(x)
    half = scaled_exp(size, -1)
    return copy_sign(where(size < 1, odd_series(size, SINH), half - 0.25 / half), x)


def cosh(x: Value) -> Value:
    """Within 3 ulp."""
    half = scaled_exp(abs(x), -1)
    return half + 0.25 / half


def asinh(x: Value) -> Value:
    """Within 3 ulp."""
    size = abs(x)
    return copy_sign(_log1p_or_double(size, size + size * size / (sqrt(multiply_add(size, size, 1)) + 1)), x)


def acosh(x: Value) -> Value:
    """Within 3 ulp."""
    excess = x - 1
    return where(x < 1, math.nan, _log1p_or_double(x, excess + sqrt(multiply_add(excess, excess, excess + excess))))


def atanh(x: Value) -> Value:
    """Within 3 ulp."""
    size = abs(x)
    return copy_sign(log1p((size + size) / (1 - size)) * 0.5, x)


def _log1p_or_double(x: Value, argument: Value) -> Value:
    """`log1p(argument)`, which tends to `log(2 * x)`."""
    is_large = x > _LARGE
    logarithm = log1p(where(is_large, x - 1, argument))
    return where(is_large, logarithm + math.log(2), logarithm)

"""Bessel functions of the orders 0 and 1, and Airy's. Each is a Chebyshev series once its singular factors are out."""

from __future__ import annotations

import math

from tensorkiln.ops.special.functions import series
from tensorkiln.ops.special.functions.numerics import Number, Series, chebyshev, cos, equal, exp, log, sin, sqrt, where


def _odd_if(order: int, value: Number, x: Number) -> Number:
    """From a function's value at the magnitude of `x`."""
    return where(x < 0, -value, value) if order else value


def scaled_i(order: int, x: Number) -> Number:
    """`exp(-abs(x))` times the modified function of the first kind."""
    size = abs(x)
    near = chebyshev(series.I1_NEAR, size) * size if order else chebyshev(series.I0_NEAR, size)
    far = chebyshev(series.I1_FAR if order else series.I0_FAR, 1 / size) / sqrt(size)
    return _odd_if(order, where(size <= 8, near, far), x)


def i(order: int, x: Number) -> Number:
    return scaled_i(order, x) * exp(abs(x))


def _near_k(order: int, x: Number) -> Number:
    singular = log(x * 0.5) * i(order, x)
    value = chebyshev(series.K1_NEAR, x * x) / x + singular if order else chebyshev(series.K0_NEAR, x * x) - singular
    return where(equal(x, 0), math.inf, value)


def _far_scaled_k(order: int, x: Number) -> Number:
    return chebyshev(series.K1_FAR if order else series.K0_FAR, 1 / x) / sqrt(x)


def k(order: int, x: Number) -> Number:
    """The modified function of the second kind."""
    return where(x <= 2, _near_k(order, x), _far_scaled_k(order, x) * exp(-x))


def scaled_k(order: int, x: Number) -> Number:
    return where(x <= 2, _near_k(order, x) * exp(x), _far_scaled_k(order, x))


def _waves(p: Series, q: Series, x: Number, phase: float) -> tuple[Number, Number]:
    """The real and imaginary parts of `(P + iQ) exp(i (x - phase))`. Subtracting the phase first would round `x`."""
    cosine = cos(x) * math.cos(phase) + sin(x) * math.sin(phase)
    sine = sin(x) * math.cos(phase) - cos(x) * math.sin(phase)
    real, imaginary = chebyshev(p, 1 / (x * x)), chebyshev(q, 1 / (x * x)) / x
    return real * cosine - imaginary * sine, real * sine + imaginary * cosine


def _far_j_and_y(order: int, x: Number) -> list[Number]:
    p, q = (series.P1, series.Q1) if order else (series.P0, series.Q0)
    return [wave * sqrt(2 / math.pi / x) for wave in _waves(p, q, x, math.pi * (2 * order + 1) / 4)]


def _near_j(order: int, x: Number) -> Number:
    return chebyshev(series.J1_NEAR, x * x) * x if order else chebyshev(series.J0_NEAR, x * x)


def j(order: int, x: Number) -> Number:
    """Of the first kind."""
    return where(abs(x) <= 5, _near_j(order, x), _odd_if(order, _far_j_and_y(order, abs(x))[0], x))


def y(order: int, x: Number) -> Number:
    """Of the second kind."""
    near = log(x) * _near_j(order, x) * (2 / math.pi)
    near += chebyshev(series.Y1_NEAR, x * x) * x - 2 / math.pi / x if order else chebyshev(series.Y0_NEAR, x * x)
    return where(equal(x, 0), -math.inf, where(x <= 5, near, _far_j_and_y(order, x)[1]))


def spherical_j0(x: Number) -> Number:
    return where(equal(x, 0), 1, where(equal(abs(x), math.inf), 0, sin(x) / x))


def airy(x: Number) -> Number:
    """Ai. On either side of the middle it is a Bessel function of order 1/3."""
    root = sqrt(abs(x))
    argument = abs(x) * root * (2 / 3)
    falling = chebyshev(series.K_THIRD, 1 / argument) * exp(-argument) / math.sqrt(2 * math.pi)
    waving = _waves(series.P_THIRD, series.Q_THIRD, argument, math.pi / 4)[0]
    far = where(x < 0, waving, falling) / sqrt(root * math.pi)
    return where((x >= -4) & (x <= 1.5), chebyshev(series.AIRY_NEAR, x), far)

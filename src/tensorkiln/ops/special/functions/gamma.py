"""The gamma function's family: its logarithm and derivatives, Hurwitz's zeta, and the incomplete gamma functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.ops.special.functions import series
from tensorkiln.ops.special.functions.numerics import (
    Number,
    chebyshev,
    constant,
    copy_sign,
    epsilon,
    equal,
    erfc,
    exp,
    horner,
    is_whole,
    iterate,
    log,
    power,
    rint,
    sin,
    sqrt,
    tan,
    where,
)

#: B(2), B(4) and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
#: From here on, asymptotic series in Bernoulli's numbers reach float64's precision.
_ASYMPTOTIC = 9
#: From here on, the loops of the incomplete gamma functions would take thousands of iterations.
_UNIFORM = 1e5


def _stirling_error(x: Number) -> Number:
    """For 3 or more."""
    return chebyshev(series.STIRLING, 1 / (x * x)) / x


def _reduced_angle(x: Number) -> Number:
    """`pi * x`, less the nearest multiple of pi."""
    return (x - rint(x)) * math.pi


def log_gamma(x: Number) -> Number:
    """Of its magnitude. The zeros at 1 and 2 are factors, so it keeps its relative accuracy there."""
    size = abs(x)
    is_small, logarithm = size < 1, log(size)
    near = chebyshev(series.LOG_GAMMA, where(is_small, size + 1, size)) * (size - 1) * where(is_small, size, size - 2)
    far = (size - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_error(size)
    positive = where(is_small, near - logarithm, where(size < 3, near, far))
    reflected = -log(abs(sin(_reduced_angle(x))) / math.pi) - logarithm - positive
    return where(equal(size, math.inf), size, where(x < 0, reflected, positive))


def digamma(x: Number) -> Number:
    positive = where(x < 0, 1 - x, x)
    shifted = positive + _ASYMPTOTIC
    inverse_square = 1 / (shifted * shifted)
    tail = horner(inverse_square, [number / (2 * n) for n, number in enumerate(_BERNOULLI, 1)]) * inverse_square
    steps = sum(1 / (positive + step) for step in reversed(range(_ASYMPTOTIC)))
    result = log(shifted) - 0.5 / shifted - tail - steps
    result = where(x < 0, where(is_whole(x), math.nan, result - math.pi / tan(_reduced_angle(x))), result)
    return where(equal(x, 0), -1 / x, result)


def trigamma(x: Number) -> Number:
    positive = where(x < 0.5, 1 - x, x)
    inverse = 1 / (positive + _ASYMPTOTIC)
    result = inverse + inverse * inverse * (0.5 + inverse * horner(inverse * inverse, _BERNOULLI))
    for step in reversed(range(_ASYMPTOTIC)):
        result = result + 1 / ((positive + step) * (positive + step))
    cosecant = math.pi / sin(_reduced_angle(x))
    return where(x < 0.5, cosecant * cosecant - result, result)


def zeta(s: Number, q: Number) -> Number:
    """Hurwitz's, by the Euler-Maclaurin formula."""
    is_pole = (q <= 0) & is_whole(q)
    is_undefined = (q <= 0) & ~is_whole(s)

    def goes_on(count: Number, total: Number) -> Number:
        return ((count < _ASYMPTOTIC) | (q + count < _ASYMPTOTIC)) & ~is_pole & ~is_undefined

    zero = constant(0, q)
    count, head = iterate(goes_on, lambda count, total: (count + 1, total + power(q + count, -s)), zero, zero)
    first = q + count
    term = power(first, -s)
    total, term = head + term * (first / (s - 1) + 0.5), term * s / first
    for n, number in enumerate(_BERNOULLI, 1):
        total = total + term * (number / math.factorial(2 * n))
        term = term * ((s + (2 * n - 1)) / first) * ((s + 2 * n) / first)
    total = where(equal(s, math.inf), head, total)
    total = where(is_pole, math.inf, where(is_undefined, math.nan, total))
    return where(equal(s, 1), math.inf, where(s < 1, math.nan, total))


def _log_deficit(a: Number, x: Number) -> Number:
    """`u - log(1 + u)`, where `1 + u` is `x / a`. Near 0 it is the series of an atanh, in which nothing cancels."""
    u, ratio = (x - a) / a, (x - a) / (x + a)
    near = ratio * (u - ratio * ratio * horner(ratio * ratio, [2 / (2 * n + 3) for n in range(12)]))
    return where(abs(ratio) < 0.2, near, u - log(x / a))


def _incomplete_gammas(a: Number, x: Number) -> tuple[Number, Number]:
    """The regularised P and Q. Each element computes whichever is about the smaller, and the other from that.

    P is a power series and Q Legendre's continued fraction, by Lentz's method. A large `a` takes the first terms of
    the uniform expansion (Temme, "The asymptotic expansion of the incomplete gamma functions", 1979).
    """
    deficit, tolerance = _log_deficit(a, x), epsilon(x)
    stirling = exp(-a * deficit - _stirling_error(a)) * sqrt(a / (2 * math.pi))
    factor = where(a < 3, exp(a * log(x) - x - log_gamma(a)), stirling)
    is_ordinary = (a > 0) & (a < _UNIFORM) & (x > 0) & (x < math.inf)
    is_lower = x < a + 1

    def add_term(divisor: Number, term: Number, total: Number) -> Sequence[Number]:
        term = term * x / divisor
        return divisor + 1, term, total + term

    def deepen(n: Number, above: Number, below: Number, value: Number, change: Number) -> Sequence[Number]:
        numerator, denominator = n * (a - n), x - a + (2 * n + 1)
        above, below = denominator + numerator / above, 1 / (denominator + numerator * below)
        return n + 1, above, below, value * above * below, abs(above * below - 1)

    def is_growing(divisor: Number, term: Number, total: Number) -> Number:
        return is_ordinary & is_lower & (term > total * (tolerance / 8))

    def is_changing(n: Number, *state: Number) -> Number:
        return is_ordinary & ~is_lower & (state[-1] > tolerance) & (n < 2000)

    one, start = constant(1, x), 1 / (x - a + 1)
    lower = iterate(is_growing, add_term, a + 1, one, one)[2] * factor / a
    upper = iterate(is_changing, deepen, one, constant(math.inf, x), start, start, one)[3] * factor

    eta = copy_sign(sqrt(2 * deficit), x - a)
    correction = horner(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835]) - (1 / 540 + eta / 288) / a
    correction = where(abs(eta) < 1, correction * exp(-a * deficit) / sqrt(a * (2 * math.pi)), 0)
    tail = erfc(sqrt(a * deficit)) * 0.5
    lower, upper = where(a < _UNIFORM, lower, tail - correction), where(a < _UNIFORM, upper, tail + correction)
    is_lower = (is_lower & (a < _UNIFORM)) | (x < a)

    is_none, is_all = equal(x, 0) | equal(a, math.inf), equal(a, 0) | equal(x, math.inf)
    is_defined = (a >= 0) & (x >= 0) & ~(is_none & is_all)
    lower = where(is_none, 0, where(is_all, 1, where(is_lower, lower, 1 - upper)))
    upper = where(is_none | is_all | is_lower, 1 - lower, upper)
    return where(is_defined, lower, math.nan), where(is_defined, upper, math.nan)


def lower_gamma(a: Number, x: Number) -> Number:
    return _incomplete_gammas(a, x)[0]


def upper_gamma(a: Number, x: Number) -> Number:
    return _incomplete_gammas(a, x)[1]

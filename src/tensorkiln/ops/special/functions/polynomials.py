"""The classical orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tensorkiln.ops.special.functions.numerics import Number, constant, epsilon, equal, iterate, where

#: From the point, a degree, and the polynomials of that degree and of the one before, to that of the next.
Recurrence = Callable[[Number, Number, Number, Number], Number]


def _evaluate(first: Callable[[Number], Number], following: Recurrence, x: Number, n: Number) -> Number:
    """`n` is rounded towards zero. The result is 0 if that is negative, and NaN if the type cannot count so far."""
    is_countable = n < 1 / epsilon(n)

    def goes_on(degree: Number, value: Number, _: Number) -> Number:
        return (degree + 1 <= n) & is_countable & equal(value, value)

    def step(degree: Number, value: Number, earlier: Number) -> tuple[Number, ...]:
        return degree + 1, following(x, degree, value, earlier), value

    one = constant(1, x)
    value = where(is_countable, iterate(goes_on, step, one, first(x), one)[1], math.nan)
    return where((n > -1) & (n < math.inf), where(n < 1, 1, value), 0)


def _chebyshev(slope: int, offset: int, x: Number, n: Number) -> Number:
    return _evaluate(lambda x: x * slope + offset, lambda x, _, p, q: x * 2 * p - q, x, n)


def _shifted(polynomial: Callable[..., Number], x: Number, n: Number) -> Number:
    return polynomial(x * 2 - 1, n)


_KINDS = {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}
_CHEBYSHEV = {f"chebyshev_{kind}": partial(_chebyshev, *first) for kind, first in _KINDS.items()}
#: Each takes the point and then the degree.
POLYNOMIALS: dict[str, Callable[..., Number]] = {
    **_CHEBYSHEV,
    **{f"shifted_{name}": partial(_shifted, polynomial) for name, polynomial in _CHEBYSHEV.items()},
    "hermite_h": partial(_evaluate, lambda x: x * 2, lambda x, n, p, q: (x * p - n * q) * 2),
    "hermite_he": partial(_evaluate, lambda x: x, lambda x, n, p, q: x * p - n * q),
    "laguerre_l": partial(_evaluate, lambda x: 1 - x, lambda x, n, p, q: ((n * 2 + 1 - x) * p - n * q) / (n + 1)),
    "legendre_p": partial(_evaluate, lambda x: x, lambda x, n, p, q: ((n * 2 + 1) * x * p - n * q) / (n + 1)),
}

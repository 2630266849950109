"""Trigonometric functions, their inverses, and the remainder of floats."""

from __future__ import annotations

import math

from tensorkiln.kernel.math.coefficients import ASIN, ATAN, COS, SIN
from tensorkiln.kernel.math.floats import flip_sign, odd_series, polynomial
from tensorkiln.kernel.math.range_reduction import reduce_angle
from tensorkiln.kernel.values import Operand, Value, copy_sign, greater, multiply_add, sqrt, unify, where


def sin(x: Value) -> Value:
    """Within 2.5 ulp."""
    return flip_sign(_sine_at(*_quadrant(x)), x)


def cos(x: Value) -> Value:
    """As accurate as `sin`."""
    quadrant, sine, cosine = _quadrant(x)
    return _sine_at(quadrant + 1, sine, cosine)


def tan(x: Value) -> Value:
    """Within 4 ulp."""
    quadrant, sine, cosine = _quadrant(x)
    is_even = (quadrant & 1).equals(0)
    return flip_sign(where(is_even, sine, -cosine) / where(is_even, cosine, sine), x)


def asin(x: Value) -> Value:
    """Within 3 ulp."""
    is_near, angle = _small_arcsine(x)
    return copy_sign(where(is_near, angle, multiply_add(angle, -2, math.pi / 2)), x)


def acos(x: Value) -> Value:
    """Within 2 ulp."""
    is_near, angle = _small_arcsine(x)
    far = where(x < 0, multiply_add(angle, -2, math.pi), angle + angle)
    return where(is_near, math.pi / 2 - copy_sign(angle, x), far)


def atan(x: Value) -> Value:
    """Within 2.5 ulp."""
    size = abs(x)
    is_steep = size > 1
    angle = odd_series(where(is_steep, 1 / size, size), ATAN)
    return copy_sign(where(is_steep, math.pi / 2 - angle, angle), x)


def fmod(dividend: Operand, divisor: Operand) -> Value:
    """Exact, by long division: it takes a step for each bit of the largest quotient among the lanes."""
    x, y = unify(dividend, divisor)
    k, unit = x.builder, abs(y)
    rest = k.variable(where((abs(x) < math.inf) & (unit > 0), abs(x), math.nan), lanes=x.lanes)
    step = k.variable(unit, lanes=x.lanes)
    with k.repeat(lambda: step.get() * 2 <= rest.get()):
        doubled = step.get() * 2
        step.set(where(doubled <= rest.get(), doubled, step.get()))
    with k.repeat(lambda: unit <= rest.get()):
        left, size = rest.get(), step.get()
        rest.set(where(size <= left, left - size, left))
        step.set(greater(size * 0.5, unit))
    return copy_sign(rest.get(), x)


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """The number of quarter turns nearest to `abs(x)`, in an integer's low bits; the sine and cosine of the rest."""
    quadrant, angle = reduce_angle(abs(x))
    square = angle * angle
    return quadrant, odd_series(angle, SIN), multiply_add(square, polynomial(square, COS), 1)


def _sine_at(quadrant: Value, sine: Value, cosine: Value) -> Value:
    return flip_sign(where((quadrant & 1).equals(0), sine, cosine), quadrant << (quadrant.dtype.bits - 2))


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether `abs(x)` is at most a half; then its arcsine, and otherwise half of its arccosine."""
    size = abs(x)
    is_near = size <= 0.5
    square = where(is_near, size * size, multiply_add(size, -0.5, 0.5))
    root = where(is_near, size, sqrt(square))
    return is_near, multiply_add(root * square, polynomial(square, ASIN), root)

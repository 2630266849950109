"""Trigonometric functions, their inverses, and the remainder of floats."""

from __future__ import annotations

import math

from tensorkiln.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64
from tensorkiln.kernel.math.coefficients import ASIN, ATAN, COS, SIN
from tensorkiln.kernel.math.floats import clamp, flip_sign, format_of, odd_series, polynomial, subtract_product
from tensorkiln.kernel.values import Operand, Value, copy_sign, greater, lesser, multiply_add, sqrt, unify, where

_QUARTER_TURN = (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33)
_QUARTER_TURN_32 = (1.5707963705062866, -4.3711388286737929e-08)
#: 2/π, with 122 bits behind the point.
_TURNS_IN_A_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377


def sin(x: Value) -> Value:
    """Within 2.5 ulp up to 2**40. Further out it loses accuracy, but stays between -1 and 1."""
    return flip_sign(_sine_at(*_quadrant(x)), x)


def cos(x: Value) -> Value:
    """As accurate as `sin`."""
    quadrant, sine, cosine = _quadrant(x)
    return _sine_at(quadrant + 1, sine, cosine)


def tan(x: Value) -> Value:
    """Within 4 ulp up to 2**40."""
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
    size = abs(x)
    reduce = _reduce_by_integers if x.dtype is FLOAT32 and x.builder.target.gpu else _reduce_by_doubles
    quadrant, rest = reduce(lesser(2.0**50, size))
    angle = where(size < math.inf, clamp(rest, -1, 1), math.nan)
    square = angle * angle
    sine, cosine = odd_series(angle, SIN), multiply_add(square, polynomial(square, COS), 1)
    return quadrant.to(format_of(x).integer), sine, cosine


def _reduce_by_doubles(size: Value) -> tuple[Value, Value]:
    rest = size.to(FLOAT64)
    rounder = format_of(rest).rounder
    rounded = multiply_add(rest, 2 / math.pi, rounder)
    for part in _QUARTER_TURN[: 3 if size.dtype is FLOAT64 else 2]:
        rest = subtract_product(rest, rounded - rounder, part)
    return rounded.bitcast(INT64), rest.to(size.dtype)


def _reduce_by_integers(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way, since many GPUs have no fp64: only 96 bits of 2/π matter, and the exponent says which."""
    bits = greater(size, 0.5).bitcast(INT32).to(UINT64)
    digits, shift = bits & 0x7F_FFFF | 0x80_0000, 178 - (bits >> 23)
    high, low = (size.builder.constant(part, UINT64) for part in divmod(_TURNS_IN_A_RADIAN, 1 << 64))
    high, low = high >> shift, low >> shift | high << (64 - shift)
    # Quarter turns, with 62 bits behind the point. Whole turns have wrapped away.
    turns = digits * (high << 32 | low >> 32) + (digits * (low & 0xFFFF_FFFF) >> 32)
    fraction = (turns << 2).bitcast(INT64) >> 2
    coarse = fraction.to(FLOAT32)
    fine, (unit, excess) = (fraction - coarse.to(INT64)).to(FLOAT32), (part * 2.0**-62 for part in _QUARTER_TURN_32)
    rest = multiply_add(coarse, unit, multiply_add(coarse, excess, fine * unit))
    return where(size < 0.5, 0, (turns + (1 << 61)) >> 62), where(size < 0.5, size, rest)


def _sine_at(quadrant: Value, sine: Value, cosine: Value) -> Value:
    return flip_sign(where((quadrant & 1).equals(0), sine, cosine), quadrant << (quadrant.dtype.bits - 2))


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether `abs(x)` is at most a half; then its arcsine, and otherwise half of its arccosine."""
    size = abs(x)
    is_near = size <= 0.5
    square = where(is_near, size * size, multiply_add(size, -0.5, 0.5))
    root = where(is_near, size, sqrt(square))
    return is_near, multiply_add(root * square, polynomial(square, ASIN), root)

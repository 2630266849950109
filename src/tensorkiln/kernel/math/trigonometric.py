"""Trigonometric functions, their inverses, and the remainder of floats.

Range reduction is Cody and Waite's for usual arguments, and Payne and Hanek's for any other.
"""

from __future__ import annotations

import math
from itertools import pairwise

from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, UINT32, UINT64
from tensorkiln.kernel.math.coefficients import ASIN, ATAN, COS, SIN
from tensorkiln.kernel.math.floats import flip_sign, format_of, odd_series, polynomial, subtract_product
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
    magnitude = abs(x)
    is_steep = magnitude > 1
    angle = odd_series(where(is_steep, 1 / magnitude, magnitude), ATAN)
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
        left, magnitude = rest.get(), step.get()
        rest.set(where(magnitude <= left, left - magnitude, left))
        step.set(greater(magnitude * 0.5, unit))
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
    magnitude = abs(x)
    is_near = magnitude <= 0.5
    square = where(is_near, magnitude * magnitude, multiply_add(magnitude, -0.5, 0.5))
    root = where(is_near, magnitude, sqrt(square))
    return is_near, multiply_add(root * square, polynomial(square, ASIN), root)


#: π/2 as a sum of floats of each width.
_QUARTER_TURN = {
    32: (1.5707963705062866, -4.3711388286737929e-08),
    64: (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33),
}
#: 2/π, with so many bits behind the point.
_TWO_OVER_PI_BITS = 1216
_TWO_OVER_PI = int(
    "A2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561B7246E3A424D"
    "D2E006492EEA09D1921CFE1DEB1CB129A73EE88235F52EBB4484E99C7026B45F7E413991D639"
    "835339F49C845F8BBDF9283B1FF897FFDE05980FEF2F118B5A0A6D1F6D367ECF27CB09B74F46"
    "3F669E5FEA2D7527BAC7EBE5F17B3D0739F78A5292EA6BFB5FB11F8D5D0856033046FC7B6BAB",
    16,
)
_CODY_WAITE_LIMIT = 2.0**40
_WORD = 32
#: Smaller angles skip less than one word of 2/π.
_ONE_WORD_LIMIT = 2.0 ** (_WORD - 1)
_WORD_MASK = (1 << _WORD) - 1


def reduce_angle(magnitude: Value) -> tuple[Value, ...]:
    """The nearest number of quarter turns, in an integer's low bits, and the rest. The angle must not be negative."""
    k = magnitude.builder
    if magnitude.dtype is FLOAT32 and k.target.gpu:  # Many have no fp64.
        limit, is_small = _ONE_WORD_LIMIT, magnitude < 0.5
        quadrant, rest = _payne_hanek(magnitude, max_words=0)
        usual = where(is_small, 0, quadrant), where(is_small, magnitude, rest)
    else:
        limit, usual = _CODY_WAITE_LIMIT, _cody_waite(magnitude)
    max_words = (format_of(magnitude).bias + 1) // _WORD
    return k.where_rarely(magnitude >= limit, lambda: _payne_hanek(magnitude, max_words), usual)


def _cody_waite(magnitude: Value) -> tuple[Value, Value]:
    rest = magnitude.to(FLOAT64)
    rounder = format_of(rest).rounder
    rounded = multiply_add(rest, 2 / math.pi, rounder)
    for part in _QUARTER_TURN[64][: 3 if magnitude.dtype is FLOAT64 else 2]:
        rest = subtract_product(rest, rounded - rounder, part)
    return rounded.bitcast(INT64).to(format_of(magnitude).integer), rest.to(magnitude.dtype)


def _payne_hanek(magnitude: Value, max_words: int) -> tuple[Value, Value]:
    """For angles from a half on. The significand times 2/π is taken in integers, and whole turns wrap away."""
    dtype, format = magnitude.dtype, format_of(magnitude)
    bits, one = magnitude.bitcast(dtype.raw), 1 << format.fraction_bits
    significand = (bits & (one - 1) | one).to(UINT64)
    digits = [significand] if dtype is FLOAT32 else [significand & _WORD_MASK, significand >> _WORD]
    factor = _bits_that_matter(magnitude, 3 * len(digits), max_words)
    words = [magnitude.builder.constant(0, UINT64)] * len(factor)
    for place, digit in enumerate(digits):
        carry: Value | int = 0
        for column, word in enumerate(factor[: len(factor) - place], place):
            total = digit * word.to(UINT64) + words[column] + carry
            words[column], carry = total & _WORD_MASK, total >> _WORD

    # Quarter turns, with 62 bits behind the point. A float64 may lie so near a whole one that it needs more.
    turns = words[-1] << _WORD | words[-2]
    fraction = (turns << 2).bitcast(INT64) >> 2
    coarse = fraction.to(dtype)
    fine = (fraction - coarse.to(INT64)).to(dtype)
    if dtype is FLOAT64:
        fine = multiply_add((words[-3] << _WORD | words[-4]).to(dtype), 2.0**-64, fine)
    unit, excess = (part * 2.0**-62 for part in _QUARTER_TURN[dtype.bits][:2])
    rest = multiply_add(coarse, unit, multiply_add(coarse, excess, fine * unit))
    return ((turns + (1 << 61)) >> 62).to(format.integer), where(magnitude < math.inf, rest, math.nan)


def _bits_that_matter(magnitude: Value, count: int, max_words: int) -> list[Value]:
    """So many words of 2/π, the lowest first. Times the last place of the angle, higher bits make only whole turns.

    A barrel shifter picks them from constants, since kernels have no tables. It skips up to `max_words` words.
    """
    k, format = magnitude.builder, format_of(magnitude)
    shift = (magnitude.bitcast(magnitude.dtype.raw) >> format.fraction_bits).to(UINT32) - (format.bias - 1)
    # With no shift, the top bit of the first word is worth two quarter turns for each last place of a half.
    ends = (_WORD * (number + 1) - format.fraction_bits - 3 for number in range(max_words + count + 1))
    words = [k.constant(_TWO_OVER_PI >> (_TWO_OVER_PI_BITS - end) & _WORD_MASK, UINT32) for end in ends]
    for step in (1 << power for power in reversed(range(max_words.bit_length()))):
        moves = (shift & step * _WORD).differs(0)
        moved = [where(moves, further, word) for word, further in zip(words, words[step:], strict=False)]
        words = [*moved, *words[len(moved) :]][: count + step]
    shift &= _WORD - 1
    return [high << shift | low >> 1 >> (_WORD - 1 - shift) for high, low in pairwise(words)][::-1]

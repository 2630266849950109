"""Exponentials, all by `exp(x) = 2**n * exp(x - n * log(2))`."""

from __future__ import annotations

import math

from tensorkiln.dtypes import FLOAT32
from tensorkiln.kernel.math import avx512
from tensorkiln.kernel.math.coefficients import EXP, EXP_STEP, EXPM1, POWERS_OF_TWO
from tensorkiln.kernel.math.floats import Pair, clamp, format_of, horner, polynomial
from tensorkiln.kernel.values import Value, greater, multiply_add, where

_LN2 = math.log(2)


def exp(x: Value) -> Value:
    """Within 3 ulp."""
    return scaled_exp(x, 0)


def scaled_exp(x: Value, exponent: int) -> Value:
    """`exp(x) * 2**exponent`, for an exponent of 0 or -1, even where `exp(x)` alone would overflow."""
    x = _within_reach(x)
    if avx512.serves(x):
        return avx512.by_register(lambda x: _by_table(x, exponent=exponent), x)
    rounded, whole = _nearest_power(x)
    return _scale(horner(_rest(x, whole), (1, *EXP[x.dtype.bits])), rounded, exponent)


def exp_nonpositive(x: Value) -> Value:
    """For `x <= 0` or NaN. A result below three times the least normal float may be 0, and none is denormal.

    Within 3 ulp down to -20, and 6 ulp beyond.
    """
    if avx512.serves(x):
        return avx512.by_register(lambda x: where(x < -87, 0, _by_table(x, is_rough=True)), x)
    return saturating_exp(greater(-format_of(x).bias * _LN2 + _LN2, x), exponent=-1)


def saturating_exp(x: Value, *, exponent: int = 0) -> Value:
    """`exp(x)`, with `2**(n + exponent)` built from its bits: just outside the normal range, that is 0 or infinite."""
    if avx512.serves(x):
        return avx512.by_register(lambda x: _by_table(x, is_rough=True), x)
    rounded, whole = _nearest_power(x, format_of(x).bias + exponent)
    coefficients = [coefficient * 2.0**-exponent for coefficient in (1, *EXP[x.dtype.bits])]
    return horner(_rest(x, whole, is_rough=True), coefficients) * _power_of_two(rounded)


def expm1(x: Value) -> Value:
    """Within 2 ulp."""
    greatest = (format_of(x).bias + 1.4) * _LN2
    # Half of the last power of two is still finite.
    half = scaled_expm1(clamp(x, -40, greatest), -1)
    return where(abs(x) < 2.0**-60, x, half + half)


def scaled_expm1(x: Value, exponent: int) -> Value:
    """`expm1(x) * 2**exponent`, where `exp(x) * 2**exponent` is well inside the normal range."""
    rounded, whole = _nearest_power(x, format_of(x).bias + exponent)
    rest, power = _rest(x, whole), _power_of_two(rounded)
    return multiply_add(multiply_add(rest * rest, polynomial(rest, EXPM1), rest), power, power - 2.0**exponent)


def exp_of_pair(x: Pair) -> Value:
    """Within 1 ulp, so a result that a float can hold is exact."""
    form, high = format_of(x.high), _within_reach(x.high)
    rounded, whole = _nearest_power(high)
    rest_high = multiply_add(whole, -form.ln2_high, high)
    rest_low = multiply_add(whole, -form.ln2_low, where(high.equals(x.high), x.low, 0))
    rest = rest_high + rest_low
    return _scale(multiply_add(rest * rest, polynomial(rest, EXPM1), rest_low) + rest_high + 1, rounded, 0)


def _within_reach(x: Value) -> Value:
    """Beyond these bounds the result is 0 or infinite anyway."""
    form = format_of(x)
    return clamp(x, -(form.bias + form.fraction_bits + 2) * _LN2, (form.bias + 3) * _LN2)


def _nearest_power(x: Value, bias: int = 0, steps: int = 1) -> tuple[Value, Value]:
    """`n`, the multiple of `1 / steps` nearest to `x / log(2)`: with the bias in a float's low bits, and as a float."""
    rounder = format_of(x).rounder / steps + bias
    rounded = multiply_add(x, 1 / _LN2, rounder)
    return rounded, rounded - rounder


def _rest(x: Value, whole: Value, *, is_rough: bool = False) -> Value:
    form = format_of(x)
    if is_rough and x.dtype is FLOAT32 and x.builder.target.has_fma:
        return multiply_add(whole, -_LN2, x)  # By luck, float32 holds log(2) to 28 bits.
    return multiply_add(whole, -form.ln2_low, multiply_add(whole, -form.ln2_high, x))


def _power_of_two(biased: Value) -> Value:
    form = format_of(biased)
    return (biased.bitcast(form.integer) << form.fraction_bits).bitcast(biased.dtype)


def _scale(x: Value, rounded: Value, exponent: int) -> Value:
    """`x * 2**(n + exponent)` in two steps, since the power alone may not fit. Shifts drop the rounder's own bits."""
    form = format_of(x)
    twice_biased = rounded.bitcast(x.dtype.raw) + (2 * form.bias + exponent)
    first = twice_biased >> 1
    for biased in (first, twice_biased - first):
        x = x * (biased << form.fraction_bits).bitcast(x.dtype)
    return x


def _by_table(x: Value, *, exponent: int = 0, is_rough: bool = False) -> Value:
    rounded, whole = _nearest_power(x, steps=len(POWERS_OF_TWO))
    rest, power = _rest(x, whole, is_rough=is_rough), avx512.look_up(POWERS_OF_TWO, rounded)
    fraction = multiply_add(power * rest, polynomial(rest, EXP_STEP), power)
    return avx512.scale(fraction, whole + exponent if exponent else whole)

"""Exponentials, logarithms, powers and hyperbolic functions, by range reduction and a polynomial.

The reductions are `exp(x) = 2**n * exp(x - n * log(2))` and `log(m * 2**e) = e * log(2) + 2 * atanh((m - 1) / (m +
1))`.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.kernel.math import avx512, coefficients
from tensorkiln.kernel.math.floats import (
    Pair,
    clamp,
    exact_product,
    exact_sum,
    flip_sign,
    format_of,
    horner,
    odd_series,
    pair_product,
    polynomial,
    subtract_product,
)
from tensorkiln.kernel.values import (
    Operand,
    Value,
    copy_sign,
    greater,
    lesser,
    multiply_add,
    round_to,
    sqrt,
    unify,
    where,
)

_LN2 = math.log(2)


def exp(x: Value) -> Value:
    """Within 3 ulp."""
    return scaled_exp(x, 0)


def scaled_exp(x: Value, exponent: int) -> Value:
    """`exp(x) * 2**exponent`, for an exponent of 0 or -1, even where `exp(x)` alone would overflow."""
    x = _clamp_to_range(x)
    if avx512.applies_to(x):
        return avx512.by_register(lambda x: _by_table(x, exponent=exponent), x)
    rounded, whole = _nearest_power(x)
    return _scale(horner(_reduced_argument(x, whole), (1, *coefficients.EXP[x.dtype.bits])), rounded, exponent)


def exp_nonpositive(x: Value) -> Value:
    """For `x <= 0` or NaN. A result below three times the least normal float may be 0, and none is denormal.

    Within 3 ulp down to -20, and 6 ulp beyond.
    """
    if avx512.applies_to(x):
        return avx512.by_register(lambda x: where(x < -87, 0, _by_table(x, is_rough=True)), x)
    return saturating_exp(greater(-format_of(x).bias * _LN2 + _LN2, x), exponent=-1)


def saturating_exp(x: Value, *, exponent: int = 0) -> Value:
    """`exp(x)`, with `2**(n + exponent)` built from its bits: just outside the normal range, that is 0 or infinite."""
    if avx512.applies_to(x):
        return avx512.by_register(lambda x: _by_table(x, is_rough=True), x)
    rounded, whole = _nearest_power(x, format_of(x).bias + exponent)
    series = [coefficient * 2.0**-exponent for coefficient in (1, *coefficients.EXP[x.dtype.bits])]
    return horner(_reduced_argument(x, whole, is_rough=True), series) * _power_of_two(rounded)


def expm1(x: Value) -> Value:
    """Within 2 ulp."""
    greatest = (format_of(x).bias + 1.4) * _LN2
    # Half of the last power of two is still finite.
    half = scaled_expm1(clamp(x, -40, greatest), -1)
    return where(abs(x) < 2.0**-60, x, half + half)


def scaled_expm1(x: Value, exponent: int) -> Value:
    """`expm1(x) * 2**exponent`, where `exp(x) * 2**exponent` is well inside the normal range."""
    rounded, whole = _nearest_power(x, format_of(x).bias + exponent)
    rest, power = _reduced_argument(x, whole), _power_of_two(rounded)
    return multiply_add(
        multiply_add(rest * rest, polynomial(rest, coefficients.EXPM1), rest), power, power - 2.0**exponent
    )


def exp_of_pair(x: Pair) -> Value:
    """Within 1 ulp, so a result that a float can hold is exact."""
    form, high = format_of(x.high), _clamp_to_range(x.high)
    rounded, whole = _nearest_power(high)
    rest_high = multiply_add(whole, -form.ln2_high, high)
    rest_low = multiply_add(whole, -form.ln2_low, where(high.equals(x.high), x.low, 0))
    rest = rest_high + rest_low
    return _scale(multiply_add(rest * rest, polynomial(rest, coefficients.EXPM1), rest_low) + rest_high + 1, rounded, 0)


def _clamp_to_range(x: Value) -> Value:
    """Beyond these bounds the result is 0 or infinite anyway."""
    form = format_of(x)
    return clamp(x, -(form.bias + form.fraction_bits + 2) * _LN2, (form.bias + 3) * _LN2)


def _nearest_power(x: Value, bias: int = 0, steps: int = 1) -> tuple[Value, Value]:
    """`n`, the multiple of `1 / steps` nearest to `x / log(2)`: with the bias in a float's low bits, and as a float."""
    rounder = format_of(x).rounder / steps + bias
    rounded = multiply_add(x, 1 / _LN2, rounder)
    return rounded, rounded - rounder


def _reduced_argument(x: Value, whole: Value, *, is_rough: bool = False) -> Value:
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
    rounded, whole = _nearest_power(x, steps=len(coefficients.POWERS_OF_TWO))
    rest, power = _reduced_argument(x, whole, is_rough=is_rough), avx512.look_up(coefficients.POWERS_OF_TWO, rounded)
    fraction = multiply_add(power * rest, polynomial(rest, coefficients.EXP_STEP), power)
    return avx512.scale(fraction, whole + exponent if exponent else whole)


def log(x: Value) -> Value:
    """Within 1.5 ulp."""
    return _or_limit(x, _finite_log(x))


def log1p(x: Value) -> Value:
    """Within 2 ulp."""
    rounded = x + 1
    return copy_sign(_or_limit(rounded, _finite_log(rounded) + (x - (rounded - 1)) / rounded), x)


def pow(base: Operand, exponent: Operand) -> Value:
    """Within 1.5 ulp, and exact where a float can hold the result."""
    x, y = unify(base, exponent)
    magnitude = abs(x)
    high, low = _precise_log(magnitude)
    # So large an exponent already takes every base but 1 to zero or infinity, and its products stay finite.
    held = clamp(y, -(2.0**70), 2.0**70)
    product = exact_product(high, held)
    is_finite = (magnitude > 0) & (magnitude < math.inf)
    leading = where(is_finite, product.high, _or_limit(magnitude, magnitude) * y)
    result = exp_of_pair(Pair(leading, multiply_add(low, held, product.low)))

    is_whole = round_to(y, "even").equals(y)
    is_odd = is_whole & round_to(y * 0.5, "even").differs(y * 0.5)
    result = where(is_odd & y.differs(0), flip_sign(result, x), result)
    result = where((x < 0) & is_finite & ~is_whole, math.nan, result)
    return where(y.equals(0) | x.equals(1), 1, result)


def _or_limit(x: Value, logarithm: Value) -> Value:
    """The logarithm of `x`, given one that is right only where `x` is positive and finite."""
    return where(x > 0, where(x < math.inf, logarithm, x), where(x.equals(0), -math.inf, math.nan + x))


def _frexp(x: Value) -> tuple[Value, Value]:
    """`e` and `m - 1`, where `m` lies between the square roots of a half and of two."""
    form = format_of(x)
    is_denormal = x < 2.0 ** (1 - form.bias)
    bits = where(is_denormal, x * 2.0**form.fraction_bits, x).bitcast(form.integer)
    least = int(np.array(math.sqrt(0.5), x.dtype.numpy).view(form.integer.numpy))
    exponent = (bits - least) >> form.fraction_bits
    mantissa = (bits - (exponent << form.fraction_bits)).bitcast(x.dtype)
    whole = exponent.to(INT32).to(x.dtype)
    return where(is_denormal, whole - form.fraction_bits, whole), mantissa - 1


def _finite_log(x: Value) -> Value:
    form = format_of(x)
    exponent, excess = _frexp(x)
    ratio = excess / (excess + 2)
    square = ratio * ratio
    # 2 * ratio is excess - ratio * excess, whose larger part is exact.
    correction = ratio * multiply_add(square * -2, polynomial(square, coefficients.ATANH), excess)
    return multiply_add(exponent, form.ln2_high, excess + multiply_add(exponent, form.ln2_low, -correction))


def _precise_log(x: Value) -> Pair:
    form = format_of(x)
    exponent, excess = _frexp(x)
    divisor = exact_sum(2, excess)
    quotient = excess / divisor.high
    left = multiply_add(-quotient, divisor.low, subtract_product(excess, quotient, divisor.high))
    ratio = Pair(quotient, left / divisor.high)

    square = pair_product(ratio, ratio)
    third = float(x.dtype.numpy.type(1 / 3))
    numerator, denominator = third.as_integer_ratio()
    third_low = (denominator - 3 * numerator) / (3 * denominator)
    factor = exact_sum(third, multiply_add(square.high, polynomial(square.high, coefficients.ATANH_REST), third_low))
    tail = pair_product(pair_product(square, ratio), factor)

    half = exact_sum(ratio.high, tail.high)
    total = exact_sum(exponent * form.ln2_high, half.high * 2)
    low = multiply_add(exponent, form.ln2_low, multiply_add(half.low + ratio.low + tail.low, 2, total.low))
    return exact_sum(total.high, low)


# From here on, 1 is lost beside a square, which may also overflow.
_LARGE = 2.0**30


def tanh(x: Value) -> Value:
    """Within 4 ulp, and never beyond ±1."""
    if avx512.applies_to(x):
        return avx512.by_register(lambda x: copy_sign(avx512.piecewise(x, coefficients.TANH_PIECES)[1], x), x)
    magnitude = lesser(20, abs(x))
    grown = scaled_expm1(magnitude + magnitude, 0)
    return copy_sign(grown / (grown + 2), x)


def sinh(x: Value) -> Value:
    """Within 4 ulp."""
    magnitude = abs(x)
    half = scaled_exp(magnitude, -1)
    return copy_sign(where(magnitude < 1, odd_series(magnitude, coefficients.SINH), half - 0.25 / half), x)


def cosh(x: Value) -> Value:
    """Within 3 ulp."""
    half = scaled_exp(abs(x), -1)
    return half + 0.25 / half


def asinh(x: Value) -> Value:
    """Within 3 ulp."""
    magnitude = abs(x)
    excess = magnitude + magnitude * magnitude / (sqrt(multiply_add(magnitude, magnitude, 1)) + 1)
    return copy_sign(_log1p_or_double(magnitude, excess), x)


def acosh(x: Value) -> Value:
    """Within 3 ulp."""
    excess = x - 1
    return where(x < 1, math.nan, _log1p_or_double(x, excess + sqrt(multiply_add(excess, excess, excess + excess))))


def atanh(x: Value) -> Value:
    """Within 3 ulp."""
    magnitude = abs(x)
    return copy_sign(log1p((magnitude + magnitude) / (1 - magnitude)) * 0.5, x)


def _log1p_or_double(x: Value, argument: Value) -> Value:
    """`log1p(argument)`, which tends to `log(2 * x)`."""
    is_large = x > _LARGE
    logarithm = log1p(where(is_large, x - 1, argument))
    return where(is_large, logarithm + math.log(2), logarithm)

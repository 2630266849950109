"""Logarithms and powers, by `log(m * 2**e) = e * log(2) + 2 * atanh((m - 1) / (m + 1))`."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.dtypes import INT32
from tensorkiln.kernel.math.coefficients import ATANH, ATANH_REST
from tensorkiln.kernel.math.exponential import exp_of_pair
from tensorkiln.kernel.math.floats import (
    Pair,
    clamp,
    exact_product,
    exact_sum,
    flip_sign,
    format_of,
    pair_product,
    polynomial,
    subtract_product,
)
from tensorkiln.kernel.values import Operand, Value, copy_sign, multiply_add, round_to, unify, where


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
    size = abs(x)
    high, low = _precise_log(size)
    # So large an exponent already takes every base but 1 to zero or infinity, and its products stay finite.
    held = clamp(y, -(2.0**70), 2.0**70)
    product = exact_product(high, held)
    is_finite = (size > 0) & (size < math.inf)
    leading = where(is_finite, product.high, _or_limit(size, size) * y)
    result = exp_of_pair(Pair(leading, multiply_add(low, held, product.low)))

    is_whole = round_to(y, "even").equals(y)
    is_odd = is_whole & round_to(y * 0.5, "even").differs(y * 0.5)
    result = where(is_odd & y.differs(0), flip_sign(result, x), result)
    result = where((x < 0) & is_finite & ~is_whole, math.nan, result)
    return where(y.equals(0) | x.equals(1), 1, result)


def _or_limit(x: Value, logarithm: Value) -> Value:
    """The logarithm of `x`, given one that is right only where `x` is positive and finite."""
    return where(x > 0, where(x < math.inf, logarithm, x), where(x.equals(0), -math.inf, math.nan + x))


def _split(x: Value) -> tuple[Value, Value]:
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
    exponent, excess = _split(x)
    ratio = excess / (excess + 2)
    square = ratio * ratio
    # 2 * ratio is excess - ratio * excess, whose larger part is exact.
    shortfall = ratio * multiply_add(square * -2, polynomial(square, ATANH), excess)
    return multiply_add(exponent, form.ln2_high, excess + multiply_add(exponent, form.ln2_low, -shortfall))


def _precise_log(x: Value) -> Pair:
    form = format_of(x)
    exponent, excess = _split(x)
    divisor = exact_sum(2, excess)
    quotient = excess / divisor.high
    left = multiply_add(-quotient, divisor.low, subtract_product(excess, quotient, divisor.high))
    ratio = Pair(quotient, left / divisor.high)

    square = pair_product(ratio, ratio)
    third = float(x.dtype.numpy.type(1 / 3))
    numerator, denominator = third.as_integer_ratio()
    third_low = (denominator - 3 * numerator) / (3 * denominator)
    factor = exact_sum(third, multiply_add(square.high, polynomial(square.high, ATANH_REST), third_low))
    tail = pair_product(pair_product(square, ratio), factor)

    half = exact_sum(ratio.high, tail.high)
    total = exact_sum(exponent * form.ln2_high, half.high * 2)
    low = multiply_add(exponent, form.ln2_low, multiply_add(half.low + ratio.low + tail.low, 2, total.low))
    return exact_sum(total.high, low)

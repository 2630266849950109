"""What the elementary functions share: polynomials, the fields of a float, and double-word arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from tensorkiln.errors import CompilerError
from tensorkiln.kernel.values import Operand, Value, greater, lesser, multiply_add, unify

Series = Mapping[int, Sequence[float]]


class FloatFormat(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int
    #: The two sum to log(2), and the first is so short that its product with any exponent is exact.
    ln2_high: float
    ln2_low: float

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to an integer, and leaves that integer in the sum's low bits."""
        return float(3 << (self.fraction_bits - 1))


_FORMATS = {
    FLOAT32: FloatFormat(INT32, 23, 127, 0.693145751953125, 1.4286068203094173e-06),
    FLOAT64: FloatFormat(INT64, 52, 1023, 0.6931471803691238, 1.9082149292705877e-10),
}


def format_of(x: Value) -> FloatFormat:
    if x.dtype not in _FORMATS:
        raise CompilerError(f"a math function was given a value of type {x.type}")
    return _FORMATS[x.dtype]


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The polynomial whose coefficients, at least two, run from the constant up."""
    result = multiply_add(coefficients[-1], x, coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = multiply_add(result, x, coefficient)
    return result


def polynomial(x: Value, series: Series) -> Value:
    return horner(x, series[x.dtype.bits])


def odd_series(x: Value, tail: Series) -> Value:
    """`x + x**3 * tail(x**2)`."""
    square = x * x
    return multiply_add(x * square, polynomial(square, tail), x)


def clamp(x: Value, lowest: float, highest: float) -> Value:
    """Passes on a NaN."""
    return lesser(highest, greater(lowest, x))


def flip_sign(x: Value, bits: Value) -> Value:
    """Negate `x` where the top bit of `bits` is set."""
    integer = format_of(x).integer
    return (x.bitcast(integer) ^ (bits.bitcast(integer) & integer.lowest)).bitcast(x.dtype)


class Pair(NamedTuple):
    """A number as the sum of two floats, of which the second is far smaller."""

    high: Value
    low: Value


def exact_sum(larger: Operand, smaller: Value) -> Pair:
    """The first must be zero, or have no smaller an exponent than the second."""
    total = smaller + larger
    return Pair(total, smaller - (total - larger))


def exact_product(left: Value, right: Operand) -> Pair:
    a, b = unify(left, right)
    product = a * b
    if a.builder.target.has_fma:
        return Pair(product, multiply_add(a, b, -product))
    (a_high, a_low), (b_high, b_low) = _veltkamp_split(a), _veltkamp_split(b)
    return Pair(product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)


def pair_product(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a.high, b.high)
    return Pair(high, multiply_add(a.high, b.low, multiply_add(a.low, b.high, low)))


def subtract_product(x: Value, a: Value, b: Operand) -> Value:
    """`x - a * b`, with no error from rounding the product, for when the two nearly cancel."""
    if x.builder.target.has_fma:
        return multiply_add(-a, b, x)
    high, low = exact_product(a, b)
    return x - high - low


def _veltkamp_split(x: Value) -> Pair:
    """Veltkamp's split, into parts whose products are exact."""
    scaled = x * (2 ** (format_of(x).fraction_bits // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return Pair(high, x - high)

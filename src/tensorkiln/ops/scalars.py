"""The scalar operations. A new one is one row of the table at the end."""

from __future__ import annotations

import math as pymath
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, Array, Kind
from tensorkiln.kernel import Value, divide_integers, greater, lesser, math, multiply_add, round_to, sqrt, where
from tensorkiln.sizes import Size

FLOATS: tuple[Kind, ...] = ("float",)
INTEGERS: tuple[Kind, ...] = ("signed", "unsigned")
NUMBERS = FLOATS + INTEGERS
BITS: tuple[Kind, ...] = ("bool", *INTEGERS)
ANY: tuple[Kind, ...] = ("bool", *NUMBERS)


class Scalar(NamedTuple):
    """An operation on operands of one type. `select` alone also takes a condition, in front."""

    kinds: tuple[Kind, ...]
    reference: Callable[..., Any]
    lower: Callable[..., Value]
    #: The operation on symbolic sizes; it gives None where they cannot express the result.
    on_sizes: Callable[..., Size | None] | None = None
    cost: int = 1
    gives_bool: bool = False


def _maximum(a: Value, b: Value) -> Value:
    return a | b if a.dtype is BOOL else _keeping_nan(greater, a, b)


def _minimum(a: Value, b: Value) -> Value:
    return a & b if a.dtype is BOOL else _keeping_nan(lesser, a, b)


def _keeping_nan(pick: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    for first, second in ((a, b), (b, a)):
        if not a.dtype.is_float or (first.number is not None and not pymath.isnan(first.number)):
            return pick(first, second)
    return where(a.is_nan(), a, pick(a, b))


def _quotient(a: Value, b: Value) -> Value:
    """Rounds to zero. Dividing by zero gives zero, and the lowest integer over -1 wraps: either would trap."""
    is_reflection = b.equals(-1) if b.dtype.kind == "signed" else b.equals(0)
    divisor = where(b.equals(0) | is_reflection, b.builder.constant(1, b.dtype), b)
    quotient = divide_integers(a, b if b.number not in (None, 0, -1) else divisor)
    return where(b.equals(0), 0, where(is_reflection, -a, quotient))


def _truncated_remainder(a: Value, b: Value) -> Value:
    return math.fmod(a, b) if a.dtype.is_float else where(b.equals(0), 0, a - _quotient(a, b) * b)


def _floored_remainder(a: Value, b: Value) -> Value:
    rest = _truncated_remainder(a, b)
    return where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_float:
        return math.pow(base, exponent)
    k, lanes = base.builder, max(base.lanes, exponent.lanes)
    result, square = k.variable(1, base.dtype, lanes=lanes), k.variable(base, lanes=lanes)
    bits = k.variable(exponent.bitcast(exponent.dtype.raw), lanes=lanes)
    with k.repeat(lambda: bits.get().differs(0)):
        result.set(where((bits.get() & 1).differs(0), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return where((exponent < 0) & abs(base).differs(1), 0, result.get())


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x)) if x.dtype.lowest < 0 else lesser(x, 1)


def _shift_left(x: Value, count: Value) -> Value:
    return where(count.bitcast(count.dtype.raw) < x.dtype.bits, x << (count & (x.dtype.bits - 1)), 0)


def _shift_right(x: Value, count: Value) -> Value:
    beyond = x >> (x.dtype.bits - 1) if x.dtype.kind == "signed" else 0
    return where(count.bitcast(count.dtype.raw) < x.dtype.bits, x >> (count & (x.dtype.bits - 1)), beyond)


def _numpy_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a.astype(np.float64) * b + c, a.dtype)


def _numpy_quotient(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


def _numpy_power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return np.asarray(np.power(base, exponent))
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _numpy_erf(x: Array) -> Array:
    return np.vectorize(pymath.erf, otypes=[np.float64])(x)  # type: ignore[no-any-return]


def _numpy_gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + _numpy_erf(x * pymath.sqrt(0.5))))


def _numpy_gelu_tanh(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(pymath.sqrt(2 / pymath.pi) * (x + 0.044715 * x**3))))


def _numpy_sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _size_quotient(a: Size, b: Size) -> Size | None:
    if b == 0 or not sizes.proves_nonnegative(b):
        return None
    return sizes.select(sizes.less(a, 0), -(-a // b), a // b)


def _size_remainder(a: Size, b: Size) -> Size | None:
    return a % b if b != 0 and sizes.proves_nonnegative(b) else None


def _on_conditions(combine: Callable[..., Size]) -> Callable[..., Size | None]:
    def on_sizes(*operands: Size) -> Size | None:
        are_conditions = all(sizes.product([operand, operand]) == operand for operand in operands)
        return combine(*operands) if are_conditions else None

    return on_sizes


def _unchanged(size: Size) -> Size:
    return size


SCALARS: dict[str, Scalar] = {
    "add": Scalar(NUMBERS, np.add, operator.add, operator.add),
    "subtract": Scalar(NUMBERS, np.subtract, operator.sub, operator.sub),
    "multiply": Scalar(NUMBERS, np.multiply, operator.mul, operator.mul),
    "multiply_add": Scalar(FLOATS, _numpy_multiply_add, multiply_add),
    "divide": Scalar(FLOATS, np.divide, operator.truediv, sizes.divide_exactly, cost=4),
    "quotient": Scalar(INTEGERS, _numpy_quotient, _quotient, _size_quotient, cost=20),
    "remainder": Scalar(NUMBERS, np.mod, _floored_remainder, _size_remainder, cost=20),
    "fmod": Scalar(NUMBERS, np.fmod, _truncated_remainder, cost=20),
    "power": Scalar(NUMBERS, _numpy_power, _power, cost=50),
    "maximum": Scalar(ANY, np.maximum, _maximum, sizes.maximum),
    "minimum": Scalar(ANY, np.minimum, _minimum, sizes.minimum),
    "negate": Scalar(NUMBERS, np.negative, operator.neg, operator.neg),
    "absolute": Scalar(NUMBERS, np.abs, abs, lambda a: sizes.maximum(a, -a)),
    "sign": Scalar(NUMBERS, np.sign, _sign, lambda a: sizes.less(0, a) - sizes.less(a, 0)),
    "floor": Scalar(FLOATS, np.floor, lambda x: round_to(x, "floor"), _unchanged),
    "ceil": Scalar(FLOATS, np.ceil, lambda x: round_to(x, "ceil"), _unchanged),
    "round": Scalar(FLOATS, np.rint, lambda x: round_to(x, "even"), _unchanged),
    "sqrt": Scalar(FLOATS, np.sqrt, sqrt, cost=4),
    "equal": Scalar(ANY, np.equal, Value.equals, sizes.equals, gives_bool=True),
    "less": Scalar(NUMBERS, np.less, operator.lt, sizes.less, gives_bool=True),
    "less_equal": Scalar(NUMBERS, np.less_equal, operator.le, sizes.at_most, gives_bool=True),
    "and": Scalar(BITS, np.bitwise_and, operator.and_, _on_conditions(operator.mul)),
    "or": Scalar(BITS, np.bitwise_or, operator.or_, _on_conditions(lambda a, b: a + b - a * b)),
    "xor": Scalar(BITS, np.bitwise_xor, operator.xor, _on_conditions(sizes.differs)),
    "invert": Scalar(INTEGERS, np.invert, operator.invert, lambda a: -1 - a),
    "not": Scalar(("bool",), np.logical_not, operator.invert, lambda a: 1 - a),
    "shift_left": Scalar(INTEGERS, np.left_shift, _shift_left),
    "shift_right": Scalar(INTEGERS, np.right_shift, _shift_right),
    "select": Scalar(ANY, np.where, where, sizes.select),
    "exp": Scalar(FLOATS, np.exp, math.exp, cost=12),
    "expm1": Scalar(FLOATS, np.expm1, math.expm1, cost=16),
    "log": Scalar(FLOATS, np.log, math.log, cost=20),
    "log1p": Scalar(FLOATS, np.log1p, math.log1p, cost=24),
    "erf": Scalar(FLOATS, _numpy_erf, math.erf, cost=16),
    "erfc": Scalar(FLOATS, np.vectorize(pymath.erfc, otypes=[np.float64]), math.erfc, cost=36),
    "sigmoid": Scalar(FLOATS, _numpy_sigmoid, math.sigmoid, cost=16),
    "silu": Scalar(FLOATS, lambda x: x * _numpy_sigmoid(x), math.silu, cost=16),
    "gelu": Scalar(FLOATS, _numpy_gelu, math.gelu, cost=16),
    "gelu_tanh": Scalar(FLOATS, _numpy_gelu_tanh, math.gelu_tanh, cost=20),
    "softplus": Scalar(FLOATS, lambda x: np.logaddexp(x, 0), math.softplus, cost=36),
    "sin": Scalar(FLOATS, np.sin, math.sin, cost=24),
    "cos": Scalar(FLOATS, np.cos, math.cos, cost=24),
    "tan": Scalar(FLOATS, np.tan, math.tan, cost=30),
    "asin": Scalar(FLOATS, np.arcsin, math.asin, cost=24),
    "acos": Scalar(FLOATS, np.arccos, math.acos, cost=24),
    "atan": Scalar(FLOATS, np.arctan, math.atan, cost=24),
    "sinh": Scalar(FLOATS, np.sinh, math.sinh, cost=24),
    "cosh": Scalar(FLOATS, np.cosh, math.cosh, cost=20),
    "tanh": Scalar(FLOATS, np.tanh, math.tanh, cost=16),
    "asinh": Scalar(FLOATS, np.arcsinh, math.asinh, cost=36),
    "acosh": Scalar(FLOATS, np.arccosh, math.acosh, cost=36),
    "atanh": Scalar(FLOATS, np.arctanh, math.atanh, cost=30),
}

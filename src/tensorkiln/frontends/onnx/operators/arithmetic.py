"""Elementwise arithmetic, comparisons, logic and casts; and MatMul, Gemm, Einsum and Det."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.operators.signals import with_phase_of_zero
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.kernel.conversions import FRACTION_BITS
from tensorkiln.ops.arithmetic import bitcast, saturating_cast
from tensorkiln.ops.linalg import einsum
from tensorkiln.ops.special.lu import LU
from tensorkiln.sizes import Size

_FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Expm1 Log Log1p Sign Sin Sinh Sqrt Tan Tanh Not"
_UNARY = {name: name.lower() for name in _FUNCTIONS.split()} | {
    "Abs": "absolute",
    "BitwiseNot": "invert",
    "Neg": "negate",
    "Sigmoid": "sigmoid",
    "Softplus": "softplus",
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _aligned(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    """Before opset 7, an attribute said where the second operand's axes start."""
    if node.opset >= 7 or not node.has("axis"):
        return b
    return ops.reshape(b, b.shape + (1,) * (a.rank - b.rank - node.axis(a.rank)))


@converter(*_UNARY)
def unary(node: SourceNode, x: Tensor) -> Tensor:
    return ops.elementwise(_UNARY[node.op_type], x)


@converter(*_BINARY, ignorable=["broadcast"])
def binary(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.elementwise(_BINARY[node.op_type], a, _aligned(node, a, b))


@converter(*_MIRRORED, ignorable=["broadcast"])
def greater(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.elementwise(_MIRRORED[node.op_type], _aligned(node, a, b), a)


@converter(*_VARIADIC)
def variadic(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    return reduce(partial(ops.elementwise, _VARIADIC[node.op_type]), rest, first)


@converter("Mean")
def mean(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    return ops.cast(ops.divide(reduce(ops.add, map(ops.upcast, rest), ops.upcast(first)), 1 + len(rest)), first.dtype)


@converter("Div", ignorable=["broadcast"])
def divide(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.divide(a, _aligned(node, a, b))


@converter("Reciprocal")
def reciprocal(node: SourceNode, x: Tensor) -> Tensor:
    return ops.divide(1, x)


@converter("Mod")
def modulo(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.elementwise("fmod" if node.flag("fmod") else "remainder", a, b)


@converter("Pow", ignorable=["broadcast"])
def power(node: SourceNode, base: Tensor, exponent: Tensor) -> Tensor:
    exponent = _aligned(node, base, exponent)
    if exponent.dtype is base.dtype:
        return ops.elementwise("power", base, exponent)
    common = FLOAT64 if base.dtype.is_integer and exponent.dtype.is_float else base.dtype.computed
    return ops.cast(ops.elementwise("power", ops.cast(base, common), ops.cast(exponent, common)), base.dtype)


@converter("Erf")
def erf(node: SourceNode, x: Tensor) -> Tensor:
    return ops.cast(ops.elementwise("erf", x if x.dtype.is_float else ops.cast(x, FLOAT64)), x.dtype)


@converter("Floor", "Ceil", "Round")
def rounding(node: SourceNode, x: Tensor) -> Tensor:
    if x.dtype.is_integer:
        return x
    on_sizes = {"Floor": _floor, "Ceil": _ceil}.get(node.op_type)
    return (on_sizes and _rounded_sizes(x, on_sizes, x.dtype)) or ops.elementwise(node.op_type.lower(), x)


@converter("BitShift")
def bit_shift(node: SourceNode, x: Tensor, count: Tensor) -> Tensor:
    return ops.elementwise(f"shift_{node.choice('direction', ['LEFT', 'RIGHT']).lower()}", x, count)


@converter("Where")
def where(node: SourceNode, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ops.select(with_phase_of_zero(node, condition, x), x, y)


@converter("IsNaN")
def is_nan(node: SourceNode, x: Tensor) -> Tensor:
    return ops.elementwise("not", ops.equal(x, x))


@converter("IsInf")
def is_infinite(node: SourceNode, x: Tensor) -> Tensor:
    computed = ops.upcast(x)
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.flag(name, True)]
    if not signs:
        return ops.full(x.shape, False, BOOL)
    return ops.equal(ops.elementwise("absolute", computed) if len(signs) == 2 else computed, signs[0] * math.inf)


_NAN_EXPONENT = 255


@converter("Cast", ignorable=["saturate", "round_mode"])
def cast(node: SourceNode, x: Tensor) -> Tensor:
    return _convert(node, x, node.dtype("to"))


@converter("CastLike", ignorable=["saturate", "round_mode"])
def cast_like(node: SourceNode, x: Tensor, example: Tensor) -> Tensor:
    return _convert(node, x, example.dtype)


@converter("BitCast")
def reinterpret(node: SourceNode, x: Tensor) -> Tensor:
    return bitcast(x, node.dtype("to"))


def _convert(node: SourceNode, x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    if dtype is DType.FLOAT8_E8M0FNU:
        mode = node.choice("round_mode", ["up", "down", "nearest"], "up")
        return _to_power_of_two(x, mode, node.flag("saturate", True))
    if dtype.is_float and dtype.bits == 8 and node.flag("saturate", True):
        return saturating_cast(x, dtype)
    if x.dtype.is_float and dtype.is_integer and dtype.is_storage:
        # The standard leaves a float out of range undefined. NumPy's sub-byte integers make it 0.
        x = ops.upcast(x)
        is_inside = ops.elementwise("and", ops.less(dtype.lowest - 1, x), ops.less(x, dtype.highest + 1))
        x = ops.select(is_inside, x, 0)
    return (dtype in (INT32, INT64) and _rounded_sizes(x, _truncate, dtype)) or ops.cast(x, dtype)


def _to_power_of_two(x: Tensor, rounding: str, saturates: bool) -> Tensor:
    """The type is the exponent field of a float32. A carry out of the fraction rounds it up."""
    bits = ops.elementwise("and", bitcast(ops.cast(x, FLOAT32), INT32), 2**31 - 1)
    infinity = _NAN_EXPONENT << FRACTION_BITS
    carry = {"down": 0, "nearest": 1 << (FRACTION_BITS - 1), "up": (1 << FRACTION_BITS) - 1}[rounding]
    exponent = ops.elementwise("shift_right", ops.add(ops.minimum(bits, infinity), carry), FRACTION_BITS)
    # The smallest value, 2**-127, is a float32 whose exponent field is 0 and whose fraction is a half.
    smallest = 1 << (FRACTION_BITS - 1)
    exponent = ops.select(ops.less_equal(bits, smallest), 0, exponent)
    if saturates:
        exponent = ops.select(ops.less(infinity, bits), _NAN_EXPONENT, ops.minimum(exponent, _NAN_EXPONENT - 1))
    else:
        exponent = ops.select(ops.less(bits, smallest), _NAN_EXPONENT, exponent)
    return bitcast(ops.cast(exponent, UINT8), DType.FLOAT8_E8M0FNU)


@converter("MatMul")
def matmul(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype.is_float or factor.is_integer():
        return ops.multiply(x, factor)
    return ops.cast(ops.multiply(ops.cast(x, FLOAT64), factor), x.dtype)


@converter("Gemm", ignorable=["broadcast", "c"])
def gemm(node: SourceNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    require_rank(b, "a second input", 2)
    a, b = (
        ops.move_axis(x, -1, -2) if node.flag(name) and x.rank > 1 else x for x, name in ((a, "transA"), (b, "transB"))
    )
    product, beta = scaled(ops.matmul(a, b), node.number("alpha", 1)), node.number("beta", 1)
    return product if c is None or beta == 0 else ops.add(product, ops.broadcast_to(scaled(c, beta), product.shape))


@converter("Det")
def determinant(node: SourceNode, x: Tensor) -> Tensor:
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(f"needs matrices of floats, but got {x.type}")
    ops.require_equal(x.shape[-2], x.shape[-1], "needs square matrices, but got {0} rows of {1}")
    return ops.cast(LU.of(ops.with_shape(x, ops.with_axis(x.shape, -2, x.shape[-1]))).determinant(), x.dtype)


@converter("Einsum")
def contract(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    return einsum(node.text("equation").replace(" ", ""), (first, *rest))


_MAX_RATIOS = 16
_MAX_RATIO_DEPTH = 8
#: Constants with longer numerators or denominators, such as 0.1, round when they are multiplied.
_MAX_TERM = 4096


class _Ratio(NamedTuple):
    numerator: Size
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it unrounded."""
        return self.denominator.bit_count() == 1


def _floor(ratio: _Ratio) -> Size:
    return ratio.numerator // ratio.denominator


def _ceil(ratio: _Ratio) -> Size:
    return sizes.ceil_divide(*ratio)


def _truncate(ratio: _Ratio) -> Size:
    return sizes.select(sizes.less(ratio.numerator, 0), _ceil(ratio), _floor(ratio))


def _rounded_sizes(x: Tensor, rounding: Callable[[_Ratio], Size], dtype: DType) -> Tensor | None:
    """The tensor rounded to symbolic sizes, if it is float arithmetic on sizes that rationals would agree with.

    Exporters write `ceil(length / 2)` in floats.
    """
    ratios = None if x.is_constant else _ratios_in(x, _MAX_RATIO_DEPTH)
    return None if ratios is None else ops.from_sizes(map(rounding, ratios), x.shape, dtype)


def _ratios_in(x: Tensor, steps: int) -> Sequence[_Ratio] | None:
    if not x.node or not steps or not x.dtype.is_float or x.dtype.is_storage:
        return None
    if not isinstance(x.count, int) or x.count > _MAX_RATIOS:
        return None
    if (whole := ops.sizes_in(x)) is not None:
        return [_Ratio(size) for size in whole.flat]
    if x.is_constant:
        array = ops.value_of(x)
        numbers = [Fraction(float(number)) for number in array.flat] if np.isfinite(array).all() else []
        is_short = numbers and all(max(abs(n.numerator), n.denominator) <= _MAX_TERM for n in numbers)
        return [_Ratio(n.numerator, n.denominator) for n in numbers] if is_short else None

    operator = x.node.operator
    if not isinstance(operator, ops.Elementwise | ops.Reshape | ops.Cast):
        return None
    operands = [ratios for source in x.node.inputs if (ratios := _ratios_in(source, steps - 1)) is not None]
    if len(operands) != len(x.node.inputs):
        return None
    if not isinstance(operator, ops.Elementwise):
        return operands[0]
    results = [_combine_ratios(operator.operation, *pair) for pair in zip(*operands, strict=True) if len(pair) == 2]
    known = [result for result in results if result is not None]
    return known if len(known) == x.count else None


def _combine_ratios(operation: str, a: _Ratio, b: _Ratio) -> _Ratio | None:
    """One rounded division cannot cross a whole number, but what is computed from it may."""
    if operation in ("add", "subtract") and ((a.is_exact and b.is_exact) or 1 in (a.denominator, b.denominator)):
        return _Ratio(
            a.numerator * b.denominator + b.numerator * a.denominator * (1 if operation == "add" else -1),
            a.denominator * b.denominator,
        )
    if operation == "multiply" and a.is_exact and b.is_exact:
        return _Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
    if operation == "divide" and a.is_exact and b.is_exact and isinstance(b.numerator, int) and b.numerator:
        return _Ratio(a.numerator * b.denominator * (1 if b.numerator > 0 else -1), a.denominator * abs(b.numerator))
    return None

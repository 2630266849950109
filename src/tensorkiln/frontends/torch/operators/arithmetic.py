"""Elementwise operators, activations, softmax and matmuls. Operands are promoted as PyTorch promotes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, INT64, DType
from tensorkiln.frontends.torch.call import Call, Operand, ranked, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import elementwise
from tensorkiln.ops.arithmetic import atan2, copy_sign, is_negative
from tensorkiln.ops.data_checks import asserted
from tensorkiln.ops.nn import activations
from tensorkiln.runtime.torch_tensors import dtype_of
from tensorkiln.torch_internals.dispatcher import is_dispatched

_SAME = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p sigmoid silu sin sinh sqrt tan tanh"


def _on_floats(formula: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: formula(x) if x.dtype.is_float else x


def _truncate(x: Tensor) -> Tensor:
    return ops.select(ops.less(x, 0), elementwise("ceil", x), elementwise("floor", x))


def _sign(x: Tensor) -> Tensor:
    return x if x.dtype is BOOL else ops.select(ops.equal(x, x), elementwise("sign", x), 0)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: partial(elementwise, name) for name in _SAME.split()},
    **{name: _on_floats(partial(elementwise, name)) for name in ("ceil", "floor", "round")},
    "abs": partial(elementwise, "absolute"),
    "bitwise_not": lambda x: elementwise("not" if x.dtype is BOOL else "invert", x),
    "erfc": lambda x: elementwise("erfc", x),
    "exp2": lambda x: elementwise("power", 2, x),
    "log10": lambda x: ops.multiply(ops.log(x), 1 / math.log(10)),
    "log2": lambda x: ops.divide(ops.log(x), math.log(2)),
    "logical_not": partial(elementwise, "not"),
    "neg": partial(elementwise, "negate"),
    "reciprocal": partial(ops.divide, 1),
    "relu": lambda x: ops.maximum(x, 0),
    "rsqrt": lambda x: ops.divide(1, ops.sqrt(x)),
    "sign": _sign,
    "trunc": _on_floats(_truncate),
}


@converter(*_UNARY)
def unary(call: Call, x: Tensor) -> Tensor:
    return _UNARY[call.name](call.computed(x))


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    rest = elementwise("fmod", a, b)
    is_above = elementwise("and", _differ(rest, 0), elementwise("xor", ops.less(rest, 0), ops.less(b, 0)))
    quotient = ops.subtract(ops.divide(ops.subtract(a, rest), b), ops.cast(is_above, a.dtype))
    if not a.dtype.is_float:
        return quotient
    return ops.select(ops.equal(b, 0), ops.divide(a, b), elementwise("round", quotient))


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return elementwise("and" if a.dtype is BOOL else "multiply", a, b)


def _ignoring_nan(pick: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: ops.select(ops.equal(a, a), ops.select(ops.equal(b, b), pick(a, b), a), b)


_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **{
        f"{kind}_{name}": partial(elementwise, name) for kind in ("bitwise", "logical") for name in ("and", "or", "xor")
    },
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], partial(elementwise, "shift_left")),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], partial(elementwise, "shift_right")),
    "atan2": atan2,
    "copysign": copy_sign,
    "floor_divide": _floor_divide,
    "fmax": _ignoring_nan(ops.maximum),
    "fmin": _ignoring_nan(ops.minimum),
    "fmod": partial(elementwise, "fmod"),
    "hypot": lambda a, b: ops.sqrt(ops.add(ops.multiply(a, a), ops.multiply(b, b))),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "mul": _multiply,
    "pow": partial(elementwise, "power"),
    "remainder": partial(elementwise, "remainder"),
}


def _overloads(name: str) -> list[str]:
    known = getattr(torch.ops.aten, name).overloads()
    wanted = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    names = [f"{name}.{overload}" for overload in wanted if overload in known]
    return [each for each in names if is_dispatched(f"aten::{each.removesuffix('.default')}")]


@converter(*(overload for name in _BINARY for overload in _overloads(name)))
def binary(call: Call, a: Operand, b: Operand) -> Tensor:
    if call.name == "pow" and isinstance(b, float) and b in (0.5, -0.5):
        return _UNARY["sqrt" if b > 0 else "rsqrt"](call.computed(a))
    y = _BINARY[call.name](call.computed(a), call.computed(b))
    if call.name == "pow" and y.dtype.is_integer and not isinstance(b, Tensor):
        return asserted(y, ops.less_equal(0, typed(b, INT64)), "raises integers to a negative power")
    return _if_divisible(y, call.computed(b)) if call.name in ("floor_divide", "fmod", "remainder") else y


def _if_divisible(result: Tensor, divisor: Tensor) -> Tensor:
    if result.dtype.is_float:
        return result
    return asserted(result, ops.cast(divisor, BOOL), "divides an integer by zero (ZeroDivisionError)")


def scaled(x: Tensor, factor: Operand) -> Tensor:
    return x if factor == 1 else _multiply(x, typed(factor, x.dtype))


@converter("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")
def add(call: Call, a: Operand, b: Operand, *, alpha: Operand) -> Tensor:
    operation = "subtract" if call.name == "sub" else "or" if call.dtype is BOOL else "add"
    return elementwise(operation, call.computed(a), scaled(call.computed(b), alpha))


@converter("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", "true_divide.Tensor")
def divide(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Tensor:
    a, b = call.computed(a), call.computed(b)
    if rounding_mode == "floor":
        return _if_divisible(_floor_divide(a, b), b)
    return _if_divisible(_UNARY["trunc"](ops.divide(a, b)), b) if rounding_mode else ops.divide(a, b)


def _differ(a: Operand, b: Operand) -> Tensor:
    return elementwise("not", ops.equal(a, b))


_COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "eq": ops.equal,
    "ne": _differ,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": lambda a, b: ops.less(b, a),
    "ge": lambda a, b: ops.less_equal(b, a),
}


@converter(*(f"{name}.{overload}" for name in _COMPARISONS for overload in ("Tensor", "Scalar")))
def compare(call: Call, a: Tensor, b: Operand) -> Tensor:
    # Asking a symbolic number for its value would fix it.
    examples = (x.node.pytype() if hasattr(x, "node") else x for x in map(call.argument_example, (0, 1)))
    dtype = dtype_of(torch.result_type(*examples))
    dtype = DType.UINT8 if dtype is BOOL and call.name not in ("eq", "ne") else dtype
    return _COMPARISONS[call.name](typed(a, dtype), typed(b, dtype))


@converter("isnan")
def is_nan(call: Call, x: Tensor) -> Tensor:
    return _differ(x, x)


@converter("isinf")
def is_infinite(call: Call, x: Tensor) -> Tensor:
    return ops.equal(elementwise("absolute", x), math.inf) if x.dtype.is_float else ops.full(x.shape, 0, BOOL)


@converter("signbit")
def sign_bit(call: Call, x: Tensor) -> Tensor:
    return is_negative(x) if x.dtype.kind in ("float", "signed") else ops.full(x.shape, 0, BOOL)


@converter("where.self")
def where(call: Call, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return ops.select(ops.cast(condition, BOOL), typed(a, call.dtype), typed(b, call.dtype))


@converter("clamp", "clamp.Tensor", "hardtanh")
def clamp(call: Call, x: Tensor, lowest: Operand | None, highest: Operand | None) -> Tensor:
    x = call.computed(x)
    x = x if lowest is None else ops.maximum(x, call.computed(lowest))
    return x if highest is None else ops.minimum(x, call.computed(highest))


@converter("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return ops.elementwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


@converter("leaky_relu")
def leaky_relu(call: Call, x: Tensor, slope: Operand) -> Tensor:
    return activations.leaky_relu(call.computed(x), call.computed(slope))


@converter("elu")
def elu(call: Call, x: Tensor, alpha: Operand, scale: Operand, input_scale: Operand) -> Tensor:
    y = activations.elu(call.computed(x), call.computed(alpha), input_scale=call.computed(input_scale))
    return scaled(y, scale)


@converter("_softmax", "_log_softmax")
def softmax(call: Call, x: Tensor, axis: int) -> Tensor:
    return ops.softmax(ops.cast(ranked(x), call.dtype), axis, is_log=call.name == "_log_softmax")


@converter("mm", "bmm", "mv", "dot", "matmul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@converter("addmm", "baddbmm")
def addmm(call: Call, addend: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    product = scaled(ops.matmul(a, b), alpha)
    return product if beta == 0 else ops.add(product, scaled(addend, beta))


@converter("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = ops.matmul(x, ops.move_axis(weight, 0, -1))
    return product if bias is None else ops.add(product, ops.cast(bias, product.dtype))

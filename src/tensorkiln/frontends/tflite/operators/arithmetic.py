"""Elementwise operators, activations, casts and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from functools import partial

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.errors import ModelError
from tensorkiln.frontends.operands import checked_axis, require_rank
from tensorkiln.frontends.tflite.node import ACTIVATIONS, SourceNode, Value, fused_activation, sizes_from
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.frontends.tflite.tensors import to_codes, to_real
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import atan2, bitcast
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.nn import activations
from tensorkiln.ops.reduction import Combiner
from tensorkiln.ops.special.fft import Complex, resized, transform
from tensorkiln.ops.special.scan import accumulate
from tensorkiln.ops.special.sort import arg_extreme, sort, unique


def _square(x: Tensor) -> Tensor:
    return ops.multiply(x, x)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_float:
        return ops.elementwise("floor", ops.divide(a, b))
    return ops.divide(ops.subtract(a, ops.elementwise("remainder", a, b)), b)


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    return ops.elementwise("shift_right", x, ops.clip(count, 0, x.dtype.bits - 1))


def _scalars(**operations: str) -> dict[str, Callable[..., Tensor]]:
    return {type: partial(ops.elementwise, operation) for type, operation in operations.items()}


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **_scalars(ABS="absolute", NEG="negate", SIGN="sign", CEIL="ceil", FLOOR="floor", ROUND="round", LOGICAL_NOT="not"),
    **_scalars(EXP="exp", LOG="log", SQRT="sqrt", SIN="sin", COS="cos", TANH="tanh", LOGISTIC="sigmoid"),
    **{type: ACTIVATIONS[type] for type in ("RELU", "RELU6", "RELU_N1_TO_1")},
    "ELU": activations.elu,
    "HARD_SWISH": activations.hard_swish,
    "LOG_SOFTMAX": lambda x: ops.softmax(x, -1, is_log=True),
    "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1),
    "RSQRT": lambda x: ops.divide(1, ops.sqrt(x)),
    "SQUARE": _square,
    "ZEROS_LIKE": lambda x: ops.full(x.shape, 0, x.dtype),
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **_scalars(MAXIMUM="maximum", MINIMUM="minimum", POW="power", FLOOR_MOD="remainder", BITWISE_XOR="xor"),
    **_scalars(EQUAL="equal", LESS="less", LESS_EQUAL="less_equal", LOGICAL_AND="and", LOGICAL_OR="or"),
    "ATAN2": atan2,
    "FLOOR_DIV": _floor_divide,
    "GREATER": lambda a, b: ops.less(b, a),
    "GREATER_EQUAL": lambda a, b: ops.less_equal(b, a),
    "NOT_EQUAL": lambda a, b: ops.elementwise("not", ops.equal(a, b)),
    "PRELU": activations.leaky_relu,
    "RIGHT_SHIFT": _shift_right,
    "SQUARED_DIFFERENCE": lambda a, b: _square(ops.subtract(a, b)),
}
_WITH_ACTIVATION: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **_scalars(ADD="add", SUB="subtract", MUL="multiply"),
    "DIV": ops.divide,
}


@converter(*_UNARY)
def unary(node: SourceNode, x: Tensor) -> Tensor:
    return _UNARY[node.type](x)


@converter(*_BINARY)
def binary(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return _BINARY[node.type](a, b)


@converter(*_WITH_ACTIVATION)
def binary_with_activation(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return fused_activation(node.options(node.type.title()))(_WITH_ACTIVATION[node.type](a, b))


@converter("ADD_N")
def add_n(node: SourceNode, first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(ops.add, others, first)


@converter("GELU")
def gelu(node: SourceNode, x: Tensor) -> Tensor:
    return ops.elementwise("gelu_tanh" if node.options("Gelu").approximate else "gelu", x)


@converter("LEAKY_RELU")
def leaky_relu(node: SourceNode, x: Tensor) -> Tensor:
    return activations.leaky_relu(x, node.options("LeakyRelu").alpha)


@converter("SOFTMAX")
def softmax(node: SourceNode, x: Tensor) -> Tensor:
    beta = node.options("Softmax").beta
    return ops.softmax(x if beta == 1 else ops.multiply(x, beta), checked_axis(-1, x.rank))


@converter("SELECT", "SELECT_V2")
def select(node: SourceNode, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if node.type == "SELECT" and condition.rank == 1 and a.rank > 1:
        condition = ops.along(condition, 0, a.rank)
    return ops.select(condition, a, b)


@converter("QUANTIZE", "DENSIFY", only_moves=True)
def identity(node: SourceNode, x: Tensor) -> Tensor:
    """Every result is rounded to its own codes, and every constant is dense once it is read."""
    return x


@converter("DEQUANTIZE")
def dequantize(node: SourceNode, x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise ModelError(f"got {x.dtype} with no scale")
    return ops.cast(x, node.output_type)


@converter("FAKE_QUANT")
def fake_quantize(node: SourceNode, x: Tensor) -> Tensor:
    """The range is moved so that zero is a code."""
    options = node.options("FakeQuant")
    if not 2 <= options.numBits <= 16 or not options.min < options.max:
        raise ModelError(f"cannot round to {options.numBits} bits from {options.min} to {options.max}")
    steps = (1 << options.numBits) - 1 - options.narrowRange
    scale = (options.max - options.min) / steps
    zero = min(max(math.floor(0.5 - options.min / scale), 0), steps)
    return ops.multiply(ops.clip(ops.elementwise("round", ops.divide(x, scale)), -zero, steps - zero), scale)


@converter("CAST")
def cast(node: SourceNode, x: Tensor) -> Tensor:
    """It takes a quantised tensor's codes for plain integers."""
    declared = node.quantized_input(0)
    y = ops.cast(to_codes(x, declared) if declared else x, node.output_type)
    return to_real(y, node.operation.outputs[0], node.scope.subgraph.tensors)


@converter("BITCAST")
def reinterpret(node: SourceNode, x: Tensor) -> Tensor:
    return bitcast(x, node.output_type)


@converter("BUCKETIZE")
def bucketize(node: SourceNode, x: Tensor) -> Tensor:
    boundaries = ops.constant(node.options("Bucketize").boundaries)
    are_passed = ops.less_equal(boundaries, ops.unsqueeze(ops.cast(x, FLOAT32), -1))
    return ops.squeeze(ops.reduce("add", ops.cast(are_passed, INT32), [-1]), -1)


_COMBINERS: dict[str, Combiner] = {
    "SUM": "add",
    "REDUCE_PROD": "multiply",
    "REDUCE_MAX": "maximum",
    "REDUCE_MIN": "minimum",
    "REDUCE_ANY": "maximum",
    "REDUCE_ALL": "minimum",
}


@converter("MEAN", *_COMBINERS)
def reduce(node: SourceNode, x: Tensor, axes: Tensor) -> Tensor:
    reduced = sorted({checked_axis(axis, x.rank) for axis in node.known_integers(axes)}) if x.rank else []
    result = ops.mean(x, reduced) if node.type == "MEAN" else ops.reduce(_COMBINERS[node.type], x, reduced)
    return result if node.options("Reducer").keepDims else ops.squeeze(result, *reduced)


@converter("ARG_MAX", "ARG_MIN")
def arg_max_or_min(node: SourceNode, x: Tensor, axis: Tensor) -> Tensor:
    along = node.known_axis(axis, x.rank)
    return ops.cast(ops.squeeze(arg_extreme(x, along, is_largest=node.type == "ARG_MAX"), along), node.output_type)


@converter("TOPK_V2")
def top_k(node: SourceNode, x: Tensor, k: Tensor) -> list[Tensor]:
    count = as_length(sizes_from(k, "k", 1)[0], "k")
    values, positions = sort(x, checked_axis(-1, x.rank), count, is_descending=True)
    return [values, ops.cast(positions, node.operation.outputs[-1].dtype)]


@converter("UNIQUE")
def unique_elements(node: SourceNode, x: Tensor) -> list[Tensor]:
    require_rank(x, "an input", 1)
    found = unique(x, 0, is_sorted=False)
    return [found.values, ops.cast(found.inverse, node.operation.outputs[-1].dtype)]


@converter("CUMSUM")
def cumulative_sum(node: SourceNode, x: Tensor, axis: Tensor) -> Tensor:
    options, along = node.options("Cumsum"), node.known_axis(axis, x.rank)
    return accumulate("add", x, along, is_exclusive=options.exclusive, is_reversed=options.reverse)


@converter("RFFT2D")
def real_fft(node: SourceNode, x: Tensor, lengths: Tensor) -> Complex:
    """A transform of one axis is written with a height of 1."""
    height, width = (as_length(size - 1, "lengths less one") + 1 for size in sizes_from(lengths, "its lengths", 2))
    rows = transform(resized(x, width), None, width // 2 + 1)
    real, imaginary = (resized(ops.move_axis(part, -2, -1), height) for part in rows)
    columns = Complex(real, imaginary) if height == 1 else transform(real, imaginary, height)
    return Complex(*(ops.move_axis(part, -1, -2) for part in columns))


@converter("REAL", "IMAG", "COMPLEX_ABS", takes_any_value=True)
def complex_part(node: SourceNode, x: Value) -> Tensor:
    if not isinstance(x, Complex):
        raise ModelError("needs complex numbers")
    if node.type == "COMPLEX_ABS":
        return ops.sqrt(ops.add(_square(x.real), _square(x.imaginary)))
    return x.real if node.type == "REAL" else x.imaginary

"""Elementwise arithmetic, comparisons, conversions and bit operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Set
from functools import partial, reduce

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT32, UINT8, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.stablehlo.integers import agreeing, wrapped
from tensorkiln.frontends.stablehlo.module import NATIVE_CHLO
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Call, Value
from tensorkiln.graph import Tensor
from tensorkiln.ops import elementwise
from tensorkiln.ops.arithmetic import atan2, bitcast, copy_sign
from tensorkiln.ops.nn.normalization import affine, batch_norm, moments
from tensorkiln.ops.shapes import broadcast_along
from tensorkiln.ops.special.fft import Complex
from tensorkiln.sizes import Size, Symbol

_SAME = "add and ceil floor log maximum minimum multiply negate or power select sign sqrt subtract tan tanh xor"
_SAME_IN_CHLO = "acos acosh asin asinh atan atanh cosh erf erfc sinh tan"
_SCALARS = {
    **{name: name for name in _SAME.split()},
    **{f"chlo.{name}": name for name in _SAME_IN_CHLO.split()},
    "abs": "absolute",
    "cosine": "cos",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "logistic": "sigmoid",
    "round_nearest_even": "round",
    "shift_left": "shift_left",
    "sine": "sin",
}
_ON_BOOLS = {"add": "or", "multiply": "and"}


@converter(*_SCALARS, is_elementwise=True)
def scalar(call: Call, *operands: Tensor) -> Tensor:
    name = _SCALARS[call.name]
    result = elementwise(_ON_BOOLS.get(name, name) if operands[0].dtype is BOOL else name, *agreeing(operands))
    known, counters = result.operator, call.frame.translation.counters
    if isinstance(known, ops.Sizes) and result.dtype is INT32 and known.symbols & counters:
        return ops.from_sizes([_in_32_bits(size, counters) for size in known.values], result.shape, INT32)
    return result


def _in_32_bits(size: Size, counters: Set[Symbol]) -> Size:
    """Sizes never wrap, but a hash of a loop's counter must. A counter's own step stays plain, to remain one."""
    is_step = any(size - symbol.size in (-1, 0, 1) for symbol in sizes.symbols_of(size) & counters)
    return size if is_step else wrapped(size, INT32)


def _sibling(dtype: DType, prefix: str) -> DType:
    """The "int" or the "uint" of as many bits."""
    return DType.of(f"{prefix}{dtype.bits}")


def _are_sizes(a: Tensor, b: Tensor) -> bool:
    return any(isinstance(x.operator, ops.Sizes) for x in (a, b)) and all(ops.sizes_in(x) is not None for x in (a, b))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """An integer over zero has every bit set, as in XLA."""
    quotient = ops.divide(a, b)
    if a.dtype.is_float or ops.number_in(b):
        return quotient
    return ops.select(ops.equal(b, 0), -1 if a.dtype.kind == "signed" else a.dtype.highest, quotient)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """It has the dividend's sign, and is the dividend if an integer divisor is zero."""
    if a.dtype.is_integer and _are_sizes(a, b):
        return ops.subtract(a, ops.multiply(ops.divide(a, b), b))
    rest = elementwise("fmod", a, b)
    return rest if a.dtype.is_float or ops.number_in(b) else ops.select(ops.equal(b, 0), a, rest)


def _shift_right(prefix: str, x: Tensor, count: Tensor) -> Tensor:
    dtype = _sibling(x.dtype, prefix)
    return ops.cast(elementwise("shift_right", ops.cast(x, dtype), ops.cast(count, dtype)), x.dtype)


def _population_count(x: Tensor) -> Tensor:
    """Neighbouring fields are summed into ones twice as wide."""
    counts = ops.cast(ops.cast(x, _sibling(x.dtype, "uint")), x.dtype.raw)
    for width in (1 << power for power in range(counts.dtype.bits.bit_length() - 1)):
        low = int(counts.dtype.highest) // ((1 << width) + 1)
        counts = ops.add(*(elementwise("and", y, low) for y in (counts, elementwise("shift_right", counts, width))))
    return ops.cast(counts, x.dtype)


def _count_leading_zeros(x: Tensor) -> Tensor:
    smeared = ops.cast(x, _sibling(x.dtype, "uint"))
    for power in range(x.dtype.bits.bit_length() - 1):
        smeared = elementwise("or", smeared, elementwise("shift_right", smeared, 1 << power))
    return ops.cast(_population_count(elementwise("invert", smeared)), x.dtype)


def _round_half_away(x: Tensor) -> Tensor:
    magnitude = elementwise("absolute", x)
    whole = elementwise("floor", magnitude)
    return copy_sign(ops.select(ops.less(ops.subtract(magnitude, whole), 0.5), whole, ops.add(whole, 1)), x)


def _cube_root(x: Tensor) -> Tensor:
    """A step of Newton's method makes up for the rounding of one third."""
    root = copy_sign(elementwise("power", elementwise("absolute", x), 1 / 3), x)
    step = ops.divide(ops.subtract(ops.divide(x, ops.multiply(root, root)), root), 3)
    return ops.select(ops.equal(step, step), ops.add(root, step), root)


def _in_compute_type(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: ops.cast(function(*map(ops.upcast, operands)), operands[0].dtype)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "atan2": _in_compute_type(atan2),
    "cbrt": _in_compute_type(_cube_root),
    "chlo.square": lambda x: ops.multiply(x, x),
    "clamp": lambda lowest, x, highest: ops.clip(x, lowest, highest),
    "count_leading_zeros": _count_leading_zeros,
    "divide": _divide,
    "is_finite": lambda x: ops.less(elementwise("absolute", ops.upcast(x)), math.inf),
    "not": lambda x: elementwise("not" if x.dtype is BOOL else "invert", x),
    "popcnt": _population_count,
    "remainder": _remainder,
    "round_nearest_afz": _in_compute_type(_round_half_away),
    "rsqrt": lambda x: ops.divide(1, ops.sqrt(x)),
    "shift_right_arithmetic": partial(_shift_right, "int"),
    "shift_right_logical": partial(_shift_right, "uint"),
}


@converter(*_FORMULAS, is_elementwise=True)
def formula(call: Call, *operands: Tensor) -> Tensor:
    return _FORMULAS[call.name](*agreeing(operands))


def total_order_key(x: Tensor) -> Tensor:
    """Integers that order floats as IEEE 754's totalOrder does: -NaN, -inf, -0, 0, inf, NaN."""
    bits = bitcast(ops.upcast(x), _sibling(x.dtype.computed, "int"))
    return ops.select(ops.less(bits, 0), elementwise("xor", bits, bits.dtype.highest), bits)


@converter("compare", is_elementwise=True)
def compare(call: Call, a: Tensor, b: Tensor) -> Tensor:
    direction, (a, b) = call["comparison_direction"], agreeing([a, b])
    if call.get("compare_type") == "TOTALORDER" and a.dtype.is_float:
        a, b = total_order_key(a), total_order_key(b)
    if direction in ("EQ", "NE"):
        return ops.equal(a, b) if direction == "EQ" else elementwise("not", ops.equal(a, b))
    if a.dtype is BOOL:
        a, b = ops.cast(a, UINT8), ops.cast(b, UINT8)
    return elementwise("less" if direction[1] == "T" else "less_equal", *((a, b) if direction[0] == "L" else (b, a)))


def converted(x: Tensor, dtype: DType) -> Tensor:
    """A float that an integer cannot hold saturates, and NaN gives 0, as in XLA."""
    if not x.dtype.is_float or not dtype.is_integer or isinstance(x.operator, ops.Sizes):
        return ops.cast(x, dtype)
    x, beyond = ops.upcast(x), float(dtype.highest + 1)
    below = ops.cast(ops.select(ops.less(x, beyond), ops.maximum(x, dtype.lowest), 0), dtype)
    return ops.select(ops.less_equal(beyond, x), dtype.highest, below)


@converter("convert", is_elementwise=True, takes_any_value=True)
def convert(call: Call, x: Tensor | Complex) -> Value:
    if isinstance(x, Complex) and call.dtype is BOOL:
        return ops.maximum(*(ops.cast(part, BOOL) for part in x))
    real = converted(x if isinstance(x, Tensor) else x.real, call.dtype)
    if not call.type().is_complex:
        return real
    return Complex(real, ops.full(real.shape, 0, call.dtype) if isinstance(x, Tensor) else ops.cast(x[1], call.dtype))


@converter("bitcast_convert", is_elementwise=True)
def bitcast_convert(call: Call, x: Tensor) -> Tensor:
    """A wider type takes its parts from the last axis, and a narrower one puts them there, the lowest first."""
    dtype = call.dtype
    if dtype.bits == x.dtype.bits:
        return bitcast(x, dtype)
    if call.frame.is_mapped or min(dtype.bits, x.dtype.bits) < 8:
        raise UnsupportedError(f"cannot read {x.dtype} as {dtype} here")
    narrow, wide = sorted((x.dtype.raw, dtype.raw), key=lambda each: each.bits)
    shifts, bits = range(0, wide.bits, narrow.bits), ops.cast(bitcast(x, x.dtype.raw), wide)
    if dtype.raw is narrow:
        parts = elementwise("shift_right", ops.unsqueeze(bits, -1), ops.constant(shifts, wide))
        return bitcast(ops.cast(parts, narrow), dtype)
    placed = (elementwise("shift_left", ops.index_axis(bits, -1, i), shift) for i, shift in enumerate(shifts))
    return bitcast(reduce(partial(elementwise, "or"), placed), dtype)


@converter("reduce_precision", is_elementwise=True)
def reduce_precision(call: Call, x: Tensor) -> Tensor:
    """The fraction is rounded to even in the float's bits. What the exponent cannot hold overflows or is zero."""
    y = ops.upcast(x)
    limits, bits = np.finfo(y.dtype.numpy), bitcast(y, y.dtype.raw)
    if (dropped := limits.nmant - call["mantissa_bits"]) > 0:
        is_odd = elementwise("and", elementwise("shift_right", bits, dropped), 1)
        bits = ops.add(bits, ops.add(is_odd, (1 << dropped - 1) - 1))
        bits = elementwise("and", bits, bits.dtype.highest + 1 - (1 << dropped))
    rounded = bitcast(bits, y.dtype)
    if call["exponent_bits"] < limits.nexp:
        bias, magnitude = (1 << call["exponent_bits"] - 1) - 1, elementwise("absolute", rounded)
        in_range = ops.select(ops.less(magnitude, 2.0 ** (1 - bias)), 0, magnitude)
        rounded = copy_sign(ops.select(ops.less(magnitude, 2.0 ** (bias + 1)), in_range, math.inf), y)
    return ops.cast(ops.select(ops.equal(y, y), rounded, y), x.dtype)


@converter(*(name for name in NATIVE_CHLO if "broadcast_" in name), is_elementwise=True)
def broadcasting(call: Call, *operands: Tensor) -> list[Value]:
    """As in NumPy, unless the operation says which axes the operand of the lower rank has."""
    rank, axes = max(x.rank for x in operands), call.get("broadcast_dimensions")
    aligned = [broadcast_along(x, axes, [None] * rank) if axes and x.rank < rank else x for x in operands]
    plain = call.as_operation(call.name.removeprefix("chlo.broadcast_"), call.operation.attributes)
    return plain.apply(ops.broadcast(*aligned))


@converter("map")
def map_region(call: Call, *operands: Tensor) -> list[Value]:
    return call.mapped(call.operation.regions[0], agreeing(operands))


def _per_feature(call: Call, x: Tensor, *vectors: Tensor) -> tuple[list[int], list[Tensor]]:
    """The axes that a batch norm reduces, and the vectors along the other one."""
    feature = call["feature_index"]
    along = [ops.along(ops.with_shape(vector, [x.shape[feature]]), feature, x.rank) for vector in vectors]
    return [axis for axis in range(x.rank) if axis != feature], along


@converter("batch_norm_inference")
def batch_norm_inference(call: Call, x: Tensor, *vectors: Tensor) -> Tensor:
    _, (scale, shift, mean, variance) = _per_feature(call, x, *vectors)
    return batch_norm(x, mean, variance, call["epsilon"], scale, shift)


@converter("batch_norm_training")
def batch_norm_training(call: Call, x: Tensor, *vectors: Tensor) -> list[Tensor]:
    axes, (scale, shift) = _per_feature(call, x, *vectors)
    normalized = affine(ops.normalize(x, axes, call["epsilon"]), scale, shift)
    return [normalized, *(ops.squeeze(statistic, *axes) for statistic in moments(x, axes))]


@converter("batch_norm_grad")
def batch_norm_grad(call: Call, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, dy: Tensor) -> list[Tensor]:
    axes, (scale, mean, variance) = _per_feature(call, x, scale, mean, variance)
    inverse, count = (
        ops.divide(1, ops.sqrt(ops.add(variance, call["epsilon"]))),
        sizes.product(x.shape[i] for i in axes),
    )
    normalized = ops.multiply(ops.subtract(x, mean), inverse)
    of_scale, of_shift = (ops.reduce("add", terms, axes) for terms in (ops.multiply(dy, normalized), dy))
    projected = ops.divide(ops.add(ops.multiply(normalized, of_scale), of_shift), count)
    of_x = ops.multiply(ops.subtract(dy, projected), ops.multiply(scale, inverse))
    return [of_x, ops.squeeze(of_scale, *axes), ops.squeeze(of_shift, *axes)]

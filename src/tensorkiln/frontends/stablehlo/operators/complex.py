"""Complex numbers, each tensor of which is a pair of real ones; and the FFT."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensorkiln import ops
from tensorkiln.dtypes import BOOL
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.stablehlo.integers import agreeing
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Call, Value, tensors_in, with_tensors
from tensorkiln.graph import Tensor
from tensorkiln.ops import add, divide, elementwise, multiply, subtract
from tensorkiln.ops.arithmetic import atan2, copy_sign
from tensorkiln.ops.special.fft import Complex, inverse_real_transform, inverse_transform, transform


def _magnitude(z: Complex) -> Tensor:
    """Scaled by the larger part, so that no square overflows."""
    a, b = (elementwise("absolute", part) for part in z)
    larger, smaller = ops.maximum(a, b), ops.minimum(a, b)
    ratio = ops.select(ops.equal(a, b), 1, divide(smaller, larger))
    return multiply(larger, ops.sqrt(add(multiply(ratio, ratio), 1)))


def _scaled(z: Complex, divisor: Tensor) -> Complex:
    return Complex(divide(z.real, divisor), divide(z.imaginary, divisor))


def _divide(a: Complex, b: Complex) -> Complex:
    magnitude = _magnitude(b)
    return _scaled(a.times(_scaled(b, magnitude).conjugate()), magnitude)


def _exp(z: Complex) -> Complex:
    return Complex(*(multiply(ops.exp(z.real), elementwise(name, z.imaginary)) for name in ("cos", "sin")))


def _log(z: Complex) -> Complex:
    return Complex(ops.log(_magnitude(z)), atan2(z.imaginary, z.real))


def _sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum, which cannot cancel."""
    larger = ops.sqrt(multiply(add(_magnitude(z), elementwise("absolute", z.real)), 0.5))
    smaller = ops.select(ops.equal(larger, 0), 0, divide(elementwise("absolute", z.imaginary), multiply(larger, 2)))
    is_left = ops.less(z.real, 0)
    return Complex(ops.select(is_left, smaller, larger), copy_sign(ops.select(is_left, larger, smaller), z.imaginary))


def _sign(z: Complex) -> Complex:
    return _scaled(z, ops.maximum(_magnitude(z), z.real.dtype.limits.smallest_normal))


def _power(base: Complex, exponent: Complex) -> Complex:
    """Zero has no logarithm, but has powers."""
    is_zero, is_zeroth = (ops.equal(_magnitude(z), 0) for z in (base, exponent))
    of_zero = Complex(*(ops.cast(part, base.real.dtype) for part in (is_zeroth, ops.full(is_zero.shape, False, BOOL))))
    return _select(is_zero, of_zero, _exp(exponent.times(_log(base))))


def _sine(z: Complex) -> Complex:
    (a, b), apply = z, elementwise
    return Complex(multiply(apply("sin", a), apply("cosh", b)), multiply(apply("cos", a), apply("sinh", b)))


def _cosine(z: Complex) -> Complex:
    (a, b), apply = z, elementwise
    return Complex(multiply(apply("cos", a), apply("cosh", b)), multiply(apply("sin", a), apply("sinh", b))).conjugate()


def _tanh(z: Complex) -> Complex:
    """By the addition theorem, in which nothing overflows."""
    a, b = elementwise("tanh", z.real), elementwise("tan", z.imaginary)
    return _divide(Complex(a, b), Complex(ops.full(a.shape, 1, a.dtype), multiply(a, b)))


def _select(condition: Tensor, a: Complex, b: Complex) -> Complex:
    return Complex(ops.select(condition, a.real, b.real), ops.select(condition, a.imaginary, b.imaginary))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "abs": _magnitude,
    "add": lambda a, b: Complex(*map(add, a, b)),
    "chlo.square": lambda z: z.times(z),
    "cosine": _cosine,
    "divide": _divide,
    "exponential": _exp,
    "log": _log,
    "multiply": Complex.times,
    "negate": lambda z: Complex(*(elementwise("negate", part) for part in z)),
    "power": _power,
    "rsqrt": lambda z: _scaled(_sqrt(z).conjugate(), _magnitude(z)),
    "select": _select,
    "sign": _sign,
    "sine": _sine,
    "sqrt": _sqrt,
    "subtract": lambda a, b: Complex(*map(subtract, a, b)),
    "tanh": _tanh,
}


@converter(*(f"complex {name}" for name in _FORMULAS))
def formula(call: Call, *operands: Value) -> Value:
    return _FORMULAS[call.name](*with_tensors(operands, agreeing(tensors_in(operands))))


@converter("complex compare")
def compare(call: Call, a: Complex, b: Complex) -> Tensor:
    """Lexicographic, by the real parts first."""
    direction = call["comparison_direction"]
    real, imaginary = (call.apply(pair)[0] for pair in zip(a, b, strict=True))
    assert isinstance(real, Tensor)
    assert isinstance(imaginary, Tensor)
    if direction in ("EQ", "NE"):
        return elementwise("and" if direction == "EQ" else "or", real, imaginary)
    return ops.select(ops.equal(a.real, b.real), imaginary, real)


@converter("complex", is_elementwise=True)
def from_parts(call: Call, real: Tensor, imaginary: Tensor) -> Complex:
    return Complex(*ops.broadcast(*agreeing([real, imaginary])))


@converter("real", "imag", "chlo.conj", is_elementwise=True, takes_any_value=True)
def part(call: Call, x: Tensor | Complex) -> Value:
    if isinstance(x, Tensor):
        return ops.full(x.shape, 0, x.dtype) if call.name == "imag" else x
    return x.real if call.name == "real" else x.imaginary if call.name == "imag" else x.conjugate()


@converter("complex dot_general", "complex dot", "complex convolution")
def bilinear(call: Call, a: Complex, b: Complex) -> Complex:
    products: list[Any] = [call.apply([x, y])[0] for x in a for y in b]
    return Complex(subtract(products[0], products[3]), add(products[1], products[2]))


@converter("complex reduce", "complex reduce_window", "complex scatter")
def by_sums(call: Call, *operands: Value) -> Complex:
    """A sum, or a scatter that adds or replaces, takes each part alone."""
    (region,) = call.operation.regions
    if len(call.operation.results) > 1 or any(operation.name != "add" for operation in region.operations):
        raise UnsupportedError("is supported for complex numbers only if it adds or replaces them")
    parts: list[Any] = [call.apply([x[i] if isinstance(x, Complex) else x for x in operands])[0] for i in range(2)]
    return Complex(*parts)


@converter("fft", takes_any_value=True)
def fft(call: Call, x: Any) -> Value:
    """One axis at a time. The last is the one whose signal may be real."""
    kind, lengths = call["fft_type"], call["fft_length"]
    if 0 in call.type().shape or not math.prod(lengths):
        zeros = ops.full(call.shape, 0, call.dtype)
        return zeros if kind == "IRFFT" else Complex(zeros, zeros)
    if kind == "RFFT":
        x = transform(x, None, lengths[-1] // 2 + 1)
    for axis in range(-len(lengths), -1 if kind.endswith("RFFT") else 0):
        moved = Complex(*(ops.move_axis(part, axis, -1) for part in x))
        moved = inverse_transform(moved) if kind.startswith("I") else transform(*moved, moved.real.shape[-1])
        x = Complex(*(ops.move_axis(part, -1, axis) for part in moved))
    return inverse_real_transform(x, lengths[-1]) if kind == "IRFFT" else Complex(*x)

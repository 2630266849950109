"""Complex numbers, each tensor of which is a pair of real ones; and the FFT."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.stablehlo.integers import agreeing
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Call, Value, tensors_in, with_tensors
from tensorkiln.graph import Tensor
from tensorkiln.ops import add, elementwise, subtract
from tensorkiln.ops.special import complex_math
from tensorkiln.ops.special.fft import Complex, inverse_real_transform, inverse_transform, transform

_FORMULAS: dict[str, Callable[..., Value]] = {
    "abs": complex_math.magnitude,
    "add": lambda a, b: Complex(*map(add, a, b)),
    "chlo.square": lambda z: z.times(z),
    "cosine": complex_math.cosine,
    "divide": complex_math.divide,
    "exponential": complex_math.exp,
    "log": complex_math.log,
    "multiply": Complex.times,
    "negate": lambda z: Complex(*(elementwise("negate", part) for part in z)),
    "power": complex_math.power,
    "rsqrt": complex_math.rsqrt,
    "select": complex_math.select,
    "sign": complex_math.sign,
    "sine": complex_math.sine,
    "sqrt": complex_math.sqrt,
    "subtract": lambda a, b: Complex(*map(subtract, a, b)),
    "tanh": complex_math.tanh,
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

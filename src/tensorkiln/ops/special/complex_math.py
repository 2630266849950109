"""Elementary functions of complex numbers, each tensor of which is a pair of real ones."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import BOOL
from tensorkiln.graph import Tensor
from tensorkiln.ops import add, elementwise, multiply
from tensorkiln.ops.arithmetic import atan2, copy_sign
from tensorkiln.ops.special.fft import Complex


def magnitude(z: Complex) -> Tensor:
    """Scaled by the larger part, so that no square overflows."""
    a, b = (elementwise("absolute", part) for part in z)
    larger, smaller = ops.maximum(a, b), ops.minimum(a, b)
    ratio = ops.select(ops.equal(a, b), 1, ops.divide(smaller, larger))
    return multiply(larger, ops.sqrt(add(multiply(ratio, ratio), 1)))


def _scaled(z: Complex, divisor: Tensor) -> Complex:
    return Complex(ops.divide(z.real, divisor), ops.divide(z.imaginary, divisor))


def divide(a: Complex, b: Complex) -> Complex:
    size = magnitude(b)
    return _scaled(a.times(_scaled(b, size).conjugate()), size)


def exp(z: Complex) -> Complex:
    return Complex(*(multiply(ops.exp(z.real), elementwise(name, z.imaginary)) for name in ("cos", "sin")))


def log(z: Complex) -> Complex:
    return Complex(ops.log(magnitude(z)), atan2(z.imaginary, z.real))


def sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum, which cannot cancel."""
    larger = ops.sqrt(multiply(add(magnitude(z), elementwise("absolute", z.real)), 0.5))
    smaller = ops.select(ops.equal(larger, 0), 0, ops.divide(elementwise("absolute", z.imaginary), multiply(larger, 2)))
    is_left = ops.less(z.real, 0)
    return Complex(ops.select(is_left, smaller, larger), copy_sign(ops.select(is_left, larger, smaller), z.imaginary))


def rsqrt(z: Complex) -> Complex:
    return _scaled(sqrt(z).conjugate(), magnitude(z))


def sign(z: Complex) -> Complex:
    return _scaled(z, ops.maximum(magnitude(z), z.real.dtype.limits.smallest_normal))


def power(base: Complex, exponent: Complex) -> Complex:
    """Zero has no logarithm, but has powers."""
    is_zero, is_zeroth = (ops.equal(magnitude(z), 0) for z in (base, exponent))
    of_zero = Complex(*(ops.cast(part, base.real.dtype) for part in (is_zeroth, ops.full(is_zero.shape, False, BOOL))))
    return select(is_zero, of_zero, exp(exponent.times(log(base))))


def sine(z: Complex) -> Complex:
    (a, b), apply = z, elementwise
    return Complex(multiply(apply("sin", a), apply("cosh", b)), multiply(apply("cos", a), apply("sinh", b)))


def cosine(z: Complex) -> Complex:
    (a, b), apply = z, elementwise
    return Complex(multiply(apply("cos", a), apply("cosh", b)), multiply(apply("sin", a), apply("sinh", b))).conjugate()


def tanh(z: Complex) -> Complex:
    """By the addition theorem, in which nothing overflows."""
    a, b = elementwise("tanh", z.real), elementwise("tan", z.imaginary)
    return divide(Complex(a, b), Complex(ops.full(a.shape, 1, a.dtype), multiply(a, b)))


def select(condition: Tensor, a: Complex, b: Complex) -> Complex:
    return Complex(ops.select(condition, a.real, b.real), ops.select(condition, a.imaginary, b.imaginary))

"""The error function, and the activations that end matrix products."""

from __future__ import annotations

import math

from tensorkiln.dtypes import FLOAT32
from tensorkiln.kernel.ir import Type
from tensorkiln.kernel.math import avx512, coefficients
from tensorkiln.kernel.math.exponential import exp, exp_nonpositive, log1p, saturating_exp
from tensorkiln.kernel.math.floats import clamp, exact_product, format_of, polynomial
from tensorkiln.kernel.values import Value, copy_sign, greater, lesser, multiply_add, pick, where

# Here the polynomial for log(Phi(-x)) has fallen far enough to give 0. Further out it would rise again.
_GELU_LIMIT = 15


def sigmoid(x: Value) -> Value:
    """Within 5 ulp down to -20, and 8 ulp beyond. A denormal result may be 0."""
    return 1 / _one_plus_exp(-x)


def silu(x: Value) -> Value:
    """`x * sigmoid(x)`, to the same error. Like that product, it is NaN at minus infinity."""
    return x / _one_plus_exp(-x)


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, within 4 ulp."""
    return greater(0, x) + log1p(exp(-abs(x)))


def erf(x: Value) -> Value:
    """Within 4 ulp, and never beyond ±1."""
    if avx512.applies_to(x):
        return avx512.by_register(lambda x: copy_sign(avx512.piecewise(x, coefficients.ERF_PIECES)[1], x), x)
    magnitude = lesser(4 if x.dtype is FLOAT32 else 6, abs(x))
    near = multiply_add(magnitude, polynomial(magnitude * magnitude, coefficients.ERF), magnitude)
    return copy_sign(
        where(magnitude < 1, near, 1 - saturating_exp(polynomial(magnitude - 1, coefficients.LOG_ERFC))), x
    )


def erfc(x: Value) -> Value:
    """`1 - erf(x)`, within 8 ulp however small it is."""
    magnitude = lesser(28, abs(x))
    square, t = exact_product(magnitude, magnitude), 2 / (2 + magnitude)
    scaled = t * polynomial(t - 0.5, coefficients.SCALED_ERFC)
    tail = exp(-square.high) * multiply_add(scaled, -square.low, scaled)
    return where(x < 0, 2 - tail, tail)


def gelu(x: Value) -> Value:
    """`x * Phi(x)`, within 1.6 ulp of 1 times `max(1, abs(x))`: 2e-7 for float32. It is 0 at minus infinity."""
    if avx512.applies_to(x):
        return avx512.by_register(lambda x: _from_tail(x, *avx512.piecewise(x, coefficients.NORMAL_TAIL_PIECES)), x)
    magnitude = lesser(_GELU_LIMIT, abs(x))
    if x.dtype is FLOAT32 and (gpu := x.builder.target.gpu) and gpu.matrix_unit == "mma":
        power = polynomial(magnitude, {32: tuple(each / math.log(2) for each in coefficients.LOG_NORMAL_TAIL[32])})
        tails = [x.builder.call("fast_exp2", power.lane(lane), result=Type(FLOAT32)) for lane in range(x.lanes)]
        return _from_tail(x, magnitude, pick(tails, range(x.lanes)))
    if x.dtype is FLOAT32:
        return _from_tail(x, magnitude, exp_nonpositive(polynomial(magnitude, coefficients.LOG_NORMAL_TAIL)))
    return _from_tail(x, magnitude, multiply_add(erf(magnitude * math.sqrt(0.5)), -0.5, 0.5))


def gelu_tanh(x: Value) -> Value:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`, to the error of `gelu`, and 0 at minus infinity."""
    if avx512.applies_to(x):
        return avx512.by_register(lambda x: _from_tail(x, *avx512.piecewise(x, coefficients.TANH_TAIL_PIECES)), x)
    x = greater(-40, x)
    slope = -math.sqrt(8 / math.pi)
    return x / _one_plus_exp(x * multiply_add(x * x, slope * 0.044715, slope))


def _from_tail(x: Value, magnitude: Value, tail: Value) -> Value:
    """`x * F(x)` for a symmetric distribution `F`, given `F(-magnitude)`."""
    return multiply_add(-magnitude, tail, greater(0, x))


def _one_plus_exp(x: Value) -> Value:
    return saturating_exp(clamp(x, -40, (format_of(x).bias + 1.25) * math.log(2))) + 1

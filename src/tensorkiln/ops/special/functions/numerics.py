"""Arithmetic on NumPy's arrays and on a kernel's values alike, so that one formula is both reference and lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorkiln import kernel
from tensorkiln.kernel import Value
from tensorkiln.ops.scalars import SCALARS

#: An array or a `Value`, of floats or of bools.
Number: TypeAlias = Any
#: The two ends of the variable's range, and the coefficients.
Series: TypeAlias = tuple[float, float, Sequence[float]]


def _apply(operation: str, *operands: Number) -> Number:
    scalar = SCALARS[operation]
    return (scalar.lower if any(isinstance(x, Value) for x in operands) else scalar.reference)(*operands)


cos, erfc, exp, log = (partial(_apply, name) for name in ("cos", "erfc", "exp", "log"))
power, sin, sqrt, tan = (partial(_apply, name) for name in ("power", "sin", "sqrt", "tan"))
floor, rint, equal, where = (partial(_apply, name) for name in ("floor", "round", "equal", "select"))


def constant(number: float, like: Number) -> Number:
    return like.builder.constant(number, like.dtype) if isinstance(like, Value) else np.full_like(like, number)


def epsilon(x: Number) -> float:
    return float(np.finfo(x.dtype.numpy if isinstance(x, Value) else x.dtype).eps)


def copy_sign(magnitude: Number, sign: Number) -> Number:
    return (kernel.copy_sign if isinstance(sign, Value) else np.copysign)(magnitude, sign)


def is_whole(x: Number) -> Number:
    return equal(floor(x), x)


def horner(x: Number, coefficients: Sequence[float]) -> Number:
    """The coefficients run from the constant up."""
    result: Number = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


def chebyshev(series: Series, x: Number) -> Number:
    """Clenshaw's recurrence, over as many terms as the type can tell."""
    low, high, coefficients = series
    smallest = max(map(abs, coefficients)) * epsilon(x) / 16
    count = 1 + max(n for n, each in enumerate(coefficients) if abs(each) > smallest)
    twice = x * (4 / (high - low)) - 2 * (high + low) / (high - low)
    latest, earlier = constant(coefficients[count - 1], x), constant(0, x)
    for coefficient in reversed(coefficients[1 : count - 1]):
        latest, earlier = twice * latest + (coefficient - earlier), latest
    return twice * 0.5 * latest + (coefficients[0] - earlier)


def iterate(goes_on: Callable[..., Number], step: Callable[..., Sequence[Number]], *state: Number) -> Sequence[Number]:
    """`while goes_on(*state): state = step(*state)`, for each element alone."""

    def advanced(state: Sequence[Number]) -> list[Number]:
        is_active = goes_on(*state)
        return [where(is_active, new, old) for new, old in zip(step(*state), state, strict=True)]

    if not isinstance(state[0], Value):
        while np.any(goes_on(*state)):
            state = tuple(advanced(state))
        return state
    k = state[0].builder
    variables = [k.variable(each) for each in state]
    with k.repeat(lambda: goes_on(*(each.get() for each in variables))):
        for variable, value in zip(variables, advanced([each.get() for each in variables]), strict=True):
            variable.set(value)
    return [each.get() for each in variables]

"""Softmax, and the core of every norm. A scale and a shift are ordinary arithmetic, which fuses behind it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.arithmetic import add, cast, divide, elementwise, equal, exp, multiply, select, subtract
from tensorkiln.ops.constants import apply
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.reduction import mean, reduce


@dataclass(frozen=True)
class Softmax(Composite):
    """A row that is all minus infinity gives NaN.

    The logarithm leaves the maximum's own 1 out of the sum, which would otherwise swallow a tiny loss.
    """

    axis: int
    is_log: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        weights, is_top = np.exp(shifted), shifted == 0
        if not self.is_log:
            return np.asarray(weights / weights.sum(self.axis, keepdims=True))
        ties, rest = (y.sum(self.axis, x.dtype, keepdims=True) for y in (is_top, np.where(is_top, 0, weights)))
        return np.asarray(shifted - np.log1p(ties - 1 + rest))

    def expand(self, x: Tensor) -> Tensor:
        wide = cast(x, x.dtype.computed)
        shifted = subtract(wide, reduce("maximum", wide, [self.axis]))
        weights = exp(shifted)
        if not self.is_log:
            return cast(divide(weights, reduce("add", weights, [self.axis])), x.dtype)
        is_top = equal(shifted, 0)
        ties, rest = (reduce("add", y, [self.axis]) for y in (cast(is_top, wide.dtype), select(is_top, 0, weights)))
        return cast(subtract(shifted, elementwise("log1p", add(subtract(ties, 1), rest))), x.dtype)


@dataclass(frozen=True)
class Normalize(Composite):
    """`y / sqrt(mean(y * y) + epsilon)` over the axes, where `y` is `x - mean(x)` if `is_centered` and else `x`."""

    axes: tuple[int, ...]
    epsilon: float
    is_centered: bool = True

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        if x.size == 0:
            return x
        y = x - x.mean(self.axes, keepdims=True) if self.is_centered else x
        return np.asarray(y / np.sqrt((y * y).mean(self.axes, keepdims=True) + self.epsilon))

    def expand(self, x: Tensor) -> Tensor:
        y = cast(x, x.dtype.computed)
        if self.is_centered:
            y = subtract(y, mean(y, self.axes))
        deviation = elementwise("sqrt", add(mean(multiply(y, y), self.axes), self.epsilon))
        return cast(multiply(y, divide(1, deviation)), x.dtype)


def _require_float(x: Tensor) -> None:
    if not x.dtype.is_float:
        raise ModelError(f"needs floats, but got {x.dtype}")


def softmax(x: Tensor, axis: int, *, is_log: bool = False) -> Tensor:
    _require_float(x)
    return apply(Softmax(axis % x.rank, is_log), x)


def normalize(x: Tensor, axes: Iterable[int], epsilon: float, *, is_centered: bool = True) -> Tensor:
    _require_float(x)
    return apply(Normalize(tuple(sorted({axis % x.rank for axis in axes})), epsilon, is_centered), x)

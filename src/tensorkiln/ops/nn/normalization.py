"""Softmax and the norms: layer, RMS, group and batch. Scale and shift are elementwise, and fuse as an epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.arithmetic import (
    TensorLike,
    add,
    cast,
    divide,
    elementwise,
    equal,
    exp,
    full,
    multiply,
    select,
    sqrt,
    subtract,
    upcast,
)
from tensorkiln.ops.checks import divide_evenly
from tensorkiln.ops.constants import apply
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.reduction import mean, reduce
from tensorkiln.ops.views import broadcast_to, per_channel, reshape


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
        computed = upcast(x)
        shifted = subtract(computed, reduce("maximum", computed, [self.axis]))
        weights = exp(shifted)
        if not self.is_log:
            return cast(multiply(weights, divide(1, reduce("add", weights, [self.axis]))), x.dtype)
        is_top = equal(shifted, 0)
        ties, rest = (reduce("add", y, [self.axis]) for y in (cast(is_top, computed.dtype), select(is_top, 0, weights)))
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
        y = upcast(x)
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


def affine(x: Tensor, scale: Tensor | None, shift: Tensor | None = None) -> Tensor:
    y = x if scale is None else multiply(x, broadcast_to(cast(scale, x.dtype), x.shape))
    return y if shift is None else add(y, broadcast_to(cast(shift, x.dtype), x.shape))


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    means = mean(x, axes)
    centered = subtract(x, means)
    return means, mean(multiply(centered, centered), axes)


def norm_statistics(x: Tensor, axes: Sequence[int], epsilon: float, dtype: DType, *, is_centered: bool) -> list[Tensor]:
    """The mean and the reciprocal standard deviation. An RMS norm has a mean of zero."""
    x = upcast(x)
    center, variance = moments(x, axes)
    if not is_centered:
        center, variance = full(center.shape, 0, x.dtype), mean(multiply(x, x), axes)
    return [cast(y, dtype) for y in (center, divide(1, sqrt(add(variance, epsilon))))]


def split_groups(x: Tensor, groups: int) -> Tensor:
    """From `[batch, channels, *space]` to `[batch, groups, channels / groups, *space]`."""
    return reshape(x, [x.shape[0], groups, divide_evenly(x.shape[1], groups), *x.shape[2:]])


def channel_affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    return affine(x, scale and per_channel(scale, x), shift and per_channel(shift, x))


def group_norm(x: Tensor, groups: int, epsilon: float, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """The scale and the shift have an element for each channel, or for each group."""
    grouped = split_groups(x, groups)
    y = normalize(grouped, range(2, grouped.rank), epsilon)
    if scale is not None and scale.shape == (groups,):
        return reshape(channel_affine(y, scale, shift), x.shape)
    return channel_affine(reshape(y, x.shape), scale, shift)


def batch_norm(
    x: Tensor, center: Tensor, variance: Tensor, epsilon: TensorLike, scale: Tensor | None, shift: Tensor | None
) -> Tensor:
    """With given statistics, as one multiply-add that can fold into weights. All operands have the type of `x`."""
    factor = divide(scale or 1, sqrt(add(variance, epsilon)))
    return affine(x, factor, subtract(shift or 0, multiply(center, factor)))

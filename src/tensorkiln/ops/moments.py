"""The statistics of a group norm, in two steps that each read memory in order, whatever the layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes, sqrt
from tensorkiln.ops.forms import Composite, Operand, Procedure, Result
from tensorkiln.sizes import Index, Shape, product


@dataclass(frozen=True)
class Moments(Composite):
    """The mean and the variance along the last axis, stacked in front, in the type that computes them."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype.computed, (2, *x.shape[:-1]))

    def reference(self, x: Array) -> Array:
        mean = x.sum(-1, keepdims=True) / x.shape[-1]
        return np.stack([mean[..., 0], np.square(x - mean).sum(-1) / x.shape[-1]])

    def expand(self, x: Tensor) -> Tensor:
        x = ops.cast(x, x.dtype.computed)
        mean = ops.mean(x, [-1])
        centered = ops.subtract(x, mean)
        return ops.squeeze(ops.stack([mean, ops.mean(ops.multiply(centered, centered), [-1])], 0), -1)


@dataclass(frozen=True)
class GroupStatistics(Procedure):
    """From `Moments` of shape `[2, batch, channels, ...]` to each channel's group's mean and `1 / deviation`."""

    groups: int
    epsilon: float

    def infer(self, moments: TensorType) -> Sequence[TensorType]:
        return [TensorType(moments.dtype, moments.shape[1:3])] * 2

    def reference(self, moments: Array) -> Sequence[Array]:
        batch, channels = moments.shape[1:3]
        means, variances = moments.reshape(2, batch, self.groups, np.prod(moments.shape[2:]) // self.groups)
        mean, spread = Moments().reference(means)
        scale = 1 / np.sqrt(spread + Moments().reference(variances)[0] + self.epsilon)
        return [np.repeat(statistic, channels // self.groups, 1) for statistic in (mean, scale)]

    def space(self, moments: TensorType) -> Shape:
        return moments.shape[1], self.groups

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (image, group), (moments,) = index, operands
        members, rows = moments.shape[2] // self.groups, moments.shape[3:]

        def average(term: Callable[[Index], Value]) -> Value:
            total = k.variable(0, moments.dtype, lanes=k.lanes_for(members))
            for row in k.loops(rows):
                for member in k.vectors(members):
                    total.set(total.get() + term((image, group * members + member, *row)))
            return fold_lanes(total.get(), Value.__add__) / k.value(members * product(rows), moments.dtype)

        mean = average(lambda at: moments[0, *at])
        variance = average(lambda at: moments[1, *at] + (moments[0, *at] - mean) * (moments[0, *at] - mean))
        for member in k.vectors(members):
            results[0][image, group * members + member] = mean
            results[1][image, group * members + member] = 1 / sqrt(variance + self.epsilon)

"""Per-channel statistics for group norm and batch norm, and the sums that their gradients need.

Each is a two-stage reduction. The first reads memory in order whatever the layout, and leaves a few numbers for each
image and channel, which the second combines. The results have the rank of the tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes, sqrt
from tensorkiln.ops.forms import Composite, Operand, Procedure, Result
from tensorkiln.ops.nn.normalization import moments
from tensorkiln.sizes import Index, Shape, product


@dataclass(frozen=True)
class Moments(Composite):
    """The mean and the variance along the last axis, stacked in front, in the compute type."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype.computed, (2, *x.shape[:-1]))

    def reference(self, x: Array) -> Array:
        mean = x.sum(-1, keepdims=True) / x.shape[-1]
        return np.stack([mean[..., 0], np.square(x - mean).sum(-1) / x.shape[-1]])

    def expand(self, x: Tensor) -> Tensor:
        return ops.squeeze(ops.stack(moments(ops.upcast(x), [-1]), 0), -1)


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
        mean, broadcasted = Moments().reference(means)
        scale = 1 / np.sqrt(broadcasted + Moments().reference(variances)[0] + self.epsilon)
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


@dataclass(frozen=True)
class WeightedSums(Composite):
    """The sums of `weights` and of `weights * (x - centers)` along the last axis, stacked in front."""

    def infer(self, weights: TensorType, x: TensorType, centers: TensorType) -> TensorType:
        self.expect(weights == x and x.dtype is x.dtype.computed, "two tensors of one compute type", weights, x)
        self.expect(centers == TensorType(x.dtype, (*x.shape[:-1], 1)), "a centre for each row", x, centers)
        return TensorType(x.dtype, (2, *x.shape[:-1]))

    def reference(self, weights: Array, x: Array, centers: Array) -> Array:
        return np.stack([weights.sum(-1), (weights * (x - centers)).sum(-1)])

    def expand(self, weights: Tensor, x: Tensor, centers: Tensor) -> Tensor:
        sums = [ops.reduce("add", terms, [-1]) for terms in (weights, ops.multiply(weights, ops.subtract(x, centers)))]
        return ops.squeeze(ops.stack(sums, 0), -1)


def channel_count(x: Tensor) -> sizes.Size:
    """How many elements each channel has."""
    return x.shape[0] * sizes.product(x.shape[2:])


def channel_sums(x: Tensor) -> Tensor:
    return ops.reduce("add", ops.reduce("add", x, range(2, x.rank)), [0])


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance. Deviations are taken before they are squared, so nothing cancels."""
    means, variances = _by_image(ops.apply(Moments(), _planes(x)), x)
    mean = ops.mean(means, [0])
    offsets = ops.subtract(means, mean)
    return mean, ops.mean(ops.add(variances, ops.multiply(offsets, offsets)), [0])


def channel_weighted_sums(weights: Tensor, x: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """See `WeightedSums`. There is one centre for each channel."""
    weights, planes = ops.with_shape(weights, x.shape), _planes(x)
    centers = ops.broadcast_to(ops.reshape(centers, [x.shape[1], 1]), [*planes.shape[:2], 1])
    plain, weighted = _by_image(ops.apply(WeightedSums(), _planes(weights), planes, centers), x)
    return ops.reduce("add", plain, [0]), ops.reduce("add", weighted, [0])


def _planes(x: Tensor) -> Tensor:
    """`[images, channels, pixels]`. A batch of single pixels counts as one image."""
    planes = ops.reshape(x, [*x.shape[:2], sizes.product(x.shape[2:])])
    return ops.transpose(planes, [2, 1, 0]) if planes.shape[2] == 1 else planes


def _by_image(pair: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    pair = ops.reshape(pair, [*pair.shape, *[1] * (x.rank - 2)])
    return ops.index_axis(pair, 0, 0), ops.index_axis(pair, 0, 1)

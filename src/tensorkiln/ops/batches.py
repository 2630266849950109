"""Statistics of each channel over a whole batch, as batch norm and the gradient of a bias need them.

Each takes two steps. One sweep, in which the images run side by side, leaves a few numbers for each image and channel,
and these are then combined. The results have the rank of the tensor.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.moments import Moments


@dataclass(frozen=True)
class WeightedSums(Composite):
    """The sums of `weights` and of `weights * (x - centers)` along the last axis, stacked in front."""

    def infer(self, weights: TensorType, x: TensorType, centers: TensorType) -> TensorType:
        self.expect(weights == x and x.dtype is x.dtype.computed, "two wide tensors of one type", weights, x)
        self.expect(centers == TensorType(x.dtype, (*x.shape[:-1], 1)), "a center for each row", x, centers)
        return TensorType(x.dtype, (2, *x.shape[:-1]))

    def reference(self, weights: Array, x: Array, centers: Array) -> Array:
        return np.stack([weights.sum(-1), (weights * (x - centers)).sum(-1)])

    def expand(self, weights: Tensor, x: Tensor, centers: Tensor) -> Tensor:
        sums = [ops.reduce("add", terms, [-1]) for terms in (weights, ops.multiply(weights, ops.subtract(x, centers)))]
        return ops.squeeze(ops.stack(sums, 0), -1)


def unstack(pair: Tensor) -> tuple[Tensor, Tensor]:
    return ops.squeeze(ops.narrow(pair, 0, 0, 1), 0), ops.squeeze(ops.narrow(pair, 0, 1, 1), 0)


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
    """See `WeightedSums`. There is one center for each channel."""
    weights, planes = ops.with_shape(weights, x.shape), _planes(x)
    centers = ops.broadcast_to(ops.reshape(centers, [x.shape[1], 1]), [*planes.shape[:2], 1])
    plain, weighted = _by_image(ops.apply(WeightedSums(), _planes(weights), planes, centers), x)
    return ops.reduce("add", plain, [0]), ops.reduce("add", weighted, [0])


def _planes(x: Tensor) -> Tensor:
    """`[images, channels, pixels]`. A batch of single pixels counts as one image."""
    planes = ops.reshape(x, [*x.shape[:2], sizes.product(x.shape[2:])])
    return ops.transpose(planes, [2, 1, 0]) if planes.shape[2] == 1 else planes


def _by_image(pair: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return unstack(ops.reshape(pair, [*pair.shape, *[1] * (x.rank - 2)]))

"""Balancing of fp32 weights for Winograd's inner product (Brent, Numerische Mathematik 16, 1970).

That product adds an input to a weight, so it is as accurate as a plain one only if the two are of a size. Each input
channel and each filter is therefore scaled by a power of two, which is exact, until the weights' root mean square is
about 1; `rows.BalancedRows` does the same for each row. A result's error is then in proportion to the norms of its row
and its filter. That would hide the exact zeros of a sparse or a structured matrix, so such a one is multiplied plainly.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor
from tensorkiln.ops.quantized.int16 import PAIRED_WORDS

#: For each element of the depth: how large the squares of the pair products may be in all, where 1/3 is usual.
MAX_PAIR_ENERGY = 16
#: Once balanced, a weight is small below the first of these. The second is the share of a dense filter's that are not.
_SMALL_WEIGHT, _MIN_DENSITY = 2.0**-8, 0.75
#: Odd, so as not to fall in with a pattern.
_SAMPLING_STEPS, _MIN_SAMPLES = (13, 7, 3, 1), 48
#: Trained weights are scaled by no more than this, either way.
_MAX_SCALE = 2.0**30


class Balanced(NamedTuple):
    """For `[groups, depth, columns]`. Their product with a row is `(row * factors) @ matrices * scales`."""

    matrices: Tensor
    factors: Tensor
    scales: Tensor
    #: Minus each column's pair products.
    compensation: Tensor


@np.errstate(all="ignore")
def balance(matrices: Tensor) -> Balanced | None:
    """None unless the weights are finite, dense and of moderate size."""
    weights = ops.value_of(matrices)
    depth, columns = weights.shape[-2:]
    sizes = _power_of_two(np.sqrt(np.einsum("...kn,...kn->...k", weights, weights) / columns))[..., None]
    if not 1 / _MAX_SCALE < (largest := sizes.max()) < _MAX_SCALE:
        return None
    # With the signs + + - -, the pair products of positive inputs cancel, and do not swell the running sums.
    signs = (1 - (np.arange(depth)[:, None] & 2)).astype(np.float32)
    factors = signs * np.maximum(sizes / largest, 1 / _MAX_SCALE)
    if (scales := _filter_scales(weights, factors, sizes[..., 0] > 0)) is None:
        return None
    inverses = np.where(scales > 0, 1 / scales, 0)

    firsts, seconds = (slice(place, depth - depth % PAIRED_WORDS, PAIRED_WORDS) for place in (0, 1))
    pairs = weights[..., firsts, :] * (1 / (factors[..., firsts, :] * factors[..., seconds, :]))
    pairs *= inverses * inverses
    pairs *= weights[..., seconds, :]
    if not np.einsum("...kn,...kn->...n", pairs, pairs).max() <= 4 * MAX_PAIR_ENERGY * depth:
        return None
    compensation = -pairs.sum(-2, keepdims=True)
    balanced = ops.multiply(ops.multiply(matrices, ops.constant(1 / factors)), ops.constant(inverses))
    # A channel that no filter reads must not set the size of a row.
    return Balanced(balanced, *map(ops.constant, ((factors * (sizes > 0))[..., 0], scales, compensation)))


def _filter_scales(weights: Array, factors: Array, is_read: Array) -> Array | None:
    """From a sample of the channels. None unless each filter is dense or all zeros, as one that selects is not."""
    step = next(step for step in _SAMPLING_STEPS if weights.shape[-2] >= step * _MIN_SAMPLES or step == 1)
    sample, is_read = np.abs(weights[..., ::step, :] / factors[..., ::step, :]), is_read[..., ::step, None]
    scales = _power_of_two(np.sqrt(np.einsum("...kn,...kn->...n", sample, sample) / sample.shape[-2]))[..., None, :]
    large = (sample > _SMALL_WEIGHT * scales).sum(-2, np.int32, keepdims=True)
    is_dense = (large >= _MIN_DENSITY * is_read.sum(-2, keepdims=True)) & (scales > 1 / _MAX_SCALE)
    return None if weights.swapaxes(-1, -2)[~is_dense[..., 0, :]].any() else scales


def _power_of_two(x: Array) -> Array:
    """The nearest, or zero for zero."""
    return np.asarray(np.exp2(np.rint(np.log2(x))), np.float32)

"""Toom-Cook minimal filtering algorithms F(m, r): `m` outputs of an `r`-tap filter by `m + r - 1` multiplications.

An algorithm is three matrices, which follow from its interpolation points (Lavin and Gray, "Fast Algorithms for
Convolutional Neural Networks", CVPR 2016). The points are 0, infinity and pairs ±p in geometric progression around 1,
whose rounding error is a fraction of that of small integers. Pairs also halve the work of the transforms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce

import numpy as np

from tensorkiln.dtypes import Array

#: `n` pairs of points are in the ratio of this number's `n + 1`-th root, which comes within 3 % of the least error.
_SPREAD = 16


@dataclass(frozen=True, eq=False)
class Algorithm:
    """`outputs @ ((filters @ taps) * (inputs @ patch))` is a tile of a convolution along one axis.

    The literature calls these Aᵀ, G and Bᵀ. All scale factors sit in `outputs`, where they cost least.
    """

    name: str
    inputs: Array
    filters: Array
    outputs: Array
    stride: int = 1

    @property
    def tile(self) -> int:
        return len(self.outputs)

    @property
    def points(self) -> int:
        return len(self.inputs)

    @property
    def taps(self) -> int:
        return len(self.filters.T)

    @property
    def patch(self) -> int:
        return len(self.inputs.T)

    @cached_property
    def filter_points(self) -> int:
        """How many points a transformed filter has. Any later ones repeat the last of these."""
        differing = np.flatnonzero((self.filters != self.filters[-1]).any(axis=1))
        return int(differing.max(initial=-1)) + 2

    @cached_property
    def error_growth(self) -> float:
        """How many times the rounding error of a direct sum it has, on uncorrelated data."""
        variances = np.square(self.filters).sum(axis=1) * np.square(self.inputs).sum(axis=1)
        return math.sqrt((np.square(self.outputs) @ variances).mean() / self.taps)


@cache
def toom_cook(tile: int, taps: int, stride: int = 1) -> Algorithm:
    """F(tile, taps). With a stride, by polyphase decomposition: each phase of the taps is a filter of stride 1."""
    if stride == 1:
        return Algorithm(f"f{tile}_{taps}", *_matrices(tile, taps))
    phases = [range(phase, taps, stride) for phase in range(min(stride, taps))]
    return _sum_of_parts(f"f{tile}_{taps}_stride{stride}", tile, phases)


@cache
def in_pieces(tile: int, taps: int, longest: int) -> Algorithm:
    """For a filter too long to interpolate accurately: the sum of nearly equal pieces of it."""
    count = -(-taps // longest)
    pieces = [range(taps * number // count, taps * (number + 1) // count) for number in range(count)]
    return _sum_of_parts(f"f{tile}_{taps}_pieces{count}", tile, pieces)


def _sum_of_parts(name: str, tile: int, parts: Sequence[range]) -> Algorithm:
    """One algorithm for each of these sets of taps, whose step is the stride, side by side."""
    taps, stride = sum(map(len, parts)), parts[0].step
    patch = (tile - 1) * stride + taps
    own = {part: toom_cook(tile, len(part)) for part in parts}
    inputs = [each.inputs @ np.eye(patch)[part.start :: stride][: each.patch] for part, each in own.items()]
    filters = [each.filters @ np.eye(taps)[list(part)] for part, each in own.items()]
    outputs = [each.outputs for each in own.values()]
    return Algorithm(name, np.vstack(inputs), np.vstack(filters), np.hstack(outputs), stride)


@cache
def for_doubled_input(algorithm: Algorithm, offset: int) -> Algorithm:
    """Without the points that are zero if each element comes twice, and a patch starts so far into a pair.

    Nearest-neighbour upsampling multiplies by the polynomial 1 + z, which vanishes at the point -1.
    """
    doubling = np.repeat(np.eye(algorithm.patch), 2, axis=0)[offset : offset + algorithm.patch]
    kept = (algorithm.inputs @ doubling).any(axis=1)
    if kept.all():
        return algorithm
    matrices = algorithm.inputs[kept], algorithm.filters[kept], algorithm.outputs[:, kept]
    return Algorithm(f"{algorithm.name}_doubled{offset}", *matrices, algorithm.stride)


def _matrices(tile: int, taps: int) -> tuple[Array, Array, Array]:
    """By Lagrange interpolation. Pairs are multiplied out together, which leaves zeros and symmetries exact."""
    if taps == 1:
        return np.eye(tile), np.ones((tile, 1)), np.eye(tile)
    count = tile + taps - 1
    pairs = (count - 1) // 2
    magnitudes = [_SPREAD ** ((number - (pairs - 1) / 2) / (pairs + 1)) for number in range(pairs)]
    points = [0.0, *(sign * magnitude for magnitude in magnitudes for sign in (1, -1))]

    def vanishing(point: float) -> Array:
        """The monic polynomial, from the constant up, whose roots are all the finite points but this one."""
        factors = [[-(other**2), 0, 1] for other in magnitudes if other != abs(point)]
        factors += [[0, point, 1]] if abs(point) in magnitudes else [[0, 1]] if point else []
        return reduce(np.convolve, factors, np.ones(1))

    inputs, filters, outputs = np.zeros((count, count)), np.zeros((count, taps)), np.zeros((tile, count))
    for row, point in enumerate(points):
        powers = np.cumprod([1.0, *[point] * count])
        scale = math.prod(sorted((point - other for other in points if other != point), key=abs))
        inputs[row, : len(points)] = vanishing(point)
        filters[row], outputs[:, row] = powers[:taps], powers[:tile] / scale
    if len(points) < count:
        inputs[-1], filters[-1, -1], outputs[-1, -1] = vanishing(math.inf), 1, 1
    return inputs, filters, outputs

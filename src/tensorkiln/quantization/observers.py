"""Calibration observers: per-channel statistics, and histograms that choose the range of least squared error (MSE).

Nothing here grows with the number of samples.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import UINT8, Array

#: The product of two such scales is still a normal float, and its reciprocal too.
MIN_SCALE = 2.0**-60

_BINS = 2048
#: The candidates for clipping: the share of the observed range that each end keeps.
_CLIP_RATIOS = np.geomspace(1, 1 / 16, 41)
#: Unseen data reaches further than the samples did, so a clipped value counts for more than a rounded one.
_WEIGHT_OF_CLIPPING = 2
#: A layer's input gets `1 + _HEADROOM_FACTOR / √rows` times the range that so many rows showed, up to a limit.
_HEADROOM_FACTOR, _MAX_HEADROOM = 8, 1.6


class QuantParams(NamedTuple):
    """Asymmetric per-tensor quantisation of an activation to uint8."""

    scale: float
    zero_point: int

    @staticmethod
    def covering(low: float, high: float) -> QuantParams:
        """Zero is always exactly representable, since padding and ReLU need that."""
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32(max((high - low) / UINT8.highest, MIN_SCALE)))
        return QuantParams(scale, round(-low / scale))


class ChannelObserver:
    """The extremes, the mean and the variance of each channel. With no axis, the tensor is one channel."""

    def __init__(self, axis: int | None) -> None:
        self.axis, self.rows = axis, 0
        self.low, self.high = np.array([math.inf]), np.array([-math.inf])
        self._sum = self._squares = np.zeros(1)

    @np.errstate(all="ignore")
    def add(self, x: Array) -> None:
        if not x.size:
            return
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis)
        self.low, self.high = np.minimum(self.low, x.min(others)), np.maximum(self.high, x.max(others))
        if self.axis is not None:
            self.rows += x.size // x.shape[self.axis]
            self._sum = self._sum + x.sum(others, np.float64)
            self._squares = self._squares + np.square(x, dtype=np.float64).sum(others)

    @property
    def mean(self) -> Array:
        return self._sum / self.rows

    @property
    def variance(self) -> Array:
        return np.asarray(self._squares / self.rows - self.mean**2).clip(min=0)

    @property
    def headroom(self) -> float:
        """A channel that is seldom large has not shown its range in a few rows, and clipping it is costly."""
        return min(1 + _HEADROOM_FACTOR / math.sqrt(self.rows), _MAX_HEADROOM) if self.rows else 1

    @property
    def fault(self) -> str | None:
        """Why the tensor cannot be calibrated, if it cannot."""
        if (self.low > self.high).any():
            return "was empty in every sample"
        if not (np.isfinite(self.low).all() and np.isfinite(self.high).all()):
            return "is not always finite"
        return None if self.low.any() or self.high.any() else "was zero in every sample"


class HistogramObserver:
    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = min(low, 0), max(high, 0)
        self._width = max((self._high - self._low) / _BINS, MIN_SCALE)
        self._counts = np.zeros(_BINS + 1)

    def add(self, x: Array) -> None:
        # Zeros are exact at every scale.
        bins = x[x != 0] * np.float32(1 / self._width) - np.float32(self._low / self._width)
        self._counts += np.bincount(bins.clip(0, _BINS).astype(np.intp), minlength=_BINS + 1)

    def best_params(self, headroom: float = 1) -> QuantParams:
        """Those with the least squared error: a smaller range rounds more finely, but clips more."""
        (filled,) = self._counts.nonzero()
        values, counts = np.minimum(self._low + (filled + 0.5) * self._width, self._high), self._counts[filled]
        lows, highs = self._low * _CLIP_RATIOS[:, None], self._high * _CLIP_RATIOS[:, None]
        below, above = ((np.maximum(excess, 0) ** 2 * counts).sum(1) for excess in (lows - values, values - highs))
        rounding = ((highs.T - lows) / UINT8.highest) ** 2 / 12 * counts.sum()
        errors = rounding + _WEIGHT_OF_CLIPPING * (below[:, None] + above)
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        return QuantParams.covering(lows[row].item() * headroom, highs[column].item() * headroom)

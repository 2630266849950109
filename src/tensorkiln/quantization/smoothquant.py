"""SmoothQuant (Xiao et al., ICML 2023): migrates an activation's outlier channels into the weights that read them.

One scale serves a whole activation, so a few outlier channels leave the others a few codes each. A layer gives the same
result if a channel is divided by a factor and its weights are multiplied by it, and if a channel's mean is taken out
and added to the bias. Rounding is modelled as uniform noise, and the migration strength that gives the least is chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import INT8, Array
from tensorkiln.quantization.layers import LinearLayer
from tensorkiln.quantization.observers import MIN_SCALE, ChannelObserver, QuantParams

_STRENGTHS = (0.0, 0.3, 0.5, 0.7, 0.9)
#: Smoothing costs an operation or two, and so must leave no more than this share of the noise.
_MAX_NOISE_RATIO = 0.7
#: The mean of fewer rows is those rows themselves, and taking it out would leave no range for any other.
_MIN_ROWS = 32


@dataclass(frozen=True)
class Smoothing:
    """The layer reads `(x - shift) * factor`, with a value of each for every channel."""

    shift: Array
    factor: Array

    def apply(self, x: Array, axis: int = 0) -> Array:
        shape = (-1, *(1,) * (x.ndim - 1 - axis))
        return np.asarray((x - self.shift.reshape(shape)) * self.factor.reshape(shape))

    def weights_for(self, layer: LinearLayer) -> tuple[Array, Array]:
        """The filters and the bias that undo it."""
        filters = (layer.grouped / layer.by_input(self.factor)).reshape(layer.filters.shape)
        if not self.shift.any():
            return filters, layer.bias
        return filters, layer.bias + (layer.grouped * layer.by_input(self.shift)).sum((2, 3)).reshape(-1)


def choose_smoothing(readers: Sequence[LinearLayer], observer: ChannelObserver) -> Smoothing | None:
    """For the input of these layers."""
    if observer.rows < _MIN_ROWS:
        return None
    magnitudes = [np.abs(layer.grouped) for layer in readers]
    largest = np.max([each.max((1, 3)).reshape(-1) for each in magnitudes], axis=0)
    # A convolution's padding would be shifted too.
    shifts = [np.zeros_like(observer.low), *([] if any(layer.is_conv for layer in readers) else [observer.mean])]
    candidates = [_candidate(observer, shift, largest, strength) for shift in shifts for strength in _STRENGTHS]
    noises = sum(_noises(layer, each, observer, candidates) for layer, each in zip(readers, magnitudes, strict=True))
    assert isinstance(noises, np.ndarray)
    return candidates[noises.argmin()] if noises.min() < _MAX_NOISE_RATIO * noises[0] else None


def _candidate(observer: ChannelObserver, shift: Array, weights: Array, strength: float) -> Smoothing:
    max_abs = np.maximum(observer.high - shift, shift - observer.low)
    divisor = _above_median(max_abs) ** strength / _above_median(weights) ** (1 - strength if strength else 0)
    return Smoothing(shift.astype(np.float32), (1 / divisor).astype(np.float32))


def _above_median(sizes: Array) -> Array:
    """Relative to the median, and never below it: a channel that was small in the samples may not stay so."""
    present = sizes[sizes > MIN_SCALE]
    return np.maximum(sizes / np.median(present), 1) if present.size else np.ones_like(sizes)


def _noises(layer: LinearLayer, magnitudes: Array, observer: ChannelObserver, candidates: Sequence[Smoothing]) -> Array:
    """For each candidate, the variance that rounding adds to the layer's outputs, over that which they have."""
    energies = np.square(magnitudes).sum((1, 3), np.float64).reshape(-1)
    window, noises = magnitudes.shape[3], []
    for smoothing in candidates:
        factor = smoothing.factor.astype(np.float64)
        step = QuantParams.covering(smoothing.apply(observer.low).min(), smoothing.apply(observer.high).max()).scale
        steps = (magnitudes / layer.by_input(smoothing.factor)).max((2, 3)).astype(np.float64) / INT8.highest
        variances = (observer.variance * factor**2).reshape(layer.groups, -1).sum(1, keepdims=True) * window
        noises.append(step**2 * (energies / factor**2).sum() + (steps**2 * variances).sum())
    return np.asarray(np.divide(noises, (energies * observer.variance).sum() or 1))

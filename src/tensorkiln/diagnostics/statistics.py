"""What a tensor holds, in a few numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array, DType


@dataclass(frozen=True)
class Summary:
    count: int = 0
    #: Of the finite values. If there is none, the minimum lies above the maximum.
    minimum: float = math.inf
    maximum: float = -math.inf
    zeros: int = 0
    nans: int = 0
    plus_infinities: int = 0
    minus_infinities: int = 0

    @staticmethod
    def of(array: Array) -> Summary:
        if not array.size:
            return Summary()
        values = upcast(array)
        least, most, zeros = float(values.min()), float(values.max()), int(np.count_nonzero(values == 0))
        if math.isfinite(least) and math.isfinite(most):
            return Summary(array.size, least, most, zeros)
        finite = values[np.isfinite(values)]
        least, most = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
        others = (int(np.count_nonzero(test(values))) for test in (np.isnan, np.isposinf, np.isneginf))
        return Summary(array.size, least, most, zeros, *others)

    def __add__(self, other: Summary) -> Summary:
        return Summary(
            self.count + other.count,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.plus_infinities + other.plus_infinities,
            self.minus_infinities + other.minus_infinities,
        )

    @property
    def infinities(self) -> int:
        return self.plus_infinities + self.minus_infinities

    @property
    def is_finite(self) -> bool:
        return not self.nans and not self.infinities

    @property
    def is_all_zeros(self) -> bool:
        return 0 < self.zeros == self.count

    @property
    def is_varied(self) -> bool:
        return self.minimum < self.maximum

    def span(self) -> str:
        if self.minimum > self.maximum:
            return "no finite value"
        return f"{self.minimum:.3g} to {self.maximum:.3g}" if self.is_varied else f"{self.minimum:.3g}"


def upcast(array: Array) -> Array:
    """In a type that NumPy can compute with."""
    return array.astype(DType.of(array.dtype).computed.numpy, copy=False)


def is_float(array: Array) -> bool:
    return DType.of(array.dtype).is_float

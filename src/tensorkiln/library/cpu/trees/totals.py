"""The running scores of a block of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensorkiln.dtypes import FLOAT64, Array
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.sizes import Size
from tensorkiln.targets import Target


def _lanes(target: Target, width: int) -> int:
    return min(target.vector_bytes // FLOAT64.itemsize, 1 << (width - 1).bit_length())


def padded_width(target: Target, width: int) -> int:
    return width + -width % _lanes(target, width)


def padded_scores(target: Target, scores: Array) -> Array:
    """Whole vectors for each leaf, since a masked store cannot be forwarded to the next load."""
    return np.pad(scores, [(0, 0), (0, padded_width(target, scores.shape[1]) - scores.shape[1])])


class Totals:
    """They are float64, so the order of the trees hardly shows in float32, and classes that tie still do."""

    def __init__(self, k: KernelBuilder, combiner: Combiner, capacity: int, rows: Size, width: int) -> None:
        self._k, self._combine = k, SCALARS[combiner].lower
        self._lanes, self._width = _lanes(k.target, width), padded_width(k.target, width)
        self._memory = k.scratch(FLOAT64, capacity * self._width)
        for position in k.vectors(rows * self._width, lanes=self._lanes):
            self._memory[position] = identity_of(combiner, FLOAT64)

    def add(self, row: Size, scores: Pointer, leaves: Sequence[Size]) -> None:
        """Take in these rows of the `padded_scores`."""
        for column in self._k.vectors(self._width, lanes=self._lanes):
            votes = (scores[leaf * self._width + column].to(FLOAT64) for leaf in leaves)
            self._memory[row * self._width + column] = self._combine(reduce(self._combine, votes), self[row, column])

    def __getitem__(self, index: tuple[Size, Size]) -> Value:
        return self._memory[index[0] * self._width + index[1]]

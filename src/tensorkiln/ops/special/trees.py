"""Decision trees."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from tensorkiln.dtypes import INT32, Array
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size


class Outcome(IntFlag):
    """How a feature compares with a threshold."""

    BELOW = 1
    EQUAL = 2
    ABOVE = 4
    MISSING = 8


@dataclass(frozen=True)
class Descend(Map):
    """For each row of `[rows, features]` and each tree, the number of the leaf that it ends in.

    After the rows come the trees' roots, the forks' thresholds, and the forks: four int32 for each, which are its
    feature, the `Outcome`s that pass its test, and where a failure and a pass lead. Leaf `n` is spelled `~n`.
    The caller vouches that every path ends, and that every feature exists.
    """

    is_heavy = True

    def infer(self, x: TensorType, roots: TensorType, thresholds: TensorType, forks: TensorType) -> TensorType:
        self.expect(x.dtype is thresholds.dtype and forks.shape == (*thresholds.shape, 4), "forks", thresholds, forks)
        return TensorType(INT32, (x.shape[0], *roots.shape))

    def reference(self, x: Array, roots: Array, thresholds: Array, forks: Array) -> Array:
        places = np.tile(roots, (len(x), 1))
        while (is_going := places >= 0).any():
            features, passing, failed, passed = forks[places[is_going]].T
            seen, threshold = x[np.nonzero(is_going)[0], features], thresholds[places[is_going]]
            outcomes = np.select(
                [seen < threshold, seen == threshold, seen > threshold], list(Outcome)[:3], Outcome.MISSING
            )
            places[is_going] = np.where(outcomes & passing, passed, failed)
        return ~places

    def element(
        self, k: KernelBuilder, index: Index, x: Operand, roots: Operand, thresholds: Operand, forks: Operand
    ) -> Value:
        place = k.variable(roots[index[1],])

        def is_going() -> Value:
            return place.get() >= 0 if k.mask is None else (place.get() >= 0) & k.mask

        with k.repeat(lambda: is_going().any()), k.when(is_going()):
            fork = k.size(place.get(), below=forks.shape[0])
            seen, threshold = x[index[0], k.size(forks[fork, 0], below=x.shape[1])], thresholds[fork,]
            outcome = k.constant(Outcome.MISSING, INT32)
            for holds, flag in zip((seen < threshold, seen.equals(threshold), seen > threshold), Outcome, strict=False):
                outcome = where(holds, int(flag), outcome)
            place.set(where((outcome & forks[fork, 1]).differs(0), forks[fork, 3], forks[fork, 2]))
        return ~place.get()

    def cost(self, *inputs: TensorType) -> Size:
        return 200

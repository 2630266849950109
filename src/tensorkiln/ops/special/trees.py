"""Tree ensemble traversal."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from tensorkiln.dtypes import INT32, Array
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size


class Comparison(IntFlag):
    """How a feature compares with a threshold."""

    BELOW = 1
    EQUAL = 2
    ABOVE = 4
    MISSING = 8


@dataclass(frozen=True)
class TreeTraversal(Map):
    """For each row of `[rows, features]` and each tree, the number of the leaf that it ends in.

    After the rows come the trees' roots, the thresholds, and four int32 for each decision node: its feature, the
    `Comparison`s that pass its test, and its false and true children. Leaf `n` is encoded as `~n`.
    The caller guarantees that every path ends, and that every feature exists.
    """

    is_heavy = True

    def infer(self, x: TensorType, roots: TensorType, thresholds: TensorType, nodes: TensorType) -> TensorType:
        self.expect(x.dtype is thresholds.dtype and nodes.shape == (*thresholds.shape, 4), "nodes", thresholds, nodes)
        return TensorType(INT32, (x.shape[0], *roots.shape))

    def reference(self, x: Array, roots: Array, thresholds: Array, nodes: Array) -> Array:
        positions = np.tile(roots, (len(x), 1))
        while (is_going := positions >= 0).any():
            features, passing, failed, passed = nodes[positions[is_going]].T
            seen, threshold = x[np.nonzero(is_going)[0], features], thresholds[positions[is_going]]
            tests = [seen < threshold, seen == threshold, seen > threshold]
            comparisons = np.select(tests, list(Comparison)[:3], Comparison.MISSING)
            positions[is_going] = np.where(comparisons & passing, passed, failed)
        return ~positions

    def element(
        self, k: KernelBuilder, index: Index, x: Operand, roots: Operand, thresholds: Operand, nodes: Operand
    ) -> Value:
        position = k.variable(roots[index[1],])

        def is_going() -> Value:
            return position.get() >= 0 if k.mask is None else (position.get() >= 0) & k.mask

        with k.repeat(lambda: is_going().any()), k.when(is_going()):
            node = k.size(position.get(), below=nodes.shape[0])
            seen, threshold = x[index[0], k.size(nodes[node, 0], below=x.shape[1])], thresholds[node,]
            comparison = k.constant(Comparison.MISSING, INT32)
            tests = seen < threshold, seen.equals(threshold), seen > threshold
            for holds, flag in zip(tests, Comparison, strict=False):
                comparison = where(holds, int(flag), comparison)
            position.set(where((comparison & nodes[node, 1]).differs(0), nodes[node, 3], nodes[node, 2]))
        return ~position.get()

    def cost(self, *inputs: TensorType) -> Size:
        return 200

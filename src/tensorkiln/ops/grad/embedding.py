"""Embedding backward, as a deterministic segment sum with no scatter."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import INT32, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.forms import Composite, Map, Operand
from tensorkiln.sizes import Index, Size

#: The lists of so few segments, such as token types, would be long and serial. Each is a masked sum of all rows.
_MAX_MASKED_SEGMENTS = 16


@dataclass(frozen=True)
class SegmentSum(Composite):
    """Row `i` of the result is the sum of the rows whose label is `i`. Other labels take no part."""

    count: Size

    def infer(self, rows: TensorType, labels: TensorType) -> TensorType:
        self.expect(rows.rank == 2 and labels.shape == rows.shape[:1], "a label for each row", rows, labels)
        return TensorType(rows.dtype, (self.count, rows.shape[1]))

    def reference(self, rows: Array, labels: Array) -> Array:
        assert isinstance(self.count, int)
        result, takes_part = np.zeros((self.count, rows.shape[1]), rows.dtype), (labels >= 0) & (labels < self.count)
        np.add.at(result, labels[takes_part], rows[takes_part])
        return result

    def expand(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Rows of one label form a linked list, found by searches that all run in parallel."""
        if isinstance(self.count, int) and self.count <= _MAX_MASKED_SEGMENTS:
            is_own = ops.equal(ops.unsqueeze(ops.cast(ops.iota(self.count), labels.dtype), 1), labels)
            return ops.squeeze(ops.reduce("add", ops.select(ops.unsqueeze(is_own, 2), rows, 0), [1]), 1)
        numbers = ops.cast(ops.iota(rows.shape[0]), INT32)

        def first(is_match: Tensor) -> Tensor:
            return ops.squeeze(ops.reduce("minimum", ops.select(is_match, numbers, INT32.highest), [1]), 1)

        heads = first(ops.equal(ops.unsqueeze(ops.cast(ops.iota(self.count), labels.dtype), 1), labels))
        is_alike, is_later = ops.equal(ops.unsqueeze(labels, 1), labels), ops.less(ops.unsqueeze(numbers, 1), numbers)
        return ops.apply(LinkedSegmentSum(), rows, heads, first(ops.elementwise("and", is_alike, is_later)))


@dataclass(frozen=True)
class LinkedSegmentSum(Map):
    """For each head, the sum of the rows in its linked list.

    A link leads to a later row, or beyond the last to end the chain.
    """

    is_heavy = True

    def infer(self, rows: TensorType, heads: TensorType, links: TensorType) -> TensorType:
        self.expect(links.shape == rows.shape[:1] and heads.dtype is links.dtype is INT32, "chains", heads, links)
        return TensorType(rows.dtype, (heads.shape[0], rows.shape[1]))

    def reference(self, rows: Array, heads: Array, links: Array) -> Array:
        result, positions = np.zeros((len(heads), rows.shape[1]), rows.dtype), heads.copy()
        while (is_open := positions < len(rows)).any():
            result[is_open] += rows[positions[is_open]]
            positions[is_open] = links[positions[is_open]]
        return result

    def element(self, k: KernelBuilder, index: Index, rows: Operand, heads: Operand, links: Operand) -> Value:
        head, count = heads[index[:1]], k.value(rows.shape[0], INT32)
        result, position = k.variable(0, rows.dtype.computed), k.variable(head, lanes=head.lanes)
        with k.repeat(lambda: _is_open(k, position.get() < count)), k.when(position.get() < count):
            row = k.size(position.get(), below=rows.shape[0])
            result.set(result.get() + rows[row, index[1]])
            position.set(links[row,])
        return result.get()

    def cost(self, *inputs: TensorType) -> Size:
        return 4


def _is_open(k: KernelBuilder, holds: Value) -> Value:
    return holds if k.mask is None else holds & k.mask

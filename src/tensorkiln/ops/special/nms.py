"""Greedy non-maximum suppression (NMS)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, INT64, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, greater, lesser
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.ops.special.scan import flat_nonzero, unravel
from tensorkiln.ops.special.sort import Heap, key_type, sort_key
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size


def _overlaps(a: Any, b: Any, threshold: Any, least: Callable[..., Any], most: Callable[..., Any]) -> Any:
    """Whether the IoU is above the threshold, for arrays or for a kernel's values."""
    height, width = (most(least(a[axis + 2], b[axis + 2]) - most(a[axis], b[axis]), 0) for axis in range(2))
    shared = height * width
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return (shared > 0) & (shared / union > threshold)


@dataclass(frozen=True)
class NonMaxSuppression(Procedure):
    """For each image and class, the numbers of up to `limit` boxes that stay, best first, and then -1s.

    It takes boxes `[images, boxes, 4]` with their lower corner first, scores `[images, classes, boxes]`, bools of
    that shape for the boxes that may stay at all, and the overlap above which the worse of two boxes goes.
    """

    limit: Size

    def infer(self, boxes: TensorType, scores: TensorType, eligible: TensorType, overlap: TensorType) -> TensorType:
        return TensorType(INT64, (*scores.shape[:2], self.limit))

    def reference(self, boxes: Array, scores: Array, eligible: Array, overlap: Array) -> Array:
        result = np.full((*scores.shape[:2], *numbers([self.limit])), -1)
        for index in np.ndindex(scores.shape[:2]):
            corners, waiting = boxes[index[0]].T, np.lexsort([-scores[index], ~np.isnan(scores[index])])
            waiting = waiting[eligible[index][waiting]]
            for position in range(result.shape[2]):
                if len(waiting):
                    result[*index, position], rest = waiting[0], waiting[1:]
                    is_covered = _overlaps(corners[:, waiting[0]], corners[:, rest], overlap, np.minimum, np.maximum)
                    waiting = rest[~is_covered]
        return result

    def space(self, boxes: TensorType, scores: TensorType, *others: TensorType) -> Shape:
        return scores.shape[:2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (boxes, scores, eligible, overlap), (result,) = operands, results
        total = boxes.shape[1]
        keys = k.scratch(key_type(scores.dtype), total)
        kept = [k.scratch(boxes.dtype.computed, self.limit) for _ in range(4)]

        def is_better(box: Value, other: Value) -> Value:
            a, b = keys[k.size(box)], keys[k.size(other)]
            return (a > b) | (a.equals(b) & (box < other))

        heap, waiting, count = Heap(k, total, is_better), k.variable(0), k.variable(0)
        for box in k.loop(total):
            with k.when(eligible[*index, box]):
                keys[box] = sort_key(scores[*index, box])
                heap[waiting.get()] = k.value(box)
                waiting.set(waiting.get() + 1)
        heap.heapify(waiting.get())
        for position in k.vectors(self.limit):
            result[*index, position] = k.value(-1)

        with k.repeat(lambda: (waiting.get() > 0) & (count.get() < self.limit)):
            best = heap.pop(waiting.get())
            waiting.set(waiting.get() - 1)
            corners = [boxes[index[0], k.size(best, below=total), side] for side in range(4)]
            position, is_covered = k.size(count.get(), below=self.limit), k.variable(False, BOOL, lanes=k.width)
            for other in k.vectors(position):
                others = [side[other] for side in kept]
                is_covered.set(is_covered.get() | _overlaps(corners, others, overlap[()], lesser, greater))
            with k.when(~is_covered.get().any()):
                for side, corner in zip(kept, corners, strict=True):
                    side[position] = corner
                result[*index, position] = best
                count.set(count.get() + 1)


def nms(boxes: Tensor, scores: Tensor, eligible: Tensor, overlap: Tensor, limit: Size) -> Tensor:
    """A row of image, class and box for each box that stays. See `NonMaxSuppression`."""
    table = ops.apply(NonMaxSuppression(limit), boxes, scores, eligible, overlap)
    positions = flat_nonzero(ops.less_equal(0, table), "boxes")
    images, classes, _ = unravel(positions, table.shape)
    return ops.stack([images, classes, ops.take(ops.reshape(table, [table.count]), positions, 0)], 1)

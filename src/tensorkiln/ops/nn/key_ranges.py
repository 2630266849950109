"""The range of keys that a mask leaves to each query, found from the mask's values, however it was made.

It is the counterpart of FlexAttention's block mask (Dong et al., "Flex Attention", 2024).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorkiln.dtypes import BOOL, FLOAT32, INT32, Array
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Value, greater, where
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size

#: `fold(terms, combine, count)` reduces that many int32 terms, none negative, over the elements of one row.
RowFold: TypeAlias = Callable[[Callable[[Index], list[Value]], Callable[[Value, Value], Value], int], list[Value]]

#: Of a mask's penalty: a bias below minus this share masks its key, and one above minus that share attends to it.
MASKED, ATTENDED = 0.9, 0.1


@dataclass(frozen=True)
class KeyRanges(Map):
    """Each row's `start`, `stop` and `needs_masks` for `Attention`, stacked in front, as int32.

    Its inputs are the bias that the masks give each score, and whether they leave that score as it is. A range runs
    from the first key that is not masked to the last. But a finite penalty only lowers a score, and a softmax is blind
    to what lowers all of them. So a row that attends to no key keeps them all, unless every bias is minus infinity.
    """

    is_heavy = True

    penalty: float

    def infer(self, bias: TensorType, is_untouched: TensorType) -> TensorType:
        self.expect(
            bias.dtype is FLOAT32 and is_untouched == (BOOL, bias.shape), "floats and bools", bias, is_untouched
        )
        return TensorType(INT32, (3, *bias.shape[:-1], 1))

    def reference(self, bias: Array, is_untouched: Array) -> Array:
        count = bias.shape[-1]
        is_kept = ~(bias <= -MASKED * self.penalty)
        keeps_all = ~(bias > -ATTENDED * self.penalty).any(-1) & (bias != -math.inf).any(-1)
        # With a key on each side, even a row that keeps none has a first and a last.
        padded = np.pad(is_kept, [*[(0, 0)] * (bias.ndim - 1), (1, 1)], constant_values=True)
        start = np.where(keeps_all, 0, padded[..., 1:].argmax(-1))
        stop = np.where(keeps_all, count, count - padded[..., -2::-1].argmax(-1))
        return np.stack([start, stop, is_untouched.sum(-1) < stop - start])[..., None].astype(np.int32)

    def scan(self, k: KernelBuilder, fold: RowFold, bias: Operand, is_untouched: Operand) -> list[Value]:
        """The three results of one row."""
        count = k.value(bias.shape[-1], INT32)

        def terms(index: Index) -> list[Value]:
            own, key = bias[index], k.value(index[-1], INT32)
            is_masked, is_attended = own <= -MASKED * self.penalty, own > -ATTENDED * self.penalty
            rank = is_attended.to(INT32) + own.differs(-math.inf).to(INT32)
            return [where(is_masked, 0, count - key), where(is_masked, 0, key + 1), rank]

        from_end, last, rank = fold(terms, greater, 3)
        (untouched,) = fold(lambda index: [is_untouched[index].to(INT32)], operator.add, 1)
        start, stop = where(rank.equals(1), 0, count - from_end), where(rank.equals(1), count, last)
        return [start, stop, (untouched < stop - start).to(INT32)]

    def element(self, k: KernelBuilder, index: Index, bias: Operand, is_untouched: Operand) -> Value:
        """For a constant mask that is too large to fold. Any other has a tuned kernel."""

        def fold(terms: Callable[[Index], list[Value]], combine: Callable[..., Value], count: int) -> list[Value]:
            results = [k.variable(0, INT32) for _ in range(count)]
            for key in k.loop(bias.shape[-1]):
                for result, term in zip(results, terms((*index[1:-1], key)), strict=True):
                    result.set(combine(result.get(), term))
            return [result.get() for result in results]

        (start, stop, needs_masks), which = self.scan(k, fold, bias, is_untouched), k.value(index[0])
        return where(which.equals(0), start, where(which.equals(1), stop, needs_masks))

    def cost(self, bias: TensorType, is_untouched: TensorType) -> Size:
        return 8 * bias.shape[-1]

"""The online softmax of rows that several work-items share, through local memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.kernel import Pointer, Value, fold_lanes, greater, math
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import KeySpan
from tensorkiln.library.gpu.attention.head import GpuHead
from tensorkiln.library.gpu.partition import GROUP_ITEMS
from tensorkiln.library.reduction import Combine
from tensorkiln.sizes import Size


class SharedRows:
    """Neighbouring work-items share a row. Each keeps the running sum of its own scores."""

    #: Its local memory: a word for each work-item, and one for each row.
    NBYTES = 4 * 2 * GROUP_ITEMS

    def __init__(self, head: GpuHead, rows: int, memory: Pointer) -> None:
        self._k, self._head, self.items = head.k, head, GROUP_ITEMS // rows
        #: This work-item's row, and its place among those that share it.
        self.row, self.place = head.item // self.items, head.item % self.items
        self._exchange = memory.as_type(FLOAT32)
        #: What to multiply each row's sums by. The caller's next barrier makes them visible.
        self.factors = self._exchange + GROUP_ITEMS
        self._max, self._total = head.k.variable(FLOAT32.lowest, FLOAT32), head.k.variable(0, FLOAT32)

    def weights(
        self, products: Sequence[Value], keys: Sequence[Size], span: KeySpan, block: tuple[Size, int]
    ) -> list[Value]:
        """From this item's vectors of products, which start at those keys of a block: its first key, and its length."""
        k, cells = self._k, [self._k.variable(each) for each in products]
        for is_inner in self._head.cases(span, *block):
            for cell, key in zip(cells, keys, strict=True):
                cell.set(self._head.scores(cell.get(), self.row, block[0] + key, is_inner=is_inner))
        scores, old_max = [cell.get() for cell in cells], self._max.get()
        # A NaN may slip past the maximum, but not past the total.
        self._max.set(greater(self._all_reduce(_fold(scores, greater), greater), old_max))
        shift = online_softmax.shift_for(self._max.get())
        rescale, weights = math.exp_nonpositive(old_max - shift), [math.exp_nonpositive(x - shift) for x in scores]
        self._total.set(self._total.get() * rescale + _fold(weights, operator.add))
        with k.when(sizes.less(self.place, 1)):
            self.factors[self.row] = rescale
        return [self._head.after_dropout(x, self.row, block[0] + key) for x, key in zip(weights, keys, strict=True)]

    def finish(self) -> None:
        """The factors become those that normalise the sums."""
        total, is_leader = self._all_reduce(self._total.get(), operator.add), sizes.less(self.place, 1)
        with self._k.when(is_leader):
            self.factors[self.row] = self._head.reciprocal(total)
        self._head.store_row_statistics(self.row, is_leader, self._max.get(), total)

    def _all_reduce(self, own: Value, combine: Combine) -> Value:
        self._exchange[self._head.item] = own
        self._k.barrier()
        lanes = min(self.items, 4)
        return _fold(
            [self._exchange.load(self.row * self.items + n, lanes) for n in range(0, self.items, lanes)], combine
        )


def _fold(vectors: Sequence[Value], combine: Combine) -> Value:
    return fold_lanes(functools.reduce(combine, vectors), combine)

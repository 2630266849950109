"""Attention by plain multiply-adds, for results that 3xTF32 leaves not finite: the low part of an infinity is NaN."""

from __future__ import annotations

from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.kernel import Value, greater, math, multiply_add, where
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import Head
from tensorkiln.sizes import Index, Size


def recompute_non_finite(head: Head, index: Index, column: Size, results: Value) -> Value:
    """For some columns of a row. It stops at a NaN score, so a tensor full of those costs little."""
    k, count = head.k, head.problem.key_count
    mended, is_finite = k.variable(results), abs(results) < FLOAT32.highest
    with k.when((~is_finite).any()), k.confined():
        start, stop = head.range_of(index) if head.attention.has_ranges else (k.value(0, INT32), k.value(count, INT32))
        row_max, total = (k.variable(first, FLOAT32, lanes=1) for first in (FLOAT32.lowest, 0))
        sums, position = k.variable(0, FLOAT32), k.variable(start, lanes=1)
        with k.repeat(lambda: (position.get() < stop) & ~total.get().is_nan()):
            key, product = k.size(position.get(), below=count), k.variable(0, FLOAT32, lanes=1)
            for at in k.loop(head.problem.depth, unroll=1):
                product.set(multiply_add(head.queries[*index, at], head.keys[*head.batch, key, at], product.get()))
            score = head.modify(product.get(), {n: extra[*index, key] for n, extra in enumerate(head.extras)})
            old_max = row_max.get()
            row_max.set(greater(score, old_max))
            rescale, weight = (
                math.exp_nonpositive(x - online_softmax.shift_for(row_max.get())) for x in (old_max, score)
            )
            total.set(multiply_add(total.get(), rescale, weight))
            sums.set(multiply_add(weight, head.values[*head.batch, key, column], sums.get() * rescale))
            position.set(position.get() + 1)
        plain = online_softmax.normalize(head.attention, sums.get(), head.reciprocal(total.get()))
        mended.set(where(is_finite, results, plain))
    return mended.get()

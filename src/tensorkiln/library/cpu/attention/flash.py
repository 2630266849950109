"""Flash attention on CPUs (Dao et al., "FlashAttention", NeurIPS 2022): only one block of scores exists at a time.

A task takes a block of rows, one in each lane, so it works on the transposed scores. Then the online softmax needs no
sum across lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import BFLOAT16, FLOAT32, INT32
from tensorkiln.kernel import KernelBuilder, Pointer, Value, Variable, greater, math
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import within_range
from tensorkiln.library.cpu.attention.head import CpuHead
from tensorkiln.library.cpu.attention.products import (
    BLOCK_KEYS,
    KEY_ALIGNMENT,
    SPARE_ROWS,
    Bfloat16Values,
    ByKey,
    Int16Values,
    Keys,
    PackedKeys,
    Values,
)
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, MULTIPLY_ADD, Microkernel, RegisterTile
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, copy_transposed
from tensorkiln.library.plan import Accessor
from tensorkiln.sizes import Size, ceil_divide, round_up


def attend(head: CpuHead, microkernel: Microkernel, rows: Chunk, *tiles: RegisterTile) -> None:
    """In 16 bits, these rows may be several blocks. One that is narrow enough takes the last of the tiles."""
    k, batch = head.k, head.batch
    if microkernel is MULTIPLY_ADD:
        _RowBlock(head, tiles[0], rows).attend(Keys(k, head.keys, batch), Values(k, head.values, batch))
        return
    # A block's last step takes a few more values, with weights of zero. Which rows share its task must not change them.
    span, stop = head.span_of(rows), head.span_of(Chunk(0, head.problem.row_count), is_split=False).stop
    needed = Chunk(span.start, sizes.clamp(stop - span.start, 0, round_up(span.count, KEY_ALIGNMENT)))
    keys = PackedKeys(k, head.keys, batch, microkernel, needed)
    kind = Bfloat16Values if microkernel.right is BFLOAT16 else Int16Values
    values = kind(k, head.values, batch, microkernel, needed)
    for block in blocks(k, rows.count, tiles[0].columns):
        is_slim = sizes.at_most(block.count, tiles[-1].columns)
        for condition, tile in ((1 - is_slim, tiles[0]), (is_slim, tiles[-1])):
            with k.when(condition), k.confined():
                _RowBlock(head, tile, Chunk(rows.start + block.start, block.count)).attend(keys, values)


def prefetch_next_head(head: CpuHead, task: Size, tasks: Size) -> None:
    """Prefetch this task's share. Another core wrote much of it, in rows too far apart for the hardware to foresee."""
    k, axis = head.k, len(head.problem.heads) - 1
    for x in (head.keys, head.values) if axis >= 0 else ():
        rows = Chunk.of(task, ceil_divide(x.shape[-2], sizes.maximum(tasks, 1)), x.shape[-2])
        following = (
            *head.batch[:axis],
            sizes.minimum(head.batch[axis] + 1, x.shape[axis] - 1),
            *head.batch[axis + 1 :],
        )
        # More than a block would leave the cache again, or is more than these rows attend to.
        for row in k.loop(sizes.minimum(rows.count, BLOCK_KEYS)):
            start = x.pointer((*following, rows.start + row, 0))
            for line in k.loop(ceil_divide(x.shape[-1] * x.dtype.itemsize, CACHE_LINE)):
                start.prefetch(line * (CACHE_LINE // x.dtype.itemsize), level=2)


class _RowBlock:
    def __init__(self, head: CpuHead, tile: RegisterTile, rows: Chunk) -> None:
        self._k, self._head, self._tile, self._rows = head.k, head, tile, rows
        #: The first row of each vector.
        self._starts = range(0, tile.columns, tile.lanes)

    def attend(self, keys: Keys, values: Values) -> None:
        k, head, tile, rows, starts = self._k, self._head, self._tile, self._rows, self._starts
        width, depth, value_depth = tile.columns, head.problem.depth, head.problem.value_depth
        queries, scores = k.scratch(FLOAT32, depth * width), k.scratch(FLOAT32, (BLOCK_KEYS + SPARE_ROWS) * width)
        sums = k.scratch(FLOAT32, (value_depth + SPARE_ROWS) * width)
        with k.when(sizes.less(rows.count, width)):
            clear(k, queries, depth * width)
        clear(k, sums, value_depth * width)
        _pack_transposed(
            k, queries, width, rows.count, depth, lambda n, at: head.queries[*head.index(rows.start + n), at]
        )
        multiply_keys, span, ranges = keys.scorer(tile, queries), head.span_of(rows), self._ranges()
        seeds = self._seeds()
        maxima = [k.variable(FLOAT32.lowest, FLOAT32, lanes=tile.lanes) for _ in starts]
        totals = [k.variable(0, FLOAT32, lanes=tile.lanes) for _ in starts]

        for block in head.blocks_of(span):
            products = multiply_keys(block, scores)

            # Online softmax: raise the running maxima, and rescale the running sums to match.
            old_maxima = [row_max.get() for row_max in maxima]
            if ranges:
                with k.when(span.is_inner(block.start, block.count)):
                    self._modify(block, products, scores, maxima, None)
                with k.otherwise():
                    self._modify(block, products, scores, maxima, ranges)
            else:
                self._modify(block, products, scores, maxima, None)
            shifts = [online_softmax.shift_for(row_max.get()) for row_max in maxima]
            rescales = [math.exp_nonpositive(old - shift) for old, shift in zip(old_maxima, shifts, strict=True)]
            for total, rescale in zip(totals, rescales, strict=True):
                total.set(total.get() * rescale)

            def weight(number: Size, vector: int, shifts: list[Value] = shifts, block: Chunk = block) -> Value:
                result = math.exp_nonpositive(scores.load(number * width + starts[vector], tile.lanes) - shifts[vector])
                totals[vector].set(totals[vector].get() + result)
                return result * head.dropout_factor(seeds[vector], block.start + number) if seeds else result

            values.accumulate(tile, block, weight, scores, sums, rescales)
        self._store(sums, [x.get() for x in maxima], [x.get() for x in totals])

    def _seeds(self) -> list[Value]:
        """Those of each vector of rows, if there is dropout."""
        if not self._head.attention.dropout:
            return []
        k, width = self._k, self._tile.columns
        seeds = k.scratch(INT32, width)
        clear(k, seeds, width)
        for number in k.vectors(self._rows.count):
            seeds[number] = self._head.seed_of(self._head.index(self._rows.start + number))
        return [seeds.load(start, self._tile.lanes) for start in self._starts]

    def _ranges(self) -> Pointer | None:
        """The rows' starts, and then their stops."""
        if not self._head.attention.has_ranges:
            return None
        k, width = self._k, self._tile.columns
        ranges = k.scratch(INT32, 2 * width)
        clear(k, ranges, 2 * width)
        for number in k.vectors(self._rows.count):
            ranges[number], ranges[width + number] = self._head.range_of(self._head.index(self._rows.start + number))
        return ranges

    def _modify(
        self, block: Chunk, products: ByKey, scores: Pointer, maxima: Sequence[Variable], ranges: Pointer | None
    ) -> None:
        """Turn a block's products into scores, and raise the maxima. Without `ranges`, its keys are inner ones."""
        k, head, width, lanes = self._k, self._head, self._tile.columns, self._tile.lanes
        extras = {n: self._stage(head.extras[n], block) for n in head.needed_extras(is_inner=ranges is None)}
        ends = [[ranges.load(side + start, lanes) for side in (0, width)] for start in self._starts] if ranges else []
        for number in k.loop(block.count):
            for vector, (start, row_max) in enumerate(zip(self._starts, maxima, strict=True)):
                score = head.modify(products(number, vector), {n: load(number, start) for n, load in extras.items()})
                if ends:
                    score = within_range(score, k.value(block.start + number, INT32), *ends[vector])
                scores.store(number * width + start, score)
                row_max.set(greater(score, row_max.get()))

    def _stage(self, extra: Accessor, block: Chunk) -> Callable[[Size, int], Value]:
        """Ready an operand of the score steps for a block. Gives its value by key and by a vector's first row."""
        k, head, tile, rows = self._k, self._head, self._tile, self._rows

        def key(number: Size) -> Size:
            return k.let(block.start + number, below=head.problem.key_count)

        def load(row: Size, number: Size) -> Value:
            return extra[*head.index(rows.start + row), key(number)].to(FLOAT32)

        if not head.varies_by_row(extra):
            return lambda number, start: extra[*head.batch, 0, key(number)]
        staged = k.scratch(FLOAT32, BLOCK_KEYS * tile.columns)
        _pack_transposed(k, staged, tile.columns, rows.count, block.count, load)
        return lambda number, start: staged.load(number * tile.columns + start, tile.lanes).to(extra.dtype.computed)

    def _store(self, sums: Pointer, maxima: Sequence[Value], totals: Sequence[Value]) -> None:
        k, head, rows, width = self._k, self._head, self._rows, self._tile.columns

        def by_row(vectors: Sequence[Value]) -> Pointer:
            memory = k.scratch(FLOAT32, width)
            for start, vector in zip(self._starts, vectors, strict=True):
                memory.store(start, vector)
            return memory

        scales = by_row(list(map(head.reciprocal, totals)))
        copy_transposed(
            k,
            head.problem.value_depth,
            rows.count,
            lambda at, number: online_softmax.normalize(head.attention, sums[at * width + number], scales[number]),
            lambda at, number, value: head.store(head.index(rows.start + number), at, value),
        )
        if head.problem.has_statistics:
            row_maxima, row_totals = by_row(maxima), by_row(totals)
            for number in k.vectors(rows.count):
                head.store_statistics(head.index(rows.start + number), row_maxima[number], row_totals[number])


def _pack_transposed(
    k: KernelBuilder, out: Pointer, width: int, rows: Size, count: Size, load: Callable[..., Value]
) -> None:
    """`out[at, row] = load(row, at)`, where the rows of `out` are `width` long."""
    copy_transposed(k, rows, count, load, lambda row, at, value: out.__setitem__(at * width + row, value))

"""Attention that holds one block of scores at a time.

A task takes a block of queries, one in each lane, so it works on the transposed scores. Then the softmax needs no
sum across lanes, and keys and values are broadcast from where they lie, with no packing. Only the queries and the
result are transposed. The keys come in blocks, and what has been summed is rescaled whenever the maximum rises.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, math, multiply_add
from tensorkiln.library import attention as online_softmax
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, Tile
from tensorkiln.library.cpu.partition import Span, blocks, share_out
from tensorkiln.library.cpu.transpose import copy_transposed
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, Store, row_major
from tensorkiln.sizes import Index, Size, ceil_divide
from tensorkiln.targets import Target

_BLOCK_KEYS = 128
#: With no more queries than this, as when decoding, lanes are better spent on the depth.
_FEW_QUERIES = 2


def plan_attention(node: Node, target: Target) -> Plan | None:
    attention, (queries, keys, values, *extras) = node.operator, node.inputs
    assert isinstance(attention, ops.Attention)
    if queries.dtype.computed is not FLOAT32:
        return None
    *batches, length, depth = queries.shape
    pair_work = 2 * (depth + values.shape[-1])
    lanes = target.vector_bytes // 4
    wide = Tile(FLOAT32, lanes, 8, 2) if target.vector_registers >= 32 else Tile(FLOAT32, lanes, 4, 3)
    slim = Tile(FLOAT32, lanes, 8, 1)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Source) -> None:
        store = epilogue(row_major(queries.rank))
        work = keys.shape[-2] * (pair_work // 4 + 16) * sizes.minimum(length, wide.columns)
        for *batch, block in share_out(k, (*batches, ceil_divide(length, wide.columns)), work):
            head = _Head(k, attention, tuple(batch), store, sources[0], sources[1], sources[2], sources[3:])
            span = Span.of(block, wide.columns, length)
            _fetch_next_head(k, sources[1:3], tuple(batch), block, ceil_divide(length, wide.columns))
            is_few, is_slim = sizes.at_most(span.count, _FEW_QUERIES), sizes.at_most(span.count, slim.columns)
            for condition, tile in ((is_few, None), (is_slim * (1 - is_few), slim), (1 - is_slim, wide)):
                if condition != 0:
                    with k.when(condition), k.confined():
                        head.attend_in_blocks(tile, span) if tile else head.attend_one_by_one(span)

    reads = [
        Read(queries, is_once=True),
        *(Read(ops.cast(x, FLOAT32), order=row_major(x.rank), dense_axes=1) for x in (keys, values)),
        *(Read(extra, is_once=True) for extra in extras),
    ]
    return Plan("attention", reads, build, sizes.product(batches) * length * keys.shape[-2] * pair_work)


def _fetch_next_head(k: KernelBuilder, operands: Sequence[Source], batch: Index, part: Size, parts: Size) -> None:
    """This task's share. Another core wrote much of it, in rows too far apart for the hardware to foresee."""
    for x in operands if batch else ():
        rows = Span.of(part, ceil_divide(x.shape[-2], sizes.maximum(parts, 1)), x.shape[-2])
        following = sizes.minimum(batch[-1] + 1, x.shape[-3] - 1)
        for row in k.loop(rows.count):
            start = x.pointer((*batch[:-1], following, rows.start + row, 0))
            for line in k.loop(ceil_divide(x.shape[-1] * FLOAT32.itemsize, CACHE_LINE)):
                start.prefetch(line * (CACHE_LINE // FLOAT32.itemsize), level=2)


@dataclass
class _Head:
    k: KernelBuilder
    attention: ops.Attention
    batch: Index
    store: Store
    queries: Source
    keys: Source
    values: Source
    extras: Sequence[Source]

    def attend_in_blocks(self, tile: Tile, span: Span) -> None:
        k, batch, width = self.k, self.batch, tile.columns
        (key_count, depth), value_depth = self.keys.shape[-2:], self.values.shape[-1]
        queries, scores = k.scratch(FLOAT32, depth * width), k.scratch(FLOAT32, _BLOCK_KEYS * width)
        sums = k.scratch(FLOAT32, value_depth * width)
        starts = range(0, width, tile.lanes)

        def query(number: Size) -> Size:
            return k.let(span.start + number, below=self.queries.shape[-2])

        with k.when(sizes.less(span.count, width)):
            self._clear(queries, depth * width)
        self._clear(sums, value_depth * width)
        self._lay_across(queries, width, span.count, depth, lambda number, at: self.queries[*batch, query(number), at])
        tops = [k.variable(FLOAT32.lowest, FLOAT32, lanes=tile.lanes) for _ in starts]
        totals = [k.variable(0, FLOAT32, lanes=tile.lanes) for _ in starts]

        for block in blocks(k, key_count, _BLOCK_KEYS):

            def key(number: Size, block: Span = block) -> Size:
                return k.let(block.start + number, below=key_count)

            for part, first in _cover(k, tile, block.count):
                products = part.zeros(k)
                for at in k.loop(depth):
                    part.step(
                        products,
                        lambda row: self.keys[*batch, block.start + first + row, at],
                        lambda vector: queries.load(at * width + starts[vector], tile.lanes),
                    )
                for row, vector in part.cells():
                    scores.store((first + row) * width + starts[vector], products[row][vector].get())

            extras = [self._stage(extra, tile, span.count, block.count, query, key) for extra in self.extras]
            old_tops = [top.get() for top in tops]
            for number in k.loop(block.count):
                for start, top in zip(starts, tops, strict=True):
                    score = scores.load(number * width + start, tile.lanes)
                    score = online_softmax.modified(self.attention, score, [extra(number, start) for extra in extras])
                    scores.store(number * width + start, score)
                    top.set(greater(score, top.get()))

            shifts = [online_softmax.shift_for(top.get()) for top in tops]
            decays = [math.exp_nonpositive(old - shift) for old, shift in zip(old_tops, shifts, strict=True)]
            for total, decay in zip(totals, decays, strict=True):
                total.set(total.get() * decay)
            for number in k.loop(block.count):
                for start, total, shift in zip(starts, totals, shifts, strict=True):
                    weight = math.exp_nonpositive(scores.load(number * width + start, tile.lanes) - shift)
                    scores.store(number * width + start, weight)
                    total.set(total.get() + weight)

            for part, first in _partition(k, tile, value_depth):
                products = part.zeros(k)
                for number in k.loop(block.count):
                    part.step(
                        products,
                        lambda row: self.values[*batch, block.start + number, first + row],
                        lambda vector: scores.load(number * width + starts[vector], tile.lanes),
                    )
                for row, vector in part.cells():
                    cell = (first + row) * width + starts[vector]
                    sums.store(
                        cell, multiply_add(sums.load(cell, tile.lanes), decays[vector], products[row][vector].get())
                    )

        scales = k.scratch(FLOAT32, width)
        for start, total in zip(starts, totals, strict=True):
            scales.store(start, online_softmax.reciprocal(self.attention, total.get(), self.keys.shape[-2]))
        copy_transposed(
            k,
            value_depth,
            span.count,
            lambda at, number: online_softmax.scaled(self.attention, sums[at * width + number], scales[number]),
            lambda at, number, value: self.store((*batch, query(number), at), value),
        )

    def attend_one_by_one(self, span: Span) -> None:
        k, batch = self.k, self.batch
        (key_count, depth), value_depth = self.keys.shape[-2:], self.values.shape[-1]
        held, scores = k.scratch(FLOAT32, depth), k.scratch(FLOAT32, key_count)

        def fold(extent: Size, start: float, combine: Callable[..., Value], term: Callable[[Size], Value]) -> Value:
            result = k.variable(start, FLOAT32, lanes=k.lanes_for(extent))
            for at in k.vectors(extent):
                result.set(combine(term(at), result.get()))
            return fold_lanes(result.get(), combine)

        def rewrite(key: Size, value: Value) -> Value:
            scores[key] = value
            return value

        for number in k.loop(span.count):
            query = k.let(span.start + number, below=self.queries.shape[-2])
            for at in k.vectors(depth):
                held[at] = self.queries[*batch, query, at]
            for key in k.loop(key_count):
                scores[key] = fold(depth, 0, operator.add, lambda at: held[at] * self.keys[*batch, key, at])

            def modified(key: Size) -> Value:
                return rewrite(
                    key,
                    online_softmax.modified(
                        self.attention, scores[key], [extra[*batch, query, key] for extra in self.extras]
                    ),
                )

            shift = online_softmax.shift_for(fold(key_count, FLOAT32.lowest, greater, modified))
            total = fold(
                key_count, 0, operator.add, lambda key: rewrite(key, math.exp_nonpositive(scores[key] - shift))
            )
            lanes = next((n * k.width for n in (4, 2) if value_depth % (n * k.width) == 0), k.width)
            for at in k.vectors(value_depth, lanes=lanes):
                result = k.variable(0, FLOAT32)
                for key in k.loop(key_count):
                    result.set(multiply_add(scores[key], self.values[*batch, key, at], result.get()))
                self.store(
                    (*batch, query, at),
                    online_softmax.scaled(
                        self.attention,
                        result.get(),
                        online_softmax.reciprocal(self.attention, total, self.keys.shape[-2]),
                    ),
                )

    def _stage(
        self, extra: Source, tile: Tile, queries: Size, keys: Size, query: Callable[..., Size], key: Callable[..., Size]
    ) -> Callable[[Size, int], Value]:
        """Ready an operand of the score steps for a block. Gives its value by key and by a vector's first query."""
        if not extra.depends_on(len(self.batch)):
            return lambda number, start: extra[*self.batch, 0, key(number)]
        staged = self.k.scratch(FLOAT32, _BLOCK_KEYS * tile.columns)
        self._lay_across(
            staged, tile.columns, queries, keys, lambda q, n: extra[*self.batch, query(q), key(n)].to(FLOAT32)
        )
        return lambda number, start: staged.load(number * tile.columns + start, tile.lanes).to(extra.dtype.computed)

    def _lay_across(self, out: Pointer, width: int, queries: Size, count: Size, load: Callable[..., Value]) -> None:
        """`out[at, query] = load(query, at)`."""
        copy_transposed(
            self.k, queries, count, load, lambda query, at, value: out.__setitem__(at * width + query, value)
        )

    def _clear(self, memory: Pointer, count: Size) -> None:
        for position in self.k.vectors(count):
            memory[position] = 0


def _cover(k: KernelBuilder, tile: Tile, extent: Size) -> Iterator[tuple[Tile, Size]]:
    """Tiles with their first rows, for work that may be repeated: the last steps back rather than run over the end."""
    is_short = sizes.less(extent, tile.rows)
    for number in k.loop((1 - is_short) * ceil_divide(extent, tile.rows)):
        yield tile, sizes.minimum(number * tile.rows, extent - tile.rows)
    for row in k.loop(is_short * extent):
        yield replace(tile, rows=1), row


def _partition(k: KernelBuilder, tile: Tile, extent: Size) -> Iterator[tuple[Tile, Size]]:
    """Tiles with their first rows, which take each row once."""
    for number in k.loop(extent // tile.rows):
        yield tile, number * tile.rows
    for row in k.loop(extent % tile.rows):
        yield replace(tile, rows=1), extent // tile.rows * tile.rows + row

"""Flash attention on CPUs (Dao et al., "FlashAttention", NeurIPS 2022): only one block of scores exists at a time.

A task takes a block of queries, one in each lane, so it works on the transposed scores. Then the online softmax needs
no sum across lanes. Decoding, which has too few queries to fill the lanes, takes them one by one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16, FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import THREADS, KernelBuilder, Pointer, Value, fold_lanes, greater, math, multiply_add
from tensorkiln.library import online_softmax
from tensorkiln.library.cpu.attention_products import (
    BLOCK_KEYS,
    SPARE_ROWS,
    Bfloat16Values,
    Int16Values,
    Keys,
    PackedKeys,
    Values,
)
from tensorkiln.library.cpu.gemm.microkernels import (
    CACHE_LINE,
    MULTIPLY_ADD,
    Microkernel,
    RegisterTile,
    microkernel_of,
)
from tensorkiln.library.cpu.gemm.operands import label
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, copy_transposed, parallel_for, unrolled_lanes
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, Store, row_major
from tensorkiln.sizes import Index, Size, ceil_divide
from tensorkiln.targets import Target

#: A task that packs its keys takes up to this many blocks of queries.
_MAX_RUN = 16
#: With no more queries than this, as when decoding, lanes are better spent on the depth.
_FEW_QUERIES = 2

#: From a number within a block to the number of that query or key.
_Number = Callable[[Size], Size]


def plan_attention(node: Node, target: Target) -> Plan | None:
    attention, (queries, keys, values, *extras) = node.operator, node.inputs
    assert isinstance(attention, ops.Attention)
    if queries.dtype.computed is not FLOAT32:
        return None
    *batches, length, depth = queries.shape
    pair_work = 2 * (depth + values.shape[-1])
    lanes = target.vector_bytes // 4
    microkernel = microkernel_of(node, target)
    rows, vectors = (8, 2) if target.vector_registers >= 32 else (4, 3) if microkernel is MULTIPLY_ADD else (6, 2)
    wide, slim = RegisterTile(FLOAT32, lanes, rows, vectors), RegisterTile(FLOAT32, lanes, 8, 1)
    query_blocks = ceil_divide(length, wide.columns)
    run: Size = 1
    if microkernel is not MULTIPLY_ADD:
        groups = ceil_divide(4 * THREADS.size, sizes.maximum(sizes.product(batches), 1))
        run = sizes.maximum(ceil_divide(query_blocks, sizes.maximum(groups, ceil_divide(query_blocks, _MAX_RUN), 1)), 1)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store, tasks = epilogue(row_major(queries.rank)), ceil_divide(query_blocks, run)
        work = keys.shape[-2] * (pair_work // 4 + 16) * sizes.minimum(length, run * wide.columns)
        with microkernel.configured(k):
            for *batch, number in parallel_for(k, (*batches, tasks), work):
                head = _Head(k, attention, tuple(batch), store, sources[0], sources[1], sources[2], sources[3:])
                chunk = Chunk.of(number, run * wide.columns, length)
                if microkernel is MULTIPLY_ADD:
                    _prefetch_next_head(k, sources[1:3], tuple(batch), number, tasks)
                # So few queries would not pay for packing. The choice must not depend on how the tasks are cut.
                count = chunk.count if microkernel is MULTIPLY_ADD else length
                is_few, is_slim = sizes.at_most(count, _FEW_QUERIES), sizes.at_most(count, slim.columns)
                for condition, attend in (
                    (is_few, partial(head.decode, chunk)),
                    (is_slim * (1 - is_few), partial(head.attend, MULTIPLY_ADD, chunk, slim)),
                    (1 - is_slim, partial(head.attend, microkernel, chunk, wide, slim)),
                ):
                    if condition != 0:
                        with k.when(condition), k.confined():
                            attend()

    reads = [
        Read(queries, is_once=True),
        *(Read(ops.cast(x, FLOAT32), order=row_major(x.rank), dense_axes=1) for x in (keys, values)),
        *(Read(extra, is_once=True) for extra in extras),
    ]
    return Plan(
        label(microkernel, "attention"), reads, build, sizes.product(batches) * length * keys.shape[-2] * pair_work
    )


def _prefetch_next_head(k: KernelBuilder, operands: Sequence[Accessor], batch: Index, block: Size, count: Size) -> None:
    """Prefetch this task's share. Another core wrote much of it, in rows too far apart for the hardware to foresee."""
    for x in operands if batch else ():
        rows = Chunk.of(block, ceil_divide(x.shape[-2], sizes.maximum(count, 1)), x.shape[-2])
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
    queries: Accessor
    keys: Accessor
    values: Accessor
    extras: Sequence[Accessor]

    def attend(self, microkernel: Microkernel, chunk: Chunk, *tiles: RegisterTile) -> None:
        """In 16 bits, these queries may be several blocks. One that is narrow enough takes the last of the tiles."""
        k, batch = self.k, self.batch
        if microkernel is MULTIPLY_ADD:
            self._flash_attention(tiles[0], chunk, Keys(k, self.keys, batch), Values(k, self.values, batch))
            return
        keys = PackedKeys(k, self.keys, batch, microkernel)
        values = (Bfloat16Values if microkernel.right is BFLOAT16 else Int16Values)(k, self.values, batch, microkernel)
        for block in blocks(k, chunk.count, tiles[0].columns):
            is_slim = sizes.at_most(block.count, tiles[-1].columns)
            for condition, tile in ((1 - is_slim, tiles[0]), (is_slim, tiles[-1])):
                with k.when(condition), k.confined():
                    self._flash_attention(tile, Chunk(chunk.start + block.start, block.count), keys, values)

    def _flash_attention(self, tile: RegisterTile, chunk: Chunk, keys: Keys, values: Values) -> None:
        k, batch, width = self.k, self.batch, tile.columns
        (key_count, depth), value_depth = self.keys.shape[-2:], self.values.shape[-1]
        queries, scores = k.scratch(FLOAT32, depth * width), k.scratch(FLOAT32, (BLOCK_KEYS + SPARE_ROWS) * width)
        sums = k.scratch(FLOAT32, (value_depth + SPARE_ROWS) * width)
        starts = range(0, width, tile.lanes)

        def query(number: Size) -> Size:
            return k.let(chunk.start + number, below=self.queries.shape[-2])

        with k.when(sizes.less(chunk.count, width)):
            clear(k, queries, depth * width)
        clear(k, sums, value_depth * width)
        _pack_transposed(k, queries, width, chunk.count, depth, lambda n, at: self.queries[*batch, query(n), at])
        multiply_keys = keys.scorer(tile, queries)
        maxima = [k.variable(FLOAT32.lowest, FLOAT32, lanes=tile.lanes) for _ in starts]
        totals = [k.variable(0, FLOAT32, lanes=tile.lanes) for _ in starts]

        for block in blocks(k, key_count, BLOCK_KEYS):

            def key(number: Size, block: Chunk = block) -> Size:
                return k.let(block.start + number, below=key_count)

            product = multiply_keys(block, scores)

            # Online softmax: raise the running maxima, and rescale the running sums to match.
            extras = [self._stage(extra, tile, chunk.count, block.count, query, key) for extra in self.extras]
            old_maxima = [row_max.get() for row_max in maxima]
            for number in k.loop(block.count):
                for vector, (start, row_max) in enumerate(zip(starts, maxima, strict=True)):
                    operands = [extra(number, start) for extra in extras]
                    score = online_softmax.modify_score(self.attention, product(number, vector), operands)
                    scores.store(number * width + start, score)
                    row_max.set(greater(score, row_max.get()))

            shifts = [online_softmax.shift_for(row_max.get()) for row_max in maxima]
            rescales = [math.exp_nonpositive(old - shift) for old, shift in zip(old_maxima, shifts, strict=True)]
            for total, rescale in zip(totals, rescales, strict=True):
                total.set(total.get() * rescale)

            def weight(number: Size, vector: int, shifts: list[Value] = shifts) -> Value:
                result = math.exp_nonpositive(scores.load(number * width + starts[vector], tile.lanes) - shifts[vector])
                totals[vector].set(totals[vector].get() + result)
                return result

            values.accumulate(tile, block, weight, scores, sums, rescales)

        scales = k.scratch(FLOAT32, width)
        for start, total in zip(starts, totals, strict=True):
            scales.store(start, online_softmax.reciprocal(self.attention, total.get(), self.keys.shape[-2]))
        copy_transposed(
            k,
            value_depth,
            chunk.count,
            lambda at, number: online_softmax.normalize(self.attention, sums[at * width + number], scales[number]),
            lambda at, number, value: self.store((*batch, query(number), at), value),
        )

    def decode(self, chunk: Chunk) -> None:
        k, batch = self.k, self.batch
        (key_count, depth), value_depth = self.keys.shape[-2:], self.values.shape[-1]
        query_row, scores = k.scratch(FLOAT32, depth), k.scratch(FLOAT32, key_count)

        def fold(extent: Size, start: float, combine: Callable[..., Value], term: Callable[[Size], Value]) -> Value:
            result = k.variable(start, FLOAT32, lanes=k.lanes_for(extent))
            for at in k.vectors(extent):
                result.set(combine(term(at), result.get()))
            return fold_lanes(result.get(), combine)

        def rewrite(key: Size, value: Value) -> Value:
            scores[key] = value
            return value

        for number in k.loop(chunk.count):
            query = k.let(chunk.start + number, below=self.queries.shape[-2])
            for at in k.vectors(depth):
                query_row[at] = self.queries[*batch, query, at]
            for key in k.loop(key_count):
                scores[key] = fold(depth, 0, operator.add, lambda at: query_row[at] * self.keys[*batch, key, at])

            def modified_score(key: Size) -> Value:
                score, extras = scores[key], [extra[*batch, query, key] for extra in self.extras]
                return rewrite(key, online_softmax.modify_score(self.attention, score, extras))

            def weight(key: Size) -> Value:
                return rewrite(key, math.exp_nonpositive(scores[key] - shift))

            shift = online_softmax.shift_for(fold(key_count, FLOAT32.lowest, greater, modified_score))
            total = fold(key_count, 0, operator.add, weight)
            for at in k.vectors(value_depth, lanes=unrolled_lanes(k, value_depth)):
                result = k.variable(0, FLOAT32)
                for key in k.loop(key_count):
                    result.set(multiply_add(scores[key], self.values[*batch, key, at], result.get()))
                weighted, reciprocal = result.get(), online_softmax.reciprocal(self.attention, total, key_count)
                self.store((*batch, query, at), online_softmax.normalize(self.attention, weighted, reciprocal))

    def _stage(
        self, extra: Accessor, tile: RegisterTile, queries: Size, keys: Size, query: _Number, key: _Number
    ) -> Callable[[Size, int], Value]:
        """Ready an operand of the score steps for a block. Gives its value by key and by a vector's first query."""
        if not extra.depends_on(len(self.batch)):
            return lambda number, start: extra[*self.batch, 0, key(number)]
        k, width = self.k, tile.columns
        staged = k.scratch(FLOAT32, BLOCK_KEYS * width)
        _pack_transposed(k, staged, width, queries, keys, lambda q, n: extra[*self.batch, query(q), key(n)].to(FLOAT32))
        return lambda number, start: staged.load(number * width + start, tile.lanes).to(extra.dtype.computed)


def _pack_transposed(
    k: KernelBuilder, out: Pointer, width: int, rows: Size, count: Size, load: Callable[..., Value]
) -> None:
    """`out[at, row] = load(row, at)`, where the rows of `out` are `width` long."""
    copy_transposed(k, rows, count, load, lambda row, at, value: out.__setitem__(at * width + row, value))

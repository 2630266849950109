"""Attention that holds one block of scores at a time, in local memory.

A work-group takes a block of queries. For each block of keys it makes the scores as one product, turns them into
weights, and adds a second product to its sums, which it rescales whenever a query's maximum has risen. Both products
are those of `feeding`, so every matrix unit serves.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, UINT8
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, math, where
from tensorkiln.library import attention as online_softmax
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.loops import SUMS_PADDING, band_rows, results, spill
from tensorkiln.library.gpu.gemm.mma import Mma, PlainMma, Tile
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of
from tensorkiln.library.normalization import Combine
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, Store, innermost, row_major
from tensorkiln.sizes import Index, Size, ceil_divide, guess
from tensorkiln.targets import Gpu, Target

_KEYS = 64
_PITCH = _KEYS + SUMS_PADDING
#: The queries that a group may take, and the fewest bytes of local memory that each choice calls for.
_QUERIES = {64: 32 * 1024, 32: 20 * 1024, 16: 0}


def plan_attention(node: Node, target: Target) -> Plan | None:
    attention, (queries, keys, values, *extras), gpu = node.operator, node.inputs, gpu_of(target)
    assert isinstance(attention, ops.Attention)
    if queries.dtype.computed is not FLOAT32 or gpu.most_items < GROUP_ITEMS:
        return None
    *batches, length, depth = queries.shape
    # Wider values are shared between groups, each of which makes the scores for itself.
    width = 128 if guess(values.shape[-1]) > 64 and tiling.has_many_registers(gpu) else 64
    bands = ceil_divide(values.shape[-1], width)
    height = _queries_in_a_group(gpu, guess(sizes.product(batches) * bands), guess(length))

    def build(k: KernelBuilder, epilogue: Epilogue, asked: Source, held: Source, given: Source, *more: Source) -> None:
        unit = tiling.multiplier_for(gpu, is_half=all(source.storage is FLOAT16 for source in (asked, held, given)))
        *batch, block, band = k.parallel(*batches, ceil_divide(length, height), bands)
        head = _Head(k, k.items(GROUP_ITEMS), attention, tuple(batch), block * height, asked, held, given, more)
        head.attend(unit, Tile(height, width, _KEYS, GROUP_ITEMS, 1), band * width, epilogue(row_major(queries.rank)))

    reads = [Read(queries), Read(keys), Read(values), *(Read(extra, is_once=True) for extra in extras)]
    pairs = sizes.product(batches) * length * keys.shape[-2]
    return Plan("attention", reads, build, 2 * pairs * (depth + values.shape[-1]))


def _queries_in_a_group(gpu: Gpu, heads: int, length: int) -> int:
    """As many as still give every core work."""
    most = 64 if tiling.has_many_registers(gpu) else 32
    fitting = [count for count, nbytes in _QUERIES.items() if nbytes <= gpu.local_bytes and count <= most]
    return next((n for n in fitting if n < 2 * length and heads * -(-length // n) >= 2 * cores_of(gpu)), fitting[-1])


@dataclass
class _Head:
    k: KernelBuilder
    item: Size
    attention: ops.Attention
    batch: Index
    first_query: Size
    queries: Source
    keys: Source
    values: Source
    extras: Sequence[Source]

    def attend(self, unit: type[Mma], tile: Tile, first_column: Size, store: Store) -> None:
        k, item, key_count = self.k, self.item, self.keys.shape[-2]
        # A query's team turns its scores into weights. Each member keeps the total of its own.
        members = tile.items // tile.rows
        scores, pool, factors = (k.local(FLOAT32, count) for count in (tile.rows * _PITCH, tile.items, tile.rows))
        room = gpu_of(k.target).local_bytes - 4 * (tile.rows * (_PITCH + 1) + tile.items)
        scoring, mixing = self._multipliers(unit, tile, room)
        memory = k.local(UINT8, max(scoring.nbytes, mixing.nbytes))
        row, top, total = item // members, k.variable(FLOAT32.lowest, FLOAT32), k.variable(0, FLOAT32)

        def pooled(own: Value, combine: Combine) -> Value:
            pool[item] = own
            k.barrier()
            return functools.reduce(combine, [pool[row * members + member] for member in range(members)])

        mixing.start(k, item)
        for block in k.loop(ceil_divide(key_count, _KEYS), unroll=1):
            scoring.start(k, item)
            blocks = ceil_divide(self.keys.shape[-1], scoring.tile.depth)
            operands = self._rows_of(self.queries), self._rows_of(self.keys)
            accumulate(k, item, scoring, memory, operands, (self.first_query, block * _KEYS), (0, blocks))
            spill(k, scoring, scores, 0, tile.rows)

            firsts = [(turn * members + item % members) * 4 for turn in range(_KEYS // members // 4)]
            own = [self._modified(scores.load(row * _PITCH + first, 4), row, block * _KEYS + first) for first in firsts]
            old_top = top.get()
            top.set(greater(pooled(fold_lanes(_greatest(own), greater), greater), old_top))
            shift = online_softmax.shift_for(top.get())
            weights = [math.exp_nonpositive(score - shift) for score in own]
            for first, weight in zip(firsts, weights, strict=True):
                scores.store(row * _PITCH + first, weight)
            decay = math.exp_nonpositive(old_top - shift)
            total.set(total.get() * decay + fold_lanes(functools.reduce(operator.add, weights), operator.add))
            with k.when(sizes.less(item % members, 1)):
                factors[row] = decay
            k.barrier()

            for cell in mixing.cells:
                cell.sums.set(cell.sums.get() * factors[cell.row])
            operands = self._weights_and_values(scores, tile.rows, block * _KEYS)
            accumulate(k, item, mixing, memory, operands, (0, first_column), (0, _KEYS // mixing.tile.depth))

        reciprocal = online_softmax.reciprocal(self.attention, pooled(total.get(), operator.add), key_count)
        with k.when(sizes.less(item % members, 1)):
            factors[row] = reciprocal
        band, shapes = band_rows(tile, 4 * tile.rows * _PITCH), (self.queries.shape[-2:-1], self.values.shape[-1:])
        for own_row, query, column, sums in results(
            k, item, mixing, scores, band, (self.first_query, first_column), shapes
        ):
            store((*self.batch, *query, *column), online_softmax.scaled(self.attention, sums, factors[own_row]))

    def _multipliers(self, unit: type[Mma], tile: Tile, room: int) -> tuple[Mma, Mma]:
        """For the scores, and for the sums. Blocks end in zeros where they overhang the depth, so few should."""
        depth, steps = guess(self.keys.shape[-1]), (32, 16, 8) if unit is PlainMma else (64, 32)
        step = min(steps, key=lambda step: -depth % step)
        scoring, mixing = (tiling.fitted(unit, each, room) for each in (tile._replace(columns=_KEYS, depth=step), tile))
        queries, keys, values = map(self._is_along_depth, (self.queries, self.keys, self.values))
        return unit(scoring, FLOAT32, (queries, keys)), unit(mixing, FLOAT32, (True, not values))

    def _is_along_depth(self, x: Source) -> bool:
        return innermost(x.order, x.shape) != len(self.batch)

    def _rows_of(self, x: Source) -> Matrix:
        def locate(row: Index, step: Index) -> tuple[Pointer, Size]:
            return x.pointer((*self.batch, *row, *step)), 1

        return Matrix(x.shape[-2:-1], x.shape[-1:], locate, x.storage, self._is_along_depth(x))

    def _weights_and_values(self, weights: Pointer, rows: int, first_key: Size) -> tuple[Matrix, Matrix]:
        values = self.values
        key_count, columns = values.shape[-2:]

        def value(column: Index, step: Index) -> tuple[Pointer, Size]:
            key = first_key + step[0]
            return values.pointer((*self.batch, key, *column)), sizes.less(key, key_count)

        return (
            Matrix((rows,), (_KEYS,), lambda row, step: (weights + row[0] * _PITCH + step[0], 1), FLOAT32, True),
            Matrix((columns,), (_KEYS,), value, values.storage, not self._is_along_depth(values)),
        )

    def _modified(self, scores: Value, row: Size, first_key: Size) -> Value:
        """Four scores after the model's steps. Those of keys past the end are minus infinity."""
        k, length, key_count = self.k, self.queries.shape[-2], self.keys.shape[-2]
        with k.vector(4) as lane:
            query = k.let(sizes.minimum(self.first_query + row, length - 1), below=length)
            key = k.let(sizes.minimum(first_key + lane, key_count - 1), below=key_count)
            scores = online_softmax.modified(
                self.attention, scores, [extra[*self.batch, query, key] for extra in self.extras]
            )
            is_real = sizes.less(first_key + lane, key_count)
            return scores if is_real == 1 else where(k.value(is_real, BOOL), scores, FLOAT32.lowest)


def _greatest(scores: Sequence[Value]) -> Value:
    """A NaN may slip past it, but not past the total."""
    return functools.reduce(greater, scores)

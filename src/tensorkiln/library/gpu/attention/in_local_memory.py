"""Flash attention on GPUs (Dao et al., "FlashAttention", NeurIPS 2022), with one block of scores in local memory.

A work-group takes a block of queries. For each block of keys, one GEMM makes the scores, online softmax turns them into
weights, and a second GEMM adds the weighted values to the rescaled sums. Both GEMMs are the main loop of `staging`, so
every MMA serves.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, UINT8
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, math
from tensorkiln.library import online_softmax
from tensorkiln.library.gpu.attention.head import Head
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.epilogue import SUMS_PADDING, results, slab_rows, spill
from tensorkiln.library.gpu.gemm.mma import FmaMma, GroupTile, Mma, MmaKind
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of
from tensorkiln.library.plan import Accessor, Epilogue, Store, row_major
from tensorkiln.library.reduction import Combine
from tensorkiln.sizes import Size, ceil_divide, guess
from tensorkiln.targets import Gpu

_KEYS = 64
_PITCH = _KEYS + SUMS_PADDING
#: The queries that a group may take, and the fewest bytes of local memory that each choice calls for.
_QUERIES = {64: 32 * 1024, 32: 20 * 1024, 16: 0}


def build(k: KernelBuilder, epilogue: Epilogue, attention: ops.Attention, kind: MmaKind, *sources: Accessor) -> None:
    (queries, keys, values, *extras), gpu = sources, gpu_of(k.target)
    *batches, length, _ = queries.shape
    # Wider values are shared between groups, each of which makes the scores for itself.
    width = 128 if guess(values.shape[-1]) > 64 and tiling.has_many_registers(gpu) else 64
    column_blocks = ceil_divide(values.shape[-1], width)
    height = _queries_in_a_group(gpu, guess(sizes.product(batches) * column_blocks), guess(length))
    *batch, block, column_block = k.parallel(*batches, ceil_divide(length, height), column_blocks)
    head = _Head(k, k.items(GROUP_ITEMS), attention, tuple(batch), block * height, queries, keys, values, extras)
    tile = GroupTile(height, width, _KEYS, GROUP_ITEMS, 1)
    head.flash_attention(kind, tile, column_block * width, epilogue(row_major(len(queries.shape))))


def _queries_in_a_group(gpu: Gpu, heads: int, length: int) -> int:
    """As many as still give every core work."""
    limit = 64 if tiling.has_many_registers(gpu) else 32
    fitting = [count for count, nbytes in _QUERIES.items() if nbytes <= gpu.local_bytes and count <= limit]
    return next((n for n in fitting if n < 2 * length and heads * -(-length // n) >= 2 * cores_of(gpu)), fitting[-1])


class _Head(Head):
    def flash_attention(self, kind: MmaKind, tile: GroupTile, first_column: Size, store: Store) -> None:
        k, item, key_count = self.k, self.item, self.keys.shape[-2]
        # Several work-items share each query's online softmax. Each keeps the running sum of its own scores.
        row_items = tile.items // tile.rows
        scores, exchange, factors = (k.local(FLOAT32, count) for count in (tile.rows * _PITCH, tile.items, tile.rows))
        nbytes = gpu_of(k.target).local_bytes - 4 * (tile.rows * (_PITCH + 1) + tile.items)
        qk, pv = self._mmas(kind, tile, nbytes)
        memory = k.local(UINT8, max(qk.nbytes, pv.nbytes))
        row, row_max, total = item // row_items, k.variable(FLOAT32.lowest, FLOAT32), k.variable(0, FLOAT32)

        def all_reduce(own: Value, combine: Combine) -> Value:
            exchange[item] = own
            k.barrier()
            return functools.reduce(combine, [exchange[row * row_items + other] for other in range(row_items)])

        pv.start(k, item)
        for block in k.loop(ceil_divide(key_count, _KEYS), unroll=1):
            qk.start(k, item)
            blocks = ceil_divide(self.keys.shape[-1], qk.tile.depth)
            operands = self.rows_of(self.queries), self.rows_of(self.keys)
            accumulate(k, item, qk, memory, operands, (self.first_query, block * _KEYS), (0, blocks))
            spill(k, qk, scores, 0, tile.rows)

            firsts = [(vector * row_items + item % row_items) * 4 for vector in range(_KEYS // row_items // 4)]
            own = [self.modify(scores.load(row * _PITCH + first, 4), row, block * _KEYS + first) for first in firsts]
            old_max = row_max.get()
            row_max.set(greater(all_reduce(fold_lanes(_greatest(own), greater), greater), old_max))
            shift = online_softmax.shift_for(row_max.get())
            weights = [math.exp_nonpositive(score - shift) for score in own]
            for first, weight in zip(firsts, weights, strict=True):
                scores.store(row * _PITCH + first, weight)
            rescale = math.exp_nonpositive(old_max - shift)
            total.set(total.get() * rescale + fold_lanes(functools.reduce(operator.add, weights), operator.add))
            with k.when(sizes.less(item % row_items, 1)):
                factors[row] = rescale
            k.barrier()

            for cell in pv.cells:
                cell.sums.set(cell.sums.get() * factors[cell.row])
            operands = _as_matrix(scores, tile.rows), self.block_of_values(block * _KEYS, _KEYS)
            accumulate(k, item, pv, memory, operands, (0, first_column), (0, _KEYS // pv.tile.depth))

        reciprocal = online_softmax.reciprocal(self.attention, all_reduce(total.get(), operator.add), key_count)
        with k.when(sizes.less(item % row_items, 1)):
            factors[row] = reciprocal
        slab, shapes = slab_rows(tile, 4 * tile.rows * _PITCH), (self.queries.shape[-2:-1], self.values.shape[-1:])
        for own_row, query, column, sums in results(
            k, item, pv, scores, slab, (self.first_query, first_column), shapes
        ):
            store((*self.batch, *query, *column), online_softmax.normalize(self.attention, sums, factors[own_row]))

    def _mmas(self, kind: MmaKind, tile: GroupTile, nbytes: int) -> tuple[Mma, Mma]:
        """For the scores, and for the sums. Blocks end in zeros where they overhang the depth, so few should."""
        depth, steps = guess(self.keys.shape[-1]), (32, 16, 8) if kind.mma is FmaMma else (64, 32)
        step = min(steps, key=lambda step: -depth % step)
        qk, pv = (tiling.fitted(kind, each, nbytes) for each in (tile._replace(columns=_KEYS, depth=step), tile))
        queries, keys, values = map(self.is_along_depth, (self.queries, self.keys, self.values))
        return kind(qk, (queries, keys)), kind(pv, (True, not values))


def _as_matrix(weights: Pointer, rows: int) -> Matrix:
    return Matrix((rows,), (_KEYS,), lambda row, step: (weights + row[0] * _PITCH + step[0], 1), FLOAT32, True)


def _greatest(scores: Sequence[Value]) -> Value:
    """A NaN may slip past it, but not past the total."""
    return functools.reduce(greater, scores)

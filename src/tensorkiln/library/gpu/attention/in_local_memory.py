"""Flash attention on GPUs (Dao et al., "FlashAttention", NeurIPS 2022), with one block of scores in local memory.

A work-group takes a block of queries. For each block of keys, one GEMM makes the scores, online softmax turns them into
weights, and a second GEMM adds the weighted values to the rescaled sums. Both GEMMs are the main loop of `staging`, so
every MMA serves.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, UINT8
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, math
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import Problem
from tensorkiln.library.gpu.attention.head import GpuHead
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.epilogue import SUMS_PADDING, results, slab_rows, spill
from tensorkiln.library.gpu.gemm.mma import FmaMma, GroupTile, Mma, MmaKind
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of
from tensorkiln.library.plan import Accessor, Epilogue
from tensorkiln.library.reduction import Combine
from tensorkiln.sizes import ceil_divide, guess
from tensorkiln.targets import Gpu

_KEYS = 64
_PITCH = _KEYS + SUMS_PADDING
#: The queries that a group may take, and the fewest bytes of local memory that each choice calls for.
_QUERIES = {64: 32 * 1024, 32: 20 * 1024, 16: 0}


def build(k: KernelBuilder, epilogue: Epilogue, problem: Problem, kind: MmaKind, sources: Sequence[Accessor]) -> None:
    gpu = gpu_of(k.target)
    # Wider values are shared between groups, each of which makes the scores for itself.
    width = 128 if guess(problem.value_depth) > 64 and tiling.has_many_registers(gpu) else 64
    parts = sizes.maximum(ceil_divide(problem.value_depth, width), 1)
    groups = guess(sizes.product(problem.heads) * problem.splits * parts)
    height = _queries_in_a_group(gpu, groups, guess(problem.row_count))
    _Head(k, problem, height, epilogue, sources, parts).attend(kind, GroupTile(height, width, _KEYS, GROUP_ITEMS, 1))


def _queries_in_a_group(gpu: Gpu, heads: int, length: int) -> int:
    """As many as still give every core work."""
    limit = 64 if tiling.has_many_registers(gpu) else 32
    fitting = [count for count, nbytes in _QUERIES.items() if nbytes <= gpu.local_bytes and count <= limit]
    return next((n for n in fitting if n < 2 * length and heads * -(-length // n) >= 2 * cores_of(gpu)), fitting[-1])


class _Head(GpuHead):
    def attend(self, kind: MmaKind, tile: GroupTile) -> None:
        k, item, first_column = self.k, self.item, self.part * tile.columns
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

        span, is_leader = self.own_span(_KEYS, scores), sizes.less(item % row_items, 1)
        pv.start(k, item)
        for block in k.loop(ceil_divide(span.count, _KEYS), unroll=1):
            first_key = span.start + block * _KEYS
            qk.start(k, item)
            blocks = ceil_divide(self.problem.depth, qk.tile.depth)
            operands = self.query_matrix(), self.key_matrix()
            accumulate(k, item, qk, memory, operands, (self.first_row, first_key), (0, blocks))
            spill(k, qk, scores, 0, tile.rows)

            firsts = [(vector * row_items + item % row_items) * 4 for vector in range(_KEYS // row_items // 4)]
            cells = [k.variable(scores.load(row * _PITCH + first, 4)) for first in firsts]
            for is_inner in self.cases(span, first_key, _KEYS):
                for first, each in zip(firsts, cells, strict=True):
                    each.set(self.scores(each.get(), row, first_key + first, is_inner=is_inner))
            own = [each.get() for each in cells]
            old_max = row_max.get()
            row_max.set(greater(all_reduce(fold_lanes(_greatest(own), greater), greater), old_max))
            shift = online_softmax.shift_for(row_max.get())
            weights = [math.exp_nonpositive(score - shift) for score in own]
            for first, weight in zip(firsts, weights, strict=True):
                scores.store(row * _PITCH + first, weight)
            rescale = math.exp_nonpositive(old_max - shift)
            total.set(total.get() * rescale + fold_lanes(functools.reduce(operator.add, weights), operator.add))
            with k.when(is_leader):
                factors[row] = rescale
            k.barrier()

            for cell in pv.cells:
                cell.sums.set(cell.sums.get() * factors[cell.row])
            operands = _as_matrix(scores, tile.rows), self.block_of_values(first_key, _KEYS, span)
            accumulate(k, item, pv, memory, operands, (0, first_column), (0, _KEYS // pv.tile.depth))

        row_total = all_reduce(total.get(), operator.add)
        with k.when(is_leader):
            factors[row] = self.reciprocal(row_total)
        self.store_row_statistics(row, is_leader, row_max.get(), row_total)
        slab, shapes = slab_rows(tile, 4 * tile.rows * _PITCH), (self.problem.rows, self.values.shape[-1:])
        for own_row, index, (column,), sums in results(
            k, item, pv, scores, slab, (self.first_row, first_column), shapes
        ):
            self.store(self.index_of(index), column, online_softmax.normalize(self.attention, sums, factors[own_row]))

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

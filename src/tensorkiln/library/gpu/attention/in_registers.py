"""FlashAttention-2 on NVIDIA's tensor cores (Dao, "FlashAttention-2", ICLR 2024).

Each warp has queries of its own, and keeps them, their scores and their sums in registers. The scores come out of one
product laid out just as the next takes its left operand. Only keys and values pass through local memory.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT32, UINT32
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value, fold_lanes
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import Problem
from tensorkiln.library.gpu.attention.head import GpuHead
from tensorkiln.library.gpu.gemm.epilogue import results, slab_rows
from tensorkiln.library.gpu.gemm.mma import Fragment, GroupTile, MmaKind, concatenate
from tensorkiln.library.gpu.gemm.staging import Stager
from tensorkiln.library.gpu.gemm.tensor_cores import NvidiaMma
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of, power_of_two
from tensorkiln.library.plan import Accessor, Epilogue
from tensorkiln.sizes import Size, ceil_divide, guess
from tensorkiln.targets import Gpu

#: Two stages of keys and values take this much.
_LOCAL_BYTES = 32 * 1024
#: The widest keys and values whose registers fit: beside 16 queries in a warp, and beside 32.
_MAX_WIDTH, _NARROW = 128, 64
_WARPS = GROUP_ITEMS // NvidiaMma.subgroup_size


def suits(gpu: Gpu, kind: MmaKind, problem: Problem) -> bool:
    fit = all(isinstance(width, int) and 0 < width <= _MAX_WIDTH for width in (problem.depth, problem.value_depth))
    return kind.mma is NvidiaMma and fit and gpu.local_bytes >= _LOCAL_BYTES


def build(k: KernelBuilder, epilogue: Epilogue, problem: Problem, kind: MmaKind, sources: Sequence[Accessor]) -> None:
    queries, keys, values, *_ = sources
    depth, width = (-(-guess(x.shape[-1]) // 16) * 16 for x in (keys, values))
    is_narrow = max(depth, width) <= _NARROW
    # Twice the queries halve the traffic of keys and values, if that leaves every core work.
    groups = guess(sizes.product(problem.heads)) * (guess(problem.row_count) // (32 * _WARPS))
    is_plentiful = groups >= 2 * cores_of(gpu_of(k.target))
    rows, block = 32 if is_narrow and is_plentiful else 16, 64 if is_narrow else 32

    head = _Head(k, problem, rows * _WARPS, epilogue, sources)
    # A swizzle needs a power of two. The instructions stop short of that.
    scores = GroupTile(rows * _WARPS, block, power_of_two(depth), GROUP_ITEMS)
    sums = scores._replace(columns=power_of_two(width), depth=block)
    qk = NvidiaMma(scores, kind.operand, (head.is_along_depth(queries), head.is_along_depth(keys)))
    pv = NvidiaMma(sums, kind.operand, (True, not head.is_along_depth(values)))
    qk.subgroup_tile, pv.subgroup_tile = (rows, block), (rows, width)
    head.attend(qk, pv, depth)


class _Head(GpuHead):
    def attend(self, qk: NvidiaMma, pv: NvidiaMma, depth: int) -> None:
        k, item, steps, keys = self.k, self.item, self.problem.depth, qk.tile.columns
        stage_size = qk.right.elements + pv.right.elements
        elements = stage_size + max(stage_size, qk.left.elements)
        memory = k.local(qk.operand, elements)
        span = self.own_span(keys, memory)
        blocks = ceil_divide(span.count, keys)

        def stage(block: Size) -> tuple[Pointer, Pointer]:
            start = (memory + block % 2 * stage_size).as_type(qk.operand)
            return start, start + qk.right.elements

        def fetch(block: Size) -> None:
            with k.when(sizes.less(block, blocks)):
                first, (for_keys, for_values) = span.start + block * keys, stage(block)
                Stager(k, item, qk, self.key_matrix(), qk.right, first, steps).fetch(0, for_keys)
                Stager(k, item, pv, self.block_of_values(first, keys, span), pv.right, 0, keys).fetch(0, for_values)

        def wait() -> None:
            k.call("close_copies")
            k.call("await_copies", k.value(0, INT32))
            k.barrier()

        # The queries borrow the second stage.
        borrowed = stage(1)[0]
        Stager(k, item, qk, self.query_matrix(), qk.left, self.first_row, steps).fetch(0, borrowed)
        fetch(0)
        wait()
        queries = {step: qk.fragments_of(k, item, 0, borrowed, step) for step in range(0, depth, 16)}
        pv.start(k, item)
        rows = {row: _Row(k, cells) for row, cells in pv.cells_by_row.items()}
        for block in k.loop(blocks, unroll=1):
            wait()
            fetch(block + 1)
            qk.start(k, item)
            for step, fragments in queries.items():
                qk.add(k, fragments + qk.fragments_of(k, item, 1, stage(block)[0], step))
            first = span.start + block * keys
            for is_inner in self.cases(span, first, keys):
                for cell in qk.cells:
                    cell.sums.set(self.scores(cell.sums.get(), cell.row, first + cell.column, is_inner=is_inner))
            for row, cells in qk.cells_by_row.items():
                for cell, weights in zip(cells, rows[row].weights([cell.sums.get() for cell in cells]), strict=True):
                    cell.sums.set(weights)
            # Four cells in a row are the fragment of 16 queries and 16 keys.
            packed = [k.call(f"pack_{qk.operand}", cell.sums.get(), result=Type(UINT32)) for cell in qk.cells]
            fragments = [concatenate(packed[first : first + 4]) for first in range(0, len(packed), 4)]
            for number, step in enumerate(range(0, keys, 16)):
                pv.add(k, fragments[number :: keys // 16] + pv.fragments_of(k, item, 1, stage(block)[1], step))

        for row, each in rows.items():
            each.finish(self, row)
        k.barrier()
        slab, shapes = slab_rows(pv.tile, 2 * elements), (self.problem.rows, self.values.shape[-1:])
        for _, index, (column,), sums in results(k, item, pv, memory, slab, (self.first_row, 0), shapes):
            self.store(self.index_of(index), column, sums)


class _Row:
    """The online softmax of one query. Four neighbouring work-items share it, each with the total of its own scores."""

    def __init__(self, k: KernelBuilder, sums: list[Fragment]) -> None:
        self._k, self._sums = k, [cell.sums for cell in sums]
        self._max, self._total = k.variable(FLOAT32.lowest, FLOAT32), k.variable(0, FLOAT32)

    def weights(self, scores: list[Value]) -> list[Value]:
        """Those of the next block of keys. The sums are rescaled to match."""
        old_max, own = self._max.get(), [score.lane(lane) for score in scores for lane in range(score.lanes)]
        self._max.set(self._all_reduce(functools.reduce(self._greater, own, old_max), self._greater))
        shift = online_softmax.shift_for(self._max.get())
        rescale, weights = self._exp(old_max - shift), [self._exp(score - shift) for score in scores]
        self._total.set(self._total.get() * rescale + fold_lanes(functools.reduce(operator.add, weights), operator.add))
        for each in self._sums:
            each.set(each.get() * rescale)
        return weights

    def finish(self, head: GpuHead, row: Size) -> None:
        total = self._all_reduce(self._total.get(), operator.add)
        head.store_row_statistics(row, sizes.less(head.item % 4, 1), self._max.get(), total)
        for each in self._sums:
            each.set(online_softmax.normalize(head.attention, each.get(), head.reciprocal(total).splat(2)))

    def _all_reduce(self, own: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for distance in (1, 2):
            own = combine(own, self._k.call("shuffle_xor", own, self._k.value(distance, INT32), result=own.type))
        return own

    def _greater(self, a: Value, b: Value) -> Value:
        """A NaN slips past it, but not past the total."""
        return self._k.call("fmax", a, b, result=a.type)

    def _exp(self, x: Value) -> Value:
        """By the hardware's approximation, whose error is far below the rounding of a weight to 16 bits."""
        powers = x * math.log2(math.e)
        return concatenate([self._k.call("fast_exp2", powers.lane(n), result=Type(FLOAT32)) for n in range(x.lanes)])

"""FlashAttention-2 on NVIDIA's tensor cores (Dao, "FlashAttention-2", ICLR 2024).

Each warp has queries of its own, and keeps them, their scores and their sums in registers. The scores come out of one
product laid out just as the next takes its left operand. Only keys and values pass through local memory.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32, UINT32
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value, fold_lanes
from tensorkiln.library import online_softmax
from tensorkiln.library.gpu.attention.head import Head
from tensorkiln.library.gpu.gemm.epilogue import results, slab_rows
from tensorkiln.library.gpu.gemm.mma import Fragment, GroupTile, MmaKind, concatenate
from tensorkiln.library.gpu.gemm.staging import Stager
from tensorkiln.library.gpu.gemm.tensor_cores import NvidiaMma
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of, power_of_two
from tensorkiln.library.plan import Accessor, Epilogue, Store, row_major
from tensorkiln.sizes import Size, ceil_divide, guess
from tensorkiln.targets import Gpu

#: Two stages of keys and values take this much.
_LOCAL_BYTES = 32 * 1024
#: The widest keys and values whose registers fit: beside 16 queries in a warp, and beside 32.
_MAX_WIDTH, _NARROW = 128, 64
_WARPS = GROUP_ITEMS // NvidiaMma.subgroup_size


def suits(gpu: Gpu, kind: MmaKind, keys: Accessor, values: Accessor) -> bool:
    fit = all(isinstance(width, int) and 0 < width <= _MAX_WIDTH for width in (keys.shape[-1], values.shape[-1]))
    return kind.mma is NvidiaMma and fit and keys.shape[-2] != 0 and gpu.local_bytes >= _LOCAL_BYTES


def build(k: KernelBuilder, epilogue: Epilogue, attention: ops.Attention, kind: MmaKind, *sources: Accessor) -> None:
    queries, keys, values, *extras = sources
    *batches, length, _ = queries.shape
    depth, width = (-(-guess(x.shape[-1]) // 16) * 16 for x in (keys, values))
    is_narrow = max(depth, width) <= _NARROW
    # Twice the queries halve the traffic of keys and values, if that leaves every core work.
    is_plentiful = guess(sizes.product(batches)) * (guess(length) // (32 * _WARPS)) >= 2 * cores_of(gpu_of(k.target))
    rows, block = 32 if is_narrow and is_plentiful else 16, 64 if is_narrow else 32

    *batch, down = k.parallel(*batches, ceil_divide(length, rows * _WARPS))
    head = _Head(k, k.items(GROUP_ITEMS), attention, tuple(batch), down * rows * _WARPS, queries, keys, values, extras)
    # A swizzle needs a power of two. The instructions stop short of that.
    scores = GroupTile(rows * _WARPS, block, power_of_two(depth), GROUP_ITEMS)
    sums = scores._replace(columns=power_of_two(width), depth=block)
    qk = NvidiaMma(scores, kind.operand, (head.is_along_depth(queries), head.is_along_depth(keys)))
    pv = NvidiaMma(sums, kind.operand, (True, not head.is_along_depth(values)))
    qk.subgroup_tile, pv.subgroup_tile = (rows, block), (rows, width)
    head.flash_attention(qk, pv, depth, epilogue(row_major(len(queries.shape))))


class _Head(Head):
    def flash_attention(self, qk: NvidiaMma, pv: NvidiaMma, depth: int, store: Store) -> None:
        k, item, (key_count, steps), keys = self.k, self.item, self.keys.shape[-2:], qk.tile.columns
        stage_size, blocks = qk.right.elements + pv.right.elements, ceil_divide(key_count, keys)
        elements = stage_size + max(stage_size, qk.left.elements)
        memory = k.local(qk.operand, elements)

        def stage(block: Size) -> tuple[Pointer, Pointer]:
            start = (memory + block % 2 * stage_size).as_type(qk.operand)
            return start, start + qk.right.elements

        def fetch(block: Size) -> None:
            with k.when(sizes.less(block, blocks)):
                first, (for_keys, for_values) = block * keys, stage(block)
                Stager(k, item, qk, self.rows_of(self.keys), qk.right, first, steps).fetch(0, for_keys)
                Stager(k, item, pv, self.block_of_values(first, keys), pv.right, 0, keys).fetch(0, for_values)

        def wait() -> None:
            k.call("close_copies")
            k.call("await_copies", k.value(0, INT32))
            k.barrier()

        # The queries borrow the second stage.
        borrowed = stage(1)[0]
        Stager(k, item, qk, self.rows_of(self.queries), qk.left, self.first_query, steps).fetch(0, borrowed)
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
            for row, cells in qk.cells_by_row.items():
                scores = [self.modify(cell.sums.get(), row, block * keys + cell.column) for cell in cells]
                for cell, weights in zip(cells, rows[row].weights(scores), strict=True):
                    cell.sums.set(weights)
            # Four cells in a row are the fragment of 16 queries and 16 keys.
            packed = [k.call(f"pack_{qk.operand}", cell.sums.get(), result=Type(UINT32)) for cell in qk.cells]
            fragments = [concatenate(packed[first : first + 4]) for first in range(0, len(packed), 4)]
            for number, step in enumerate(range(0, keys, 16)):
                pv.add(k, fragments[number :: keys // 16] + pv.fragments_of(k, item, 1, stage(block)[1], step))

        for each in rows.values():
            each.normalize(self.attention, key_count)
        k.barrier()
        slab, shapes = slab_rows(pv.tile, 2 * elements), (self.queries.shape[-2:-1], self.values.shape[-1:])
        for _, query, column, sums in results(k, item, pv, memory, slab, (self.first_query, 0), shapes):
            store((*self.batch, *query, *column), sums)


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

    def normalize(self, attention: ops.Attention, key_count: Size) -> None:
        reciprocal = online_softmax.reciprocal(attention, self._all_reduce(self._total.get(), operator.add), key_count)
        for each in self._sums:
            each.set(online_softmax.normalize(attention, each.get(), reciprocal.splat(2)))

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

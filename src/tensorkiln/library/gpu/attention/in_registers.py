"""FlashAttention-2 on NVIDIA's tensor cores (Dao, "FlashAttention-2", ICLR 2024), in 16 bits or in 3xTF32.

Each warp has rows of its own, and keeps their queries, their scores and their sums in registers. The scores come out of
one product laid out just as the next takes its left operand. Only keys and values pass through local memory.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT32, UINT32
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value, fold_lanes, shuffle
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import Problem
from tensorkiln.library.gpu.attention.head import GpuHead
from tensorkiln.library.gpu.attention.non_finite import recompute_non_finite
from tensorkiln.library.gpu.gemm.epilogue import results, slab_rows
from tensorkiln.library.gpu.gemm.mma import Fragment, GroupTile, MmaKind, Panel, concatenate
from tensorkiln.library.gpu.gemm.staging import Stager
from tensorkiln.library.gpu.gemm.tensor_cores import NvidiaMma, Tf32Mma
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of
from tensorkiln.library.plan import Accessor, Epilogue
from tensorkiln.sizes import Size, ceil_divide, guess
from tensorkiln.targets import Gpu

#: The most that two stages of keys and values take, and the same for the longer blocks of a warp with few rows.
_LOCAL_BYTES, _ROOMY_BYTES = 40 * 1024, 80 * 1024
#: How many of a work-item's registers may hold scores, queries and sums.
_MAX_HELD = 160
#: The longest keys and values whose registers fit beside 16 rows in a warp, in bytes.
_MAX_BYTES = 512
#: The longest that fit beside 32 rows, by their item size.
_MAX_TALL = {2: 128, 4: 32}
_WARPS = GROUP_ITEMS // NvidiaMma.subgroup_size
#: So many steps of the depth are loaded together.
_STEPS = 4
#: So many of 3xTF32's chains of instructions take turns.
_CHAINS = 4
#: What a block costs beside its keys, in keys; and how many keys are assumed where their number is dynamic.
_BLOCK_COST, _LIKELY_KEYS = 24, 1024
#: By so much may a score exceed its row's running maximum before a lazy row raises that. The weight still fits fp16.
_SLACK = 5


class _Tile(NamedTuple):
    warp_rows: int
    keys: int
    #: Of keys and of values, in whole instructions.
    depth: int
    width: int


def suits(gpu: Gpu, kind: MmaKind, problem: Problem) -> bool:
    most = _MAX_BYTES // kind.operand.itemsize
    fit = all(isinstance(length, int) and 0 < length <= most for length in (problem.depth, problem.value_depth))
    # With few rows, the smaller tiles of FMAs occupy more cores. And `recompute_non_finite` knows no statistics
    # and no dropout.
    groups = guess(sizes.product(problem.heads) * ceil_divide(problem.row_count, 16 * _WARPS))
    if kind.mma is Tf32Mma and (2 * groups < cores_of(gpu) or problem.has_statistics or problem.attention.dropout):
        return False
    return issubclass(kind.mma, NvidiaMma) and fit and gpu.local_bytes >= _LOCAL_BYTES


def _choose_tile(gpu: Gpu, kind: MmaKind, problem: Problem) -> _Tile:
    depth, width = (-(-guess(length) // 16) * 16 for length in (problem.depth, problem.value_depth))
    itemsize = kind.operand.itemsize
    # Twice the rows halve the traffic of keys and values, if that leaves every core work.
    groups = guess(sizes.product(problem.heads)) * (guess(problem.row_count) // (32 * _WARPS))
    is_tall = max(depth, width) <= _MAX_TALL[itemsize] and groups >= 2 * cores_of(gpu)
    count = problem.key_count if isinstance(problem.key_count, int) else _LIKELY_KEYS
    fitting = [keys for keys in (96, 64, 48, 32, 16) if 2 * keys * (depth + width) * itemsize <= _LOCAL_BYTES]
    # Longer blocks mean fewer waits, but under ranges more of their keys are masked.
    if itemsize == 2 and not is_tall:
        most = min(min(gpu.local_bytes, _ROOMY_BYTES) // (4 * (depth + width)), 2 * _MAX_HELD - depth // 2 - width)
        fitting += range(32, min(most, 64 if problem.attention.has_ranges else 128) + 1, 16)
    block = min(fitting, key=lambda keys: -(-count // keys) * (keys + _BLOCK_COST))
    return _Tile(32 if is_tall else 16, block, depth, width)


def build(k: KernelBuilder, epilogue: Epilogue, problem: Problem, kind: MmaKind, sources: Sequence[Accessor]) -> None:
    rows, keys, depth, width = _choose_tile(gpu_of(k.target), kind, problem)
    head = _Head(k, problem, rows * _WARPS, epilogue, sources)
    are_along_depth = list(map(head.is_along_depth, sources[:3]))
    qk = kind(GroupTile(head.height, keys, depth, GROUP_ITEMS), (are_along_depth[0], are_along_depth[1]))
    pv = kind(GroupTile(head.height, width, keys, GROUP_ITEMS), (True, not are_along_depth[2]))
    assert isinstance(qk, NvidiaMma) and isinstance(pv, NvidiaMma)
    qk.subgroup_tile, pv.subgroup_tile = (rows, keys), (rows, width)
    if isinstance(qk, Tf32Mma) and isinstance(pv, Tf32Mma):
        qk.interleaved = pv.interleaved = _CHAINS
    head.attend(qk, pv)


class _Head(GpuHead):
    def attend(self, qk: NvidiaMma, pv: NvidiaMma) -> None:
        k, item, depth, keys = self.k, self.item, self.problem.depth, qk.tile.columns
        # The queries borrow the second stage if they fit, and else both.
        stage_size = qk.right.elements + pv.right.elements
        borrows_both, elements = qk.left.elements > stage_size, max(2 * stage_size, qk.left.elements)
        memory = k.local(qk.operand, elements)

        def stage(number: Size) -> tuple[Pointer, Pointer]:
            start = (memory + number % 2 * stage_size).as_type(qk.operand)
            return start, start + qk.right.elements

        def fetch(number: Size) -> None:
            with k.when(sizes.less(number, blocks)):
                first, (for_keys, for_values) = span.start + number * keys, stage(number)
                Stager(k, item, qk, self.key_matrix(), qk.right, first, depth).fetch(0, for_keys)
                values = self.block_of_values(first, keys, span)
                Stager(k, item, pv, values, _value_panel(pv), 0, keys).fetch(0, for_values)

        def wait() -> None:
            k.call("close_copies")
            k.call("await_copies", k.value(0, INT32))
            k.barrier()

        borrowed = stage(0 if borrows_both else 1)[0]
        fetch_queries = Stager(k, item, qk, self.query_matrix(), qk.left, self.first_row, depth).fetch
        if not borrows_both:
            fetch_queries(0, borrowed)
        span = self.own_span(keys, memory)
        blocks = ceil_divide(span.count, keys)
        if borrows_both:
            fetch_queries(0, borrowed)
        else:
            fetch(0)
        wait()
        queries = [qk.fragments_of(k, item, 0, borrowed, step) for step in range(0, qk.tile.depth, qk.min_depth)]
        if borrows_both:
            k.barrier()
            fetch(0)
        pv.start(k, item)
        # A scale that is the only step can wait for the exponent, which is scaled anyway.
        scale = self.problem.scale
        # The branch of lazy rescaling pays only where a work-item has so many sums.
        is_lazy = len(pv.cells) > 40
        rows = {row: _Row(k, cells, scale or 1, is_lazy) for row, cells in pv.cells_by_row.items()}
        for number in k.loop(blocks, unroll=1):
            wait()
            fetch(number + 1)
            qk.start(k, item)
            self._multiply(qk, queries, stage(number)[0])
            first = span.start + number * keys
            for is_inner in self.cases(span, first, keys):
                for cell in qk.cells:
                    key, products = first + cell.column, cell.sums.get()
                    if scale:
                        cell.sums.set(products if is_inner else self.masked(products, cell.row, key))
                    else:
                        cell.sums.set(self.scores(products, cell.row, key, is_inner=is_inner))
            for row, cells in qk.cells_by_row.items():
                for cell, weights in zip(cells, rows[row].weights([cell.sums.get() for cell in cells]), strict=True):
                    cell.sums.set(self.after_dropout(weights, row, first + cell.column))
            self._multiply(pv, self._as_fragments(qk), stage(number)[1])

        for row, each in rows.items():
            each.finish(self, row, zeroes_nans=not pv.needs_finite_operands)
        k.barrier()
        slab = slab_rows(pv.tile, elements * qk.operand.itemsize)
        shapes = self.problem.rows, (self.problem.value_depth,)
        for _, line, (column,), sums in results(k, item, pv, memory, slab, (self.first_row, 0), shapes):
            index = self.index_of(line)
            self.store(
                index, column, recompute_non_finite(self, index, column, sums) if pv.needs_finite_operands else sums
            )

    def _multiply(self, mma: NvidiaMma, left: Sequence[list[Value]], right: Pointer) -> None:
        """`left` has the fragments of each step."""
        k, item = self.k, self.item
        for first in range(0, len(left), _STEPS):
            steps = range(first, min(first + _STEPS, len(left)))
            mma.add_steps(k, (left[n] + mma.fragments_of(k, item, 1, right, n * mma.min_depth) for n in steps))

    def _as_fragments(self, qk: NvidiaMma) -> list[list[Value]]:
        """The weights as a left operand, step by step. Two cells in a row have 16 rows and 8 keys."""
        cells, steps = [cell.sums.get() for cell in qk.cells], qk.tile.columns // qk.min_depth
        if qk.operand is FLOAT32:
            pairs = zip(cells[::2], cells[1::2], strict=True)
            fragments = [shuffle(upper, lower, (0, 2, 1, 3)).bitcast(UINT32) for upper, lower in pairs]
        else:
            packed = [self.k.call(f"pack_{qk.operand}", cell, result=Type(UINT32)) for cell in cells]
            fragments = [concatenate(packed[first : first + 4]) for first in range(0, len(packed), 4)]
        return [fragments[step::steps] for step in range(steps)]


def _value_panel(pv: NvidiaMma) -> Panel:
    """A work-item has the weights of two neighbouring keys, which TF32 takes to be 4 apart. Values move to match."""
    if pv.operand is not FLOAT32:
        return pv.right
    return pv.right._replace(offset=lambda line, key: pv.right.offset(line, key // 8 * 8 + key % 2 * 4 + key % 8 // 2))


class _Row:
    """The online softmax of one row. Four neighbouring work-items share it, each with the total of its own scores."""

    def __init__(self, k: KernelBuilder, sums: list[Fragment], scale: float, is_lazy: bool) -> None:
        """Its scores are yet to be multiplied by `scale`. A lazy row rescales its sums only when it must."""
        self._is_lazy = is_lazy
        self._k, self._sums, self._scale = k, [cell.sums for cell in sums], scale
        self._max, self._total = k.variable(FLOAT32.lowest, FLOAT32), k.variable(0, FLOAT32)

    def weights(self, scores: list[Value]) -> list[Value]:
        """Those of the next block of keys. The sums are rescaled to match."""
        old_max, own = self._max.get(), [score.lane(lane) for score in scores for lane in range(score.lanes)]
        new_max = self._all_reduce(functools.reduce(self._greater, own, old_max), self._greater)
        with self._k.when(new_max > old_max + _SLACK / self._scale) if self._is_lazy else nullcontext():
            self._max.set(new_max)
            rescale = self._exp(old_max - online_softmax.shift_for(new_max))
            for each in (self._total, *self._sums):
                each.set(each.get() * rescale)
        shift = online_softmax.shift_for(self._max.get())
        weights = [self._exp(score - shift) for score in scores]
        self._total.set(self._total.get() + fold_lanes(functools.reduce(operator.add, weights), operator.add))
        return weights

    def finish(self, head: GpuHead, row: Size, *, zeroes_nans: bool) -> None:
        total = self._all_reduce(self._total.get(), operator.add)
        head.store_row_statistics(row, sizes.less(head.item % 4, 1), self._max.get() * self._scale, total)
        reciprocal = head.reciprocal(total).splat(2)
        for each in self._sums:
            weighted = each.get()
            each.set(
                online_softmax.normalize(head.attention, weighted, reciprocal) if zeroes_nans else weighted * reciprocal
            )

    def _all_reduce(self, own: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for distance in (1, 2):
            own = combine(own, self._k.call("shuffle_xor", own, self._k.value(distance, INT32), result=own.type))
        return own

    def _greater(self, a: Value, b: Value) -> Value:
        """A NaN slips past it, but not past the total."""
        return self._k.call("fmax", a, b, result=a.type)

    def _exp(self, x: Value) -> Value:
        """By the hardware's approximation, which is within 2 ulp."""
        powers = x * (self._scale * math.log2(math.e))
        return concatenate([self._k.call("fast_exp2", powers.lane(n), result=Type(FLOAT32)) for n in range(x.lanes)])

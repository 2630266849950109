"""The backward pass of flash attention on GPUs (Dao, "FlashAttention-2", ICLR 2024), with no atomics.

One dispatch has work-groups of two sorts. One takes a block of keys, and sums their gradients and those of the values
over the rows that attend to them. The other takes a block of rows, and sums the queries' gradients over their keys.
Both make a square of weights and of the scores' gradients in local memory. Every GEMM is the main loop of `staging`, so
every MMA serves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT32, UINT8
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value, greater, where
from tensorkiln.library.attention_gradient import GradientHead, plan_of, problem_of
from tensorkiln.library.gpu.attention.head import MIN_UNIT_KEYS, PLAIN
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.epilogue import SUMS_PADDING, results, slab_rows, spill
from tensorkiln.library.gpu.gemm.mma import FmaMma, GroupTile, Mma, MmaKind
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate
from tensorkiln.library.gpu.partition import GROUP_ITEMS, gpu_of
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.sizes import Index, Size, ceil_divide, guess
from tensorkiln.targets import Target

#: The local memory that the larger square calls for.
_ROOMY_BYTES = 48 * 1024
_LANES, _RADIX = 4, 8


def plan_attention_gradient(node: Node, target: Target) -> Plan | None:
    gpu, problem = gpu_of(target), problem_of(node)
    if node.inputs[0].dtype.computed is not FLOAT32 or gpu.max_items < GROUP_ITEMS:
        return None
    depth, has_many_registers = sizes.maximum(problem.depth, problem.value_depth), tiling.has_many_registers(gpu)
    width = 128 if has_many_registers and guess(depth) > 64 else 64
    side = 64 if has_many_registers and width == 64 and gpu.local_bytes >= _ROOMY_BYTES else 32

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        key_blocks, row_blocks = ceil_divide(problem.key_count, side), ceil_divide(problem.row_count, side)
        # Wider heads are shared between groups, each of which makes the weights for itself.
        *index, block, part = k.parallel(*problem.heads, key_blocks + row_blocks, ceil_divide(depth, width))
        head = GradientHead(k, problem, tuple(index), epilogue(problem.order), sources)
        kind = tiling.mma_for(gpu, FLOAT32, head.queries.storage, head.keys.storage)
        is_alike = all(x.storage is kind.operand for x in (head.queries, head.keys, head.values, head.gradient))
        is_tiny = sizes.proves_at_most(sizes.minimum(problem.key_count, problem.row_count), MIN_UNIT_KEYS - 1)
        kind = PLAIN if is_tiny or not is_alike or kind.mma.needs_finite_operands else kind
        group = _Group(head, kind, GroupTile(side, width, side, GROUP_ITEMS, 1), part * width)
        # Under a causal mask the first keys and the last rows take longest, so they start first.
        with k.when(sizes.less(block, key_blocks)), k.confined():
            group.sum_over_rows(k.let(block, below=key_blocks) * side)
        with k.otherwise(), k.confined():
            group.sum_over_keys(k.let(key_blocks + row_blocks - 1 - block, below=row_blocks) * side)

    return plan_of(node, _read_by_rows, build)


def _read_by_rows(x: Tensor) -> Read:
    return Read(x, order=row_major(x.rank), dense_axes=1, upcasts=True)


class _Group:
    def __init__(self, head: GradientHead, kind: MmaKind, tile: GroupTile, first_column: Size) -> None:
        """`tile` is that of the gradients that it makes."""
        self._k, self._head, self._kind, self._first_column = k, _, _, _ = head.k, head, kind, first_column
        self._item, self._side, self._pitch = k.items(GROUP_ITEMS), tile.rows, tile.rows + SUMS_PADDING
        self._square_bytes = 4 * self._side * self._pitch
        room = gpu_of(k.target).local_bytes - 2 * self._square_bytes
        square = tile._replace(columns=self._side, depth=16 if kind.mma is FmaMma else 32)
        self._square, self._tile = kind(tiling.fitted(kind, square, room)), tiling.fitted(kind, tile, room)
        others = (kind(self._tile, (is_along_depth, False)).nbytes for is_along_depth in (False, True))
        memory = k.local(UINT8, 2 * self._square_bytes + max(self._square.nbytes, *others))
        self._weights, self._of_scores = ((memory + n * self._square_bytes).as_type(FLOAT32) for n in range(2))
        self._stages = memory + 2 * self._square_bytes

    def sum_over_rows(self, first_key: Size) -> None:
        k, head, problem = self._k, self._head, self._head.problem

        def meets(row: Size) -> list[Value]:
            (start, stop), number = head.range_of(head.index(row)), k.value(row).to(INT32)
            holds = (start < stop) & (start < first_key + self._side) & (stop > first_key)
            return [where(holds, problem.row_count - number, 0), where(holds, number + 1, 0)]

        of_keys, of_values = (self._start(is_along_depth=False) for _ in range(2))
        for first_row in self._blocks(problem.row_count, (0, problem.row_count), meets):
            self._derive(first_row, first_key)
            for mma, square, x in (of_values, self._weights, head.gradient), (of_keys, self._of_scores, head.queries):
                self._add(mma, square, self._block_of(x, first_row, problem.row_count, head.index))
        for mma, x, store in (of_keys, head.keys, head.store_of_keys), (of_values, head.values, head.store_of_values):
            for (key,), column, total in self._results(mma, first_key, (problem.key_count,), x.shape[-1]):
                store(key, column, total)

    def sum_over_keys(self, first_row: Size) -> None:
        head, problem = self._head, self._head.problem
        rows = first_row, sizes.minimum(self._side, problem.row_count - first_row)
        of_queries = self._start(is_along_depth=True)
        for first_key in self._blocks(problem.key_count, rows, lambda row: head.span_terms(head.index(row))[:2]):
            self._derive(first_row, first_key)
            keys = self._block_of(head.keys, first_key, problem.key_count, lambda key: (*head.batch, key))
            self._add(of_queries, self._of_scores, keys)
        for row, column, total in self._results(of_queries, first_row, problem.rows, problem.depth):
            head.store_of_queries(head.index_of(row), column, total)

    def _start(self, *, is_along_depth: bool) -> Mma:
        mma = self._kind(self._tile, (is_along_depth, False))
        mma.start(self._k, self._item)
        return mma

    def _blocks(self, extent: Size, rows: tuple[Size, Size], terms: Callable[[Size], list[Value]]) -> Iterator[Size]:
        """The starts of the blocks of an extent that are not masked whole.

        Over `rows`, a first and a count, the greatest `terms` are the start's distance from the end, and the stop.
        """
        k, first, stop = self._k, 0 * extent, extent
        if self._head.attention.has_ranges:
            from_end, stop = (k.size(x, below=extent + 1) for x in self._maxima(rows, terms))
            first = k.let(sizes.minimum(extent - from_end, stop) // self._side, below=extent + 1)
        for number in k.loop(ceil_divide(stop, self._side) - first, unroll=1):
            yield k.let(first + number, below=ceil_divide(extent, self._side)) * self._side

    def _maxima(self, rows: tuple[Size, Size], terms: Callable[[Size], list[Value]]) -> list[Value]:
        k, item, shared, (first, count) = self._k, self._item, self._weights.as_type(INT32), rows

        def gather(start: Size, length: int, apart: int) -> Value:
            return functools.reduce(greater, [shared.load((start + n * apart) * 2, 2) for n in range(length)])

        own = [k.variable(0, INT32, lanes=1) for _ in range(2)]
        for step in k.loop(ceil_divide(count, GROUP_ITEMS), unroll=1):
            for maximum, term in zip(
                own, terms(first + sizes.minimum(step * GROUP_ITEMS + item, count - 1)), strict=True
            ):
                maximum.set(greater(term.to(INT32), maximum.get()))
        for number, maximum in enumerate(own):
            shared[item * 2 + number] = maximum.get()
        k.barrier()
        with k.when(sizes.less(item, _RADIX)):
            shared.store(item * 2, gather(item, GROUP_ITEMS // _RADIX, _RADIX))
        k.barrier()
        result = gather(0, _RADIX, 1)
        k.barrier()
        return [result.lane(0), result.lane(1)]

    def _derive(self, first_row: Size, first_key: Size) -> None:
        """Make both squares, with zeros past the last row and the last key."""
        k, item, head, problem, mma = self._k, self._item, self._head, self._head.problem, self._square
        for left, right, out in (head.queries, head.keys, self._weights), (head.gradient, head.values, self._of_scores):
            operands = (
                _matrix(left, problem.rows, head.index_of),
                _matrix(right, (problem.key_count,), lambda key: (*head.batch, *key)),
            )
            mma.start(k, item)
            steps = 0, ceil_divide(left.shape[-1], mma.tile.depth)
            accumulate(k, item, mma, self._stages, operands, (first_row, first_key), steps)
            spill(k, mma, out, 0, self._side)

        across = self._side // _LANES
        for step in k.loop(self._side * across // GROUP_ITEMS, unroll=1):
            row, column = (step * GROUP_ITEMS + item) // across, item % across * _LANES
            derive = head.derivative(head.index(sizes.minimum(first_row + row, problem.row_count - 1)), is_inner=False)
            cells = [square + (row * self._pitch + column) for square in (self._weights, self._of_scores)]
            products, of_weights = (cell.load(0, _LANES) for cell in cells)
            with k.vector(_LANES) as lane:
                key, count = first_key + column + lane, problem.key_count
                is_real = k.value(sizes.less(first_row + row, problem.row_count) * sizes.less(key, count), BOOL)
                nearest = k.let(key if count % self._side == 0 else sizes.minimum(key, count - 1), below=count)
                found = [where(is_real, value, 0) for value in derive(products, of_weights, nearest)]
            for cell, value in zip(cells, found, strict=True):
                cell.store(0, value)
        k.barrier()

    def _block_of(self, x: Accessor, first: Size, count: Size, index_of: Callable[[Size], Index]) -> Matrix:
        """As a right operand, whose steps are so many of its rows."""

        def locate(column: Index, step: Index) -> tuple[Pointer, Size]:
            return x.pointer((*index_of(first + step[0]), *column)), sizes.less(first + step[0], count)

        return Matrix(x.shape[-1:], (self._side,), locate, x.storage, False)

    def _add(self, mma: Mma, square: Pointer, right: Matrix) -> None:
        """The square is transposed, unless the MMA's left operand lies along its depth."""
        is_along_depth, side = mma.are_along_depth[0], self._side

        def locate(line: Index, step: Index) -> tuple[Pointer, Size]:
            row, key = (line[0], step[0]) if is_along_depth else (step[0], line[0])
            return square + row * self._pitch + key, 1

        operands = Matrix((side,), (side,), locate, FLOAT32, is_along_depth), right
        accumulate(
            self._k, self._item, mma, self._stages, operands, (0, self._first_column), (0, side // mma.tile.depth)
        )

    def _results(self, mma: Mma, first: Size, rows: Index, depth: Size) -> Iterator[tuple[Index, Size, Value]]:
        slab, corner = slab_rows(mma.tile, 2 * self._square_bytes), (first, self._first_column)
        for _, row, (column,), total in results(
            self._k, self._item, mma, self._weights, slab, corner, (rows, (depth,))
        ):
            yield row, column, total
        self._k.barrier()


def _matrix(x: Accessor, lines: Sequence[Size], index_of: Callable[[Index], Index]) -> Matrix:
    return Matrix(tuple(lines), x.shape[-1:], lambda line, at: (x.pointer((*index_of(line), *at)), 1), x.storage, True)

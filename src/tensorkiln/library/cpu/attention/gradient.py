"""The backward pass of flash attention on CPUs (Dao, "FlashAttention-2", ICLR 2024).

For each block of keys and each block of rows that attends to it, two GEMMs make the weights and their gradients again,
with a key in each lane, and three more add to the gradients of queries, keys and values.

A task takes a whole head. If that would leave threads idle, some tasks take a part of its keys and others a part of its
rows, at the price of making the weights twice. Every sum has the same terms in the same order either way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.graph import Node
from tensorkiln.kernel import THREADS, KernelBuilder, Pointer, Value
from tensorkiln.library.attention import KeySpan
from tensorkiln.library.attention_gradient import GradientHead, plan_of, problem_of
from tensorkiln.library.cpu.attention.head import CpuHead, read_by_rows
from tensorkiln.library.cpu.gemm.microkernels import RegisterTile
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, copy_transposed, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan
from tensorkiln.sizes import Size, ceil_divide, round_up
from tensorkiln.targets import Target

_BLOCK_ROWS, _MIN_BLOCK_KEYS = 64, 64
#: It divides every number of lanes, so padding the depth to whole vectors pads it to whole tiles.
_TILE_ROWS = 4
#: The GEMMs for each pair of blocks: if a task takes a whole head, and if not.
_WHOLE_COST, _SPLIT_COST = 5, 7
_TASKS_PER_THREAD = 4


class _Head(GradientHead, CpuHead):
    pass


class _Matrix(NamedTuple):
    """In a task's scratch memory."""

    memory: Pointer
    stride: Size

    def at(self, row: Size, column: Size) -> Value:
        return self.memory[row * self.stride + column]

    def transposed_at(self, column: Size, row: Size) -> Value:
        return self.at(row, column)

    def put(self, row: Size, column: Size, value: Value) -> None:
        self.memory[row * self.stride + column] = value


def plan_attention_gradient(node: Node, target: Target) -> Plan | None:
    if node.inputs[0].dtype.computed is not FLOAT32:
        return None
    problem = problem_of(node)
    vectors = 4 if target.vector_registers >= 32 else 3 if target.has_fma else 2
    tile = RegisterTile(FLOAT32, target.vector_bytes // 4, _TILE_ROWS, vectors)
    block_keys = -(-_MIN_BLOCK_KEYS // tile.columns) * tile.columns

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store, heads, threads = epilogue(problem.order), sizes.maximum(sizes.product(problem.heads), 1), THREADS.size
        is_split = sizes.less(heads * _SPLIT_COST, round_up(heads, threads) * _WHOLE_COST)
        parts = sizes.select(is_split, ceil_divide(_TASKS_PER_THREAD * threads, heads), 1)
        key_run = ceil_divide(problem.key_count, parts * block_keys) * block_keys
        row_run = ceil_divide(problem.row_count, parts * _BLOCK_ROWS) * _BLOCK_ROWS
        work = problem.row_count * problem.key_count * (problem.depth + problem.value_depth + 16) // parts

        def share(is_cut: Size, part: Size, run: Size, extent: Size) -> Chunk:
            start = k.let(sizes.minimum(is_cut * part * run, extent), below=extent + 1)
            return Chunk(
                start, k.let(sizes.minimum(sizes.select(is_cut, run, extent), extent - start), below=extent + 1)
            )

        for *head, part, side in parallel_for(k, (*problem.heads, parts, 1 + is_split), work):
            makes_keys, makes_queries = sizes.less(side, 1), sizes.at_most(is_split, side)
            # Under a causal mask the first keys and the last rows take longest, so they start first.
            keys = share(1 - makes_queries, part, key_run, problem.key_count)
            rows = share(1 - makes_keys, parts - 1 - part, row_run, problem.row_count)
            task = _Task(_Head(k, problem, tuple(head), store, sources), tile, block_keys, row_run)
            task.run(keys, rows, makes_keys=makes_keys, makes_queries=makes_queries)

    return plan_of(node, read_by_rows, build)


class _Task:
    def __init__(self, head: _Head, tile: RegisterTile, block_keys: int, max_rows: Size) -> None:
        self._k, self._head, self._tile, self._block_keys = head.k, head, tile, block_keys
        problem = head.problem
        self._depth, self._value_depth = problem.depth, problem.value_depth
        depth, value_depth = (round_up(each, tile.lanes) for each in (problem.depth, problem.value_depth))
        self._of_queries = _Matrix(head.k.scratch(FLOAT32, max_rows * depth), depth)
        self._queries, self._gradient = self._zeros(_BLOCK_ROWS, depth), self._zeros(_BLOCK_ROWS, value_depth)
        self._weights, self._of_scores = (self._zeros(_BLOCK_ROWS, block_keys) for _ in range(2))
        self._keys = self._zeros(block_keys, depth)
        #: These four are transposed, as `[depth, keys]`.
        self._packed_keys, self._of_keys = (self._zeros(depth, block_keys) for _ in range(2))
        self._packed_values, self._of_values = (self._zeros(value_depth, block_keys) for _ in range(2))

    def _zeros(self, rows: Size, columns: Size) -> _Matrix:
        """What pads a tile never reaches a result, but a subnormal there would be slow."""
        memory = self._k.scratch(FLOAT32, rows * columns)
        clear(self._k, memory, rows * columns)
        return _Matrix(memory, columns)

    def run(self, keys: Chunk, rows: Chunk, *, makes_keys: Size, makes_queries: Size) -> None:
        k, head, of_queries = self._k, self._head, self._of_queries
        clear(k, of_queries.memory, makes_queries * round_up(rows.count, _TILE_ROWS) * of_queries.stride)
        span_of = self._spans(rows)
        for own_keys in blocks(k, keys.count, self._block_keys):
            block = Chunk(keys.start + own_keys.start, own_keys.count)
            self._pack(block)
            for number in k.loop(ceil_divide(rows.count, _BLOCK_ROWS)):
                own, span = Chunk.of(number, _BLOCK_ROWS, rows.count), span_of(number)
                with k.when(sizes.less(span.start, block.start + block.count) * sizes.less(block.start, span.stop)):
                    self._derive(Chunk(rows.start + own.start, own.count), block, span)
                    with k.when(makes_keys):
                        self._add_to_keys(own.count, block.count)
                    with k.when(makes_queries):
                        out = _Matrix(of_queries.memory + own.start * of_queries.stride, of_queries.stride)
                        self._multiply(self._of_scores.at, self._keys, out, (own.count, self._depth, block.count))
            with k.when(makes_keys):
                self._store(self._of_keys, self._depth, block, head.store_of_keys)
                self._store(self._of_values, self._value_depth, block, head.store_of_values)
        for row in k.loop(makes_queries * rows.count):
            for at in k.vectors(self._depth):
                head.store_of_queries(head.index(rows.start + row), at, of_queries.at(row, at))

    def _spans(self, rows: Chunk) -> Callable[[Size], KeySpan]:
        """By the number of a block of rows. Each is found once, and asked for by every block of keys."""
        k, problem = self._k, self._head.problem
        if not problem.attention.has_ranges:
            return lambda _: KeySpan(0, problem.key_count, 0, problem.key_count)
        table = k.scratch(INT32, 4 * ceil_divide(problem.row_count, _BLOCK_ROWS))
        for number in k.loop(ceil_divide(rows.count, _BLOCK_ROWS)):
            own = Chunk.of(number, _BLOCK_ROWS, rows.count)
            span = self._head.span_of(Chunk(rows.start + own.start, own.count))
            for field, size in enumerate((span.start, span.count, span.inner_start, span.inner_stop)):
                table[4 * number + field] = k.value(size).to(INT32)
        return lambda number: KeySpan(*(k.size(table[4 * number + n], below=problem.key_count + 1) for n in range(4)))

    def _key(self, block: Chunk, number: Size) -> Size:
        return self._k.let(block.start + number, below=self._head.problem.key_count)

    def _pack(self, block: Chunk) -> None:
        """Start on a block of keys."""
        k, head = self._k, self._head

        def transpose(x: Accessor, out: _Matrix) -> None:
            copy_transposed(
                k,
                block.count,
                x.shape[-1],
                lambda number, at: x[*head.batch, self._key(block, number), at],
                lambda number, at, value: out.put(at, number, value),
            )

        transpose(head.keys, self._packed_keys)
        transpose(head.values, self._packed_values)
        for number in k.loop(block.count):
            for at in k.vectors(self._depth):
                self._keys.put(number, at, head.keys[*head.batch, self._key(block, number), at])
        clear(k, self._of_keys.memory, self._depth * self._block_keys)
        clear(k, self._of_values.memory, self._value_depth * self._block_keys)

    def _derive(self, rows: Chunk, block: Chunk, span: KeySpan) -> None:
        """Make the weights, and the gradients of the scores."""
        k, head, weights, of_scores = self._k, self._head, self._weights, self._of_scores
        for x, staged, right, out in (
            (head.queries, self._queries, self._packed_keys, weights),
            (head.gradient, self._gradient, self._packed_values, of_scores),
        ):
            for row in k.loop(rows.count):
                for at in k.vectors(x.shape[-1]):
                    staged.put(row, at, x[*head.index(rows.start + row), at])
            self._multiply(staged.at, right, out, (rows.count, block.count, x.shape[-1]), adds=False)

        is_inner = span.is_inner(block.start, block.count) if head.attention.has_ranges else 1
        for condition, flag in (is_inner, True), (1 - is_inner, False):
            for row in k.loop(condition * rows.count):
                derive = head.derivative(head.index(rows.start + row), is_inner=flag)
                for number in k.vectors(block.count):
                    weight, of_score = derive(
                        weights.at(row, number), of_scores.at(row, number), self._key(block, number)
                    )
                    weights.put(row, number, weight)
                    of_scores.put(row, number, of_score)

    def _add_to_keys(self, rows: Size, keys: Size) -> None:
        self._multiply(self._gradient.transposed_at, self._weights, self._of_values, (self._value_depth, keys, rows))
        self._multiply(self._queries.transposed_at, self._of_scores, self._of_keys, (self._depth, keys, rows))

    def _multiply(
        self,
        left: Callable[[Size, Size], Value],
        right: _Matrix,
        out: _Matrix,
        extents: tuple[Size, Size, Size],
        *,
        adds: bool = True,
    ) -> None:
        """`out += left @ right`, for so many rows, columns and steps. Rows and columns are rounded up."""
        k, wide, lanes, (rows, columns, steps) = self._k, self._tile, self._tile.lanes, extents
        vectors = ceil_divide(columns, lanes)
        whole, rest = vectors // wide.vectors, vectors % wide.vectors
        narrow = replace(wide, vectors=rest if isinstance(rest, int) and rest else 1)
        for tile, first, count in (wide, 0, whole), (narrow, whole * wide.columns, rest // narrow.vectors):
            for across in k.loop(count):
                for down in k.loop(ceil_divide(rows, tile.rows)):
                    top, start = down * tile.rows, first + across * tile.columns
                    sums = tile.multiply(
                        k,
                        steps,
                        lambda row, step: left(top + row, step),
                        lambda step, vector: right.memory.load(step * right.stride + start + vector * lanes, lanes),
                    )
                    for row, vector in tile.cells():
                        cell, total = (top + row) * out.stride + start + vector * lanes, sums[row][vector].get()
                        out.memory.store(cell, out.memory.load(cell, lanes) + total if adds else total)

    def _store(self, sums: _Matrix, depth: Size, block: Chunk, store: Callable[[Size, Size, Value], None]) -> None:
        copy_transposed(
            self._k, depth, block.count, sums.at, lambda at, number, value: store(self._key(block, number), at, value)
        )

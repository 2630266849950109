"""Flash attention for a few rows, as in decoding, where lanes are better spent on the depth than on the rows.

It is bound by memory. Each key and value is loaded in its stored type, and is upcast once for a whole tile of rows.
The passes over a block's keys and over its values take turns, and each prefetches evenly what the next will read. So
memory sees one sequential stream that never pauses, even between two heads.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT32
from tensorkiln.kernel import (
    KernelBuilder,
    Pointer,
    Value,
    fold_each,
    fold_lanes,
    greater,
    math,
    multiply_add,
    shuffle,
    where,
)
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import Problem, within_range
from tensorkiln.library.cpu.attention.head import CpuHead
from tensorkiln.library.cpu.attention.products import BLOCK_KEYS
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE
from tensorkiln.library.cpu.partition import Chunk, clear
from tensorkiln.library.plan import Accessor
from tensorkiln.sizes import Size, ceil_divide, guess, round_up

#: It takes so many rows even if vectors are short.
_MIN_ROWS = 4
_MAX_UNROLLED = 4


def _likely_rows(problem: Problem) -> int:
    """If the number of queries is dynamic, the kernel is tuned for one."""
    return max(problem.row_count if isinstance(problem.row_count, int) else guess(sizes.product(problem.group)), 1)


def _tiling(problem: Problem, lanes: int) -> tuple[int, int]:
    """How many tiles there are likely to be, and the rows of each."""
    rows, most = _likely_rows(problem), max(lanes // 2, _MIN_ROWS)
    tiles = min(-(-rows // most), 2)
    return tiles, min(-(-rows // tiles), most)


def max_rows(problem: Problem, lanes: int) -> int:
    """With more, a row in each lane is faster."""
    return max(min(2 * _tiling(problem, lanes)[1], lanes // 2), _MIN_ROWS)


def attend(head: CpuHead, rows: Chunk) -> None:
    _FewRows(head, rows).attend()


class _FewRows:
    def __init__(self, head: CpuHead, rows: Chunk) -> None:
        self._k, self._head, self._rows = k, _, _ = head.k, head, rows
        self._likely_tiles, self._height = _tiling(head.problem, k.width)
        self._depth, self._width = head.problem.depth, head.problem.value_depth
        self._tiles, capacity = ceil_divide(rows.count, self._height), max_rows(head.problem, k.width) + self._height
        self._queries, self._scores, self._sums, self._maxima, self._totals, self._rescales = (
            k.scratch(FLOAT32, capacity * length) for length in (self._depth, BLOCK_KEYS, self._width, 1, 1, 1)
        )

    def attend(self) -> None:
        k, head, rows = self._k, self._head, self._rows
        # The rows that fill up the last tile have queries of zero, and their sums are never stored.
        filled = round_up(rows.count, self._height)
        clear(k, self._queries + rows.count * self._depth, (filled - rows.count) * self._depth)
        clear(k, self._sums, filled * self._width)
        for row in k.loop(filled):
            self._maxima[row], self._totals[row], self._rescales[row] = FLOAT32.lowest, 0, 0
        span, whole = head.span_of(rows), head.span_of(rows, is_split=False)
        for row in k.loop(rows.count * sizes.less(0, span.count)):
            index = head.index(rows.start + row)
            for at in k.vectors(self._depth):
                self._queries[row * self._depth + at] = head.queries[*index, at]

        following = head.following()
        for block in head.blocks_of(span):
            for tile in k.loop(self._tiles):
                self._multiply_keys(tile, block)
            for row in k.loop(rows.count):
                self._weigh(row, block)
            is_last = k.value(sizes.at_most(whole.stop, block.start + block.count), BOOL)
            upcoming = where(
                is_last,
                following.keys.pointer((*following.batch, whole.start, 0)).integer,
                head.keys.pointer((*head.batch, block.start + block.count, 0)).integer,
            )
            for tile in k.loop(self._tiles):
                self._add_values(tile, block, k.pointer(upcoming, head.keys.storage))

        for row in k.loop(rows.count):
            index, reciprocal = head.index(rows.start + row), head.reciprocal(self._totals[row])
            for at in k.vectors(self._width):
                weighted = self._sums[row * self._width + at]
                head.store(index, at, online_softmax.normalize(head.attention, weighted, reciprocal))
            head.store_statistics(index, self._maxima[row], self._totals[row])

    def _multiply_keys(self, tile: Size, block: Chunk) -> None:
        """A tile has about as many dot products as a vector has lanes, so that one tree of shuffles sums them all."""
        k, head, depth, top = self._k, self._head, self._depth, tile * self._height
        count = k.width >> (self._height - 1).bit_length()
        values, steps = head.values.pointer((*head.batch, block.start, 0)), ceil_divide(block.count, count)
        for step in k.loop(steps):
            keys = [block.start + sizes.minimum(step * count + n, block.count - 1) for n in range(count)]
            for n in range(count):
                self._prefetch(head.values, values, (tile * steps + step) * count + n, self._likely_tiles)
            sums = [[k.variable(0, FLOAT32, lanes=k.width) for _ in keys] for _ in range(self._height)]
            for number in _unrolled(k, ceil_divide(depth, k.width)):
                with k.vector(active=None if depth % k.width == 0 else depth - number * k.width) as lane:
                    at = k.let(number * k.width + lane, below=depth)
                    queries = [self._queries[(top + row) * depth + at] for row in range(self._height)]
                    for column, key in enumerate(keys):
                        loaded = head.keys[*head.batch, key, at]
                        for own, query in zip(sums, queries, strict=True):
                            own[column].set(multiply_add(query, loaded, own[column].get()))
            products = [each.get() for own in sums for each in own]
            # The last row fills up the tree, where CSE makes it free.
            totals = fold_each(products + products[-count:] * (k.width // count - self._height), operator.add)
            for row in range(self._height):
                own_totals = shuffle(totals, totals, range(row * count, (row + 1) * count))
                self._scores.store((top + row) * BLOCK_KEYS + step * count, own_totals)

    def _weigh(self, row: Size, block: Chunk) -> None:
        """Online softmax: turn a row's products into weights."""
        k, head = self._k, self._head
        index, scores = head.index(self._rows.start + row), self._scores + row * BLOCK_KEYS
        ends = head.range_of(index) if head.attention.has_ranges else None

        def fold(start: float, combine: Callable[[Value, Value], Value], rewrite: Callable[[Size], Value]) -> Value:
            result = k.variable(start, FLOAT32, lanes=k.lanes_for(block.count))
            for number in k.vectors(block.count):
                scores[number] = value = rewrite(number)
                result.set(combine(value, result.get()))
            return fold_lanes(result.get(), combine)

        def modified(number: Size) -> Value:
            key = k.let(block.start + number, below=head.problem.key_count)
            score = head.modify(scores[number], {n: extra[*index, key] for n, extra in enumerate(head.extras)})
            return within_range(score, k.value(key, INT32), *ends) if ends else score

        old_max = self._maxima[row]
        self._maxima[row] = row_max = greater(fold(FLOAT32.lowest, greater, modified), old_max)
        shift = online_softmax.shift_for(row_max)
        self._rescales[row] = rescale = math.exp_nonpositive(old_max - shift)
        total = fold(0, operator.add, lambda number: math.exp_nonpositive(scores[number] - shift))
        self._totals[row] = multiply_add(self._totals[row], rescale, total)
        if head.attention.dropout:
            for number in k.vectors(block.count):
                scores[number] = scores[number] * head.dropout_factor(head.seed_of(index), block.start + number)

    def _add_values(self, tile: Size, block: Chunk, upcoming_keys: Pointer) -> None:
        k, head, width = self._k, self._head, self._width
        rows = [tile * self._height + row for row in range(self._height)]
        # Half of the registers hold sums.
        most = min(k.target.vector_registers // 2 // self._height, 8)
        vectors = next((n for n in range(most, 1, -1) if width % (n * k.width) == 0), 1)
        passes = ceil_divide(width // vectors, k.width) if isinstance(width, int) else 1
        turn = k.variable(tile * passes)
        for first in k.vectors(width // vectors):
            done = k.size(turn.get(), below=sizes.LARGEST_AXIS) * block.count
            turn.set(turn.get() + int(isinstance(width, int)))
            columns = [k.let(first + number * (width // vectors), below=width) for number in range(vectors)]
            sums = [[k.variable(self._sums[row * width + at] * self._rescales[row]) for at in columns] for row in rows]
            for number in k.loop(block.count):
                self._prefetch(head.keys, upcoming_keys, done + number, guess(passes) * self._likely_tiles)
                values = [head.values[*head.batch, block.start + number, at] for at in columns]
                for row, own in zip(rows, sums, strict=True):
                    weight = self._scores[row * BLOCK_KEYS + number]
                    for each, value in zip(own, values, strict=True):
                        each.set(multiply_add(weight, value, each.get()))
            for row, own in zip(rows, sums, strict=True):
                for at, each in zip(columns, own, strict=True):
                    self._sums[row * width + at] = each.get()

    def _prefetch(self, x: Accessor, first: Pointer, number: Size, pieces: int) -> None:
        """One piece of the rows of `x` from `first` on, if each row is cut into so many."""
        k, line, batch = self._k, CACHE_LINE // first.dtype.itemsize, self._head.batch
        stride = x.pointer((*batch, 1, 0)).integer - x.pointer((*batch, 0, 0)).integer
        row = k.pointer(first.integer + stride * (number // pieces), first.dtype)
        lines = ceil_divide(x.shape[-1], line * pieces)
        for step in _unrolled(k, lines):
            row.prefetch((number % pieces * lines + step) * line, level=1)


def _unrolled(k: KernelBuilder, count: Size) -> Iterable[Size]:
    return range(count) if isinstance(count, int) and count <= _MAX_UNROLLED else k.loop(count)

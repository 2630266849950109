"""Flash attention for a few rows, as in decoding. It is bound by memory, and a GEMM's tile would be mostly padding.

Keys and values go straight from global memory to registers, each to one work-item, which uses it for all the rows.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, UINT8
from tensorkiln.kernel import (
    MAX_ACCESS_BYTES,
    KernelBuilder,
    Pointer,
    Value,
    Variable,
    conversions,
    fold_lanes,
    multiply_add,
)
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import KeySpan, Problem
from tensorkiln.library.gpu.attention.head import GpuHead
from tensorkiln.library.gpu.attention.shared_rows import SharedRows
from tensorkiln.library.gpu.partition import GROUP_ITEMS, lanes_dividing, power_of_two
from tensorkiln.library.plan import Accessor, Epilogue
from tensorkiln.sizes import Size, ceil_divide, guess
from tensorkiln.targets import Gpu

_MAX_ROWS = 8
#: So many rows of sums pass through local memory at once.
_STORED_ROWS = 4
#: The most and the fewest in a block. A span must start at a multiple of a block.
KEYS, _MIN_KEYS = GROUP_ITEMS, 64
#: The most vectors of values that a work-item holds while the scores are made.
_MAX_HELD = 8
#: So many neighbouring work-items share a key, so that they load whole sectors. Each then takes as many keys.
_KEY_ITEMS = 4
#: Of a vector of 16-bit elements.
_MAX_LANES = MAX_ACCESS_BYTES // 2


def tile_rows(gpu: Gpu, problem: Problem) -> int:
    """How many rows it takes, or 0 if it will not serve. If the number of queries is dynamic, it is for one."""
    is_dynamic = not isinstance(problem.query_count, int)
    rows = power_of_two(guess(sizes.product(problem.group) if is_dynamic else problem.row_count))
    if problem.attention.has_slots:
        # There, one query has a version of its own.
        if problem.query_count != 1:
            return 0
        rows = min(rows, _MAX_ROWS)
    if not isinstance(problem.depth, int) or not isinstance(width := problem.value_depth, int):
        return 0
    fits = 0 < width <= GROUP_ITEMS * lanes_dividing(width) and nbytes(problem, rows) <= gpu.local_bytes
    return rows if rows <= _MAX_ROWS and fits and (problem.splits != 1 or not is_dynamic) else 0


def block_keys(problem: Problem, rows: int) -> int:
    """A cache is seldom full, and with few keys the time is that of one block."""
    return max(GROUP_ITEMS // rows, _MIN_KEYS) if problem.attention.has_slots else KEYS


def _words(problem: Problem, rows: int) -> tuple[int, int, int]:
    """Of local memory: for the partial sums, for the weights and for the queries."""
    keys = block_keys(problem, rows)
    return (
        max(rows * keys * _KEY_ITEMS, min(rows, _STORED_ROWS) * GROUP_ITEMS * _MAX_LANES),
        rows * keys,
        rows * guess(problem.depth),
    )


def nbytes(problem: Problem, rows: int) -> int:
    return SharedRows.NBYTES + 4 * sum(_words(problem, rows))


def build(k: KernelBuilder, epilogue: Epilogue, problem: Problem, rows: int, sources: Sequence[Accessor]) -> None:
    head, memory = GpuHead(k, problem, rows, epilogue, sources), k.local(UINT8, nbytes(problem, rows))
    keys = block_keys(problem, rows)
    span = (
        head.span(lambda: head.span_terms(head.index(0)), keys) if head.has_one_range else head.own_span(keys, memory)
    )
    attend(head, rows, span, memory)


def attend(head: GpuHead, rows: int, span: KeySpan, memory: Pointer) -> None:
    _FewRows(head, rows, span, memory).attend()


def _lanes(x: Accessor) -> int:
    return lanes_dividing(x.shape[-1], MAX_ACCESS_BYTES // max(x.storage.itemsize, 2))


class _FewRows:
    def __init__(self, head: GpuHead, rows: int, span: KeySpan, memory: Pointer) -> None:
        self._k, self._head, self._rows, self._span = head.k, head, rows, span
        self._softmax, words = SharedRows(head, rows, memory), _words(head.problem, rows)
        self._partials = (memory + SharedRows.NBYTES).as_type(FLOAT32)
        self._weights, self._queries = self._partials + words[0], self._partials + words[0] + words[1]
        self._keys = block_keys(head.problem, rows)
        self._depth, self._width = guess(head.problem.depth), guess(head.problem.value_depth)
        #: So many neighbouring work-items share a value, each with one vector of it.
        self._value_items = max(power_of_two(self._width // _lanes(head.values)), GROUP_ITEMS // self._keys)

    def attend(self) -> None:
        k, head, rows, softmax = self._k, self._head, self._rows, self._softmax
        for number in k.loop(ceil_divide(rows * self._depth, GROUP_ITEMS), unroll=4):
            position = number * GROUP_ITEMS + head.item
            with k.when(sizes.less(position, rows * self._depth)):
                index = head.clamped_index(position // self._depth)
                self._queries[position] = head.queries[*index, position % self._depth]
        k.barrier()

        sums = [k.variable(0, FLOAT32, lanes=_lanes(head.values)) for _ in range(rows)]
        count, steps = self._keys, self._keys * self._value_items // GROUP_ITEMS
        for block in k.loop(ceil_divide(self._span.count, count), unroll=1):
            first = self._span.start + block * count
            held = [self._load_value(first, step) for step in range(steps)] if steps <= _MAX_HELD else []
            self._multiply_keys(first)
            k.barrier()
            keys = [start + softmax.place for start in range(0, count, softmax.items)]
            partials = [self._partials.load((softmax.row * count + key) * _KEY_ITEMS, _KEY_ITEMS) for key in keys]
            weights = softmax.weights([fold_lanes(x, operator.add) for x in partials], keys, self._span, (first, count))
            for key, weight in zip(keys, weights, strict=True):
                self._weights[key * rows + softmax.row] = weight
            k.barrier()
            for row, total in enumerate(sums):
                total.set(total.get() * softmax.factors[row])
            for early, bits in enumerate(held):
                self._add_value(early, bits, sums)
            for step in k.loop(0 if held else steps, unroll=_MAX_HELD):
                self._add_value(step, self._load_value(first, step), sums)
        softmax.finish()
        self._store(sums)

    def _load(self, x: Accessor, key: Size, vector: Size) -> Value:
        """The bits, which nothing waits for yet. Past the span the last key stands in, and its weight is zero."""
        k, lanes = self._k, _lanes(x)
        key = k.let(sizes.minimum(key, self._span.stop - 1), below=x.shape[-2])
        with k.vector(lanes) as lane:
            column = k.let(vector * lanes + lane, below=x.shape[-1])
            return x.pointer((*self._head.batch, key, column)).raw[0].splat(lanes)

    def _multiply_keys(self, first: Size) -> None:
        k, head, lanes = self._k, self._head, _lanes(self._head.keys)
        place, vectors = head.item % _KEY_ITEMS, self._depth // lanes
        keys = [start + head.item // _KEY_ITEMS for start in range(0, self._keys, GROUP_ITEMS // _KEY_ITEMS)]
        sums = [[k.variable(0, FLOAT32) for _ in keys] for _ in range(self._rows)]
        for step in k.loop(ceil_divide(vectors, _KEY_ITEMS), unroll=4):
            vector = step * _KEY_ITEMS + place
            with k.when(sizes.less(vector, vectors)):
                loaded = [
                    conversions.from_bits(self._load(head.keys, first + key, vector), head.keys.storage) for key in keys
                ]
                for row, own in enumerate(sums):
                    query = self._queries.load(row * self._depth + vector * lanes, lanes)
                    for total, each in zip(own, loaded, strict=True):
                        for lane in range(lanes):
                            total.set(multiply_add(query.lane(lane), each.lane(lane), total.get()))
        for row, own in enumerate(sums):
            for key, total in zip(keys, own, strict=True):
                self._partials[(row * self._keys + key) * _KEY_ITEMS + place] = total.get()

    def _value_key(self, step: Size) -> Size:
        return step * (GROUP_ITEMS // self._value_items) + self._head.item // self._value_items

    def _load_value(self, first: Size, step: Size) -> Value:
        head = self._head
        vector = sizes.minimum(head.item % self._value_items, self._width // _lanes(head.values) - 1)
        return self._load(head.values, first + self._value_key(step), vector)

    def _add_value(self, step: Size, bits: Value, sums: list[Variable]) -> None:
        value = conversions.from_bits(bits, self._head.values.storage)
        weights = self._weights.load(self._value_key(step) * self._rows, self._rows)
        for row, total in enumerate(sums):
            total.set(multiply_add(weights.lane(row), value, total.get()))

    def _store(self, sums: list[Variable]) -> None:
        """A few rows at a time, add up the sums of the work-items that have the same columns."""
        k, head, lanes = self._k, self._head, _lanes(self._head.values)
        together, pitch, length = min(self._rows, _STORED_ROWS), self._value_items * lanes, GROUP_ITEMS * lanes
        for turn in k.loop(self._rows // together, unroll=1):
            for number, total in enumerate(sums):
                with k.when(sizes.equals(turn, number // together)):
                    self._partials.store(number % together * length + head.item * lanes, total.get())
            k.barrier()
            for step in k.loop(ceil_divide(together * self._width, GROUP_ITEMS), unroll=_STORED_ROWS):
                position = step * GROUP_ITEMS + head.item
                line, column = position // self._width, position % self._width
                row = turn * together + line
                with k.when(sizes.less(line, together) * sizes.less(head.first_row + row, head.problem.row_count)):
                    terms = [self._partials[line * length + start + column] for start in range(0, length, pitch)]
                    weighted = functools.reduce(operator.add, terms)
                    result = online_softmax.normalize(head.attention, weighted, self._softmax.factors[row])
                    head.store(head.index(head.first_row + row), column, result)
            k.barrier()

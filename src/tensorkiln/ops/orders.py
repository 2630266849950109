"""Putting positions in order, inside a kernel: keys, a heap, and two ways to sort."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.dtypes import INT32, INT64, UINT64, DType
from tensorkiln.kernel import KernelBuilder, Pointer, Value, where
from tensorkiln.sizes import Size, ceil_divide, minimum

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS

#: Takes a place in the order, and the row that belongs there.
Sink = Callable[[Size, Value], None]


def key_type(dtype: DType) -> DType:
    return INT64 if dtype.bits == 64 or dtype is DType.UINT32 else INT32


def sort_key(value: Value) -> Value:
    """A signed integer that has the value's place in the order. Both zeros get the same one, as do all NaNs."""
    dtype = key_type(value.dtype)
    if not value.dtype.is_float:
        return value.bitcast(INT64) ^ INT64.lowest if value.dtype is UINT64 else value.to(dtype)
    size = abs(value).bitcast(dtype)
    return where(value.is_nan(), dtype.highest, where(value < 0, -size, size))


class Heap:
    """A binary heap of positions in scratch memory, whose root `outranks` all others."""

    def __init__(self, k: KernelBuilder, capacity: Size, outranks: Callable[[Value, Value], Value]) -> None:
        self._builder = k
        self._slots = k.scratch(INT64, capacity + 1)
        self._outranks = outranks

    def __getitem__(self, slot: Value) -> Value:
        return self._slots[self._builder.size(slot)]

    def __setitem__(self, slot: Value, position: Value) -> None:
        self._slots[self._builder.size(slot)] = position

    @property
    def root(self) -> Value:
        return self._slots[0]

    def arrange(self, count: Value) -> None:
        """Make a heap of the first slots."""
        k, parents = self._builder, count >> 1
        for step in k.loop(k.size(parents)):
            slot = parents - 1 - step
            self.sink(self[slot], slot, count)

    def pop(self, count: Value) -> Value:
        """Take the root from a heap of that many."""
        root = self.root
        self.sink(self[count - 1], self._builder.value(0), count - 1)
        return root

    def sink(self, position: Value, start: Value, count: Value) -> None:
        """Put a position into a slot, and move it down as far as it belongs."""
        k = self._builder
        slot, end = k.variable(start), k.variable(count)
        with k.repeat(lambda: 2 * slot.get() + 1 < end.get()):
            left = 2 * slot.get() + 1
            right = where(left + 1 < count, left + 1, left)
            child = where(self._outranks(self[right], self[left]), right, left)
            with k.when(self._outranks(self[child], position)):
                self[slot.get()] = self[child]
                slot.set(child)
            with k.otherwise():
                end.set(0)
        self[slot.get()] = position


def select_first(k: KernelBuilder, keys: Pointer, rows: Size, width: Size, count: Size, sink: Sink) -> None:
    """Find the first `count` rows, at least one, in time `rows * log(count)`. The keys are `[width, rows]`."""

    def is_later(row: Value, other: Value) -> Value:
        verdict = k.variable(row > other)
        for step in k.loop(width):
            a, b = (keys[(width - 1 - step) * rows + k.size(position)] for position in (row, other))
            verdict.set((a > b) | (a.equals(b) & verdict.get()))
        return verdict.get()

    def may_enter(first: Size, left: Size) -> Value:
        """Whether any of a vector of keys beats the worst one kept. Soon almost none does."""
        worst = keys[k.size(heap.root)]
        with k.vector(active=left) as lane:
            beats = keys[first + lane] < worst
            return (beats if k.mask is None else beats & k.mask).any()

    # The heap holds the best rows so far, with the one to drop next at its root.
    heap, kept = Heap(k, count, is_later), k.value(count)
    for row in k.loop(count):
        heap[k.value(row)] = k.value(row)
    heap.arrange(kept)
    for block in k.loop(ceil_divide(rows - count, k.width)):
        first = count + block * k.width
        left = minimum(rows - first, k.width)
        with k.when(may_enter(first, left) if width == 1 else 1):
            for row in k.loop(left):
                with k.when(is_later(heap.root, k.value(first + row))):
                    heap.sink(k.value(first + row), k.value(0), kept)
    for step in k.loop(count):
        sink(count - 1 - step, heap.pop(kept - step))


def sort_by_digits(k: KernelBuilder, keys: Pointer, rows: Size, width: Size, count: Size, sink: Sink) -> None:
    """Like `select_first`, but by a radix sort of all rows, in linear time."""
    orders, starts, side = k.scratch(INT64, 2 * rows), k.scratch(INT64, _DIGITS), k.variable(0)
    for row in k.vectors(rows):
        orders[row] = k.value(row)
    for column, place in k.loops([width, keys.dtype.bits // _DIGIT_BITS]):
        source = k.size(side.get())

        def digit(row: Size, column: Size = column, place: Size = place) -> Size:
            unsigned = keys[(width - 1 - column) * rows + row] ^ keys.dtype.lowest
            return k.size((unsigned >> place * _DIGIT_BITS) & (_DIGITS - 1), below=_DIGITS)

        for value in k.vectors(_DIGITS):
            starts[value] = 0
        for row in k.loop(rows):
            starts[digit(row)] += 1
        with k.when(starts[digit(0)] < rows):
            total = k.variable(rows - source)
            for value in k.loop(_DIGITS):
                tally, starts[value] = starts[value], total.get()
                total.set(total.get() + tally)
            for position in k.loop(rows):
                next_row = orders[source + position]
                start = starts + digit(k.size(next_row))
                target = start[0]
                orders[k.size(target)], start[0] = next_row, target + 1
            side.set(rows - side.get())
    source = k.size(side.get())
    for position in k.vectors(count):
        sink(position, orders[source + position])

"""Sort, top-k, argmax and unique. NaN counts as the largest value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64, UINT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, Value, where
from tensorkiln.ops.forms import Map, Operand, Procedure, Result
from tensorkiln.ops.indexing import follows_except, scatter
from tensorkiln.ops.special.scan import accumulate, flat_nonzero
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, minimum

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
#: Of a float32 these are the sign, the exponent and two more.
_LEADING_BITS = 11
#: A selection pays for its tallies if it is likely to drop half of the rows, and this many more.
_SELECTION_MIN_DROPPED = 512

#: Takes a position in the order, and the row that belongs there.
Sink = Callable[[Size, Value], None]


def key_type(dtype: DType) -> DType:
    return INT64 if dtype.bits == 64 or dtype is DType.UINT32 else INT32


def sort_key(value: Value) -> Value:
    """An order-preserving signed integer key. Both zeros get the same one, as do all NaNs."""
    dtype = key_type(value.dtype)
    if not value.dtype.is_float:
        return value.bitcast(INT64) ^ INT64.lowest if value.dtype is UINT64 else value.to(dtype)
    size = abs(value).bitcast(dtype)
    return where(value.is_nan(), dtype.highest, where(value < 0, -size, size))


class Heap:
    """A binary heap of positions in scratch memory, whose root `precedes` all others."""

    def __init__(self, k: KernelBuilder, capacity: Size, precedes: Callable[[Value, Value], Value]) -> None:
        self._builder = k
        self._slots = k.scratch(INT64, capacity + 1)
        self._precedes = precedes

    def __getitem__(self, slot: Value) -> Value:
        return self._slots[self._builder.size(slot)]

    def __setitem__(self, slot: Value, position: Value) -> None:
        self._slots[self._builder.size(slot)] = position

    @property
    def root(self) -> Value:
        return self._slots[0]

    def heapify(self, count: Value) -> None:
        """Make a heap of the first slots."""
        k, parents = self._builder, count >> 1
        for step in k.loop(k.size(parents)):
            slot = parents - 1 - step
            self.sift_down(self[slot], slot, count)

    def pop(self, count: Value) -> Value:
        """Take the root from a heap of that many."""
        root = self.root
        self.sift_down(self[count - 1], self._builder.value(0), count - 1)
        return root

    def sift_down(self, position: Value, start: Value, count: Value) -> None:
        """Put a position into a slot, and move it down as far as it belongs."""
        k = self._builder
        slot, end = k.variable(start), k.variable(count)
        with k.repeat(lambda: 2 * slot.get() + 1 < end.get()):
            left = 2 * slot.get() + 1
            right = where(left + 1 < count, left + 1, left)
            child = where(self._precedes(self[right], self[left]), right, left)
            with k.when(self._precedes(self[child], position)):
                self[slot.get()] = self[child]
                slot.set(child)
            with k.otherwise():
                end.set(0)
        self[slot.get()] = position


def heap_top_k(k: KernelBuilder, keys: Pointer, rows: Size, width: Size, count: Size, sink: Sink) -> None:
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
    heap.heapify(kept)
    for block in k.loop(ceil_divide(rows - count, k.width)):
        first = count + block * k.width
        left = minimum(rows - first, k.width)
        with k.when(may_enter(first, left) if width == 1 else 1):
            for row in k.loop(left):
                with k.when(is_later(heap.root, k.value(first + row))):
                    heap.sift_down(k.value(first + row), k.value(0), kept)
    for step in k.loop(count):
        sink(count - 1 - step, heap.pop(kept - step))


def radix_select(k: KernelBuilder, keys: Pointer, rows: Size, count: Size, candidates: Pointer) -> Size:
    """Find rows, in order, among which are the first `count`, by the leading bits of their keys. Gives how many."""
    tallies = k.scratch(INT64, 1 << _LEADING_BITS)

    def leading(row: Size) -> Value:
        return (keys[row] >> keys.dtype.bits - _LEADING_BITS).to(INT64) + (1 << _LEADING_BITS - 1)

    for value in k.vectors(1 << _LEADING_BITS):
        tallies[value] = 0
    for row in k.loop(rows):
        tallies[k.size(leading(row))] += 1
    border, found = k.variable(0), k.variable(0)
    with k.repeat(lambda: found.get() < count):
        found.set(found.get() + tallies[k.size(border.get())])
        border.set(border.get() + 1)
    found.set(0)
    for row in k.loop(rows):
        candidates[k.size(found.get())] = k.value(row)
        found.set(found.get() + (leading(row) < border.get()).to(INT64))
    return k.size(found.get())


def radix_sort(k: KernelBuilder, keys: Pointer, rows: Size, width: Size, count: Size, sink: Sink) -> None:
    """Like `heap_top_k`, but by an LSD radix sort, in linear time."""
    orders, starts, side = k.scratch(INT64, 2 * rows), k.scratch(INT64, _DIGITS), k.variable(0)

    def select_all() -> Value:
        for row in k.vectors(rows):
            orders[row] = k.value(row)
        return k.value(rows)

    is_selective = sizes.less(0, width) * sizes.at_most(2 * count + _SELECTION_MIN_DROPPED, rows)
    chosen = k.size(k.choose(is_selective, lambda: k.value(radix_select(k, keys, rows, count, orders)), select_all))
    for column, index in k.loops([width, keys.dtype.bits // _DIGIT_BITS]):
        source = k.size(side.get())

        def digit(position: Size, column: Size = column, index: Size = index, source: Size = source) -> Size:
            unsigned = keys[(width - 1 - column) * rows + k.size(orders[source + position])] ^ keys.dtype.lowest
            return k.size((unsigned >> index * _DIGIT_BITS) & (_DIGITS - 1), below=_DIGITS)

        for value in k.vectors(_DIGITS):
            starts[value] = 0
        for position in k.loop(chosen):
            starts[digit(position)] += 1
        with k.when(starts[digit(0)] < chosen):
            total = k.variable(rows - source)
            for value in k.loop(_DIGITS):
                tally, starts[value] = starts[value], total.get()
                total.set(total.get() + tally)
            for position in k.loop(chosen):
                start = starts + digit(position)
                target = start[0]
                orders[k.size(target)], start[0] = orders[source + position], target + 1
            side.set(rows - side.get())
    source = k.size(side.get())
    for position in k.vectors(count):
        sink(position, orders[source + position])


#: A heap is the faster for up to so many rows, and one in so many more.
_RADIX_MIN_COUNT = 48
_RADIX_ROWS_PER_KEPT = 96


@dataclass(frozen=True)
class ArgSort(Procedure):
    """A stable argsort: the positions of the first `count` rows of `[..., rows, width]` in lexicographic order."""

    count: Size
    is_descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, (*x.shape[:-2], self.count))

    def reference(self, x: Array) -> Array:
        positions = np.unique(x, return_inverse=True)[1].reshape(x.shape) * (-1 if self.is_descending else 1)
        ties = np.broadcast_to(np.arange(x.shape[-2]), x.shape[:-1])
        return np.asarray(np.lexsort([ties, *np.moveaxis(positions, -1, 0)[::-1]]))[..., : self.count]

    def space(self, x: TensorType) -> Shape:
        return x.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (x,), (result,) = operands, results
        rows, width = x.shape[-2:]
        keys = k.scratch(key_type(x.dtype), rows * width)
        for column in k.loop(width):
            for row in k.vectors(rows):
                key = sort_key(x[*index, row, column])
                keys[column * rows + row] = ~key if self.is_descending else key

        def sink(position: Size, row: Value) -> None:
            result[*index, position] = row

        is_large_share = sizes.less(_RADIX_MIN_COUNT + rows // _RADIX_ROWS_PER_KEPT, self.count)
        for is_chosen, method in ((is_large_share, radix_sort), (1 - is_large_share, heap_top_k)):
            if (condition := is_chosen * sizes.less(0, self.count)) != 0:
                with k.when(condition):
                    method(k, keys, rows, width, self.count, sink)


def sort(x: Tensor, axis: int, count: Size | None = None, *, is_descending: bool = False) -> tuple[Tensor, Tensor]:
    """The first `count` elements of an axis once it is sorted, or all, and where they were. The sort is stable."""
    axis %= x.rank
    length = x.shape[axis]
    count = length if count is None else count
    ops.require(sizes.within(count, length + 1), "cannot take {0} elements from an axis of size {1}", count, length)
    order = ops.apply(ArgSort(count, is_descending), ops.unsqueeze(ops.move_axis(x, axis, -1), -1))
    order = ops.move_axis(order, -1, axis)
    return ops.gather(x, follows_except(axis, x.rank), [order], order.shape), order


@dataclass(frozen=True)
class PositionWhere(Map):
    """Each true element's position along an axis, and `fill` for the others. It needs no table of the positions."""

    axis: int
    dtype: DType
    fill: int

    def infer(self, mask: TensorType) -> TensorType:
        return TensorType(self.dtype, mask.shape)

    def reference(self, mask: Array) -> Array:
        return np.where(mask, np.indices(mask.shape, sparse=True)[self.axis], self.fill).astype(self.dtype.numpy)

    def element(self, k: KernelBuilder, index: Index, mask: Operand) -> Value:
        return where(mask[index], k.value(index[self.axis], self.dtype), self.fill)


def arg_extreme(x: Tensor, axis: int, *, is_largest: bool, prefers_last: bool = False) -> Tensor:
    """Argmax or argmin; a NaN wins both. The axis stays, with size 1."""
    length = x.shape[axis]
    ops.require(sizes.less(0, length), "cannot find an extreme along an empty axis")
    extreme = ops.reduce("maximum" if is_largest else "minimum", x, [axis])
    is_found = equal_or_both_nan(x, extreme)
    dtype = INT32 if sizes.proves_at_most(length, sizes.LARGEST_AXIS) else INT64
    candidates = ops.apply(PositionWhere(axis % x.rank, dtype, 0 if prefers_last else int(dtype.highest)), is_found)
    return ops.cast(ops.reduce("maximum" if prefers_last else "minimum", candidates, [axis]), INT64)


def equal_or_both_nan(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_float:
        return ops.equal(a, b)
    is_either_number = ops.elementwise("or", ops.equal(a, a), ops.equal(b, b))
    return ops.elementwise("or", ops.equal(a, b), ops.elementwise("not", is_either_number))


class Unique(NamedTuple):
    values: Tensor
    #: Where each value first appears.
    firsts: Tensor
    #: For each element of the source, which value it is.
    inverse: Tensor
    counts: Tensor


def unique(
    x: Tensor, axis: int, *, is_sorted: bool = True, is_consecutive: bool = False, merges_nan: bool = True
) -> Unique:
    """The different slices along an axis, sorted or in the order in which they appear.

    If `is_consecutive`, only neighbours are merged, as in run-length encoding.
    """
    length = x.shape[axis]
    rows = ops.reshape(ops.move_axis(x, axis, 0), [length, sizes.product(ops.with_axis(x.shape, axis, 1))])
    positions = ops.iota(length)
    order = positions if is_consecutive else ops.apply(ArgSort(length), rows)
    ordered = ops.take(rows, order, 0)
    previous = ops.take(ordered, ops.maximum(ops.subtract(positions, 1), 0), 0)
    is_same = equal_or_both_nan if merges_nan else ops.equal
    is_repeat = ops.squeeze(ops.reduce("minimum", is_same(ordered, previous), [1]), 1)
    is_first = ops.elementwise("or", ops.elementwise("not", is_repeat), ops.equal(positions, 0))

    starts = flat_nonzero(is_first, "distinct")
    firsts = ops.take(order, starts, 0)
    counts = ops.subtract(ops.pad(starts, [-1], [1], ops.scalar(length, INT64)), starts)
    groups = ops.subtract(accumulate("add", ops.cast(is_first, INT64), 0), 1)
    if not is_sorted:
        firsts, by_appearance = sort(firsts, 0)
        counts, groups = ops.take(counts, by_appearance, 0), ops.take(_inverted(by_appearance), groups, 0)
    return Unique(ops.take(x, firsts, axis), firsts, ops.take(groups, _inverted(order), 0), counts)


def _inverted(permutation: Tensor) -> Tensor:
    return scatter(permutation, [None], [permutation], ops.iota(permutation.count))

"""Row reductions on GPUs: a tree reduction in local memory for each row, with split-K if rows are few and long."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT32, DType
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes, sqrt
from tensorkiln.library.gpu.partition import (
    GROUP_ITEMS,
    can_prefetch,
    cores_of,
    gpu_of,
    in_vectors,
    lanes_dividing,
    power_of_two,
    with_lane,
)
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Preloading, Read, Store, preload, row_major
from tensorkiln.library.reduction import Combine, RowReduction
from tensorkiln.ops.forms import Result
from tensorkiln.ops.nn.moments import GroupStatistics
from tensorkiln.ops.reduction import with_axes
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess
from tensorkiln.targets import Target

_MAX_ITEMS, _WARP = 256, 32
#: So many neighbouring work-items should read neighbouring elements: along a row, and across rows.
_ITEMS_ALONG, _ELEMENTS_ACROSS = 32, 32
#: The most terms that are combined one after another: by a work-item alone, and in each round of the tree.
_MAX_CHAIN, _RADIX = 1024, 8
_MAX_UNROLLED = 8
#: The most elements of a row that a work-item keeps between passes.
_MAX_HELD = 32
#: A work-group takes up to this many rows. More elements than that are worth a second dispatch, and that many a split.
_MAX_GROUP_ROWS, _WORTH_SPLITTING, _SPLIT_ELEMENTS = 32, 1 << 15, 1 << 13


class GpuRowReduction(RowReduction):
    """Each row, or each of its `splits`, has some work-items, which stride along it and then all-reduce their totals.

    Vectors and neighbouring work-items follow memory, so loads coalesce. If that runs along a row, neighbours share the
    row. If it runs across, they have neighbouring rows.
    """

    def __init__(
        self,
        k: KernelBuilder,
        shape: Shape,
        order: Order,
        axes: Sequence[int],
        splits: Size = 1,
        source: Accessor | None = None,
    ) -> None:
        super().__init__(k, shape, order, axes, splits, source)
        kept, reduced = (tuple(shape[axis] for axis in each) for each in (self._kept, self._reduced))
        self._lanes = lanes_dividing((1, *(reduced if self._is_along else kept))[-1])
        self._row_lanes, step_lanes = (1, self._lanes) if self._is_along else (self._lanes, 1)
        self._rows, self._steps = in_vectors(kept, self._row_lanes), in_vectors(reduced, step_lanes)
        rows, steps = sizes.product(self._rows), sizes.product(self._steps)
        share = ceil_divide(steps, splits)

        self._row_items, self._group_rows = self._arrange(guess(rows * splits), guess(share), sizes.bounds(rows)[1])
        self.split, group = k.parallel(splits, ceil_divide(rows, self._group_rows))
        self._item = item = k.items(self._row_items * self._group_rows)
        #: How far apart the items of one row are among the group's items.
        self._spacing = 1 if self._is_along else self._group_rows
        self._item_in_row = item // self._spacing % self._row_items
        row = group * self._group_rows + (item // self._row_items if self._is_along else item % self._group_rows)
        # Items with no row of their own repeat the last, since they must come to the barriers.
        self._is_real = sizes.less(row, rows)
        self._row = k.let(row if self._is_real == 1 else sizes.minimum(row, rows - 1), below=rows)
        self._first = self.split * share
        self._count = steps if splits == 1 else sizes.clamp(steps - self._first, 0, share)
        self.length = self._count * step_lanes
        #: This work-item's elements, if the row stays in registers.
        self._held: list[Index] = []

    @staticmethod
    def choose_splits(shape: Shape, axes: Sequence[int], target: Target) -> int:
        length = guess(sizes.product(shape[axis] for axis in axes))
        rows = guess(sizes.product(shape)) // max(length, 1)
        work, groups, cores = length * min(rows, _MAX_GROUP_ROWS), -(-rows // _MAX_GROUP_ROWS), cores_of(gpu_of(target))
        if work <= _WORTH_SPLITTING or groups >= 2 * cores:
            return 1
        return min(4 * cores // groups, work // _SPLIT_ELEMENTS)

    def _arrange(self, rows: int, steps: int, max_rows: int) -> tuple[int, int]:
        """How many work-items a row has, and how many rows a work-group."""
        gpu = gpu_of(self._k.target)
        max_items = min(_MAX_ITEMS, gpu.max_items)
        min_rows = 1 if self._is_along else min(_ELEMENTS_ACROSS // self._lanes, power_of_two(max_rows), max_items)
        to_fill = max(power_of_two(4 * gpu.lanes // max(rows, 1)), _ITEMS_ALONG if self._is_along else 1)
        row_items = min(to_fill, power_of_two(steps // (2 if self._is_along else 4)), max_items // min_rows)
        # Equal shares need no tests, so all their loads can be in flight at once.
        even = (items for items in (row_items, row_items // 2, row_items // 4) if items and steps % items == 0)
        row_items = next((items for items in even if steps // items <= _MAX_UNROLLED), row_items)
        return row_items, min(max(min(GROUP_ITEMS, max_items) // row_items, min_rows), power_of_two(max_rows))

    def rows(self, cost: int = 0) -> Iterator[Index]:
        kept = tuple(self._shape[axis] for axis in self._kept)
        with self._k.vector(self._row_lanes):
            index = with_lane(self._k, sizes.unflatten(self._row, self._rows), kept)
            yield with_axes((0,) * len(self._shape), self._kept, index)

    def as_leader(self) -> AbstractContextManager[None]:
        return self._k.when(self._is_real * sizes.less(self._item_in_row, 1))

    def elements(self, row: Index) -> Iterator[Index]:
        with nullcontext() if self._held else self._k.when(self._is_real):
            yield from self._visit(row, 0, self._iterations)

    def begin_passes(self, row: Index, store: Store) -> Store:
        """A short row stays in registers, and its epilogue's operands are loaded with it, so it waits for memory once.

        Its passes are unrolled over the same indices, and an element that a block has loaded is not loaded again.
        """
        k, iterations = self._k, self._iterations
        if not (self._is_along and isinstance(iterations, int) and 0 < iterations * self._lanes <= _MAX_HELD):
            self._prefetch_operands(row, store)
            return store
        with k.vector(self._lanes):
            self._held = [self._index(row, iteration) for iteration in range(iterations)]
            finishes = {index: preload(store, index) for index in self._held}

        def store_held(index: Index, value: Value) -> None:
            with k.when(self._is_real):
                finishes[index](value)

        return store_held

    def _prefetch_operands(self, row: Index, store: Store) -> None:
        """If the rows are so few that nothing else would hide that latency."""
        gpu, items = gpu_of(self._k.target), guess(sizes.product(self._rows)) * self._row_items
        if can_prefetch(gpu) and items <= 2 * gpu.lanes and isinstance(store, Preloading):
            for index in self.elements(row):
                store.prefetch_operands(index)

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        k = self._k

        def totals(terms_in_order: Iterator[Sequence[Value]], lanes: int) -> list[Value]:
            results = [k.variable(start, dtype, lanes=lanes) for start in starts]
            for values in terms_in_order:
                for result, value in zip(results, values, strict=True):
                    result.set(combine(result.get(), value))
            return [result.get() for result in results]

        def chain(first: Size, iterations: Size) -> list[Value]:
            return totals(map(terms, self._visit(row, first, iterations)), self._lanes)

        if sizes.proves_at_most(ceil_divide(self._count, self._row_items), _MAX_CHAIN):
            own = chain(0, self._iterations)
        else:
            firsts = (block * _MAX_CHAIN for block in k.loop(ceil_divide(self._iterations, _MAX_CHAIN)))
            own = totals((chain(at, sizes.minimum(self._iterations - at, _MAX_CHAIN)) for at in firsts), self._lanes)
        return self._all_reduce([fold_lanes(each, combine) for each in own] if self._is_along else own, combine)

    @property
    def _iterations(self) -> Size:
        """How many steps this work-item takes."""
        return (self._count + self._row_items - 1 - self._item_in_row) // self._row_items

    def _visit(self, row: Index, first: Size, iterations: Size) -> Iterator[Index]:
        k, is_short = self._k, isinstance(iterations, int) and iterations <= _MAX_UNROLLED
        if self._held:
            with k.vector(self._lanes):
                yield from self._held
            return
        for iteration in k.loop(iterations, unroll=_MAX_UNROLLED if is_short else 4):
            with k.vector(self._lanes) if self._is_along else nullcontext():
                yield self._index(row, first + iteration)

    def _index(self, row: Index, iteration: Size) -> Index:
        k, reduced = self._k, tuple(self._shape[axis] for axis in self._reduced)
        position = self._first + iteration * self._row_items + self._item_in_row
        step = sizes.unflatten(k.let(position, below=sizes.product(self._steps)), self._steps)
        return with_axes(row, self._reduced, with_lane(k, step, reduced) if self._is_along else step)

    def _all_reduce(self, values: list[Value], combine: Combine) -> list[Value]:
        """Every work-item of a row gets the totals of all, combined in the same order."""
        k, lanes, left = self._k, self._row_lanes, self._row_items
        if left == 1:
            return values
        if self._held and gpu_of(k.target).matrix_unit == "mma" and all(x.dtype is FLOAT32 for x in values):
            return [self._all_reduce_by_shuffles(value, combine) for value in values]
        buffers = [k.local(value.dtype, self._row_items * self._group_rows * lanes) for value in values]

        def share(totals: list[Value]) -> None:
            for buffer, total in zip(buffers, totals, strict=True):
                buffer.store(self._item * lanes, total)

        def gather(first: Size, count: int, apart: int) -> list[Value]:
            offsets = [(first + number * apart * self._spacing) * lanes for number in range(count)]
            return [functools.reduce(combine, [buffer.load(offset, lanes) for offset in offsets]) for buffer in buffers]

        share(values)
        k.barrier()
        while left > _RADIX:
            left //= _RADIX
            with k.when(sizes.less(self._item_in_row, left)):
                share(gather(self._item, _RADIX, left))
            k.barrier()
        return gather(self._item - self._item_in_row * self._spacing, left, 1)

    def _all_reduce_by_shuffles(self, value: Value, combine: Combine) -> Value:
        """A butterfly within each warp. Only the totals of a row's warps pass through local memory."""
        k, warps = self._k, self._row_items // _WARP
        for bit in range(min(self._row_items, _WARP).bit_length() - 1):
            value = combine(value, k.call("shuffle_xor", value, k.value(1 << bit, INT32), result=value.type))
        if warps <= 1:
            return value
        totals, first = k.local(FLOAT32, warps * self._group_rows), self._item // self._row_items * warps
        with k.when(sizes.less(self._item % _WARP, 1)):
            totals[self._item // _WARP] = value
        k.barrier()
        return functools.reduce(combine, [totals[first + warp] for warp in range(warps)])


def plan_group_statistics(node: Node, target: Target) -> Plan:
    statistics, (moments,) = node.operator, node.inputs
    assert isinstance(statistics, GroupStatistics)
    members = moments.shape[2] // statistics.groups
    space, dtype = (moments.shape[1], statistics.groups, members, *moments.shape[3:]), moments.dtype

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, scales: Result) -> None:
        store = epilogue(row_major(2))
        reducer = GpuRowReduction(k, space, (0, 1, *range(3, len(space)), 2), range(2, len(space)))

        def moment(number: int, at: Index) -> Value:
            return x[number, at[0], at[1] * members + at[2], *at[3:]]

        for row in reducer.rows():
            count = k.value(reducer.length, dtype)
            mean = reducer.fold(row, lambda at: moment(0, at), operator.add, 0, dtype) / count

            def variance(at: Index, mean: Value = mean) -> Value:
                return moment(1, at) + (moment(0, at) - mean) * (moment(0, at) - mean)

            scale = 1 / sqrt(reducer.fold(row, variance, operator.add, 0, dtype) / count + statistics.epsilon)
            with reducer.as_leader():
                for member in k.loop(members):
                    store((row[0], row[1] * members + member), mean)
                    scales[row[0], row[1] * members + member] = scale

    return Plan("group statistics", [Read(moments)], build, 4 * moments.count)

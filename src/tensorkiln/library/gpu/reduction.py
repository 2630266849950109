"""Sweeping some axes of a tensor with teams of work-items.

Reductions of every kind. One with few and long rows is cut into parts, which a second dispatch joins.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node, Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes, sqrt, where
from tensorkiln.library.gpu.partition import (
    GROUP_ITEMS,
    cores_of,
    gpu_of,
    in_vectors,
    lanes_dividing,
    power_of_two,
    with_lane,
)
from tensorkiln.library.normalization import Combine, RowSweep, statistics_order
from tensorkiln.library.plan import Epilogue, Order, Plan, Read, Source, SplitK, row_major, stacked, unstacked
from tensorkiln.ops.forms import Result
from tensorkiln.ops.nn.moments import GroupStatistics
from tensorkiln.ops.reduction import Combiner, identity_of, with_axes
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess
from tensorkiln.targets import Target

_MOST_ITEMS = 256
#: So many neighbouring work-items should read neighbouring elements: along a row, and across rows.
_ITEMS_ALONG, _ELEMENTS_ACROSS = 32, 32
#: The most terms that are combined one after another: by a work-item alone, and in each round of a team's tree.
_LONGEST_CHAIN, _RADIX = 1024, 8


class RowReduction(RowSweep):
    """Each row, or each of its `parts`, has a team, whose members take turns along it and then pool their totals.

    Vectors and neighbouring work-items follow memory. If that runs along a row, they are in one team. If it runs
    across, they are in neighbouring teams.
    """

    def __init__(self, k: KernelBuilder, shape: Shape, order: Order, axes: Sequence[int], parts: int = 1) -> None:
        super().__init__(k, shape, order, axes)
        kept, swept = (tuple(shape[axis] for axis in each) for each in (self._kept, self._swept))
        self._lanes = lanes_dividing((1, *(swept if self._is_along else kept))[-1])
        self._row_lanes, step_lanes = (1, self._lanes) if self._is_along else (self._lanes, 1)
        self._rows, self._steps = in_vectors(kept, self._row_lanes), in_vectors(swept, step_lanes)
        rows, steps = sizes.product(self._rows), sizes.product(self._steps)
        share = ceil_divide(steps, parts)

        self._members, self._teams = self._arrange(guess(rows) * parts, guess(share), sizes.bounds(rows)[1])
        self.part, group = k.parallel(parts, ceil_divide(rows, self._teams))
        self._item = item = k.items(self._members * self._teams)
        #: How far apart the members of a team are among the group's items.
        self._spacing = 1 if self._is_along else self._teams
        self._member = item // self._spacing % self._members
        row = group * self._teams + (item // self._members if self._is_along else item % self._teams)
        # A team with no row of its own repeats the last, since it must come to the barriers.
        self._is_real = sizes.less(row, rows)
        self._row = k.let(row if self._is_real == 1 else sizes.minimum(row, rows - 1), below=rows)
        self._first = self.part * share
        self._count = steps if parts == 1 else sizes.clamp(steps - self._first, 0, share)
        self.length = self._count * step_lanes

    def _arrange(self, rows: int, steps: int, most_rows: int) -> tuple[int, int]:
        """How many members a team has, and how many teams a group."""
        gpu = gpu_of(self._k.target)
        most = min(_MOST_ITEMS, gpu.most_items)
        fewest_teams = 1 if self._is_along else min(_ELEMENTS_ACROSS // self._lanes, power_of_two(most_rows), most)
        to_fill = max(power_of_two(4 * gpu.lanes // max(rows, 1)), _ITEMS_ALONG if self._is_along else 1)
        members = min(to_fill, power_of_two(steps // (2 if self._is_along else 4)), most // fewest_teams)
        return members, min(max(min(GROUP_ITEMS, most) // members, fewest_teams), power_of_two(most_rows))

    def rows(self, cost: int = 0) -> Iterator[Index]:
        kept = tuple(self._shape[axis] for axis in self._kept)
        with self._k.vector(self._row_lanes):
            index = with_lane(self._k, sizes.unflatten(self._row, self._rows), kept)
            yield with_axes((0,) * len(self._shape), self._kept, index)

    def as_leader(self) -> AbstractContextManager[None]:
        """Act once for the row."""
        return self._k.when(self._is_real * sizes.less(self._member, 1))

    def elements(self, row: Index) -> Iterator[Index]:
        with self._k.when(self._is_real):
            yield from self._visit(row, 0, self._turns)

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        k = self._k

        def totals(parts: Iterator[Sequence[Value]], lanes: int) -> list[Value]:
            results = [k.variable(start, dtype, lanes=lanes) for start in starts]
            for values in parts:
                for result, value in zip(results, values, strict=True):
                    result.set(combine(result.get(), value))
            return [result.get() for result in results]

        def chain(first: Size, turns: Size) -> list[Value]:
            return totals(map(terms, self._visit(row, first, turns)), self._lanes)

        if sizes.proves_at_most(ceil_divide(self._count, self._members), _LONGEST_CHAIN):
            own = chain(0, self._turns)
        else:
            firsts = (block * _LONGEST_CHAIN for block in k.loop(ceil_divide(self._turns, _LONGEST_CHAIN)))
            own = totals((chain(at, sizes.minimum(self._turns - at, _LONGEST_CHAIN)) for at in firsts), self._lanes)
        return self._pooled([fold_lanes(each, combine) for each in own] if self._is_along else own, combine)

    @property
    def _turns(self) -> Size:
        """How many steps this member takes."""
        return (self._count + self._members - 1 - self._member) // self._members

    def _visit(self, row: Index, first: Size, turns: Size) -> Iterator[Index]:
        k, swept = self._k, tuple(self._shape[axis] for axis in self._swept)
        for turn in k.loop(turns, unroll=4):
            position = self._first + (first + turn) * self._members + self._member
            step = sizes.unflatten(k.let(position, below=sizes.product(self._steps)), self._steps)
            with k.vector(self._lanes) if self._is_along else nullcontext():
                yield with_axes(row, self._swept, with_lane(k, step, swept) if self._is_along else step)

    def _pooled(self, values: list[Value], combine: Combine) -> list[Value]:
        """Every member gets the totals of all, combined in the same order."""
        k, lanes, left = self._k, self._row_lanes, self._members
        if left == 1:
            return values
        pools = [k.local(value.dtype, self._members * self._teams * lanes) for value in values]

        def share(totals: list[Value]) -> None:
            for pool, total in zip(pools, totals, strict=True):
                pool.store(self._item * lanes, total)

        def gather(first: Size, count: int, apart: int) -> list[Value]:
            places = [(first + number * apart * self._spacing) * lanes for number in range(count)]
            return [functools.reduce(combine, [pool.load(place, lanes) for place in places]) for pool in pools]

        share(values)
        k.barrier()
        while left > _RADIX:
            left //= _RADIX
            with k.when(sizes.less(self._member, left)):
                share(gather(self._item, _RADIX, left))
            k.barrier()
        return gather(self._item - self._member * self._spacing, left, 1)


#: A work-group takes up to this many rows. More elements than that are worth a second dispatch, and that many a part.
_GROUP_ROWS, _WORTH_SPLITTING, _PART_ELEMENTS = 32, 1 << 15, 1 << 13


def parts_for(shape: Shape, axes: Sequence[int], target: Target) -> int:
    length = guess(sizes.product(shape[axis] for axis in axes))
    rows = guess(sizes.product(shape)) // max(length, 1)
    work, groups, cores = length * min(rows, _GROUP_ROWS), -(-rows // _GROUP_ROWS), cores_of(gpu_of(target))
    return 1 if work <= _WORTH_SPLITTING or groups >= 2 * cores else min(4 * cores // groups, work // _PART_ELEMENTS)


def joined_by(combiner: Combiner, partials: TensorType) -> SplitK:
    """For results that are stacked in front."""

    def join(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue(unstacked(x.order)), RowReduction.of(k, x, [0])
        for row in sweep.rows():
            total = sweep.fold(row, x.__getitem__, ops.SCALARS[combiner].lower, identity_of(combiner, x.dtype), x.dtype)
            with sweep.as_leader():
                store(row[1:], total)

    return SplitK(partials, join)


@dataclass(frozen=True)
class Sums:
    """Terms over a space, combined along some of its axes."""

    space: Shape
    axes: Sequence[int]
    #: `terms(index, *sources)` gives one term for each result that a row has.
    terms: Callable[..., list[Value]]
    #: Where in the node's result those go, for a row.
    places: Callable[[Index], Sequence[Index]]
    #: From the sources to the order in which to sweep the space, and to that of the result.
    orders: Callable[..., tuple[Order, Order]]
    combiner: Combiner = "add"

    def plan(self, kind: str, result: Tensor, reads: list[Read], target: Target, term_flops: int = 1) -> Plan:
        parts, dtype = parts_for(self.space, self.axes, target), result.dtype.computed
        combine, start = ops.SCALARS[self.combiner].lower, identity_of(self.combiner, dtype)

        def build(k: KernelBuilder, epilogue: Epilogue, *sources: Source) -> None:
            order, made = self.orders(*sources)
            store = epilogue(made if parts == 1 else stacked(made))
            sweep = RowReduction(k, self.space, order, self.axes, parts)
            for row in sweep.rows():
                places = self.places(row)
                totals = sweep.fold_each(
                    row, lambda at: self.terms(at, *sources), combine, [start] * len(places), dtype
                )
                with sweep.as_leader():
                    for place, total in zip(places, totals, strict=True):
                        store(place if parts == 1 else (sweep.part, *place), total)

        split = joined_by(self.combiner, TensorType(dtype, (parts, *result.shape))) if parts > 1 else None
        return Plan(kind, reads, build, term_flops * sizes.product(self.space), split)


def plan_reduce(node: Node, target: Target) -> Plan:
    reduce, (tensor,) = node.operator, node.inputs
    assert isinstance(reduce, ops.Reduce)
    sums = Sums(
        tensor.shape,
        reduce.axes,
        lambda at, x: [x[at]],
        lambda row: [row],
        lambda x: (x.order, x.order),
        reduce.combiner,
    )
    return sums.plan("reduce", node.output, [Read(tensor, is_once=True)], target)


def plan_weighted_sums(node: Node, target: Target) -> Plan:
    def terms(at: Index, weights: Source, x: Source, centers: Source) -> list[Value]:
        return [weights[at], weights[at] * (x[at] - centers[*at[:-1], 0])]

    def places(row: Index) -> list[Index]:
        return [(0, *row[:-1]), (1, *row[:-1])]

    shape = node.inputs[0].shape
    sums = Sums(
        shape, [len(shape) - 1], terms, places, lambda weights, x, centers: (x.order, statistics_order(x.order))
    )
    return sums.plan("weighted sums", node.output, [Read(x, is_once=True) for x in node.inputs], target, 4)


def plan_moments(node: Node, target: Target) -> Plan:
    (tensor,), dtype = node.inputs, node.output.dtype
    axes, length = [tensor.rank - 1], tensor.shape[-1]
    parts = parts_for(tensor.shape, axes, target)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        made = statistics_order(x.order)
        store = epilogue(made if parts == 1 else stacked(made))
        sweep = RowReduction(k, x.shape, x.order, axes, parts)
        for row in sweep.rows():
            moments = sweep.moments(row, x, is_centered=True)
            with sweep.as_leader():
                for number, value in enumerate([*moments, *[k.value(sweep.length, dtype)] * (parts > 1)]):
                    store((*[sweep.part] * (parts > 1), number, *row[:-1]), value)

    def join(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        """Each part has left a mean, a variance and its length, which may be zero."""
        store = epilogue(unstacked(x.order))
        sweep = RowReduction(k, ops.with_axis(x.shape, 1, 1), x.order, [0])

        def pooled(row: Index) -> tuple[Value, Value]:
            def average(term: Callable[[Value, Value], Value]) -> Value:
                def weighed(at: Index) -> Value:
                    mean, variance, count = (x[ops.with_axis(at, 1, number)] for number in range(3))
                    return where(count > 0, count * term(mean, variance), 0)

                return sweep.fold(row, weighed, operator.add, 0, dtype) / k.value(length, dtype)

            mean = average(lambda own, _: own)
            return mean, average(lambda own, spread: spread + (own - mean) * (own - mean))

        for row in sweep.rows():
            mean, variance = pooled(row)
            with sweep.as_leader():
                store((0, *row[2:]), mean)
                store((1, *row[2:]), variance)

    split = SplitK(TensorType(dtype, (parts, 3, *tensor.shape[:-1])), join) if parts > 1 else None
    return Plan("moments", [Read(tensor, is_once=True)], build, 4 * tensor.count, split)


def plan_group_statistics(node: Node, target: Target) -> Plan:
    statistics, (moments,) = node.operator, node.inputs
    assert isinstance(statistics, GroupStatistics)
    members = moments.shape[2] // statistics.groups
    space, dtype = (moments.shape[1], statistics.groups, members, *moments.shape[3:]), moments.dtype

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, scales: Result) -> None:
        store = epilogue(row_major(2))
        sweep = RowReduction(k, space, (0, 1, *range(3, len(space)), 2), range(2, len(space)))

        def moment(number: int, at: Index) -> Value:
            return x[number, at[0], at[1] * members + at[2], *at[3:]]

        for row in sweep.rows():
            count = k.value(sweep.length, dtype)
            mean = sweep.fold(row, lambda at: moment(0, at), operator.add, 0, dtype) / count

            def spread(at: Index, mean: Value = mean) -> Value:
                return moment(1, at) + (moment(0, at) - mean) * (moment(0, at) - mean)

            scale = 1 / sqrt(sweep.fold(row, spread, operator.add, 0, dtype) / count + statistics.epsilon)
            with sweep.as_leader():
                for member in k.loop(members):
                    store((row[0], row[1] * members + member), mean)
                    scales[row[0], row[1] * members + member] = scale

    return Plan("group statistics", [Read(moments)], build, 4 * moments.count)

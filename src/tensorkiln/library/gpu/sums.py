"""Reductions of every kind. One with few and long rows is cut into parts, which a second dispatch joins."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, sqrt, where
from tensorkiln.library.gpu.sweeps import Sweep
from tensorkiln.library.gpu.work import cores_of, gpu_of
from tensorkiln.library.plan import Epilogue, Order, Plan, Read, Source, Split, row_major, stacked, unstacked
from tensorkiln.library.rows import statistics_order
from tensorkiln.ops.forms import Result
from tensorkiln.ops.moments import GroupStatistics
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.sizes import Index, Shape, guess
from tensorkiln.targets import Target

#: A work-group takes up to this many rows. More elements than that are worth a second dispatch, and that many a part.
_GROUP_ROWS, _WORTH_SPLITTING, _PART_ELEMENTS = 32, 1 << 15, 1 << 13


def parts_for(shape: Shape, axes: Sequence[int], target: Target) -> int:
    length = guess(sizes.product(shape[axis] for axis in axes))
    rows = guess(sizes.product(shape)) // max(length, 1)
    work, groups, cores = length * min(rows, _GROUP_ROWS), -(-rows // _GROUP_ROWS), cores_of(gpu_of(target))
    return 1 if work <= _WORTH_SPLITTING or groups >= 2 * cores else min(4 * cores // groups, work // _PART_ELEMENTS)


def joined_by(combiner: Combiner, partials: TensorType) -> Split:
    """For results that are stacked in front."""

    def join(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue(unstacked(x.order)), Sweep.of(k, x, [0])
        for row in sweep.rows():
            total = sweep.fold(row, x.__getitem__, ops.SCALARS[combiner].lower, identity_of(combiner, x.dtype), x.dtype)
            with sweep.as_leader():
                store(row[1:], total)

    return Split(partials, join)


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
            sweep = Sweep(k, self.space, order, self.axes, parts)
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
        sweep = Sweep(k, x.shape, x.order, axes, parts)
        for row in sweep.rows():
            moments = sweep.moments(row, x, is_centered=True)
            with sweep.as_leader():
                for number, value in enumerate([*moments, *[k.value(sweep.length, dtype)] * (parts > 1)]):
                    store((*[sweep.part] * (parts > 1), number, *row[:-1]), value)

    def join(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        """Each part has left a mean, a variance and its length, which may be zero."""
        store = epilogue(unstacked(x.order))
        sweep = Sweep(k, ops.with_axis(x.shape, 1, 1), x.order, [0])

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

    split = Split(TensorType(dtype, (parts, 3, *tensor.shape[:-1])), join) if parts > 1 else None
    return Plan("moments", [Read(tensor, is_once=True)], build, 4 * tensor.count, split)


def plan_group_statistics(node: Node, target: Target) -> Plan:
    statistics, (moments,) = node.operator, node.inputs
    assert isinstance(statistics, GroupStatistics)
    members = moments.shape[2] // statistics.groups
    space, dtype = (moments.shape[1], statistics.groups, members, *moments.shape[3:]), moments.dtype

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, scales: Result) -> None:
        store = epilogue(row_major(2))
        sweep = Sweep(k, space, (0, 1, *range(3, len(space)), 2), range(2, len(space)))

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

"""Row reductions, with deterministic split-K if rows are few and long: all that CPUs and GPUs have in common."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node, Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Read, SplitK, Store, innermost, stacked, unstacked
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.sizes import Index, Shape, Size
from tensorkiln.targets import Target

Combine = Callable[[Value, Value], Value]


class RowReduction:
    """Reduces a tensor row by row, a row being all the elements along the reduced axes.

    With several `splits`, a task has only one part of each of its rows: `split` is its number, and `length` its length.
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
        """`source` is given if the terms are its elements."""
        self._k, self._shape, self._splits, self._source = k, shape, splits, source
        self.split: Size = 0
        self._kept = [axis for axis in order if axis not in axes and shape[axis] != 1]
        self._reduced = [axis for axis in order if axis in axes and shape[axis] != 1]
        self._is_along = innermost(order, shape) in self._reduced
        self.length = sizes.product(shape[axis] for axis in axes)

    @classmethod
    def of(cls, k: KernelBuilder, x: Accessor, axes: Sequence[int], splits: Size = 1) -> Self:
        return cls(k, x.shape, x.order, axes, splits, x)

    @staticmethod
    def choose_splits(shape: Shape, axes: Sequence[int], target: Target) -> Size:
        """By the sizes alone, so that results do not depend on the number of threads."""
        raise NotImplementedError

    @staticmethod
    def prefers_decomposition(shape: Shape, axes: Sequence[int], target: Target) -> bool:
        """Whether a norm or a softmax gains more by splitting its reductions than it loses by several dispatches."""
        return False

    def rows(self, cost: int) -> Iterator[Index]:
        """This task's rows, each as the index of its first element. `cost` is the work on one element."""
        raise NotImplementedError

    def as_leader(self) -> AbstractContextManager[None]:
        """Act once for the row, however many work-items share it."""
        return nullcontext()

    def elements(self, row: Index) -> Iterator[Index]:
        raise NotImplementedError

    def prefetch(self, index: Index, store: Store) -> None:
        """In a pass that is bound by arithmetic, fetch this element's result, and its counterpart in the next row."""

    def begin_passes(self, row: Index, store: Store) -> Store:
        """Before several passes over a row, of which the last stores all its `elements` through what this gives."""
        return store

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        """Reduce each of several terms over the row, in one pass."""
        raise NotImplementedError

    def fold(self, row: Index, term: Callable[[Index], Value], combine: Combine, start: float, dtype: DType) -> Value:
        return self.fold_each(row, lambda index: [term(index)], combine, [start], dtype)[0]

    def moments(self, row: Index, x: Accessor, *, is_centered: bool) -> tuple[Value, Value]:
        """The mean, or zero, and the variance about it. It takes two passes, since `E[x²] - E[x]²` cancels badly."""
        dtype = x.dtype.computed
        length = self._k.value(self.length, dtype)
        mean = (
            self.fold(row, x.__getitem__, operator.add, 0, dtype) / length if is_centered else self._k.value(0, dtype)
        )
        return mean, self.fold(row, lambda at: (x[at] - mean) * (x[at] - mean), operator.add, 0, dtype) / length


def statistics_order(order: Order) -> Order:
    """For statistics along the last axis of a tensor in that order, which are stacked in front."""
    return stacked(tuple(axis for axis in order if axis != len(order) - 1))


def combine_partials(kind: type[RowReduction], combiner: Combiner, partials: TensorType) -> SplitK:
    """Split-K whose partial results are stacked along a new first axis."""
    combine, start = ops.SCALARS[combiner].lower, identity_of(combiner, partials.dtype)

    def combine_splits(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        store, reducer = epilogue(unstacked(x.order)), kind.of(k, x, [0])
        for row in reducer.rows(cost=2):
            total = reducer.fold(row, x.__getitem__, combine, start, x.dtype)
            with reducer.as_leader():
                store(row[1:], total)

    return SplitK(partials, combine_splits)


@dataclass(frozen=True)
class Reduction:
    """A reduction of arbitrary terms over an index space, along some of its axes."""

    kind: type[RowReduction]
    space: Shape
    axes: Sequence[int]
    #: `terms(index, *sources)` gives one term for each result that a row has.
    terms: Callable[..., list[Value]]
    #: Where in the node's result those go, for a row.
    result_indices: Callable[[Index], Sequence[Index]]
    #: From the sources to the order in which to visit the space, and to that of the result.
    orders: Callable[..., tuple[Order, Order]]
    combiner: Combiner = "add"

    def plan(self, name: str, result: Tensor, reads: list[Read], target: Target, term_flops: int = 1) -> Plan:
        splits, dtype = self.kind.choose_splits(self.space, self.axes, target), result.dtype.computed
        combine, start = ops.SCALARS[self.combiner].lower, identity_of(self.combiner, dtype)

        def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
            order, made = self.orders(*sources)
            store = epilogue(made if splits == 1 else stacked(made))
            source = sources[0] if len(sources) == 1 and sources[0].shape == self.space else None
            reducer = self.kind(k, self.space, order, self.axes, splits, source)
            for row in reducer.rows(cost=1 + term_flops):
                result_indices = self.result_indices(row)
                totals = reducer.fold_each(
                    row, lambda at: self.terms(at, *sources), combine, [start] * len(result_indices), dtype
                )
                with reducer.as_leader():
                    for index, total in zip(result_indices, totals, strict=True):
                        store(index if splits == 1 else (reducer.split, *index), total)

        partials = TensorType(dtype, (splits, *result.shape))
        split_k = combine_partials(self.kind, self.combiner, partials) if splits != 1 else None
        return Plan(name, reads, build, term_flops * sizes.product(self.space), split_k)


def plan_reduce(kind: type[RowReduction], node: Node, target: Target) -> Plan:
    reduce, (tensor,) = node.operator, node.inputs
    assert isinstance(reduce, ops.Reduce)
    reduction = Reduction(
        kind,
        tensor.shape,
        reduce.axes,
        lambda at, x: [x[at]],
        lambda row: [row],
        lambda x: (x.order, x.order),
        reduce.combiner,
    )
    return reduction.plan("reduce", node.output, [Read(tensor, is_once=True)], target)


def plan_weighted_sums(kind: type[RowReduction], node: Node, target: Target) -> Plan:
    def terms(at: Index, weights: Accessor, x: Accessor, centers: Accessor) -> list[Value]:
        return [weights[at], weights[at] * (x[at] - centers[*at[:-1], 0])]

    def result_indices(row: Index) -> list[Index]:
        return [(0, *row[:-1]), (1, *row[:-1])]

    shape = node.inputs[0].shape
    reduction = Reduction(
        kind,
        shape,
        [len(shape) - 1],
        terms,
        result_indices,
        lambda weights, x, centers: (x.order, statistics_order(x.order)),
    )
    return reduction.plan("weighted sums", node.output, [Read(x, is_once=True) for x in node.inputs], target, 4)


def plan_moments(kind: type[RowReduction], node: Node, target: Target) -> Plan:
    (tensor,), dtype = node.inputs, node.output.dtype
    axes, length = [tensor.rank - 1], tensor.shape[-1]
    splits = kind.choose_splits(tensor.shape, axes, target)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        made = statistics_order(x.order)
        store = epilogue(made if splits == 1 else stacked(made))
        reducer = kind.of(k, x, axes, splits)
        for row in reducer.rows(cost=6):
            moments = reducer.moments(row, x, is_centered=True)
            with reducer.as_leader():
                for number, value in enumerate([*moments, *[k.value(reducer.length, dtype)] * (splits != 1)]):
                    store((*[reducer.split] * (splits != 1), number, *row[:-1]), value)

    def combine_splits(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        """Each split has left a mean, a variance and its length, which may be zero."""
        store = epilogue(unstacked(x.order))
        reducer = kind(k, ops.with_axis(x.shape, 1, 1), x.order, [0])

        def pooled(row: Index) -> tuple[Value, Value]:
            def average(term: Callable[[Value, Value], Value]) -> Value:
                def weighed(at: Index) -> Value:
                    mean, variance, count = (x[ops.with_axis(at, 1, number)] for number in range(3))
                    return where(count > 0, count * term(mean, variance), 0)

                return reducer.fold(row, weighed, operator.add, 0, dtype) / k.value(length, dtype)

            mean = average(lambda own, _: own)
            return mean, average(lambda own, variance: variance + (own - mean) * (own - mean))

        for row in reducer.rows(cost=2):
            mean, variance = pooled(row)
            with reducer.as_leader():
                store((0, *row[2:]), mean)
                store((1, *row[2:]), variance)

    split_k = SplitK(TensorType(dtype, (splits, 3, *tensor.shape[:-1])), combine_splits) if splits != 1 else None
    return Plan("moments", [Read(tensor, is_once=True)], build, 4 * tensor.count, split_k)

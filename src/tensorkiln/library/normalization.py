"""Row reductions, and the norm and softmax kernels that CPUs and GPUs build on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, greater, math, sqrt, where
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Read, innermost, stacked
from tensorkiln.sizes import Index, Shape
from tensorkiln.targets import Target

Combine = Callable[[Value, Value], Value]


class RowReduction:
    """Reduces a tensor row by row, a row being all the elements along the reduced axes."""

    def __init__(self, k: KernelBuilder, shape: Shape, order: Order, axes: Sequence[int]) -> None:
        self._k, self._shape = k, shape
        self._kept = [axis for axis in order if axis not in axes and shape[axis] != 1]
        self._reduced = [axis for axis in order if axis in axes and shape[axis] != 1]
        self._is_along = innermost(order, shape) in self._reduced
        self.length = sizes.product(shape[axis] for axis in axes)

    @classmethod
    def of(cls, k: KernelBuilder, x: Accessor, axes: Sequence[int]) -> Self:
        return cls(k, x.shape, x.order, axes)

    def rows(self, cost: int) -> Iterator[Index]:
        """This task's rows, each as the index of its first element. `cost` is the work on one element."""
        raise NotImplementedError

    def elements(self, row: Index) -> Iterator[Index]:
        raise NotImplementedError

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


def plan_normalize(kind: type[RowReduction], node: Node, target: Target) -> Plan:
    norm, (tensor,) = node.operator, node.inputs
    assert isinstance(norm, ops.Normalize)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        store, reducer = epilogue(x.order), kind.of(k, x, norm.axes)
        for row in reducer.rows(cost=12):
            mean, variance = reducer.moments(row, x, is_centered=norm.is_centered)
            scale = 1 / sqrt(variance + norm.epsilon)
            for index in reducer.elements(row):
                store(index, (x[index] - mean) * scale)

    return Plan("norm", [Read(tensor)], build, 6 * tensor.count)


def plan_softmax(kind: type[RowReduction], node: Node, target: Target) -> Plan:
    softmax, (tensor,) = node.operator, node.inputs
    assert isinstance(softmax, ops.Softmax)
    dtype = tensor.dtype.computed
    exp = math.exp_nonpositive if dtype.bits == 32 else math.exp

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        store, reducer = epilogue(x.order), kind.of(k, x, (softmax.axis,))
        for row in reducer.rows(cost=24):
            # A NaN may slip past the maximum, but not past the sum.
            row_max = reducer.fold(row, x.__getitem__, greater, dtype.lowest, dtype)

            def total(term: Callable[[Value], Value], row: Index = row, row_max: Value = row_max) -> Value:
                return reducer.fold(row, lambda index: term(x[index] - row_max), operator.add, 0, dtype)

            if softmax.is_log:
                ties = total(lambda shifted: shifted.equals(0).to(dtype))
                scale = math.log1p(ties - 1 + total(lambda shifted: where(shifted.equals(0), 0, exp(shifted))))
            else:
                scale = 1 / total(exp)
            for index in reducer.elements(row):
                shifted = x[index] - row_max
                store(index, shifted - scale if softmax.is_log else exp(shifted) * scale)

    return Plan("softmax", [Read(tensor)], build, 24 * tensor.count)

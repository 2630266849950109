"""Reductions, norms and softmax: kernels that sweep some axes of a tensor once or a few times."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes, greater, math, sqrt, where
from tensorkiln.library.cpu.work import Span, blocks, share_out
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, innermost
from tensorkiln.ops.reduction import identity_of, with_axes
from tensorkiln.sizes import Index, Size, ceil_divide
from tensorkiln.targets import Target

Combine = Callable[[Value, Value], Value]
Position = TypeVar("Position")

#: The most terms that are combined one after another.
_LONGEST_CHAIN = 1024


class Sweep:
    """Visits a tensor row by row, a row being all the elements along some axes.

    Vectors follow memory. If that runs along a row, they hold neighbouring elements of it, and their lanes are folded
    at the end. If it runs across, each lane is a row of its own.
    """

    def __init__(self, k: KernelBuilder, x: Source, axes: tuple[int, ...]) -> None:
        self._k, self._shape = k, x.shape
        self._kept = [axis for axis in x.order if axis not in axes and x.shape[axis] != 1]
        self._swept = [axis for axis in x.order if axis in axes and x.shape[axis] != 1]
        self._is_along = innermost(x.order, x.shape) in self._swept
        self.length = sizes.product(x.shape[axis] for axis in axes)

    def rows(self, cost: int) -> Iterator[Index]:
        """This task's rows, each as the index of its first element. `cost` is the work on one element."""
        k, origin = self._k, (0,) * len(self._shape)
        extents = [self._shape[axis] for axis in self._kept]
        if self._is_along or not extents:
            for kept in share_out(k, extents, self.length * cost):
                yield with_axes(origin, self._kept, kept)
            return
        lanes = self._lanes_for(extents[-1])
        for *outer, block in share_out(k, (*extents[:-1], ceil_divide(extents[-1], lanes)), lanes * self.length * cost):
            span = Span.of(block, lanes, extents[-1])
            with k.vector(lanes, active=span.count) as lane:
                yield with_axes(origin, self._kept, (*outer, k.let(span.start + lane, below=extents[-1])))

    def elements(self, row: Index) -> Iterator[Index]:
        k, extents = self._k, [self._shape[axis] for axis in self._swept]
        for outer in k.loops(extents[:-1] if self._is_along else extents):
            if not self._is_along:
                yield with_axes(row, self._swept, outer)
                continue
            for last in k.vectors(extents[-1]):
                yield with_axes(row, self._swept, (*outer, last))

    def fold(self, row: Index, term: Callable[[Index], Value], combine: Combine, start: float, dtype: DType) -> Value:
        return self.fold_each(row, lambda index: [term(index)], combine, [start], dtype)[0]

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        """Each axis, and each block of a long one, has a total of its own, so that rounding errors do not pile up."""
        k = self._k
        lanes = self._lanes_for(self._shape[self._swept[-1]]) if self._is_along else k.lanes

        def total(positions: Iterable[Position], parts: Callable[[Position], list[Value]]) -> list[Value]:
            results = [k.variable(start, dtype, lanes=lanes) for start in starts]
            for position in positions:
                for result, part in zip(results, parts(position), strict=True):
                    result.set(combine(result.get(), part))
            return [result.get() for result in results]

        def sweep(index: Index, axes: list[int]) -> list[Value]:
            if not axes:
                return terms(index)
            extent, is_vector = self._shape[axes[0]], self._is_along and len(axes) == 1
            length = _LONGEST_CHAIN * (lanes if is_vector else 1)

            def block(span: Span) -> list[Value]:
                steps = k.vectors(span.count, lanes=lanes) if is_vector else k.loop(span.count)
                at = (ops.with_axis(index, axes[0], k.let(span.start + step, below=extent)) for step in steps)
                return total(at, lambda inner: sweep(inner, axes[1:]))

            is_short = sizes.proves_at_most(extent, length)
            return block(Span(0, extent)) if is_short else total(blocks(k, extent, length), block)

        return [fold_lanes(result, combine) if self._is_along else result for result in sweep(row, self._swept)]

    def moments(self, row: Index, x: Source, *, is_centered: bool) -> tuple[Value, Value]:
        """The mean, or zero, and the mean square about it. The shortcut through the plain mean square cancels badly."""
        dtype = x.dtype.computed
        length = self._k.value(self.length, dtype)
        mean = (
            self.fold(row, x.__getitem__, operator.add, 0, dtype) / length if is_centered else self._k.value(0, dtype)
        )
        return mean, self.fold(row, lambda at: (x[at] - mean) * (x[at] - mean), operator.add, 0, dtype) / length

    def _lanes_for(self, extent: Size) -> int:
        """Several registers' worth where that leaves no tail, since one chain of additions waits on itself."""
        width = self._k.width
        widest = next((width * count for count in (4, 2) if extent % (width * count) == 0), width)
        return self._k.lanes_for(extent, widest)


def plan_reduce(node: Node, target: Target) -> Plan:
    reduce, (tensor,) = node.operator, node.inputs
    assert isinstance(reduce, ops.Reduce)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue(x.order), Sweep(k, x, reduce.axes)
        combine, start = ops.SCALARS[reduce.combiner].lower, identity_of(reduce.combiner, x.dtype)
        for row in sweep.rows(cost=2):
            store(row, sweep.fold(row, x.__getitem__, combine, start, x.dtype.computed))

    return Plan("reduce", [Read(tensor, is_once=True)], build, tensor.count)


def plan_normalize(node: Node, target: Target) -> Plan:
    norm, (tensor,) = node.operator, node.inputs
    assert isinstance(norm, ops.Normalize)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue(x.order), Sweep(k, x, norm.axes)
        for row in sweep.rows(cost=12):
            mean, variance = sweep.moments(row, x, is_centered=norm.is_centered)
            scale = 1 / sqrt(variance + norm.epsilon)
            for index in sweep.elements(row):
                store(index, (x[index] - mean) * scale)

    return Plan("norm", [Read(tensor)], build, 6 * tensor.count)


def plan_moments(node: Node, target: Target) -> Plan:
    (tensor,) = node.inputs
    last = tensor.rank - 1

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue((0, *(axis + 1 for axis in x.order if axis != last))), Sweep(k, x, (last,))
        for row in sweep.rows(cost=6):
            mean, variance = sweep.moments(row, x, is_centered=True)
            store((0, *row[:-1]), mean)
            store((1, *row[:-1]), variance)

    return Plan("moments", [Read(tensor, is_once=True)], build, 4 * tensor.count)


def plan_weighted_sums(node: Node, target: Target) -> Plan:
    last = node.inputs[0].rank - 1

    def build(k: KernelBuilder, epilogue: Epilogue, weights: Source, x: Source, centers: Source) -> None:
        store, sweep = epilogue((0, *(axis + 1 for axis in x.order if axis != last))), Sweep(k, x, (last,))
        for row in sweep.rows(cost=6):
            center = centers[row]

            def terms(at: Index) -> list[Value]:
                return [weights[at], weights[at] * (x[at] - center)]

            for number, total in enumerate(sweep.fold_each(row, terms, operator.add, [0, 0], x.dtype)):
                store((number, *row[:-1]), total)

    reads = [Read(tensor, is_once=True) for tensor in node.inputs]
    return Plan("weighted sums", reads, build, 4 * node.inputs[0].count)


def plan_softmax(node: Node, target: Target) -> Plan:
    softmax, (tensor,) = node.operator, node.inputs
    assert isinstance(softmax, ops.Softmax)
    dtype = tensor.dtype.computed
    exp = math.exp_nonpositive if dtype.bits == 32 else math.exp

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue(x.order), Sweep(k, x, (softmax.axis,))
        for row in sweep.rows(cost=24):
            # A NaN may slip past the maximum, but not past the sum.
            top = sweep.fold(row, x.__getitem__, greater, dtype.lowest, dtype)

            def total(term: Callable[[Value], Value], row: Index = row, top: Value = top) -> Value:
                return sweep.fold(row, lambda index: term(x[index] - top), operator.add, 0, dtype)

            if softmax.is_log:
                ties = total(lambda shifted: shifted.equals(0).to(dtype))
                scale = math.log1p(ties - 1 + total(lambda shifted: where(shifted.equals(0), 0, exp(shifted))))
            else:
                scale = 1 / total(exp)
            for index in sweep.elements(row):
                shifted = x[index] - top
                store(index, shifted - scale if softmax.is_log else exp(shifted) * scale)

    return Plan("softmax", [Read(tensor)], build, 24 * tensor.count)

"""Vectorised row reductions on CPUs: reduce, moments and weighted sums."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes
from tensorkiln.library.cpu.partition import Chunk, blocks, parallel_for, unrolled_lanes
from tensorkiln.library.normalization import Combine, RowReduction, statistics_order
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read
from tensorkiln.ops.reduction import identity_of, with_axes
from tensorkiln.sizes import Index, ceil_divide
from tensorkiln.targets import Target

Position = TypeVar("Position")

#: The most terms that are combined one after another.
_MAX_CHAIN = 1024


class CpuRowReduction(RowReduction):
    """Vectors follow memory.

    If that runs along a row, they hold neighbouring elements of it, and a horizontal reduction ends the row. If it runs
    across, each lane is a row of its own.
    """

    def rows(self, cost: int) -> Iterator[Index]:
        k, origin = self._k, (0,) * len(self._shape)
        extents = [self._shape[axis] for axis in self._kept]
        if self._is_along or not extents:
            for kept in parallel_for(k, extents, self.length * cost):
                yield with_axes(origin, self._kept, kept)
            return
        lanes = unrolled_lanes(k, extents[-1])
        units = (*extents[:-1], ceil_divide(extents[-1], lanes))
        for *outer, block in parallel_for(k, units, lanes * self.length * cost):
            chunk = Chunk.of(block, lanes, extents[-1])
            with k.vector(lanes, active=chunk.count) as lane:
                yield with_axes(origin, self._kept, (*outer, k.let(chunk.start + lane, below=extents[-1])))

    def elements(self, row: Index) -> Iterator[Index]:
        k, extents = self._k, [self._shape[axis] for axis in self._reduced]
        for outer in k.loops(extents[:-1] if self._is_along else extents):
            if not self._is_along:
                yield with_axes(row, self._reduced, outer)
                continue
            for last in k.vectors(extents[-1]):
                yield with_axes(row, self._reduced, (*outer, last))

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        """Cascade summation: each axis, and each block of a long one, has its own total, to bound rounding errors."""
        k = self._k
        lanes = unrolled_lanes(k, self._shape[self._reduced[-1]]) if self._is_along else k.lanes

        def total(positions: Iterable[Position], values_at: Callable[[Position], list[Value]]) -> list[Value]:
            results = [k.variable(start, dtype, lanes=lanes) for start in starts]
            for position in positions:
                for result, value in zip(results, values_at(position), strict=True):
                    result.set(combine(result.get(), value))
            return [result.get() for result in results]

        def reduce_axes(index: Index, axes: list[int]) -> list[Value]:
            if not axes:
                return terms(index)
            extent, is_vector = self._shape[axes[0]], self._is_along and len(axes) == 1
            length = _MAX_CHAIN * (lanes if is_vector else 1)

            def block(chunk: Chunk) -> list[Value]:
                steps = k.vectors(chunk.count, lanes=lanes) if is_vector else k.loop(chunk.count)
                at = (ops.with_axis(index, axes[0], k.let(chunk.start + step, below=extent)) for step in steps)
                return total(at, lambda inner: reduce_axes(inner, axes[1:]))

            is_short = sizes.proves_at_most(extent, length)
            return block(Chunk(0, extent)) if is_short else total(blocks(k, extent, length), block)

        return [fold_lanes(result, combine) if self._is_along else result for result in reduce_axes(row, self._reduced)]


def plan_reduce(node: Node, target: Target) -> Plan:
    reduce, (tensor,) = node.operator, node.inputs
    assert isinstance(reduce, ops.Reduce)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        store, reducer = epilogue(x.order), CpuRowReduction.of(k, x, reduce.axes)
        combine, start = ops.SCALARS[reduce.combiner].lower, identity_of(reduce.combiner, x.dtype)
        for row in reducer.rows(cost=2):
            store(row, reducer.fold(row, x.__getitem__, combine, start, x.dtype.computed))

    return Plan("reduce", [Read(tensor, is_once=True)], build, tensor.count)


def plan_moments(node: Node, target: Target) -> Plan:
    (tensor,) = node.inputs
    last = tensor.rank - 1

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        store, reducer = epilogue(statistics_order(x.order)), CpuRowReduction.of(k, x, (last,))
        for row in reducer.rows(cost=6):
            mean, variance = reducer.moments(row, x, is_centered=True)
            store((0, *row[:-1]), mean)
            store((1, *row[:-1]), variance)

    return Plan("moments", [Read(tensor, is_once=True)], build, 4 * tensor.count)


def plan_weighted_sums(node: Node, target: Target) -> Plan:
    last = node.inputs[0].rank - 1

    def build(k: KernelBuilder, epilogue: Epilogue, weights: Accessor, x: Accessor, centers: Accessor) -> None:
        store, reducer = epilogue(statistics_order(x.order)), CpuRowReduction.of(k, x, (last,))
        for row in reducer.rows(cost=6):
            center = centers[row]

            def terms(at: Index) -> list[Value]:
                return [weights[at], weights[at] * (x[at] - center)]

            for number, total in enumerate(reducer.fold_each(row, terms, operator.add, [0, 0], x.dtype)):
                store((number, *row[:-1]), total)

    reads = [Read(tensor, is_once=True) for tensor in node.inputs]
    return Plan("weighted sums", reads, build, 4 * node.inputs[0].count)

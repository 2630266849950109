"""Sweeping some axes of a tensor with vectors, and the reductions that do no more than that."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes
from tensorkiln.library.cpu.partition import Span, blocks, share_out, wide_lanes
from tensorkiln.library.normalization import Combine, RowSweep, statistics_order
from tensorkiln.library.plan import Epilogue, Plan, Read, Source
from tensorkiln.ops.reduction import identity_of, with_axes
from tensorkiln.sizes import Index, ceil_divide
from tensorkiln.targets import Target

Position = TypeVar("Position")

#: The most terms that are combined one after another.
_LONGEST_CHAIN = 1024


class RowReduction(RowSweep):
    """Vectors follow memory.

    If that runs along a row, they hold neighbouring elements of it, and their lanes are folded at the end. If it runs
    across, each lane is a row of its own.
    """

    def rows(self, cost: int) -> Iterator[Index]:
        k, origin = self._k, (0,) * len(self._shape)
        extents = [self._shape[axis] for axis in self._kept]
        if self._is_along or not extents:
            for kept in share_out(k, extents, self.length * cost):
                yield with_axes(origin, self._kept, kept)
            return
        lanes = wide_lanes(k, extents[-1])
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

    def fold_each(
        self, row: Index, terms: Callable[[Index], list[Value]], combine: Combine, starts: list[float], dtype: DType
    ) -> list[Value]:
        """Each axis, and each block of a long one, has a total of its own, so that rounding errors do not pile up."""
        k = self._k
        lanes = wide_lanes(k, self._shape[self._swept[-1]]) if self._is_along else k.lanes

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


def plan_reduce(node: Node, target: Target) -> Plan:
    reduce, (tensor,) = node.operator, node.inputs
    assert isinstance(reduce, ops.Reduce)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue(x.order), RowReduction.of(k, x, reduce.axes)
        combine, start = ops.SCALARS[reduce.combiner].lower, identity_of(reduce.combiner, x.dtype)
        for row in sweep.rows(cost=2):
            store(row, sweep.fold(row, x.__getitem__, combine, start, x.dtype.computed))

    return Plan("reduce", [Read(tensor, is_once=True)], build, tensor.count)


def plan_moments(node: Node, target: Target) -> Plan:
    (tensor,) = node.inputs
    last = tensor.rank - 1

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source) -> None:
        store, sweep = epilogue(statistics_order(x.order)), RowReduction.of(k, x, (last,))
        for row in sweep.rows(cost=6):
            mean, variance = sweep.moments(row, x, is_centered=True)
            store((0, *row[:-1]), mean)
            store((1, *row[:-1]), variance)

    return Plan("moments", [Read(tensor, is_once=True)], build, 4 * tensor.count)


def plan_weighted_sums(node: Node, target: Target) -> Plan:
    last = node.inputs[0].rank - 1

    def build(k: KernelBuilder, epilogue: Epilogue, weights: Source, x: Source, centers: Source) -> None:
        store, sweep = epilogue(statistics_order(x.order)), RowReduction.of(k, x, (last,))
        for row in sweep.rows(cost=6):
            center = centers[row]

            def terms(at: Index) -> list[Value]:
                return [weights[at], weights[at] * (x[at] - center)]

            for number, total in enumerate(sweep.fold_each(row, terms, operator.add, [0, 0], x.dtype)):
                store((number, *row[:-1]), total)

    reads = [Read(tensor, is_once=True) for tensor in node.inputs]
    return Plan("weighted sums", reads, build, 4 * node.inputs[0].count)

"""Cutting work into tasks and blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.kernel import KernelBuilder
from tensorkiln.sizes import Index, Size, ceil_divide, maximum, minimum, product, unflatten

#: About two microseconds of arithmetic, in operations on single elements. Less is not worth waking another core for.
TASK_WORK = 1 << 16


@dataclass(frozen=True)
class Span:
    start: Size
    count: Size

    @staticmethod
    def of(block: Size, length: Size, extent: Size) -> Span:
        """One of the blocks of that length which cover `range(extent)`. The last may be short."""
        return Span(block * length, minimum(length, extent - block * length))


def blocks(k: KernelBuilder, extent: Size, length: Size) -> Iterator[Span]:
    for block in k.loop(ceil_divide(extent, length)):
        yield Span.of(block, length, extent)


def share_out(k: KernelBuilder, units: Sequence[Size], unit_work: Size) -> Iterator[Index]:
    """Loop over this task's share of a space of units, having made each task a run of them that is worth its cost."""
    run = maximum(1, TASK_WORK // maximum(unit_work, 1))
    count = product(units)
    (task,) = k.parallel(ceil_divide(count, run))
    span = Span.of(task, run, count)
    for step in k.loop(span.count):
        yield locate(k, span.start + step, units)


def locate(k: KernelBuilder, position: Size, shape: Sequence[Size]) -> Index:
    """The index at a position that is promised to lie inside the shape."""
    return unflatten(k.let(position, below=product(shape)), shape)


def wide_lanes(k: KernelBuilder, extent: Size) -> int:
    """Several registers' worth where that leaves no tail, since one chain of additions waits on itself."""
    return k.lanes_for(extent, next((k.width * count for count in (4, 2) if extent % (k.width * count) == 0), k.width))

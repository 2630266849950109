"""Loop tiling on CPUs: parallel loops, blocked loops, and a transpose that is blocked in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from tensorkiln.dtypes import FLOAT32
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Pointer, Value, transpose
from tensorkiln.sizes import Index, Size, bounds, ceil_divide, maximum, minimum, product, unflatten
from tensorkiln.targets import Target

#: About two microseconds of arithmetic, in operations on single elements. Less is not worth waking another core for.
TASK_WORK = 1 << 16


@dataclass(frozen=True)
class Chunk:
    start: Size
    count: Size

    @staticmethod
    def of(block: Size, length: Size, extent: Size) -> Chunk:
        """One of the blocks of that length which cover `range(extent)`. The last may be short."""
        return Chunk(block * length, minimum(length, extent - block * length))


def blocks(k: KernelBuilder, extent: Size, length: Size) -> Iterator[Chunk]:
    for block in k.loop(ceil_divide(extent, length)):
        yield Chunk.of(block, length, extent)


def parallel_for(k: KernelBuilder, units: Sequence[Size], unit_work: Size) -> Iterator[Index]:
    """A parallel loop over a space of units. Each task takes a run of them that is worth waking a core for."""
    run = maximum(1, TASK_WORK // maximum(unit_work, 1))
    count = product(units)
    (task,) = k.parallel(ceil_divide(count, run))
    chunk = Chunk.of(task, run, count)
    for step in k.loop(chunk.count):
        yield delinearize(k, chunk.start + step, units)


def delinearize(k: KernelBuilder, position: Size, shape: Sequence[Size]) -> Index:
    """The index at a position that is promised to lie inside the shape."""
    return unflatten(k.let(position, below=product(shape)), shape)


def clear(k: KernelBuilder, memory: Pointer, count: Size, lanes: int | None = None) -> None:
    for position in k.vectors(count, lanes=lanes):
        memory[position] = 0


def unrolled_lanes(k: KernelBuilder, extent: Size) -> int:
    """Several registers' worth of lanes where that leaves no tail, to hide the latency of a chain of additions."""
    return k.lanes_for(extent, next((k.width * count for count in (4, 2) if extent % (k.width * count) == 0), k.width))


def copy_transposed(
    k: KernelBuilder,
    rows: Size,
    columns: Size,
    load: Callable[[Size, Size], Value],
    store: Callable[[Size, Size, Value], None],
) -> None:
    """`store(row, column, load(row, column))` for 32-bit elements: loads run along a row, and stores down a column."""
    side = k.width
    square = k.scratch(FLOAT32, side * side)
    for down in blocks(k, rows, side):
        for across in blocks(k, columns, side):
            dtype = FLOAT32
            for row in k.loop(down.count):
                with k.vector(active=across.count) as lane:
                    value = load(k.let(down.start + row, below=rows), k.let(across.start + lane, below=columns))
                    square.store(row * side, value.splat(side).bitcast(FLOAT32))
                    dtype = value.dtype
            k.call(_transpose_square(k.target), square)
            for column in k.loop(across.count):
                for lane in k.vectors(down.count, lanes=k.lanes_for(bounds(rows)[1])):
                    value = square.load(column * side, k.lanes).bitcast(dtype)
                    store(k.let(down.start + lane, below=rows), k.let(across.start + column, below=columns), value)


@cache
def _transpose_square(target: Target) -> Function:
    k = Builder(target, "transpose_square")
    square = k.pointer(k.parameter(ADDRESS), FLOAT32)
    for row, value in enumerate(transpose([square.load(row * k.width, k.width) for row in range(k.width)])):
        square.store(row * k.width, value)
    return k.function

"""Loop tiling on CPUs: parallel loops, blocked loops, and transposes that are done in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, UINT8, UINT16, DType
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Pointer, Value, pick, transpose
from tensorkiln.sizes import Index, Shape, Size, bounds, ceil_divide, maximum, minimum, product, unflatten
from tensorkiln.targets import Target

#: About two microseconds of arithmetic, in operations on single elements. Less is not worth waking another core for.
TASK_WORK = 1 << 16

#: The type in which a transpose moves elements of each size.
_HELD = {1: UINT8, 2: UINT16, 4: FLOAT32, 8: FLOAT64}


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


def even_share(k: KernelBuilder, number: Size, count: Size, extent: Size, unit: Size) -> Chunk:
    """One of `count` runs of whole units, which differ by one unit at most."""
    units = ceil_divide(extent, unit)
    first, stop = (k.let(each * units // maximum(count, 1), below=units + 1) * unit for each in (number, number + 1))
    return Chunk(first, minimum(stop, extent) - first)


def parallel_for(k: KernelBuilder, units: Sequence[Size], unit_work: Size) -> Iterator[Index]:
    """A parallel loop over a space of units. Each task takes a run of them that is worth waking a core for."""
    chunk = _own_run(k, product(units), unit_work)
    for step in k.loop(chunk.count):
        yield delinearize(k, chunk.start + step, units)


def parallel_indices(k: KernelBuilder, units: Sequence[Size], unit_work: Size) -> Iterator[Index]:
    """`parallel_for` for units that may be tiny. Counters with carries take the place of divisions by dynamic sizes."""
    axes = [axis for axis, extent in enumerate(units) if extent != 1]
    if all(isinstance(units[axis], int) for axis in axes[1:]):
        yield from parallel_for(k, units, unit_work)
        return
    chunk = _own_run(k, product(units), unit_work)
    first = delinearize(k, chunk.start, units)
    counters = {axis: k.variable(first[axis]) for axis in axes}

    def advance(axis: int, *outer: int) -> None:
        counters[axis].set(counters[axis].get() + 1)
        if outer:
            with k.when(counters[axis].get().equals(units[axis])):
                counters[axis].set(0)
                advance(*outer)

    for _ in k.loop(chunk.count):
        yield tuple(k.size(counters[n].get(), below=extent) if n in axes else 0 for n, extent in enumerate(units))
        advance(*reversed(axes))


def _own_run(k: KernelBuilder, count: Size, unit_work: Size) -> Chunk:
    run = maximum(1, TASK_WORK // maximum(unit_work, 1))
    (task,) = k.parallel(ceil_divide(count, run))
    return Chunk.of(task, run, count)


def delinearize(k: KernelBuilder, position: Size, shape: Sequence[Size]) -> Index:
    """The index at a position that is promised to lie inside the shape."""
    return unflatten(k.let(position, below=product(shape)), shape)


def clear(k: KernelBuilder, memory: Pointer, count: Size, lanes: int | None = None) -> None:
    for position in k.vectors(count, lanes=lanes):
        memory[position] = 0


def unrolled_lanes(k: KernelBuilder, extent: Size) -> int:
    """Several registers' worth of lanes where that leaves no tail, to hide the latency of a chain of additions."""
    return k.lanes_for(extent, next((k.width * count for count in (4, 2) if extent % (k.width * count) == 0), k.width))


def parallel_vectors(k: KernelBuilder, shape: Shape, order: Sequence[int], cost: Size) -> Iterator[Index]:
    """A parallel loop over a shape, with several registers along the order's last axis to share tests and addresses."""
    *outer, length, width = (shape[axis] for axis in order)
    run = maximum(minimum(TASK_WORK // maximum(width * cost, 1), length), 1)
    for *position, block in parallel_indices(k, (*outer, ceil_divide(length, run)), run * width * cost):
        chunk = Chunk.of(block, run, length)
        for step in k.loop(chunk.count):
            for lane in k.vectors(width, lanes=unrolled_lanes(k, width)):
                at = (*position, k.let(chunk.start + step, below=length), lane)
                yield tuple(at[order.index(axis)] for axis in range(len(shape)))


def copy_interleaved(
    k: KernelBuilder,
    rows: Chunk,
    width: int,
    load: Callable[[Size, Size], Value],
    store: Callable[[Size, Size, Value], None],
) -> None:
    """`store(row, column, load(row, column))` for short rows: loads run down a column, and shuffles interleave them."""
    lanes = k.width
    for block in k.loop(rows.count // lanes):
        with k.vector(lanes) as lane:
            top = rows.start + block * lanes
            columns = [load(top + lane, column).splat(lanes) for column in range(width)]
            for first in range(0, width * lanes, lanes):
                value = pick(columns, [n % width * lanes + n // width for n in range(first, first + lanes)])
                store(top + (first + lane) // width, (first + lane) % width, value)
    for row in k.loop(rows.count, start=rows.count // lanes * lanes):
        for at in k.vectors(width):
            store(rows.start + row, at, load(rows.start + row, at))


def copy_transposed(
    k: KernelBuilder,
    rows: Size,
    columns: Size,
    load: Callable[[Size, Size], Value],
    store: Callable[[Size, Size, Value], None],
    itemsize: int = 4,
) -> None:
    """`store(row, column, load(row, column))`: loads run along a row, and stores down a column."""
    held = _HELD[itemsize]
    side = min(k.width, k.target.vector_bytes // itemsize)
    square = k.scratch(held, side * side)
    for down in blocks(k, rows, side):
        for across in blocks(k, columns, side):
            dtype = held
            for row in k.loop(down.count):
                with k.vector(side, active=across.count) as lane:
                    value = load(k.let(down.start + row, below=rows), k.let(across.start + lane, below=columns))
                    dtype, value = value.dtype, value.splat(side)
                    square.store(row * side, value.to(held) if dtype is BOOL else value.bitcast(held))
            k.call(_transpose_square(k.target, held, side), square)
            for column in k.loop(across.count):
                for lane in k.vectors(down.count, lanes=k.lanes_for(bounds(rows)[1], side)):
                    value = square.load(column * side, k.lanes)
                    value = value.to(BOOL) if dtype is BOOL else value.bitcast(dtype)
                    store(k.let(down.start + lane, below=rows), k.let(across.start + column, below=columns), value)


@cache
def _transpose_square(target: Target, dtype: DType, side: int) -> Function:
    k = Builder(target, "transpose_square" if dtype is FLOAT32 else f"transpose_square_{dtype}")
    square = k.pointer(k.parameter(ADDRESS), dtype)
    for row, value in enumerate(transpose([square.load(row * side, side) for row in range(side)])):
        square.store(row * side, value)
    return k.function

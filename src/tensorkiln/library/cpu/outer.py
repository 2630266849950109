"""Sums of outer products: the register tile for a left operand whose depth is not the axis that runs along memory."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Pointer
from tensorkiln.library.cpu.tiles import CACHE_LINE, Tile
from tensorkiln.library.cpu.work import blocks
from tensorkiln.sizes import Size, ceil_divide, guess
from tensorkiln.targets import Target

#: A packed stretch of the right operand stays in the first-level cache, and a task's sums in the second.
_STRETCH_BYTES = 24 * 1024
_SUM_BYTES = 160 * 1024
_LONGEST_STRETCH = 256


def stretch_for(tile: Tile) -> int:
    """How many products to take at a time."""
    return min(_STRETCH_BYTES // (tile.columns * FLOAT32.itemsize), _LONGEST_STRETCH)


def block_for(tile: Tile, count: int, rows_each: int = 1, room: int = _SUM_BYTES) -> int:
    """How many of `count` items a task takes, if each has that many rows of sums."""
    most = max(room // (rows_each * tile.columns * FLOAT32.itemsize), tile.rows)
    return guess(ceil_divide(count, ceil_divide(count, most)))


def clear(k: KernelBuilder, memory: Pointer, count: Size) -> None:
    for position in k.vectors(count):
        memory[position] = 0


def add_outer_products(
    k: KernelBuilder,
    tile: Tile,
    rows: Size,
    steps: Size,
    left: tuple[Pointer, Pointer],
    panel: Pointer,
    sums: Pointer,
    stride: Size,
) -> None:
    """`sums[row * stride + column] += left[step, row] * panel[step * tile.columns + column]`.

    The left operand is given as an address for each step, and an offset from those for each row.
    """
    table, offsets = left
    for part in blocks(k, rows, tile.rows):
        pointers = table, offsets + part.start, panel, sums + part.start * stride
        k.call(_routine(k.target, tile), part.count, steps, stride, *pointers)


@cache
def _routine(target: Target, tile: Tile) -> Function:
    """One tile of rows. Products are summed before they join the results, so rounding errors do not pile up."""
    k = Builder(target, f"outer_products_{tile.rows}x{tile.columns}")
    rows, steps, stride = (k.size(k.parameter()) for _ in range(3))
    table, offsets, panel, results = (k.pointer(k.parameter(ADDRESS), x) for x in (INT64, INT64, FLOAT32, FLOAT32))

    def multiply(part: Tile) -> None:
        sums, distances = part.zeros(k), [k.size(offsets[row]) for row in range(part.rows)]
        for step in k.loop(steps):
            left, right = k.pointer(table[step], FLOAT32), panel + step * tile.columns
            # There is a stream for each step, which is more than the hardware follows.
            left.prefetch(distances[0] + 2 * CACHE_LINE // FLOAT32.itemsize, level=2)
            part.step(sums, lambda row: left[distances[row]], lambda v: right.load(v * tile.lanes, tile.lanes))
        for row, vector in part.cells():
            at = row * stride + vector * tile.lanes
            results.store(at, results.load(at, tile.lanes) + sums[row][vector].get())

    for height in range(tile.rows, 0, -1):
        with k.when(k.value(rows).equals(height)), k.confined():
            multiply(replace(tile, rows=height))
            k.leave()
    return k.function

"""The microkernel for a transposed left operand, as weight gradients have: it is read in place, a step at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Pointer
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile, each_height
from tensorkiln.library.cpu.partition import blocks
from tensorkiln.sizes import Size, ceil_divide, guess
from tensorkiln.targets import Target

#: A packed K block of the right operand stays in L1, and a task's sums in L2.
_K_BLOCK_BYTES = 24 * 1024
_SUM_BYTES = 160 * 1024
_MAX_K_BLOCK = 256


def k_block_for(tile: RegisterTile) -> int:
    """How many outer products to add in one call."""
    return min(_K_BLOCK_BYTES // (tile.columns * FLOAT32.itemsize), _MAX_K_BLOCK)


def m_block_for(tile: RegisterTile, count: int, rows_each: int = 1, nbytes: int = _SUM_BYTES) -> int:
    """How many of `count` items a task takes, if each has that many rows of sums."""
    limit = max(nbytes // (rows_each * tile.columns * FLOAT32.itemsize), tile.rows)
    return guess(ceil_divide(count, ceil_divide(count, limit)))


def add_outer_products(
    k: KernelBuilder,
    tile: RegisterTile,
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
    indirection, offsets = left
    for tile_rows in blocks(k, rows, tile.rows):
        pointers = indirection, offsets + tile_rows.start, panel, sums + tile_rows.start * stride
        k.call(_outer_product_microkernel(k.target, tile), tile_rows.count, steps, stride, *pointers)


@cache
def _outer_product_microkernel(target: Target, tile: RegisterTile) -> Function:
    """One register tile. A K block is summed before it is added to the results, so rounding errors do not pile up."""
    k = Builder(target, f"outer_products_{tile.rows}x{tile.columns}")
    rows, steps, stride = (k.size(k.parameter()) for _ in range(3))
    dtypes = (INT64, INT64, FLOAT32, FLOAT32)
    indirection, offsets, panel, results = (k.pointer(k.parameter(ADDRESS), dtype) for dtype in dtypes)

    for height in each_height(k, rows, tile.rows):
        subtile = replace(tile, rows=height)
        sums, distances = subtile.zeros(k), [k.size(offsets[row]) for row in range(subtile.rows)]
        for step in k.loop(steps):
            left, right = k.pointer(indirection[step], FLOAT32), panel + step * tile.columns
            # There is a stream for each step, which is more than the hardware follows.
            left.prefetch(distances[0] + 2 * CACHE_LINE // FLOAT32.itemsize, level=2)
            subtile.step(sums, lambda row: left[distances[row]], lambda v: right.load(v * tile.lanes, tile.lanes))
        for row, vector in subtile.cells():
            at = row * stride + vector * tile.lanes
            results.store(at, results.load(at, tile.lanes) + sums[row][vector].get())
    return k.function

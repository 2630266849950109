"""The dynamic-range guard of Winograd convolution, and its fallback to direct convolution.

The transforms mix all the pixels of a patch, so each output's rounding error follows the whole patch's *energy*, its
sum of squares over pixels and channels. That is harmless while the output's own window holds a fair share of it.
The input transform gives a cheap bound on that share, which clears nearly every tile. The rest are measured exactly.
A window of zeros needs only its output cleared; any other that is too weak has the tile convolved directly.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, DType
from tensorkiln.kernel import ADDRESS, Builder, Function, Value, fold_lanes, multiply_add, where
from tensorkiln.library.cpu.conv.winograd_transforms import PATCH, POINTS, TAPS, TILE, WINDOW
from tensorkiln.library.cpu.gemm.microkernels import RegisterTile
from tensorkiln.sizes import Size
from tensorkiln.targets import Target

#: A patch may have this many times the energy of a window. On even data it has 4 times, so errors grow 16-fold at most.
MAX_ENERGY_RATIO = 1 << 10
#: With more energy than this, the transforms or the products could overflow where a direct sum would not.
MAX_ENERGY = float(np.finfo(np.float32).max)
#: A tile's repairs are a bit for each output to clear, or this, which has it convolved directly.
_DIRECT = -1


def patch_offset(position: Size, side: int) -> Size:
    """Where in the patch a pixel of a square lies, if they share their first corner."""
    return position // side * PATCH + position % side


@cache
def range_check(target: Target, dtype: DType) -> Function:
    """`(channels, patch, zeros, energies)`: the repairs that a tile needs, or 0.

    The patch is an indirection buffer. The energies are scratch for 36 fp64, which holds the square of any fp32.
    """
    k = Builder(target, f"winograd_triage_{dtype}")
    channels = k.size(k.parameter())
    patch, zeros, energies = (k.pointer(k.parameter(ADDRESS), type) for type in (INT64, dtype, FLOAT64))
    whole = k.variable(0, FLOAT64)
    for pixel in k.loop(POINTS):
        address, energies[pixel] = patch[pixel], 0
        with k.when(address.differs(zeros.integer)):
            squares = k.variable(0, FLOAT64, lanes=k.width)
            for channel in k.vectors(channels):
                value = k.pointer(address, dtype)[channel].to(FLOAT64)
                squares.set(multiply_add(value, value, squares.get()))
            energies[pixel] = energy = fold_lanes(squares.get(), Value.__add__)
            whole.set(whole.get() + energy)

    total = whole.get()
    repairs = k.variable(where(total <= MAX_ENERGY, k.value(0), _DIRECT))
    # Patches of nothing but zeros are common at the edges of a gradient, and come out exact.
    with k.when(total > 0):
        for pixel in k.loop(TILE * TILE):
            corner = energies + patch_offset(pixel, TILE)
            first, *others = (corner[patch_offset(tap, WINDOW)] for tap in range(TAPS))
            own = sum(others, first)
            repair = where(own.equals(0), k.value(1) << pixel, _DIRECT)
            repairs.set(repairs.get() | where(total <= own * MAX_ENERGY_RATIO, 0, repair))
    k.leave(repairs.get())
    return k.function


@cache
def tile_repair(target: Target, tile: RegisterTile, dtype: DType, filter_dtype: DType) -> Function:
    """`(repairs, channels, patch, filters, pixels)`: mend a tile's 16 rows of outputs.

    The filters are a panel that is not transformed, `[channels, 9, columns]`.
    """
    k = Builder(target, f"winograd_repair_{tile.columns}_{dtype}_{filter_dtype}")
    repairs, channels = k.parameter(), k.size(k.parameter())
    patch, filters, pixels = (k.pointer(k.parameter(ADDRESS), type) for type in (INT64, filter_dtype, FLOAT32))
    tile = replace(tile, rows=TILE)

    with k.when(repairs.equals(_DIRECT)):
        for down in k.loop(TILE):
            sums = tile.zeros(k)
            for tap in k.loop(TAPS):
                rows = [k.pointer(patch[down * PATCH + row + patch_offset(tap, WINDOW)], dtype) for row in range(TILE)]
                for channel in k.loop(channels):
                    weights = filters + (channel * TAPS + tap) * tile.columns
                    tile.step(sums, lambda row: rows[row][channel], lambda v: weights.load(v * tile.lanes, tile.lanes))
            for row, vector in tile.cells():
                pixels.store((down * TILE + row) * tile.columns + vector * tile.lanes, sums[row][vector].get())
    with k.otherwise():
        for pixel in k.loop(TILE * TILE):
            with k.when((repairs >> pixel & 1).equals(1)):
                for column in k.vectors(tile.columns):
                    # A filter that is not finite still gives NaN, and adding zero drops the rounding error's sign.
                    pixels[pixel * tile.columns + column] = pixels[pixel * tile.columns + column] * 0 + 0
    return k.function

"""The dynamic-range guard of Winograd convolution, and its fallback to direct convolution.

The transforms mix all the pixels of a patch, so each output's rounding error follows the whole patch's *energy*, its
sum of squares over pixels and channels. That is harmless while the output's own window holds a fair share of it.
A few pixels give a cheap bound on that share, which clears nearly every tile. The rest are measured exactly.
A window of zeros needs only its output cleared; any other that is too weak has the tile convolved directly.

The exact check and the repair are rare, so one copy of each serves all algorithms, and reads the geometry from a table.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, Array, DType
from tensorkiln.kernel import ADDRESS, Builder, Function, Pointer, Value, fold_lanes, lesser, multiply_add, where
from tensorkiln.library.cpu.conv.winograd_operand import PixelReader
from tensorkiln.library.cpu.conv.winograd_tiling import Tiling
from tensorkiln.library.cpu.conv.winograd_transforms import ENERGY_FLOOR
from tensorkiln.library.cpu.gemm.microkernels import RegisterTile
from tensorkiln.sizes import Index, Size, ceil_divide, minimum
from tensorkiln.targets import Target

#: A patch may have this many times the energy of a window. On even data it has about 4 times, so errors grow 16-fold.
#: An algorithm whose own error growth is above the second number is allowed less, to keep the same worst case.
_MAX_ENERGY_RATIO, _TOLERATED_GROWTH = 1 << 10, 10
#: With more energy than this, the transforms or the products could overflow where a direct sum would not.
MAX_ENERGY = float(np.finfo(np.float32).max)
#: A tile's repairs are a bit for each output to clear, or this, which has it convolved directly.
_DIRECT = -1
#: A direct convolution takes this many outputs at a time.
_DIRECT_ROWS = 4


def max_energy_ratio(tiling: Tiling) -> int:
    growth = math.prod(each.error_growth for each in tiling.algorithms)
    return round(_MAX_ENERGY_RATIO * min(_TOLERATED_GROWTH / growth, 1) ** 2)


def energy_of(k: Builder, addresses: Iterable[Value], reader: PixelReader, channels: Size) -> Value:
    """The sum of squares of the pixels whose addresses a loop gives, or a little less."""
    lanes = k.lanes_for(channels)
    squares = k.variable(ENERGY_FLOOR, FLOAT32, lanes=lanes)
    for address in addresses:
        for channel in k.vectors(channels):
            value = reader.load(address, channel)
            squares.set(multiply_add(value, value, squares.get()))
    return fold_lanes(squares.get(), Value.__add__) - lanes * ENERGY_FLOOR


def least_window_energy(
    k: Builder, tiling: Tiling, first: Index, patches: Pointer, reader: PixelReader, channels: int
) -> Value:
    """A lower bound for the tile that starts at this output: the least energy of some pixels, one in every window."""
    algorithms = [axis.algorithm for axis in tiling.axes]
    overlapping = [(each.taps - 1) // each.stride + 1 for each in algorithms]
    least = k.variable(np.inf, FLOAT32)
    for runs in k.loops([ceil_divide(each.tile, count) for each, count in zip(algorithms, overlapping, strict=True)]):
        position = []
        for axis, start, run, count in zip(tiling.axes, first, runs, overlapping, strict=True):
            stride, taps = axis.algorithm.stride, axis.algorithm.taps
            # A run of windows shares the first one's last pixel. Beyond the last window's centre that may be padding.
            position.append(minimum(run * count * stride + taps - 1, (axis.extent(start) - 1) * stride + taps // 2))
        pixel = patches + sizes.flatten(position, tiling.patch_shape)
        segments = (pixel[segment * tiling.pixels] for segment in k.loop(tiling.segments))
        least.set(lesser(least.get(), energy_of(k, segments, reader, channels)))
    return least.get()


def geometry_table(tiling: Tiling, channels: int) -> Array:
    """What `_Geometry.read` reads."""
    counts = [channels, tiling.segments, tiling.pixels, tiling.outputs, tiling.taps, max_energy_ratio(tiling)]
    return np.concatenate([np.array(counts, np.int64), tiling.window_pixels().ravel()])


class _Geometry(NamedTuple):
    channels: Size
    segments: Size
    pixels: Size
    outputs: Size
    taps: Size
    max_ratio: Size
    window_pixels: Pointer

    @staticmethod
    def read(k: Builder) -> _Geometry:
        """From the function's next parameter."""
        table = k.pointer(k.parameter(ADDRESS), INT64)
        channels, segments, pixels, outputs, taps, ratio = (k.size(table[number], lowest=1) for number in range(6))
        return _Geometry(channels, segments, pixels, outputs, taps, ratio, table + 6)

    def pixel(self, k: Builder, output: Size, tap: Size) -> Size:
        return k.size(self.window_pixels[output * self.taps + tap])


@cache
def range_check(target: Target, reader: PixelReader) -> Function:
    """`(geometry, patches, zeros, energies)`: the repairs that a tile needs, or 0.

    The patches are an indirection buffer. The energies are scratch for an fp64 for each pixel, which holds the square
    of any fp32.
    """
    k = Builder(target, f"winograd_triage_{reader.storage}")
    geometry = _Geometry.read(k)
    patches, zeros, energies = (k.pointer(k.parameter(ADDRESS), type) for type in (INT64, reader.storage, FLOAT64))
    whole = k.variable(0, FLOAT64)
    for pixel in k.loop(geometry.pixels):
        squares = k.variable(0, FLOAT64, lanes=k.width)
        for segment in k.loop(geometry.segments):
            with k.when((address := patches[segment * geometry.pixels + pixel]).differs(zeros.integer)):
                for channel in k.vectors(geometry.channels):
                    value = reader.load(address, channel).to(FLOAT64)
                    squares.set(multiply_add(value, value, squares.get()))
        energies[pixel] = energy = fold_lanes(squares.get(), Value.__add__)
        whole.set(whole.get() + energy)

    total = whole.get()
    repairs = k.variable(where(total <= MAX_ENERGY, k.value(0), _DIRECT))
    # Patches of nothing but zeros are common at the edges of a gradient, and come out exact.
    with k.when(total > 0):
        for output in k.loop(geometry.outputs):
            own = k.variable(0, FLOAT64)
            for tap in k.loop(geometry.taps):
                own.set(own.get() + energies[geometry.pixel(k, output, tap)])
            repair = where(own.get().equals(0), k.value(1) << output, _DIRECT)
            repairs.set(repairs.get() | where(total <= own.get() * geometry.max_ratio, 0, repair))
    k.leave(repairs.get())
    return k.function


@cache
def tile_repair(target: Target, tile: RegisterTile, reader: PixelReader, filter_dtype: DType) -> Function:
    """`(geometry, repairs, patches, filters, results)`: mend a tile's rows of results, one for each output.

    The filters are a panel that is not transformed, `[segments, channels, taps, columns]`.
    """
    k = Builder(target, f"winograd_repair_{tile.columns}_{reader.storage}_{filter_dtype}")
    geometry, repairs = _Geometry.read(k), k.parameter()
    patches, filters, results = (k.pointer(k.parameter(ADDRESS), type) for type in (INT64, filter_dtype, FLOAT32))
    tile = replace(tile, rows=_DIRECT_ROWS)

    with k.when(repairs.equals(_DIRECT)):
        for run in k.loop(ceil_divide(geometry.outputs, tile.rows)):
            outputs = [minimum(run * tile.rows + row, geometry.outputs - 1) for row in range(tile.rows)]
            sums = tile.zeros(k)
            for segment, tap in k.loops((geometry.segments, geometry.taps)):
                patch = patches + segment * geometry.pixels
                rows = [patch[geometry.pixel(k, output, tap)] for output in outputs]
                for channel in k.loop(geometry.channels):
                    weights = filters + ((segment * geometry.channels + channel) * geometry.taps + tap) * tile.columns
                    inputs = [reader.load(row, channel) for row in rows]
                    tile.step(sums, inputs.__getitem__, lambda v: weights.load(v * tile.lanes, tile.lanes))
            for row, vector in tile.cells():
                results.store(outputs[row] * tile.columns + vector * tile.lanes, sums[row][vector].get())
    with k.otherwise():
        for output in k.loop(geometry.outputs):
            with k.when((repairs >> output & 1).equals(1)):
                for column in k.vectors(tile.columns):
                    # A filter that is not finite still gives NaN, and adding zero drops the rounding error's sign.
                    results[output * tile.columns + column] = results[output * tile.columns + column] * 0 + 0
    return k.function

"""The weight gradient of a 3×3 convolution by the transposed Winograd transforms (Lavin and Gray, CVPR 2016).

Patches of the input and tiles of the result's gradient are transformed, each of the 36 points sums its own outer
products, and only those sums are transformed to the nine taps. A task owns the sums for one panel of filters and a
block of channels, and takes the tiles a K block at a time.

A pixel meets gradients here that it never multiplies, and only rounding errors remain of that. As in `winograd_guard`,
a task weighs the energy of all its products against that of each tap's own, and sums directly if they are far apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64
from tensorkiln.graph import Node
from tensorkiln.kernel import Function, KernelBuilder, Pointer, Value, lesser
from tensorkiln.library.cpu.conv.toom_cook import toom_cook
from tensorkiln.library.cpu.conv.winograd_guard import MAX_ENERGY, energy_of
from tensorkiln.library.cpu.conv.winograd_operand import PixelReader
from tensorkiln.library.cpu.conv.winograd_tiling import Axis, Tiling, point_at
from tensorkiln.library.cpu.conv.winograd_transforms import (
    filter_gradient_transform,
    input_transform,
    output_gradient_transform,
    skewed,
)
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile, choose_tile
from tensorkiln.library.cpu.gemm.outer_products import add_outer_products, m_block_for
from tensorkiln.library.cpu.gemm.split_k import KSplits
from tensorkiln.library.cpu.partition import Chunk, blocks, clear
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Shape, Size, ceil_divide, guess, round_up
from tensorkiln.targets import Target

#: F(4×4, 3×3): the sides of a tile, of its patch and of the window.
_TILE, _PATCH, _WINDOW = 4, 6, 3
_POINTS, _TAPS = _PATCH * _PATCH, _WINDOW * _WINDOW
#: Transforming one vector of inputs, gradients or sums takes as long as this many multiply-adds of vectors.
_TRANSFORM_COST = 480
#: Winograd must promise this much more speed than the direct sum, to be worth its larger rounding error.
_MIN_GAIN = 1.3
#: Tiles in a K block. Each block loads and stores all the sums, which share L2 with it.
_K_BLOCK = 16
#: Each split's sums are transformed and go through memory, which this many tiles make up for.
_MIN_SPLIT_TILES = 128
#: All products may have this many times the energy of the weakest central ones. On even data they have 36 × 16 times.
_MAX_ENERGY_RATIO = 1 << 14


def plan_winograd_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows = node.inputs, node.operator.windows
    is_plain = [window[:3] for window in windows] == [(_WINDOW, 1, 1)] * 2 and node.operator.groups == 1
    has_known_channels = all(isinstance(size, int) and size for size in node.output.shape[:2])
    if not is_plain or not has_known_channels or image.dtype.computed is not FLOAT32:
        return None
    filters, channels = numbers(node.output.shape[:2])
    tile = choose_tile(target, FLOAT32, filters)
    block = m_block_for(tile, channels, _POINTS, target.l2_bytes * 3 // 5)
    axes = tuple(map(Axis, windows, gradient.shape[2:], [toom_cook(_TILE, _WINDOW)] * 2))
    layer = _Layer(tile, Tiling(gradient.shape[0], axes), channels, filters, block)
    if layer.gain() < _MIN_GAIN:
        return None
    units, tiles = (ceil_divide(filters, tile.columns), ceil_divide(channels, block)), layer.tiling.tiles
    splits = KSplits.of(node.output.type, tiles, _MIN_SPLIT_TILES, sizes.product(units))

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store, (split, panel, number) = splits.store_transposed(k, epilogue), k.parallel(splits.count, *units)
        columns, task_channels = Chunk.of(panel, tile.columns, filters), Chunk.of(number, block, channels)
        sums = _Task(k, layer, columns, task_channels, *sources).accumulate(splits.chunk(split))
        store(split, columns, Chunk(task_channels.start * _TAPS, task_channels.count * _TAPS), sums, tile.columns)

    reads = [
        *(Read(ops.cast(x, FLOAT32), order=channels_last(4), dense_axes=1) for x in node.inputs),
        Read.dense(ops.full([max(block, tile.columns)], 0, FLOAT32)),
    ]
    return Plan("winograd weight gradient", reads, build, 2 * _POINTS * channels * filters * tiles, splits.split_k)


@dataclass(frozen=True)
class _Layer:
    tile: RegisterTile
    tiling: Tiling
    channels: int
    filters: int
    block: int

    def gain(self) -> float:
        """How many times as fast as the direct sum this should be."""
        tiles = guess(self.tiling.tiles)
        pixels = guess(self.tiling.batch * sizes.product(axis.length for axis in self.tiling.axes))
        sums = self.block * self.tile.vectors
        transforms = tiles * (guess(ceil_divide(self.block, self.tile.lanes)) + self.tile.vectors) + sums
        return _TAPS * pixels * sums / (_POINTS * tiles * sums + _TRANSFORM_COST * transforms)


class _Task:
    def __init__(
        self,
        k: KernelBuilder,
        layer: _Layer,
        columns: Chunk,
        channels: Chunk,
        x: Accessor,
        gradients: Accessor,
        zeros: Accessor,
    ) -> None:
        self._k, self._layer, self._columns, self._channels = k, layer, columns, channels
        self._x, self._gradients, self._zeros = x, gradients, zeros
        self._row = guess(round_up(layer.block, CACHE_LINE // FLOAT32.itemsize))
        self._input_stride = skewed(_K_BLOCK * self._row)
        self._panel_stride = skewed(_K_BLOCK * layer.tile.columns)
        self._inputs = k.scratch(FLOAT32, _POINTS * self._input_stride)
        self._panels = k.scratch(FLOAT32, _POINTS * self._panel_stride)
        self._taps = k.scratch(FLOAT32, layer.block * _TAPS * layer.tile.columns)
        self._offsets = k.scratch(INT64, layer.block)
        #: The addresses of the current tile's inputs and gradients, each followed by a guess of the next tile's.
        self._patch, self._pixels = k.scratch(INT64, 2 * _POINTS), k.scratch(INT64, 2 * _TILE * _TILE)

    def accumulate(self, tiles: Chunk) -> Pointer:
        """The sums over these tiles, as `[channels, 9, tile.columns]`."""
        k = self._k
        # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
        clear(k, self._panels, sizes.less(self._columns.count, self._layer.tile.columns) * _POINTS * self._panel_stride)
        for row in k.loop(self._channels.count):
            self._offsets[row] = k.value(row)
        is_accurate = self._add_transformed(tiles)
        with k.when(~is_accurate):
            self._add_directly(tiles)
        return self._taps

    def _add_transformed(self, tiles: Chunk) -> Value:
        """Gives whether the transforms' bounds show the sums to be accurate."""
        k, tile, block, rows = self._k, self._layer.tile, self._layer.block, self._channels.count
        stride = skewed(block * tile.columns)
        sums, indirection = k.scratch(FLOAT32, _POINTS * stride), k.scratch(INT64, _POINTS * _K_BLOCK)
        clear(k, sums, _POINTS * stride)
        for point, step in k.loops((_POINTS, _K_BLOCK)):
            transformed = self._inputs + (point * self._input_stride + step * self._row)
            indirection[point * _K_BLOCK + step] = transformed.integer

        # Each tap multiplies some central input by some central gradient. A lone outlier adds nothing to the least of
        # those, which is right: the channels that meet it only with zeros do not see it.
        total, least_own = k.variable(0, FLOAT64), k.variable(0, FLOAT64)
        for k_block in blocks(k, tiles.count, _K_BLOCK):
            for step, _ in self._visit(Chunk(tiles.start + k_block.start, k_block.count)):
                total.set(total.get() + self._transform(step))
                central_input = self._least_central_energy(self._patch, _PATCH, rows)
                central_gradient = self._least_central_energy(self._pixels, _TILE, self._columns.count)
                least_own.set(least_own.get() + central_input * central_gradient)
            for point in k.loop(_POINTS):
                left, panel = (indirection + point * _K_BLOCK, self._offsets), self._panels + point * self._panel_stride
                add_outer_products(k, tile, rows, k_block.count, left, panel, sums + point * stride, tile.columns)

        function = filter_gradient_transform(k.target, self._layer.tiling.algorithms, tile.columns, stride)
        for row in k.loop(rows):
            k.call(function, sums + row * tile.columns, self._taps + row * _TAPS * tile.columns)
        return total.get() <= lesser(MAX_ENERGY, least_own.get() * _MAX_ENERGY_RATIO)

    def _add_directly(self, tiles: Chunk) -> None:
        k, tile, rows = self._k, self._layer.tile, self._channels.count
        indirection = k.scratch(INT64, _TAPS * _TILE * _TILE)
        clear(k, self._taps, rows * _TAPS * tile.columns)
        for _, (height, width) in self._visit(tiles):
            for down, across in k.loops((height, width)):
                step, gradients = down * width + across, k.pointer(self._pixels[down * _TILE + across], FLOAT32)
                for column in k.vectors(self._columns.count):
                    self._panels[step * tile.columns + column] = gradients[column]
                for tap in k.loop(_TAPS):
                    pixel = (down + tap // _WINDOW) * _PATCH + across + tap % _WINDOW
                    indirection[tap * _TILE * _TILE + step] = self._patch[pixel]
            for tap in k.loop(_TAPS):
                left, sums = (indirection + tap * _TILE * _TILE, self._offsets), self._taps + tap * tile.columns
                add_outer_products(k, tile, rows, height * width, left, self._panels, sums, _TAPS * tile.columns)

    def _visit(self, tiles: Chunk) -> Iterator[tuple[Size, Shape]]:
        """Fill the indirection buffers for each tile, and give its number in the chunk, with its height and width."""
        k, tiling = self._k, self._layer.tiling
        for step in k.loop(tiles.count):
            image, (top, left) = tiling.locate(k, tiles.start + step)
            tiling.fill_patches(k, self._patch, self._x, (image, self._channels.start, top, left), self._zeros)
            for down, across in k.loops(tiling.tile_shape):
                index = image, self._columns.start, top + down, left + across
                point_at(k, self._pixels + (down * _TILE + across), self._gradients, index, self._zeros)
            yield step, tuple(map(Axis.extent, tiling.axes, (top, left)))

    def _transform(self, step: Size) -> Value:
        """Gives the energy of the inputs times that of the gradients."""
        k, layer, algorithms = self._k, self._layer, self._layer.tiling.algorithms
        # The next tile most likely lies just to the right.
        buffers = (self._patch, _POINTS, layer.channels), (self._pixels, _TILE * _TILE, layer.filters)
        for addresses, count, channels in buffers:
            for pixel in k.vectors(count):
                addresses[count + pixel] = addresses[pixel] + _TILE * channels * FLOAT32.itemsize
        inputs = self._call(
            lambda count: input_transform(k.target, algorithms, PixelReader(FLOAT32), count, self._input_stride),
            (self._channels.count, layer.block, layer.channels),
            *(self._patch, self._patch + _POINTS, self._inputs + step * self._row),
        )
        gradients = self._call(
            lambda count: output_gradient_transform(k.target, algorithms, count, self._panel_stride),
            (self._columns.count, layer.tile.columns, layer.filters),
            *(self._pixels, self._pixels + _TILE * _TILE, self._panels + step * layer.tile.columns),
        )
        return inputs * gradients

    def _call(self, function: Callable[[int], Function], cut: tuple[Size, int, int], *arguments: Pointer) -> Value:
        """Call the transform for this many channels, of a block so long, of so many in all. The last block is short."""
        count, length, extent = cut
        energy = self._k.variable(0, FLOAT32)
        for known in sorted({min(length, extent), extent % length} - {0}):
            with self._k.when(sizes.equals(count, known)):
                energy.set(self._k.call(function(known), *arguments))
        return energy.get().to(FLOAT64)

    def _least_central_energy(self, pixels: Pointer, side: int, channels: Size) -> Value:
        """Of the four pixels in the middle of a square."""
        k = self._k
        least = k.variable(math.inf, FLOAT32)
        for down, across in k.loops((2, 2)):
            address = pixels[(side // 2 - down) * side + side // 2 - across]
            least.set(lesser(least.get(), energy_of(k, [address], PixelReader(FLOAT32), channels)))
        return least.get().to(FLOAT64)

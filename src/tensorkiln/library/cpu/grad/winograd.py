"""The weight gradient of a 3×3 convolution by the transposed Winograd transforms (Lavin and Gray, CVPR 2016).

Patches of the input and tiles of the result's gradient are transformed, each of the 36 points sums its own outer
products, and only those sums are transformed to the nine taps. A task owns the sums for one panel of filters and a
block of channels, and takes the tiles a K block at a time.

A pixel meets gradients here that it never multiplies, and only rounding errors remain of that. As in `winograd_guard`,
a task weighs the energy of all its products against that of each tap's own, and sums directly if they are far apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64
from tensorkiln.graph import Node
from tensorkiln.kernel import Function, KernelBuilder, Pointer, Value, lesser
from tensorkiln.library.cpu.conv.winograd import (
    MIN_GAIN,
    SKEW,
    TRANSFORM_COST,
    extent_of,
    fill_indirection,
    grid_of,
    is_applicable,
)
from tensorkiln.library.cpu.conv.winograd_guard import MAX_ENERGY, patch_offset
from tensorkiln.library.cpu.conv.winograd_transforms import (
    PATCH,
    POINTS,
    TAPS,
    TILE,
    WINDOW,
    filter_gradient_transform,
    input_transform,
    output_gradient_transform,
)
from tensorkiln.library.cpu.gemm.microkernels import RegisterTile, choose_tile
from tensorkiln.library.cpu.gemm.outer_products import add_outer_products, m_block_for
from tensorkiln.library.cpu.gemm.split_k import KSplits
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, delinearize
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Shape, Size, ceil_divide, guess, round_up
from tensorkiln.targets import Target

#: Tiles in a K block. Each block loads and stores all the sums, which share L2 with it.
_K_BLOCK = 16
#: Each split's sums are transformed and go through memory, which this many tiles make up for.
_MIN_SPLIT_TILES = 128
#: All products may have this many times the energy of the weakest central ones. On even data they have 36 × 16 times.
_MAX_ENERGY_RATIO = 1 << 14


def plan_winograd_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows = node.inputs, node.operator.windows
    if not is_applicable(image, node.output.shape, windows, node.operator.groups):
        return None
    filters, channels = numbers(node.output.shape[:2])
    tile = choose_tile(target, FLOAT32, filters)
    block = m_block_for(tile, channels, POINTS, target.l2_bytes * 3 // 5)
    layer = _Layer(tile, gradient.shape, windows, channels, block)
    if layer.gain() < MIN_GAIN:
        return None
    units, tiles = (ceil_divide(filters, tile.columns), ceil_divide(channels, block)), sizes.product(layer.grid)
    splits = KSplits.of(node.output.type, tiles, _MIN_SPLIT_TILES, sizes.product(units))

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store, (split, panel, number) = splits.store_transposed(k, epilogue), k.parallel(splits.count, *units)
        columns, task_channels = Chunk.of(panel, tile.columns, filters), Chunk.of(number, block, channels)
        sums = _Task(k, layer, columns, task_channels, *sources).accumulate(splits.chunk(split))
        store(split, columns, Chunk(task_channels.start * TAPS, task_channels.count * TAPS), sums, tile.columns)

    reads = [
        *(Read(ops.cast(x, FLOAT32), order=channels_last(4), dense_axes=1) for x in node.inputs),
        Read.dense(ops.full([max(block, tile.columns)], 0, FLOAT32)),
    ]
    return Plan("winograd weight gradient", reads, build, 2 * POINTS * channels * filters * tiles, splits.split_k)


@dataclass(frozen=True)
class _Layer:
    tile: RegisterTile
    #: Of the result's gradient.
    shape: Shape
    windows: tuple[ops.Window, ...]
    channels: int
    block: int

    @property
    def grid(self) -> Shape:
        return grid_of(self.shape)

    def gain(self) -> float:
        """How many times as fast as the direct sum this should be."""
        tiles, pixels = guess(sizes.product(self.grid)), guess(self.shape[0] * sizes.product(self.shape[2:]))
        sums = self.block * self.tile.vectors
        transforms = tiles * (guess(ceil_divide(self.block, self.tile.lanes)) + self.tile.vectors) + sums
        return TAPS * pixels * sums / (POINTS * tiles * sums + 2 * TRANSFORM_COST * transforms)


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
        self._row = guess(round_up(layer.block, SKEW))
        self._input_stride = _K_BLOCK * self._row + SKEW
        self._panel_stride = _K_BLOCK * layer.tile.columns + SKEW
        self._inputs = k.scratch(FLOAT32, POINTS * self._input_stride)
        self._panels = k.scratch(FLOAT32, POINTS * self._panel_stride)
        self._taps = k.scratch(FLOAT32, layer.block * TAPS * layer.tile.columns)
        self._offsets = k.scratch(INT64, layer.block)
        #: The addresses of the current tile's inputs and gradients.
        self._patch, self._pixels = k.scratch(INT64, POINTS), k.scratch(INT64, TILE * TILE)

    def accumulate(self, tiles: Chunk) -> Pointer:
        """The sums over these tiles, as `[channels, 9, tile.columns]`."""
        k = self._k
        # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
        clear(k, self._panels, sizes.less(self._columns.count, self._layer.tile.columns) * POINTS * self._panel_stride)
        for row in k.loop(self._channels.count):
            self._offsets[row] = k.value(row)
        is_accurate = self._add_transformed(tiles)
        with k.when(~is_accurate):
            self._add_directly(tiles)
        return self._taps

    def _add_transformed(self, tiles: Chunk) -> Value:
        """Gives whether the transforms' bounds show the sums to be accurate."""
        k, tile, block, rows = self._k, self._layer.tile, self._layer.block, self._channels.count
        stride = block * tile.columns + SKEW
        sums, indirection = k.scratch(FLOAT32, POINTS * stride), k.scratch(INT64, POINTS * _K_BLOCK)
        clear(k, sums, POINTS * stride)
        for point, step in k.loops((POINTS, _K_BLOCK)):
            transformed = self._inputs + (point * self._input_stride + step * self._row)
            indirection[point * _K_BLOCK + step] = transformed.integer

        # Each tap multiplies some central input by some central gradient. A lone outlier adds nothing to the least of
        # those, which is right: the channels that meet it only with zeros do not see it.
        total, least_own = k.variable(0, FLOAT64), k.variable(0, FLOAT64)
        for k_block in blocks(k, tiles.count, _K_BLOCK):
            for step, _ in self._visit(Chunk(tiles.start + k_block.start, k_block.count)):
                bounds = self._transform(step)
                for number, energy in enumerate((total, least_own)):
                    energy.set(energy.get() + bounds[number].to(FLOAT64) * bounds[2 + number].to(FLOAT64))
            for point in k.loop(POINTS):
                left, panel = (indirection + point * _K_BLOCK, self._offsets), self._panels + point * self._panel_stride
                add_outer_products(k, tile, rows, k_block.count, left, panel, sums + point * stride, tile.columns)

        function = filter_gradient_transform(k.target, tile.columns, stride)
        for row in k.loop(rows):
            k.call(function, sums + row * tile.columns, self._taps + row * TAPS * tile.columns)
        return total.get() <= lesser(MAX_ENERGY, least_own.get() * _MAX_ENERGY_RATIO)

    def _add_directly(self, tiles: Chunk) -> None:
        k, tile, rows = self._k, self._layer.tile, self._channels.count
        indirection = k.scratch(INT64, TAPS * TILE * TILE)
        clear(k, self._taps, rows * TAPS * tile.columns)
        for _, (height, width) in self._visit(tiles):
            for down, across in k.loops((height, width)):
                step, gradients = down * width + across, k.pointer(self._pixels[down * TILE + across], FLOAT32)
                for column in k.vectors(self._columns.count):
                    self._panels[step * tile.columns + column] = gradients[column]
                for tap in k.loop(TAPS):
                    pixel = down * PATCH + across + patch_offset(tap, WINDOW)
                    indirection[tap * TILE * TILE + step] = self._patch[pixel]
            for tap in k.loop(TAPS):
                left, sums = (indirection + tap * TILE * TILE, self._offsets), self._taps + tap * tile.columns
                add_outer_products(k, tile, rows, height * width, left, self._panels, sums, TAPS * tile.columns)

    def _visit(self, tiles: Chunk) -> Iterator[tuple[Size, Shape]]:
        """Fill the indirection buffers for each tile, and give its number in the chunk, with its height and width."""
        k, layer = self._k, self._layer
        for step in k.loop(tiles.count):
            image, down, across = delinearize(k, tiles.start + step, layer.grid)
            corner = down * TILE, across * TILE
            sources = tuple(window.source(at, 0) for window, at in zip(layer.windows, corner, strict=True))
            fill_indirection(k, self._patch, self._x, (image, self._channels.start, *sources), PATCH, self._zeros)
            fill_indirection(k, self._pixels, self._gradients, (image, self._columns.start, *corner), TILE, self._zeros)
            yield step, extent_of(layer.shape, *corner)

    def _transform(self, step: Size) -> Pointer:
        """Gives the two bounds of the inputs, and then those of the gradients."""
        k, layer, filters = self._k, self._layer, guess(self._layer.shape[1])
        bounds = k.scratch(FLOAT32, 4)
        self._call(
            lambda count: input_transform(k.target, FLOAT32, count, self._input_stride, layer.channels),
            (self._channels.count, layer.block, layer.channels),
            *(self._patch, self._inputs + step * self._row, bounds),
        )
        self._call(
            lambda count: output_gradient_transform(k.target, count, self._panel_stride, filters),
            (self._columns.count, layer.tile.columns, filters),
            *(self._pixels, self._panels + step * layer.tile.columns, bounds + 2),
        )
        return bounds

    def _call(self, function: Callable[[int], Function], cut: tuple[Size, int, int], *arguments: Pointer) -> None:
        """Call the transform for this many channels, of a block so long, of so many in all. The last block is short."""
        count, length, extent = cut
        for known in sorted({min(length, extent), extent % length} - {0}):
            with self._k.when(sizes.equals(count, known)):
                self._k.call(function(known), *arguments)

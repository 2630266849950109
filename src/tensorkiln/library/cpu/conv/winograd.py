"""Winograd convolution F(4×4, 3×3) (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016).

A 4×4 tile of outputs takes 36 small GEMMs, a quarter of the arithmetic. A task transforms a block of input tiles, and
then takes panels of filters through the GEMMs and the output transform. Transformed filters take four times the memory,
so only small ones are stored so. Large ones are transformed into the cache as they are needed, which also costs less
than fetching them would. All arithmetic is in fp32.

An output that a far larger value outside its own window would spoil is convolved directly: see `winograd_guard`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT8
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import THREADS, KernelBuilder, Pointer, where
from tensorkiln.library.cpu.conv.winograd_guard import MAX_ENERGY_RATIO, range_check, tile_repair
from tensorkiln.library.cpu.conv.winograd_transforms import (
    PATCH,
    POINTS,
    TAPS,
    TILE,
    WINDOW,
    filter_matrix,
    filter_transform,
    input_transform,
    output_transform,
)
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile, choose_tile, microkernel
from tensorkiln.library.cpu.gemm.packing import pack_panels
from tensorkiln.library.cpu.partition import Chunk, blocks, delinearize
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, Store, as_stored, channels_last
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess, maximum, minimum, round_up
from tensorkiln.targets import Target

#: Filters are stored transformed if they then take no more than the first of these, or than the second while enough
#: tiles share each fetch of them to hide it.
_SMALL_FILTER_BYTES = 5 << 20
_LARGE_FILTER_BYTES = 64 << 20
#: The K block: the channels whose filters are transformed at a time.
_K_BLOCK = 128
#: Blocks grow with the filters, whose cost each block pays, from what keeps the points in the cache up to this.
_MAX_BLOCK_TILES = 48
#: Transforming one vector of inputs, outputs or filters takes as long as this many multiply-adds of vectors.
TRANSFORM_COST = 240
#: Winograd must promise this much more speed than direct convolution, to be worth its larger rounding error.
MIN_GAIN = 1.3
#: One more cache line for each point keeps the 36 of them from falling into one cache set.
SKEW = CACHE_LINE // FLOAT32.itemsize


def plan_winograd(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv)
    image, weights, windows = node.inputs[0], as_stored(node.inputs[1]), node.operator.windows
    if not is_applicable(image, weights.shape, windows, node.operator.groups):
        return None
    filters, channels = numbers(weights.shape[:2])
    tile = choose_tile(target, FLOAT32, filters)
    layer = _Layer(tile, node.output.shape, windows, channels, is_pretransformed=False)
    has_many_tiles = guess(sizes.product(layer.grid)) >= _MAX_BLOCK_TILES
    max_bytes = _LARGE_FILTER_BYTES if has_many_tiles else _SMALL_FILTER_BYTES
    # Weights in half precision are meant to be small, and transformed ones would be eight times their size.
    if weights.is_constant and weights.dtype is FLOAT32 and POINTS * channels * filters * FLOAT32.itemsize <= max_bytes:
        layer = replace(layer, is_pretransformed=True)
    # With constant weights the choice is made for one image, since such a model mostly serves any batch.
    if layer.gain(1 if weights.is_constant else max(guess(image.shape[0]), 1)) < MIN_GAIN:
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        _Task(k, layer, epilogue(channels_last(4)), *sources).build()

    reads = [
        Read(image, order=channels_last(4), dense_axes=1, upcasts=True),
        Read.dense(ops.constant(np.zeros(channels, image.dtype.numpy))),
        Read.dense(layer.pack_taps(weights)),
    ]
    if layer.is_pretransformed:
        reads.append(Read.dense(layer.pack_points(weights)))
    return Plan("winograd conv", reads, build, 2 * POINTS * channels * filters * sizes.product(layer.grid))


def is_applicable(image: Tensor, weights: Shape, windows: Sequence[ops.Window], groups: int) -> bool:
    """Whether Winograd can be used at all, for weights of that shape."""
    is_plain = len(windows) == 2 and all(window[:3] == (WINDOW, 1, 1) for window in windows)
    has_known_channels = all(isinstance(size, int) and size for size in weights[:2])
    return is_plain and has_known_channels and groups == 1 and image.dtype.computed is FLOAT32


def gain(result: Shape, channels: int, *, lanes: int = 1, is_pretransformed: bool = False) -> float:
    """How many times as fast as direct convolution the method should be, for a result of that shape.

    A map of any size is taken to be large.
    """
    batch, filters, height, width = (size if isinstance(size, int) else 16 * TILE for size in result)
    tiles = max(guess(sizes.product(grid_of((batch, filters, height, width)))), 1)
    transforms = tiles * (max(channels, lanes) + 2 * filters)
    if not is_pretransformed:
        transforms += channels * filters * guess(ceil_divide(tiles, _MAX_BLOCK_TILES))
    products = POINTS * tiles * channels * filters
    return TAPS * batch * height * width * channels * filters / (products + TRANSFORM_COST * transforms)


def grid_of(result: Shape) -> Shape:
    """How many images there are, and how many tiles down and across each."""
    batch, _, height, width = result
    return batch, ceil_divide(height, TILE), ceil_divide(width, TILE)


def extent_of(result: Shape, top: Size, left: Size) -> Shape:
    """The height and width of the tile that starts at this pixel."""
    return minimum(TILE, result[2] - top), minimum(TILE, result[3] - left)


def fill_indirection(k: KernelBuilder, pixels: Pointer, x: Accessor, corner: Index, side: int, zeros: Accessor) -> None:
    """Fill an indirection buffer for a square of pixels. Those outside the tensor point at the zeros."""
    image, channel, top, left = corner
    for down in k.loop(side):
        for across in range(side):
            at = top + down, left + across
            is_inside = k.value(sizes.product(map(sizes.within, at, x.shape[2:])), BOOL)
            own, outside = x.pointer((image, channel, *at)).integer, zeros.pointer((0,)).integer
            pixels[down * side + across] = where(is_inside, own, outside)


@dataclass(frozen=True)
class _Layer:
    tile: RegisterTile
    shape: Shape
    windows: tuple[ops.Window, ...]
    channels: int
    is_pretransformed: bool

    @property
    def grid(self) -> Shape:
        return grid_of(self.shape)

    @property
    def panels(self) -> int:
        return guess(ceil_divide(self.shape[1], self.tile.columns))

    def gain(self, batch: int) -> float:
        result = batch, self.panels * self.tile.columns, *self.shape[2:]
        return gain(result, self.channels, lanes=self.tile.lanes, is_pretransformed=self.is_pretransformed)

    def max_block_tiles(self, target: Target) -> int:
        points_of_a_tile = POINTS * (self.channels + self.tile.columns) * FLOAT32.itemsize
        filter_bytes = POINTS * self.channels * self.panels * self.tile.columns * FLOAT32.itemsize
        fitting = (target.l2_bytes * 3 // 4 - filter_bytes) // points_of_a_tile // self.tile.rows * self.tile.rows
        if not self.is_pretransformed:
            return _MAX_BLOCK_TILES
        # With no filters being transformed beside them, more tiles' products fit into the cache.
        return min(fitting, 3 * self.tile.rows) if fitting > 0 else _MAX_BLOCK_TILES * 3 // 2

    def pack_taps(self, weights: Tensor) -> Tensor:
        """The filters as `[panels, channels, 9, columns]`."""
        rows = ops.reshape(weights, (weights.shape[0], self.channels * TAPS))
        return pack_panels(ops.transpose(rows, (1, 0)), self.tile)

    def pack_points(self, weights: Tensor) -> Tensor:
        """The transformed filters as `[panels, 36, channels, columns]`."""
        filters = weights.shape[0]
        taps = ops.reshape(ops.transpose(ops.cast(weights, FLOAT32), (2, 3, 1, 0)), (TAPS, self.channels * filters))
        points = ops.matmul(ops.constant(filter_matrix()), taps)
        return pack_panels(ops.reshape(points, (POINTS * self.channels, filters)), self.tile)


class _Task:
    def __init__(
        self,
        k: KernelBuilder,
        layer: _Layer,
        store: Store,
        x: Accessor,
        zeros: Accessor,
        taps: Accessor,
        points: Accessor | None = None,
    ) -> None:
        self._k, self._layer, self._store, self._x, self._zeros = k, layer, store, x, zeros
        self._taps, self._filters = taps, points or taps
        self._max_tiles = layer.max_block_tiles(k.target)
        self._row = guess(round_up(layer.channels, SKEW))
        self._input_stride = self._max_tiles * self._row + SKEW
        self._product_stride = self._max_tiles * layer.tile.columns + SKEW
        self._inputs = k.scratch(FLOAT32, POINTS * self._input_stride)
        self._products = k.scratch(FLOAT32, POINTS * self._product_stride)
        self._indirection = k.scratch(INT64, self._max_tiles)
        self._patches = k.scratch(INT64, self._max_tiles * POINTS)
        self._repairs = k.scratch(INT64, self._max_tiles)

    def build(self) -> None:
        k, layer = self._k, self._layer
        count, threads = sizes.product(layer.grid), THREADS.size
        # Each block pays for the filters and each group of panels for the inputs: as few of both as keep threads busy.
        block_count = maximum(ceil_divide(count, self._max_tiles), 1)
        is_split = sizes.less(block_count, 4 * threads) * sizes.differs(block_count % threads, 0)
        groups = minimum(sizes.select(is_split, threads, 1), layer.panels)
        block_count = sizes.select(sizes.less(groups, threads), round_up(block_count, threads), block_count)
        block_tiles = sizes.clamp(round_up(ceil_divide(count, block_count), layer.tile.rows), 1, self._max_tiles)
        group_panels = ceil_divide(layer.panels, maximum(groups, 1))
        group, number = k.parallel(ceil_divide(layer.panels, group_panels), ceil_divide(count, block_tiles))
        block, panels = Chunk.of(number, block_tiles, count), Chunk.of(group, group_panels, layer.panels)

        self._transform_inputs(block)
        for step in k.loop(panels.count):
            panel = k.let(panels.start + step, below=layer.panels)
            self._multiply(block.count, self._filters.pointer((panel, 0, 0)))
            self._transform_outputs(block, panel)

    def _tiles(self, block: Chunk) -> Iterator[tuple[Size, Size, Size, Size]]:
        """Each tile's number in the block, its image, and its first pixel."""
        for number in self._k.loop(block.count):
            image, down, across = delinearize(self._k, block.start + number, self._layer.grid)
            yield number, image, down * TILE, across * TILE

    def _transform_inputs(self, block: Chunk) -> None:
        k, layer, x = self._k, self._layer, self._x
        transform = input_transform(k.target, x.storage, layer.channels, self._input_stride, layer.channels)
        bounds, energies = k.scratch(FLOAT32, 2), k.scratch(FLOAT64, POINTS)
        for number, image, top, left in self._tiles(block):
            corner = (image, 0, layer.windows[0].source(top, 0), layer.windows[1].source(left, 0))
            patch, points = self._patches + number * POINTS, self._inputs + number * self._row
            fill_indirection(k, patch, x, corner, PATCH, self._zeros)
            self._indirection[number], self._repairs[number] = points.integer, 0
            k.call(transform, patch, points, bounds)
            with k.when(~(bounds[0] < bounds[1] * MAX_ENERGY_RATIO)):
                check, zeros = range_check(k.target, x.storage), self._zeros.pointer((0,))
                self._repairs[number] = k.call(check, layer.channels, patch, zeros, energies)

    def _multiply(self, tiles: Size, filters: Pointer) -> None:
        k, layer, columns = self._k, self._layer, self._layer.tile.columns
        if layer.is_pretransformed:
            for point in k.loop(POINTS):
                panel = filters + point * layer.channels * columns
                following = (panel + layer.channels * columns).as_type(UINT8)
                self._multiply_point(
                    tiles, point, Chunk(0, layer.channels), panel, following, columns * FLOAT32.itemsize
                )
            return

        length = guess(ceil_divide(layer.channels, ceil_divide(layer.channels, _K_BLOCK)))
        stride = _K_BLOCK * columns + SKEW
        transformed = k.scratch(FLOAT32, PATCH * stride)
        share = TAPS * columns * filters.dtype.itemsize // POINTS
        for steps in blocks(k, layer.channels, length):
            taps = filters + steps.start * TAPS * columns
            following = (taps + steps.count * TAPS * columns).as_type(UINT8)
            for row in k.loop(PATCH):
                k.call(filter_transform(k.target, filters.dtype, columns, stride), row, steps.count, taps, transformed)
                for column in k.loop(PATCH):
                    point = row * PATCH + column
                    prefetch_from = following + point * steps.count * share
                    self._multiply_point(tiles, point, steps, transformed + column * stride, prefetch_from, share)

    def _multiply_point(
        self, tiles: Size, point: Size, steps: Chunk, panel: Pointer, prefetch_from: Pointer, share: int
    ) -> None:
        """One of the 36 GEMMs, over these channels. It prefetches `share` bytes for each of them."""
        k, tile = self._k, self._layer.tile
        prefetch_step = ceil_divide(share, ceil_divide(tiles, tile.rows))
        skip = point * self._input_stride + steps.start
        for tile_rows in blocks(k, tiles, tile.rows):
            k.call(
                microkernel(k.target, tile, FLOAT32),
                *(tile_rows.count, 1, skip, steps.count, steps.start, prefetch_step),
                self._indirection + tile_rows.start,
                panel,
                self._products + (point * self._product_stride + tile_rows.start * tile.columns),
                prefetch_from + tile_rows.start // tile.rows * steps.count * prefetch_step,
            )

    def _transform_outputs(self, block: Chunk, panel: Size) -> None:
        k, layer, width = self._k, self._layer, self._layer.tile.columns
        _, filters, height, image_width = layer.shape
        columns, taps = Chunk.of(panel, width, filters), self._taps.pointer((panel, 0, 0))
        pixels = k.scratch(FLOAT32, TILE * TILE * width)
        for number, image, top, left in self._tiles(block):
            k.call(output_transform(k.target, width, self._product_stride), self._products + number * width, pixels)
            with k.when((repairs := self._repairs[number]).differs(0)):
                repair = tile_repair(k.target, layer.tile, self._x.storage, taps.dtype)
                k.call(repair, repairs, layer.channels, self._patches + number * POINTS, taps, pixels)
            for down, across in k.loops(extent_of(layer.shape, top, left)):
                at = k.let(top + down, below=height), k.let(left + across, below=image_width)
                for column in k.vectors(columns.count):
                    total = pixels[(down * TILE + across) * width + column]
                    self._store((image, k.let(columns.start + column, below=filters), *at), total)

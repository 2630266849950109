"""Winograd convolution (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016).

A tile of outputs takes one small GEMM for each point: 36 for the 4×4 outputs of F(4×4, 3×3), which is a quarter of the
arithmetic. A task transforms a block of input tiles, and then takes panels of filters through the GEMMs and the output
transform. Transformed filters take several times the memory, so only small ones are stored so. Large ones are
transformed into the cache as they are needed, which also costs less than fetching them would. Arithmetic is in fp32.

`toom_cook` makes the algorithms, `winograd_cost` chooses among them, and `winograd_tiling` fits them to any rank,
window, stride and dilation. An output that a far larger value outside its own window would spoil is convolved directly:
see `winograd_guard`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import THREADS, KernelBuilder, Pointer
from tensorkiln.library.cpu.conv.winograd_cost import MAX_BLOCK_TILES, Filters, Problem, choose
from tensorkiln.library.cpu.conv.winograd_gemm import BatchedGemm, tile_for
from tensorkiln.library.cpu.conv.winograd_guard import (
    geometry_table,
    least_window_energy,
    max_energy_ratio,
    range_check,
    tile_repair,
)
from tensorkiln.library.cpu.conv.winograd_operand import PixelReader, before_leaky_relu, is_doubled, merge_last_taps
from tensorkiln.library.cpu.conv.winograd_tiling import Tiling
from tensorkiln.library.cpu.conv.winograd_transforms import (
    filter_matrix,
    input_transform,
    output_transform,
)
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile
from tensorkiln.library.cpu.gemm.operands import balanced_microkernel
from tensorkiln.library.cpu.gemm.packing import pack_panels
from tensorkiln.library.cpu.partition import Chunk, delinearize
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Prefetching, Read, Store, as_stored, channels_last
from tensorkiln.sizes import Index, Size, at_most, ceil_divide, clamp, differs, guess, less, minimum, round_up, select
from tensorkiln.targets import Target

_MIN_LEAD = 1.15
#: So many tiles in a block hide fetching the filters, or dwarf transforming them.
_TILES_TO_FETCH, _TILES_TO_TRANSFORM = 24, 48
#: A bound on a block's transformed inputs, which each thread holds.
_MAX_BLOCK_BYTES = 16 << 20


def plan_winograd(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv)
    image, weights = node.inputs[0], as_stored(node.inputs[1])
    windows, groups = node.operator.windows, node.operator.groups
    # With constant weights the choice is made for one image, since such a model mostly serves any batch.
    batch = 1 if weights.is_constant else image.shape[0]
    problem = Problem.of((batch, *node.output.shape[1:]), weights.shape, windows, groups)
    if not problem or image.dtype.computed is not FLOAT32:
        return None
    problem = problem._replace(
        lanes=target.vector_bytes // FLOAT32.itemsize,
        has_fma=target.has_fma,
        # Weights in half precision are meant to be small, and transformed ones would be many times their size.
        may_pretransform=weights.is_constant and weights.dtype is FLOAT32,
        is_doubled=tuple(is_doubled(image, axis) and isinstance(w.before, int) for axis, w in enumerate(windows, 2)),
    )
    if not (choice := choose(problem)):
        return None
    # Where the direct product passes the FMA peak too, a small gain is not worth the larger filters.
    direct = balanced_microkernel(target, guess(sizes.product(weights.shape[1:])), problem.filters)
    if direct and problem.may_pretransform and choice.gain < _MIN_LEAD * direct.rate:
        return None
    if problem.merges_taps:
        image, weights, windows = merge_last_taps(image, weights, windows)
    image, slope = before_leaky_relu(image)
    tiling = choice.tiling(node.output.shape, windows)
    tile = tile_for(target, choice.filters, problem.filters, tiling.tiles)
    layer = _Layer(target, tile, tiling, groups, problem.channels, problem.filters, choice.filters)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        _Task(k, layer, slope, epilogue(channels_last(image.rank)), *sources).build()

    reads = [
        Read(image, order=channels_last(image.rank), dense_axes=1, upcasts=True),
        Read.dense(ops.constant(np.zeros(layer.channels, image.dtype.numpy))),
        Read.dense(ops.constant(geometry_table(tiling, layer.channels))),
        Read.dense(layer.pack_taps(weights)),
    ]
    if layer.mode is Filters.STORED:
        reads.append(Read.dense(layer.pack_points(weights)))
    return Plan("winograd conv", reads, build, 2 * tiling.points * layer.depth * weights.shape[0] * tiling.tiles)


@dataclass(frozen=True)
class _Layer:
    target: Target
    tile: RegisterTile
    tiling: Tiling
    groups: int
    #: Of one group.
    channels: int
    filters: int
    mode: Filters

    @property
    def depth(self) -> int:
        return self.tiling.segments * self.channels

    @property
    def panels(self) -> int:
        return guess(ceil_divide(self.filters, self.tile.columns))

    @property
    def tile_bytes(self) -> int:
        """Of one tile's points: its inputs, and its products with one panel."""
        return self.tiling.points * (self.depth + self.tile.columns) * FLOAT32.itemsize

    @property
    def filter_bytes(self) -> int:
        return self.tiling.filter_points * self.depth * self.panels * self.tile.columns * FLOAT32.itemsize

    @property
    def cached_tiles(self) -> int:
        """How many tiles' points fit into L2 beside all the filters, in whole register tiles."""
        fitting = max(self.target.l2_bytes * 3 // 4 - self.filter_bytes, 0) // self.tile_bytes
        return fitting // self.tile.rows * self.tile.rows if self.mode is Filters.STORED else 0

    @property
    def max_block_tiles(self) -> int:
        """A block is small if the filters stay in the cache. If not, it pays for them, and grows with them."""
        most = min(MAX_BLOCK_TILES, _MAX_BLOCK_BYTES // self.tile_bytes)
        if self.mode is Filters.STORED:
            most = min(self.cached_tiles, 3 * self.tile.rows) or min(most, self.filter_bytes // self.tile_bytes // 2)
        return guess(round_up(max(int(min(most, sizes.bounds(self.tiling.tiles)[1])), 1), self.tile.rows))

    def partition(self) -> tuple[Size, Size]:
        """Into how many runs the panels are cut, and into how many blocks the tiles. A task takes one of each.

        Each block pays for the filters and each run for the inputs, so there are as few as keep the threads busy.
        """
        tiles, threads = self.tiling.tiles, THREADS.size
        # Among many threads some are always late, and others must find something to steal.
        wanted = ceil_divide(select(less(2, threads), 2 * threads, threads), self.groups)
        fewest = ceil_divide(tiles, self.max_block_tiles)
        enough = min(_TILES_TO_FETCH, self.max_block_tiles // 2) if self.mode is Filters.STORED else _TILES_TO_TRANSFORM
        runs = clamp(wanted, 1, self.panels)
        is_uneven = differs(self.panels % runs, 0) * less(self.panels, 4 * runs)
        are_tiles_enough = at_most(round_up(fewest, wanted) * select(is_uneven, enough // 3, enough), tiles)
        runs = select(are_tiles_enough, 1, runs)
        return runs, minimum(round_up(fewest, ceil_divide(wanted, runs)), tiles)

    def pack_taps(self, weights: Tensor) -> Tensor:
        """The filters as `[groups, panels, depth * taps, columns]`."""
        shape = self.groups, self.depth * self.tiling.taps, self.filters
        return pack_panels(ops.reshape(self._by_tap(weights), shape), self.tile)

    def pack_points(self, weights: Tensor) -> Tensor:
        """The transformed filters as `[groups, panels, points * depth, columns]`."""
        taps = ops.move_axis(self._by_tap(weights), 2, 1)
        taps = ops.reshape(taps, (self.groups, self.tiling.taps, self.depth * self.filters))
        transform = ops.constant(filter_matrix(self.tiling.algorithms).astype(np.float32))
        shape = self.groups, self.tiling.filter_points * self.depth, self.filters
        return pack_panels(ops.reshape(ops.matmul(transform, taps), shape), self.tile)

    def _by_tap(self, weights: Tensor) -> Tensor:
        """`[groups, depth, taps, filters]`, where the depth is the channels of each segment in turn."""
        cuts = [size for axis in self.tiling.axes for size in (axis.segments, axis.algorithm.taps)]
        cut = ops.reshape(weights, (self.groups, self.filters, self.channels, *cuts))
        ordered = ops.transpose(cut, (0, *range(3, cut.rank, 2), 2, *range(4, cut.rank, 2), 1))
        return ops.reshape(ordered, (self.groups, self.depth, self.tiling.taps, self.filters))


class _Task:
    def __init__(
        self,
        k: KernelBuilder,
        layer: _Layer,
        slope: float | None,
        store: Store,
        x: Accessor,
        zeros: Accessor,
        geometry: Accessor,
        taps: Accessor,
        points: Accessor | None = None,
    ) -> None:
        self._k, self._layer, self._tiling, self._store = k, layer, layer.tiling, store
        self._x, self._zeros, self._geometry = x, zeros, geometry.pointer((0,))
        self._reader, self._taps, self._filters = PixelReader(x.storage, slope), taps, points or taps
        tiling = layer.tiling
        runs, block_count = layer.partition()
        self._group, run, number = k.parallel(layer.groups, runs, block_count)
        grain = select(less(tiling.tiles, block_count * layer.tile.rows), 1, layer.tile.rows)
        self._block = _share(k, number, block_count, tiling.tiles, grain)
        self._panels = _share(k, run, runs, layer.panels, 1)
        max_tiles = layer.max_block_tiles
        self._gemm = BatchedGemm.allocate(k, layer.tile, tiling, layer.mode, layer.depth, self._block.count, max_tiles)
        self._patches = k.scratch(INT64, max_tiles * tiling.segments * tiling.pixels)
        self._repairs = k.scratch(INT64, max_tiles)

    def build(self) -> None:
        k, layer = self._k, self._layer
        is_stream = layer.cached_tiles and self._tiling.outputs == self._tiling.tile_shape[-1]
        self._transform_inputs()
        for step in k.loop(self._panels.count):
            panel = k.let(self._panels.start + step, below=layer.panels)
            gemm = replace(self._gemm, meanwhile=partial(self._prefetch_streams, panel)) if is_stream else self._gemm
            if layer.mode is Filters.IN_L1:
                # A narrow panel's results are scattered, and these few can all be on their way during the GEMMs.
                for _, _, image, first in self._tiles():
                    for _, position in self._tiling.visit_outputs(k, first):
                        self._prefetch_results(image, panel, position)
            gemm.multiply(self._filters.pointer((self._group, panel, 0, 0)))
            self._transform_outputs(panel)

    def _tiles(self) -> Iterator[tuple[Size, Pointer, Size, Index]]:
        """Each tile's number in the block, its indirection buffer, its image, and its first output."""
        tiling = self._tiling
        for number in self._k.loop(self._block.count):
            patches = self._patches + number * tiling.segments * tiling.pixels
            yield number, patches, *tiling.locate(self._k, self._block.start + number)

    def _transform_inputs(self) -> None:
        k, tiling, channels, reader = self._k, self._tiling, self._layer.channels, self._reader
        for _, patches, image, first in self._tiles():
            tiling.fill_patches(k, patches, self._x, (image, self._group * channels, *first), self._zeros)

        inputs = self._gemm.inputs
        transform = input_transform(k.target, tiling.algorithms, reader, channels, inputs.stride)
        energies = k.scratch(FLOAT64, tiling.pixels)
        for number, patches, _, first in self._tiles():
            points, energy = inputs.row(0, number), k.variable(0, FLOAT32)
            self._repairs[number] = 0
            to_next_tile = less(number + 1, self._block.count) * tiling.segments * tiling.pixels
            for segment in k.loop(tiling.segments):
                patch = patches + segment * tiling.pixels
                energy.set(energy.get() + k.call(transform, patch, patch + to_next_tile, points + segment * channels))
            least = least_window_energy(k, tiling, first, patches, reader, channels)
            with k.when(~(energy.get() < least * max_energy_ratio(tiling))):
                arguments = self._geometry, patches, self._zeros.pointer((0,)), energies
                self._repairs[number] = k.call(range_check(k.target, reader), *arguments)

    def _prefetch_results(self, image: Size, panel: Size, position: Index) -> None:
        layer = self._layer
        if isinstance(self._store, Prefetching):
            for column in range(0, layer.tile.columns, CACHE_LINE // FLOAT32.itemsize):
                filter = self._group * layer.filters + panel * layer.tile.columns + column
                self._store.prefetch((image, filter, *position))

    def _prefetch_streams(self, panel: Size, call: Size) -> None:
        """One call's share of what this block's epilogue and the next block's inputs need, along a single axis.

        A long signal of few channels takes as long to pass through memory as to multiply, so the two must overlap.
        """
        k, layer, tile, axis = self._k, self._layer, self._layer.tile, self._tiling.axes[-1]
        image, *outer, first = delinearize(k, self._block.start, self._tiling.grid)
        outputs, line = axis.algorithm.tile, CACHE_LINE // FLOAT32.itemsize
        share = guess(ceil_divide(tile.rows * outputs, axis.algorithm.points))
        channels = guess(round_up(ceil_divide(layer.channels, layer.panels), line))
        for step in k.loop(share):
            # The tiles of a dilated convolution interleave, and so reach further.
            position = (first + axis.spacing - 1) * outputs + call * share + step
            self._prefetch_results(image, panel, (*outer, position))
            rows = (each.window.source(at, 0) for each, at in zip(self._tiling.axes, outer, strict=False))
            corner = image, self._group * layer.channels, *rows
            for phase in range(axis.window.stride):
                at = axis.window.source(position + self._block.count * outputs, axis.window.size - 1) + phase
                for channel in range(0, channels, line):
                    self._x.pointer((*corner, at)).prefetch(panel * channels + channel, level=2)

    def _transform_outputs(self, panel: Size) -> None:
        k, layer, tiling, width = self._k, self._layer, self._tiling, self._layer.tile.columns
        columns, taps = Chunk.of(panel, width, layer.filters), self._taps.pointer((self._group, panel, 0, 0))
        transform = output_transform(k.target, tiling.algorithms, width, self._gemm.products.stride)
        results = k.scratch(FLOAT32, tiling.outputs * width)
        for number, patches, image, first in self._tiles():
            k.call(transform, self._gemm.products.row(0, number), results)
            with k.when((repairs := self._repairs[number]).differs(0)):
                repair = tile_repair(k.target, layer.tile, self._reader, taps.dtype)
                k.call(repair, self._geometry, repairs, patches, taps, results)
            for output, position in tiling.visit_outputs(k, first):
                for column in k.vectors(columns.count):
                    own = self._group * layer.filters + k.let(columns.start + column, below=layer.filters)
                    self._store((image, own, *position), results[output * width + column])


def _share(k: KernelBuilder, number: Size, count: Size, extent: Size, grain: Size) -> Chunk:
    """One of `count` nearly equal parts of `range(extent)`, which start at multiples of the grain."""
    start, stop = (ceil_divide(extent, grain) * each // count * grain for each in (number, number + 1))
    return Chunk(k.let(start, below=extent), k.size(k.value(minimum(stop, extent) - start), lowest=1, below=extent + 1))

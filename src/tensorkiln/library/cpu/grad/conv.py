"""The gradient of a convolution's weights, on channels-last tensors: a sum of outer products, one for each pixel.

A task owns the sums for one panel of filters and a block of channels. It takes the pixels a stretch at a time: their
gradients are packed, and the input is read where it lies. If that leaves few tasks, the pixels are cut into parts.

The gradient of a depthwise convolution's weights. Vectors run along the channels, and each tap sweeps a line.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT64
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, multiply_add, where
from tensorkiln.library.cpu.gemm.microkernels import (
    Tile,
    add_outer_products,
    block_for,
    choose_tile,
    clear,
    stretch_for,
)
from tensorkiln.library.cpu.gemm.split_k import Parts
from tensorkiln.library.cpu.partition import Span, blocks, locate, share_out, wide_lanes
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, channels_last
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.nn.conv_pool import Window, margins, unpadded, visit_taps, window_sources
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size, ceil_divide
from tensorkiln.targets import Target

#: With fewer channels than this, a tile takes its rows from several taps.
_FEW_CHANNELS = 16
#: Each part's sums go through memory, which this many pixels make up for.
_FEWEST_PART_PIXELS = 1024


def plan_weight_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows, groups = node.inputs, node.operator.windows, node.operator.groups
    if image.dtype.computed is not FLOAT32 or not all(isinstance(size, int) and size for size in node.output.shape):
        return None
    filters, depth, *window_shape = numbers(node.output.shape)
    image, joins_taps = ops.cast(image, FLOAT32), depth < _FEW_CHANNELS
    if joins_taps:
        image, windows = ops.pad(image, *margins(windows)), unpadded(windows)
    tile, pixels = choose_tile(target, FLOAT32, filters // groups), (gradient.shape[0], *gradient.shape[2:])
    layer = _Layer(tile, windows, groups, filters // groups, depth, math.prod(window_shape), pixels, joins_taps)
    parts = Parts.of(node.output.type, sizes.product(pixels), _FEWEST_PART_PIXELS, math.prod(layer.units))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, gradients: Source, zeros: Source) -> None:
        store, task = parts.store_transposed(k, epilogue), _Task(k, layer, x, gradients, zeros)
        work = parts.length * layer.block * layer.taps * tile.vectors
        for part, group, panel, block in share_out(k, (parts.count, *layer.units), work):
            columns, channels = Span.of(panel, tile.columns, layer.columns), Span.of(block, layer.block, depth)
            sums = task.add_up(parts.span(part), group, columns, channels)
            rows = Span(group * layer.columns + columns.start, columns.count)
            store(part, rows, Span(channels.start * layer.taps, channels.count * layer.taps), sums, tile.columns)

    reads = [
        Read(image, order=channels_last(image.rank), dense_axes=image.rank - 1 if joins_taps else 1),
        Read(gradient, order=channels_last(image.rank), dense_axes=1, widens=True),
        Read.dense(ops.full([depth], 0, FLOAT32)),
    ]
    return Plan("conv weight gradient", reads, build, 2 * sizes.product(pixels) * node.output.count, parts.split)


@dataclass(frozen=True)
class _Layer:
    tile: Tile
    windows: tuple[Window, ...]
    groups: int
    #: The filters and the channels of one group.
    columns: int
    depth: int
    taps: int
    pixels: Shape
    #: Whether the input has no gaps and no padding, so that all taps lie at fixed distances from the first.
    joins_taps: bool

    @property
    def block(self) -> int:
        """How many channels a task takes."""
        return block_for(self.tile, self.depth, self.taps)

    @property
    def units(self) -> tuple[int, ...]:
        return numbers((self.groups, ceil_divide(self.columns, self.tile.columns), ceil_divide(self.depth, self.block)))

    @property
    def window_shape(self) -> Shape:
        return tuple(window.size for window in self.windows)


class _Task:
    def __init__(self, k: KernelBuilder, layer: _Layer, x: Source, gradients: Source, zeros: Source) -> None:
        self._k, self._layer, self._x, self._gradients, self._zeros = k, layer, x, gradients, zeros
        self._stretch = stretch_for(layer.tile)
        #: The shape of the taps that have addresses of their own. The others count among a tile's rows.
        self._addressed = (1,) * len(layer.windows) if layer.joins_taps else layer.window_shape
        self._joined = layer.taps if layer.joins_taps else 1
        self._sums = k.scratch(FLOAT32, layer.block * layer.taps * layer.tile.columns)
        self._panel = k.scratch(FLOAT32, self._stretch * layer.tile.columns)
        self._table = k.scratch(INT64, self._stretch * layer.taps // self._joined)
        self._offsets = k.scratch(INT64, layer.block * self._joined)

    def add_up(self, pixels: Span, group: Size, columns: Span, channels: Span) -> Pointer:
        """The sums over these pixels, as `[channels, taps, tile.columns]`."""
        k, layer, tile = self._k, self._layer, self._layer.tile
        rows, tables = channels.count * self._joined, layer.taps // self._joined
        clear(k, self._sums, channels.count * layer.taps * tile.columns)
        # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
        clear(k, self._panel, sizes.less(columns.count, tile.columns) * self._stretch * tile.columns)
        for row in k.loop(rows):
            channel, *tap = locate(k, row, (layer.block, *layer.window_shape) if layer.joins_taps else (layer.block,))
            distances = [each * window.dilation for each, window in zip(tap, layer.windows, strict=False)]
            pixel = sizes.flatten(distances, self._x.shape[2:]) if layer.joins_taps else 0
            self._offsets[row] = k.value(pixel * self._x.shape[1] + channel)

        for stretch in blocks(k, pixels.count, self._stretch):
            for step, image, places in self._visit(Span(pixels.start + stretch.start, stretch.count)):
                for column in k.vectors(columns.count, lanes=tile.lanes):
                    filter = k.let(group * layer.columns + columns.start + column, below=self._gradients.shape[1])
                    self._panel[step * tile.columns + column] = self._gradients[image, filter, *places]
                self._note_addresses(step, image, group * layer.depth + channels.start, places)
            for table in k.loop(tables):
                left, sums = (self._table + table * self._stretch, self._offsets), self._sums + table * tile.columns
                add_outer_products(k, tile, rows, stretch.count, left, self._panel, sums, tables * tile.columns)
        return self._sums

    def _visit(self, pixels: Span) -> Iterator[tuple[Size, Size, Index]]:
        """Each pixel's place in the span, its image and its position. Only each line of them costs divisions."""
        k, (*lines, width) = self._k, self._layer.pixels
        end = pixels.start + pixels.count
        for line in k.loop(ceil_divide(end, width), start=pixels.start // width):
            image, *outer = locate(k, line, lines)
            first, stop = sizes.maximum(pixels.start - line * width, 0), sizes.minimum(end - line * width, width)
            for place in k.loop(stop, start=first):
                yield line * width + place - pixels.start, image, (*outer, k.let(place, below=width))

    def _note_addresses(self, step: Size, image: Size, channel: Size, places: Index) -> None:
        k, windows, x = self._k, self._layer.windows, self._x
        for tap in k.loops(self._addressed):
            address = x.pointer((image, channel, *window_sources(windows, places, tap))).integer
            is_inside = sizes.product(map(Window.is_inside, windows, places, tap, x.shape[2:]))
            if is_inside != 1:
                address = where(k.value(is_inside, BOOL), address, self._zeros.pointer((0,)).integer)
            self._table[sizes.flatten(tap, self._addressed) * self._stretch + step] = address


_FEWEST_PART_LINES = 16
#: A task takes up to this many channels, so that it reads long runs of memory.
_BLOCK = 512


def plan_depthwise_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), (*outer_windows, window) = node.inputs, node.operator.windows
    (batch, channels, *outer_space, width), window_shape = gradient.shape, node.output.shape[2:]
    if not node.operator.groups == channels == image.shape[1] != 1 or image.dtype.computed is not FLOAT32:
        return None
    lines, taps, block = (batch, *outer_space), sizes.product(window_shape), sizes.minimum(channels, _BLOCK)
    parts = Parts.of(node.output.type, sizes.product(lines), _FEWEST_PART_LINES, ceil_divide(channels, block))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, gradients: Source) -> None:
        store, sums = parts.store_transposed(k, epilogue), k.scratch(FLOAT32, taps * block)
        for part, number in share_out(k, (parts.count, ceil_divide(channels, block)), parts.length * width * block):
            span, own = parts.span(part), Span.of(number, block, channels)
            clear(k, sums, taps * block)
            for step in k.loop(span.count):
                sample, *places = locate(k, span.start + step, lines)
                for member in k.vectors(own.count, lanes=wide_lanes(k, channels)):
                    channel = k.let(own.start + member, below=channels)
                    for outer in visit_taps(k, outer_windows, tuple(places), x.shape[2:-1]):
                        line = (sample, channel, *window_sources(outer_windows, tuple(places), outer))
                        for tap in k.loop(window.size):
                            first, stop = (
                                ceil_divide(edge - window.source(0, tap), window.stride) for edge in (0, x.shape[-1])
                            )
                            total = k.variable(0, FLOAT32)
                            for at in k.loop(sizes.minimum(stop, width), start=sizes.maximum(first, 0)):
                                seen = x[*line, window.source(at, tap)]
                                total.set(multiply_add(seen, gradients[sample, channel, *places, at], total.get()))
                            sums[sizes.flatten((*outer, tap), window_shape) * block + member] += total.get()
            store(part, own, Span(0, taps), sums, block)

    reads = [Read(x, order=channels_last(x.rank), dense_axes=1, widens=True) for x in node.inputs]
    return Plan("depthwise weight gradient", reads, build, 2 * taps * gradient.count, parts.split)

"""Weight gradients of convolutions, on channels-last tensors: an implicit GEMM whose depth is the pixels.

A task owns the sums for one panel of filters and a block of channels. It takes the pixels a K block at a time: their
gradients are packed, and the input is read through an indirection buffer. If that leaves few tasks, it uses split-K.
The depthwise kernel has no GEMM: its vectors run along the channels, and each tap sums a row of pixels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, multiply_add
from tensorkiln.library.cpu.conv.implicit_gemm import tap_address
from tensorkiln.library.cpu.gemm.microkernels import RegisterTile, choose_tile
from tensorkiln.library.cpu.gemm.outer_products import add_outer_products, k_block_for, m_block_for
from tensorkiln.library.cpu.gemm.split_k import KSplits
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, delinearize, parallel_for, unrolled_lanes
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.nn.conv_pool import Window, margins, unpadded, visit_taps, window_sources
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size, ceil_divide
from tensorkiln.targets import Target

#: With fewer channels than this, a tile takes its rows from several taps.
_FEW_CHANNELS = 16
#: Each split's partial sums go through memory, which this many pixels make up for.
_MIN_SPLIT_PIXELS = 1024


def plan_weight_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows, groups = node.inputs, node.operator.windows, node.operator.groups
    if image.dtype.computed is not FLOAT32 or not all(isinstance(size, int) and size for size in node.output.shape):
        return None
    filters, depth, *window_shape = numbers(node.output.shape)
    image, merges_taps = ops.cast(image, FLOAT32), depth < _FEW_CHANNELS
    if merges_taps:
        image, windows = ops.pad(image, *margins(windows)), unpadded(windows)
    tile, pixels = choose_tile(target, FLOAT32, filters // groups), (gradient.shape[0], *gradient.shape[2:])
    layer = _Layer(tile, windows, groups, filters // groups, depth, math.prod(window_shape), pixels, merges_taps)
    splits = KSplits.of(node.output.type, sizes.product(pixels), _MIN_SPLIT_PIXELS, math.prod(layer.units))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, gradients: Accessor, zeros: Accessor) -> None:
        store, task = splits.store_transposed(k, epilogue), _Task(k, layer, x, gradients, zeros)
        work = splits.length * layer.block * layer.taps * tile.vectors
        for split, group, panel, block in parallel_for(k, (splits.count, *layer.units), work):
            columns, channels = Chunk.of(panel, tile.columns, layer.columns), Chunk.of(block, layer.block, depth)
            sums = task.accumulate(splits.chunk(split), group, columns, channels)
            rows = Chunk(group * layer.columns + columns.start, columns.count)
            store(split, rows, Chunk(channels.start * layer.taps, channels.count * layer.taps), sums, tile.columns)

    reads = [
        Read(image, order=channels_last(image.rank), dense_axes=image.rank - 1 if merges_taps else 1),
        Read(gradient, order=channels_last(image.rank), dense_axes=1, upcasts=True),
        Read.dense(ops.full([depth], 0, FLOAT32)),
    ]
    return Plan("conv weight gradient", reads, build, 2 * sizes.product(pixels) * node.output.count, splits.split_k)


@dataclass(frozen=True)
class _Layer:
    tile: RegisterTile
    windows: tuple[Window, ...]
    groups: int
    #: The filters and the channels of one group.
    columns: int
    depth: int
    taps: int
    pixels: Shape
    #: Whether the input has no gaps and no padding, so that all taps lie at fixed distances from the first.
    merges_taps: bool

    @property
    def block(self) -> int:
        """How many channels a task takes."""
        return m_block_for(self.tile, self.depth, self.taps)

    @property
    def units(self) -> tuple[int, ...]:
        return numbers((self.groups, ceil_divide(self.columns, self.tile.columns), ceil_divide(self.depth, self.block)))

    @property
    def window_shape(self) -> Shape:
        return tuple(window.size for window in self.windows)


class _Task:
    def __init__(self, k: KernelBuilder, layer: _Layer, x: Accessor, gradients: Accessor, zeros: Accessor) -> None:
        self._k, self._layer, self._x, self._gradients, self._zeros = k, layer, x, gradients, zeros
        self._k_block = k_block_for(layer.tile)
        #: The shape of the taps that have addresses of their own. The others count among a tile's rows.
        self._addressed = (1,) * len(layer.windows) if layer.merges_taps else layer.window_shape
        self._merged = layer.taps if layer.merges_taps else 1
        self._sums = k.scratch(FLOAT32, layer.block * layer.taps * layer.tile.columns)
        self._panel = k.scratch(FLOAT32, self._k_block * layer.tile.columns)
        self._indirection = k.scratch(INT64, self._k_block * layer.taps // self._merged)
        self._offsets = k.scratch(INT64, layer.block * self._merged)

    def accumulate(self, pixels: Chunk, group: Size, columns: Chunk, channels: Chunk) -> Pointer:
        """The sums over these pixels, as `[channels, taps, tile.columns]`."""
        k, layer, tile = self._k, self._layer, self._layer.tile
        rows, addressed_taps = channels.count * self._merged, layer.taps // self._merged
        clear(k, self._sums, channels.count * layer.taps * tile.columns)
        # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
        clear(k, self._panel, sizes.less(columns.count, tile.columns) * self._k_block * tile.columns)
        for row in k.loop(rows):
            channel, *tap = delinearize(k, row, (layer.block, *(layer.window_shape if layer.merges_taps else ())))
            distances = [each * window.dilation for each, window in zip(tap, layer.windows, strict=False)]
            pixel = sizes.flatten(distances, self._x.shape[2:]) if layer.merges_taps else 0
            self._offsets[row] = k.value(pixel * self._x.shape[1] + channel)

        for k_block in blocks(k, pixels.count, self._k_block):
            for step, image, position in self._visit(Chunk(pixels.start + k_block.start, k_block.count)):
                for column in k.vectors(columns.count, lanes=tile.lanes):
                    filter = k.let(group * layer.columns + columns.start + column, below=self._gradients.shape[1])
                    self._panel[step * tile.columns + column] = self._gradients[image, filter, *position]
                self._fill_indirection(step, image, group * layer.depth + channels.start, position)
            for addressed_tap in k.loop(addressed_taps):
                left = self._indirection + addressed_tap * self._k_block, self._offsets
                sums = self._sums + addressed_tap * tile.columns
                add_outer_products(k, tile, rows, k_block.count, left, self._panel, sums, addressed_taps * tile.columns)
        return self._sums

    def _visit(self, pixels: Chunk) -> Iterator[tuple[Size, Size, Index]]:
        """Each pixel's number in the chunk, its image and its position. Only each line of them costs divisions."""
        k, (*lines, width) = self._k, self._layer.pixels
        end = pixels.start + pixels.count
        for line in k.loop(ceil_divide(end, width), start=pixels.start // width):
            image, *outer = delinearize(k, line, lines)
            first, stop = sizes.maximum(pixels.start - line * width, 0), sizes.minimum(end - line * width, width)
            for column in k.loop(stop, start=first):
                yield line * width + column - pixels.start, image, (*outer, k.let(column, below=width))

    def _fill_indirection(self, step: Size, image: Size, channel: Size, position: Index) -> None:
        for tap in self._k.loops(self._addressed):
            address = tap_address(self._k, self._x, self._layer.windows, (image, channel, *position), tap, self._zeros)
            self._indirection[sizes.flatten(tap, self._addressed) * self._k_block + step] = address


_MIN_SPLIT_LINES = 16
#: A task takes up to this many channels, so that it reads long runs of memory.
_BLOCK = 512


def plan_depthwise_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), (*outer_windows, window) = node.inputs, node.operator.windows
    (batch, channels, *outer_space, width), window_shape = gradient.shape, node.output.shape[2:]
    if not node.operator.groups == channels == image.shape[1] != 1 or image.dtype.computed is not FLOAT32:
        return None
    lines, taps, block = (batch, *outer_space), sizes.product(window_shape), sizes.minimum(channels, _BLOCK)
    splits = KSplits.of(node.output.type, sizes.product(lines), _MIN_SPLIT_LINES, ceil_divide(channels, block))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, gradients: Accessor) -> None:
        store, sums = splits.store_transposed(k, epilogue), k.scratch(FLOAT32, taps * block)
        units = splits.count, ceil_divide(channels, block)
        for split, number in parallel_for(k, units, splits.length * width * block):
            chunk, task_channels = splits.chunk(split), Chunk.of(number, block, channels)
            clear(k, sums, taps * block)
            for step in k.loop(chunk.count):
                sample, *position = delinearize(k, chunk.start + step, lines)
                for offset in k.vectors(task_channels.count, lanes=unrolled_lanes(k, channels)):
                    channel = k.let(task_channels.start + offset, below=channels)
                    for outer in visit_taps(k, outer_windows, tuple(position), x.shape[2:-1]):
                        line = (sample, channel, *window_sources(outer_windows, tuple(position), outer))
                        for tap in k.loop(window.size):
                            first, stop = (
                                ceil_divide(edge - window.source(0, tap), window.stride) for edge in (0, x.shape[-1])
                            )
                            total = k.variable(0, FLOAT32)
                            for at in k.loop(sizes.minimum(stop, width), start=sizes.maximum(first, 0)):
                                element = x[*line, window.source(at, tap)]
                                total.set(multiply_add(element, gradients[sample, channel, *position, at], total.get()))
                            sums[sizes.flatten((*outer, tap), window_shape) * block + offset] += total.get()
            store(split, task_channels, Chunk(0, taps), sums, block)

    reads = [Read(x, order=channels_last(x.rank), dense_axes=1, upcasts=True) for x in node.inputs]
    return Plan("depthwise weight gradient", reads, build, 2 * taps * gradient.count, splits.split_k)

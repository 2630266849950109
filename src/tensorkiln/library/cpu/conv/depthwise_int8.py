"""Depthwise convolution of eight-bit integers by VNNI's dot product, which takes four rows of the window at once.

Each lane is a channel, and its word holds that channel's bytes from four rows. A column of the image is interleaved so
once, and then stays in registers while the window slides over it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT8, INT32, UINT8, Array
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value, shuffle, where
from tensorkiln.library.cpu.conv.sliding_window import run_within
from tensorkiln.library.cpu.gemm.microkernels import selection
from tensorkiln.library.cpu.gemm.microkernels.protocol import intrinsic
from tensorkiln.library.cpu.gemm.microkernels.x86 import VPDPBUSD
from tensorkiln.library.cpu.gemm.packing import pad_axis
from tensorkiln.library.cpu.partition import Chunk, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last
from tensorkiln.ops.nn.conv_pool import Window, window_sources
from tensorkiln.ops.quantized.matmul import IntegerConv
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Size, ceil_divide, guess, minimum
from tensorkiln.targets import Target

_WORD = VPDPBUSD.word
#: Of the window, so that its words and its weights stay in registers, or nearly.
_MAX_SIDE = 7
#: A task's inputs, which each vector of channels passes over, stay in L1 if they are no more than this.
_TASK_BYTES = 16 * 1024
_MAX_CHANNELS = 256
#: In a byte shuffle's control, a byte that becomes zero.
_ZERO = 0x80


def plan_integer_depthwise(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, IntegerConv)
    (image, weights, fill), windows, result = node.inputs, node.operator.windows, node.output
    is_known = all(isinstance(size, int) and size for size in weights.shape)
    if VPDPBUSD not in selection.microkernels_for(target, INT8) or not is_known:
        return None
    (channels, _, *outer, columns), window = numbers(weights.shape), windows[-1]
    rows, lanes = math.prod(outer), target.vector_bytes // _WORD
    is_depthwise = channels > 1 and node.operator.groups == channels == image.shape[1]
    slides = window.stride <= columns <= _MAX_SIDE and window.dilation == 1
    if not is_depthwise or not slides or not 1 < rows <= _MAX_SIDE:
        return None
    batches, _, *planes, width = result.shape
    block = guess(sizes.round_up(ceil_divide(channels, ceil_divide(channels, _MAX_CHANNELS)), lanes))
    length = run_within(width, max(_TASK_BYTES // (rows * window.stride * block), 2 * columns))

    def build(
        k: KernelBuilder, epilogue: Epilogue, x: Accessor, taps: Accessor, padding: Accessor, controls: Accessor
    ) -> None:
        store = epilogue(channels_last(result.rank))
        placements = [controls.pointer((slot, 0)).load(0, _WORD * lanes) for slot in range(min(rows, _WORD))]
        blank = padding[(0,)].splat(_WORD * lanes).bitcast(INT32)
        units = (batches, *planes, ceil_divide(width, length), ceil_divide(channels, block))
        for batch, *position, run, number in parallel_for(k, units, length * block * rows * columns // 2):
            pixels, own = Chunk.of(run, length, width), Chunk.of(number, block, channels)
            lines = [_Line(k, x, padding, windows[:-1], batch, tuple(position), tap) for tap in np.ndindex(*outer)]
            for offset in k.loop(ceil_divide(own.count, lanes)):
                first = own.start + offset * lanes
                with k.vector(lanes, active=minimum(channels - first, lanes) if channels % lanes else None) as lane:
                    channel = k.let(first + lane, below=channels)
                    column_at = partial(_column, k, lines, placements, blank, channel)
                    factors = [
                        taps.pointer((tap, word, first, 0)).as_type(INT32).load(0, lanes)
                        for tap, word in np.ndindex(columns, -(-rows // _WORD))
                    ]
                    for pixel, total in _slide(k, window, pixels, column_at, factors):
                        store((batch, channel, *position, k.let(pixel, below=width)), total)

    reads = [
        Read(image, order=channels_last(image.rank), dense_axes=2),
        Read.dense(_packed(weights, lanes)),
        Read.dense(ops.broadcast_to(fill, [channels])),
        # LLVM would turn shuffles that it can see through into longer sequences.
        Read.dense(ops.constant(_controls(lanes))),
    ]
    return Plan("int8 depthwise conv", reads, build, 2 * rows * columns * result.count)


def _slide(
    k: KernelBuilder, window: Window, pixels: Chunk, column_at: Callable[[Size], list[Value]], factors: Sequence[Value]
) -> Iterator[tuple[Size, Value]]:
    """Loop over the pixels with their sums. The columns that the next window shares stay in registers."""
    (columns,), stride = numbers([window.size]), window.stride
    held = [k.variable(x) for tap in range(columns - stride) for x in column_at(window.source(pixels.start, tap))]
    for step in k.loop(pixels.count):
        pixel, words = pixels.start + step, [variable.get() for variable in held]
        words += (x for tap in range(columns - stride, columns) for x in column_at(window.source(pixel, tap)))
        total = k.constant(0, INT32, k.lanes)
        for word, factor in zip(words, factors, strict=True):
            total = VPDPBUSD.add(word, factor, total)
        for variable, word in zip(held, words[len(words) - len(held) :], strict=True):
            variable.set(word)
        yield pixel, total


def _column(
    k: KernelBuilder, lines: Sequence[_Line], placements: Sequence[Value], blank: Value, channel: Size, place: Size
) -> list[Value]:
    """Its words. For the padding at the sides, a branch costs less than choosing an address for each row."""
    groups = [lines[start : start + _WORD] for start in range(0, len(lines), _WORD)]
    words = [k.variable(blank) for _ in groups]
    with k.when(sizes.within(place, lines[0].length)):
        for word, group in zip(words, groups, strict=True):
            word.set(_interleaved([line.load(place, channel) for line in group], placements))
    return [word.get() for word in words]


class _Line:
    """A row of the image that the window covers. One in the padding is a single pixel, with no step to the next."""

    def __init__(
        self,
        k: KernelBuilder,
        x: Accessor,
        padding: Accessor,
        windows: Sequence[Window],
        batch: Size,
        position: Index,
        tap: Index,
    ) -> None:
        is_inside = sizes.product(map(Window.is_inside, windows, position, tap, x.shape[2:]))
        own = x.pointer((batch, 0, *window_sources(windows, position, tap), 0)).integer
        self.start: Pointer = k.pointer(where(k.value(is_inside, BOOL), own, padding.pointer((0,)).integer), UINT8)
        self.step, self.length = k.size(k.value(is_inside * x.shape[1])), x.shape[-1]

    def load(self, column: Size, channel: Size) -> Value:
        return self.start[column * self.step + channel]


def _interleaved(rows: Sequence[Value], placements: Sequence[Value]) -> Value:
    """A byte shuffle stays within 128 bits, so each row is first repeated in all of them, which a load does free."""
    lanes = rows[0].lanes
    name, kind = {8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[lanes], Type(UINT8, _WORD * lanes)
    repeated = (shuffle(row, row, list(range(lanes)) * _WORD) for row in rows)
    word, *others = (intrinsic(name, kind, *pair).bitcast(INT32) for pair in zip(repeated, placements, strict=False))
    for other in others:
        word |= other
    return word


def _controls(lanes: int) -> Array:
    """For each byte of a word, the shuffle that puts each channel there and clears the rest."""
    channel, slot = np.divmod(np.arange(_WORD * lanes), _WORD)
    return np.where(slot == np.arange(_WORD)[:, None], channel, _ZERO).astype(np.uint8)


def _packed(weights: Tensor, lanes: int) -> Tensor:
    """As `[columns, words, channels, 4]`, with zeros up to whole words and vectors."""
    channels, columns = weights.shape[0], weights.shape[-1]
    by_row = ops.reshape(weights, (channels, sizes.product(weights.shape[2:-1]), columns))
    padded = pad_axis(pad_axis(by_row, 1, _WORD), 0, lanes)
    return ops.transpose(ops.reshape(padded, (padded.shape[0], padded.shape[1] // _WORD, _WORD, columns)), (3, 1, 0, 2))

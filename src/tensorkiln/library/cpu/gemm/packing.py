"""Packing of a GEMM's operands: weights into panels at compile time, and rows and panels into scratch memory.

Packing is where a run-time operand takes the type that its microkernel multiplies: it is upcast to fp32, rounded to
bf16, or scaled to int16.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16, FLOAT32, INT16, INT32, DType
from tensorkiln.graph import Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, multiply_add, shuffle, sqrt
from tensorkiln.kernel.conversions import round_to_bf16
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile
from tensorkiln.library.cpu.gemm.microkernels.x86 import multiply_pairs
from tensorkiln.library.cpu.partition import Chunk, clear, copy_transposed
from tensorkiln.library.plan import Accessor, innermost
from tensorkiln.ops.quantized.int16 import PAIRED_WORDS, Limits
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE
from tensorkiln.sizes import Index, Size, ceil_divide, round_up

#: Loops over a row, and gives each vector of it with its position.
Elements: TypeAlias = Callable[[], Iterator[tuple[Size, Value]]]

#: Beside this number, a float's last bit is worth 1. So the low bits of their sum are the nearest integer.
_ROUNDER = 1.5 * 2**23
#: A sum of squares between this and its reciprocal has lost nothing that matters to overflow or underflow.
_MIN_SQUARES = 2.0**-80


def pack_panels(matrices: Tensor, tile: RegisterTile) -> Tensor:
    """`[..., depth, columns]` as `[..., panels, steps, what a step reads]`."""
    *batch, depth, columns = matrices.shape
    word = tile.microkernel.word
    steps, panels = packed_steps(tile, ceil_divide(depth, word)), ceil_divide(columns, tile.columns)
    padded = pad_axis(pad_axis(matrices, -1, tile.columns), -2, packed_multiple(tile))
    words = ops.move_axis(ops.reshape(padded, (*batch, steps, word, panels, tile.columns)), -3, -1)
    return ops.reshape(ops.move_axis(words, -3, -4), (*batch, panels, steps, tile.columns * word))


def pad_axis(x: Tensor, axis: int, multiple: int) -> Tensor:
    """With zeros at the end of an axis, up to a multiple."""
    zeros = (0,) * x.rank
    return ops.pad(x, zeros, ops.with_axis(zeros, axis, -x.shape[axis] % multiple))


def packed_steps(tile: RegisterTile, steps: Size) -> Size:
    """With the steps of zeros that the microkernel needs at the end."""
    return round_up(steps, packed_multiple(tile) // tile.microkernel.word)


def packed_multiple(tile: RegisterTile) -> int:
    """The elements of a packed row are a multiple of this."""
    return tile.microkernel.word * (tile.microkernel.span if tile.microkernel.packs_rows else 1)


def row_stride(length: Size, dtype: DType) -> Size:
    """An odd number of cache lines, which keeps the rows of a tile from falling into one cache set."""
    line = CACHE_LINE // dtype.itemsize
    return round_up(length - line, 2 * line) + line


def store_rounded(out: Pointer, position: Size, value: Value) -> None:
    if out.dtype is BFLOAT16:
        out.raw[position] = round_to_bf16(value)
    else:
        out[position] = value


def store_words(panel: Pointer, places: Sequence[Value]) -> None:
    """Make words of vectors of 16-bit codes, one vector for each of a word's places along the depth."""
    lanes, joined = places[0].lanes, list(places)
    while len(joined) > 1:
        joined = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(joined[::2], joined[1::2], strict=True)]
    interleaved = [place * lanes + lane for lane in range(lanes) for place in range(len(places))]
    panel.raw.store(0, shuffle(joined[0], joined[0], interleaved).bitcast(panel.dtype.raw))


def pack_k_block(
    k: KernelBuilder, tile: RegisterTile, b: Accessor, batch: Index, columns: Chunk, steps: Chunk, capacity: Size
) -> Pointer:
    """Pack a K block of a panel of a run-time operand into scratch memory, which holds `capacity` steps."""
    word, depth = tile.microkernel.word, b.shape[-2]
    start, length = steps.start * word, steps.count * word
    count = length if word == 1 else sizes.minimum(length, depth - start)
    packed = k.scratch(tile.dtype, capacity * word * tile.columns)

    def load(column: Size, step: Size) -> Value:
        return b[*batch, k.let(start + step, below=depth), k.let(columns.start + column, below=b.shape[-1])]

    def keep(column: Size, step: Size, value: Value) -> None:
        packed[step * tile.columns + column] = value

    # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
    with k.when(sizes.less(columns.count, tile.columns) + sizes.less(count, length)):
        clear(k, packed, length * tile.columns, tile.lanes)
    if innermost(b.order, b.shape) == len(batch) and tile.dtype.bits == 32:
        copy_transposed(k, columns.count, count, load, keep)
    else:
        for step in k.loop(count):
            for column in k.vectors(columns.count, lanes=tile.lanes):
                keep(column, step, load(column, step))
    if word == 1:
        return packed

    words = k.scratch(BFLOAT16, capacity * word * tile.columns)
    for step in k.loop(steps.count):
        floats = packed + step * word * tile.columns
        for column in range(0, tile.columns, tile.lanes):
            vectors = [floats.load(place * tile.columns + column, tile.lanes) for place in range(word)]
            store_words(words + (step * tile.columns + column) * word, list(map(round_to_bf16, vectors)))
    return words


def quantize_row(k: KernelBuilder, elements: Elements, lanes: int, limits: Limits, codes: Pointer) -> Value:
    """Scale a row to int16 in two passes over it, and give the scale. See `ops.quantized.int16`."""
    peaks, squares = (k.variable(0, FLOAT32, lanes=lanes) for _ in range(2))
    for _, x in elements():
        peaks.set(greater(abs(x), peaks.get()))
        squares.set(multiply_add(x, x, squares.get()))
    peak, total = fold_lanes(peaks.get(), greater), fold_lanes(squares.get(), operator.add)
    least = k.variable(sqrt(total) * (1 / limits.norm))
    with k.when(~((total > _MIN_SQUARES) & (total < 1 / _MIN_SQUARES))), k.confined():
        # Here an infinity becomes a NaN, as it is divided by itself.
        unit = greater(peak, SMALLEST_SCALE)
        squares.set(0)
        for _, x in elements():
            squares.set(multiply_add(x / unit, x / unit, squares.get()))
        least.set(greater(SMALLEST_SCALE, sqrt(fold_lanes(squares.get(), operator.add)) * (1 / limits.norm) * unit))
    scale = greater(peak * (1 / limits.peak), least.get())
    for position, x in elements():
        codes[position] = to_int16(x, 1 / scale)
    return scale


def to_int16(x: Value, factor: Value) -> Value:
    """The nearest integer to their product, which must fit."""
    return multiply_add(x, factor, _ROUNDER).bitcast(INT32).to(INT16)


def pair_products(k: KernelBuilder, codes: Pointer, steps: int) -> Value:
    """`ops.quantized.int16.pair_products` of a row of so many words."""
    lanes, words, length = k.width, codes.as_type(INT32), steps - steps % PAIRED_WORDS
    stride, sums = lanes - lanes % PAIRED_WORDS, k.variable(0, INT32, lanes=lanes)

    def add(start: Size, count: int) -> None:
        with k.vector(lanes, active=count) as lane:
            vector = words[start + lane]
        firsts = vector & k.constant(tuple(-(n % PAIRED_WORDS == 0) for n in range(lanes)), INT32)
        seconds = shuffle(vector, k.constant(0, INT32, lanes), range(1, lanes + 1))
        sums.set(sums.get() + multiply_pairs(firsts, seconds))

    for block in k.loop(length // stride):
        add(block * stride, stride)
    if length % stride:
        add(length - length % stride, length % stride)
    return fold_lanes(sums.get(), operator.add)


class PackedRows:
    """Rows of the left operand in scratch memory, each with all its taps, in the type that the microkernel takes."""

    def __init__(self, k: KernelBuilder, tile: RegisterTile, capacity: Size, taps: int, depth: Size) -> None:
        self._k, self._tile, self._taps, self._depth = k, tile, taps, depth
        self._tap_length = round_up(depth, word := tile.microkernel.word)
        #: Of a row, in elements.
        self.length = packed_steps(tile, taps * ceil_divide(depth, word)) * word
        self._stride = row_stride(self.length, tile.left)
        self._rows = k.scratch(tile.left, round_up(capacity, tile.rows) * self._stride)
        self._scales = k.scratch(FLOAT32, capacity) if tile.microkernel.right is INT16 else None
        self._pairs = k.scratch(INT32, capacity) if tile.microkernel.adds_pair_products else None

    def __getitem__(self, row: Size) -> Pointer:
        return self._rows + row * self._stride

    def pack(self, row: Size, source: Callable[[Size], Pointer], lanes: int) -> None:
        """From `source(tap)`, in vectors of so many lanes."""
        k, out = self._k, self[row]

        def elements() -> Iterator[tuple[Size, Value]]:
            for tap in k.loop(self._taps):
                start = source(tap)
                for position in k.vectors(self._depth, lanes=lanes):
                    yield tap * self._tap_length + position, start[position]

        if self._scales:
            assert isinstance(self._depth, int)
            self._scales[row] = quantize_row(k, elements, lanes, Limits.of_rows(self._taps * self._depth), out)
        else:
            for position, value in elements():
                store_rounded(out, position, value)
        for tap in k.loop(self._taps):
            clear(k, out.raw + (tap * self._tap_length + self._depth), self._tap_length - self._depth)
        clear(k, out.raw + self._taps * self._tap_length, self.length - self._taps * self._tap_length)

    def finish(self, count: Size) -> None:
        """To be called once so many rows are packed. By then their stores are done, and loads need not wait."""
        if self._pairs:
            assert isinstance(self.length, int)
            for row in self._k.loop(count):
                self._pairs[row] = pair_products(self._k, self[row], self.length // 2)

    def restore(self, row: Size, total: Value) -> Value:
        """A sum of a packed row, as a sum of the row itself."""
        total = total - self._pairs[row] if self._pairs else total
        return total.to(FLOAT32) * self._scales[row] if self._scales else total

"""The two GEMMs of flash attention: scores = keys × queriesᵀ, and sums += valuesᵀ × weights.

In fp32, keys and values are broadcast from where they lie, or from one upcast block if they are stored in 16 bits. For
a 16-bit microkernel a task packs those that it attends to once, and then takes several blocks of queries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT16, INT32, UINT16
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, multiply_add, sqrt
from tensorkiln.kernel.conversions import round_to_bf16
from tensorkiln.library.cpu.gemm.microkernels import Microkernel, RegisterTile, take_steps
from tensorkiln.library.cpu.gemm.packing import packed_multiple, store_words
from tensorkiln.library.cpu.gemm.rows import Int16Rows, PackedRows, row_stride, to_int16
from tensorkiln.library.cpu.partition import Chunk, clear, copy_transposed
from tensorkiln.library.plan import Accessor
from tensorkiln.ops.quantized.int16 import Limits
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE
from tensorkiln.sizes import Index, Size, ceil_divide, round_up

BLOCK_KEYS = 128
#: A buffer has room for this many rows past its last, which a tile may run over.
SPARE_ROWS = 32
#: Blocks of keys start at multiples of this, as every microkernel's steps do.
KEY_ALIGNMENT = 32
#: Scales that are made from no smaller a number are normal floats, and so are their reciprocals.
_MIN_PEAK = 2.0**-96

#: By a key's number within its block, and by the number of a vector of queries.
ByKey: TypeAlias = Callable[[Size, int], Value]
#: Multiplies a block of keys into the scores' memory, and gives the way to read them.
Scorer: TypeAlias = Callable[[Chunk, Pointer], ByKey]


def _block_in_fp32(k: KernelBuilder, x: Accessor, batch: Index, block: Chunk) -> Callable[[Size, Size], Value]:
    """By a key's number within the block, and by depth. Upcasting each scalar as it is broadcast would be slower."""
    if x.dtype is FLOAT32:
        return lambda number, at: x[*batch, block.start + number, at]
    depth = x.shape[-1]
    stride = row_stride(depth, FLOAT32)
    rows = k.scratch(FLOAT32, BLOCK_KEYS * stride)
    for number in k.loop(block.count):
        for at in k.vectors(depth):
            rows[number * stride + at] = x[*batch, block.start + number, at]
    return lambda number, at: rows[number * stride + at]


class Keys:
    """One head's, in fp32."""

    def __init__(self, k: KernelBuilder, keys: Accessor, batch: Index) -> None:
        self._k, self._keys, self._batch, self._depth = k, keys, batch, keys.shape[-1]

    def scorer(self, tile: RegisterTile, queries: Pointer) -> Scorer:
        """For queries that are transposed, as `[depth, tile.columns]`."""
        k, width, lanes = self._k, tile.columns, tile.lanes

        def multiply(block: Chunk, scores: Pointer) -> ByKey:
            keys = _block_in_fp32(k, self._keys, self._batch, block)
            for subtile, first in _overlapping_tiles(k, tile, block.count):
                products = subtile.multiply(
                    k,
                    self._depth,
                    lambda row, at: keys(first + row, at),
                    lambda at, vector: queries.load(at * width + vector * lanes, lanes),
                )
                subtile.store(products, scores + first * width, width)
            return lambda number, vector: scores.load(number * width + vector * lanes, lanes)

        return multiply


class PackedKeys(Keys):
    """In bf16, or in int16 with a scale for each key and for each query."""

    def __init__(self, k: KernelBuilder, keys: Accessor, batch: Index, microkernel: Microkernel, needed: Chunk) -> None:
        super().__init__(k, keys, batch)
        self._microkernel, count = microkernel, keys.shape[-2]
        kind = Int16Rows if microkernel.left is INT16 else PackedRows
        self._rows = kind(k, _tile_like(k, microkernel, 1), count + SPARE_ROWS, 1, self._depth)
        for key in k.loop(needed.start + needed.count, start=needed.start):
            self._rows.pack(key, lambda _: keys.pointer((*batch, key, 0)))

    def scorer(self, tile: RegisterTile, queries: Pointer) -> Scorer:
        k, rows, tile = self._k, self._rows, _tile_like(self._k, self._microkernel, tile.vectors)
        width, lanes, word = tile.columns, tile.lanes, self._microkernel.word
        panel = k.scratch(tile.left, rows.length * width)
        scales = [self._pack_queries(queries + start, panel + start * word, tile) for start in range(0, width, lanes)]

        def multiply(block: Chunk, scores: Pointer) -> ByKey:
            sums = scores.as_type(tile.dtype)
            for number in k.loop(ceil_divide(block.count, tile.rows)):
                left = [rows[block.start + number * tile.rows + row] for row in range(tile.rows)]
                _multiply(k, tile, left, panel, rows.length // word, sums + number * tile.rows * width, adds=False)

            def score(number: Size, vector: int) -> Value:
                total = rows.restore(block.start + number, sums.load(number * width + vector * lanes, lanes))
                return total if (scale := scales[vector]) is None else total * scale

            return score

        return multiply

    def _pack_queries(self, queries: Pointer, panel: Pointer, tile: RegisterTile) -> Value | None:
        """One vector of them. Gives their scales, if they have any."""
        k, depth, word = self._k, self._depth, self._microkernel.word

        def load(at: Size) -> Value:
            zeros = k.constant(0, FLOAT32, tile.lanes)
            return k.choose(sizes.less(at, depth), lambda: queries.load(at * tile.columns, tile.lanes), lambda: zeros)

        scale = None
        if tile.left is INT16:
            assert isinstance(depth, int)
            limits = Limits.of_filters(depth)
            peak, squares = (k.variable(start, FLOAT32, lanes=tile.lanes) for start in (SMALLEST_SCALE, 0))
            for at in k.loop(depth):
                peak.set(greater(abs(load(at)), peak.get()))
            factor = 1 / (unit := peak.get())
            for at in k.loop(depth):
                share = load(at) * factor
                squares.set(multiply_add(share, share, squares.get()))
            scale = greater(SMALLEST_SCALE, greater(1 / limits.peak, sqrt(squares.get()) / limits.norm) * unit)
        for step in k.loop(self._rows.length // word):
            floats = [load(step * word + place) for place in range(word)]
            codes = [round_to_bf16(x) if scale is None else to_int16(x, 1 / scale) for x in floats]
            store_words(panel + step * word * tile.columns, codes)
        return scale


class Values:
    """One head's, in fp32."""

    def __init__(self, k: KernelBuilder, values: Accessor, batch: Index) -> None:
        self._k, self._values, self._batch = k, values, batch

    def accumulate(
        self, tile: RegisterTile, block: Chunk, weight: ByKey, scores: Pointer, sums: Pointer, rescales: Sequence[Value]
    ) -> None:
        """`sums = sums × rescales + valuesᵀ × weights`. Each weight is asked for once, and may replace its score."""
        k, width, lanes = self._k, tile.columns, tile.lanes
        for number in k.loop(block.count):
            for vector in range(tile.vectors):
                scores.store(number * width + vector * lanes, weight(number, vector))
        values = _block_in_fp32(k, self._values, self._batch, block)
        for subtile, first in _disjoint_tiles(k, tile, self._values.shape[-1]):
            products = subtile.multiply(
                k,
                block.count,
                lambda row, number: values(number, first + row),
                lambda number, vector: scores.load(number * width + vector * lanes, lanes),
            )
            for row, vector in subtile.cells():
                cell = (first + row) * width + vector * lanes
                sums.store(cell, multiply_add(sums.load(cell, lanes), rescales[vector], products[row][vector].get()))


class Bfloat16Values(Values):
    """Transposed, since a matrix unit takes whole rows."""

    def __init__(
        self, k: KernelBuilder, values: Accessor, batch: Index, microkernel: Microkernel, needed: Chunk
    ) -> None:
        super().__init__(k, values, batch)
        self._microkernel, (count, depth) = microkernel, values.shape[-2:]
        #: Keys are taken in multiples of this.
        self._multiple = packed_multiple(_tile_like(k, microkernel, 1))
        self._stride = row_stride(round_up(count, self._multiple), microkernel.left)
        self._rows = k.scratch(microkernel.left, (depth + SPARE_ROWS) * self._stride)
        rows = self._rows.raw + needed.start
        for at in k.loop(depth):
            clear(k, rows + (at * self._stride + needed.count), -needed.count % self._multiple)

        def keep(number: Size, at: Size, value: Value) -> None:
            rows[at * self._stride + number] = round_to_bf16(value).bitcast(rows.dtype)

        copy_transposed(k, needed.count, depth, lambda number, at: values[*batch, needed.start + number, at], keep)

    def accumulate(
        self, tile: RegisterTile, block: Chunk, weight: ByKey, scores: Pointer, sums: Pointer, rescales: Sequence[Value]
    ) -> None:
        k, tile, word = self._k, _tile_like(self._k, self._microkernel, tile.vectors), self._microkernel.word
        width, depth = tile.columns, self._values.shape[-1]
        for at in k.loop(depth):
            for vector, rescale in enumerate(rescales):
                cell = at * width + vector * tile.lanes
                sums.store(cell, sums.load(cell, tile.lanes) * rescale)
        for position in k.vectors(-block.count % self._multiple * width):
            scores[block.count * width + position] = FLOAT32.lowest
        panel, steps = k.scratch(tile.left, BLOCK_KEYS * width), round_up(block.count, self._multiple) // word
        for step in k.loop(steps):
            for vector in range(tile.vectors):
                codes = [round_to_bf16(weight(step * word + place, vector)) for place in range(word)]
                store_words(panel + (step * width + vector * tile.lanes) * word, codes)
        for number in k.loop(ceil_divide(depth, tile.rows)):
            left = [self._rows + ((number * tile.rows + row) * self._stride + block.start) for row in range(tile.rows)]
            _multiply(k, tile, left, panel, steps, sums + number * tile.rows * width, adds=True)


class Int16Values(Values):
    """Each key's values are scaled by their peak, which its weight takes on. So a masked key affects no other.

    Each query's weights for a block are then scaled by their sum, which by Hölder's inequality bounds the products'.
    A word holds an element of two neighbouring keys' values. Words are broadcast, so they need no transposing.
    """

    _MAX_VALUE = 8191
    _MAX_WEIGHT_SUM = INT32.highest // _MAX_VALUE - BLOCK_KEYS  # Rounding adds to each weight.

    def __init__(
        self, k: KernelBuilder, values: Accessor, batch: Index, microkernel: Microkernel, needed: Chunk
    ) -> None:
        super().__init__(k, values, batch)
        (count, depth), self._microkernel = values.shape[-2:], microkernel
        self._peaks, self._words = k.scratch(FLOAT32, count), k.scratch(INT32, (count + 1) // 2 * depth + SPARE_ROWS)
        lanes, stop = k.lanes_for(depth), needed.start + needed.count
        for key in k.loop(stop, start=needed.start):
            # As integers, magnitudes keep their order, and a NaN is the largest.
            peak = k.variable(k.constant(_MIN_PEAK, FLOAT32).bitcast(INT32), lanes=lanes)
            for at in k.vectors(depth, lanes=lanes):
                peak.set(greater(abs(values[*batch, key, at]).bitcast(INT32), peak.get()))
            self._peaks[key] = fold_lanes(peak.get(), greater).bitcast(FLOAT32)
        for pair in k.loop((stop + 1) // 2, start=needed.start // 2):
            # A last key stands in for its partner, whose weight is zero.
            keys = 2 * pair, sizes.minimum(2 * pair + 1, stop - 1)
            factors = [self._MAX_VALUE / self._peaks[key] for key in keys]
            for at in k.vectors(depth):
                codes = (to_int16(values[*batch, key, at], factor) for key, factor in zip(keys, factors, strict=True))
                self._words[pair * depth + at] = _word_of(*codes)

    def accumulate(
        self, tile: RegisterTile, block: Chunk, weight: ByKey, scores: Pointer, sums: Pointer, rescales: Sequence[Value]
    ) -> None:
        k, width, lanes, depth = self._k, tile.columns, tile.lanes, self._values.shape[-1]
        peaks, totals = ([k.variable(_MIN_PEAK, FLOAT32, lanes=lanes) for _ in rescales] for _ in range(2))
        for number in k.loop(block.count):
            for vector, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                scaled = weight(number, vector) * self._peaks[block.start + number]
                scores.store(number * width + vector * lanes, scaled)
                peak.set(greater(scaled, peak.get()))
                total.set(total.get() + scaled)
        for start in range(0, width, lanes):
            scores.store(block.count * width + start, k.constant(0, FLOAT32, lanes))
        # An infinity makes a NaN here, as in a matmul.
        scales = [
            greater(peak.get() / INT16.highest, total.get() / self._MAX_WEIGHT_SUM + total.get() * 0)
            for peak, total in zip(peaks, totals, strict=True)
        ]
        panel, steps = k.scratch(INT32, BLOCK_KEYS // 2 * width), (block.count + 1) // 2
        for step in k.loop(steps):
            for start, scale in zip(range(0, width, lanes), scales, strict=True):
                pair = (scores.load((2 * step + place) * width + start, lanes) for place in (0, 1))
                panel.store(step * width + start, _word_of(*(to_int16(x, 1 / scale) for x in pair)))

        tile = _tile_like(k, self._microkernel, tile.vectors)
        for number in k.loop(ceil_divide(depth, tile.rows)):
            products, words = tile.zeros(k), self._words + (block.start // 2 * depth + number * tile.rows)
            for step in k.loop(steps):
                rows = [words + (step * depth + row) for row in range(tile.rows)]
                self._microkernel.accumulate(k, tile, products, rows, panel + step * width, 1)
            for row, vector in tile.cells():
                cell = (number * tile.rows + row) * width + vector * lanes
                product = products[row][vector].get().to(FLOAT32) * (scales[vector] / self._MAX_VALUE)
                sums.store(cell, multiply_add(sums.load(cell, lanes), rescales[vector], product))


def _word_of(low: Value, high: Value) -> Value:
    return low.bitcast(UINT16).to(INT32) | high.to(INT32) << 16


def _tile_like(k: KernelBuilder, microkernel: Microkernel, vectors: int) -> RegisterTile:
    rows = next(shape.rows for shape in microkernel.shapes(k.target) if shape.vectors == vectors)
    return RegisterTile(microkernel.sums, k.width, rows, vectors, microkernel)


def _multiply(
    k: KernelBuilder, tile: RegisterTile, rows: list[Pointer], panel: Pointer, steps: Size, out: Pointer, *, adds: bool
) -> None:
    """One whole tile, with the microkernel inline: a head is too short to pay for a call."""
    family, rows, panel = tile.microkernel, list(map(tile.words, rows)), tile.words(panel)
    sums = family.zeros(k, tile)
    if adds:
        family.load(k, tile, sums, out, tile.columns)
    for iteration in k.loop(steps // family.span):
        take_steps(k, tile, sums, rows, panel, iteration * family.span, family.span)
    family.store(k, tile, sums, out, tile.columns)


def _overlapping_tiles(k: KernelBuilder, tile: RegisterTile, extent: Size) -> Iterator[tuple[RegisterTile, Size]]:
    """Tiles with their first rows, for work that may be repeated: the last steps back rather than run over the end."""
    is_short = sizes.less(extent, tile.rows)
    for number in k.loop((1 - is_short) * ceil_divide(extent, tile.rows)):
        yield tile, sizes.minimum(number * tile.rows, extent - tile.rows)
    for row in k.loop(is_short * extent):
        yield replace(tile, rows=1), row


def _disjoint_tiles(k: KernelBuilder, tile: RegisterTile, extent: Size) -> Iterator[tuple[RegisterTile, Size]]:
    """Tiles with their first rows, which take each row once."""
    for number in k.loop(extent // tile.rows):
        yield tile, number * tile.rows
    for row in k.loop(extent % tile.rows):
        yield replace(tile, rows=1), extent // tile.rows * tile.rows + row

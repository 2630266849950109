"""Packing of a GEMM's left operand into scratch memory, in the form that its microkernel multiplies.

A row is upcast to fp32, rounded to bf16, scaled to int16, or balanced for Winograd's inner product.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from tensorkiln.dtypes import BFLOAT16, FLOAT32, INT16, INT32, DType
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, multiply_add, shuffle, sqrt, where
from tensorkiln.kernel.conversions import round_to_bf16
from tensorkiln.library.cpu.gemm.balancing import MAX_PAIR_ENERGY
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile
from tensorkiln.library.cpu.gemm.microkernels.x86 import multiply_pairs
from tensorkiln.library.cpu.gemm.packing import packed_multiple
from tensorkiln.library.cpu.partition import clear, unrolled_lanes
from tensorkiln.ops.quantized.int16 import PAIRED_WORDS, Limits
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE
from tensorkiln.sizes import Size, round_up

#: Loops over a row, and gives each vector of it with its position.
Elements: TypeAlias = Callable[[], Iterator[tuple[Size, Value]]]

#: A column's compensation and its scale, if it has them.
ColumnTerms: TypeAlias = tuple[Value | None, Value | None]
_NO_TERMS = None, None

#: Beside this number, a float's last bit is worth 1. So the low bits of their sum are the nearest integer.
_ROUNDER = 1.5 * 2**23
#: A sum of squares between this and its reciprocal has lost nothing that matters to overflow or underflow.
_MIN_SQUARES = 2.0**-80
_EXPONENT_BITS = 0x7F80_0000


class PackedRows:
    """Up to `capacity` rows, each with all its taps, and with zeros where the microkernel needs them."""

    def __init__(self, k: KernelBuilder, tile: RegisterTile, capacity: Size, taps: int, depth: Size) -> None:
        self._k, self._tile, self._taps, self._depth = k, tile, taps, depth
        self._tap_length, self._lanes = round_up(depth, tile.microkernel.word), unrolled_lanes(k, depth)
        #: Of a row, in elements.
        self.length = round_up(taps * self._tap_length, packed_multiple(tile))
        self._stride = row_stride(self.length, tile.left)
        self._rows = k.scratch(tile.left, round_up(capacity, tile.rows) * self._stride)

    def __getitem__(self, row: Size) -> Pointer:
        return self._rows + row * self._stride

    def pack(self, row: Size, source: Callable[[Size], Pointer]) -> None:
        """From `source(tap)`."""
        k, out = self._k, self[row].raw

        def elements() -> Iterator[tuple[Size, Value]]:
            for tap in k.loop(self._taps):
                start = source(tap)
                for position in k.vectors(self._depth, lanes=self._lanes):
                    yield tap * self._tap_length + position, start[position]

        self._encode(row, elements)
        for tap in k.loop(self._taps):
            clear(k, out + (tap * self._tap_length + self._depth), self._tap_length - self._depth)
        clear(k, out + self._taps * self._tap_length, self.length - self._taps * self._tap_length)

    def finish(self, count: Size) -> None:
        """To be called once so many rows are packed. By then their stores are done, and loads need not wait."""

    def repair(self, row: Size, panel: Callable[[], Pointer], sums: Pointer) -> None:
        """Replace a row's sums with a whole panel, if the microkernel could not make them."""

    def restore(self, row: Size, total: Value, terms: ColumnTerms = _NO_TERMS) -> Value:
        """A sum of a packed row and a packed column, as a sum of the operands themselves."""
        return total if terms[0] is None else total + terms[0]

    def _encode(self, row: Size, elements: Elements) -> None:
        out = self[row]
        for position, value in elements():
            if out.dtype is BFLOAT16:
                out.raw[position] = round_to_bf16(value)
            else:
                out[position] = value


class _ScaledRows(PackedRows):
    def __init__(self, k: KernelBuilder, tile: RegisterTile, capacity: Size, taps: int, depth: Size) -> None:
        super().__init__(k, tile, capacity, taps, depth)
        assert isinstance(self.length, int)
        self._length, self._scales = self.length, k.scratch(FLOAT32, capacity)
        self._pairs = k.scratch(tile.dtype, capacity) if tile.microkernel.adds_pair_products else None


class Int16Rows(_ScaledRows):
    def _encode(self, row: Size, elements: Elements) -> None:
        self._scales[row] = quantize_row(self._k, elements, self._lanes, Limits.of_rows(self._length), self[row])

    def finish(self, count: Size) -> None:
        if self._pairs:
            for row in self._k.loop(count):
                self._pairs[row] = pair_products(self._k, self[row], self._length // 2)

    def restore(self, row: Size, total: Value, terms: ColumnTerms = _NO_TERMS) -> Value:
        total = super().restore(row, total - self._pairs[row] if self._pairs else total, terms).to(FLOAT32)
        return (total if terms[1] is None else total * terms[1]) * self._scales[row]


class BalancedRows(_ScaledRows):
    """Each is scaled by a power of two to a root mean square of about 1. See `balancing`."""

    def __init__(
        self,
        k: KernelBuilder,
        tile: RegisterTile,
        capacity: Size,
        taps: int,
        depth: Size,
        factor: Callable[[Size], Value],
    ) -> None:
        super().__init__(k, tile, capacity, taps, depth)
        self._factor, self._is_extreme = factor, k.scratch(INT32, capacity)

    def _encode(self, row: Size, elements: Elements) -> None:
        k, out = self._k, self[row]
        squares, bits = (k.variable(0, dtype, lanes=self._lanes) for dtype in (FLOAT32, INT32))
        for position, x in elements():
            out[position] = weighted = x * self._factor(position)
            squares.set(multiply_add(weighted, weighted, squares.get()))
            bits.set(bits.get() | weighted.bitcast(INT32))
        # A row of zeros gets the scale zero, and so its sums are exactly that.
        total = fold_lanes(squares.get(), operator.add)
        self._scales[row], self._is_extreme[row] = _power_of_two(sqrt(total * (2 / self._length))), 0
        with k.when(~_is_moderate(total)), k.confined():
            with k.when((fold_lanes(bits.get(), operator.or_) << 1).differs(0)):
                self._scales[row], self._is_extreme[row] = where(total < 1, k.value(2.0**-64, FLOAT32), 2.0**64), 1

    def finish(self, count: Size) -> None:
        k = self._k
        assert self._pairs
        for row in k.loop(count):
            sums, energies = (k.variable(0, FLOAT32, lanes=k.width) for _ in range(2))
            scaled = partial(_scale, self[row], 1 / greater(self._scales[row], SMALLEST_SCALE))
            for firsts, seconds in _pairs(k, self._length, scaled):
                products = firsts * seconds
                sums.set(sums.get() + products)
                energies.set(multiply_add(products, products, energies.get()))
            self._pairs[row] = total = fold_lanes(sums.get(), operator.add)
            # Two large inputs in one pair would swamp the sums. In a smaller row they do so far less.
            energy = fold_lanes(energies.get(), operator.add) / self._length
            with k.when((energy > MAX_PAIR_ENERGY) & self._is_extreme[row].equals(0)), k.confined():
                excess = _power_of_two(sqrt(sqrt(energy)) * math.sqrt(2))
                for position in k.vectors(self._length):
                    _scale(self[row], 1 / excess, position)
                self._scales[row], self._pairs[row] = self._scales[row] * excess, total / (excess * excess)

    def repair(self, row: Size, panel: Callable[[], Pointer], sums: Pointer) -> None:
        """A row that holds an infinity, a NaN, or numbers too large or too small to square is multiplied plainly."""
        k, columns = self._k, self._tile.columns
        with k.when(self._is_extreme[row].differs(0)), k.confined():
            weights = panel()
            for column in k.vectors(columns):
                total = k.variable(0, FLOAT32)
                for step in k.loop(self._length):
                    total.set(multiply_add(self[row][step], weights[step * columns + column], total.get()))
                sums[column] = total.get()

    def restore(self, row: Size, total: Value, terms: ColumnTerms = _NO_TERMS) -> Value:
        assert self._pairs and terms[0] is not None and terms[1] is not None
        total = where(self._is_extreme[row].differs(0), total, total + terms[0] - self._pairs[row])
        return total * terms[1] * self._scales[row]


def _scale(row: Pointer, factor: Value, position: Size) -> Value:
    row[position] = scaled = row[position] * factor
    return scaled


def row_stride(length: Size, dtype: DType) -> Size:
    """An odd number of cache lines, which keeps the rows of a tile from falling into one cache set."""
    line = CACHE_LINE // dtype.itemsize
    return round_up(length - line, 2 * line) + line


def quantize_row(k: KernelBuilder, elements: Elements, lanes: int, limits: Limits, codes: Pointer) -> Value:
    """Scale a row to int16 in two passes over it, and give the scale. See `ops.quantized.int16`."""
    peaks, squares = (k.variable(0, FLOAT32, lanes=lanes) for _ in range(2))
    for _, x in elements():
        peaks.set(greater(abs(x), peaks.get()))
        squares.set(multiply_add(x, x, squares.get()))
    peak, total = fold_lanes(peaks.get(), greater), fold_lanes(squares.get(), operator.add)
    least = k.variable(sqrt(total) * (1 / limits.norm))
    with k.when(~_is_moderate(total)), k.confined():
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
    sums = k.variable(0, INT32, lanes=k.width)
    for firsts, seconds in _pairs(k, steps, codes.as_type(INT32).__getitem__):
        sums.set(sums.get() + multiply_pairs(firsts, seconds))
    return fold_lanes(sums.get(), operator.add)


def _pairs(k: KernelBuilder, steps: int, load: Callable[[Size], Value]) -> Iterator[tuple[Value, Value]]:
    """Loops over a row, and gives the words that Winograd's inner product pairs. Lanes past the last pair are zero."""
    lanes = PAIRED_WORDS * k.width

    def split(start: Size, count: int) -> tuple[Value, Value]:
        with k.vector(lanes, active=count) as lane:
            words = load(start + lane)
        zeros, paired = k.constant(0, words.dtype, lanes), count - count % PAIRED_WORDS
        first, second = ([n if n < paired else lanes for n in range(place, lanes, PAIRED_WORDS)] for place in (0, 1))
        return shuffle(words, zeros, first), shuffle(words, zeros, second)

    for block in k.loop(steps // lanes):
        yield split(block * lanes, lanes)
    if steps % lanes:
        yield split(steps - steps % lanes, steps % lanes)


def _is_moderate(squares: Value) -> Value:
    return (squares > _MIN_SQUARES) & (squares < 1 / _MIN_SQUARES)


def _power_of_two(x: Value) -> Value:
    """The largest that is no larger."""
    return (x.bitcast(INT32) & _EXPONENT_BITS).bitcast(FLOAT32)

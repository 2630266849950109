"""Packing of a GEMM's left operand into scratch memory, in the form that its microkernel multiplies.

A row is upcast to fp32, rounded to bf16, scaled to int16, or balanced for Winograd's inner product.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tensorkiln.dtypes import BFLOAT16, FLOAT32, INT16, INT32, DType
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, multiply_add, sqrt, where
from tensorkiln.kernel.conversions import round_to_bf16
from tensorkiln.library.cpu.gemm.balancing import RowTerm, is_moderate, plain_product, row_balancer, split_pairs
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile
from tensorkiln.library.cpu.gemm.microkernels.x86 import multiply_pairs
from tensorkiln.library.cpu.gemm.packing import packed_multiple
from tensorkiln.library.cpu.partition import clear, unrolled_lanes
from tensorkiln.ops.quantized.int16 import PAIRED_WORDS, Limits
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Size, round_up

#: Loops over a row, and gives each vector of it with its position.
Elements: TypeAlias = Callable[[], Iterator[tuple[Size, Value]]]

#: A column's compensation and its scale, if it has them.
ColumnTerms: TypeAlias = tuple[Value | None, Value | None]
_NO_TERMS = None, None

#: Beside this number, a float's last bit is worth 1. So the low bits of their sum are the nearest integer.
_ROUNDER = 1.5 * 2**23


class PackedRows:
    """Up to `capacity` rows, each with all its taps, and with zeros where the microkernel needs them."""

    def __init__(
        self, k: KernelBuilder, tile: RegisterTile, capacity: Size, taps: int, depth: Size, multiple: int = 1
    ) -> None:
        self._k, self._tile, self._taps, self._depth = k, tile, taps, depth
        self._tap_length, self._lanes = round_up(depth, tile.microkernel.word), unrolled_lanes(k, depth)
        #: Of a row, in elements.
        self.length = round_up(taps * self._tap_length, packed_multiple(tile))
        self._filled = round_up(self.length, multiple)
        self._stride = row_stride(self._filled, tile.left)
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
        clear(k, out + self._taps * self._tap_length, self._filled - self._taps * self._tap_length)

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


class Int16Rows(PackedRows):
    def __init__(self, k: KernelBuilder, tile: RegisterTile, capacity: Size, taps: int, depth: Size) -> None:
        super().__init__(k, tile, capacity, taps, depth)
        (self._length,), self._scales = numbers([self.length]), k.scratch(FLOAT32, capacity)
        self._pairs = k.scratch(INT32, capacity) if tile.microkernel.adds_pair_products else None

    def _encode(self, row: Size, elements: Elements) -> None:
        self._scales[row] = quantize_row(self._k, elements, self._lanes, Limits.of_rows(self._length), self[row])

    def finish(self, count: Size) -> None:
        if self._pairs:
            for row in self._k.loop(count):
                self._pairs[row] = pair_products(self._k, self[row], self._length // 2)

    def restore(self, row: Size, total: Value, terms: ColumnTerms = _NO_TERMS) -> Value:
        total = super().restore(row, total - self._pairs[row] if self._pairs else total, terms).to(FLOAT32)
        return (total if terms[1] is None else total * terms[1]) * self._scales[row]


class BalancedRows(PackedRows):
    """For Winograd's inner product in fp32. See `balancing`."""

    def __init__(
        self,
        k: KernelBuilder,
        tile: RegisterTile,
        capacity: Size,
        taps: int,
        depth: Size,
        factor: Callable[[Size], Value],
    ) -> None:
        super().__init__(k, tile, capacity, taps, depth, PAIRED_WORDS * k.width)
        self._lanes, self._factor, self._terms = k.width, factor, k.scratch(FLOAT32, capacity * len(RowTerm))

    def _encode(self, row: Size, elements: Elements) -> None:
        for position, x in elements():
            self[row][position] = x * self._factor(position)

    def finish(self, count: Size) -> None:
        self._k.call(row_balancer(self._k.target), count, self._filled, self._stride, self[0], self._terms)

    def repair(self, row: Size, panel: Callable[[], Pointer], sums: Pointer) -> None:
        with self._k.when(self._term(row, RowTerm.IS_EXTREME).differs(0)), self._k.confined():
            self._k.call(plain_product(self._k.target, self._tile.columns), self.length, self[row], panel(), sums)

    def restore(self, row: Size, total: Value, terms: ColumnTerms = _NO_TERMS) -> Value:
        compensation, scale = terms
        assert compensation is not None and scale is not None
        paired = total + compensation - self._term(row, RowTerm.PAIR_PRODUCTS)
        return (
            where(self._term(row, RowTerm.IS_EXTREME).differs(0), total, paired)
            * scale
            * self._term(row, RowTerm.SCALE)
        )

    def _term(self, row: Size, term: RowTerm) -> Value:
        return self._terms[row * len(RowTerm) + term.value]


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
    with k.when(~is_moderate(total)), k.confined():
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
    words, lanes, length = codes.as_type(INT32), PAIRED_WORDS * k.width, steps - steps % PAIRED_WORDS
    sums = k.variable(0, INT32, lanes=k.width)

    def load(start: Size, count: int) -> Value:
        if count <= 0:
            return k.constant(0, INT32, k.width)
        with k.vector(active=count) as lane:
            return words[start + lane]

    def add(start: Size, count: int) -> None:
        vectors = [load(start + offset, count - offset) for offset in range(0, lanes, k.width)]
        sums.set(sums.get() + multiply_pairs(*split_pairs(vectors)))

    for block in k.loop(length // lanes):
        add(block * lanes, lanes)
    if length % lanes:
        add(length - length % lanes, length % lanes)
    return fold_lanes(sums.get(), operator.add)

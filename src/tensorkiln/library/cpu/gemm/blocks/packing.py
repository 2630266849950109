"""Repacking of a block format into panels whose columns are interleaved, and unpacking of those in registers.

A panel holds, for each block along the depth, a run of *slots*. A slot is one unsigned integer of each column, so one
load gives it to a vector's worth of columns. The block's floats come first, then their multipliers, then its codes,
a *strip* of 32 at a time. Four neighbouring codes lie at the same bits of a word's four bytes, where a shift and a
mask make them the operand of a dot product. Bits are only moved, so nothing is rounded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import FLOAT32, INT32, UINT8, UINT32, Array, DType
from tensorkiln.graph import TensorType
from tensorkiln.kernel import Pointer, Value, multiply_add
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, look_up_bytes
from tensorkiln.ops.forms import Folded
from tensorkiln.ops.quantized.formats import BlockFormat, Factor, Field
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Size

#: The codes in a word, which one step multiplies.
WORD = 4
#: In bytes. One stream that is prefetched so far ahead draws more from memory than several do.
PREFETCH_DISTANCE = 8192
_STRIP = 32
_EACH_BYTE = 0x0101_0101
#: So many blocks at a time keep NumPy's loops long and their operands in the second-level cache.
_CHUNK_BLOCKS = 8192


@dataclass(frozen=True)
class Packing(Folded):
    """From `[rows, bytes of a row]` in the format's own layout to `[panels, blocks, bytes]`."""

    format: BlockFormat
    #: Of a panel. They are the matrix's rows.
    columns: int
    #: Whether codes that fill a byte unpack to int8. All others are unsigned.
    is_signed: bool = False
    #: Whether each half of a panel comes from one half of the matrix, which is then whole panels.
    pairs_halves: bool = False

    @property
    def strip(self) -> int:
        return min(_STRIP, self.format.elements)

    @property
    def strips(self) -> int:
        return self.format.elements // self.strip

    @property
    def group(self) -> int:
        """The codes of a strip that share a scale."""
        return min(self.strip, self.format.group)

    @property
    def zero(self) -> int:
        """What an unpacked code exceeds its value by."""
        assert self.format.codes
        return (128 if self.format.table else self.format.codes.zero) - 128 * self.is_signed

    @property
    def block_bytes(self) -> int:
        return _layout(self).size * self.columns

    def infer(self, data: TensorType) -> TensorType:
        rows, row_bytes = numbers(data.shape)
        return TensorType(UINT8, (-(-rows // self.columns), row_bytes // self.format.size, self.block_bytes))

    def reference(self, data: Array) -> Array:
        panels, blocks, _ = shape = numbers(self.infer(TensorType(UINT8, data.shape)).shape)
        packed, step = np.zeros(shape, np.uint8), -(-_CHUNK_BLOCKS // (blocks * self.columns))
        order = np.arange(len(data))
        order = order.reshape(2, panels, -1).swapaxes(0, 1).ravel() if self.pairs_halves else order
        for first in range(0, panels, step):
            # The last row fills up the last panel.
            places = np.arange(first * self.columns, min(first + step, panels) * self.columns)
            self._move_bits(np.ascontiguousarray(data[order.take(places, mode="clip")]), packed[first : first + step])
        return packed

    def _move_bits(self, rows: Array, packed: Array) -> None:
        shape, row_bytes = (*packed.shape[:2], self.columns), rows.shape[1]
        if not self.format.codes:
            raw = self.format.scale.dtype.raw.numpy
            packed.view(raw)[...] = rows.view(raw).reshape(len(packed), self.columns, -1).swapaxes(1, 2)
            return

        @cache
        def word_at(start: int) -> Array:
            return np.ndarray(shape, "<u4", rows, start, (self.columns * row_bytes, self.format.size, row_bytes)).copy()

        def moved(start: int, distance: int, mask: int) -> Array:
            word = word_at(start)
            return (word << distance if distance > 0 else word >> -distance if distance else word) & mask

        for slot in _layout(self).slots:
            bits = reduce(or_, (moved(*move, mask) for move, mask in slot.moves.items()))
            place = packed[..., slot.start * self.columns : (slot.start + slot.itemsize) * self.columns]
            place.view(f"<u{slot.itemsize}")[...] = bits ^ slot.flips if slot.flips else bits


class _Slot:
    """How the bits of a slot are gathered from a block in the format's own layout."""

    def __init__(self, start: int, itemsize: int, block_size: int) -> None:
        self.start, self.itemsize, self._last_word = start, itemsize, block_size - WORD
        #: The bits that come from the word at some byte, by a shift to the left of some distance.
        self.moves: dict[tuple[int, int], int] = defaultdict(int)
        #: The bits that are then inverted.
        self.flips = 0

    def take(self, offset: int, bits: int, position: int, origin: int) -> None:
        """Words are read at multiples of four bytes from the bit `origin`, so that neighbours move together."""
        word = min(origin // 8 + (offset // 8 - origin // 8) // WORD * WORD, self._last_word)
        self.moves[word, position - (offset - 8 * word)] |= (1 << bits) - 1 << position


class _Layout(NamedTuple):
    """Places count the bytes of one column."""

    slots: list[_Slot]
    #: Where each float is, by its place in the format's own layout, and where each field of multipliers starts.
    places: dict[int | Field, int]
    codes: int
    size: int


def _width(multipliers: Field) -> int:
    return 1 << (multipliers.bits - 1).bit_length()


def _itemsize(multipliers: Field) -> int:
    return min(WORD, multipliers.length * _width(multipliers) // 8)


@cache
def _layout(packing: Packing) -> _Layout:
    format, end = packing.format, 0
    slots: list[_Slot] = []
    places: dict[int | Field, int] = {}

    def new_slots(count: int, itemsize: int) -> list[_Slot]:
        nonlocal end
        slots.extend(_Slot(end + n * itemsize, itemsize, format.size) for n in range(count))
        end += count * itemsize
        return slots[-count:]

    factors = [each for each in (format.scale, format.minimum) if each]
    for start, dtype in {each.start: each.dtype for each in factors}.items():
        places[start] = end
        new_slots(1, dtype.itemsize)[0].take(8 * start, dtype.bits, 0, 8 * start)
    for field in (each.multipliers for each in factors if each.multipliers):
        places[field], width, itemsize = end, _width(field), _itemsize(field)
        own = new_slots(field.length * width // (8 * itemsize), itemsize)
        for number in range(field.length):
            slot, position = own[number * width // 32], number * width % 32
            slot.flips |= field.is_signed * field.zero << position
            for plane in field.planes:
                slot.take(plane.offsets[number], plane.bits, position, min(plane.offsets))
                position += plane.bits

    # A panel is at least two vectors wide, so this aligns the codes to one.
    codes = end = end + end % 2
    if not format.codes:
        return _Layout(slots, places, codes, end)
    flips = _EACH_BYTE << 7 if not format.table and format.codes.is_signed != packing.is_signed else 0
    for first in range(0, format.elements, packing.strip):
        for plane in format.codes.planes:
            own, origin = new_slots(packing.strip * plane.bits // 32, WORD), min(plane.offsets)
            for number, offset in enumerate(plane.offsets[first : first + packing.strip]):
                word, shift = divmod(number // WORD * plane.bits, 8)
                own[word].take(offset, plane.bits, number % WORD * 8 + shift, origin)
                own[word].flips = flips
    return _Layout(slots, places, codes, end)


class PackedBlock:
    """Reads one strip of a block of a panel, for `lanes` columns from `column` on."""

    def __init__(self, packing: Packing, block: Pointer, strip: Size, column: Size, lanes: int) -> None:
        self._packing, self._layout = packing, _layout(packing)
        self._block, self._strip, self._column, self._lanes = block, strip, column, lanes

    def codes(self, step: Size) -> Value:
        """A word of codes for each column, with `Packing.zero` still in them."""
        packing, format = self._packing, self._packing.format
        assert format.codes
        start, low, parts = self._layout.codes + self._strip * (packing.strip * format.codes.bits // 8), 0, []
        for plane in format.codes.planes:
            word = self._load(start + step * plane.bits // 8 * WORD, UINT32)
            parts.append(_move_field(word, step * plane.bits % 8, plane.bits, low, _EACH_BYTE))
            start, low = start + packing.strip * plane.bits // 8, low + plane.bits
        codes = reduce(or_, parts)
        if format.table:
            codes = look_up_bytes([(entry + packing.zero) % 256 for entry in format.table], codes.bitcast(UINT8))
        return codes.bitcast(INT32)

    def factor(self, factor: Factor, group: Size) -> Value:
        """The scale or the minimum of one of the strip's groups."""
        value = self._load(self._layout.places[factor.start], factor.dtype)
        value = value if factor.times == 1 else value * factor.times
        if not (field := factor.multipliers):
            return value
        groups = self._packing.strip // self._packing.group
        position = (self._strip * groups + group) * _width(field) if field.length > 1 else 0
        word = self._load(self._layout.places[field] + position // 32 * WORD, DType.of(f"uint{8 * _itemsize(field)}"))
        multiplier = _move_field(word.to(UINT32), position % 32, field.bits, 0).bitcast(INT32)
        return value * (multiplier - field.zero if field.zero else multiplier).to(FLOAT32)

    def weights(self) -> Iterator[Value]:
        """All of the strip's, in order, as floats."""
        packing, minimum = self._packing, self._packing.format.minimum
        if not packing.format.codes:
            yield self.factor(packing.format.scale, 0)
            return
        for group in range(packing.strip // packing.group):
            scale = self.factor(packing.format.scale, group)
            base = self.factor(minimum, group) if minimum else None
            for step in range(group * packing.group // WORD, (group + 1) * packing.group // WORD):
                word = self.codes(step)
                for place in range(WORD):
                    code = word << 24 - 8 * place >> 24 if packing.is_signed else word >> 8 * place & UINT8.highest
                    value = (code - packing.zero if packing.zero else code).to(FLOAT32)
                    yield value * scale if base is None else multiply_add(value, scale, base)

    def _load(self, place: Size, dtype: DType) -> Value:
        return (self._block + place * self._packing.columns).as_type(dtype).load(self._column, self._lanes)


def prefetch_strip(packing: Packing, block: Pointer, strip: Size) -> None:
    """Start to fetch a strip's share of the bytes that lie `PREFETCH_DISTANCE` ahead."""
    share = -(-packing.block_bytes // packing.strips)
    for line in range(0, share, CACHE_LINE):
        block.prefetch(strip * share + PREFETCH_DISTANCE + line, level=1)


def _move_field(word: Value, start: Size, bits: int, to: int, repeats: int = 1) -> Value:
    """Only so many bits from `start`, moved to `to`. `repeats` has a bit for each place where that is done."""
    mask = ((1 << bits) - 1 << to) * repeats
    if not isinstance(start, int):
        word, start = word >> word.builder.value(start, INT32).bitcast(UINT32), 0
    moved = word >> start - to if start > to else word << to - start if start < to else word
    return moved if mask == UINT32.highest else moved & mask

"""Loading a unit of weights, and unpacking it in registers, as its format's description says."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32, UINT8, UINT16, UINT32
from tensorkiln.kernel import (
    MAX_ACCESS_BYTES,
    Builder,
    KernelBuilder,
    Pointer,
    Type,
    Value,
    conversions,
    multiply_add,
    pick,
    shuffle,
    where,
)
from tensorkiln.library.gpu.blocks.layout import EACH_BYTE, QUADS, UNIT, Layout
from tensorkiln.library.gpu.gemm.mma import concatenate
from tensorkiln.sizes import Size, less, within

#: Beside these, the last bit of a float is worth 1.
_WHOLE, _WHOLE_BITS, _WHOLE_FP16 = 1 << 23, 0x4B00_0000, 1 << 10
#: What makes a table's entries unsigned.
_TABLE_ZERO = 128


class Group(NamedTuple):
    """Weights that share their factors. Each is `scale * (code - zero) + minimum`, with a code in each byte."""

    quads: list[Value]
    zero: int
    scale: Value
    minimum: Value | None

    def weight(self, code: Value) -> Value:
        """The code becomes a float by its bits alone, since a GPU converts integers at a fraction of its rate."""
        centered = (code.to(UINT32) | _WHOLE_BITS).bitcast(FLOAT32) - (_WHOLE + self.zero)
        return centered * self.scale if self.minimum is None else multiply_add(centered, self.scale, self.minimum)

    def fp16_pairs(self) -> list[Value]:
        """For each quad, two words of two weights. The factors are rounded to fp16 first."""
        k = self.scale.builder
        factors = (-(_WHOLE_FP16 + self.zero), self.scale, 0 if self.minimum is None else self.minimum)
        pairs = [k.call("pack_float16", k.value(x, FLOAT32).splat(2), result=Type(UINT32)) for x in factors]
        return [k.call("dequantize_float16", quad, *pairs, result=Type(UINT32, 2)) for quad in self.quads]


class Segment(NamedTuple):
    """Neighbouring outputs of a product whose weights have one format, from output `first` on."""

    layout: Layout
    first: int
    memory: Pointer

    def load(self, row: Size, unit: Size) -> list[Value]:
        """A unit's words as they are stored. Nothing here waits for them, so that many units can be in flight."""
        words = []
        for section in self.layout.sections:
            dtype = {1: UINT8, 2: UINT16}.get(section.nbytes, UINT32)
            loaded = (self.memory + section.offset(row, unit)).as_type(dtype).load(0, section.nbytes // dtype.itemsize)
            words += [loaded.lane(lane).to(UINT32) for lane in range(loaded.lanes)]
        return words

    def prefetch(self, row: Size, unit: Size) -> None:
        for section in self.layout.sections:
            self.memory.prefetch(section.offset(row, unit), level=2)

    def groups(self, words: Sequence[Value]) -> list[Group]:
        layout, given = self.layout, iter(words)
        planes = [[next(given) for _ in range(plane.bits)] for plane in layout.codes.planes]
        multipliers, floats = next(given) if layout.multipliers else None, list(given)
        quads = [self._quad(planes, number) for number in range(QUADS)]
        zero, length = _TABLE_ZERO if layout.format.table else layout.codes.zero, QUADS // layout.groups
        return [
            Group(quads[number * length :][:length], zero, *self._factors(number, multipliers, floats))
            for number in range(layout.groups)
        ]

    def weights(self, words: Sequence[Value]) -> list[Value]:
        """In fp32, four in each vector."""
        if (format := self.layout.format).codes:
            return [group.weight(quad.bitcast(UINT8)) for group in self.groups(words) for quad in group.quads]
        fours = (concatenate(list(words[number * format.size :][: format.size])) for number in range(QUADS))
        return [conversions.from_bits(four.bitcast(format.scale.dtype.raw), format.scale.dtype) for four in fours]

    def weight(self, row: Size, column: Size) -> Value:
        """One weight, at a cost that only rare reads can afford."""
        format, sections = self.layout.format, self.layout.sections
        if not format.codes:
            byte = column % UNIT * format.size
            start = byte // MAX_ACCESS_BYTES * sections[1].start + sections[0].offset(row, column // UNIT)
            return (self.memory + start + byte % MAX_ACCESS_BYTES).as_type(format.scale.dtype)[0]
        groups = self.groups(self.load(row, column // UNIT))
        place = groups[0].scale.builder.value(column % UNIT, INT32)
        shift = (place & 3).to(UINT32) * 8
        weights = [group.weight(quad >> shift & 0xFF) for group in groups for quad in group.quads]
        return select(place >> 2, weights)

    def _quad(self, planes: Sequence[Sequence[Value]], number: int) -> Value:
        parts, lowest = [], 0
        for words in planes:
            bits = len(words)
            word, shift = words[number % bits], number // bits * bits - lowest
            word = word >> shift if shift > 0 else word << -shift if shift else word
            parts.append(word if bits == 8 else word & ((1 << bits) - 1 << lowest) * EACH_BYTE)
            lowest += bits
        codes = functools.reduce(operator.or_, parts)
        if not (table := self.layout.format.table):
            return codes
        k, entries = codes.builder, bytes(entry + _TABLE_ZERO for entry in table)
        words = [k.constant(int.from_bytes(entries[n : n + 4], "little"), UINT32) for n in range(0, 16, 4)]
        return k.call("look_up_bytes", pick(words, range(4)), codes, result=Type(UINT32))

    def _factors(self, group: int, multipliers: Value | None, floats: Sequence[Value]) -> tuple[Value, Value | None]:
        layout, factors = self.layout, []
        shift = group * sum(field.bits for field in layout.multipliers)
        for factor in layout.factors:
            dtype, number = factor.dtype, group % layout.blocks * len(layout.floats) + layout.floats.index(factor.start)
            word, bit = divmod(number * dtype.bits, 32)
            value = conversions.from_bits((floats[word] >> bit).to(dtype.raw), dtype)
            value = value if factor.times == 1 else value * factor.times
            if (field := factor.multipliers) and multipliers is not None:
                unsigned = multipliers >> shift & (1 << field.bits) - 1
                value *= (unsigned | _WHOLE_BITS).bitcast(FLOAT32) - (_WHOLE + field.zero)
                shift += field.bits
            factors.append(value)
        return factors[0], factors[1] if factors[1:] else None


def select(number: Value, values: Sequence[Value]) -> Value:
    """One of some registers, by a number that is known only at run time."""
    chosen = values[0]
    for position, value in enumerate(values[1:], 1):
        chosen = where(number.equals(position), value, chosen)
    return chosen


def apply_gate(gate: str, sums: Value) -> Value:
    """A GLU, from the sums of paired rows."""
    gates, values = (shuffle(sums, sums, range(first, sums.lanes, 2)) for first in (0, 1))
    return ops.SCALARS[gate].lower(gates) * values


def in_own_segment(k: Builder, segments: Sequence[Segment], output: Size) -> Iterator[tuple[Segment, Size]]:
    """Branch on which segment has an output, and give its row there. Past the last output, none has."""
    for segment in segments:
        row, rows = output - segment.first, segment.layout.rows
        with k.when(within(row, rows) if segment.first else less(row, rows)), k.confined():
            yield segment, k.let(row, below=rows)


class Registers:
    """A unit on its way from a load to its use. It may be of any of the segments."""

    def __init__(self, k: KernelBuilder, segments: Sequence[Segment]) -> None:
        self._words = [k.variable(0, UINT32, lanes=1) for _ in range(max(each.layout.words for each in segments))]

    def load(self, segment: Segment, row: Size, unit: Size) -> None:
        for variable, word in zip(self._words, segment.load(row, unit), strict=False):
            variable.set(word)

    def words(self, segment: Segment) -> list[Value]:
        return [word.get() for word in self._words[: segment.layout.words]]

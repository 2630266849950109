"""How a GPU stores weights in block formats. One layout serves all formats, at about their size in the file.

A weight's row is cut into *units* of 32 weights, which all look alike whatever the format interleaves, and a unit is
what a work-item loads. Its parts lie in separate *sections*: the bit planes of its codes, its integer multipliers and
its floats. In each section, the units of a *panel* of rows alternate, so neighbouring work-items load neighbours.

A plane of `bits` bits has as many words for a unit. A *quad* is the four codes of one packed dot product: quad `q` lies
in word `q % bits`, a code in each byte, from bit `q // bits * bits` on. Plain floats are one plane, in order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import UINT8, Array
from tensorkiln.graph import TensorType
from tensorkiln.kernel import MAX_ACCESS_BYTES
from tensorkiln.library.gpu.partition import power_of_two
from tensorkiln.ops.forms import Folded
from tensorkiln.ops.quantized.formats import BlockFormat, Factor, Field, Plane
from tensorkiln.runtime.abi import MAX_DEVICE_ELEMENTS
from tensorkiln.sizes import Size, guess

UNIT, QUADS, PANEL = 32, 8, 8
#: Times a byte, it gives a word of four such.
EACH_BYTE = 0x0101_0101
#: So many weights are packed at a time, which keeps NumPy's temporaries in the cache.
_CHUNK = 1 << 21


class Section(NamedTuple):
    """An array of `[panels, entries, PANEL, nbytes]`, whose every entry serves so many `units`."""

    start: int
    entries: int
    nbytes: int
    units: int = 1

    def offset(self, row: Size, unit: Size) -> Size:
        return self.start + ((row // PANEL * self.entries + unit // self.units) * PANEL + row % PANEL) * self.nbytes


@dataclass(frozen=True)
class Layout:
    """Of a matrix with a row for each output. A row's last unit is filled up with weights that are finite."""

    format: BlockFormat
    rows: int
    columns: int
    #: Whether the rows of its two halves alternate, so that those which a GLU pairs are neighbours.
    is_paired: bool = False

    @property
    def is_possible(self) -> bool:
        """Whether no scale of codes changes inside a half of a unit, and an offset fits 32 bits."""
        group = self.format.group
        is_even = not self.format.codes or group in (UNIT // 2, self.columns) or group % UNIT == 0
        return is_even and 0 < self.nbytes < MAX_DEVICE_ELEMENTS

    @property
    def units(self) -> int:
        return -(-self.columns // UNIT)

    @property
    def codes(self) -> Field:
        assert self.format.codes
        return self.format.codes

    @property
    def groups(self) -> int:
        """How many scales a unit has."""
        return 2 if self.format.group == UNIT // 2 else 1

    @property
    def blocks(self) -> int:
        """How many of the format's blocks a unit has a share in."""
        return 2 if self.format.elements == UNIT // 2 else 1

    @property
    def factors(self) -> list[Factor]:
        return [each for each in (self.format.scale, self.format.minimum) if each]

    @property
    def multipliers(self) -> list[Field]:
        """A unit has one number with these of each of its groups, the first lowest."""
        return [each.multipliers for each in self.factors if each.multipliers]

    @property
    def floats(self) -> list[int]:
        """The bytes of a block at which they start. A minimum may use the scale's."""
        return list(dict.fromkeys(each.start for each in self.factors))

    @property
    def words(self) -> int:
        """How many registers a unit is loaded into."""
        return sum(-(-section.nbytes // 4) for section in self.sections)

    @cached_property
    def sections(self) -> list[Section]:
        """Those of each plane, then that of the multipliers if there are any, and last that of the floats."""
        format = self.format
        widths = [4 * plane.bits for plane in format.codes.planes] if format.codes else [UNIT * format.size]
        entries = [(min(x, MAX_ACCESS_BYTES), 1) for x in widths for _ in range(0, x, MAX_ACCESS_BYTES)]
        if bits := self.groups * sum(field.bits for field in self.multipliers):
            entries.append((power_of_two(-(-bits // 8)), -(-format.group // UNIT)))
        if format.codes:
            entries.append((self.blocks * len(self.floats) * format.scale.dtype.itemsize, -(-format.elements // UNIT)))
        sections, start = [], 0
        for nbytes, units in entries:
            sections.append(Section(start, -(-self.units // units), nbytes, units))
            start += -(-self._length(sections[-1]) // MAX_ACCESS_BYTES) * MAX_ACCESS_BYTES
        return sections

    @property
    def nbytes(self) -> int:
        return self.sections[-1].start + self._length(self.sections[-1])

    def _length(self, section: Section) -> int:
        return -(-self.rows // PANEL) * PANEL * section.entries * section.nbytes

    def pack(self, matrix: Array) -> Array:
        """From the format's own layout."""
        packed = np.zeros(self.nbytes, np.uint8)
        planes = [_PlanePacker(self, plane) for plane in self.codes.planes] if self.format.codes else []
        height = max(_CHUNK // self.columns // PANEL, 1) * PANEL
        order = np.arange(self.rows).reshape(2 if self.is_paired else 1, -1).T.ravel()
        for first in range(0, self.rows, height):
            data = matrix[order[first : first + height]]
            data = np.pad(data, ((0, -len(data) % PANEL), (0, 0))) if len(data) % PANEL else data
            for section, part in zip(self.sections, self._parts(data, planes), strict=True):
                entries = part.view(f"V{section.nbytes}").reshape(-1, PANEL, section.entries).transpose(0, 2, 1)
                place = packed[guess(section.offset(first, 0)) :][: entries.nbytes]
                place.view(entries.dtype).reshape(entries.shape)[:] = entries
        return packed

    def _parts(self, data: Array, planes: list[_PlanePacker]) -> Iterator[Array]:
        """Each section's entries for some rows."""
        if not self.format.codes:
            filling = -self.columns % UNIT * self.format.size
            yield from _in_accesses(np.pad(data, ((0, 0), (0, filling))).reshape(len(data), self.units, -1))
            return
        for plane in planes:
            words = plane.pack(data)
            if self.codes.is_signed and plane is planes[-1]:
                words ^= sum(1 << bit for bit in range(plane.bits - 1, 8, plane.bits))
            yield from _in_accesses(words)
        if self.multipliers:
            yield self._pack_multipliers(data)
        yield self._pack_floats(data)

    def _pack_multipliers(self, data: Array) -> Array:
        blocks, section = data.reshape(-1, self.format.size), self.sections[-2]
        numbers = np.zeros((len(data), section.entries), np.uint32)
        fields = [(field, (field.read(blocks) + field.zero).reshape(len(data), -1)) for field in self.multipliers]
        for group in reversed(range(self.groups)):
            starts = np.minimum(np.arange(section.entries) * section.units * UNIT + group * UNIT // 2, self.columns - 1)
            for field, unsigned in reversed(fields):
                numbers = numbers << field.bits | unsigned[:, starts // self.format.group].astype(np.uint32)
        return numbers.astype(f"<u{section.nbytes}", order="C")

    def _pack_floats(self, data: Array) -> Array:
        blocks = data.reshape(-1, self.format.size)
        floats = _runs(blocks, np.array(self.floats), self.format.scale.dtype.itemsize).reshape(len(data), -1)
        return np.pad(floats, ((0, 0), (0, -floats.shape[1] % self.sections[-1].nbytes)))


class _PlanePacker:
    """Moves a plane's bits to their places in the units. Codes that are neighbours in the file move together."""

    def __init__(self, layout: Layout, plane: Plane) -> None:
        format, self.bits = layout.format, plane.bits
        # Where a row repeats a pattern, one period of that stands for a row.
        period = math.lcm(format.elements, UNIT)
        layout = replace(layout, columns=period) if layout.columns % period == 0 else layout
        self._row_bytes = format.row_bytes(layout.columns)
        blocks, numbers = np.divmod(np.minimum(np.arange(layout.units * UNIT), layout.columns - 1), format.elements)
        offsets = blocks * 8 * format.size + np.array(plane.offsets)[numbers]
        #: For each place in a byte: where the code for each byte of a row's units comes from.
        self._offsets = offsets.reshape(layout.units, 8 // plane.bits, 4 * plane.bits).transpose(1, 0, 2)
        runs = (run for run in (32, 16, 8, 4, 1) if run <= 4 * plane.bits)
        self._run = next(run for run in runs if (np.diff(self._offsets.reshape(-1, run)) == 8).all())
        expected = self._offsets[0] // 8 * 8 + np.arange(0, 8, plane.bits)[:, None, None]
        self._is_in_place = np.array_equal(self._offsets, expected)

    def pack(self, data: Array) -> Array:
        """From `[rows, bytes]` to `[rows, units, bytes]`."""
        shape, data = (len(data), -1, 4 * self.bits), data.reshape(-1, self._row_bytes)
        if self._is_in_place:
            return _runs(data, self._offsets[0].ravel()[:: self._run] // 8, self._run).reshape(shape)
        word = np.dtype("<u4" if self._run > 1 else "u1")
        mask = ((1 << self.bits) - 1) * (EACH_BYTE if self._run > 1 else 1)
        words = np.zeros((len(data), self._offsets[0].size // word.itemsize), word)
        for place, offsets in enumerate(self._offsets):
            codes = _runs(data, offsets.ravel()[:: self._run] // 8, self._run).view(word)
            codes >>= (offsets.ravel()[:: word.itemsize] % 8).astype(word)
            codes &= mask
            codes <<= place * self.bits
            words |= codes
        return words.view(np.uint8).reshape(shape)


def _in_accesses(units: Array) -> list[Array]:
    return [units[..., start : start + MAX_ACCESS_BYTES] for start in range(0, units.shape[-1], MAX_ACCESS_BYTES)]


def _runs(data: Array, starts: Array, length: int) -> Array:
    """Of each row, so many bytes from each start on, end to end."""
    runs = np.empty((len(data), len(starts)), f"V{length}")
    for number, start in enumerate(starts):
        runs[:, number] = data[:, start : start + length].view(runs.dtype)[:, 0]
    return runs.view(np.uint8)


@dataclass(frozen=True)
class PackUnits(Folded):
    """A matrix in a format's own layout, laid out for a GPU."""

    layout: Layout

    def infer(self, matrix: TensorType) -> TensorType:
        return TensorType(UINT8, (self.layout.nbytes,))

    def reference(self, matrix: Array) -> Array:
        return self.layout.pack(matrix)

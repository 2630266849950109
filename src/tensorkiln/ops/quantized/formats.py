"""Block quantisation formats as data: ggml's, and those of ONNX's integer weights. One reference decoder serves all.

A row of a matrix is a run of blocks. In each, a weight is `scale * code + minimum`, where a scale and a minimum hold
for a *group* of neighbouring weights, and a code may stand for an entry of a table.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType


class Plane(NamedTuple):
    """A bit plane: so many bits of each of some numbers. None of them crosses a byte."""

    bits: int
    #: For each number, where its bits start, counting from the lowest of the block's first byte.
    offsets: tuple[int, ...]


class Field(NamedTuple):
    """Integers in a block. Each is its bits from all planes, the first lowest, less `zero`."""

    planes: tuple[Plane, ...]
    zero: int = 0
    #: For two's complement: the top bit is flipped before `zero`, which is that bit's value, is subtracted.
    is_signed: bool = False

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def length(self) -> int:
        return len(self.planes[0].offsets)

    def read(self, blocks: Array) -> Array:
        """From `[blocks, bytes]` to `[blocks, length]`."""
        numbers = np.zeros((len(blocks), self.length), np.int16)
        for plane in reversed(self.planes):
            places, shifts = np.divmod(plane.offsets, 8)
            numbers = numbers << plane.bits | blocks[:, places] >> shifts.astype(np.uint8) & (1 << plane.bits) - 1
        return (numbers ^ self.zero if self.is_signed else numbers) - self.zero


class Factor(NamedTuple):
    """The scales or the minima of a block: the float at a byte, times a constant, times an integer for each group."""

    start: int
    multipliers: Field | None = None
    times: float = 1
    dtype: DType = FLOAT16

    def read(self, blocks: Array) -> Array:
        """From `[blocks, bytes]` to `[blocks, groups]`."""
        stored = np.ascontiguousarray(blocks[:, self.start : self.start + self.dtype.itemsize])
        factor: Array = stored.view(self.dtype.numpy).astype(np.float32) * np.float32(self.times)
        return factor * self.multipliers.read(blocks) if self.multipliers else factor


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat:
    name: str
    #: The weights and the bytes in one block.
    elements: int
    size: int
    scale: Factor
    #: None for plain floats, whose block is its scale.
    codes: Field | None = None
    minimum: Factor | None = None
    #: What each code stands for, within int8.
    table: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def group(self) -> int:
        """How many weights share a scale and a minimum."""
        return self.elements // (self.scale.multipliers.length if self.scale.multipliers else 1)

    def row_bytes(self, columns: int) -> int:
        return columns // self.elements * self.size

    def decode(self, data: Array) -> Array:
        """From `[..., bytes]` of whole blocks to `[..., weights]` in fp32."""
        blocks = data.reshape(-1, self.size)
        weights = self.scale.read(blocks)[..., None]
        if self.codes:
            codes = self.codes.read(blocks).reshape(*weights.shape[:2], self.group)
            weights = weights * (np.array(self.table, np.int8)[codes] if self.table else codes)
        if self.minimum:
            weights += self.minimum.read(blocks)[..., None]
        return weights.reshape(*data.shape[:-1], data.shape[-1] // self.size * self.elements)


def _plane(start: int, count: int, bits: int, run: int = 1) -> Plane:
    """From the byte `start` on, each run of bytes gives its lowest bits to as many numbers, then its next bits..."""
    each = run * 8 // bits
    return Plane(bits, tuple(8 * (start + n // each * run + n % run) + n % each // run * bits for n in range(count)))


def _field(*planes: Plane, zero: int = 0) -> Field:
    return Field(planes, zero)


def _signed_bytes(start: int, count: int) -> Field:
    return Field((_plane(start, count, 8),), 128, is_signed=True)


def _nibbles(start: int, shift: int, count: int) -> tuple[int, ...]:
    return tuple(8 * (start + n) + shift for n in range(count))


def _six_bit_factor(which: int) -> Factor:
    """Of `q4_k` and `q5_k`. Four multipliers have a byte each, and lend its top two bits to the other four."""
    start = 4 + 4 * which
    low = Plane(4, _nibbles(start, 0, 4) + _nibbles(12, 4 * which, 4))
    high = Plane(2, _nibbles(start, 4, 4) + _nibbles(start, 6, 4))
    return Factor(2 * which, _field(low, high), -1 if which else 1)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_GGML_FORMATS = (
    BlockFormat("f32", 1, 4, Factor(0, dtype=FLOAT32)),
    BlockFormat("f16", 1, 2, Factor(0)),
    BlockFormat("bf16", 1, 2, Factor(0, dtype=BFLOAT16)),
    BlockFormat("q4_0", 32, 18, Factor(0), _field(_plane(2, 32, 4, 16), zero=8)),
    BlockFormat("q4_1", 32, 20, Factor(0), _field(_plane(4, 32, 4, 16)), Factor(2)),
    BlockFormat("q5_0", 32, 22, Factor(0), _field(_plane(6, 32, 4, 16), _plane(2, 32, 1), zero=16)),
    BlockFormat("q5_1", 32, 24, Factor(0), _field(_plane(8, 32, 4, 16), _plane(4, 32, 1)), Factor(2)),
    BlockFormat("q8_0", 32, 34, Factor(0), _signed_bytes(2, 32)),
    BlockFormat("q8_1", 32, 36, Factor(0), _signed_bytes(4, 32)),
    BlockFormat(
        "q2_k",
        256,
        84,
        Factor(80, _field(Plane(4, _nibbles(0, 0, 16)))),
        _field(_plane(16, 256, 2, 32)),
        Factor(82, _field(Plane(4, _nibbles(0, 4, 16))), -1),
    ),
    BlockFormat(
        "q3_k",
        256,
        110,
        Factor(108, _field(_plane(96, 16, 4, 8), _plane(104, 16, 2, 4), zero=32)),
        _field(_plane(32, 256, 2, 32), _plane(0, 256, 1, 32), zero=4),
    ),
    BlockFormat("q4_k", 256, 144, _six_bit_factor(0), _field(_plane(16, 256, 4, 32)), _six_bit_factor(1)),
    BlockFormat(
        "q5_k", 256, 176, _six_bit_factor(0), _field(_plane(48, 256, 4, 32), _plane(16, 256, 1, 32)), _six_bit_factor(1)
    ),
    BlockFormat(
        "q6_k",
        256,
        210,
        Factor(208, _signed_bytes(192, 16)),
        _field(_plane(0, 256, 4, 64), _plane(128, 256, 2, 32), zero=32),
    ),
    BlockFormat("iq4_nl", 32, 18, Factor(0), _field(_plane(2, 32, 4, 16)), table=_NON_LINEAR),
    BlockFormat(
        "iq4_xs",
        256,
        136,
        Factor(0, _field(_plane(4, 8, 4), _plane(2, 8, 2), zero=32)),
        _field(_plane(8, 256, 4, 16)),
        table=_NON_LINEAR,
    ),
    BlockFormat("tq2_0", 256, 66, Factor(64), _field(_plane(0, 256, 2, 32), zero=1)),
    BlockFormat(
        "mxfp4", 32, 17, Factor(0, None, 0.5, DType.FLOAT8_E8M0FNU), _field(_plane(1, 32, 4, 16)), table=_DOUBLED_FP4
    ),
)

#: By ggml's names, in lower case.
FORMATS = {each.name: each for each in _GGML_FORMATS}


@cache
def integer_format(bits: int, elements: int, scale: DType, zero: int | None) -> BlockFormat:
    """As ONNX quantises weights: a scale, unsigned codes in order, and a zero point if none is given."""
    end = scale.itemsize + elements * bits // 8
    codes = _field(_plane(scale.itemsize, elements, bits), zero=zero or 0)
    minimum = Factor(0, _field(_plane(end, 1, 8)), -1, scale) if zero is None else None
    return BlockFormat(f"int{bits}", elements, end + (zero is None), Factor(0, dtype=scale), codes, minimum)

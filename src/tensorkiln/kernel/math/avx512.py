"""Shortcuts for float32 on AVX-512, which looks up a table of 32 entries, or scales by 2**n, in one instruction."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

from tensorkiln.dtypes import FLOAT32, INT16, INT32
from tensorkiln.kernel.ir import Opcode, Type
from tensorkiln.kernel.math.floats import format_of, horner
from tensorkiln.kernel.values import Value, lesser, multiply_add, shuffle, where

Pieces = tuple[float, float, float, Sequence[tuple[float, ...]]]

_LANES = 16
_REGISTER = Type(FLOAT32, _LANES)
_CURRENT_ROUNDING = 4


def applies_to(x: Value) -> bool:
    return x.dtype is FLOAT32 and "+avx512f" in x.builder.target.features


def by_register(function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a function of whole registers, such as those below, to any number of lanes."""
    lanes = x.lanes
    if lanes == _LANES:
        return function(x)
    if lanes < _LANES:
        result = function(shuffle(x, x, [lane % lanes for lane in range(_LANES)]))
        return shuffle(result, result, range(lanes))
    half = (lanes + 1) // 2
    low, high = (by_register(function, shuffle(x, x, range(start, start + half))) for start in (0, half))
    return shuffle(low, high, range(lanes))


def look_up(table: tuple[float, ...], index: Value) -> Value:
    """The entry that the low five bits of each lane name."""
    k = index.builder
    low, high = k.constant(table[:_LANES], FLOAT32), k.constant(table[_LANES:], FLOAT32)
    return k.pure(
        Opcode.INTRINSIC, _REGISTER, low, index.bitcast(INT32), high, detail="llvm.x86.avx512.vpermi2var.ps.512"
    )


def look_up_byte(table: bytes, index: Value) -> Value:
    """The entry of a table of 256 bytes, in the lowest byte of each int32. A word holds four that are 64 apart."""
    k, words = index.builder, struct.unpack("<64i", bytes(table[place % 4 * 64 + place // 4] for place in range(256)))
    a, b, c, d = (k.constant(words[start : start + _LANES], INT32) for start in range(0, 64, _LANES))

    def fetch(index: Value) -> Value:
        low, high = (
            k.pure(Opcode.INTRINSIC, index.type, first, index, second, detail="llvm.x86.avx512.vpermi2var.d.512")
            for first, second in ((a, b), (c, d))
        )
        return where((index & 32).equals(0), low, high) >> (index >> 3 & 24)

    return by_register(fetch, index)


def scale(x: Value, exponent: Value) -> Value:
    """`x * 2**floor(exponent)`."""
    k = x.builder
    unmasked = x, k.constant(-1, INT16), k.constant(_CURRENT_ROUNDING, INT32)
    return k.pure(Opcode.INTRINSIC, _REGISTER, x, exponent, *unmasked, detail="llvm.x86.avx512.mask.scalef.ps.512")


def piecewise(x: Value, pieces: Pieces) -> tuple[Value, Value]:
    """The magnitude of `x`, held to the table's range, and the table's function of it."""
    greatest, slope, bend, rows = pieces
    magnitude = lesser(greatest, abs(x))
    piece = multiply_add(multiply_add(magnitude, bend, slope), magnitude, format_of(x).rounder)
    return magnitude, horner(magnitude, [look_up(row, piece) for row in rows])

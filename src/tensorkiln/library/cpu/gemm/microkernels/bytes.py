"""Arithmetic on vectors of bytes for every target: a table lookup, and a dot product from int16 multiplications."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.dtypes import INT16, INT32, UINT8
from tensorkiln.kernel import Value, shuffle, where
from tensorkiln.library.cpu.gemm.microkernels.protocol import CodeDot, intrinsic, steps_in_int16
from tensorkiln.targets import Target

#: By the feature that brings each, and its bytes.
_SHUFFLES = {
    ("avx512f", 64): "x86.avx512.pshuf.b.512",
    ("avx2", 32): "x86.avx2.pshuf.b",
    ("ssse3", 16): "x86.ssse3.pshuf.b.128",
    ("neon", 16): "aarch64.neon.tbl1.v16i8",
}
_ENTRIES = 16


def look_up_bytes(table: Sequence[int], codes: Value) -> Value:
    """For each uint8, that one of 16 entries."""
    k, lanes = codes.builder, max(codes.lanes, _ENTRIES)
    for (feature, width), name in _SHUFFLES.items():
        if width == lanes and k.target.has(feature):
            entries = k.constant(tuple(table) * (lanes // _ENTRIES), UINT8)
            found = intrinsic(
                name, entries.type, entries, shuffle(codes, codes, [n % codes.lanes for n in range(lanes)])
            )
            return shuffle(found, found, range(codes.lanes))
    found = k.constant(table[0], UINT8)
    for code, entry in enumerate(table[1:], 1):
        found = where(codes.equals(code), entry, found)
    return found


def plain_code_dot(target: Target, bits: int) -> CodeDot:
    rows = target.vector_registers // 8
    return CodeDot(_add_byte_pairs, rows, is_signed=bits == 8, run=steps_in_int16(bits), widen=_sum_pairs)


def _add_byte_pairs(row: Value, codes: Value, pairs: Value) -> Value:
    a, b = row.bitcast(INT16), codes.bitcast(INT16)
    return (pairs.bitcast(INT16) + (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)).bitcast(INT32)


def _sum_pairs(pairs: Value) -> Value:
    return (pairs << 16 >> 16) + (pairs >> 16)

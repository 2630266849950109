"""Microkernels on x86's vector dot products: `pmaddwd`, `pmaddubsw`, VNNI and AVX-512 BF16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8
from tensorkiln.graph import Tensor
from tensorkiln.kernel import Builder, Pointer, Type, Value, multiply_add, where
from tensorkiln.library.cpu.gemm.microkernels.protocol import (
    Accumulators,
    CodeDot,
    Dot,
    RegisterTile,
    TileShape,
    intrinsic,
    steps_in_int16,
)
from tensorkiln.ops.quantized.int16 import PAIRED_WORDS, pair_products
from tensorkiln.targets import Target


def multiply_pairs(a: Value, b: Value) -> Value:
    """`pmaddwd`: for each word, the dot product of its two int16."""
    a, b = a.bitcast(INT16), b.bitcast(INT16)
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return intrinsic(f"x86.{name}", Type(INT32, a.lanes // 2), a, b)


def _pmaddwd(row: Value, columns: Value, sums: Value) -> Value:
    return sums + multiply_pairs(row, columns)


def _pmaddwd_of_bytes(row: Value, columns: Value, sums: Value) -> Value:
    return sums + multiply_pairs(row, columns.bitcast(INT8).to(INT16))


def _multiply_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """`pmaddubsw`: for each int16, the dot product of its two bytes, saturated."""
    unsigned, signed = unsigned.bitcast(UINT8), signed.bitcast(INT8)
    name = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[signed.lanes]
    return intrinsic(f"x86.{name}", Type(INT16, signed.lanes // 2), unsigned, signed)


def _sum_pairs(pairs: Value) -> Value:
    return multiply_pairs(pairs, pairs.builder.constant(1, INT16, pairs.bitcast(INT16).lanes))


def _pmaddubsw(row: Value, columns: Value, sums: Value) -> Value:
    return sums + _sum_pairs(_multiply_byte_pairs(row, columns))


def _pmaddubsw_of_codes(row: Value, codes: Value, pairs: Value) -> Value:
    """The addition never saturates. But LLVM would regroup plain ones, and then run out of registers."""
    name, products = f"sadd.sat.v{2 * pairs.lanes}i16", _multiply_byte_pairs(codes, row)
    return intrinsic(name, products.type, pairs.bitcast(INT16), products).bitcast(INT32)


def _pmaddubsw_of_signed_codes(row: Value, codes: Value, sums: Value) -> Value:
    """A code's magnitude is too small to saturate, so its sign moves to the row."""
    row, codes = row.bitcast(INT8), codes.bitcast(INT8)
    signed = intrinsic("x86.avx2.psign.b", row.type, row, codes) if row.lanes == 32 else where(codes < 0, 0 - row, row)
    return _pmaddubsw(abs(codes), signed, sums)


def _vpdpbusd(row: Value, columns: Value, sums: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * sums.lanes}"
    return intrinsic(name, sums.type, sums, row.bitcast(UINT8), columns.bitcast(INT8))


def _vpdpwssd(row: Value, columns: Value, sums: Value) -> Value:
    name = f"x86.avx512.vpdpwssd.{32 * sums.lanes}"
    return intrinsic(name, sums.type, sums, row.bitcast(INT16), columns.bitcast(INT16))


def _vdpbf16ps(row: Value, columns: Value, sums: Value) -> Value:
    return intrinsic("x86.avx512bf16.dpbf16ps.512", sums.type, sums, row.bitcast(BFLOAT16), columns.bitcast(BFLOAT16))


@dataclass(frozen=True)
class MixedSignDot(Dot):
    """It multiplies uint8 by int8, so a block format's codes take the place of the row."""

    def code_dot(self, target: Target, bits: int) -> CodeDot:
        return CodeDot(lambda row, codes, sums: self.add(codes, row, sums), target.vector_registers // 4)


@dataclass(frozen=True)
class SaturatingDot(Dot):
    """`pmaddubsw` serves only for weights that are too small to make it saturate. A vector of ones takes a register."""

    def shapes(self, target: Target) -> Sequence[TileShape]:
        return super().shapes(target) if target.vector_registers >= 32 else [TileShape(5, 2), TileShape(8, 1, 0.65)]

    def code_dot(self, target: Target, bits: int) -> CodeDot:
        rows = target.vector_registers // 4
        if bits == 8:
            return CodeDot(_pmaddubsw_of_signed_codes, rows, is_signed=True)
        return CodeDot(_pmaddubsw_of_codes, rows, run=steps_in_int16(bits), widen=_sum_pairs)


@dataclass(frozen=True)
class WinogradDot(Dot):
    """Winograd's inner product ("A New Algorithm for Inner Product", IEEE Transactions on Computers, 1968).

    `a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁`. The last two terms belong to the row and to the column alone, so
    two additions take the place of one multiplication. Of three steps the last two are taken so, which fills two adders
    and two multipliers. Integers wrap, so their sums are exact if only each `a + b` fits. Floats need `balancing`.
    """

    span, row_multiple = PAIRED_WORDS, 2
    adds_pair_products = True

    def unrolls(self, target: Target) -> bool:
        return False

    def shapes(self, target: Target) -> Sequence[TileShape]:
        return [TileShape(8, 2), TileShape(8, 1, 0.5)]

    def compensation(self, matrices: Tensor) -> Tensor | None:
        return ops.elementwise("negate", ops.move_axis(pair_products(ops.move_axis(matrices, -2, -1)), -1, -2))

    def accumulate(
        self, k: Builder, tile: RegisterTile, sums: Accumulators, rows: Sequence[Pointer], panel: Pointer, steps: int
    ) -> None:
        def columns(step: int) -> list[Value]:
            starts = range(0, tile.columns, tile.lanes)
            return [panel.load(step * tile.columns + start, tile.lanes).bitcast(self.left) for start in starts]

        # The plain step goes first, or LLVM would move the sums from register to register. It is also the first in
        # memory, since loads that are out of order throw off the hardware's prefetcher.
        super().accumulate(k, tile, sums, rows, panel, 1)
        if steps == self.span:
            firsts, seconds = columns(1), columns(2)
            for row, row_sums in zip(rows, sums, strict=True):
                a0, a1 = (row[step].splat(tile.lanes).bitcast(self.left) for step in (1, 2))
                for total, b0, b1 in zip(row_sums, firsts, seconds, strict=True):
                    total.set(self.add(a0 + b1, a1 + b0, total.get()))


@dataclass(frozen=True)
class BalancedWinogradDot(WinogradDot):
    packs_rows = True


VPDPBUSD = MixedSignDot("vnni", UINT8, INT8, 4, 3.3, _vpdpbusd)
PMADDUBSW = SaturatingDot("pmaddubsw", UINT8, INT8, 4, 4 / 3, _pmaddubsw, temporaries=1)
PMADDWD_OF_BYTES = Dot("pmaddwd", INT16, INT8, 2, 4 / 3, _pmaddwd_of_bytes, temporaries=1)

WINOGRAD_FMA = BalancedWinogradDot("winograd", FLOAT32, FLOAT32, 1, 4 / 3, multiply_add)
WINOGRAD_VPDPWSSD = WinogradDot("winograd", INT16, INT16, 2, 2.5, _vpdpwssd)
VPDPWSSD = Dot("vnni", INT16, INT16, 2, 1.95, _vpdpwssd)
PMADDWD = Dot("pmaddwd", INT16, INT16, 2, 1.35, _pmaddwd, temporaries=1)

VDPBF16PS = Dot("vdpbf16ps", BFLOAT16, BFLOAT16, 2, 1.95, _vdpbf16ps)

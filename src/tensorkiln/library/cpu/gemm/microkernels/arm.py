"""Microkernels on AArch64's integer and matrix instructions: `smlal`, `sdot`, `usmmla` and `bfmmla`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, INT8, INT16, INT32, UINT8
from tensorkiln.graph import Tensor
from tensorkiln.kernel import Builder, Pointer, Value, Variable, shuffle
from tensorkiln.library.cpu.gemm.microkernels.protocol import (
    Accumulators,
    Add,
    CodeDot,
    Dot,
    Microkernel,
    RegisterTile,
    TileShape,
    intrinsic,
)
from tensorkiln.sizes import Size
from tensorkiln.targets import Target


def _smlal(row: Value, columns: Value, sums: Value) -> Value:
    """In a form that becomes widening multiply-adds."""
    first = row.to(INT16).to(INT32) * ((columns << 8) >> 8).to(INT32)
    second = (row >> 16).to(INT16).to(INT32) * (columns >> 8).to(INT32)
    return sums + first + second


def _sdot(row: Value, columns: Value, sums: Value) -> Value:
    return intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, row.bitcast(INT8), columns.bitcast(INT8))


def _usmmla(rows: Value, columns: Value, sums: Value) -> Value:
    return intrinsic("aarch64.neon.usmmla.v4i32.v16i8", sums.type, sums, rows.bitcast(UINT8), columns.bitcast(INT8))


def _bfmmla(rows: Value, columns: Value, sums: Value) -> Value:
    return intrinsic("aarch64.neon.bfmmla", sums.type, sums, rows.bitcast(BFLOAT16), columns.bitcast(BFLOAT16))


@dataclass(frozen=True)
class SignedDot(Dot):
    """Its rows are uint8 that have been shifted to int8."""

    def compensation(self, matrices: Tensor) -> Tensor | None:
        return ops.multiply(ops.reduce("add", ops.cast(matrices, INT32), [-2]), -INT8.lowest)

    def code_dot(self, target: Target, bits: int) -> CodeDot:
        return CodeDot(lambda row, codes, sums: self.add(codes, row, sums), 8, is_signed=bits == 8, words=4)


@dataclass(frozen=True)
class WideningDot(Dot):
    """The halves of each row's word take registers too."""

    def shapes(self, target: Target) -> Sequence[TileShape]:
        return [TileShape(4, 4), TileShape(4, 3, 0.98), TileShape(6, 2, 0.88), TileShape(6, 1, 0.6)]


@dataclass(frozen=True)
class Mmla(Microkernel):
    """One instruction multiplies 64-bit words of two rows by those of two columns, into a 2×2 block of sums.

    Two loads join the rows in a register, so they need no packing.
    """

    add: Add

    row_multiple = 2

    def shapes(self, target: Target) -> Sequence[TileShape]:
        return [TileShape(6, 4), TileShape(8, 3, 0.97), TileShape(8, 2, 0.85), TileShape(8, 1, 0.6)]

    def zeros(self, k: Builder, tile: RegisterTile) -> Accumulators:
        blocks = range(tile.columns // 2)
        return [[k.variable(0, tile.dtype, lanes=tile.lanes) for _ in blocks] for _ in range(tile.rows // 2)]

    def load(self, k: Builder, tile: RegisterTile, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        for corner, left, right in _block_pairs(tile, sums, memory, stride):
            first, second = _swap_halves(corner.load(0, tile.lanes), corner.load(stride, tile.lanes))
            left.set(first)
            right.set(second)

    def store(self, k: Builder, tile: RegisterTile, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        for corner, left, right in _block_pairs(tile, sums, memory, stride):
            for row, vector in enumerate(_swap_halves(left.get(), right.get())):
                corner.store(row * stride, vector)

    def accumulate(
        self, k: Builder, tile: RegisterTile, sums: Accumulators, rows: Sequence[Pointer], panel: Pointer, steps: int
    ) -> None:
        row_pairs = [shuffle(rows[row][0], rows[row + 1][0], (0, 1)) for row in range(0, tile.rows, 2)]
        for block in range(tile.columns // 2):
            columns = panel.load(2 * block, 2)
            for pair, pair_sums in zip(row_pairs, sums, strict=True):
                pair_sums[block].set(self.add(pair, columns, pair_sums[block].get()))


def _block_pairs(
    tile: RegisterTile, sums: Accumulators, memory: Pointer, stride: Size
) -> Iterator[tuple[Pointer, Variable, Variable]]:
    """Two neighbouring blocks hold a vector of each of two rows. Gives them with the place of the first vector."""
    for pair, blocks in enumerate(sums):
        for vector in range(tile.vectors):
            yield memory + (2 * pair * stride + vector * tile.lanes), blocks[2 * vector], blocks[2 * vector + 1]


def _swap_halves(a: Value, b: Value) -> tuple[Value, Value]:
    """From two rows to two blocks, and back."""
    return shuffle(a, b, (0, 1, 4, 5)), shuffle(a, b, (2, 3, 6, 7))


USMMLA = Mmla("usmmla", UINT8, INT8, 8, 5.5, _usmmla)
SDOT = SignedDot("sdot", INT8, INT8, 4, 3.3, _sdot)
SMLAL = WideningDot("smlal", INT16, INT8, 2, 1, _smlal, temporaries=2)
BFMMLA = Mmla("bfmmla", BFLOAT16, BFLOAT16, 4, 3, _bfmmla)

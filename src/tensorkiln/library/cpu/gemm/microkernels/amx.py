"""Microkernels on Intel's AMX: 32×32 sums in four tile registers, from two tiles of rows and two of a panel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import BFLOAT16, INT8, INT64, UINT8
from tensorkiln.kernel import Builder, KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.gemm.microkernels.protocol import Accumulators, Microkernel, RegisterTile, TileShape
from tensorkiln.sizes import Size
from tensorkiln.targets import Target
from tensorkiln.targets.amx import CONFIGURATION, TILE_ROWS

#: The first of the tile registers for each purpose.
_SUMS, _ROWS, _COLUMNS = 0, 4, 6


@dataclass(frozen=True)
class Amx(Microkernel):
    """Its name is the instruction. The sums are in fixed registers, of which LLVM knows nothing."""

    span = row_multiple = TILE_ROWS
    packs_rows = True

    def shapes(self, target: Target) -> Sequence[TileShape]:
        return [TileShape(2 * TILE_ROWS, 2), TileShape(2 * TILE_ROWS, 1, 0.6)]

    @contextmanager
    def configured(self, k: KernelBuilder) -> Iterator[None]:
        """Other libraries configure the tiles too. Releasing them spares each context switch 8 KiB."""
        words = np.frombuffer(CONFIGURATION, np.int64).tolist()
        configuration = k.scratch(INT64, len(words))
        configuration.store(0, k.constant(tuple(words), INT64))
        k.call("llvm.x86.ldtilecfg", configuration)
        yield
        k.call("llvm.x86.tilerelease")

    def zeros(self, k: Builder, tile: RegisterTile) -> Accumulators:
        for register, _, _ in _sums(k, tile):
            k.call("llvm.x86.tilezero", register)
        return []

    def load(self, k: Builder, tile: RegisterTile, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        _move_sums(k, "llvm.x86.tileloadd64", tile, memory, stride)

    def store(self, k: Builder, tile: RegisterTile, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        _move_sums(k, "llvm.x86.tilestored64", tile, memory, stride)

    def accumulate(
        self, k: Builder, tile: RegisterTile, sums: Accumulators, rows: Sequence[Pointer], panel: Pointer, steps: int
    ) -> None:
        assert steps == self.span
        row_bytes, step_bytes = rows[1].integer - rows[0].integer, tile.columns * panel.dtype.itemsize
        # Each load stands just before its first use, so that it overlaps the products before it.
        for register, down, across in _sums(k, tile):
            left, right = k.constant(_ROWS + down, INT8), k.constant(_COLUMNS + across, INT8)
            if across == 0:
                k.call("llvm.x86.tileloadd64", left, rows[down * TILE_ROWS], row_bytes)
            if down == 0:
                k.call("llvm.x86.tileloadd64", right, panel + across * tile.lanes, step_bytes)
            k.call(f"llvm.x86.{self.name}", register, left, right)


def _sums(k: Builder, tile: RegisterTile) -> Iterator[tuple[Value, int, int]]:
    """Each register of sums, and its place among them."""
    for down in range(tile.rows // TILE_ROWS):
        for across in range(tile.vectors):
            yield k.constant(_SUMS + 2 * down + across, INT8), down, across


def _move_sums(k: Builder, instruction: str, tile: RegisterTile, memory: Pointer, stride: Size) -> None:
    for register, down, across in _sums(k, tile):
        corner = memory + (down * TILE_ROWS * stride + across * tile.lanes)
        k.call(instruction, register, corner, stride * tile.dtype.itemsize)


# The rates are half of the instructions' own, for the loads of tiles that they wait for.
TDPBUSD = Amx("tdpbusd", UINT8, INT8, 4, 16)
TDPBF16PS = Amx("tdpbf16ps", BFLOAT16, BFLOAT16, 2, 8)

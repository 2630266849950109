"""Multipliers for the units that take fp16 matrices and add in fp32. A crew is a warp, or a sub-group."""

from __future__ import annotations

import itertools

from tensorkiln.dtypes import FLOAT16, FLOAT32, INT16, INT32, UINT32
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value, shuffle
from tensorkiln.library.gpu.multipliers import Cell, Multiplier, Panel
from tensorkiln.sizes import Size
from tensorkiln.targets.gpus import MatrixUnit

#: The halves in 16 bytes, and how many such chunks span the banks of local memory once.
_CHUNK, _CHUNKS_ACROSS_BANKS = 8, 8


class _Unit(Multiplier):
    def _corner(self, item: Size) -> tuple[Size, Size]:
        """The first row and column of the item's crew."""
        crew, across = item // self.crew, self.tile.columns // self.share[1]
        return crew // across * self.share[0], crew % across * self.share[1]


class NvidiaUnit(_Unit):
    """`mma.sync` on 16 × 8 × 16. Blocks lie as they do in global memory, since `ldmatrix` can transpose them."""

    crew, least = 32, (16, 16, 16)

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        chunks = (self.tile.depth if is_along_depth else lines) // _CHUNK

        def offset(line: Size, step: Size) -> Size:
            # Rows are rotated, so that the same chunk of any eight in a row lies in eight different banks.
            row, place = (line, step) if is_along_depth else (step, line)
            turn = row % _CHUNKS_ACROSS_BANKS // max(_CHUNKS_ACROSS_BANKS // chunks, 1)
            return (row * chunks + (place // _CHUNK + turn) % chunks) * _CHUNK + place % _CHUNK

        return Panel(FLOAT16, lines, lines * self.tile.depth, offset)

    def start(self, k: KernelBuilder, item: Size) -> None:
        top, left = self._corner(item)
        self.cells = [
            Cell(top + row + half + item % 32 // 4, left + column + item % 4 * 2, k.variable(0, FLOAT32, lanes=2))
            for row in range(0, self.share[0], 16)
            for column in range(0, self.share[1], 8)
            for half in (0, 8)
        ]

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        for step in range(0, self.tile.depth, 16):
            self.add(k, self.fragments(k, item, left, right, step))

    def fragments(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer, step: int) -> list[Value]:
        """The registers for 16 steps from this one: those of each 16 rows, and then those of each 16 columns."""
        top, start = self._corner(item)
        # One instruction loads four matrices of 8 × 8, and each work-item names a row of one.
        row, odd, late = item % 8, item // 8 % 2 * 8, item // 16 % 2 * 8

        def load(side: int, line: Size, step: Size) -> Value:
            memory, panel = (right, self.right) if side else (left, self.left)
            if self.are_along_depth[side]:
                return k.call("load_matrices", memory + panel.offset(line + row, step), result=Type(UINT32, 4))
            return k.call("load_transposed", memory + panel.offset(line, step + row), result=Type(UINT32, 4))

        return [
            *(load(0, top + first + odd, step + late) for first in range(0, self.share[0], 16)),
            *(load(1, start + first + late, step + odd) for first in range(0, self.share[1], 16)),
        ]

    def add(self, k: KernelBuilder, fragments: list[Value]) -> None:
        count = self.share[0] // 16
        across = [shuffle(pair, pair, half) for pair in fragments[count:] for half in ((0, 1), (2, 3))]
        for number, (a, b) in enumerate(itertools.product(fragments[:count], across)):
            upper, lower = (cell.sums for cell in self.cells[2 * number : 2 * number + 2])
            sums = k.call("mma", a, b, _joined([upper.get(), lower.get()]), result=Type(FLOAT32, 4))
            upper.set(shuffle(sums, sums, (0, 1)))
            lower.set(shuffle(sums, sums, (2, 3)))


class IntelUnit(_Unit):
    """The built-in on 8 rows, 16 steps, and a column for each work-item. Each holds a piece of every left row."""

    crew, least = 8, (8, 8, 16)

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        pitch = self.tile.depth + _CHUNK
        return Panel(FLOAT16, lines, lines * pitch, lambda line, step: line * pitch + step)

    def start(self, k: KernelBuilder, item: Size) -> None:
        top, left = self._corner(item)
        self.cells = [
            Cell(top + first + row, left + column + item % self.crew, k.variable(0, FLOAT32, lanes=1))
            for first in range(0, self.share[0], 8)
            for column in range(0, self.share[1], self.crew)
            for row in range(8)
        ]

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        (top, start), place, halves = self._corner(item), item % self.crew, 16 // self.crew

        def piece(row: Size, step: Size) -> Value:
            bits = left.raw.load(self.left.offset(row, step + place * halves), halves)
            return bits.bitcast(INT32 if halves == 2 else INT16)

        for block in k.loop(self.tile.depth // 16):
            step = block * 16
            down = [
                _joined([piece(top + first + row, step) for row in range(8)]) for first in range(0, self.share[0], 8)
            ]
            across = [
                right.raw.load(self.right.offset(start + first + place, step), 16).bitcast(INT32)
                for first in range(0, self.share[1], self.crew)
            ]
            for number, (a, b) in enumerate(itertools.product(down, across)):
                rows = [cell.sums for cell in self.cells[8 * number : 8 * number + 8]]
                sums = k.call(f"dpas{self.crew}", a, b, _joined([row.get() for row in rows]), result=Type(FLOAT32, 8))
                for lane, row in enumerate(rows):
                    row.set(sums.lane(lane))


class WideIntelUnit(IntelUnit):
    crew, least = 16, (8, 16, 16)


UNITS: dict[MatrixUnit, type[Multiplier]] = {"mma": NvidiaUnit, "dpas8": IntelUnit, "dpas16": WideIntelUnit}


def _joined(parts: list[Value]) -> Value:
    """Equally long vectors, a power of two of them, laid end to end."""
    while len(parts) > 1:
        parts = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]

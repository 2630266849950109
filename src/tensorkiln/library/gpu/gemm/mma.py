"""MMA (matrix multiply-accumulate): how a work-group multiplies two K blocks that lie in its local memory.

`FmaMma` needs no special hardware. The others drive matrix units that take fp16 and accumulate in fp32: NVIDIA's tensor
cores and Intel's XMX. A subgroup is NVIDIA's warp.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from tensorkiln.dtypes import FLOAT16, FLOAT32, INT16, INT32, UINT32, DType
from tensorkiln.kernel import KernelBuilder, Pointer, Type, Value, Variable, multiply_add, shuffle
from tensorkiln.sizes import Size
from tensorkiln.targets.gpus import MatrixUnit


class GroupTile(NamedTuple):
    """The tile of a GEMM's result that one work-group computes, and the `depth` of its K blocks."""

    rows: int
    columns: int
    depth: int
    items: int
    #: How many K blocks of each operand local memory holds: 2 is double buffering. All but one are in flight.
    stages: int = 2


class Panel(NamedTuple):
    """One operand's block in local memory. Its lines are the left operand's rows, or the right one's columns."""

    dtype: DType
    lines: int
    elements: int
    offset: Callable[[Size, Size], Size]


class Fragment(NamedTuple):
    """Accumulators that a work-item holds: one for each lane, from this column of the tile on."""

    row: Size
    column: Size
    sums: Variable


class Mma:
    """A GPU's microkernel: the layout of its operands in local memory, and which work-item holds which accumulators."""

    #: How many work-items act as one, and the fewest rows, columns and steps that such a subgroup takes.
    subgroup_size: ClassVar[int] = 1
    min_shape: ClassVar[tuple[int, int, int]] = (1, 1, 1)

    def __init__(self, tile: GroupTile, dtype: DType, are_along_depth: tuple[bool, bool] = (True, True)) -> None:
        """`are_along_depth` says how each operand lies in global memory."""
        self.tile, self.dtype, self.are_along_depth = tile, dtype, are_along_depth
        self.left, self.right = map(self.panel, (tile.rows, tile.columns), are_along_depth)
        rows, columns = tile.rows, tile.columns
        for _ in range((tile.items // self.subgroup_size).bit_length() - 1):
            has_rows_to_spare = columns == self.min_shape[1] or (rows > columns and rows > self.min_shape[0])
            rows, columns = (rows // 2, columns) if has_rows_to_spare else (rows, columns // 2)
        #: The rows and columns of one subgroup.
        self.subgroup_tile = rows, columns
        self.cells: list[Fragment] = []

    @property
    def nbytes(self) -> int:
        return self.tile.stages * (self.left.elements + self.right.elements) * self.left.dtype.itemsize

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        raise NotImplementedError

    def start(self, k: KernelBuilder, item: Size) -> None:
        """Fill `cells`, with sums of zero."""
        raise NotImplementedError

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        """Add the product of one block of each operand to the sums."""
        raise NotImplementedError


class FmaMma(Mma):
    """Each work-item adds up outer products of a few rows and columns, which it loads four at a time.

    Its fours lie as far apart as they can, so that neighbouring items load neighbouring vectors.
    """

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        # What arrives along the depth is transposed as it is stored, and padding avoids bank conflicts there.
        pitch = lines + 4 * is_along_depth
        return Panel(self.dtype, lines, pitch * self.tile.depth, lambda line, step: step * pitch + line)

    def start(self, k: KernelBuilder, item: Size) -> None:
        (rows, height), (columns, width) = self._vectors(item)
        self.cells = [
            Fragment(row + lane, column, k.variable(0, self.dtype, lanes=width))
            for row in rows
            for lane in range(height)
            for column in columns
        ]

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        (rows, height), (columns, width) = self._vectors(item)
        for step in k.loop(self.tile.depth, unroll=self.tile.depth):
            down = [left.load(self.left.offset(row, step), height) for row in rows]
            across = [right.load(self.right.offset(column, step), width) for column in columns]
            pairs = ((a.lane(lane), b) for a in down for lane in range(height) for b in across)
            for cell, (a, b) in zip(self.cells, pairs, strict=True):
                cell.sums.set(multiply_add(a, b, cell.sums.get()))

    def _vectors(self, item: Size) -> tuple[tuple[list[Size], int], tuple[list[Size], int]]:
        """Along the rows and along the columns: where each of the item's vectors starts, and their lanes."""
        down, across = self.tile.rows // self.subgroup_tile[0], self.tile.columns // self.subgroup_tile[1]
        # Items that run together cover a patch that is 8 wide, and so load few distinct vectors.
        patch = min(across, 8)

        def along(position: Size, items: int, extent: int) -> tuple[list[Size], int]:
            lanes = min(extent, 4)
            return [(number * items + position) * lanes for number in range(extent // lanes)], lanes

        return (
            along(item // patch % down, down, self.subgroup_tile[0]),
            along(item // (patch * down) * patch + item % patch, across, self.subgroup_tile[1]),
        )


#: The halves in 16 bytes, and how many such chunks span the banks of local memory once.
_CHUNK, _CHUNKS_ACROSS_BANKS = 8, 8


class _MatrixUnitMma(Mma):
    def _corner(self, item: Size) -> tuple[Size, Size]:
        """The first row and column of the item's subgroup."""
        subgroup, across = item // self.subgroup_size, self.tile.columns // self.subgroup_tile[1]
        return subgroup // across * self.subgroup_tile[0], subgroup % across * self.subgroup_tile[1]


class NvidiaMma(_MatrixUnitMma):
    """`mma.sync` on 16 × 8 × 16. Blocks lie as they do in global memory, since `ldmatrix` can transpose them."""

    subgroup_size, min_shape = 32, (16, 16, 16)

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        chunks = (self.tile.depth if is_along_depth else lines) // _CHUNK

        def offset(line: Size, step: Size) -> Size:
            # A swizzle: rows are rotated, so that the same chunk of any eight in a row lies in eight different banks.
            row, column = (line, step) if is_along_depth else (step, line)
            rotation = row % _CHUNKS_ACROSS_BANKS // max(_CHUNKS_ACROSS_BANKS // chunks, 1)
            return (row * chunks + (column // _CHUNK + rotation) % chunks) * _CHUNK + column % _CHUNK

        return Panel(FLOAT16, lines, lines * self.tile.depth, offset)

    def start(self, k: KernelBuilder, item: Size) -> None:
        top, left = self._corner(item)
        self.cells = [
            Fragment(top + row + half + item % 32 // 4, left + column + item % 4 * 2, k.variable(0, FLOAT32, lanes=2))
            for row in range(0, self.subgroup_tile[0], 16)
            for column in range(0, self.subgroup_tile[1], 8)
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
            *(load(0, top + first + odd, step + late) for first in range(0, self.subgroup_tile[0], 16)),
            *(load(1, start + first + late, step + odd) for first in range(0, self.subgroup_tile[1], 16)),
        ]

    def add(self, k: KernelBuilder, fragments: list[Value]) -> None:
        count = self.subgroup_tile[0] // 16
        across = [shuffle(pair, pair, half) for pair in fragments[count:] for half in ((0, 1), (2, 3))]
        for number, (a, b) in enumerate(itertools.product(fragments[:count], across)):
            upper, lower = (cell.sums for cell in self.cells[2 * number : 2 * number + 2])
            sums = k.call("mma", a, b, _concatenate([upper.get(), lower.get()]), result=Type(FLOAT32, 4))
            upper.set(shuffle(sums, sums, (0, 1)))
            lower.set(shuffle(sums, sums, (2, 3)))


class IntelMma(_MatrixUnitMma):
    """Intel's DPAS on 8 rows, 16 steps, and a column for each work-item. Each holds a piece of every left row."""

    subgroup_size, min_shape = 8, (8, 8, 16)

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        pitch = self.tile.depth + _CHUNK
        return Panel(FLOAT16, lines, lines * pitch, lambda line, step: line * pitch + step)

    def start(self, k: KernelBuilder, item: Size) -> None:
        top, left = self._corner(item)
        self.cells = [
            Fragment(top + first + row, left + column + item % self.subgroup_size, k.variable(0, FLOAT32, lanes=1))
            for first in range(0, self.subgroup_tile[0], 8)
            for column in range(0, self.subgroup_tile[1], self.subgroup_size)
            for row in range(8)
        ]

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        (top, start), member, halves = self._corner(item), item % self.subgroup_size, 16 // self.subgroup_size

        def piece(row: Size, step: Size) -> Value:
            bits = left.raw.load(self.left.offset(row, step + member * halves), halves)
            return bits.bitcast(INT32 if halves == 2 else INT16)

        for block in k.loop(self.tile.depth // 16):
            step = block * 16
            down = [
                _concatenate([piece(top + first + row, step) for row in range(8)])
                for first in range(0, self.subgroup_tile[0], 8)
            ]
            across = [
                right.raw.load(self.right.offset(start + first + member, step), 16).bitcast(INT32)
                for first in range(0, self.subgroup_tile[1], self.subgroup_size)
            ]
            for number, (a, b) in enumerate(itertools.product(down, across)):
                rows = [cell.sums for cell in self.cells[8 * number : 8 * number + 8]]
                old = _concatenate([row.get() for row in rows])
                sums = k.call(f"dpas{self.subgroup_size}", a, b, old, result=Type(FLOAT32, 8))
                for lane, row in enumerate(rows):
                    row.set(sums.lane(lane))


class IntelMma16(IntelMma):
    subgroup_size, min_shape = 16, (8, 16, 16)


MATRIX_UNITS: dict[MatrixUnit, type[Mma]] = {"mma": NvidiaMma, "dpas8": IntelMma, "dpas16": IntelMma16}


def _concatenate(vectors: list[Value]) -> Value:
    """Equally long vectors, a power of two of them, laid end to end."""
    while len(vectors) > 1:
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]

"""MMA (matrix multiply-accumulate): how a work-group multiplies two K blocks that lie in its local memory.

Those here need no matrix unit. `tensor_cores` has NVIDIA's, and `xmx` has Intel's. Sums always have 32 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tensorkiln.dtypes import INT8, INT32, DType
from tensorkiln.kernel import MAX_ACCESS_BYTES, KernelBuilder, Pointer, Type, Value, Variable, multiply_add, shuffle
from tensorkiln.library.gpu.partition import gpu_of
from tensorkiln.sizes import Size


class GroupTile(NamedTuple):
    """The tile of a GEMM's result that one work-group computes, and the `depth` of its K blocks."""

    rows: int
    columns: int
    depth: int
    items: int
    #: How many K blocks of each operand local memory holds: 2 is double buffering.
    stages: int = 2


class Panel(NamedTuple):
    """One operand's block in local memory. Its lines are the left operand's rows, or the right one's columns."""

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

    #: How many work-items act as one, and the fewest rows and columns that such a subgroup takes.
    subgroup_size: ClassVar[int] = 1
    min_shape: ClassVar[tuple[int, int]] = (1, 1)
    #: A subgroup's columns had better be a multiple of this.
    column_multiple: ClassVar[int] = 1
    #: The least depth of a K block, in bytes.
    step_bytes: ClassVar[int] = MAX_ACCESS_BYTES
    #: Whether a sum that is not finite may differ from what plain arithmetic gives.
    needs_finite_operands: ClassVar[bool] = False

    def __init__(self, tile: GroupTile, operand: DType, are_along_depth: tuple[bool, bool] = (True, True)) -> None:
        """`operand` is the type in local memory, where int8 stands for uint8 times int8.

        `are_along_depth` says how each operand lies in global memory.
        """
        self.tile, self.operand, self.are_along_depth = tile, operand, are_along_depth
        #: The type of the sums.
        self.dtype = INT32 if operand is INT8 else operand.computed
        self.min_depth = self.step_bytes // operand.itemsize
        self.left, self.right = map(self.panel, (tile.rows, tile.columns), are_along_depth)
        subgroups, (least_rows, least_columns) = tile.items // self.subgroup_size, self.min_shape
        grids = ((1 << power, subgroups >> power) for power in range(subgroups.bit_length()))
        shapes = (
            (tile.rows // down, tile.columns // across)
            for down, across in grids
            if tile.rows % (down * least_rows) == tile.columns % (across * least_columns) == 0
        )
        #: The rows and columns of one subgroup. The squarest loads the least.
        self.subgroup_tile = min(shapes, key=lambda shape: (sum(shape), shape[1] % self.column_multiple))
        self.cells: list[Fragment] = []

    @property
    def nbytes(self) -> int:
        return self.tile.stages * (self.left.elements + self.right.elements) * self.operand.itemsize

    @property
    def cells_by_row(self) -> dict[Size, list[Fragment]]:
        rows: dict[Size, list[Fragment]] = {}
        for cell in self.cells:
            rows.setdefault(cell.row, []).append(cell)
        return rows

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        """Unless an MMA knows better, lines lie one after another, and are padded against bank conflicts."""
        pitch = self.tile.depth + MAX_ACCESS_BYTES // self.operand.itemsize
        return Panel(lines, lines * pitch, lambda line, step: line * pitch + step)

    def start(self, k: KernelBuilder, item: Size) -> None:
        """Fill `cells`, with sums of zero."""
        raise NotImplementedError

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        """Add the product of one block of each operand to the sums."""
        raise NotImplementedError

    def arrange_runs(self, lanes: int) -> bool:
        """Before `start`: give each work-item runs of so many neighbouring columns, if that is free.

        Its rows are then evenly spaced, and have the same columns.
        """
        return False

    def complete_runs(self) -> None:
        """After the last `multiply`: put the sums in the cells that `arrange_runs` has promised."""

    def line_to_store(self, number: Size) -> Size:
        """An order of the right operand's lines in which neighbouring work-items store to different banks."""
        return number

    def corner(self, item: Size) -> tuple[Size, Size]:
        """The first row and column of the item's subgroup."""
        subgroup, across = item // self.subgroup_size, self.tile.columns // self.subgroup_tile[1]
        return subgroup // across * self.subgroup_tile[0], subgroup % across * self.subgroup_tile[1]


@dataclass(frozen=True)
class MmaKind:
    """An MMA before its tile is chosen."""

    mma: type[Mma]
    operand: DType

    def __call__(self, tile: GroupTile, are_along_depth: tuple[bool, bool] = (True, True)) -> Mma:
        return self.mma(tile, self.operand, are_along_depth)


class FmaMma(Mma):
    """Each work-item adds up outer products of a few rows and columns, which it loads four at a time.

    Its fours lie as far apart as they can, so that neighbouring items load neighbouring vectors.
    """

    _max_lanes: ClassVar[int] = 4

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        # What arrives along the depth is transposed as it is stored, and padding avoids bank conflicts there.
        pitch = lines + 4 * is_along_depth
        return Panel(lines, pitch * self.tile.depth, lambda line, step: step * pitch + line)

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
            lanes = min(extent, self._max_lanes)
            return [(number * items + position) * lanes for number in range(extent // lanes)], lanes

        return (
            along(item // patch % down, down, self.subgroup_tile[0]),
            along(item // (patch * down) * patch + item % patch, across, self.subgroup_tile[1]),
        )


class DotMma(FmaMma):
    """Packed dot products of four bytes (NVIDIA's DP4A). A work-item loads 16 steps of each of its lines at a time."""

    _max_lanes = 1
    panel = Mma.panel

    def multiply(self, k: KernelBuilder, item: Size, left: Pointer, right: Pointer) -> None:
        (rows, _), (columns, _) = self._vectors(item)
        dot = "dp4a" if gpu_of(k.target).has_dp4a else "dot_bytes"
        for block in k.loop(self.tile.depth // self.min_depth):
            step = block * self.min_depth
            down = [words_at(left + self.left.offset(row, step), 4) for row in rows]
            across = [words_at(right + self.right.offset(column, step), 4) for column in columns]
            for cell, (a, b) in zip(self.cells, ((a, b) for a in down for b in across), strict=True):
                total = cell.sums.get()
                for word in range(4):
                    total = k.call(dot, a.lane(word), b.lane(word), total, result=Type(INT32))
                cell.sums.set(total)


def words_at(start: Pointer, count: int, word: DType = INT32) -> Value:
    """Elements as they are packed in registers."""
    return start.as_type(word).load(0, count)


def concatenate(vectors: list[Value]) -> Value:
    """Equally long vectors, a power of two of them, laid end to end."""
    while len(vectors) > 1:
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]

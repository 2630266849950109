"""How a work-group multiplies two blocks that lie in its local memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from tensorkiln.dtypes import DType
from tensorkiln.kernel import KernelBuilder, Pointer, Variable, multiply_add
from tensorkiln.sizes import Size


class Tile(NamedTuple):
    """What one work-group makes of a product, and the `depth` of the blocks in which its operands arrive."""

    rows: int
    columns: int
    depth: int
    items: int
    #: How many blocks of each operand local memory holds. All but one are on their way.
    stages: int = 2


class Panel(NamedTuple):
    """One operand's block in local memory. Its lines are the left operand's rows, or the right one's columns."""

    dtype: DType
    lines: int
    elements: int
    offset: Callable[[Size, Size], Size]


class Cell(NamedTuple):
    """Sums that a work-item holds: one for each lane, from this column of the tile on."""

    row: Size
    column: Size
    sums: Variable


class Multiplier:
    """A step of a product: the layout that it wants its operands in, and which work-item holds which sums."""

    #: How many work-items act as one, and the fewest rows, columns and steps that such a crew takes.
    crew: ClassVar[int] = 1
    least: ClassVar[tuple[int, int, int]] = (1, 1, 1)

    def __init__(self, tile: Tile, dtype: DType, are_along_depth: tuple[bool, bool] = (True, True)) -> None:
        """`are_along_depth` says how each operand lies in global memory."""
        self.tile, self.dtype, self.are_along_depth = tile, dtype, are_along_depth
        self.left, self.right = map(self.panel, (tile.rows, tile.columns), are_along_depth)
        rows, columns = tile.rows, tile.columns
        for _ in range((tile.items // self.crew).bit_length() - 1):
            has_rows_to_spare = columns == self.least[1] or (rows > columns and rows > self.least[0])
            rows, columns = (rows // 2, columns) if has_rows_to_spare else (rows, columns // 2)
        #: The rows and columns of one crew.
        self.share = rows, columns
        self.cells: list[Cell] = []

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


class PlainMultiplier(Multiplier):
    """Each work-item adds up outer products of a few rows and columns, which it loads four at a time.

    Its fours lie as far apart as they can, so that neighbouring items load neighbouring vectors.
    """

    def panel(self, lines: int, is_along_depth: bool) -> Panel:
        # What arrives along the depth is transposed as it is stored, and padding spreads that over the banks.
        pitch = lines + 4 * is_along_depth
        return Panel(self.dtype, lines, pitch * self.tile.depth, lambda line, step: step * pitch + line)

    def start(self, k: KernelBuilder, item: Size) -> None:
        (rows, height), (columns, width) = self._vectors(item)
        self.cells = [
            Cell(row + lane, column, k.variable(0, self.dtype, lanes=width))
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
        down, across = self.tile.rows // self.share[0], self.tile.columns // self.share[1]
        # Items that run together cover a patch that is 8 wide, and so load few distinct vectors.
        patch = min(across, 8)

        def along(place: Size, places: int, share: int) -> tuple[list[Size], int]:
            lanes = min(share, 4)
            return [(number * places + place) * lanes for number in range(share // lanes)], lanes

        return (
            along(item // patch % down, down, self.share[0]),
            along(item // (patch * down) * patch + item % patch, across, self.share[1]),
        )

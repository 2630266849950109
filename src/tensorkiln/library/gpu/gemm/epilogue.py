"""How a tile's sums reach the epilogue: from registers where the stores then coalesce, and else through local memory.

Either way the epilogue is built for a few sums only, and a loop brings it the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.dtypes import FLOAT32
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.gpu.gemm.mma import Fragment, GroupTile, Mma, concatenate
from tensorkiln.library.gpu.partition import gpu_of, in_vectors, lanes_dividing, with_lane
from tensorkiln.sizes import Index, Shape, Size, less, minimum, product, unflatten, within

#: Sums pass through local memory a slab of rows at a time. This much seldom limits occupancy.
_SLAB_BYTES = 18 * 1024
#: Padding each row of sums avoids bank conflicts along a column.
SUMS_PADDING = 4
#: The most sums that a work-item gives the epilogue at once: 16 bytes of fp16.
_EPILOGUE_LANES = 8
#: How many have their epilogue's loads in flight together.
_SUMS_IN_FLIGHT = 32

#: Loads what the epilogue needs for a row and a column, and gives what takes their sums.
Begin: TypeAlias = Callable[[Index, Index], Callable[[Value], None]]


class _Run(NamedTuple):
    """Sums of neighbouring columns, whose epilogue has begun."""

    is_inside: Size
    finish: Callable[[Value], None]
    cells: list[Fragment]


class Sums:
    """Those of one work-group, whose tile has this `corner` in a product with these `shapes` of rows and columns."""

    def __init__(
        self,
        k: KernelBuilder,
        item: Size,
        mma: Mma,
        corner: tuple[Size, Size],
        shapes: Sequence[Shape],
        *,
        is_wide: bool,
    ) -> None:
        """Before the MMA starts. `is_wide` says that they are known to be stored in 32 bits."""
        self._k, self._item, self._mma, self._corner, self._shapes = k, item, mma, corner, shapes
        most = lanes_dividing((1, *shapes[1])[-1], _EPILOGUE_LANES // (2 if is_wide or mma.operand is FLOAT32 else 1))
        #: How many neighbouring columns each work-item holds, or 0 if too few.
        self._run = next((lanes for lanes in (8, 4) if lanes <= most and mma.arrange_runs(lanes)), 0)
        room = max(mma.nbytes, min(_SLAB_BYTES, gpu_of(k.target).local_bytes))
        self._slab = 0 if self._run else slab_rows(mma.tile, room)
        self._area, self._begun = mma.tile.rows * mma.tile.columns, list[_Run]()
        #: The local memory that `store` needs.
        self.nbytes = self._slab * (mma.tile.columns + SUMS_PADDING) * mma.dtype.itemsize

    def load_ahead(self, begin: Begin) -> None:
        """Once the MMA has started: load the epilogue's operands now, if the sums are so few that those fit too."""
        if self._run and self._rows_together == len(self._mma.cells_by_row):
            self._begun = self._begin_rows(begin, 0)

    def store(self, memory: Pointer, begin: Begin) -> None:
        if self._run:
            self._mma.complete_runs()
            self._store_from_registers(begin)
            return
        visits = results(self._k, self._item, self._mma, memory, self._slab, self._corner, self._shapes)
        for _, row, column, sums in visits:
            begin(row, column)(sums)

    @property
    def _rows_together(self) -> int:
        rows = self._mma.cells_by_row
        return math.gcd(len(rows), max(_SUMS_IN_FLIGHT * len(rows) * self._mma.tile.items // self._area, 1))

    def _store_from_registers(self, begin: Begin) -> None:
        """A few rows at a time. Then the later ones are shifted into their registers."""
        k, by_row, together = self._k, list(self._mma.cells_by_row.values()), self._rows_together
        pitch = by_row[together % len(by_row)][0].row - by_row[0][0].row
        for number in k.loop(len(by_row) // together, unroll=1):
            for is_inside, finish, cells in self._begun or self._begin_rows(begin, number * pitch):
                with k.when(is_inside), k.vector(self._run):
                    finish(concatenate([cell.sums.get() for cell in cells]))
            for cells, later in zip(by_row, by_row[together:], strict=False):
                for cell, source in zip(cells, later, strict=True):
                    cell.sums.set(source.sums.get())

    def _begin_rows(self, begin: Begin, offset: Size) -> list[_Run]:
        """The runs of the first few rows, as if those lay `offset` further down."""
        k, tile, lanes, (top, left), (rows, columns) = self._k, self._mma.tile, self._run, self._corner, self._shapes
        by_row, vectors = list(self._mma.cells_by_row.values())[: self._rows_together], in_vectors(columns, lanes)
        per_run = lanes // by_row[0][0].sums.get().lanes
        with k.vector(lanes):
            lines = [_clamped(k, top + offset + cells[0].row, rows, tile.rows) for cells in by_row]
            starts = (
                _clamped(k, (left + x.column) // lanes, vectors, tile.columns // lanes) for x in by_row[0][::per_run]
            )
            runs = [(with_lane(k, vector, columns), is_inside) for vector, is_inside in starts]
            return [
                _Run(has_row * has_column, begin(row, column), cells[number * per_run :][:per_run])
                for cells, (row, has_row) in zip(by_row, lines, strict=True)
                for number, (column, has_column) in enumerate(runs)
            ]


def _clamped(k: KernelBuilder, position: Size, shape: Shape, tile_extent: int) -> tuple[Index, Size]:
    """The index of a position in a tile, or the shape's last index if it lies beyond, and whether it lies inside."""
    count = product(shape)
    is_inside, nearest = (
        (1, position) if count % tile_extent == 0 else (less(position, count), minimum(position, count - 1))
    )
    return unflatten(k.let(nearest, below=count), shape), is_inside


def slab_rows(tile: GroupTile, nbytes: int) -> int:
    """How many rows of a tile's sums fit."""
    most = nbytes // (4 * (tile.columns + SUMS_PADDING))
    return max(rows for rows in range(1, most + 1) if tile.rows % rows == 0)


def spill(k: KernelBuilder, mma: Mma, sums: Pointer, top: Size, slab: int) -> None:
    """Write a slab of the tile's rows to local memory, for the whole group to read."""
    pitch = mma.tile.columns + SUMS_PADDING
    for row, cells in mma.cells_by_row.items():
        with k.when(within(row - top, slab)):
            for cell in cells:
                sums.store((row - top) * pitch + cell.column, cell.sums.get())
    k.barrier()


def results(
    k: KernelBuilder,
    item: Size,
    mma: Mma,
    memory: Pointer,
    slab: int,
    corner: tuple[Size, Size],
    shapes: Sequence[Shape],
) -> Iterator[tuple[Size, Index, Index, Value]]:
    """Visit the sums that lie inside the product: each with its row of the tile, and its row and column of the whole.

    They pass through local memory, so the stores coalesce whatever the MMA.
    """
    tile, sums, (rows, columns) = mma.tile, memory.as_type(mma.dtype), shapes
    lanes = lanes_dividing((1, *columns)[-1], min(_EPILOGUE_LANES, tile.columns))
    vectors = in_vectors(columns, lanes)
    height, width, across = product(rows), product(vectors), tile.columns // lanes
    for number in k.loop(tile.rows // slab, unroll=1):
        spill(k, mma, sums, number * slab, slab)
        for iteration in k.loop(-(-slab * across // tile.items), unroll=2):
            position = iteration * tile.items + item
            row, vector = position // across, position % across
            global_row, global_vector = corner[0] + number * slab + row, corner[1] // lanes + vector
            is_inside = less(row, slab) * less(global_row, height) * less(global_vector, width)
            with k.when(is_inside), k.vector(lanes):
                column = with_lane(k, unflatten(k.let(global_vector, below=width), vectors), columns)
                value = sums.load(row * (tile.columns + SUMS_PADDING) + vector * lanes, lanes)
                yield number * slab + row, unflatten(k.let(global_row, below=height), rows), column, value
        if slab < tile.rows:
            k.barrier()

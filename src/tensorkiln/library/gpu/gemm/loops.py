"""The kernel behind every matmul and convolution: each work-group makes one tile of a product."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import FLOAT16, UINT8
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.mma import Cell, Mma, Tile
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate
from tensorkiln.library.gpu.partition import gpu_of, in_vectors, lanes_dividing, with_lane
from tensorkiln.library.gpu.reduction import joined_by
from tensorkiln.library.plan import Epilogue, Order, Plan, Read, Source, stacked
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, clamp, guess, less, maximum, product, unflatten, within
from tensorkiln.targets import Target

#: Sums leave through local memory, in bands of rows. This much for a band seldom limits how many groups share a core.
_BAND_BYTES = 18 * 1024
#: Padding a row of sums spreads a column over the banks.
SUMS_PADDING = 4


@dataclass(frozen=True)
class Gemm:
    """Each of its four extents may span several axes."""

    batches: Shape
    rows: Shape
    columns: Shape
    depth: Shape
    #: `operands(batch, *sources)` gives the left and the right matrix.
    operands: Callable[..., tuple[Matrix, Matrix]]
    #: From a batch, a row and a column to an index of the result, and the order in which that is made.
    result_index: Callable[[Index, Index, Index], Index]
    order: Order

    def plan(self, kind: str, result: Tensor, reads: list[Read], target: Target) -> Plan:
        """The first two reads are the operands."""
        gpu, dtype = gpu_of(target), result.dtype.computed
        shapes = self.batches, self.rows, self.columns, self.depth
        extents = tiling.Extents(*(guess(product(shape)) for shape in shapes))
        # How an activation is stored is settled only when the kernel is built.
        is_likely_half = any(read.tensor.dtype is FLOAT16 for read in reads[:2])
        most_parts = tiling.choose_parts(gpu, extents, is_half=is_likely_half)
        # A result that is larger than the guess fills the device with fewer.
        parts = clamp(ceil_divide(most_parts * guess(result.count), maximum(result.count, 1)), 1, most_parts)

        def build(k: KernelBuilder, epilogue: Epilogue, *sources: Source) -> None:
            is_half = all(source.storage is FLOAT16 for source in sources[:2])
            unit = tiling.multiplier_for(gpu, is_half=is_half)
            tile = tiling.choose_tile(gpu, extents, most_parts, is_half=is_half)
            tiles = ceil_divide(product(self.rows), tile.rows), ceil_divide(product(self.columns), tile.columns)
            part, *batch, down, across = k.parallel(parts, *self.batches, *tiles)
            item, corner = k.items(tile.items), (down * tile.rows, across * tile.columns)
            left, right = self.operands(tuple(batch), *sources)
            multiplier = unit(tile, dtype, (left.is_along_depth, right.is_along_depth))
            band = band_rows(tile, max(multiplier.nbytes, min(_BAND_BYTES, gpu.local_bytes)))
            memory = k.local(UINT8, max(multiplier.nbytes, band * (tile.columns + SUMS_PADDING) * dtype.itemsize))

            blocks = ceil_divide(product(self.depth), tile.depth * parts)
            multiplier.start(k, item)
            accumulate(k, item, multiplier, memory, (left, right), corner, (part * blocks, blocks))
            store = epilogue(self.order if most_parts == 1 else stacked(self.order))
            for _, row, column, sums in results(k, item, multiplier, memory, band, corner, (self.rows, self.columns)):
                index = self.result_index(tuple(batch), row, column)
                store(index if most_parts == 1 else (part, *index), sums)

        split = joined_by("add", TensorType(dtype, (parts, *result.shape))) if most_parts > 1 else None
        return Plan(kind, reads, build, 2 * product(map(product, shapes)), split)


def band_rows(tile: Tile, nbytes: int) -> int:
    """How many rows of a tile's sums fit."""
    return min(tile.rows, 1 << (nbytes // (4 * (tile.columns + SUMS_PADDING))).bit_length() - 1)


def spill(k: KernelBuilder, multiplier: Mma, sums: Pointer, top: Size, band: int) -> None:
    """Write a band of the tile's rows to local memory, for the whole group to read."""
    pitch = multiplier.tile.columns + SUMS_PADDING
    rows: dict[Size, list[Cell]] = {}
    for cell in multiplier.cells:
        rows.setdefault(cell.row - top, []).append(cell)
    for row, cells in rows.items():
        with k.when(within(row, band)):
            for cell in cells:
                sums.store(row * pitch + cell.column, cell.sums.get())
    k.barrier()


def results(
    k: KernelBuilder,
    item: Size,
    multiplier: Mma,
    memory: Pointer,
    band: int,
    corner: tuple[Size, Size],
    shapes: Sequence[Shape],
) -> Iterator[tuple[Size, Index, Index, Value]]:
    """Visit the sums that lie inside the product: each with its row of the tile, and its row and column of the whole.

    They pass through local memory. So whatever the multiplier, an epilogue is built once, and its stores coalesce.
    """
    tile, sums, (rows, columns) = multiplier.tile, memory.as_type(multiplier.dtype), shapes
    lanes = lanes_dividing((1, *columns)[-1])
    vectors = in_vectors(columns, lanes)
    height, width, across = product(rows), product(vectors), tile.columns // lanes
    for number in k.loop(tile.rows // band, unroll=1):
        spill(k, multiplier, sums, number * band, band)
        for turn in k.loop(-(-band * across // tile.items), unroll=2):
            place = turn * tile.items + item
            row, vector = place // across, place % across
            far_row, far_vector = corner[0] + number * band + row, corner[1] // lanes + vector
            is_inside = less(row, band) * less(far_row, height) * less(far_vector, width)
            with k.when(is_inside), k.vector(lanes):
                column = with_lane(k, unflatten(k.let(far_vector, below=width), vectors), columns)
                value = sums.load(row * (tile.columns + SUMS_PADDING) + vector * lanes, lanes)
                yield number * band + row, unflatten(k.let(far_row, below=height), rows), column, value
        if band < tile.rows:
            k.barrier()

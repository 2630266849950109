"""Tiled GEMM on GPUs, behind every matmul and convolution: each work-group computes one tile, of one split of K."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import FLOAT32, HALF_TYPES, INT32, UINT8
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, Value, multiply_add, where
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.mma import GroupTile, Mma
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate
from tensorkiln.library.gpu.partition import gpu_of, in_vectors, lanes_dividing, with_lane
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Read, stacked
from tensorkiln.library.reduction import combine_partials
from tensorkiln.sizes import (
    Index,
    Shape,
    Size,
    ceil_divide,
    clamp,
    guess,
    less,
    maximum,
    minimum,
    product,
    unflatten,
    within,
)
from tensorkiln.targets import Target

#: Sums reach the epilogue through local memory, a slab of rows at a time. This much seldom limits occupancy.
_SLAB_BYTES = 18 * 1024
#: Padding each row of sums avoids bank conflicts along a column.
SUMS_PADDING = 4
#: How many rows of tiles a band has.
_BAND = 16
#: The most sums that a work-item gives the epilogue at once: 16 bytes of fp16.
_EPILOGUE_LANES = 8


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
        """The first two reads have the types of the operands."""
        gpu, dtype = gpu_of(target), result.dtype.computed
        shapes = self.batches, self.rows, self.columns, self.depth
        extents = tiling.Extents(*(guess(product(shape)) for shape in shapes))
        # How an activation is stored is settled only when the kernel is built.
        given = [read.tensor.dtype for read in reads[:2]]
        likely = next(([each] * 2 for each in given if each in HALF_TYPES), given)
        max_splits = tiling.choose_splits(gpu, tiling.mma_for(gpu, dtype, *likely), extents)
        # A result that is larger than the guess fills the device with fewer.
        splits = clamp(ceil_divide(max_splits * guess(result.count), maximum(result.count, 1)), 1, max_splits)

        def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
            mma_kind = tiling.mma_for(gpu, dtype, sources[0].storage, sources[1].storage)
            tile = tiling.choose_tile(gpu, mma_kind, extents, max_splits)
            tiles = ceil_divide(product(self.rows), tile.rows), ceil_divide(product(self.columns), tile.columns)
            split, *batch, down, across = k.parallel(splits, *self.batches, *tiles)
            down, across = _in_bands(k, down, across, tiles)
            item, corner = k.items(tile.items), (down * tile.rows, across * tile.columns)
            left, right = self.operands(tuple(batch), *sources)
            mma = mma_kind(tile, (left.is_along_depth, right.is_along_depth))
            slab = slab_rows(tile, max(mma.nbytes, min(_SLAB_BYTES, gpu.local_bytes)))
            memory = k.local(UINT8, max(mma.nbytes, slab * (tile.columns + SUMS_PADDING) * dtype.itemsize))

            blocks = ceil_divide(product(self.depth), tile.depth * splits)
            mma.start(k, item)
            accumulate(k, item, mma, memory, (left, right), corner, (split * blocks, blocks))
            store = epilogue(self.order if max_splits == 1 else stacked(self.order))
            for _, row, column, sums in results(k, item, mma, memory, slab, corner, (self.rows, self.columns)):
                index = self.result_index(tuple(batch), row, column)
                if mma.needs_finite_operands:
                    steps = split * blocks * tile.depth, (split + 1) * blocks * tile.depth
                    sums = _recompute_non_finite(k, sums, (left, right), (row, column), steps)
                store(index if max_splits == 1 else (split, *index), sums)

        split_k = (
            combine_partials(GpuRowReduction, "add", TensorType(dtype, (splits, *result.shape)))
            if max_splits > 1
            else None
        )
        return Plan(kind, reads, build, 2 * product(map(product, shapes)), split_k)


def _in_bands(k: KernelBuilder, down: Size, across: Size, tiles: tuple[Size, Size]) -> tuple[Size, Size]:
    """Grouped launch order: tiles go down the columns of a band, so those that run together share operands in L2."""
    if guess(tiles[1]) <= _BAND or guess(tiles[0]) == 1:
        return down, across
    top, position = down // _BAND * _BAND, down % _BAND * tiles[1] + across
    height = _BAND if tiles[0] % _BAND == 0 else k.let(minimum(tiles[0] - top, _BAND) - 1, below=_BAND) + 1
    return k.let(top + position % height, below=tiles[0]), k.let(position // height, below=tiles[1])


def _recompute_non_finite(
    k: KernelBuilder, sums: Value, operands: tuple[Matrix, Matrix], lines: tuple[Index, Index], steps: tuple[Size, Size]
) -> Value:
    """By plain multiply-adds over that range of steps. It stops at a NaN, so a tensor full of those costs little."""
    shape, result, is_finite = operands[0].steps, k.variable(sums), abs(sums) < FLOAT32.highest
    with k.when((~is_finite).any()), k.confined():
        total, step = k.variable(0, FLOAT32), k.variable(steps[0], INT32, lanes=1)
        stop = k.value(minimum(steps[1], product(shape)), INT32)
        with k.repeat(lambda: (step.get() < stop) & ~total.get().is_nan()):
            at = unflatten(k.size(step.get(), below=product(shape)), shape)
            a, b = (
                matrix.value(matrix.load(k, *matrix.locate(line, at)), line, at)
                for matrix, line in zip(operands, lines, strict=True)
            )
            total.set(multiply_add(a, b, total.get()))
            step.set(step.get() + 1)
        result.set(where(is_finite, sums, total.get()))
    return result.get()


def slab_rows(tile: GroupTile, nbytes: int) -> int:
    """How many rows of a tile's sums fit."""
    return min(tile.rows, 1 << (nbytes // (4 * (tile.columns + SUMS_PADDING))).bit_length() - 1)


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

    They pass through local memory. So whatever the MMA, an epilogue is built once, and its stores coalesce.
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

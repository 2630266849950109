"""Tiled GEMM on GPUs, behind every matmul and convolution: each work-group computes one tile, of one split of K."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.dtypes import FLOAT32, HALF_TYPES, INT32, UINT8, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, multiply_add, where
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.epilogue import Sums
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate, prefetch_panel
from tensorkiln.library.gpu.partition import can_prefetch, gpu_of
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Read, preload, stacked
from tensorkiln.library.reduction import combine_partials
from tensorkiln.sizes import (
    Index,
    Shape,
    Size,
    ceil_divide,
    clamp,
    guess,
    maximum,
    minimum,
    product,
    unflatten,
)
from tensorkiln.targets import Target

#: How many rows of tiles a band has.
_BAND = 16
#: What the device's memory must have been asked for to run at its full rate, and the most weights that L2 would keep.
_BYTES_IN_FLIGHT, _MAX_PREFETCHED = 2 << 20, 4 << 20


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
    #: For a right operand with a decoder: it takes the left one's type if that is among these, and else fp32.
    decoded: tuple[DType, ...] | None = None
    #: What to tune for in place of the guess, and the splits of K for that in place of the cost model's.
    likely_rows: int | None = None
    likely_splits: int | None = None

    def plan(self, kind: str, result: Tensor, reads: list[Read], target: Target) -> Plan:
        """The first two reads have the types of the operands."""
        gpu, dtype = gpu_of(target), result.dtype.computed
        shapes = self.batches, self.rows, self.columns, self.depth
        extents = tiling.Extents(*(guess(product(shape)) for shape in shapes))
        extents = extents._replace(rows=self.likely_rows or extents.rows)
        # How an activation is stored is settled only when the kernel is built.
        given = [read.tensor.dtype for read in reads[:2]]
        likely = next(([each] * 2 for each in given if each in HALF_TYPES), given)
        max_splits = self.likely_splits or tiling.choose_splits(gpu, tiling.mma_for(gpu, dtype, *likely), extents)
        # A result that is larger than the guess fills the device with fewer.
        likely_count = extents.batches * extents.rows * extents.columns
        splits = clamp(ceil_divide(max_splits * likely_count, maximum(result.count, 1)), 1, max_splits)
        has_few_weights = reads[1].tensor.is_constant and extents.columns * extents.depth <= _MAX_PREFETCHED

        def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
            stored = [x.storage for x in sources[:2]]
            if self.decoded is not None:
                stored[1] = stored[0] if stored[0] in self.decoded else FLOAT32
            mma_kind = tiling.mma_for(gpu, dtype, *stored)
            tile = tiling.choose_tile(gpu, mma_kind, extents, max_splits)
            blocks = ceil_divide(product(self.depth), tile.depth * splits)
            # Local memory that is never filled would only keep other groups off the core.
            tile = tile._replace(stages=min(tile.stages, max(blocks, 1))) if isinstance(blocks, int) else tile
            tiles = ceil_divide(product(self.rows), tile.rows), ceil_divide(product(self.columns), tile.columns)
            split, *batch, down, across = k.parallel(splits, *self.batches, *tiles)
            down, across = _in_bands(k, down, across, tiles)
            item, corner = k.items(tile.items), (down * tile.rows, across * tile.columns)
            left, right = self.operands(tuple(batch), *sources)
            mma = mma_kind(tile, (left.is_along_depth, right.is_along_depth))
            sums = Sums(k, item, mma, corner, (self.rows, self.columns), is_wide=max_splits > 1)
            memory = k.local(UINT8, max(mma.nbytes, sums.nbytes))
            store = epilogue(self.order if max_splits == 1 else stacked(self.order))
            steps = split * blocks * tile.depth, (split + 1) * blocks * tile.depth

            def begin(row: Index, column: Index) -> Callable[[Value], None]:
                index = self.result_index(tuple(batch), row, column)
                finish = preload(store, index if max_splits == 1 else (split, *index))
                if mma.needs_finite_operands:
                    return lambda total: finish(_recompute_non_finite(k, total, (left, right), (row, column), steps))
                return finish

            in_flight = extents.columns * max_splits * tile.depth * tile.stages * right.dtype.itemsize
            if can_prefetch(gpu) and has_few_weights and in_flight < _BYTES_IN_FLIGHT:
                prefetch_panel(k, item, tile, right, corner[1], steps, (down, tiles[0]))
            mma.start(k, item)
            sums.load_ahead(begin)
            accumulate(k, item, mma, memory, (left, right), corner, (split * blocks, blocks))
            sums.store(memory, begin)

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
            a, b = (matrix.element(k, line, at) for matrix, line in zip(operands, lines, strict=True))
            total.set(multiply_add(a, b, total.get()))
            step.set(step.get() + 1)
        result.set(where(is_finite, sums, total.get()))
    return result.get()

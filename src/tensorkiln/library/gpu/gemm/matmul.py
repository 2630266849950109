"""Matmul on GPUs, as a tiled GEMM or as a GEMV. An operand is read in place, transposed or not."""

from __future__ import annotations

from tensorkiln import sizes
from tensorkiln.dtypes import HALF_TYPES, INT8, INT32, UINT8, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import Value
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.loops import Gemm
from tensorkiln.library.gpu.gemm.mma import FmaMma
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.gpu.partition import gpu_of
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.plan import Accessor, Order, Plan, Read, as_stored, innermost, row_major
from tensorkiln.library.reduction import Reduction
from tensorkiln.sizes import Index, Shape, Size
from tensorkiln.targets import Target

#: With no more rows than this, a product is as fast as its right operand can be read.
_FEW_ROWS = 2
#: Shorter sums gain little, and are often of positions or coordinates, which need their digits.
_MIN_ROUNDED_DEPTH = 16


def plan_matmul(node: Node, target: Target) -> Plan | None:
    left, right = map(as_stored, node.inputs)
    if node.output.dtype.computed.bits != 32:
        return None
    *batches, depth, columns = right.shape
    rows = left.shape[len(batches) : -1]

    def operands(batch: Index, a: Accessor, b: Accessor) -> tuple[Matrix, Matrix]:
        is_b_along = innermost(b.order, b.shape) == len(batches)
        return (
            left_matrix(a, batch, depth),
            Matrix((columns,), (depth,), lambda at, step: (b.pointer((*batch, *step, *at)), 1), b.storage, is_b_along),
        )

    def result_index(batch: Index, row: Index, column: Index) -> Index:
        return (*batch, *row, *column)

    gemm = Gemm(tuple(batches), rows, (columns,), (depth,), operands, result_index, row_major(left.rank))
    order = row_major(right.rank)
    if wants_depth_innermost(right.dtype, target):
        order = (*order[:-2], order[-1], order[-2])
    prefers_half = gains_from_half(right, depth, target)
    reads = [
        # Whatever makes a layer's input, such as attention's heads, had better leave it as a plain matrix.
        Read(left, order=row_major(left.rank) if right.is_constant else None, upcasts=True, prefers_half=prefers_half),
        Read(right, order=order, upcasts=True) if right.is_constant else Read(right),
    ]
    return gemm.plan("matmul", node.output, reads, target)


def plan_gemv(node: Node, target: Target) -> Plan | None:
    """As a row reduction over the depth, since a tile would be nearly empty."""
    left, right = map(as_stored, node.inputs)
    batches = right.shape[:-2]
    rows, dtype = left.shape[len(batches) : -1], node.output.dtype.computed
    if dtype.bits < 32 or not (indices := few_rows(rows)):
        return None

    def terms(at: Index, a: Accessor, b: Accessor) -> list[Value]:
        return [a[*at[:-2], *row, at[-2]].to(dtype) * b[at].to(dtype) for row in indices]

    def orders(a: Accessor, b: Accessor) -> tuple[Order, Order]:
        return b.order, row_major(left.rank)

    reduction = Reduction(
        GpuRowReduction,
        right.shape,
        [len(batches)],
        terms,
        lambda at: [(*at[:-2], *row, at[-1]) for row in indices],
        orders,
    )
    # Then neighbouring work-items read one column's weights, and a depth of thousands still needs no split-K.
    order = (*range(len(batches)), right.rank - 1, right.rank - 2)
    reads = [Read(left), Read(right, order=order, upcasts=True) if right.is_constant else Read(right)]
    return reduction.plan("matmul", node.output, reads, target, 2 * len(indices))


def few_rows(rows: Shape) -> list[Index]:
    """The index of each row, if they are few enough for a GEMV."""
    count = sizes.product(rows)
    return [sizes.unflatten(row, rows) for row in range(count)] if isinstance(count, int) and count <= _FEW_ROWS else []


def left_matrix(a: Accessor, batch: Index, depth: Size) -> Matrix:
    is_along_depth = innermost(a.order, a.shape) == len(a.shape) - 1
    rows = a.shape[len(batch) : -1]
    return Matrix(rows, (depth,), lambda row, step: (a.pointer((*batch, *row, *step)), 1), a.storage, is_along_depth)


def wants_depth_innermost(weights: DType, target: Target) -> bool:
    """Row-major weights suit plain FMAs alone."""
    sums, left = (INT32, UINT8) if weights is INT8 else (weights.computed, weights)
    return tiling.mma_for(gpu_of(target), sums, left, weights).mma is not FmaMma


def gains_from_half(weights: Tensor, depth: Size, target: Target) -> bool:
    """Whether the product reaches a matrix unit if its other operand has 16 bits too."""
    is_deep = not sizes.proves_at_most(depth, _MIN_ROUNDED_DEPTH - 1)
    return is_deep and weights.is_constant and weights.dtype in HALF_TYPES and bool(gpu_of(target).matrix_unit)

"""Matmul as a GEMM, whose right operand is packed at compile time if it is a weight, and by each task otherwise.

A transposed left operand, as in a linear layer's weight gradient, has a kernel of its own that reads it in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.gemm.loops import Gemm, build_gemm, pack_panels, pad_axis
from tensorkiln.library.cpu.gemm.microkernels import (
    RegisterTile,
    add_outer_products,
    choose_tile,
    dot_for,
    k_block_for,
    m_block_for,
)
from tensorkiln.library.cpu.gemm.split_k import KSplits
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, copy_transposed, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, Store, as_stored, innermost, row_major
from tensorkiln.sizes import Index, Size, ceil_divide, guess, unflatten
from tensorkiln.targets import Target


def plan_matmul(node: Node, target: Target) -> Plan | None:
    left, right = map(as_stored, node.inputs)
    dtype, dot = node.output.dtype.computed, dot_for(node, target)
    if dtype.bits < 32:
        return None
    *batches, depth, columns = right.shape
    tile = choose_tile(target, dtype, columns, dot)
    rows = sizes.product(left.shape[len(batches) : -1])
    is_packed = right.is_constant or dot.depth > 1
    steps = sizes.ceil_divide(depth, dot.depth)
    gemm = Gemm(tile, tuple(batches), rows, columns, steps, packs=not is_packed, is_streamed=is_packed)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, b: Accessor, *compensation: Accessor) -> None:
        store = epilogue(row_major(left.rank))

        def find_k_block(batch: Index, panel: Size, steps: Chunk) -> Pointer:
            if is_packed:
                return b.pointer((*batch, panel, steps.start, 0))
            return pack_k_block(k, tile, b, batch, Chunk.of(panel, tile.columns, columns), steps, gemm.k_block()[1])

        def finish(index: Index, total: Value) -> None:
            store(index, sum((each[*index[: len(batches)], 0, index[-1]] for each in compensation), total))

        build_matmul(k, gemm, a, find_k_block, finish)

    reads = [
        Read(dot.convert(pad_axis(left, -1, dot.depth)), order=row_major(left.rank), dense_axes=1, upcasts=True),
        Read.dense(pack_panels(right, tile)) if is_packed else Read(right),
        *map(Read, dot.zero_point_compensation(right)),
    ]
    return Plan(dot.label("matmul"), reads, build, 2 * depth * node.output.count)


def build_matmul(
    k: KernelBuilder,
    gemm: Gemm,
    a: Accessor,
    find_k_block: Callable[[Index, Size, Chunk], Pointer],
    store: Store,
) -> None:
    """`build_gemm`, for a left operand whose rows lie in memory."""
    row_shape = a.shape[len(gemm.batches) : -1]

    def locate_row(batch: Index, row: Size) -> Iterator[tuple[Size, Value]]:
        yield 0, a.pointer((*batch, *unflatten(row, row_shape), 0)).integer

    def finish(batch: Index, row: Size, column: Size, total: Value) -> None:
        store((*batch, *unflatten(row, row_shape), column), total)

    build_gemm(k, gemm, locate_row, find_k_block, finish, left=a.storage)


def pack_k_block(
    k: KernelBuilder, tile: RegisterTile, b: Accessor, batch: Index, columns: Chunk, steps: Chunk, capacity: Size
) -> Pointer:
    """Pack a K block of a panel of a run-time operand into scratch memory, which holds `capacity` steps."""
    packed = k.scratch(tile.dtype, capacity * tile.columns)

    def load(column: Size, step: Size) -> Value:
        row = k.let(steps.start + step, below=b.shape[-2])
        return b[*batch, row, k.let(columns.start + column, below=b.shape[-1])]

    def keep(column: Size, step: Size, value: Value) -> None:
        packed[step * tile.columns + column] = value

    # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
    with k.when(sizes.less(columns.count, tile.columns)):
        clear(k, packed, steps.count * tile.columns, tile.lanes)
    if innermost(b.order, b.shape) == len(batch) and tile.dtype.bits == 32:
        copy_transposed(k, columns.count, steps.count, load, keep)
    else:
        for step in k.loop(steps.count):
            for column in k.vectors(columns.count, lanes=tile.lanes):
                keep(column, step, load(column, step))
    return packed


#: Each split's partial sums go through memory, which this many steps make up for.
_MIN_SPLIT_STEPS = 1024


def plan_transposed_matmul(node: Node, target: Target) -> Plan | None:
    left, right = node.inputs
    order = (*range(left.rank - 2), left.rank - 1, left.rank - 2)
    if left.dtype is not FLOAT32 or left.rank != right.rank or right.is_constant or not left.node:
        return None
    # A right operand that is transposed too is a layer's weights, which other kernels read better.
    if (
        left.operator != ops.Transpose(order)
        or right.operator == left.operator
        or not _is_row_major(left.node.inputs[0])
    ):
        return None
    *batches, rows, columns = node.output.shape
    depth, tile = left.shape[-1], choose_tile(target, FLOAT32, columns)
    m_block, k_block = m_block_for(tile, max(guess(rows), 1)), k_block_for(tile)
    m_block = m_block if isinstance(rows, int) else max(m_block, 8 * tile.rows)
    units = (*batches, ceil_divide(rows, m_block), ceil_divide(columns, tile.columns))
    splits = KSplits.of(node.output.type, depth, _MIN_SPLIT_STEPS, sizes.product(units), len(batches) + 1)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, b: Accessor) -> None:
        store, sums = splits.store(k, epilogue), k.scratch(FLOAT32, m_block * tile.columns)
        indirection, offsets = k.scratch(INT64, k_block), k.scratch(INT64, m_block)
        addresses = indirection, offsets
        work = (splits.length // 4 + 1) * m_block * tile.columns
        for split, *batch, number, panel in parallel_for(k, (splits.count, *units), work):
            task_rows, task_columns = Chunk.of(number, m_block, rows), Chunk.of(panel, tile.columns, columns)
            task_steps = splits.chunk(split)
            clear(k, sums, task_rows.count * tile.columns)
            for row in k.loop(task_rows.count):
                offsets[row] = k.value(row)
            for chunk in blocks(k, task_steps.count, k_block):
                steps = Chunk(task_steps.start + chunk.start, chunk.count)
                packed = pack_k_block(k, tile, b, tuple(batch), task_columns, steps, k_block)
                for step in k.loop(steps.count):
                    first = k.let(task_rows.start, below=rows), k.let(steps.start + step, below=depth)
                    indirection[step] = a.pointer((*batch, *first)).integer
                add_outer_products(k, tile, task_rows.count, steps.count, addresses, packed, sums, tile.columns)
            for row in k.loop(task_rows.count):
                at = (*batch, k.let(task_rows.start + row, below=rows))
                for column in k.vectors(task_columns.count, lanes=tile.lanes):
                    store(split, at, task_columns.start + column, sums[row * tile.columns + column])

    reads = [Read(left, order=order, dense_axes=1), Read(right)]
    return Plan("matmul", reads, build, 2 * depth * node.output.count, splits.split_k)


def _is_row_major(tensor: Tensor) -> bool:
    """Whether it is sure to be row-major: an input is, and so is what another product has on its left."""
    while tensor.node and isinstance(tensor.operator, ops.Reshape):
        (tensor,) = tensor.node.inputs
    return tensor.node is None or (not tensor.is_constant and _is_left_operand(tensor))


def _is_left_operand(tensor: Tensor) -> bool:
    return any(
        _is_left_operand(reader.output)
        if isinstance(reader.operator, ops.Reshape)
        else isinstance(reader.operator, ops.MatMul) and reader.inputs[0] is tensor
        for reader in tensor.uses
    )

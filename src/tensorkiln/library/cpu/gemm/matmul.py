"""Matmul as a GEMM, whose right operand is packed at compile time if it is a weight, and by each task otherwise.

A transposed left operand, as in a linear layer's weight gradient, has a kernel of its own that reads it in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT8, INT16, INT64
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.gemm.blocking import Gemm
from tensorkiln.library.cpu.gemm.loops import as_multiplied, build_gemm
from tensorkiln.library.cpu.gemm.microkernels import MULTIPLY_ADD, choose_tile, microkernel_of
from tensorkiln.library.cpu.gemm.operands import RightOperand, Terms, label, left_operand
from tensorkiln.library.cpu.gemm.outer_products import add_outer_products, k_block_for, m_block_for
from tensorkiln.library.cpu.gemm.packing import pack_k_block, pack_panels
from tensorkiln.library.cpu.gemm.split_k import KSplits
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, Store, as_stored, row_major
from tensorkiln.sizes import Index, Size, ceil_divide, guess, unflatten
from tensorkiln.targets import Target

#: Each split's partial sums go through memory, which this many steps make up for.
_MIN_SPLIT_STEPS = 1024
#: A second dispatch costs next to nothing beside reading this many weights.
_MIN_SPLIT_WEIGHTS = 1 << 20
_NO_TERMS = Terms()


def plan_matmul(node: Node, target: Target) -> Plan | None:
    dtype, microkernel = node.output.dtype.computed, microkernel_of(node, target)
    if dtype.bits < 32:
        return None
    weights = RightOperand.of(node, as_stored(node.inputs[1]), microkernel, target)
    left, right, microkernel = left_operand(node.inputs[0], microkernel), weights.matrices, weights.microkernel
    *batches, depth, columns = right.shape
    tile = choose_tile(target, dtype, columns, microkernel)
    rows = sizes.product(left.shape[len(batches) : -1])
    is_packed = right.is_constant or microkernel.right is INT8
    gemm = Gemm(tile, tuple(batches), rows, columns, depth, packs=not is_packed, is_streamed=is_packed)
    pair_products = node.inputs[2:] if microkernel.adds_pair_products else []

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, b: Accessor, *terms: Accessor) -> None:
        store, own_pairs = epilogue(row_major(left.rank)), terms[len(weights.terms) :]

        def find_k_block(batch: Index, panel: Size, steps: Chunk) -> Pointer:
            if is_packed:
                return b.pointer((*batch, panel, steps.start, 0))
            capacity = as_multiplied(gemm, a.storage).k_block()[1]
            return pack_k_block(k, tile, b, batch, Chunk.of(panel, tile.columns, columns), steps, capacity)

        def finish(index: Index, total: Value) -> None:
            for pairs, at in zip(own_pairs, ((*index[:-1], 0), (0, index[-1])), strict=False):
                total -= pairs[at]
            store(index, total)

        build_matmul(k, gemm, a, find_k_block, finish, weights.bind(terms[: len(weights.terms)]))

    reads = [
        _by_rows(left),
        Read.dense(pack_panels(right, tile)) if is_packed else _by_columns(right),
        *weights.reads,
        *map(Read, pair_products),
    ]
    return Plan(label(microkernel, "matmul"), reads, build, 2 * depth * node.output.count)


def plan_split_matmul(node: Node, target: Target) -> Plan | None:
    """Split-K for a large weight that makes few tiles of a known number of rows. The splits are one GEMM's batches."""
    left, right = node.inputs
    if (
        not right.is_constant
        or right.rank != 2
        or not isinstance(left.count, int)
        or guess(right.count) < _MIN_SPLIT_WEIGHTS
    ):
        return None
    dtype, microkernel, (depth, columns) = node.output.dtype.computed, microkernel_of(node, target), right.shape
    if dtype is not FLOAT32:
        return None
    tile, rows = choose_tile(target, dtype, columns, microkernel), sizes.product(left.shape[:-1])
    tiles = ceil_divide(rows, tile.rows) * ceil_divide(columns, tile.columns)
    splits = KSplits.of(node.output.type, depth, _MIN_SPLIT_STEPS // 2, tiles, left.rank - 1)
    if splits.count == 1 or depth % splits.count:
        return None
    gemm = Gemm(tile, (splits.count,), rows, columns, splits.length)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, b: Accessor) -> None:
        store = splits.store(k, epilogue)

        def find_k_block(batch: Index, panel: Size, steps: Chunk) -> Pointer:
            return b.pointer((*batch, panel, steps.start, 0))

        build_matmul(k, gemm, a, find_k_block, lambda index, total: store(index[0], index[1:-1], index[-1], total))

    pieces = ops.reshape(left_operand(left, microkernel), (*left.shape[:-1], splits.count, splits.length))
    matrices = ops.reshape(as_stored(right), (splits.count, splits.length, columns))
    matrices = matrices if microkernel is MULTIPLY_ADD else ops.cast(matrices, microkernel.right)
    order = (*range(1, left.rank), 0, left.rank)
    reads = [_by_rows(ops.move_axis(pieces, -2, 0))._replace(order=order), Read.dense(pack_panels(matrices, tile))]
    return Plan(label(microkernel, "matmul"), reads, build, 2 * depth * node.output.count, splits.split_k)


def _by_columns(right: Tensor) -> Read:
    """The words of int16 are packed whole, so they must lie so."""
    return Read(right, order=(1, 0), dense_axes=1) if right.dtype is INT16 else Read(right)


def _by_rows(left: Tensor) -> Read:
    return Read(left, order=row_major(left.rank), dense_axes=1, upcasts=True)


def build_matmul(
    k: KernelBuilder,
    gemm: Gemm,
    a: Accessor,
    find_k_block: Callable[[Index, Size, Chunk], Pointer],
    store: Store,
    terms: Terms = _NO_TERMS,
) -> None:
    """`build_gemm`, for a left operand whose rows lie in memory."""
    row_shape = a.shape[len(gemm.batches) : -1]

    def locate_row(batch: Index, row: Size) -> Iterator[tuple[Size, Value]]:
        yield 0, a.pointer((*batch, *unflatten(row, row_shape), 0)).integer

    def finish(batch: Index, row: Size, column: Size, total: Value) -> None:
        store((*batch, *unflatten(row, row_shape), column), total)

    build_gemm(k, gemm, locate_row, find_k_block, finish, left=a.storage, terms=terms)


def plan_transposed_matmul(node: Node, target: Target) -> Plan | None:
    left, right = node.inputs
    order = (*range(left.rank - 2), left.rank - 1, left.rank - 2)
    if microkernel_of(node, target) is not MULTIPLY_ADD:
        return None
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

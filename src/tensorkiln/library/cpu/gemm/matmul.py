"""Matrix products, with weights that were packed at compile time or with two run-time operands.

A product whose left operand is transposed, as in the gradient of a linear layer's weights. It is read in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.gemm.loops import Gemm, multiply, pack_panels, pad_axis
from tensorkiln.library.cpu.gemm.microkernels import (
    Tile,
    add_outer_products,
    block_for,
    choose_tile,
    clear,
    dot_for,
    stretch_for,
)
from tensorkiln.library.cpu.gemm.split_k import Parts
from tensorkiln.library.cpu.partition import Span, blocks, share_out
from tensorkiln.library.cpu.transpose import copy_transposed
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, Store, as_stored, innermost, row_major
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
    product = Gemm(tile, tuple(batches), rows, columns, steps, packs=not is_packed, is_streamed=is_packed)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Source, b: Source, *shortfalls: Source) -> None:
        store = epilogue(row_major(left.rank))

        def find_stretch(batch: Index, panel: Size, steps: Span) -> Pointer:
            if is_packed:
                return b.pointer((*batch, panel, steps.start, 0))
            return pack_stretch(k, tile, b, batch, Span.of(panel, tile.columns, columns), steps, product.stretch()[1])

        def finish(index: Index, total: Value) -> None:
            store(index, sum((each[*index[: len(batches)], 0, index[-1]] for each in shortfalls), total))

        multiply_rows(k, product, a, find_stretch, finish)

    reads = [
        Read(dot.convert(pad_axis(left, -1, dot.depth)), order=row_major(left.rank), dense_axes=1, widens=True),
        Read.dense(pack_panels(right, tile)) if is_packed else Read(right),
        *map(Read, dot.shortfalls(right)),
    ]
    return Plan(dot.label("matmul"), reads, build, 2 * depth * node.output.count)


def multiply_rows(
    k: KernelBuilder,
    product: Gemm,
    a: Source,
    find_stretch: Callable[[Index, Size, Span], Pointer],
    store: Store,
) -> None:
    """`multiply`, for a left operand whose rows lie in memory."""
    row_shape = a.shape[len(product.batches) : -1]

    def locate_row(batch: Index, row: Size) -> Iterator[tuple[Size, Value]]:
        yield 0, a.pointer((*batch, *unflatten(row, row_shape), 0)).integer

    def finish(batch: Index, row: Size, column: Size, total: Value) -> None:
        store((*batch, *unflatten(row, row_shape), column), total)

    multiply(k, product, locate_row, find_stretch, finish, left=a.storage)


def pack_stretch(
    k: KernelBuilder, tile: Tile, b: Source, batch: Index, columns: Span, steps: Span, most: Size
) -> Pointer:
    """Copy a stretch of a panel of a run-time operand into scratch memory, which has room for `most` steps."""
    packed = k.scratch(tile.dtype, most * tile.columns)

    def load(column: Size, step: Size) -> Value:
        row = k.let(steps.start + step, below=b.shape[-2])
        return b[*batch, row, k.let(columns.start + column, below=b.shape[-1])]

    def keep(column: Size, step: Size, value: Value) -> None:
        packed[step * tile.columns + column] = value

    # Columns past the end are multiplied too, and stale bytes there could be denormals, which are slow.
    with k.when(sizes.less(columns.count, tile.columns)):
        for position in k.vectors(steps.count * tile.columns, lanes=tile.lanes):
            packed[position] = 0
    if innermost(b.order, b.shape) == len(batch) and tile.dtype.bits == 32:
        copy_transposed(k, columns.count, steps.count, load, keep)
    else:
        for step in k.loop(steps.count):
            for column in k.vectors(columns.count, lanes=tile.lanes):
                keep(column, step, load(column, step))
    return packed


#: Each part's sums go through memory, which this many steps make up for.
_FEWEST_PART_STEPS = 1024


def plan_transposed_matmul(node: Node, target: Target) -> Plan | None:
    left, right = node.inputs
    order = (*range(left.rank - 2), left.rank - 1, left.rank - 2)
    if left.dtype is not FLOAT32 or left.rank != right.rank or right.is_constant or not left.node:
        return None
    # A right operand that is transposed too is a layer's weights, which other kernels read better.
    if (
        left.operator != ops.Transpose(order)
        or right.operator == left.operator
        or not _lies_by_rows(left.node.inputs[0])
    ):
        return None
    *batches, rows, columns = node.output.shape
    depth, tile = left.shape[-1], choose_tile(target, FLOAT32, columns)
    block, stretch = block_for(tile, max(guess(rows), 1)), stretch_for(tile)
    block = block if isinstance(rows, int) else max(block, 8 * tile.rows)
    units = (*batches, ceil_divide(rows, block), ceil_divide(columns, tile.columns))
    parts = Parts.of(node.output.type, depth, _FEWEST_PART_STEPS, sizes.product(units), len(batches) + 1)

    def build(k: KernelBuilder, epilogue: Epilogue, a: Source, b: Source) -> None:
        store, sums = parts.store(k, epilogue), k.scratch(FLOAT32, block * tile.columns)
        table, offsets = k.scratch(INT64, stretch), k.scratch(INT64, block)
        work = (parts.length // 4 + 1) * block * tile.columns
        for part, *batch, number, panel in share_out(k, (parts.count, *units), work):
            own, across, span = Span.of(number, block, rows), Span.of(panel, tile.columns, columns), parts.span(part)
            clear(k, sums, own.count * tile.columns)
            for row in k.loop(own.count):
                offsets[row] = k.value(row)
            for piece in blocks(k, span.count, stretch):
                steps = Span(span.start + piece.start, piece.count)
                packed = pack_stretch(k, tile, b, tuple(batch), across, steps, stretch)
                for step in k.loop(steps.count):
                    first = k.let(own.start, below=rows), k.let(steps.start + step, below=depth)
                    table[step] = a.pointer((*batch, *first)).integer
                add_outer_products(k, tile, own.count, steps.count, (table, offsets), packed, sums, tile.columns)
            for row in k.loop(own.count):
                at = (*batch, k.let(own.start + row, below=rows))
                for column in k.vectors(across.count, lanes=tile.lanes):
                    store(part, at, across.start + column, sums[row * tile.columns + column])

    reads = [Read(left, order=order, dense_axes=1), Read(right)]
    return Plan("matmul", reads, build, 2 * depth * node.output.count, parts.split)


def _lies_by_rows(tensor: Tensor) -> bool:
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

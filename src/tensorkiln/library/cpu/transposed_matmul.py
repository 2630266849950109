"""A product whose left operand is transposed, as in the gradient of a linear layer's weights. It is read in place."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.matmul import pack_stretch
from tensorkiln.library.cpu.outer import add_outer_products, block_for, clear, stretch_for
from tensorkiln.library.cpu.parts import Parts
from tensorkiln.library.cpu.tiles import choose_tile
from tensorkiln.library.cpu.work import Span, blocks, share_out
from tensorkiln.library.plan import Epilogue, Plan, Read, Source
from tensorkiln.sizes import ceil_divide, guess
from tensorkiln.targets import Target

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

"""Matrix products, with weights that were packed at compile time or with two run-time operands."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln import ops, sizes
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.product import Product, multiply, pack_panels
from tensorkiln.library.cpu.tiles import choose_tile
from tensorkiln.library.cpu.transposing import copy_transposed
from tensorkiln.library.cpu.work import Span
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, innermost, row_major
from tensorkiln.sizes import Index, Size, unflatten
from tensorkiln.targets import Target


def plan_matmul(node: Node, target: Target) -> Plan | None:
    left, right = node.inputs
    dtype = left.dtype.computed
    if dtype.bits < 32:
        return None
    *batches, depth, columns = right.shape
    row_shape = left.shape[len(batches) : -1]
    tile = choose_tile(target, dtype, columns)
    product = Product(tile, tuple(batches), sizes.product(row_shape), columns, depth)
    is_packed = right.is_constant

    def build(k: KernelBuilder, epilogue: Epilogue, a: Source, b: Source) -> None:
        store = epilogue(row_major(left.rank))

        def locate_row(batch: Index, row: Size) -> Iterator[tuple[Size, Value]]:
            yield 0, a.pointer((*batch, *unflatten(row, row_shape), 0)).integer

        def find_stretch(batch: Index, panel: Size, steps: Span) -> Pointer:
            return (
                b.pointer((*batch, panel, steps.start, 0)) if is_packed else _pack(k, product, b, batch, panel, steps)
            )

        multiply(
            k,
            product,
            locate_row,
            find_stretch,
            lambda batch, row, column, total: store((*batch, *unflatten(row, row_shape), column), total),
            is_streamed=is_packed,
        )

    reads = [
        Read(ops.cast(left, dtype), order=row_major(left.rank), dense_axes=1),
        Read.dense(pack_panels(right, tile)) if is_packed else Read(right),
    ]
    return Plan("matmul", reads, build, 2 * depth * node.output.count)


def _pack(k: KernelBuilder, product: Product, b: Source, batch: Index, panel: Size, steps: Span) -> Pointer:
    """Copy a stretch of a panel of a run-time operand into scratch memory."""
    tile = product.tile
    columns = Span.of(panel, tile.columns, product.columns)
    packed = k.scratch(tile.dtype, product.stretch()[1] * tile.columns)

    def load(column: Size, step: Size) -> Value:
        row = k.let(steps.start + step, below=product.depth)
        return b[*batch, row, k.let(columns.start + column, below=product.columns)]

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

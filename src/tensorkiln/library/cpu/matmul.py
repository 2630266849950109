"""Matrix products, with weights that were packed at compile time or with two run-time operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorkiln import sizes
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.dots import dot_for
from tensorkiln.library.cpu.product import Product, multiply, pack_panels, pad_axis
from tensorkiln.library.cpu.tiles import Tile, choose_tile
from tensorkiln.library.cpu.transposing import copy_transposed
from tensorkiln.library.cpu.work import Span
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, Store, as_stored, innermost, row_major
from tensorkiln.sizes import Index, Size, unflatten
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
    product = Product(tile, tuple(batches), rows, columns, steps, packs=not is_packed, is_streamed=is_packed)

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
    product: Product,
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

"""A few rows times a matrix that is an input, such as a live weight of PyTorch's, read where it lies.

Packing it would cost as much as the product. An `[out, in]` matrix is read by dot products along its rows, and an
`[in, out]` one in strips of neighbouring columns. Either way each element is fetched once, ahead of its use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Pointer, Value, multiply_add, shuffle
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, Tile, choose_tile
from tensorkiln.library.cpu.partition import Span, blocks, share_out
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, row_major
from tensorkiln.sizes import Size, ceil_divide, guess, minimum, unflatten
from tensorkiln.targets import Target

#: With more rows than this, packing pays.
_MOST_ROWS = 32
#: The columns whose dot products are taken together.
_DOT_COLUMNS = 4
#: A strip is long enough for memory to stream it, and is walked in stretches of so many of the matrix's rows.
_STRIP_BYTES = 1536
_STRETCH = 16

#: `(k, b, table, rows, columns, sums)`: multiply that many rows, whose addresses are in the table, by those columns.
Multiply = Callable[[KernelBuilder, Source, Pointer, Size, Span, Pointer], None]


def plan_gemv(node: Node, target: Target) -> Plan | None:
    left, right = node.inputs
    rows, adjacent = sizes.product(left.shape[:-1]), _adjacent_axis(right)
    if right.rank != 2 or adjacent is None or right.dtype.computed is not FLOAT32 or guess(rows) > _MOST_ROWS:
        return None
    depth, columns = right.shape
    if not isinstance(depth, int) or not isinstance(columns, int) or not depth * columns:
        return None
    tile = choose_tile(target, FLOAT32, columns)
    if adjacent == 0 and depth % tile.lanes == 0:
        width, multiply = tile.lanes, _by_dots(depth, columns)
    elif adjacent == 1 and columns % tile.columns == 0:
        panels = columns // tile.columns
        strips = sizes.round_up(ceil_divide(columns * right.dtype.itemsize, _STRIP_BYTES), 2)
        width = guess(ceil_divide(panels, strips)) * tile.columns
        multiply = _by_strips(tile, depth, width)
    else:
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, a: Source, b: Source) -> None:
        store, row_shape = epilogue(row_major(left.rank)), a.shape[:-1]
        table, sums = k.scratch(INT64, _MOST_ROWS), k.scratch(FLOAT32, _MOST_ROWS * width)
        units = (ceil_divide(rows, _MOST_ROWS), ceil_divide(columns, width))
        for row_block, strip in share_out(k, units, depth * width):
            block, span = Span.of(row_block, _MOST_ROWS, rows), Span.of(strip, width, columns)
            for row in k.loop(block.count):
                table[row] = a.pointer((*unflatten(k.let(block.start + row, below=rows), row_shape), 0)).integer
            multiply(k, b, table, block.count, span, sums)
            for row in k.loop(block.count):
                index = unflatten(k.let(block.start + row, below=rows), row_shape)
                for column in k.vectors(span.count, lanes=tile.lanes):
                    store((*index, k.let(span.start + column, below=columns)), sums[row * width + column])

    reads = [
        Read(ops.cast(left, FLOAT32), order=row_major(left.rank), dense_axes=1),
        Read(right, order=(1 - adjacent, adjacent), dense_axes=1, widens=True),
    ]
    return Plan("matmul in place", reads, build, 2 * depth * node.output.count)


def _adjacent_axis(matrix: Tensor) -> int | None:
    """Along which axis its elements are neighbours, if it is a part of an input."""
    if matrix.node is None:
        return matrix.rank - 1
    operator = matrix.node.operator
    if isinstance(operator, ops.Transpose) or (isinstance(operator, ops.Slice) and set(operator.steps) == {1}):
        axis = _adjacent_axis(matrix.node.inputs[0])
        return operator.axes.index(axis) if axis is not None and isinstance(operator, ops.Transpose) else axis
    return None


def _by_dots(depth: int, columns: int) -> Multiply:
    def multiply(k: KernelBuilder, b: Source, table: Pointer, rows: Size, span: Span, sums: Pointer) -> None:
        height = _dot_rows(k.target)
        for group in blocks(k, span.count, _DOT_COLUMNS):
            first = span.start + group.start
            # Past the last column, that one is multiplied again.
            starts = [b.pointer((0, minimum(first + n, columns - 1))) for n in range(_DOT_COLUMNS)]
            upcoming = b.pointer((0, minimum(first + 2 * _DOT_COLUMNS, columns - 1)))
            pace = ceil_divide(_DOT_COLUMNS * k.width, ceil_divide(rows, height))
            for part in blocks(k, rows, height):
                results = sums + (part.start * k.width + group.start)
                ahead = upcoming + part.start // height * pace * (depth // k.width)
                routine = _dot_routine(k.target, upcoming.dtype)
                k.call(routine, part.count, depth // k.width, pace, table + part.start, results, ahead, *starts)

    return multiply


def _dot_rows(target: Target) -> int:
    """All their sums fit one vector, and with their operands the registers."""
    return target.vector_bytes // FLOAT32.itemsize // _DOT_COLUMNS


@cache
def _dot_routine(target: Target, dtype: DType) -> Function:
    """The dot products of a few rows with `_DOT_COLUMNS` columns, each `vectors` long, into rows of one vector.

    Meanwhile `pace` elements from `ahead` on are brought into the cache for each vector.
    """
    k = Builder(target, f"dots_{dtype}")
    rows, vectors, pace = (k.size(k.parameter()) for _ in range(3))
    dtypes = (INT64, FLOAT32, *[dtype] * (1 + _DOT_COLUMNS))
    table, results, ahead, *columns = (k.pointer(k.parameter(ADDRESS), each) for each in dtypes)
    lanes = k.width
    lines = ceil_divide(_DOT_COLUMNS * lanes * dtype.itemsize, CACHE_LINE)
    for height in range(_dot_rows(target), 0, -1):
        with k.when(k.value(rows).equals(height)), k.confined():
            sources = [k.pointer(table[row], FLOAT32) for row in range(height)]
            sums = [[k.variable(0, FLOAT32, lanes=lanes) for _ in columns] for _ in sources]
            for vector in k.loop(vectors):
                for line in range(guess(lines)):
                    ahead.prefetch(vector * pace + line * (pace // lines), level=2)
                weights = [column.load(vector * lanes, lanes) for column in columns]
                for source, row_sums in zip(sources, sums, strict=True):
                    elements = source.load(vector * lanes, lanes)
                    for total, weight in zip(row_sums, weights, strict=True):
                        total.set(multiply_add(elements, weight, total.get()))
            totals = _sum_lanes([total.get() for row_sums in sums for total in row_sums])
            for row in range(height):
                start = row * _DOT_COLUMNS
                results.store(row * lanes, shuffle(totals, totals, range(start, start + _DOT_COLUMNS)))
            k.leave()
    return k.function


def _sum_lanes(vectors: Sequence[Value]) -> Value:
    """A vector that starts with the sum of each. There are no more of them than lanes."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(a, b, range(0, 2 * lanes, 2)) + shuffle(a, b, range(1, 2 * lanes, 2)) for a, b in pairs]
    return vectors[0]


def _by_strips(tile: Tile, depth: int, width: int) -> Multiply:
    def multiply(k: KernelBuilder, b: Source, table: Pointer, rows: Size, span: Span, sums: Pointer) -> None:
        for position in k.vectors(rows * width, lanes=tile.lanes):
            sums[position] = 0
        corner = b.pointer((0, 0))
        stride = (b.pointer((min(1, depth - 1), 0)).integer - corner.integer) / corner.dtype.itemsize
        for steps in blocks(k, depth, _STRETCH):
            for panel in blocks(k, span.count, tile.columns):
                weights = b.pointer((steps.start, span.start + panel.start))
                for part in blocks(k, rows, tile.rows):
                    numbers = (part.count, steps.start, steps.count, stride, width)
                    results = sums + (part.start * width + panel.start)
                    k.call(_strip_routine(k.target, tile, corner.dtype), *numbers, table + part.start, weights, results)

    return multiply


@cache
def _strip_routine(target: Target, tile: Tile, dtype: DType) -> Function:
    """Add `depth` steps from `skip` on to a tile of sums, whose rows are `width` apart, and fetch the next stretch."""
    k = Builder(target, f"strip_{tile.rows}x{tile.columns}_{dtype}")
    rows, skip, depth, stride, width = (k.size(k.parameter()) for _ in range(5))
    table, weights, results = (k.pointer(k.parameter(ADDRESS), each) for each in (INT64, dtype, FLOAT32))

    def multiply(part: Tile) -> None:
        sums = part.zeros(k)
        for row, vector in part.cells():
            sums[row][vector].set(results.load(row * width + vector * tile.lanes, tile.lanes))
        sources = [k.pointer(table[row], FLOAT32) + skip for row in range(part.rows)]
        for step in k.loop(depth):
            line = weights + step * stride
            for column in range(0, tile.columns, CACHE_LINE // dtype.itemsize):
                line.prefetch(_STRETCH * stride + column, level=2)
            part.step(sums, lambda row: sources[row][step], lambda v: line.load(v * tile.lanes, tile.lanes))
        for row, vector in part.cells():
            results.store(row * width + vector * tile.lanes, sums[row][vector].get())

    for height in range(tile.rows, 0, -1):
        with k.when(k.value(rows).equals(height)), k.confined():
            multiply(replace(tile, rows=height))
            k.leave()
    return k.function

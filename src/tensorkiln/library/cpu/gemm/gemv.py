"""GEMV and skinny GEMM: a few rows times a matrix that is an input, such as a live weight of PyTorch's, read in place.

Packing the matrix would cost as much as the product. An `[out, in]` matrix is read by dot products along its rows, and
an `[in, out]` one in strips of neighbouring columns. Either way each element is loaded once, and prefetched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import ADDRESS, Builder, Function, KernelBuilder, Pointer, Value, Variable, multiply_add, shuffle
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile, choose_tile, each_height
from tensorkiln.library.cpu.partition import Chunk, blocks, clear, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.sizes import Size, ceil_divide, guess, minimum, unflatten
from tensorkiln.targets import Target

#: With more rows than this, packing pays.
MAX_ROWS = 32
#: The columns whose dot products are taken together.
_DOT_COLUMNS = 4
#: A strip is wide enough for memory to stream it, and is read in K blocks of so many of the matrix's rows.
_STRIP_BYTES = 1536
_K_BLOCK = 16

#: `(k, b, indirection, rows, columns, sums)`: multiply the rows at that many addresses by those columns.
Multiply = Callable[[KernelBuilder, Accessor, Pointer, Size, Chunk, Pointer], None]


def plan_gemv(node: Node, target: Target) -> Plan | None:
    left, right = node.inputs
    rows, contiguous = sizes.product(left.shape[:-1]), contiguous_axis(right)
    if right.rank != 2 or contiguous is None or right.dtype.computed is not FLOAT32 or guess(rows) > MAX_ROWS:
        return None
    depth, columns = right.shape
    if not isinstance(depth, int) or not isinstance(columns, int) or not depth * columns:
        return None
    tile = choose_tile(target, FLOAT32, columns)
    if contiguous == 0 and depth >= tile.lanes:
        width, multiply = tile.lanes, _by_dots(depth, columns)
    elif contiguous == 1 and columns % tile.columns == 0:
        panels = columns // tile.columns
        strips = sizes.round_up(ceil_divide(columns * right.dtype.itemsize, _STRIP_BYTES), 2)
        width = guess(ceil_divide(panels, strips)) * tile.columns
        multiply = _by_strips(tile, depth, width)
    else:
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, a: Accessor, b: Accessor) -> None:
        store, row_shape = epilogue(row_major(left.rank)), a.shape[:-1]
        indirection, sums = k.scratch(INT64, MAX_ROWS), k.scratch(FLOAT32, MAX_ROWS * width)
        units = (ceil_divide(rows, MAX_ROWS), ceil_divide(columns, width))
        for row_block, strip in parallel_for(k, units, depth * width):
            block, chunk = Chunk.of(row_block, MAX_ROWS, rows), Chunk.of(strip, width, columns)
            for row in k.loop(block.count):
                indirection[row] = a.pointer((*unflatten(k.let(block.start + row, below=rows), row_shape), 0)).integer
            multiply(k, b, indirection, block.count, chunk, sums)
            for row in k.loop(block.count):
                index = unflatten(k.let(block.start + row, below=rows), row_shape)
                for column in k.vectors(chunk.count, lanes=tile.lanes):
                    store((*index, k.let(chunk.start + column, below=columns)), sums[row * width + column])

    reads = [
        Read(ops.cast(left, FLOAT32), order=row_major(left.rank), dense_axes=1),
        Read(right, order=(1 - contiguous, contiguous), dense_axes=1, upcasts=True),
    ]
    return Plan("gemv", reads, build, 2 * depth * node.output.count)


def contiguous_axis(matrix: Tensor) -> int | None:
    """Along which axis its elements are neighbours, if it is a part of an input."""
    if matrix.node is None:
        return matrix.rank - 1
    operator = matrix.node.operator
    if isinstance(operator, ops.Transpose) or (isinstance(operator, ops.Slice) and set(operator.steps) == {1}):
        axis = contiguous_axis(matrix.node.inputs[0])
        return operator.axes.index(axis) if axis is not None and isinstance(operator, ops.Transpose) else axis
    return None


def _by_dots(depth: int, columns: int) -> Multiply:
    def multiply(k: KernelBuilder, b: Accessor, indirection: Pointer, rows: Size, chunk: Chunk, sums: Pointer) -> None:
        height = _dot_rows(k.target)
        for group in blocks(k, chunk.count, _DOT_COLUMNS):
            first = chunk.start + group.start
            # Past the last column, that one is multiplied again.
            starts = [b.pointer((0, minimum(first + n, columns - 1))) for n in range(_DOT_COLUMNS)]
            upcoming = b.pointer((0, minimum(first + 2 * _DOT_COLUMNS, columns - 1)))
            prefetch_step = ceil_divide(_DOT_COLUMNS * k.width, ceil_divide(rows, height))
            for tile_rows in blocks(k, rows, height):
                results = sums + (tile_rows.start * k.width + group.start)
                prefetch_from = upcoming + tile_rows.start // height * prefetch_step * (depth // k.width)
                function = _dot_microkernel(k.target, upcoming.dtype, depth % k.width)
                scalars = (tile_rows.count, depth // k.width, prefetch_step)
                k.call(function, *scalars, indirection + tile_rows.start, results, prefetch_from, *starts)

    return multiply


def _dot_rows(target: Target) -> int:
    """All their sums fit one vector, and with their operands the registers."""
    return target.vector_bytes // FLOAT32.itemsize // _DOT_COLUMNS


@cache
def _dot_microkernel(target: Target, dtype: DType, tail: int) -> Function:
    """The dot products of a few rows with `_DOT_COLUMNS` columns, into rows of one vector.

    Each has `vectors` whole vectors, and `tail` more elements. Meanwhile `prefetch_step` elements from `prefetch_from`
    on are prefetched for each vector.
    """
    k = Builder(target, f"dots_{dtype}_{tail}")
    rows, vectors, prefetch_step = (k.size(k.parameter()) for _ in range(3))
    dtypes = (INT64, FLOAT32, *[dtype] * (1 + _DOT_COLUMNS))
    indirection, results, prefetch_from, *columns = (k.pointer(k.parameter(ADDRESS), each) for each in dtypes)
    lanes = k.width
    lines = ceil_divide(_DOT_COLUMNS * lanes * dtype.itemsize, CACHE_LINE)
    for height in each_height(k, rows, _dot_rows(target)):
        sources = [k.pointer(indirection[row], FLOAT32) for row in range(height)]
        sums = [[k.variable(0, FLOAT32, lanes=lanes) for _ in columns] for _ in sources]
        for vector in k.loop(vectors):
            for line in range(guess(lines)):
                prefetch_from.prefetch(vector * prefetch_step + line * (prefetch_step // lines), level=2)
            _add_products(sums, [x.load(vector * lanes, lanes) for x in (*sources, *columns)])
        if tail:
            with k.vector(lanes, active=tail) as lane:
                _add_products(sums, [x[vectors * lanes + lane] for x in (*sources, *columns)])
        totals = _sum_lanes([total.get() for row_sums in sums for total in row_sums])
        for row in range(height):
            start = row * _DOT_COLUMNS
            results.store(row * lanes, shuffle(totals, totals, range(start, start + _DOT_COLUMNS)))
    return k.function


def _sum_lanes(vectors: Sequence[Value]) -> Value:
    """A vector that starts with the sum of each. There are no more of them than lanes."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(a, b, range(0, 2 * lanes, 2)) + shuffle(a, b, range(1, 2 * lanes, 2)) for a, b in pairs]
    return vectors[0]


def _add_products(sums: Sequence[Sequence[Variable]], loaded: Sequence[Value]) -> None:
    """`loaded` has a vector of each row, and then one of each column."""
    for elements, row_sums in zip(loaded, sums, strict=False):
        for total, weight in zip(row_sums, loaded[len(sums) :], strict=True):
            total.set(multiply_add(elements, weight, total.get()))


def _by_strips(tile: RegisterTile, depth: int, width: int) -> Multiply:
    def multiply(k: KernelBuilder, b: Accessor, indirection: Pointer, rows: Size, chunk: Chunk, sums: Pointer) -> None:
        clear(k, sums, rows * width)
        corner = b.pointer((0, 0))
        stride = (b.pointer((min(1, depth - 1), 0)).integer - corner.integer) / corner.dtype.itemsize
        function = _strip_microkernel(k.target, tile, corner.dtype)
        for steps in blocks(k, depth, _K_BLOCK):
            for panel in blocks(k, chunk.count, tile.columns):
                weights = b.pointer((steps.start, chunk.start + panel.start))
                for tile_rows in blocks(k, rows, tile.rows):
                    scalars = (tile_rows.count, steps.start, steps.count, stride, width)
                    results = sums + (tile_rows.start * width + panel.start)
                    k.call(function, *scalars, indirection + tile_rows.start, weights, results)

    return multiply


@cache
def _strip_microkernel(target: Target, tile: RegisterTile, dtype: DType) -> Function:
    """Add `depth` steps from `skip` on to a tile of sums with rows `width` apart, prefetching the next K block."""
    k = Builder(target, f"strip_{tile.rows}x{tile.columns}_{dtype}")
    rows, skip, depth, stride, width = (k.size(k.parameter()) for _ in range(5))
    indirection, weights, results = (k.pointer(k.parameter(ADDRESS), each) for each in (INT64, dtype, FLOAT32))

    for height in each_height(k, rows, tile.rows):
        subtile = replace(tile, rows=height)
        sums = subtile.zeros(k)
        subtile.load(sums, results, width)
        sources = [k.pointer(indirection[row], FLOAT32) + skip for row in range(subtile.rows)]
        for step in k.loop(depth):
            line = weights + step * stride
            for column in range(0, tile.columns, CACHE_LINE // dtype.itemsize):
                line.prefetch(_K_BLOCK * stride + column, level=2)
            subtile.step(sums, lambda row: sources[row][step], lambda v: line.load(v * tile.lanes, tile.lanes))
        subtile.store(sums, results, width)
    return k.function

"""The loops around the register tile, which matmul and conv share.

The right operand is cut into panels of `tile.columns` columns, each contiguous. The left one is read where it lies,
through a small table of addresses, so a convolution needs no im2col buffer: its rows are pixels, and each tap of its
window is one more stretch of the depth. A task is one band of panels times one block of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT16, HALVES, INT64, UINT8, DType
from tensorkiln.graph import Tensor
from tensorkiln.kernel import THREADS, Function, KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, Tile, microkernel
from tensorkiln.library.cpu.partition import Span, blocks, share_out
from tensorkiln.sizes import (
    Index,
    Shape,
    Size,
    ceil_divide,
    clamp,
    differs,
    equals,
    guess,
    less,
    maximum,
    round_up,
    select,
)
from tensorkiln.targets import Target

#: A stretch of a panel is used by every tile of a block of rows, while the next stretch is fetched. Long stretches
#: spare calls of the tile; but nobody fetches the first, so with few rows to hide that, they are short.
_STRETCH_BYTES = 128 * 1024
_SHORT_STRETCH_BYTES = 32 * 1024
_MOST_BLOCK_ROWS = 144
_MOST_BAND_COLUMNS = 256
#: A panel that is fetched for fewer rows than this keeps the core waiting.
_FEWEST_BLOCK_ROWS = 48
_TASKS_FOR_A_THREAD = 4
#: Memory feeds a core faster from several places at once than from one.
_STREAMS = 3
#: How many multiply-adds of a tile take as long as one operation of ordinary code.
_TILE_SPEEDUP = 4


@dataclass(frozen=True)
class Gemm:
    """For each index of `batches`, `rows` by `taps * depth` times `taps * depth` by `columns`.

    The depth counts the steps of the tile, each of which takes several elements if they are narrow integers.
    """

    tile: Tile
    batches: Shape
    rows: Size
    columns: Size
    depth: Size
    taps: int = 1
    #: Whether each task packs its own panel, which is a cost to spread over more rows.
    packs: bool = False
    #: Whether the panels are read where they lie, one after another in memory.
    is_streamed: bool = True

    @property
    def panels(self) -> Size:
        return ceil_divide(self.columns, self.tile.columns)

    @property
    def is_narrow(self) -> bool:
        """Whether a vector is less than a line of the cache, as on all but AVX-512."""
        return self.tile.lanes * self.tile.dtype.itemsize < CACHE_LINE

    def reads_streams(self) -> Size:
        """Whether one row reads long panels in several streams. More rows, or shorter panels, do better to prefetch."""
        is_long = guess(self.depth) > self._stretch_within(_SHORT_STRETCH_BYTES)[1]
        return equals(self.rows, 1) if self.is_streamed and self.is_narrow and is_long and self.taps == 1 else 0

    def stretch(self) -> tuple[Size, Size]:
        """How many taps, and how much of the depth of each, one call of the tile takes."""
        has_few_rows = less(self.rows, _FEWEST_BLOCK_ROWS) - self.reads_streams()
        short, long = self._stretch_within(_SHORT_STRETCH_BYTES), self._stretch_within(_STRETCH_BYTES)
        return select(has_few_rows, short[0], long[0]), select(has_few_rows, short[1], long[1])

    def _stretch_within(self, room: int) -> tuple[int, int]:
        most = room // (self.tile.columns * self.tile.dtype.itemsize)
        if not isinstance(self.depth, int):
            return 1, most
        if self.depth > most:
            return 1, guess(round_up(ceil_divide(self.depth, ceil_divide(self.depth, most)), 4))
        fitting = (taps for taps in range(self.taps, 0, -1) if self.taps % taps == 0 and taps * self.depth <= most)
        return next(fitting), max(self.depth, 1)

    def band(self) -> Size:
        """How many panels a task takes. Narrow ones that fit one stretch share each row, and store it in one run."""
        if not (self.is_streamed and self.is_narrow and isinstance(self.depth, int)):
            return 1
        column_bytes = max(self.taps * self.depth, 1) * self.tile.dtype.itemsize
        most = min(_STRETCH_BYTES // column_bytes, _MOST_BAND_COLUMNS) // self.tile.columns
        if most < 2 or guess(self.panels) < 2:
            return 1
        count = maximum(self._parts_wanted(self.rows // _FEWEST_BLOCK_ROWS), ceil_divide(self.panels, most), 1)
        return select(less(self.rows, _FEWEST_BLOCK_ROWS), 1, clamp(ceil_divide(self.panels, count), 1, most))

    def _parts_wanted(self, others: Size) -> Size:
        """Into how many one axis must be cut to leave every thread a few tasks, if the other is cut into so many."""
        return ceil_divide(_TASKS_FOR_A_THREAD * THREADS.size, maximum(others * sizes.product(self.batches), 1))

    def block_rows(self, band: Size) -> Size:
        """As many as leave every thread a few tasks, spread evenly over the blocks."""
        wanted = self._parts_wanted(ceil_divide(self.panels, band))
        most = 2 * _MOST_BLOCK_ROWS if self.packs else _MOST_BLOCK_ROWS
        count = maximum(clamp(wanted, 1, self.rows // _FEWEST_BLOCK_ROWS), ceil_divide(self.rows, most), 1)
        return maximum(round_up(ceil_divide(self.rows, count), self.tile.rows), self.tile.rows)


def pack_panels(matrices: Tensor, tile: Tile) -> Tensor:
    """`[..., depth, columns]` as `[..., panels, steps, what a step reads]`. Weights are packed at compile time."""
    *batch, depth, columns = matrices.shape
    word = tile.dot.depth
    steps, panels = ceil_divide(depth, word), ceil_divide(columns, tile.columns)
    padded = pad_axis(pad_axis(matrices, -1, tile.columns), -2, word)
    words = ops.move_axis(ops.reshape(padded, (*batch, steps, word, panels, tile.columns)), -3, -1)
    return ops.reshape(ops.move_axis(words, -3, -4), (*batch, panels, steps, tile.columns * word))


def pad_axis(x: Tensor, axis: int, multiple: int) -> Tensor:
    """With zeros at the end of an axis, up to a multiple."""
    zeros = (0,) * x.rank
    return ops.pad(x, zeros, ops.with_axis(zeros, axis, -x.shape[axis] % multiple))


def multiply(
    k: KernelBuilder,
    product: Gemm,
    locate_row: Callable[[Index, Size], Iterator[tuple[Size, Value]]],
    find_stretch: Callable[[Index, Size, Span], Pointer],
    store: Callable[[Index, Size, Size, Value], None],
    *,
    left: DType,
) -> None:
    """Build the whole kernel.

    locate_row(batch, row)              gives each tap, with the address where the row's elements for it start
    find_stretch(batch, panel, steps)   gives those rows of a panel
    store(batch, row, column, sum)      takes the results
    left                                is the type in which the rows are stored
    """
    tile, rows, taps, depth = product.tile, product.rows, product.taps, product.depth
    band = product.band()
    block_rows = product.block_rows(band)
    stretch_taps, stretch_depth = product.stretch()
    tap_groups, depth_blocks = taps // stretch_taps, maximum(ceil_divide(depth, stretch_depth), 1)
    # Sums wait for the next stretch in a place of their own. With only one, every tile reuses the same.
    has_several = differs(tap_groups + depth_blocks, 2)
    table = k.scratch(INT64, block_rows * taps)
    sums = k.scratch(tile.dtype, select(has_several, block_rows, band * tile.rows) * tile.columns)

    def store_tiles(batch: Index, first: Size, count: Size, panels: Span, results: Pointer) -> None:
        for row in k.loop(count):
            at = k.let(first + row, below=rows)
            for panel in k.loop(panels.count):
                columns = Span.of(k.let(panels.start + panel, below=product.panels), tile.columns, product.columns)
                for column in k.vectors(columns.count, lanes=tile.lanes):
                    total = results[(panel * tile.rows + row) * tile.columns + column]
                    store(batch, at, k.let(columns.start + column, below=product.columns), total)

    for batch, block, panels in _units(k, product, block_rows, band):
        for part in blocks(k, block.count, tile.rows):
            for row in k.loop(part.count):
                for tap, address in locate_row(batch, k.let(block.start + part.start + row, below=rows)):
                    table[part.start * taps + tap * tile.rows + row] = address

        for tap_group, depth_block in k.loops((tap_groups, depth_blocks)):
            first_tap, steps = tap_group * stretch_taps, Span.of(depth_block, stretch_depth, depth)
            length = stretch_taps * steps.count
            stretch = tile.dot.words(find_stretch(batch, panels.start, Span(first_tap * depth + steps.start, length)))
            following = (stretch + panels.count * length * tile.columns).as_type(UINT8)
            # Each tile fetches its share of the next stretch, so memory is kept busy at an even pace.
            step_bytes = tile.columns * stretch.dtype.itemsize
            pace = ceil_divide(step_bytes, ceil_divide(block.count, tile.rows)) if product.is_streamed else 0
            resumes = differs(tap_group + depth_block, 0)
            is_last = equals(tap_group + depth_block, tap_groups + depth_blocks - 2)
            ways = _ways_to_read(k, product, stretch, block.count, panels.count * length, band)

            for part in blocks(k, block.count, tile.rows):
                results = sums + has_several * part.start * tile.columns
                addresses, skip = table + (part.start * taps + first_tap * tile.rows), steps.start
                if left in HALVES:
                    addresses, skip = _widen_rows(k, product, addresses, left, part.count, steps), 0
                numbers = (part.count, stretch_taps, skip, steps.count, resumes, pace)
                for panel in k.loop(panels.count):
                    own = results + panel * tile.rows * tile.columns
                    ahead = following + (panel * step_bytes + part.start // tile.rows * pace) * length
                    for condition, routine, weights in ways:
                        with nullcontext() if condition == 1 else k.when(condition):
                            k.call(routine, *numbers, addresses, weights + panel * length * tile.columns, own, ahead)
                with k.when(is_last):
                    store_tiles(batch, block.start + part.start, part.count, panels, results)


def _ways_to_read(
    k: KernelBuilder, product: Gemm, stretch: Pointer, rows: Size, steps: Size, band: Size
) -> list[tuple[Size, Function, Pointer]]:
    """Conditions, of which one holds, each with the routine to call and the copy of the stretch to give it."""
    tile, in_streams = product.tile, product.reads_streams()
    is_shared: Size = 0
    ways: list[tuple[Size, Function, Pointer]] = []
    if stretch.dtype in HALVES and (is_shared := less(_most_widening_rows(k.target, tile, stretch.dtype), rows)) != 0:
        widened = k.scratch(tile.dtype, band * sizes.product(product.stretch()) * tile.columns)
        for position in k.loop(is_shared * steps * tile.vectors):
            widened.store(position * tile.lanes, stretch.load(position * tile.lanes, tile.lanes))
        ways.append((is_shared, microkernel(k.target, tile, tile.dtype), widened))
    if in_streams != 0:
        ways.append((in_streams, microkernel(k.target, replace(tile, rows=1), stretch.dtype, _STREAMS), stretch))
    if (otherwise := 1 - is_shared - in_streams) != 0:
        ways.append((otherwise, microkernel(k.target, tile, stretch.dtype), stretch))
    return ways


def _most_widening_rows(target: Target, tile: Tile, dtype: DType) -> int:
    """Up to so many rows, each tile widens 16-bit weights as it loads them. More share a widened copy."""
    is_cheap = target.has_f16_conversion if dtype is FLOAT16 else target.vector_registers >= 32
    return 2 * tile.rows if is_cheap else tile.rows - 1


def _widen_rows(k: KernelBuilder, product: Gemm, table: Pointer, dtype: DType, rows: Size, steps: Span) -> Pointer:
    """Copy what one call of the tile reads, since only fp32 can be broadcast from memory. Gives the copy's table."""
    tile, (taps, depth) = product.tile, product.stretch()
    # An odd line more for each row keeps them from falling into one set of the cache.
    stride = round_up(depth, 2 * tile.lanes) + tile.lanes
    widened, addresses = k.scratch(tile.dtype, taps * tile.rows * stride), k.scratch(INT64, taps * tile.rows)
    for tap, row in k.loops((taps, rows)):
        place = tap * tile.rows + row
        source, copy = k.pointer(table[place], dtype) + steps.start, widened + place * stride
        addresses[place] = copy.integer
        for step in k.vectors(steps.count):
            copy[step] = source[step]
    return addresses


def _units(k: KernelBuilder, product: Gemm, block_rows: Size, band: Size) -> Iterator[tuple[Index, Span, Span]]:
    """This task's batches, blocks of rows and bands of panels. Threads split the larger operand and share the other."""
    row_blocks, bands = ceil_divide(product.rows, block_rows), ceil_divide(product.panels, band)
    work = block_rows * band * product.tile.columns * (product.taps * product.depth // _TILE_SPEEDUP + 1)
    # What is likely to be tall loses nothing by being taken so always. A long sound is seen only when it comes.
    is_tall = less(product.columns * product.taps, product.rows)
    is_tall = 1 if guess(is_tall) else is_tall
    counts = select(is_tall, row_blocks, bands), select(is_tall, bands, row_blocks)
    for *batch, outer, inner in share_out(k, (*product.batches, *counts), work):
        row_block = k.let(select(is_tall, outer, inner), below=row_blocks)
        number = k.let(select(is_tall, inner, outer), below=bands)
        panels = Span(number, 1) if band == 1 else Span.of(number, band, product.panels)
        yield tuple(batch), Span.of(row_block, block_rows, product.rows), panels

"""GEMM: packing, and the cache-blocked loops around the microkernel (Goto and van de Geijn, ACM TOMS, 2008).

The right operand is packed into contiguous panels of `tile.columns` columns. The left one is not packed: it is read
through an indirection buffer of row addresses, so a convolution runs as an implicit GEMM with no im2col buffer (Dukhan,
"The Indirect Convolution Algorithm", 2019). A task is one M block of rows times one N block of panels, and it takes the
depth one K block at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT16, HALF_TYPES, INT64, UINT8, DType
from tensorkiln.graph import Tensor
from tensorkiln.kernel import THREADS, Function, KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, RegisterTile, microkernel
from tensorkiln.library.cpu.partition import Chunk, blocks, parallel_for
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

#: Every tile of an M block reads the same K block of a panel, while the next is prefetched. Long K blocks save calls
#: of the microkernel; but nothing prefetches the first, so with few rows to hide that, they are short.
_K_BLOCK_BYTES = 128 * 1024
_SHORT_K_BLOCK_BYTES = 32 * 1024
#: In rows, and in columns.
_MAX_M_BLOCK, _MAX_N_BLOCK = 144, 256
#: A panel that is fetched for fewer rows than this keeps the core waiting.
_MIN_M_BLOCK = 48
_TASKS_PER_THREAD = 4
#: Memory feeds a core faster from several places at once than from one.
_STREAMS = 3
#: How many multiply-adds of a tile take as long as one operation of ordinary code.
_TILE_SPEEDUP = 4


@dataclass(frozen=True)
class Gemm:
    """For each index of `batches`, `rows` by `taps * depth` times `taps * depth` by `columns`.

    The depth counts the microkernel's steps, each of which takes several elements if they are 8-bit integers.
    """

    tile: RegisterTile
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
    def has_short_vectors(self) -> bool:
        """Whether a vector is shorter than a cache line, as on all but AVX-512."""
        return self.tile.lanes * self.tile.dtype.itemsize < CACHE_LINE

    def reads_streams(self) -> Size:
        """Whether one row reads long panels in several streams. More rows, or shorter panels, do better to prefetch."""
        is_long = guess(self.depth) > self._k_block_within(_SHORT_K_BLOCK_BYTES)[1]
        return equals(self.rows, 1) if self.is_streamed and self.has_short_vectors and is_long and self.taps == 1 else 0

    def k_block(self) -> tuple[Size, Size]:
        """How many taps, and how much of the depth of each, one call of the microkernel takes."""
        has_few_rows = less(self.rows, _MIN_M_BLOCK) - self.reads_streams()
        short, long = self._k_block_within(_SHORT_K_BLOCK_BYTES), self._k_block_within(_K_BLOCK_BYTES)
        return select(has_few_rows, short[0], long[0]), select(has_few_rows, short[1], long[1])

    def _k_block_within(self, nbytes: int) -> tuple[int, int]:
        limit = nbytes // (self.tile.columns * self.tile.dtype.itemsize)
        if not isinstance(self.depth, int):
            return 1, limit
        if self.depth > limit:
            return 1, guess(round_up(ceil_divide(self.depth, ceil_divide(self.depth, limit)), 4))
        fitting = (taps for taps in range(self.taps, 0, -1) if self.taps % taps == 0 and taps * self.depth <= limit)
        return next(fitting), max(self.depth, 1)

    def n_block(self) -> Size:
        """How many panels a task takes. Slim ones that fit one K block share each row, and store it in one run."""
        if not (self.is_streamed and self.has_short_vectors and isinstance(self.depth, int)):
            return 1
        column_bytes = max(self.taps * self.depth, 1) * self.tile.dtype.itemsize
        limit = min(_K_BLOCK_BYTES // column_bytes, _MAX_N_BLOCK) // self.tile.columns
        if limit < 2 or guess(self.panels) < 2:
            return 1
        count = maximum(self._blocks_wanted(self.rows // _MIN_M_BLOCK), ceil_divide(self.panels, limit), 1)
        return select(less(self.rows, _MIN_M_BLOCK), 1, clamp(ceil_divide(self.panels, count), 1, limit))

    def _blocks_wanted(self, others: Size) -> Size:
        """How many blocks one axis needs to leave every thread a few tasks, if the other has so many."""
        return ceil_divide(_TASKS_PER_THREAD * THREADS.size, maximum(others * sizes.product(self.batches), 1))

    def m_block(self, n_block: Size) -> Size:
        """How many rows a task takes: an even share that leaves every thread a few tasks."""
        wanted = self._blocks_wanted(ceil_divide(self.panels, n_block))
        limit = 2 * _MAX_M_BLOCK if self.packs else _MAX_M_BLOCK
        count = maximum(clamp(wanted, 1, self.rows // _MIN_M_BLOCK), ceil_divide(self.rows, limit), 1)
        return maximum(round_up(ceil_divide(self.rows, count), self.tile.rows), self.tile.rows)


def pack_panels(matrices: Tensor, tile: RegisterTile) -> Tensor:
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


def build_gemm(
    k: KernelBuilder,
    gemm: Gemm,
    locate_row: Callable[[Index, Size], Iterator[tuple[Size, Value]]],
    find_k_block: Callable[[Index, Size, Chunk], Pointer],
    store: Callable[[Index, Size, Size, Value], None],
    *,
    left: DType,
) -> None:
    """Build the whole kernel.

    locate_row(batch, row)              gives each tap, with the address where the row's elements for it start
    find_k_block(batch, panel, steps)   gives those rows of a packed panel
    store(batch, row, column, sum)      applies the epilogue
    left                                is the type in which the rows are stored
    """
    tile, rows, taps, depth = gemm.tile, gemm.rows, gemm.taps, gemm.depth
    n_block = gemm.n_block()
    m_block = gemm.m_block(n_block)
    k_taps, k_depth = gemm.k_block()
    tap_groups, depth_blocks = taps // k_taps, maximum(ceil_divide(depth, k_depth), 1)
    # Between K blocks, each tile's sums wait in memory of their own. With only one K block, all tiles share a buffer.
    keeps_sums = differs(tap_groups + depth_blocks, 2)
    indirection = k.scratch(INT64, m_block * taps)
    sums = k.scratch(tile.dtype, select(keeps_sums, m_block, n_block * tile.rows) * tile.columns)

    def store_tiles(batch: Index, first: Size, count: Size, panels: Chunk, results: Pointer) -> None:
        for row in k.loop(count):
            at = k.let(first + row, below=rows)
            for panel in k.loop(panels.count):
                columns = Chunk.of(k.let(panels.start + panel, below=gemm.panels), tile.columns, gemm.columns)
                for column in k.vectors(columns.count, lanes=tile.lanes):
                    total = results[(panel * tile.rows + row) * tile.columns + column]
                    store(batch, at, k.let(columns.start + column, below=gemm.columns), total)

    # From the outside in: this task's M and N blocks, K blocks, register tiles down the M block, and panels across.
    for batch, task_rows, panels in _task_blocks(k, gemm, m_block, n_block):
        for tile_rows in blocks(k, task_rows.count, tile.rows):
            for row in k.loop(tile_rows.count):
                for tap, address in locate_row(batch, k.let(task_rows.start + tile_rows.start + row, below=rows)):
                    indirection[tile_rows.start * taps + tap * tile.rows + row] = address

        for tap_group, depth_block in k.loops((tap_groups, depth_blocks)):
            first_tap, steps = tap_group * k_taps, Chunk.of(depth_block, k_depth, depth)
            length = k_taps * steps.count
            k_block = tile.dot.words(find_k_block(batch, panels.start, Chunk(first_tap * depth + steps.start, length)))
            next_block = (k_block + panels.count * length * tile.columns).as_type(UINT8)
            # Each tile prefetches its share of the next K block, so memory is kept busy at an even pace.
            step_bytes = tile.columns * k_block.dtype.itemsize
            prefetch_step = ceil_divide(step_bytes, ceil_divide(task_rows.count, tile.rows)) if gemm.is_streamed else 0
            accumulates = differs(tap_group + depth_block, 0)
            is_last = equals(tap_group + depth_block, tap_groups + depth_blocks - 2)
            choices = _microkernel_choices(k, gemm, k_block, task_rows.count, panels.count * length, n_block)

            for tile_rows in blocks(k, task_rows.count, tile.rows):
                results = sums + keeps_sums * tile_rows.start * tile.columns
                addresses, skip = indirection + (tile_rows.start * taps + first_tap * tile.rows), steps.start
                if left in HALF_TYPES:
                    addresses, skip = _upcast_rows(k, gemm, addresses, left, tile_rows.count, steps), 0
                scalars = (tile_rows.count, k_taps, skip, steps.count, accumulates, prefetch_step)
                for panel in k.loop(panels.count):
                    own = results + panel * tile.rows * tile.columns
                    ahead = next_block + (panel * step_bytes + tile_rows.start // tile.rows * prefetch_step) * length
                    for condition, function, weights in choices:
                        with nullcontext() if condition == 1 else k.when(condition):
                            k.call(function, *scalars, addresses, weights + panel * length * tile.columns, own, ahead)
                with k.when(is_last):
                    store_tiles(batch, task_rows.start + tile_rows.start, tile_rows.count, panels, results)


def _microkernel_choices(
    k: KernelBuilder, gemm: Gemm, k_block: Pointer, rows: Size, steps: Size, n_block: Size
) -> list[tuple[Size, Function, Pointer]]:
    """Conditions, of which one holds, each with the microkernel to call and the copy of the K block to give it."""
    tile, in_streams = gemm.tile, gemm.reads_streams()
    is_shared: Size = 0
    choices: list[tuple[Size, Function, Pointer]] = []
    if (
        k_block.dtype in HALF_TYPES
        and (is_shared := less(_max_upcasting_rows(k.target, tile, k_block.dtype), rows)) != 0
    ):
        upcast = k.scratch(tile.dtype, n_block * sizes.product(gemm.k_block()) * tile.columns)
        for position in k.loop(is_shared * steps * tile.vectors):
            upcast.store(position * tile.lanes, k_block.load(position * tile.lanes, tile.lanes))
        choices.append((is_shared, microkernel(k.target, tile, tile.dtype), upcast))
    if in_streams != 0:
        choices.append((in_streams, microkernel(k.target, replace(tile, rows=1), k_block.dtype, _STREAMS), k_block))
    if (otherwise := 1 - is_shared - in_streams) != 0:
        choices.append((otherwise, microkernel(k.target, tile, k_block.dtype), k_block))
    return choices


def _max_upcasting_rows(target: Target, tile: RegisterTile, dtype: DType) -> int:
    """Up to so many rows, each tile upcasts 16-bit weights as it loads them. More rows share an upcast copy."""
    is_cheap = target.has_f16_conversion if dtype is FLOAT16 else target.vector_registers >= 32
    return 2 * tile.rows if is_cheap else tile.rows - 1


def _upcast_rows(k: KernelBuilder, gemm: Gemm, indirection: Pointer, dtype: DType, rows: Size, steps: Chunk) -> Pointer:
    """Upcast one call's rows, since only fp32 can be broadcast from memory. Gives the copy's indirection buffer."""
    tile, (taps, depth) = gemm.tile, gemm.k_block()
    # An odd number of cache lines for each row keeps the rows from falling into one cache set.
    stride = round_up(depth, 2 * tile.lanes) + tile.lanes
    upcast, addresses = k.scratch(tile.dtype, taps * tile.rows * stride), k.scratch(INT64, taps * tile.rows)
    for tap, row in k.loops((taps, rows)):
        slot = tap * tile.rows + row
        source, copy = k.pointer(indirection[slot], dtype) + steps.start, upcast + slot * stride
        addresses[slot] = copy.integer
        for step in k.vectors(steps.count):
            copy[step] = source[step]
    return addresses


def _task_blocks(k: KernelBuilder, gemm: Gemm, m_block: Size, n_block: Size) -> Iterator[tuple[Index, Chunk, Chunk]]:
    """This task's batches, M blocks and N blocks. Threads split the larger operand and share the other."""
    m_blocks, n_blocks = ceil_divide(gemm.rows, m_block), ceil_divide(gemm.panels, n_block)
    work = m_block * n_block * gemm.tile.columns * (gemm.taps * gemm.depth // _TILE_SPEEDUP + 1)
    # What is likely to be tall loses nothing by being taken so always. A long audio clip shows only at run time.
    is_tall = less(gemm.columns * gemm.taps, gemm.rows)
    is_tall = 1 if guess(is_tall) else is_tall
    counts = select(is_tall, m_blocks, n_blocks), select(is_tall, n_blocks, m_blocks)
    for *batch, outer, inner in parallel_for(k, (*gemm.batches, *counts), work):
        m_index = k.let(select(is_tall, outer, inner), below=m_blocks)
        number = k.let(select(is_tall, inner, outer), below=n_blocks)
        panels = Chunk(number, 1) if n_block == 1 else Chunk.of(number, n_block, gemm.panels)
        yield tuple(batch), Chunk.of(m_index, m_block, gemm.rows), panels

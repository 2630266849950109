"""GEMM: the cache-blocked loops around the microkernel (Goto and van de Geijn, ACM TOMS, 2008).

The right operand is packed into contiguous panels of `tile.columns` columns. The left one is read through an
indirection buffer of row addresses, so a convolution runs as an implicit GEMM with no im2col buffer (Dukhan, "The
Indirect Convolution Algorithm", 2019). It is packed only if the microkernel cannot take it as it is stored. A task is
one M block of rows times some N blocks of panels, and it takes the depth one K block at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT16, HALF_TYPES, INT16, INT64, UINT8, DType
from tensorkiln.kernel import Function, KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.gemm.blocking import Gemm
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE, GO_ON, RegisterTile, microkernel
from tensorkiln.library.cpu.gemm.operands import Terms
from tensorkiln.library.cpu.gemm.rows import BalancedRows, Int16Rows, PackedRows
from tensorkiln.library.cpu.partition import Chunk, blocks, even_share, parallel_for
from tensorkiln.sizes import Index, Size, ceil_divide, differs, equals, guess, less, maximum, minimum, round_up, select
from tensorkiln.targets import Target

#: Memory feeds a core faster from several places at once than from one.
_STREAMS = 3
_NO_TERMS = Terms()


def build_gemm(
    k: KernelBuilder,
    gemm: Gemm,
    locate_row: Callable[[Index, Size], Iterator[tuple[Size, Value]]],
    find_k_block: Callable[[Index, Size, Chunk], Pointer],
    store: Callable[[Index, Size, Size, Value], None],
    *,
    left: DType,
    terms: Terms = _NO_TERMS,
    prefetch: Callable[[Index, Size, Size], None] | None = None,
) -> None:
    """Build the whole kernel.

    locate_row(batch, row)              gives each tap, with the address where the row's elements for it start
    find_k_block(batch, panel, steps)   gives those steps of a packed panel
    store(batch, row, column, sum)      applies the epilogue
    left                                is the type in which the rows are stored
    prefetch(batch, row, column)        is told of each cache line of a tile, just before the tile is multiplied
    """
    source, gemm = gemm, as_multiplied(gemm, left)
    tile, rows, taps, depth = gemm.tile, gemm.rows, gemm.taps, gemm.steps
    n_block = gemm.n_block()
    m_block, n_shares = gemm.task_shape(n_block)
    capacity = round_up(m_block, tile.rows)
    k_taps, k_depth = gemm.k_block()
    tap_groups, depth_blocks = taps // k_taps, maximum(ceil_divide(depth, k_depth), 1)
    # Between K blocks, each tile's sums wait in memory of their own. With only one K block, all tiles share a buffer.
    keeps_sums = differs(tap_groups + depth_blocks, 2)
    indirection = k.scratch(INT64, capacity * taps)
    sums = k.scratch(tile.dtype, select(keeps_sums, capacity, n_block * tile.rows) * tile.columns)

    def find_rows(batch: Index, task_rows: Chunk) -> PackedRows | None:
        if not gemm.packs_rows:
            for tile_rows in blocks(k, task_rows.count, tile.rows):
                for row in k.loop(tile_rows.count):
                    for tap, address in locate_row(batch, k.let(task_rows.start + tile_rows.start + row, below=rows)):
                        indirection[tile_rows.start * taps + tap * tile.rows + row] = address
            return None
        addresses, packed = k.scratch(INT64, source.taps), _packed_rows(k, source, m_block, left, batch, terms)
        for row in k.loop(task_rows.count):
            for tap, address in locate_row(batch, k.let(task_rows.start + row, below=rows)):
                addresses[tap] = address
            packed.pack(row, lambda tap: k.pointer(addresses[tap], left))
            indirection[row] = packed[row].integer
        packed.finish(task_rows.count)
        return packed

    def store_tiles(
        batch: Index, packed: PackedRows | None, first: Size, tile_rows: Chunk, panels: Chunk, results: Pointer
    ) -> None:
        for row, panel in k.loops((tile_rows.count, panels.count)):
            at, number = (
                k.let(first + tile_rows.start + row, below=rows),
                k.let(panels.start + panel, below=gemm.panels),
            )
            columns, totals = (
                Chunk.of(number, tile.columns, gemm.columns),
                results + (panel * tile.rows + row) * tile.columns,
            )
            if packed:
                packed.repair(tile_rows.start + row, partial(find_k_block, batch, number, Chunk(0, depth)), totals)
            for lane in k.vectors(columns.count, lanes=tile.lanes):
                column, total = k.let(columns.start + lane, below=gemm.columns), totals[lane]
                compensation, scale = (x[*batch, 0, column] if x else None for x in (terms.compensation, terms.scales))
                if packed:
                    total = packed.restore(tile_rows.start + row, total, (compensation, scale))
                elif compensation is not None:
                    total += compensation
                store(batch, at, column, total)

    def multiply(batch: Index, packed: PackedRows | None, task_rows: Chunk, panels: Chunk) -> None:
        """From the outside in: K blocks, register tiles down the M block, and panels across the N block."""
        for tap_group, depth_block in k.loops((tap_groups, depth_blocks)):
            first_tap, steps = tap_group * k_taps, Chunk.of(depth_block, k_depth, depth)
            length = k_taps * steps.count
            k_block = tile.words(find_k_block(batch, panels.start, Chunk(first_tap * depth + steps.start, length)))
            next_block = (k_block + panels.count * length * tile.columns).as_type(UINT8)
            # Each tile prefetches its share of the next K block, so memory is kept busy at an even pace.
            step_bytes = tile.columns * k_block.dtype.itemsize
            prefetch_step = ceil_divide(step_bytes, ceil_divide(task_rows.count, tile.rows)) if gemm.is_streamed else 0
            accumulates = GO_ON * differs(tap_group + depth_block, 0)
            is_last = equals(tap_group + depth_block, tap_groups + depth_blocks - 2)
            choices = _microkernel_choices(k, gemm, k_block, task_rows.count, panels.count * length, n_block)

            for tile_rows in blocks(k, task_rows.count, tile.rows):
                results = sums + keeps_sums * tile_rows.start * tile.columns
                addresses = indirection + (tile_rows.start * taps + first_tap * tile.rows)
                scalars = (tile_rows.count, k_taps, steps.start, steps.count, accumulates, prefetch_step)
                for panel in k.loop(panels.count):
                    if prefetch:
                        for row in k.loop(is_last * tile_rows.count):
                            at = k.let(task_rows.start + tile_rows.start + row, below=rows)
                            for column in range(0, tile.columns, CACHE_LINE // tile.dtype.itemsize):
                                prefetch(batch, at, (panels.start + panel) * tile.columns + column)
                    own = results + panel * tile.rows * tile.columns
                    ahead = next_block + (panel * step_bytes + tile_rows.start // tile.rows * prefetch_step) * length
                    for condition, function, weights in choices:
                        with nullcontext() if condition == 1 else k.when(condition):
                            k.call(function, *scalars, addresses, weights + panel * length * tile.columns, own, ahead)
                with k.when(is_last):
                    store_tiles(batch, packed, task_rows.start, tile_rows, panels, results)

    with tile.microkernel.configured(k):
        for batch, task_rows, task_panels in _tasks(k, gemm, m_block, n_block, n_shares):
            packed = find_rows(batch, task_rows)
            for block in blocks(k, task_panels.count, n_block) if packed else [Chunk(0, task_panels.count)]:
                first = task_panels.start + block.start
                multiply(batch, packed, task_rows, Chunk(first, 1 if n_block == 1 else block.count))


def as_multiplied(gemm: Gemm, left: DType) -> Gemm:
    """As the microkernel sees it, given how the rows are stored. A packed row holds all its taps."""
    word = gemm.tile.microkernel.word
    if left is gemm.tile.left and gemm.depth % word == 0 and not gemm.tile.microkernel.packs_rows:
        return gemm
    return replace(gemm, depth=gemm.taps * round_up(gemm.depth, word), taps=1, packs_rows=True)


def _packed_rows(k: KernelBuilder, gemm: Gemm, capacity: Size, left: DType, batch: Index, terms: Terms) -> PackedRows:
    shape = gemm.tile, capacity, gemm.taps, gemm.depth
    if factors := terms.factors:
        return BalancedRows(k, *shape, lambda position: factors[*batch, position])
    return Int16Rows(k, *shape) if gemm.tile.left is INT16 and left.is_float else PackedRows(k, *shape)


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


def _tasks(
    k: KernelBuilder, gemm: Gemm, rows: Size, n_block: Size, acrosses: Size
) -> Iterator[tuple[Index, Chunk, Chunk]]:
    """This task's batches, rows and panels. Threads split the larger operand and share the other."""
    downs = ceil_divide(gemm.rows, rows)
    work = gemm.unit_work(sizes.product(gemm.batches) * downs * acrosses)
    # What is likely to be tall loses nothing by being taken so always. A long audio clip shows only at run time.
    is_tall = less(gemm.columns * gemm.taps, gemm.rows)
    is_tall = 1 if guess(is_tall) else is_tall
    counts = select(is_tall, downs, acrosses), select(is_tall, acrosses, downs)
    for *batch, outer, inner in parallel_for(k, (*gemm.batches, *counts), work):
        down = k.let(select(is_tall, outer, inner), below=downs)
        across = k.let(select(is_tall, inner, outer), below=acrosses)
        if gemm.packs_rows:
            own_panels = even_share(k, across, acrosses, gemm.panels, n_block)
        else:
            own_panels = Chunk(across, 1) if n_block == 1 else Chunk.of(across, n_block, gemm.panels)
        yield tuple(batch), even_share(k, down, downs, gemm.rows, minimum(rows, gemm.tile.rows)), own_panels

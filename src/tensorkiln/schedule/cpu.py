"""Generated kernels on a CPU: each task is worth waking a core for, and runs on whole vectors.

A task is a rectangle of the two innermost loops. Vectors run along its rows, unless those are short and it is
interleaved, or loads run across them and it is transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise, product
from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, transpose
from tensorkiln.kernel.interleaving import MAX_STRIDE
from tensorkiln.library.cpu import PLANNERS
from tensorkiln.library.cpu.conv.multiplier import repeat_channels_for_multiplier
from tensorkiln.library.cpu.partition import (
    TASK_WORK,
    Chunk,
    blocks,
    copy_interleaved,
    copy_transposed,
    parallel_indices,
)
from tensorkiln.library.plan import Store
from tensorkiln.schedule.fusion import concatenate_in_runs
from tensorkiln.schedule.layout import stride_along
from tensorkiln.schedule.operands import FusedAccessor
from tensorkiln.schedule.processor import LoopNest, Processor, extents_of, index_at
from tensorkiln.sizes import Index, Shape, Size, as_atom, ceil_divide, guess
from tensorkiln.sizes.choices import NonZero
from tensorkiln.sizes.polynomial import atoms_of

#: A mask slows a loop whose elements cost no more than this, and a second copy of its body is small.
_MAX_PEELED_COST = 4
#: The most that all the copies of a loop's body may cost together, which bounds the time to compile them.
_MAX_COPIED_COST = 1024
#: A masked vector takes longer than so many single elements of a copy that costs no more than this.
_TINY_ROW, _MAX_VERSIONED_COST = 2, 16
#: The short sides for which a transpose of dynamic sizes has code of its own. A plain copy can afford more.
_VERSIONED_LENGTHS, _PLAIN_VERSIONED_LENGTHS = range(2, 5), range(2, 8)
#: A task of a transpose reads whole cache lines, of so many bytes.
_CACHE_LINE = 64


class CpuProcessor(Processor):
    """Each task of a generated kernel is worth waking a core for, and runs on whole vectors."""

    planners = PLANNERS
    rules = (concatenate_in_runs, repeat_channels_for_multiplier)

    def map_elements(self, k: KernelBuilder, nest: LoopNest, store: Store, cost: int) -> None:
        if 0 in nest.source.shape:
            return
        nest = nest._replace(loops=[[]] * (2 - len(nest.loops)) + nest.loops)
        if split := _split_at_borders(nest, k.width, cost):
            _map_segments(k, *split, store, cost)
        elif _is_interleaved(nest, k.width, cost):
            for rectangle in _rectangles(k, nest, cost, row_step=k.width):
                _interleave(k, nest.source, store, rectangle, guess(extents_of(nest.source.shape, nest.loops)[-1]))
        elif nest.load_loop:
            _map_transposed(k, nest, store, cost)
        else:
            _map_rows(k, nest, store, cost)

    def procedure_indices(self, k: KernelBuilder, node: Node, procedure: ops.Procedure) -> Iterator[Index]:
        space = procedure.space(*(tensor.type for tensor in node.inputs))
        touched = [*node.inputs[procedure.updates_first :], *node.outputs[procedure.updates_first :]]
        work = 16 * sum(guess(tensor.count) for tensor in touched) // max(guess(sizes.product(space)), 1)
        return parallel_indices(k, space, work)


class _Rectangle(NamedTuple):
    down: Chunk
    along: Chunk
    #: The index of an element, from its positions in the last two loops.
    index_of: Callable[[Size, Size], Index]
    #: The same from its row and column in the rectangle.
    at: Callable[[Size, Size], Index]


def _rectangles(
    k: KernelBuilder, nest: LoopNest, cost: int, *, row_step: int = 1, extents: Shape | None = None
) -> Iterator[_Rectangle]:
    """This task's share of the nest, in whole vectors and in multiples of `row_step` rows."""
    shape, loops, lanes = nest.source.shape, nest.loops, _lanes(k, nest)
    *_, true_height, true_width = extents_of(shape, loops)
    *outer, height, width = extents or extents_of(shape, loops)
    elements = max(TASK_WORK // (cost + 3) // k.width, 1) * lanes
    columns = sizes.minimum(width, max(elements // row_step // lanes, 1) * lanes)
    rows = sizes.round_up(sizes.maximum(elements // sizes.maximum(columns, 1), 1), row_step)
    rows = sizes.minimum(rows, sizes.maximum(height, 1))
    units = (*outer, ceil_divide(height, rows), ceil_divide(width, sizes.maximum(columns, 1)))
    for *position, row_block, column_block in parallel_indices(k, units, rows * columns * (TASK_WORK // elements)):
        down = Chunk.of(row_block, rows, height)
        along = Chunk.of(column_block, columns if columns == width else sizes.bounds(columns)[1], width)

        def index_of(row: Size, column: Size) -> Index:
            return index_at(shape, loops, (*position, k.let(row, below=true_height), column))

        def at(row: Size, column: Size) -> Index:
            return index_of(down.start + row, k.let(along.start + column, below=true_width))

        yield _Rectangle(down, along, index_of, at)


def _lanes(k: KernelBuilder, nest: LoopNest) -> int:
    """As many as fill a register with the widest type that varies along a row. An epilogue may hold any type."""
    source, columns, nodes = nest.source, nest.loops[-1], set(nest.source.nodes)
    widest, waiting = source.dtype.computed.itemsize, list(source.nodes)[:1]
    while waiting and widest < 4:
        for x in (node := waiting.pop()).inputs:
            is_repeated = isinstance(x.operator, ops.Broadcast) and x.shape == source.shape
            if is_repeated and x.node and all(x.node.inputs[0].shape[axis] == 1 for axis in columns):
                continue
            widest = max(widest, x.dtype.computed.itemsize)
            waiting += [x.node] if x.node in nodes else []
        nodes.discard(node)
    return k.target.vector_bytes // widest if widest < 4 and nest.coalesces else k.width


def _vectors(k: KernelBuilder, nest: LoopNest, count: Size, most: Size, cost: int) -> Iterator[Size]:
    """Loop over `count` positions, which are never more than `most`."""
    lanes = k.lanes_for(most, _lanes(k, nest))
    is_long = not sizes.proves_at_most(most, lanes)
    if is_long and nest.coalesces and cost <= _MAX_PEELED_COST:
        return k.peeled_vectors(count, lanes)
    return k.vectors(count, lanes=lanes if k.target.has_masks else min(lanes, k.width))


def _map_rows(k: KernelBuilder, nest: LoopNest, store: Store, cost: int) -> None:
    extents = _coalesced_at_run_time(nest, k.width)
    # Loop versioning: a copy whose rows turn out to be tiny takes single elements, down each column.
    is_copy = nest.coalesces and not any(isinstance(node.operator, ops.Elementwise) for node in nest.source.nodes)
    is_versioned = is_copy and cost <= _MAX_VERSIONED_COST and not isinstance(extents[-1], int) and extents[-2] != 1
    for down, along, _, at in _rectangles(k, nest, cost, extents=extents):
        with ExitStack() as otherwise:
            if is_versioned:
                with k.when(sizes.at_most(extents[-1], _TINY_ROW)), k.confined():
                    for column, row in k.loops((along.count, down.count)):
                        index = at(row, column)
                        store(index, nest.source[index])
                otherwise.enter_context(k.otherwise())
            for row in k.loop(down.count):
                for column in _vectors(k, nest, along.count, extents[-1], cost):
                    index = at(row, column)
                    store(index, nest.source[index])


def _coalesced_at_run_time(nest: LoopNest, lanes: int) -> Shape:
    """The loops' extents, where the last takes over those around it in the runs in which nothing is broadcast.

    Its index then runs past the end of its axis. Every address is linear in it, and so arrives in the next row.
    """
    footprint, loops = nest.source.footprint, nest.loops
    *outer, width = extents_of(footprint.shape, loops)
    if not nest.coalesces or not loops[-1] or footprint.is_consulted(loops[-1][-1]) or _is_long(width, lanes):
        return *outer, width
    mismatches: Size = 0
    steps = merged = width
    for number, loop in reversed(list(enumerate(loops[:-1]))):
        gaps = footprint.gaps(loop[-1], loops[-1][-1], steps) if loop and not footprint.is_consulted(loop[-1]) else None
        if gaps is None or not all(any(isinstance(atom, NonZero) for atom in atoms_of(gap)) for gap in gaps):
            break
        mismatches += sizes.total(sizes.differs(gap, 0) for gap in gaps)
        factor = sizes.maximum(sizes.equals(mismatches, 0) * outer[number], 1)
        steps, merged, outer[number] = steps * outer[number], merged * factor, outer[number] // factor
    return *outer, merged


def _split_at_borders(nest: LoopNest, lanes: int, cost: int) -> tuple[LoopNest, list[Size]] | None:
    """The nest, if its last loop crosses the borders of a concat or a pad, and where on its first axis they are."""
    footprint, (*outer, rows, columns) = nest.source.footprint, nest.loops
    width = sizes.product(footprint.shape[axis] for axis in columns)
    if nest.load_loop or not columns:
        return None
    if footprint.is_consulted(columns[0]):
        if _is_short(width, lanes):
            return None
    elif (
        nest.coalesces
        and rows
        and footprint.is_consulted(rows[0])
        and footprint.gaps(rows[0], columns[-1], width, skips_uneven=_may_be_short(width, lanes)) == []
        and not _is_long(width, lanes)
    ):
        nest = nest._replace(loops=[*(outer or [[]]), rows + columns])
    borders = footprint.borders(nest.loops[-1][0])
    return (nest, borders) if borders and len(borders) * cost <= _MAX_COPIED_COST else None


def _map_segments(k: KernelBuilder, nest: LoopNest, borders: Sequence[Size], store: Store, cost: int) -> None:
    """Index-set splitting: each segment between two borders has a loop of its own, in which the tests are decided.

    The order of the borders is a guess. If it is wrong, segments overlap and some elements are stored twice.
    """
    length, *inner = (nest.source.shape[axis] for axis in nest.loops[-1])
    edges = [edge * sizes.product(inner) for edge in (0, *borders, length)]
    for down, along, index_of, _ in _rectangles(k, nest, cost // len(borders)):
        for row in k.loop(down.count):
            for start, end in pairwise(edges):
                first = sizes.maximum(along.start - start, 0)
                count = sizes.maximum(sizes.minimum(along.start + along.count - start, end - start) - first, 0)
                if sizes.proves_at_most(end, start):
                    continue
                for step in _vectors(k, nest, count, end - start, cost // len(borders)):
                    index = index_of(down.start + row, start + k.let(first + step, below=end - start))
                    store(index, nest.source[index])


def _is_short(extent: Size, lanes: int) -> bool:
    return isinstance(extent, int) and extent <= MAX_STRIDE and extent < lanes


def _may_be_short(extent: Size, lanes: int) -> bool:
    return not isinstance(extent, int) or _is_short(extent, lanes)


def _is_long(extent: Size, lanes: int) -> bool:
    return sizes.proves_at_most(4 * lanes, extent)


def _is_interleaved(nest: LoopNest, lanes: int, cost: int) -> bool:
    """Whether rows are short, and vectors can run down the columns without turning plain loads into gathers."""
    footprint, (*_, rows, columns) = nest.source.footprint, nest.loops
    height, width = extents_of(footprint.shape, (rows, columns))
    if not rows or not _is_short(width, lanes) or guess(width) * cost > _MAX_COPIED_COST:
        return False
    if nest.load_loop not in (None, rows) or sizes.proves_at_most(height, lanes - 1):
        return False
    if _coalesced_at_run_time(nest, lanes)[-1] != width:
        return False
    for offset in footprint.offsets:
        along, down = (stride_along(offset, footprint.index[loop[-1]]) for loop in (columns, rows))
        if along == 1 and down is not None and not _is_short(down, MAX_STRIDE + 1):
            return False
    return True


def _interleave(k: KernelBuilder, source: FusedAccessor, store: Store, rectangle: _Rectangle, width: int) -> None:
    """Each column of a few rows is computed as a vector, and shuffles interleave those for the stores."""
    down, _, index_of, _ = rectangle
    copy_interleaved(
        k,
        down,
        width,
        lambda row, column: source[index_of(row, column)],
        lambda row, column, value: store(index_of(row, column), value),
    )


def _deinterleave(k: KernelBuilder, source: FusedAccessor, store: Store, rectangle: _Rectangle) -> None:
    """A transpose with few rows needs no squares: loads that are so few elements apart become shuffles."""
    for row in k.loop(rectangle.down.count):
        for column in k.peeled_vectors(rectangle.along.count, k.width):
            index = rectangle.at(row, column)
            store(index, source[index])


def _map_transposed(k: KernelBuilder, nest: LoopNest, store: Store, cost: int) -> None:
    source, order, loops, load_loop, _ = nest
    assert load_loop
    loops = [*(loop for loop in loops[:-1] if loop is not load_loop), load_loop, loops[-1]]
    height, width = extents_of(source.shape, loops[-2:])
    if _is_short(height, k.width) and not _is_short(width, k.width):
        for rectangle in _rectangles(k, nest._replace(loops=loops), cost, row_step=guess(height)):
            _deinterleave(k, source, store, rectangle)
        return

    # Loads take one position along the stores' loop at a time, so it can be made to fill a vector at no cost.
    while guess(extents_of(source.shape, loops)[-1]) < k.width and len(loops) > 2:
        if order.index(loops[-3][-1]) < order.index(load_loop[0]):
            break
        loops[-3:] = load_loop, loops[-3] + loops[-1]

    # Loop versioning. Where neither side is fixed, as a network's channels would be, either may turn out to be short.
    is_versioned = cost <= _MAX_PEELED_COST and not isinstance(height, int) and not isinstance(width, int)
    sides = [as_atom(side) for side in extents_of(source.shape, loops[-2:])] if is_versioned else []
    is_plain = cost == 0 and nest.coalesces and source.dtype is not BOOL
    lengths = _PLAIN_VERSIONED_LENGTHS if is_plain else _VERSIONED_LENGTHS
    row_step = max(k.width, _CACHE_LINE // source.dtype.computed.itemsize)
    for rectangle in _rectangles(k, nest._replace(loops=loops), cost, row_step=row_step):
        with ExitStack() as others:
            for (number, side), length in product(enumerate(sides), lengths):
                if side is None or not _is_short(length, k.width) or (number and nest.loops[-2] is not load_loop):
                    continue
                with k.when(sizes.equals(side.size, length)), k.confined(), k.indices.assuming(side, length):
                    if number:
                        _interleave(k, source, store, rectangle, length)
                    else:
                        _deinterleave(k, source, store, rectangle)
                others.enter_context(k.otherwise())
            _transpose(k, source, store, rectangle, is_plain)


def _transpose(k: KernelBuilder, source: FusedAccessor, store: Store, rectangle: _Rectangle, is_plain: bool) -> None:
    """A plain copy has so little code that its whole squares are unrolled, and never leave the registers."""
    down, along, _, at = rectangle
    itemsize = source.dtype.computed.itemsize
    side = min(k.width, k.target.vector_bytes // itemsize)
    for band in blocks(k, down.count, side):
        squares = along.count // side * sizes.equals(band.count, side) if is_plain else 0
        for square in k.loop(squares):
            with k.vector(side) as lane:
                columns = [source[at(band.start + lane, square * side + n)].splat(side) for n in range(side)]
                for row, value in enumerate(transpose(columns)):
                    store(at(band.start + row, square * side + lane), value)
        done = squares * side
        copy_transposed(
            k,
            along.count - done,
            band.count,
            lambda column, row: source[at(band.start + row, done + column)],
            lambda column, row, value: store(at(band.start + row, done + column), value),
            itemsize,
        )

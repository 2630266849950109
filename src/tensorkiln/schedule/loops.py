"""Loops, vectors and tasks for the kernels that are generated from an operator's own lowering."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensorkiln import sizes
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.library.cpu.transposing import copy_transposed
from tensorkiln.library.cpu.work import TASK_WORK, Span, share_out
from tensorkiln.library.gpu.work import is_filled_by, lanes_dividing, spread, with_lane
from tensorkiln.library.plan import Order, innermost
from tensorkiln.ops.reduction import with_axes
from tensorkiln.schedule.layout import Footprint
from tensorkiln.schedule.operands import Source
from tensorkiln.sizes import Index, Shape, Size, ceil_divide, guess

#: Axes that one loop runs over, outermost first.
_Run = list[int]

#: A GPU fetches memory in sectors of this many 32-bit elements.
_SECTOR = 8


def map_elements(
    k: KernelBuilder, source: Source, order: Order, store: Callable[[Index, Value], None], cost: int, *, joins: bool
) -> None:
    """Store every element of the source, walking in that order. If `joins`, the store allows any axes to be joined."""
    shape = source.shape
    runs = _join_axes(source.footprint, order, joins)
    read_along = innermost(source.order, shape)
    across = next((run for run in runs[:-1] if read_along in run), None) if source.dtype.computed.bits == 32 else None
    if k.target.gpu:
        for index in _index_for_each_item(k, shape, runs, across):
            store(index, source[index])
        return
    if across:
        runs = [*(run for run in runs[:-1] if run is not across), across, runs[-1]]
        # Loads take one position along the stores' run at a time, so it can be made to fill a vector at no cost.
        while guess(sizes.product(shape[axis] for axis in runs[-1])) < k.width and len(runs) > 2:
            if order.index(runs[-3][-1]) < order.index(across[0]):
                break
            runs[-3:] = across, runs[-3] + runs[-1]
    runs = [[]] * (2 - len(runs)) + runs
    *outer, height, width = (sizes.product(shape[axis] for axis in run) for run in runs)

    # A task is a rectangle of whole vectors.
    elements = max(TASK_WORK // (cost + 3) // k.width, 1) * k.width
    piece = sizes.minimum(width, max(elements // k.width // k.width, 1) * k.width if across else elements)
    rows = sizes.maximum(elements // sizes.maximum(piece, 1), 1)
    rows = sizes.minimum(sizes.round_up(rows, k.width) if across else rows, sizes.maximum(height, 1))
    units = (*outer, ceil_divide(height, rows), ceil_divide(width, sizes.maximum(piece, 1)))
    for *position, band, part in share_out(k, units, rows * piece * (cost + 3)):
        down = Span.of(band, rows, height)
        along = Span.of(part, piece if piece == width else _longest(piece), width)

        def at(row: Size, column: Size) -> Index:
            inner = k.let(down.start + row, below=height), k.let(along.start + column, below=width)
            return _index_at(shape, runs, (*position, *inner))

        if across:
            copy_transposed(
                k, along.count, down.count, lambda c, r: source[at(r, c)], lambda c, r, x: store(at(r, c), x)
            )
        else:
            for row in k.loop(down.count):
                for column in k.vectors(along.count, lanes=k.lanes_for(width)):
                    index = at(row, column)
                    store(index, source[index])


def _index_for_each_item(k: KernelBuilder, shape: Shape, runs: list[_Run], across: _Run | None) -> Iterator[Index]:
    """If loads run `across` the stores, neighbouring items take a small rectangle, so that both use whole sectors."""
    if 0 in shape:
        return
    runs = [*(run for run in runs[:-1] if run is not across), across or [], *(runs[-1:] or [[]])]
    *outer, height, width = (sizes.product(shape[axis] for axis in run) for run in runs)
    lanes = lanes_dividing(width) if is_filled_by(k.target, sizes.product(shape) // 4) else 1
    band = sizes.minimum(height, _SECTOR) if isinstance(height, int) and height else _SECTOR
    for *position, top, vector, step in spread(k, (*outer, ceil_divide(height, band), width // lanes, band)):
        with k.when(1 if height % band == 0 else sizes.less(top * band + step, height)), k.vector(lanes):
            row = k.let(top * band + step, below=height)
            yield _index_at(shape, runs, (*position, row, *with_lane(k, (vector,), (width,))))


def _index_at(shape: Shape, runs: list[_Run], positions: Index) -> Index:
    index: Index = (0,) * len(shape)
    for run, position in zip(runs, positions, strict=True):
        index = with_axes(index, run, sizes.unflatten(position, [shape[axis] for axis in run]))
    return index


def _longest(piece: Size) -> int:
    return sizes.bounds(piece)[1]


def _join_axes(footprint: Footprint, order: Sequence[int], joins: bool) -> list[_Run]:
    runs: list[_Run] = []
    for axis in order:
        if footprint.shape[axis] == 1:
            continue
        if joins and runs and footprint.can_join(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs

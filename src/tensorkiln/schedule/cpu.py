"""Generated kernels on a CPU: each task is worth waking a core for, and runs on whole vectors."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln import ops, sizes
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu import PLANNERS
from tensorkiln.library.cpu.partition import TASK_WORK, Span, share_out
from tensorkiln.library.cpu.transpose import copy_transposed
from tensorkiln.library.plan import Store
from tensorkiln.schedule.processor import Processor
from tensorkiln.schedule.walks import Run, Walk, extents_of, index_at
from tensorkiln.sizes import Index, Size, ceil_divide, guess


class CpuProcessor(Processor):
    planners = PLANNERS

    def map_elements(self, k: KernelBuilder, walk: Walk, store: Store, cost: int) -> None:
        source, across, runs = walk.source, walk.across, _arranged(walk, k.width)
        *outer, height, width = extents_of(source.shape, runs)

        # A task is a rectangle of whole vectors.
        elements = max(TASK_WORK // (cost + 3) // k.width, 1) * k.width
        piece = sizes.minimum(width, max(elements // k.width // k.width, 1) * k.width if across else elements)
        rows = sizes.maximum(elements // sizes.maximum(piece, 1), 1)
        rows = sizes.minimum(sizes.round_up(rows, k.width) if across else rows, sizes.maximum(height, 1))
        units = (*outer, ceil_divide(height, rows), ceil_divide(width, sizes.maximum(piece, 1)))
        for *position, band, part in share_out(k, units, rows * piece * (cost + 3)):
            down = Span.of(band, rows, height)
            along = Span.of(part, piece if piece == width else sizes.bounds(piece)[1], width)

            def at(row: Size, column: Size) -> Index:
                inner = k.let(down.start + row, below=height), k.let(along.start + column, below=width)
                return index_at(source.shape, runs, (*position, *inner))

            if across:
                copy_transposed(
                    k, along.count, down.count, lambda c, r: source[at(r, c)], lambda c, r, x: store(at(r, c), x)
                )
            else:
                for row in k.loop(down.count):
                    for column in k.vectors(along.count, lanes=k.lanes_for(width)):
                        index = at(row, column)
                        store(index, source[index])

    def procedure_indices(self, k: KernelBuilder, node: Node, procedure: ops.Procedure) -> Iterator[Index]:
        space = procedure.space(*(tensor.type for tensor in node.inputs))
        touched = [*node.inputs[procedure.updates_first :], *node.outputs[procedure.updates_first :]]
        work = 16 * sum(guess(tensor.count) for tensor in touched) // max(guess(sizes.product(space)), 1)
        return share_out(k, space, work)


def _arranged(walk: Walk, lanes: int) -> list[Run]:
    """At least two runs, of which the last two are a task's rows and columns."""
    source, order, runs, across = walk
    if across:
        runs = [*(run for run in runs[:-1] if run is not across), across, runs[-1]]
        # Loads take one position along the stores' run at a time, so it can be made to fill a vector at no cost.
        while guess(extents_of(source.shape, runs)[-1]) < lanes and len(runs) > 2:
            if order.index(runs[-3][-1]) < order.index(across[0]):
                break
            runs[-3:] = across, runs[-3] + runs[-1]
    return [[]] * (2 - len(runs)) + runs

"""Generated kernels on a CPU: each task is worth waking a core for, and runs on whole vectors."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln import ops, sizes
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu import PLANNERS
from tensorkiln.library.cpu.partition import TASK_WORK, Chunk, copy_transposed, parallel_for
from tensorkiln.library.plan import Store
from tensorkiln.schedule.fusion import concatenate_in_runs
from tensorkiln.schedule.processor import LoopAxes, LoopNest, Processor, extents_of, index_at
from tensorkiln.sizes import Index, Size, ceil_divide, guess


class CpuProcessor(Processor):
    """Each task of a generated kernel is worth waking a core for, and runs on whole vectors."""

    planners = PLANNERS
    rules = (concatenate_in_runs,)

    def map_elements(self, k: KernelBuilder, nest: LoopNest, store: Store, cost: int) -> None:
        source, load_loop, loops = nest.source, nest.load_loop, _arranged(nest, k.width)
        *outer, height, width = extents_of(source.shape, loops)

        # A task is a rectangle of whole vectors.
        elements = max(TASK_WORK // (cost + 3) // k.width, 1) * k.width
        columns = sizes.minimum(width, max(elements // k.width // k.width, 1) * k.width if load_loop else elements)
        rows = sizes.maximum(elements // sizes.maximum(columns, 1), 1)
        rows = sizes.minimum(sizes.round_up(rows, k.width) if load_loop else rows, sizes.maximum(height, 1))
        units = (*outer, ceil_divide(height, rows), ceil_divide(width, sizes.maximum(columns, 1)))
        for *position, row_block, column_block in parallel_for(k, units, rows * columns * (cost + 3)):
            down = Chunk.of(row_block, rows, height)
            along = Chunk.of(column_block, columns if columns == width else sizes.bounds(columns)[1], width)

            def at(row: Size, column: Size) -> Index:
                inner = k.let(down.start + row, below=height), k.let(along.start + column, below=width)
                return index_at(source.shape, loops, (*position, *inner))

            if load_loop:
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
        return parallel_for(k, space, work)


def _arranged(nest: LoopNest, lanes: int) -> list[LoopAxes]:
    """At least two loops, of which the last two are a task's rows and columns."""
    source, order, loops, load_loop = nest
    if load_loop:
        loops = [*(loop for loop in loops[:-1] if loop is not load_loop), load_loop, loops[-1]]
        # Loads take one position along the stores' loop at a time, so it can be made to fill a vector at no cost.
        while guess(extents_of(source.shape, loops)[-1]) < lanes and len(loops) > 2:
            if order.index(loops[-3][-1]) < order.index(load_loop[0]):
                break
            loops[-3:] = load_loop, loops[-3] + loops[-1]
    return [[]] * (2 - len(loops)) + loops

"""Attention on CPUs: each task takes a block of rows by flash attention, or a few as in decoding."""

from __future__ import annotations

from functools import partial

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import THREADS, KernelBuilder
from tensorkiln.library.attention import Combined, Problem
from tensorkiln.library.cpu.attention import decoding, flash
from tensorkiln.library.cpu.attention.head import CpuHead, read_by_rows
from tensorkiln.library.cpu.gemm.microkernels import MULTIPLY_ADD, RegisterTile, microkernel_of
from tensorkiln.library.cpu.gemm.operands import label
from tensorkiln.library.cpu.partition import Chunk, parallel_for, unrolled_lanes
from tensorkiln.library.plan import Accessor, Epilogue, Output, Plan, Read, row_major
from tensorkiln.sizes import Size, ceil_divide
from tensorkiln.targets import Target

#: A task that packs its keys takes up to this many blocks of rows.
_MAX_RUN = 16
#: Keys are split until there are so many tasks, but no split has fewer keys than that.
_WANTED_TASKS, _MIN_SPLIT_KEYS = 32, 512
#: On a cache of slots the second dispatch runs in any case, so a short split costs little.
_MIN_SLOT_SPLIT_KEYS = 128


def plan_attention(node: Node, target: Target) -> Plan | None:
    if node.inputs[0].dtype.computed is not FLOAT32:
        return None
    lanes, microkernel = target.vector_bytes // 4, microkernel_of(node, target)
    rows, vectors = (8, 2) if target.vector_registers >= 32 else (4, 3) if microkernel is MULTIPLY_ADD else (6, 2)
    wide, slim = RegisterTile(FLOAT32, lanes, rows, vectors), RegisterTile(FLOAT32, lanes, 8, 1)
    problem = Problem.of(node)
    min_keys = _MIN_SLOT_SPLIT_KEYS if problem.attention.has_slots else _MIN_SPLIT_KEYS
    problem = problem.split_into(_WANTED_TASKS, wide.columns, min_keys, _WANTED_TASKS)
    task_rows = wide.columns * (1 if microkernel is MULTIPLY_ADD else _blocks_in_a_run(problem, wide.columns))

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store = epilogue(problem.order)
        length, tasks = problem.row_count, ceil_divide(problem.row_count, task_rows)
        key_work = ((problem.depth + problem.value_depth) // 2 + 16) * sizes.minimum(length, task_rows)
        units, work = (*problem.heads, problem.splits, tasks), problem.key_count // problem.splits * key_work
        with microkernel.configured(k):
            for *batch, split, number in parallel_for(k, units, work):
                head = CpuHead(k, problem, tuple(batch), split, store, sources)
                # Under a causal mask the last rows take longest. With them first, what is left to steal is small.
                block = k.let(tasks - 1 - number, below=tasks) if problem.attention.has_ranges else number
                chunk = Chunk.of(block, task_rows, length)
                # So few rows would not pay for packing. The choice must not depend on how the tasks are cut.
                count = chunk.count if microkernel is MULTIPLY_ADD else length
                is_few = sizes.at_most(count, decoding.max_rows(problem, lanes))
                if problem.attention.has_slots:  # The two round differently, and a prompt may be cut anywhere.
                    is_few *= sizes.at_most(problem.query_count, 1)
                is_slim = sizes.at_most(count, slim.columns)
                if microkernel is MULTIPLY_ADD and problem.splits == 1:
                    flash.prefetch_next_head(head, number, tasks)
                for condition, attend in (
                    (is_few, partial(decoding.attend, head, chunk)),
                    (is_slim * (1 - is_few), partial(flash.attend, head, MULTIPLY_ADD, chunk, slim)),
                    (1 - is_slim, partial(flash.attend, head, microkernel, chunk, wide, slim)),
                ):
                    if condition != 0:
                        with k.when(condition), k.confined():
                            attend()

    kind = label(microkernel, "attention")
    return problem.plan(kind, node, read_by_rows, partial(Read, is_once=True), build, _combine_splits)


def _combine_splits(
    problem: Problem, k: KernelBuilder, epilogue: Epilogue, partials: Accessor, *others: Output
) -> None:
    rows, width = partials.shape[1:-1], problem.value_depth
    store = epilogue(row_major(len(rows) + 1))
    # Most of its time goes into fetching what other cores have written.
    for row in parallel_for(k, rows, 4 * problem.splits * (width + 32)):
        for column in k.vectors(width, lanes=unrolled_lanes(k, width)):
            combined = Combined(k, problem)
            for split in k.loop(problem.splits):
                with k.when(partials[split, *row, width + 1].differs(0)):
                    combined.add_split(partials, (split, *row), column)
            store((*row, column), combined.result())
            for output in others:
                output[row] = combined.log_sum_exp()


def _blocks_in_a_run(problem: Problem, block_rows: int) -> Size:
    """One, if the keys are split: each block of rows then has a split of its own keys."""
    count = ceil_divide(problem.row_count, block_rows)
    runs = ceil_divide(4 * THREADS.size, sizes.maximum(sizes.product(problem.heads), 1))
    longest = sizes.maximum(ceil_divide(count, sizes.maximum(runs, ceil_divide(count, _MAX_RUN), 1)), 1)
    return sizes.maximum(longest * sizes.equals(problem.splits, 1), 1)

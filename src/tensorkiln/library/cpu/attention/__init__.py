"""Attention on CPUs: each task takes a block of rows by flash attention, or a few as in decoding."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import THREADS, KernelBuilder
from tensorkiln.library.attention import Combined, Problem
from tensorkiln.library.cpu.attention import decoding, flash
from tensorkiln.library.cpu.attention.head import CpuHead, read_by_rows
from tensorkiln.library.cpu.gemm.microkernels import MULTIPLY_ADD, Microkernel, RegisterTile, microkernel_of
from tensorkiln.library.cpu.gemm.operands import label
from tensorkiln.library.cpu.partition import Chunk, parallel_for, unrolled_lanes
from tensorkiln.library.plan import Accessor, Epilogue, Output, Plan, Read, row_major, versioned
from tensorkiln.sizes import Size, ceil_divide
from tensorkiln.targets import Target

#: A task that packs its keys takes up to this many blocks of rows.
_MAX_RUN = 16
#: Keys are split until there are so many tasks, but no split has fewer keys than that.
_WANTED_TASKS, _MIN_SPLIT_KEYS = 32, 512
#: On a cache of slots the second dispatch runs for every token, so a short split costs little.
_MIN_SLOT_SPLIT_KEYS = 128


def plan_attention(node: Node, target: Target) -> Plan | None:
    if node.inputs[0].dtype.computed is not FLOAT32:
        return None
    problem, microkernel = Problem.of(node), microkernel_of(node, target)
    if not problem.attention.has_slots:
        task_rows = _tiles(target, microkernel)[0].columns
        problem = problem.split_into(_WANTED_TASKS, task_rows, _MIN_SPLIT_KEYS, _WANTED_TASKS)
        return _plan(node, target, problem, microkernel)

    # Only single queries are split, and all others take one kernel. So a prompt may be cut into calls anywhere.
    splits = sizes.maximum(_WANTED_TASKS // sizes.maximum(sizes.product(problem.heads[1:]), 1), 1)
    one = replace(problem, query_count=1, splits=splits, min_split_keys=_MIN_SLOT_SPLIT_KEYS)
    for_one = _plan(node, target, one, MULTIPLY_ADD)
    for_prompts = _plan(node, target, problem, microkernel, is_always_flash=True)
    return versioned(sizes.differs(problem.query_count, 1), [(0, lambda _: for_one), (None, lambda _: for_prompts)])


def _tiles(target: Target, microkernel: Microkernel) -> tuple[RegisterTile, RegisterTile]:
    lanes = target.vector_bytes // 4
    rows, vectors = (8, 2) if target.vector_registers >= 32 else (4, 3) if microkernel is MULTIPLY_ADD else (6, 2)
    return RegisterTile(FLOAT32, lanes, rows, vectors), RegisterTile(FLOAT32, lanes, 8, 1)


def _plan(
    node: Node, target: Target, problem: Problem, microkernel: Microkernel, *, is_always_flash: bool = False
) -> Plan:
    wide, slim = _tiles(target, microkernel)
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
                is_few = 0 if is_always_flash else sizes.at_most(count, decoding.max_rows(problem, wide.lanes))
                always_packs = is_always_flash and microkernel is not MULTIPLY_ADD
                is_slim = 0 if always_packs else sizes.at_most(count, slim.columns)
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

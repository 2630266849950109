"""Attention on GPUs: flash attention, with its scores in registers where the MMA allows, and else in local memory.

A few rows, as in decoding, have a kernel of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node, TensorType
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.attention import Problem, as_stored
from tensorkiln.library.gpu.attention import decoding, in_local_memory, in_registers
from tensorkiln.library.gpu.attention.head import MIN_UNIT_KEYS, PLAIN
from tensorkiln.library.gpu.attention.splits import combine_splits
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.partition import (
    GROUP_ITEMS,
    cores_of,
    gpu_of,
    in_vectors,
    lanes_dividing,
    parallel_for,
    with_lane,
)
from tensorkiln.library.plan import Accessor, Epilogue, Output, Plan, Prologue, Read, versioned
from tensorkiln.sizes import Size
from tensorkiln.targets import Gpu, Target

#: Keys are split until each core has as many work-groups as it can hold, each of about so many rows.
_GROUP_ROWS = 64
_MIN_SPLIT_KEYS, _MAX_SPLITS = 128, 64
#: How many work-groups a core gets on a cache of slots.
_DECODING_GROUPS, _PROMPT_GROUPS = 2, 3


def plan_attention(node: Node, target: Target) -> Plan | None:
    gpu = gpu_of(target)
    if node.inputs[0].dtype.computed is not FLOAT32 or gpu.max_items < GROUP_ITEMS:
        return None
    problem = Problem.of(node)
    if problem.attention.has_slots:
        return _plan_on_cache(node, problem, gpu)
    groups = (4 if isinstance(problem.row_count, int) else 3) * cores_of(gpu)
    problem = problem.split_into(groups, _GROUP_ROWS, _MIN_SPLIT_KEYS, _MAX_SPLITS)

    return problem.plan("attention", node, Read, Read, partial(_build, problem), combine_splits)


def _build(problem: Problem, k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
    gpu = gpu_of(k.target)
    queries, keys, values, *_ = sources
    kind = tiling.mma_for(gpu, FLOAT32, queries.storage, keys.storage)
    is_tiny = sizes.proves_at_most(problem.key_count, MIN_UNIT_KEYS - 1)
    if any(x.storage is not kind.operand for x in (queries, keys, values)) or is_tiny:
        kind = PLAIN
    few_rows = decoding.tile_rows(gpu, problem)
    if few_rows and isinstance(problem.row_count, int):
        decoding.build(k, epilogue, problem, few_rows, sources)
    elif in_registers.suits(gpu, kind, problem):
        in_registers.build(k, epilogue, problem, kind, sources)
    else:
        in_local_memory.build(k, epilogue, problem, PLAIN if kind.mma.needs_finite_operands else kind, sources)


def _plan_on_cache(node: Node, problem: Problem, gpu: Gpu) -> Plan:
    """One version decodes, and computes its queries as it loads them. Another takes prompts, on the matrix unit."""
    queries, keys = node.inputs[0], as_stored(node.inputs[1])

    def plan(own: Problem, groups: int, min_keys: int, build: Callable[..., None]) -> Plan:
        # The batch does not count, so that a sequence's result is the same in any company.
        tasks = sizes.product(own.heads[1:]) * sizes.ceil_divide(own.row_count, _GROUP_ROWS)
        most = sizes.clamp(sizes.ceil_divide(own.key_count, min_keys), 1, _MAX_SPLITS)
        splits = sizes.clamp(groups * cores_of(gpu) // sizes.maximum(tasks, 1), 1, most)
        own = replace(own, splits=splits, min_split_keys=min_keys)
        return own.plan("attention", node, Read, partial(Read, is_once=True), partial(build, own), combine_splits)

    def for_prompts(condition: Size) -> Plan:
        dtype = keys.dtype if gpu.matrix_unit else FLOAT32
        copy = TensorType(dtype, (queries.shape[0] * condition, *queries.shape[1:]))
        return replace(
            plan(problem, _PROMPT_GROUPS, _MIN_SPLIT_KEYS, _build), prologue=Prologue("copy", 1, [copy], _copy_queries)
        )

    one = replace(problem, query_count=1)
    if not (rows := decoding.tile_rows(gpu, one)):
        return for_prompts(1)
    for_one = plan(one, _DECODING_GROUPS, decoding.block_keys(one, rows), _build_decoding)
    return versioned(sizes.differs(problem.query_count, 1), [(0, lambda _: for_one), (None, for_prompts)])


def _build_decoding(problem: Problem, k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
    decoding.build(k, epilogue, problem, decoding.tile_rows(gpu_of(k.target), problem), sources)


def _copy_queries(k: KernelBuilder, sources: Sequence[Accessor], copy: Output) -> None:
    (queries,), lanes = sources, lanes_dividing(sources[0].shape[-1])
    for vector in parallel_for(k, in_vectors(queries.shape, lanes)):
        with k.vector(lanes):
            index = with_lane(k, vector, queries.shape)
            copy[index] = queries[index]

"""Attention on GPUs: flash attention, with its scores in registers where the MMA allows, and else in local memory.

A few rows, as in decoding, have a kernel of their own.
"""

from __future__ import annotations

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.attention import Problem
from tensorkiln.library.gpu.attention import decoding, in_local_memory, in_registers
from tensorkiln.library.gpu.attention.head import MIN_UNIT_KEYS, PLAIN
from tensorkiln.library.gpu.attention.splits import combine_splits
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read
from tensorkiln.targets import Target

#: Keys are split until each core has as many work-groups as it can hold, each of about so many rows.
_GROUP_ROWS = 64
_MIN_SPLIT_KEYS, _MAX_SPLITS = 128, 64


def plan_attention(node: Node, target: Target) -> Plan | None:
    gpu = gpu_of(target)
    if node.inputs[0].dtype.computed is not FLOAT32 or gpu.max_items < GROUP_ITEMS:
        return None
    problem = Problem.of(node)
    groups = (4 if isinstance(problem.row_count, int) else 3) * cores_of(gpu)
    problem = problem.split_into(groups, _GROUP_ROWS, _MIN_SPLIT_KEYS, _MAX_SPLITS)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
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

    return problem.plan("attention", node, Read, Read, build, combine_splits)

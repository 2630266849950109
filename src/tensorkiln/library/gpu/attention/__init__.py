"""Attention on GPUs: flash attention, with its scores in registers where the MMA allows, and else in local memory."""

from __future__ import annotations

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.attention import Problem
from tensorkiln.library.gpu.attention import in_local_memory, in_registers
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.mma import FmaMma, MmaKind
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read
from tensorkiln.targets import Target

#: Keys are split until each core has so many work-groups, of about that many rows.
_GROUPS_PER_CORE, _GROUP_ROWS = 4, 64
_MIN_SPLIT_KEYS, _MAX_SPLITS = 128, 64
#: A matrix unit takes the weights in 16 bits. Fewer keys than one of its steps gain nothing by it, and are too few for
#: those roundings to average out.
_MIN_UNIT_KEYS = 16


def plan_attention(node: Node, target: Target) -> Plan | None:
    gpu = gpu_of(target)
    if node.inputs[0].dtype.computed is not FLOAT32 or gpu.max_items < GROUP_ITEMS:
        return None
    problem = Problem.of(node).split_into(_GROUPS_PER_CORE * cores_of(gpu), _GROUP_ROWS, _MIN_SPLIT_KEYS, _MAX_SPLITS)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        queries, keys, values, *_ = sources
        kind = tiling.mma_for(gpu, FLOAT32, queries.storage, keys.storage)
        is_tiny = sizes.proves_at_most(problem.key_count, _MIN_UNIT_KEYS - 1)
        if kind.operand is not values.storage or kind.mma.needs_finite_operands or is_tiny:
            kind = MmaKind(FmaMma, FLOAT32)
        kernel = in_registers.build if in_registers.suits(gpu, kind, problem) else in_local_memory.build
        kernel(k, epilogue, problem, kind, sources)

    return problem.plan("attention", node, Read, Read, build, GpuRowReduction)

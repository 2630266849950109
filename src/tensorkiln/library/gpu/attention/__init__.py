"""Attention on GPUs: flash attention, with its scores in registers where the MMA allows, and else in local memory."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.gpu.attention import in_local_memory, in_registers
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.mma import FmaMma, MmaKind
from tensorkiln.library.gpu.partition import GROUP_ITEMS, gpu_of
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read
from tensorkiln.targets import Target


def plan_attention(node: Node, target: Target) -> Plan | None:
    attention, (queries, keys, values, *extras), gpu = node.operator, node.inputs, gpu_of(target)
    assert isinstance(attention, ops.Attention)
    if queries.dtype.computed is not FLOAT32 or gpu.max_items < GROUP_ITEMS:
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        query, key, value, *_ = sources
        kind = tiling.mma_for(gpu, FLOAT32, query.storage, key.storage)
        if kind.operand is not value.storage or kind.mma.needs_finite_operands:
            kind = MmaKind(FmaMma, FLOAT32)
        kernel = in_registers.build if in_registers.suits(gpu, kind, key, value) else in_local_memory.build
        kernel(k, epilogue, attention, kind, *sources)

    reads = [Read(queries), Read(keys), Read(values), *(Read(extra, is_once=True) for extra in extras)]
    pairs = sizes.product(queries.shape[:-1]) * keys.shape[-2]
    return Plan("attention", reads, build, 2 * pairs * (queries.shape[-1] + values.shape[-1]))

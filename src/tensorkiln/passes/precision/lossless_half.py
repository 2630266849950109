"""Lossless half precision: an fp32 weight whose every value fits bf16 or fp16 exactly is stored in 16 bits.

Many checkpoints were trained or published in 16 bits, and upcast on export. The arithmetic stays in fp32 on the same
numbers, so no result changes, while a GEMM of few rows reads half the memory that bounds it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from tensorkiln.graph import Node, Replacement, Rule, Tensor, in_order, rule
from tensorkiln.ops.constants import Constant, is_small
from tensorkiln.ops.matching import both_orders, operands, operator_of
from tensorkiln.passes.scale_folding import per_channel
from tensorkiln.targets import Target

#: Elements are checked this many at a time: first very few, which settle nearly every weight that does not fit.
_SAMPLE, _BLOCK = 64, 1 << 16
#: The low bits of an fp32 significand that each type lacks.
_DROPPED_BITS = {BFLOAT16: 0xFFFF, FLOAT16: 0x1FFF}
#: Every fp16 is a multiple of its smallest subnormal.
_FP16_STEPS_IN_ONE = np.float32(2**24)


def half_types(targets: Sequence[Target]) -> tuple[DType, ...]:
    """Those that are cheap to upcast. None for a GPU, whose matrix units would round the other operand too."""
    if not targets or any(target.gpu for target in targets):
        return ()
    return (BFLOAT16, FLOAT16) if all(target.has_f16_conversion for target in targets) else (BFLOAT16,)


def downcasting_rule(dtypes: Sequence[DType]) -> Rule:
    @cache
    def exact_type(weights: Tensor) -> DType | None:
        # Folded weights are costly to compute, so what they are made from is sampled first.
        samples = [array.flat[array.size // 2 : array.size // 2 + _SAMPLE] for array in _sources(weights)]
        candidates = [dtype for dtype in dtypes if samples and all(_fits(sample, dtype) for sample in samples)]
        values = ops.value_of(weights).ravel("K") if candidates else np.empty(0, np.float32)
        blocks = [values[start : start + _BLOCK] for start in range(0, values.size, _BLOCK)]
        return next((dtype for dtype in candidates if all(_fits(block, dtype) for block in blocks)), None)

    @rule(ops.MatMul)
    def downcast_exact_weights(node: Node) -> Replacement:
        left, weights = node.inputs
        # With more rows, upcasting costs a few percent for no gain.
        is_memory_bound = operator_of(node, ops.MatMul).is_memory_bound
        if not is_memory_bound or weights.dtype is not FLOAT32 or isinstance(weights.operator, ops.Cast):
            return None

        def multiply_by(matrices: Tensor) -> Tensor | None:
            # The kernels look through such a cast, and upcast as they load.
            dtype = exact_type(matrices)
            return dtype and ops.apply(node.operator, left, ops.cast(ops.cast(matrices, dtype), FLOAT32))

        # A scale that was folded into the weights has cost them their exactness. It goes back into the epilogue.
        for matrix, factor in both_orders(operands(weights, "multiply") if weights.rank == 2 else ()):
            if (scale := per_channel(factor, 1)) and (result := multiply_by(matrix)):
                return ops.multiply(result, ops.along(scale, result.rank - 1, result.rank))
        return multiply_by(weights)

    return downcast_exact_weights


def _sources(weights: Tensor) -> list[Array]:
    """The large fp32 constants that it is computed from."""
    assert weights.node
    nodes = in_order([weights.node], lambda node: [source.node for source in node.inputs if source.node])
    constants = ((node.operator, node.outputs[0]) for node in nodes)
    return [x.array for x, y in constants if isinstance(x, Constant) and y.dtype is FLOAT32 and not is_small(y.type)]


def _fits(values: Array, dtype: DType) -> bool:
    if np.bitwise_or.reduce(values.view(np.uint32)) & _DROPPED_BITS[dtype]:
        return False
    if dtype is BFLOAT16:  # It has the exponents of fp32.
        return True
    if not np.abs(values).max() <= FLOAT16.limits.largest:
        return False
    steps = values * _FP16_STEPS_IN_ONE
    return bool((steps == np.rint(steps)).all())

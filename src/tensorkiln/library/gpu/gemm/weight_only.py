"""Matmul with weight-only quantisation on GPUs: weights stay in eight bits or four, and are decoded as they are read.

A GEMM decodes each K block on its way to local memory. A GEMV applies each scale to a sum of several products.
"""

from __future__ import annotations

import functools
import math
import operator

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.graph import Node
from tensorkiln.kernel import Pointer, Value
from tensorkiln.library.gpu.gemm.loops import Gemm
from tensorkiln.library.gpu.gemm.matmul import few_rows, left_matrix
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.packed_codes import codes_per_byte, pack_codes
from tensorkiln.library.plan import Accessor, Plan, Read, row_major
from tensorkiln.library.reduction import Reduction
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Size
from tensorkiln.targets import Target

#: The most steps that share one term of a GEMV, and so one load of their scale.
_RUN = 16


def plan_weight_only_matmul(node: Node, target: Target) -> Plan | None:
    left, codes, scales, zero_points = node.inputs
    if left.dtype.computed is not FLOAT32 or not all(x.is_constant for x in node.inputs[1:]):
        return None
    (blocks, block, columns), per_byte = numbers(codes.shape), codes_per_byte(codes)
    rows, depth, kind = left.shape[:-1], blocks * block, f"matmul by int{8 // per_byte} weights"
    matrices = ops.reshape(scales, (blocks, columns)), pack_codes(codes, per_byte), pack_codes(zero_points, 1)
    reads = [Read(left), *map(Read.dense, matrices)]

    def centered(byte: Value, step: Size, zero: Value) -> Value:
        code = byte.to(INT32) >> step % 2 * 4 & 15 if per_byte == 2 else byte.to(INT32)
        return _as_float(code) - _as_float(zero.to(INT32))

    def operands(batch: Index, a: Accessor, scale: Accessor, packed: Accessor, zero: Accessor) -> tuple[Matrix, Matrix]:
        def locate(column: Index, step: Index) -> tuple[Pointer, Size]:
            return packed.pointer((step[0] // per_byte, *column)), 1

        def decode(byte: Value, column: Index, step: Index) -> Value:
            at = step[0] // block, *column
            return centered(byte, step[0], zero[at]) * scale[at]

        return left_matrix(a, batch, depth), Matrix((columns,), (depth,), locate, scale.storage, False, decode=decode)

    if not (indices := few_rows(rows)):
        gemm = Gemm((), rows, (columns,), (depth,), operands, lambda _, *at: (*at[0], *at[1]), row_major(left.rank))
        return gemm.plan(kind, node.output, reads, target)

    run = math.gcd(block, _RUN)

    def terms(at: Index, a: Accessor, scale: Accessor, packed: Accessor, zero: Accessor) -> list[Value]:
        first, column = at[0] * run, at[1]
        factor, middle = scale[first // block, column], zero[first // block, column]
        loaded = [packed[first // per_byte + byte, column] for byte in range(run // per_byte)]
        weights = [centered(loaded[step // per_byte], step, middle) for step in range(run)]
        products = ([a[*row, first + step] * weight for step, weight in enumerate(weights)] for row in indices)
        return [functools.reduce(operator.add, each) * factor for each in products]

    reduction = Reduction(
        GpuRowReduction,
        (depth // run, columns),
        [0],
        terms,
        lambda at: [(*row, at[1]) for row in indices],
        lambda *_: (row_major(2), row_major(left.rank)),
    )
    return reduction.plan(kind, node.output, reads, target, 2 * run * len(indices))


def _as_float(code: Value) -> Value:
    """The code plus 2²³, by its bits alone, since a GPU converts integers at a fraction of its rate."""
    return (code | 0x4B00_0000).bitcast(FLOAT32)

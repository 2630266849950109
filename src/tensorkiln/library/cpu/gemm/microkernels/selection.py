"""Microkernel selection: the fastest that a target has for a type, and the tile that suits a GEMM's width."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT32, INT8, INT16, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.library.cpu.gemm.microkernels import amx, arm, x86
from tensorkiln.library.cpu.gemm.microkernels.bytes import plain_code_dot
from tensorkiln.library.cpu.gemm.microkernels.protocol import MULTIPLY_ADD, CodeDot, Microkernel, RegisterTile
from tensorkiln.ops.quantized.int16 import Int16MatMul
from tensorkiln.ops.quantized.matmul import LARGEST_SAFE_PAIR, IntegerConv, IntegerMatMul
from tensorkiln.sizes import Size, guess, round_up
from tensorkiln.targets import Target

#: What `precision=` and the kinds of dispatches call the arithmetic on each type of weights.
NAMES = {INT16: "int16", BFLOAT16: "bf16", INT8: "int8"}

#: Each microkernel with the feature that it needs. For each type of weights, the fastest come first.
MICROKERNELS: tuple[tuple[str, Microkernel], ...] = (
    ("avx512f", x86.WINOGRAD_FMA),
    ("amx-int8", amx.TDPBUSD),
    ("avx512vnni", x86.VPDPBUSD),
    ("avxvnni", x86.VPDPBUSD),
    ("avx2", x86.PMADDUBSW),
    ("sse2", x86.PMADDWD_OF_BYTES),
    ("i8mm", arm.USMMLA),
    ("dotprod", arm.SDOT),
    ("neon", arm.SMLAL),
    ("avx512vnni", x86.WINOGRAD_VPDPWSSD),
    ("avx512vnni", x86.VPDPWSSD),
    ("avxvnni", x86.VPDPWSSD),
    ("sse2", x86.PMADDWD),
    ("amx-bf16", amx.TDPBF16PS),
    ("avx512bf16", x86.VDPBF16PS),
    ("bf16", arm.BFMMLA),
)


def microkernels_for(target: Target, weights: DType) -> list[Microkernel]:
    """The fastest first. There are none for a GPU."""
    return [
        each
        for feature, each in MICROKERNELS
        if target.has(feature) and each.right is weights and (target.has_spare_adders or not each.adds_pair_products)
    ]


def code_dot(target: Target, bits: int) -> CodeDot:
    """The fastest for a block format's codes of so many bits."""
    dots = (each.code_dot(target, bits) for each in microkernels_for(target, INT8))
    return next(filter(None, dots), plain_code_dot(target, bits))


def fp32_rate(target: Target) -> float:
    """Of a large GEMM by dense weights."""
    return max((each.rate for each in microkernels_for(target, FLOAT32)), default=1)


def rates_of(target: Target) -> dict[str, float]:
    """For each narrow arithmetic that the target has: how many times as fast as fp32 it is."""
    fp32 = fp32_rate(target)
    return {name: each.rate / fp32 for dtype, name in NAMES.items() for each in microkernels_for(target, dtype)[:1]}


def can_saturate(microkernel: Microkernel) -> bool:
    return isinstance(microkernel, x86.SaturatingDot)


def int8_microkernel(target: Target, weights: Tensor, depth_axis: int) -> Microkernel:
    choices = microkernels_for(target, INT8)
    return next(each for each in choices if not can_saturate(each) or _are_pairs_small(weights, depth_axis))


def _are_pairs_small(weights: Tensor, axis: int) -> bool:
    """Whether each pair of neighbours along the depth is small enough for `pmaddubsw`, whatever it is multiplied by."""
    if not weights.is_constant:
        return False
    codes = np.moveaxis(ops.value_of(weights), axis, 0)
    pairs = codes[:-1:2].astype(np.int16) + codes[1::2]
    return bool(np.abs(pairs).max(initial=0) <= LARGEST_SAFE_PAIR)


def microkernel_of(product: Node, target: Target) -> Microkernel:
    """For a matmul, a convolution or attention."""
    operator = product.operator
    if isinstance(operator, IntegerMatMul | IntegerConv):
        return int8_microkernel(target, product.inputs[1], 1 if isinstance(operator, IntegerConv) else -2)
    if isinstance(operator, Int16MatMul):
        arithmetic: DType | None = INT16
    else:
        assert isinstance(operator, ops.MatMul | ops.Conv | ops.Attention)
        arithmetic = operator.arithmetic
    choices = microkernels_for(target, arithmetic) if arithmetic else []
    return next((each for each in choices if gains_by_pairs(product) or not each.adds_pair_products), MULTIPLY_ADD)


def gains_by_pairs(product: Node) -> bool:
    """Whether Winograd's inner product may serve. It needs a weight, and its slim panels stream more slowly."""
    operator = product.operator
    return (
        not operator.is_memory_bound
        if isinstance(operator, ops.MatMul | Int16MatMul)
        else isinstance(operator, ops.Conv)
    )


def choose_tile(target: Target, dtype: DType, columns: Size, microkernel: Microkernel = MULTIPLY_ADD) -> RegisterTile:
    """The tile that wastes least on a result of this width."""
    dtype = dtype if microkernel is MULTIPLY_ADD else microkernel.sums
    lanes, likely = target.vector_bytes // dtype.itemsize, max(guess(columns), 1)
    shapes = microkernel.shapes(target)
    rows, vectors, _ = max(shapes, key=lambda shape: shape.efficiency / guess(round_up(likely, shape.vectors * lanes)))
    return RegisterTile(dtype, lanes, rows, vectors, microkernel)

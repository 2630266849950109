"""The tuned kernels for GPUs."""

from __future__ import annotations

from functools import partial

from tensorkiln import ops
from tensorkiln.library.attention import plan_key_ranges
from tensorkiln.library.gpu.attention import plan_attention
from tensorkiln.library.gpu.attention.gradient import plan_attention_gradient
from tensorkiln.library.gpu.blocks.matmul import plan_block_matmul, plan_block_rows
from tensorkiln.library.gpu.conv import plan_conv, plan_depthwise, plan_depthwise_gradient, plan_weight_gradient
from tensorkiln.library.gpu.gemm.matmul import plan_gemv, plan_matmul
from tensorkiln.library.gpu.quantize import plan_quantize_rows
from tensorkiln.library.gpu.reduction import GpuRowReduction, plan_group_statistics
from tensorkiln.library.gpu.subpixel_conv import plan_subpixel_conv
from tensorkiln.library.normalization import plan_normalize, plan_normalize_gradient, plan_softmax
from tensorkiln.library.plan import Planners
from tensorkiln.library.reduction import plan_moments, plan_reduce, plan_weighted_sums
from tensorkiln.ops.grad.attention import AttentionGradient
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.grad.normalization import NormalizeGradient
from tensorkiln.ops.nn.key_ranges import KeyRanges
from tensorkiln.ops.nn.moments import GroupStatistics, Moments, WeightedSums
from tensorkiln.ops.quantized.blocks import BlockMatMul, BlockRows
from tensorkiln.ops.quantized.matmul import IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import QuantizeRows

PLANNERS: Planners = {
    ops.Attention: (plan_attention,),
    AttentionGradient: (plan_attention_gradient,),
    BlockMatMul: (plan_block_matmul,),
    BlockRows: (plan_block_rows,),
    ops.Conv: (plan_depthwise, plan_subpixel_conv, plan_conv),
    ConvWeightGradient: (plan_depthwise_gradient, plan_weight_gradient),
    GroupStatistics: (plan_group_statistics,),
    IntegerConv: (plan_depthwise, plan_conv),
    IntegerMatMul: (plan_gemv, plan_matmul),
    ops.MatMul: (plan_gemv, plan_matmul),
    KeyRanges: (partial(plan_key_ranges, GpuRowReduction),),
    Moments: (partial(plan_moments, GpuRowReduction),),
    ops.Normalize: (partial(plan_normalize, GpuRowReduction),),
    NormalizeGradient: (partial(plan_normalize_gradient, GpuRowReduction),),
    QuantizeRows: (plan_quantize_rows,),
    ops.Reduce: (partial(plan_reduce, GpuRowReduction),),
    ops.Softmax: (partial(plan_softmax, GpuRowReduction),),
    WeightedSums: (partial(plan_weighted_sums, GpuRowReduction),),
}

"""The tuned kernels for CPUs."""

from __future__ import annotations

from functools import partial

from tensorkiln import ops
from tensorkiln.library.attention import plan_key_ranges
from tensorkiln.library.cpu.attention import plan_attention
from tensorkiln.library.cpu.attention.gradient import plan_attention_gradient
from tensorkiln.library.cpu.conv.depthwise import plan_depthwise, plan_head, plan_stem
from tensorkiln.library.cpu.conv.depthwise_int8 import plan_integer_depthwise
from tensorkiln.library.cpu.conv.implicit_gemm import plan_16_bit_conv, plan_conv
from tensorkiln.library.cpu.conv.shallow_int8 import plan_shallow_integer_conv
from tensorkiln.library.cpu.conv.stencil import plan_stencil
from tensorkiln.library.cpu.conv.winograd import plan_winograd
from tensorkiln.library.cpu.gemm.blocks.decoding import plan_block_rows, plan_float_block_matmul
from tensorkiln.library.cpu.gemm.blocks.matmul import plan_int8_block_matmul
from tensorkiln.library.cpu.gemm.gemv import plan_gemv
from tensorkiln.library.cpu.gemm.matmul import plan_matmul, plan_split_matmul, plan_transposed_matmul
from tensorkiln.library.cpu.gemm.quantize import plan_quantize_rows, plan_quantize_rows_int16, plan_row_ranges
from tensorkiln.library.cpu.grad.conv import plan_depthwise_gradient, plan_weight_gradient
from tensorkiln.library.cpu.grad.gathers import plan_pooling, plan_segment_sum
from tensorkiln.library.cpu.grad.winograd import plan_winograd_gradient
from tensorkiln.library.cpu.narrow_matmul import plan_narrow_matmul
from tensorkiln.library.cpu.pool import plan_pool
from tensorkiln.library.cpu.reduction import CpuRowReduction
from tensorkiln.library.cpu.sampling import plan_sampling
from tensorkiln.library.cpu.trees.ensemble import plan_trees
from tensorkiln.library.normalization import plan_normalize, plan_normalize_gradient, plan_softmax
from tensorkiln.library.plan import Planners
from tensorkiln.library.reduction import plan_moments, plan_reduce, plan_weighted_sums
from tensorkiln.ops.grad.attention import AttentionGradient
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.grad.embedding import SegmentSum
from tensorkiln.ops.grad.normalization import NormalizeGradient
from tensorkiln.ops.grad.pool import MaxPoolIndices, PoolGradient
from tensorkiln.ops.nn.key_ranges import KeyRanges
from tensorkiln.ops.nn.moments import Moments, WeightedSums
from tensorkiln.ops.nn.resize import WeightedGather
from tensorkiln.ops.quantized.blocks import BlockMatMul, BlockRows
from tensorkiln.ops.quantized.int16 import Int16MatMul, QuantizeRowsInt16
from tensorkiln.ops.quantized.matmul import IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import QuantizeRows, RowRanges
from tensorkiln.ops.special.trees import TreeEnsemble

PLANNERS: Planners = {
    ops.Attention: (plan_attention,),
    AttentionGradient: (plan_attention_gradient,),
    ops.Conv: (plan_stencil, plan_depthwise, plan_16_bit_conv, plan_head, plan_stem, plan_winograd, plan_conv),
    ops.MatMul: (plan_transposed_matmul, plan_narrow_matmul, plan_gemv, plan_split_matmul, plan_matmul),
    ConvWeightGradient: (plan_depthwise_gradient, plan_winograd_gradient, plan_weight_gradient),
    MaxPoolIndices: (plan_pooling,),
    PoolGradient: (plan_pooling,),
    KeyRanges: (partial(plan_key_ranges, CpuRowReduction),),
    Moments: (partial(plan_moments, CpuRowReduction),),
    ops.Normalize: (partial(plan_normalize, CpuRowReduction),),
    NormalizeGradient: (partial(plan_normalize_gradient, CpuRowReduction),),
    ops.Pool: (plan_pool,),
    ops.Reduce: (partial(plan_reduce, CpuRowReduction),),
    ops.Softmax: (partial(plan_softmax, CpuRowReduction),),
    SegmentSum: (plan_segment_sum,),
    TreeEnsemble: (plan_trees,),
    WeightedGather: (plan_sampling,),
    WeightedSums: (partial(plan_weighted_sums, CpuRowReduction),),
    IntegerConv: (plan_integer_depthwise, plan_depthwise, plan_shallow_integer_conv, plan_conv),
    IntegerMatMul: (plan_matmul,),
    Int16MatMul: (plan_matmul,),
    QuantizeRowsInt16: (plan_quantize_rows_int16,),
    BlockMatMul: (plan_int8_block_matmul, plan_float_block_matmul),
    BlockRows: (plan_block_rows,),
    QuantizeRows: (plan_quantize_rows,),
    RowRanges: (plan_row_ranges,),
}

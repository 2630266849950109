"""The tuned kernels for CPUs."""

from __future__ import annotations

from functools import partial

from tensorkiln import ops
from tensorkiln.library.cpu.attention import plan_attention
from tensorkiln.library.cpu.conv import plan_conv
from tensorkiln.library.cpu.depthwise import plan_depthwise
from tensorkiln.library.cpu.depthwise_gradient import plan_depthwise_gradient
from tensorkiln.library.cpu.embeddings import plan_sum_rows
from tensorkiln.library.cpu.few_rows import plan_few_rows
from tensorkiln.library.cpu.matmul import plan_matmul
from tensorkiln.library.cpu.pooling import plan_pooling
from tensorkiln.library.cpu.quantizing import plan_quantize_rows, plan_row_ranges
from tensorkiln.library.cpu.rows import Sweep, plan_moments, plan_reduce, plan_weighted_sums
from tensorkiln.library.cpu.transposed_matmul import plan_transposed_matmul
from tensorkiln.library.cpu.unpacking import plan_levels_matmul
from tensorkiln.library.cpu.weight_gradient import plan_weight_gradient
from tensorkiln.library.cpu.winograd import plan_winograd
from tensorkiln.library.cpu.winograd_gradient import plan_winograd_gradient
from tensorkiln.library.plan import Planners
from tensorkiln.library.rows import plan_normalize, plan_softmax
from tensorkiln.ops.batches import WeightedSums
from tensorkiln.ops.embeddings import SumRows
from tensorkiln.ops.gradients import ConvWeightGradient
from tensorkiln.ops.moments import Moments
from tensorkiln.ops.quantization import QuantizeRows, RowRanges
from tensorkiln.ops.quantized_products import IntegerConv, IntegerMatMul, LevelsMatMul
from tensorkiln.ops.unpooling import LocateMaxima, PoolGradient

PLANNERS: Planners = {
    ops.Attention: (plan_attention,),
    ops.Conv: (plan_depthwise, plan_winograd, plan_conv),
    ops.MatMul: (plan_transposed_matmul, plan_few_rows, plan_matmul),
    ConvWeightGradient: (plan_depthwise_gradient, plan_winograd_gradient, plan_weight_gradient),
    LocateMaxima: (plan_pooling,),
    PoolGradient: (plan_pooling,),
    Moments: (plan_moments,),
    ops.Normalize: (partial(plan_normalize, Sweep),),
    ops.Reduce: (plan_reduce,),
    ops.Softmax: (partial(plan_softmax, Sweep),),
    SumRows: (plan_sum_rows,),
    WeightedSums: (plan_weighted_sums,),
    IntegerConv: (plan_depthwise, plan_conv),
    IntegerMatMul: (plan_matmul,),
    LevelsMatMul: (plan_levels_matmul,),
    QuantizeRows: (plan_quantize_rows,),
    RowRanges: (plan_row_ranges,),
}

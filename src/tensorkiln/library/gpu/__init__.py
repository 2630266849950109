"""The tuned kernels for GPUs."""

from __future__ import annotations

from functools import partial

from tensorkiln import ops
from tensorkiln.library.gpu.attention import plan_attention
from tensorkiln.library.gpu.conv import plan_conv, plan_weight_gradient
from tensorkiln.library.gpu.depthwise import plan_depthwise, plan_depthwise_gradient
from tensorkiln.library.gpu.matmul import plan_few_rows, plan_matmul
from tensorkiln.library.gpu.sums import plan_group_statistics, plan_moments, plan_reduce, plan_weighted_sums
from tensorkiln.library.gpu.sweeps import Sweep
from tensorkiln.library.plan import Planners
from tensorkiln.library.rows import plan_normalize, plan_softmax
from tensorkiln.ops.batches import WeightedSums
from tensorkiln.ops.gradients import ConvWeightGradient
from tensorkiln.ops.moments import GroupStatistics, Moments
from tensorkiln.ops.quantized_products import IntegerConv, IntegerMatMul

PLANNERS: Planners = {
    ops.Attention: (plan_attention,),
    ops.Conv: (plan_depthwise, plan_conv),
    ConvWeightGradient: (plan_depthwise_gradient, plan_weight_gradient),
    GroupStatistics: (plan_group_statistics,),
    IntegerConv: (plan_depthwise, plan_conv),
    IntegerMatMul: (plan_few_rows, plan_matmul),
    ops.MatMul: (plan_few_rows, plan_matmul),
    Moments: (plan_moments,),
    ops.Normalize: (partial(plan_normalize, Sweep),),
    ops.Reduce: (plan_reduce,),
    ops.Softmax: (partial(plan_softmax, Sweep),),
    WeightedSums: (plan_weighted_sums,),
}

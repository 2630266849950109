"""Dynamic quantisation of activations on GPUs: one dispatch finds each row's range, and quantises the row."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.dynamic_quantization import RowQuantizer
from tensorkiln.library.gpu.partition import is_filled_by
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read
from tensorkiln.ops.quantized.qdq import QuantizeRows
from tensorkiln.sizes import product
from tensorkiln.targets import Target


def plan_quantize_rows(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, QuantizeRows)
    (tensor,) = node.inputs
    axes = range(tensor.rank - node.operator.rank, tensor.rank)
    has_row_for_each_warp = is_filled_by(target, 32 * product(tensor.shape[: axes.start]))
    if not has_row_for_each_warp and GpuRowReduction.choose_splits(tensor.shape, axes, target) > 1:
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, scales: ops.Result, zero_points: ops.Result) -> None:
        store, reducer = epilogue(x.order), GpuRowReduction.of(k, x, axes)
        for row in reducer.rows():
            maximum = ops.SCALARS["maximum"].lower
            below, above = reducer.fold_each(row, lambda at: [-x[at], x[at]], maximum, [0, 0], FLOAT32)
            quantize = RowQuantizer.of_range(-below, above)
            with reducer.as_leader():
                scales[row], zero_points[row] = quantize
            for index in reducer.elements(row):
                store(index, quantize(x[index]))

    return Plan("quantize rows", [Read(tensor)], build, 6 * tensor.count)

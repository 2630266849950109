"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT64
from tensorkiln.frontends.onnx.arguments import axes_from
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.layers import widened
from tensorkiln.ops.reduction import Combiner


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else ops.cast(x, FLOAT64)


def sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.reduce("add", ops.multiply(x, x), axes)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = _as_float(x)
    largest = ops.reduce("maximum", x, axes)
    shift = ops.select(ops.less(ops.elementwise("absolute", largest), math.inf), largest, 0)
    return ops.add(ops.log(ops.reduce("add", ops.exp(ops.subtract(x, shift)), axes)), shift)


_COMBINERS: dict[str, Combiner] = {
    "ReduceSum": "add",
    "ReduceProd": "multiply",
    "ReduceMax": "maximum",
    "ReduceMin": "minimum",
}
FORMULAS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceMean": ops.mean,
    "ReduceSumSquare": sum_of_squares,
    "ReduceL1": lambda x, axes: ops.reduce("add", ops.elementwise("absolute", x), axes),
    "ReduceL2": lambda x, axes: ops.sqrt(sum_of_squares(_as_float(x), axes)),
    "ReduceLogSum": lambda x, axes: ops.log(ops.reduce("add", _as_float(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converter(*_COMBINERS, *FORMULAS, harmless=["noop_with_empty_axes"])
def reduce(node: SourceNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    reduced = axes_from(node, axes, x.rank) or range(0 if node.flag("noop_with_empty_axes") else x.rank)
    if node.op_type in _COMBINERS:
        result = ops.reduce(_COMBINERS[node.op_type], x, reduced)
    else:
        result = ops.cast(FORMULAS[node.op_type](widened(x), reduced), x.dtype)
    return result if node.flag("keepdims", True) else ops.squeeze(result, *reduced)

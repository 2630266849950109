"""Reductions, arg-reductions, top-k and cumulative sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, axes_from, checked_axis, one_size
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.indexing import one_hot
from tensorkiln.ops.reduction import Combiner, log_sum_exp, sum_of_squares, vector_norm
from tensorkiln.ops.special.scan import Accumulator, accumulate
from tensorkiln.ops.special.sort import arg_extreme, sort, unique


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else ops.cast(x, FLOAT64)


_COMBINERS: dict[str, Combiner] = {
    "ReduceSum": "add",
    "ReduceProd": "multiply",
    "ReduceMax": "maximum",
    "ReduceMin": "minimum",
}
FORMULAS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceMean": ops.mean,
    "ReduceSumSquare": sum_of_squares,
    "ReduceL1": lambda x, axes: vector_norm(x, 1, axes),
    "ReduceL2": lambda x, axes: vector_norm(_as_float(x), 2, axes),
    "ReduceLogSum": lambda x, axes: ops.log(ops.reduce("add", _as_float(x), axes)),
    "ReduceLogSumExp": lambda x, axes: log_sum_exp(_as_float(x), axes),
}


@converter(*_COMBINERS, *FORMULAS, ignorable=["noop_with_empty_axes"])
def reduce(node: SourceNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    reduced = axes_from(node, axes, x.rank) or range(0 if node.flag("noop_with_empty_axes") else x.rank)
    if node.op_type in _COMBINERS:
        result = ops.reduce(_COMBINERS[node.op_type], x, reduced)
    else:
        result = ops.cast(FORMULAS[node.op_type](ops.upcast(x), reduced), x.dtype)
    return result if node.flag("keepdims", True) else ops.squeeze(result, *reduced)


@converter("ArgMax", "ArgMin")
def arg_max_or_min(node: SourceNode, x: Tensor) -> Tensor:
    axis = node.axis(x.rank, default=0)
    found = arg_extreme(x, axis, is_largest=node.op_type == "ArgMax", prefers_last=node.flag("select_last_index"))
    return found if node.flag("keepdims", True) else ops.squeeze(found, axis)


@converter("Hardmax")
def hardmax(node: SourceNode, x: Tensor) -> Tensor:
    axis = node.axis(x.rank, default=-1 if node.opset >= 13 else 1)
    rows = x if node.opset >= 13 else ops.reshape(x, [*x.shape[:axis], sizes.product(x.shape[axis:])])
    is_largest = one_hot(arg_extreme(rows, axis, is_largest=True), rows.shape[axis], axis)
    return ops.reshape(ops.cast(is_largest, x.dtype), x.shape)


@converter("TopK", ignorable=["sorted"])
def top_k(node: SourceNode, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = as_length(node.integer("k") if k is None else one_size(node, "k", k), "k")
    return sort(x, node.axis(x.rank, default=-1), count, is_descending=node.flag("largest", True))


@converter("Unique")
def unique_slices(node: SourceNode, x: Tensor) -> tuple[Tensor, ...]:
    x, axis = (x, node.axis(x.rank)) if node.has("axis") else (ops.reshape(x, [x.count]), 0)
    return tuple(unique(x, axis, is_sorted=node.flag("sorted", True)))


@converter("CumSum", "CumProd")
def cumulative(node: SourceNode, x: Tensor, axis: Tensor) -> Tensor:
    if axis.count != 1:
        raise ModelError(f"needs one axis, but got {axis.type}")
    along = checked_axis(node.known_integers(axis)[0], x.rank)
    accumulator: Accumulator = "add" if node.op_type == "CumSum" else "multiply"
    return accumulate(accumulator, x, along, is_exclusive=node.flag("exclusive"), is_reversed=node.flag("reverse"))


@converter("LogCumSumExp")
def log_cumulative_sum_exp(node: SourceNode, x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise ModelError(f"needs floats, but got {x.dtype}")
    return accumulate("logaddexp", x, node.axis(x.rank, default=0))

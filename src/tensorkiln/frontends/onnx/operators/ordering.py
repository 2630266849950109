"""Extremes, sorting and running totals along an axis."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.arguments import as_length, one_size
from tensorkiln.frontends.onnx.node import SourceNode, checked_axis
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.scanning import accumulate
from tensorkiln.ops.sorting import distinct, find_extreme, sort


@converter("ArgMax", "ArgMin")
def arg_extreme(node: SourceNode, x: Tensor) -> Tensor:
    axis = node.axis(x.rank, default=0)
    found = find_extreme(x, axis, is_largest=node.op_type == "ArgMax", prefers_last=node.flag("select_last_index"))
    return found if node.flag("keepdims", True) else ops.squeeze(found, axis)


@converter("Hardmax")
def hardmax(node: SourceNode, x: Tensor) -> Tensor:
    axis = node.axis(x.rank, default=-1 if node.opset >= 13 else 1)
    rows = x if node.opset >= 13 else ops.reshape(x, [*x.shape[:axis], sizes.product(x.shape[axis:])])
    positions = ops.along(ops.iota(rows.shape[axis]), axis, rows.rank)
    return ops.reshape(ops.cast(ops.equal(positions, find_extreme(rows, axis, is_largest=True)), x.dtype), x.shape)


@converter("TopK", harmless=["sorted"])
def top_k(node: SourceNode, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = as_length(node.integer("k") if k is None else one_size(node, "k", k), "k")
    return sort(x, node.axis(x.rank, default=-1), count, is_descending=node.flag("largest", True))


@converter("Unique")
def unique(node: SourceNode, x: Tensor) -> tuple[Tensor, ...]:
    x, axis = (x, node.axis(x.rank)) if node.has("axis") else (ops.reshape(x, [x.count]), 0)
    return tuple(distinct(x, axis, is_sorted=node.flag("sorted", True)))


@converter("CumSum", "CumProd")
def cumulate(node: SourceNode, x: Tensor, axis: Tensor) -> Tensor:
    if axis.count != 1:
        raise ModelError(f"needs one axis, but got {axis.type}")
    return accumulate(
        "add" if node.op_type == "CumSum" else "multiply",
        x,
        checked_axis(node.known_integers(axis)[0], x.rank),
        is_exclusive=node.flag("exclusive"),
        is_reversed=node.flag("reverse"),
    )


@converter("LogCumSumExp")
def log_cumulative_sum_exp(node: SourceNode, x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise ModelError(f"needs floats, but got {x.dtype}")
    return accumulate("logaddexp", x, node.axis(x.rank, default=0))

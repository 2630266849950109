"""Conversions that take the place of tf2onnx's own, which work round what old runtimes lacked.

It compares integers as floats, selects by multiplying, which spreads NaN, rounds integer quotients towards zero, and
reverses through `ReverseSequence`. Each function here changes one node of tf2onnx's graph in place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import helper
from tf2onnx.graph import Graph
from tf2onnx.utils import make_name

_RENAMED = {
    "Less": "Less",
    "LessEqual": "LessOrEqual",
    "Greater": "Greater",
    "GreaterEqual": "GreaterOrEqual",
    "Maximum": "Max",
    "Minimum": "Min",
    "SelectV2": "Where",
}


def _rename(op_type: str, graph: Graph, node: Any) -> None:
    node.type = op_type


def _constant(graph: Graph, values: Any) -> str:
    return str(graph.make_const(make_name("constant"), np.array(values, np.int64)).output[0])


def _select(graph: Graph, node: Any) -> None:
    """A vector of conditions chooses whole rows."""
    node.type, rank = "Where", graph.get_rank(node.input[1])
    if graph.get_rank(node.input[0]) == 1 and rank > 1:
        column = graph.make_node("Unsqueeze", [node.input[0], _constant(graph, range(1, rank))])
        graph.replace_inputs(node, [column.output[0], *node.input[1:]])


def _reverse(graph: Graph, node: Any) -> None:
    axes = node.inputs[1].get_tensor_value()
    bounds = [[-1] * len(axes), [np.iinfo(np.int64).min] * len(axes), axes, [-1] * len(axes)]
    node.type = "Slice" if axes else "Identity"
    graph.replace_inputs(node, [node.input[0], *(_constant(graph, each) for each in bounds if axes)])


def _floor_divide(graph: Graph, node: Any) -> None:
    a, b = node.input
    if _is_integer(graph, a):
        node.type = "Div"
        multiple = graph.make_node("Sub", [a, graph.make_node("Mod", [a, b]).output[0]])
        graph.replace_inputs(node, [multiple.output[0], b])
    else:
        node.type = "Floor"
        graph.replace_inputs(node, graph.make_node("Div", [a, b]).output)


def _floor_remainder(graph: Graph, node: Any) -> None:
    a, b = node.input
    node.type = "Mod" if _is_integer(graph, a) else "Sub"
    if node.type == "Sub":
        quotient = graph.make_node("Floor", graph.make_node("Div", [a, b]).output)
        graph.replace_inputs(node, [a, graph.make_node("Mul", [quotient.output[0], b]).output[0]])


def _is_integer(graph: Graph, name: str) -> bool:
    return helper.tensor_dtype_to_np_dtype(graph.get_dtype(name)).kind in "iu"


CORRECTIONS: dict[str, Callable[[Graph, Any], None]] = {
    **{op: partial(_rename, op_type) for op, op_type in _RENAMED.items()},
    "Select": _select,
    "ReverseV2": _reverse,
    "FloorDiv": _floor_divide,
    "FloorMod": _floor_remainder,
}

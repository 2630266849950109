"""Transpose sinking, for channels-last models, whose converter puts a transpose on each side of every convolution.

The bias, the batch norm and the activation then follow their convolution directly, so they are part of its layer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import NodeProto, helper

from tensorkiln.dtypes import Array
from tensorkiln.frontends.onnx.graph_utils import domain_of

_CHANNELS_FIRST = ("Conv", "MaxPool", "AveragePool")
_ELEMENTWISE = {
    *("Identity", "Add", "Sub", "Mul", "Div", "Neg", "Max", "Min", "Clip"),
    *("Relu", "LeakyRelu", "Elu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf"),
}


def sink_transposes(
    nodes: Sequence[NodeProto], constant: Callable[[str], Array | None]
) -> tuple[list[NodeProto], dict[str, Array]] | None:
    """The nodes, of which some are then unused, and the weights that they need too. None if nothing can be moved."""
    windowed = {node.output[0] for node in nodes if node.op_type in _CHANNELS_FIRST}
    #: For each transposed tensor, its source and the permutation.
    sources: dict[str, tuple[str, tuple[int, ...]]] = {}
    result, weights, aliases, has_moved = [], dict[str, Array](), dict[str, str](), False
    for original in nodes:
        node = NodeProto()
        node.CopyFrom(original)
        node.input[:] = [aliases.get(name, name) for name in node.input]
        result.append(node)
        orders = {sources[name][1] for name in node.input if name in sources}
        if node.op_type == "Transpose" and node.attribute:
            order, (x,), (y,) = tuple(node.attribute[0].ints), node.input, node.output
            if x in windowed:
                sources[y] = x, order
            elif orders == {tuple(np.argsort(order))}:
                aliases[y] = sources[x][0]
        elif node.op_type in _ELEMENTWISE and not domain_of(node) and len(orders) == 1:
            (order,), (y,) = orders, node.output
            others = {name: constant(name) for name in node.input if name and name not in sources}
            arrays = {name: x for name, x in others.items() if x is not None and x.ndim <= len(order)}
            if len(arrays) < len(others):
                continue
            moved = {name: sources[name][0] for name in node.input if name in sources}
            for name, x in arrays.items():
                if x.ndim:
                    moved[name] = f"{y}/{name}"
                    weights[moved[name]] = x[(None,) * (len(order) - x.ndim)].transpose(np.argsort(order))
            node.input[:] = [moved.get(name, name) for name in node.input]
            node.output[0] = f"{y}/channels_first"
            result.append(helper.make_node("Transpose", node.output, [y], f"{y}/channels_last", perm=order))
            sources[y], has_moved = (node.output[0], order), True
    return (result, weights) if has_moved else None

"""TensorFlow's own operators, which tf2onnx leaves in the standard domain when it has no conversion for them.

`Expm1` and `Log1p` are with the other functions of one argument.
"""

from __future__ import annotations

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32
from tensorkiln.frontends.onnx.file.protos import GraphProto
from tensorkiln.frontends.onnx.graph_utils import name_of
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import bitcast
from tensorkiln.ops.shapes import update_slice

#: Each with the attributes that matter.
LEFT_BY_TF2ONNX: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Erfc", "Expm1", "Log1p", "Inv", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py", "TruncateMod"], ()),
    "Bucketize": ("boundaries",),
    "Bitcast": ("type",),
    "BroadcastArgs": (),
    "XlaDynamicUpdateSlice": (),
}


@converter("Erfc")
def erfc(node: SourceNode, x: Tensor) -> Tensor:
    return ops.elementwise("erfc", x)


def replace_erfc(graph: GraphProto) -> None:
    """With `1 - Erf`, for a file that other runtimes are to open. Keras's GELU needs none of its relative accuracy."""
    from onnx.helper import make_node

    nodes = []
    for node in graph.node:
        if node.op_type != "Erfc":
            nodes.append(node)
            continue
        (x,), (y,) = node.input, node.output
        nodes += [
            make_node("Erf", [x], [f"{y}/erf"], f"{name_of(node)}/Erf"),
            make_node("Constant", [], [f"{y}/one"], value_float=1.0),
            make_node("Sub", [f"{y}/one", f"{y}/erf"], [y], node.name),
        ]
    if len(nodes) > len(graph.node):
        graph.ClearField("node")
        graph.node.extend(nodes)


@converter("Inv")
def inverse(node: SourceNode, x: Tensor) -> Tensor:
    return ops.divide(1, x)


@converter("TruncateMod")
def truncated_remainder(node: SourceNode, x: Tensor, y: Tensor) -> Tensor:
    return ops.elementwise("fmod", x, y)


@converter("MulNoNan")
def multiply_unless_zero(node: SourceNode, x: Tensor, y: Tensor) -> Tensor:
    return ops.select(ops.equal(y, 0), 0, ops.multiply(x, y))


@converter("Xdivy", "Xlogy", "Xlog1py")
def zero_where_first_is(node: SourceNode, x: Tensor, y: Tensor) -> Tensor:
    if node.op_type == "Xdivy":
        result = ops.divide(x, y)
    else:
        result = ops.multiply(x, ops.elementwise("log" if node.op_type == "Xlogy" else "log1p", y))
    return ops.select(ops.equal(x, 0), 0, result)


@converter("Bucketize")
def bucketize(node: SourceNode, x: Tensor) -> Tensor:
    """The number of boundaries that the value is not below, so NaN is in the last bucket."""
    boundaries = ops.constant(np.array(node.numbers("boundaries", []), np.float32))
    x = ops.unsqueeze(x if x.dtype.is_float else ops.cast(x, boundaries.dtype), x.rank)
    has_passed = ops.elementwise("not", ops.less(x, ops.cast(boundaries, x.dtype)))
    return ops.squeeze(ops.reduce("add", ops.cast(has_passed, INT32), [x.rank - 1]), x.rank - 1)


@converter("Bitcast", limits="The two types have one width.")
def reinterpret(node: SourceNode, x: Tensor) -> Tensor:
    return bitcast(x, node.dtype("type"))


@converter("XlaDynamicUpdateSlice")
def dynamic_update_slice(node: SourceNode, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """An update that would overhang is moved back."""
    axes = zip(ops.as_sizes(starts), x.shape, update.shape, strict=True)
    return update_slice(x, update, [sizes.clamp(start, 0, whole - part) for start, whole, part in axes])


@converter("BroadcastArgs")
def broadcast_shapes(node: SourceNode, first: Tensor, second: Tensor) -> Tensor:
    shape = ops.broadcast_shape(tuple(ops.as_sizes(first)), tuple(ops.as_sizes(second)))
    return ops.from_sizes(shape, dtype=first.dtype)

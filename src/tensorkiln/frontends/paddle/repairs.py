"""What paddle2onnx's graph lacks: Paddle's names, and the attributes that it drops without a word."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.onnx.graph_utils import bodies_of
from tensorkiln.frontends.paddle.program import Operator, Program


def repair(graph: GraphProto, program: Program, outputs: Sequence[str]) -> None:
    """`outputs` are an old model's own names for them."""
    _name_nodes(graph, {result: op.name for op in program.operators for result in op.results})
    for operator in program.operators:
        if replacement := _replacement(operator):
            _replace(graph, operator, replacement)
    for port in (*graph.input, *graph.output):
        for dimension in port.type.tensor_type.shape.dim:
            if dimension.HasField("dim_param"):
                dimension.ClearField("dim_param")
    for port, name in zip_longest(graph.output, outputs):
        # A reduction of all axes is given the shape [1], as in old versions of Paddle.
        is_scalar = port.type.tensor_type.HasField("shape") and not port.type.tensor_type.shape.dim
        _finish_output(graph, port, name or port.name, "Squeeze" if is_scalar else "Identity")


def _finish_output(graph: GraphProto, port: ValueInfoProto, name: str, op_type: str) -> None:
    """Put one more node in front of an output, and give that its name."""
    if (name, op_type) == (port.name, "Identity"):
        return
    inner = f"{port.name}/converted"
    _rename(graph, port.name, inner)
    graph.node.append(helper.make_node(op_type, [inner], [name], name))
    port.name = name


def _rename(graph: GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            if old in names:
                names[:] = [new if name == old else name for name in names]
        for body in bodies_of(node):
            _rename(body, old, new)


def _name_nodes(graph: GraphProto, owners: dict[str, str]) -> None:
    """A node takes the name of the operator whose result it gives, or else leads to."""
    for node in reversed(graph.node):
        if (owner := next((owners[name] for name in node.output if name in owners), None)) is None:
            continue
        for name in node.input:
            owners.setdefault(name, owner)
        node.name = owner
        _qualify_bodies(node, owner)


def _qualify_bodies(node: NodeProto, owner: str) -> None:
    for inner in (inner for body in bodies_of(node) for inner in body.node):
        inner.name = f"{owner}/{inner.name or inner.op_type}"
        _qualify_bodies(inner, owner)


def _replacement(operator: Operator) -> tuple[NodeProto, list[float]] | None:
    """For an operator that is converted as if its attributes had their defaults: a node, and its further inputs."""
    attributes = operator.attributes
    match operator.type.rstrip("_"):
        case "gelu" if attributes.get("approximate"):
            return helper.make_node("Gelu", [], [], approximate="tanh"), []
        case "hardtanh" if (bounds := [attributes.get("t_min", -1), attributes.get("t_max", 1)]) != [-1, 1]:
            return helper.make_node("Clip", [], []), bounds
    return None


def _replace(graph: GraphProto, operator: Operator, replacement: tuple[NodeProto, list[float]]) -> None:
    if not operator.results:
        raise UnsupportedError(f"paddle2onnx would change the meaning of '{operator.name}', inside a branch or a loop.")
    (new, numbers), result = replacement, operator.results[0]
    own = [node for node in graph.node if node.name == operator.name]
    made = {name for node in own for name in node.output}
    source = next(name for node in own for name in node.input if name not in made)
    next(node for node in own if result in node.output).output[0] = f"{result}/unused"
    new.name, new.input[:], new.output[:] = operator.name, [source], [result]
    for place, number in enumerate(numbers):
        name = f"{result}/{place}"
        graph.initializer.append(helper.make_tensor(f"{name}/double", TensorProto.DOUBLE, [], [number]))
        graph.node.append(helper.make_node("CastLike", [f"{name}/double", source], [name], operator.name))
        new.input.append(name)
    graph.node.append(new)

"""Subgraphs of `If` and `Loop`: construction, closure conversion and cloning.

A body is built open: its nodes read the enclosing graph's tensors directly, so all that is known of those stays known.
Closing it turns each free tensor into a capture, which is an input of the body, or into a copy if it is a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.graph import Graph, Node, Tensor, TensorType, building, current_graph, current_origins, in_order
from tensorkiln.ops.constants import Iota, Sizes
from tensorkiln.ops.forms import View
from tensorkiln.ops.views import strided_slice
from tensorkiln.sizes import Shape, Size, Symbol, symbols_of


@contextmanager
def open_body(body: Graph) -> Iterator[Graph]:
    """Add nodes to an open body. After an error the body is discarded. Otherwise close, splice or discard it."""
    try:
        with building(body, current_origins()):
            yield body
    except BaseException:
        discard(body)
        raise
    _forget_reads(body)


def discard(body: Graph) -> None:
    """Leave no trace of an open body on the tensors around it."""
    _forget_reads(body)
    for node in body.nodes:
        node.remove()
    body.nodes = []


def splice(body: Graph) -> None:
    """Inline an open body into the graph that is being built."""
    current_graph().nodes += body.nodes
    body.nodes = []


def close(*bodies: Graph) -> list[Tensor]:
    """The captures: the free tensors of any of the bodies. Each body gets a further input for every one."""
    for body in bodies:
        copies: dict[Tensor, Tensor] = {}
        for tensor in _free_tensors(body):
            if is_rematerializable(tensor):
                _redirect(body, tensor, copy_into(body, tensor, copies))
    captures = list(dict.fromkeys(tensor for body in bodies for tensor in _free_tensors(body)))
    for body in bodies:
        for tensor in captures:
            body.inputs.append(Tensor(tensor.type, name=tensor.name))
            _redirect(body, tensor, body.inputs[-1])
        body.tidy()
    return drop_unused_inputs(bodies, captures)


def drop_unused_inputs(bodies: Sequence[Graph], captures: Sequence[Tensor]) -> list[Tensor]:
    """The captures that some body reads. They are the last inputs of each, which loses those for the others."""
    first = len(bodies[0].inputs) - len(captures)
    used = [index for index in range(len(captures)) if any(body.inputs[first + index].uses for body in bodies)]
    for body in bodies:
        body.inputs[first:] = [body.inputs[first + index] for index in used]
    return [captures[index] for index in used]


def is_rematerializable(tensor: Tensor) -> bool:
    """Whether a body should recompute it, not capture it: weights are then still packed, and sizes stay symbolic."""
    while tensor.node and isinstance(tensor.operator, View):
        tensor = tensor.node.inputs[0]
    return tensor.is_constant or isinstance(tensor.operator, Sizes | Iota)


def copy_into(graph: Graph, tensor: Tensor, copies: dict[Tensor, Tensor]) -> Tensor:
    """Compute the tensor in another graph too, from those that have `copies` there. Arrays are shared."""

    def needs(node: Node) -> list[Node]:
        return [source.node for source in node.inputs if source.node and source not in copies]

    if tensor not in copies:
        assert tensor.node is not None
        copy_nodes(graph, list(in_order([tensor.node], needs)), copies)
    return copies[tensor]


def copy_nodes(
    graph: Graph, nodes: Iterable[Node], copies: dict[Tensor, Tensor], change: Callable[[Size], Size] | None = None
) -> None:
    """Append copies of the nodes, which read the `copies` of their inputs and add their own results to those."""
    for node in nodes:
        operator = node.operator.map_sizes(change) if change else node.operator
        graph.nodes.append(Node(operator, [copies[tensor] for tensor in node.inputs], node.origins))
        for old, new in zip(node.outputs, graph.nodes[-1].outputs, strict=True):
            new.name, new.known = old.name, old.known
            # A type rule may infer another expression for a changed size than the tensor's readers expect.
            with building(graph, node.origins):
                copies[old] = with_equal_shape(new, tuple(map(change, old.shape))) if change else new


def with_equal_shape(x: Tensor, shape: Shape) -> Tensor:
    """The tensor, retyped with other expressions for its sizes. The caller guarantees that they are equal."""
    return strided_slice(x, (0,) * x.rank, (1,) * x.rank, shape)


def with_sizes(body: Graph, change: Callable[[Size], Size]) -> Graph:
    """A copy of a closed body, with every size changed."""
    types = [TensorType(tensor.dtype, tuple(map(change, tensor.shape))) for tensor in body.inputs]
    copy = Graph(Tensor(type, name=tensor.name) for type, tensor in zip(types, body.inputs, strict=True))
    copies = dict(zip(body.inputs, copy.inputs, strict=True))
    copy_nodes(copy, body.nodes, copies, change)
    copy.outputs = [copies[tensor] for tensor in body.outputs]
    copy.exports = tuple(map(change, body.exports))
    return copy


def defined_in(*bodies: Graph) -> frozenset[Symbol]:
    return frozenset(symbol for body in bodies for node in body.nodes for symbol in node.operator.defines)


def _free_tensors(body: Graph) -> list[Tensor]:
    own = {*body.inputs, *(tensor for node in body.nodes for tensor in node.outputs)}
    return list(dict.fromkeys(x for node in (*body.nodes, body.sink) for x in node.inputs if x not in own))


def _redirect(body: Graph, outer: Tensor, inner: Tensor) -> None:
    members = {*body.nodes, body.sink}
    for user in [user for user in outer.uses if user in members]:
        user.inputs[user.inputs.index(outer)] = inner
        outer.uses.remove(user)
        inner.uses.append(user)


def _forget_reads(body: Graph) -> None:
    """Sizes that the body read from a tensor outside it have no value anywhere else."""
    inner = defined_in(body)
    for tensor in _free_tensors(body):
        if tensor.read_as and symbols_of(*tensor.read_as) & inner:
            tensor.read_as = None

"""Activation checkpointing (Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016) on a joint graph.

The backward pass gets its own copy of whatever it reads from inside a checkpoint. The copy starts from barriers on the
checkpoint's inputs, without which CSE would merge it with the original again.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, Node

from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.frontends.torch.symbols import example_of
from tensorkiln.frontends.torch.translation import REPEATS, is_size_arithmetic
from tensorkiln.graph import Tensor
from tensorkiln.ops.grad.barrier import barrier

#: Keys of a node's `meta`: the number of the checkpoint that it lies in, and whether it is of the backward pass.
CHECKPOINT, IS_BACKWARD = "checkpoint", "is_backward"

torch.library.define("tensorkiln::barrier", "(Tensor x) -> Tensor")


@converter("tensorkiln::barrier")
def _barrier(call: Call, x: Tensor) -> Tensor:
    return barrier(x)


def rematerialize(graph: Graph, batch: Collection[Node]) -> None:
    """Each copy goes just before its first reader. `batch` has the placeholders that activations come from."""
    inner = {node for node in graph.nodes if _is_inner(node)}
    if not inner:
        return
    activations = _computed_from(graph, batch)
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node in inner:
            copied = graph.node_copy(node, lambda operand: copies.get(operand, operand))
            copied.meta[REPEATS] = node
        else:
            copied = graph.call_function(torch.ops.tensorkiln.barrier.default, (node,))
            copied.meta = dict(node.meta)
        return copied

    def needs_copy(node: Node) -> bool:
        is_float = isinstance(x := example_of(node), torch.Tensor) and x.is_floating_point()
        return node not in copies and (node in inner or (is_float and node in activations))

    positions = {node: position for position, node in enumerate(graph.nodes)}
    for reader in [node for node in graph.nodes if node.meta.get(IS_BACKWARD)]:
        saved = inner.intersection(reader.all_input_nodes)
        needed, pending = set[Node](), list(saved)
        while pending:
            if (node := pending.pop()) not in needed and needs_copy(node):
                needed.add(node)
                pending += node.all_input_nodes if node in inner else ()
        with graph.inserting_before(reader):
            for node in sorted(needed, key=positions.__getitem__):
                copies[node] = copy(node)
        for node in saved:
            reader.replace_input_with(node, copies[node])


def _is_inner(node: Node) -> bool:
    """Whether it is computed in a checkpoint, and is none of that checkpoint's results."""
    if (number := node.meta.get(CHECKPOINT)) is None or node.op != "call_function":
        return False
    if node.target is not operator.getitem and (is_size_arithmetic(node) or isinstance(example_of(node), torch.SymInt)):
        return False
    return all(user.meta.get(CHECKPOINT) == number or user.meta.get(IS_BACKWARD) for user in node.users)


def _computed_from(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    """From their elements, and not from their sizes alone."""
    found = set(sources)
    for node in graph.nodes:
        if not is_size_arithmetic(node) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found

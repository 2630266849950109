"""Checks a graph against its own rules."""

from __future__ import annotations

from tensorkiln.errors import CompilerError
from tensorkiln.graph.structure import Graph


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    undefined = {symbol for node in graph.nodes for symbol in node.operator.defines}
    for node in (*graph.nodes, graph.sink):
        if node.is_removed:
            raise CompilerError(f"{node} was removed, but is still in its graph")
        for tensor in node.inputs:
            if tensor not in defined:
                raise CompilerError(f"{node} reads {tensor} before it is made")
            if tensor.uses.count(node) != node.inputs.count(tensor):
                raise CompilerError(f"the uses of {tensor} do not list {node} rightly")
        if early := node.operator.symbols & undefined:
            raise CompilerError(f"{node} needs {set(early)} before it has a value")
        if (types := node.infer()) != [tensor.type for tensor in node.outputs]:
            raise CompilerError(f"{node} gives {types}, but its results are {node.outputs}")
        for body in node.operator.graphs:
            verify(body)
        defined.update(node.outputs)
        undefined.difference_update(node.operator.defines)

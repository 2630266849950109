"""A graph as text."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tensorkiln.graph.structure import Graph, Node, Tensor


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, ""))


def _lines(graph: Graph, numbers: dict[Tensor, int], indent: str) -> Iterator[str]:
    def name(tensor: Tensor) -> str:
        return f"%{numbers.setdefault(tensor, len(numbers))}"

    def declared(tensors: list[Tensor]) -> str:
        return ", ".join(f"{name(tensor)}: {tensor.type}" for tensor in tensors)

    yield f"{indent}graph({declared(graph.inputs)}):"
    for node in graph.nodes:
        results = f"{declared(node.outputs)} = " if node.outputs else ""
        operands = ", ".join([*map(name, node.inputs), *_attributes(node)])
        source = f"  # {', '.join(node.origins)}" if node.origins else ""
        yield f"{indent}  {results}{node.operator.name}({operands}){source}"
        for body in node.operator.graphs:
            yield from _lines(body, numbers, indent + "    ")
    yield f"{indent}  return {', '.join(map(name, graph.outputs))}"


def _attributes(node: Node) -> Iterator[str]:
    for field in dataclasses.fields(node.operator):
        attribute = getattr(node.operator, field.name)
        if field.repr and not isinstance(attribute, Graph) and attribute is not node.operator.name:
            yield f"{field.name}={attribute!r}"

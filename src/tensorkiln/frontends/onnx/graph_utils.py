"""Utilities on ONNX's graph protos: names, subgraphs, free variables and topological order."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.file.protos import AttributeProto, FunctionProto, GraphProto, NodeProto
from tensorkiln.frontends.onnx.node import as_text

#: Of bodies and function calls together.
MAX_NESTING = 32
#: A converter may write several nodes for one of the framework's, whose name they all have under this metadata key.
ORIGIN = "tensorkiln.origin"


def name_of(node: NodeProto) -> str:
    origin = next((entry.value for entry in node.metadata_props if entry.key == ORIGIN), node.name)
    return as_text(origin) or f"{as_text(node.op_type)}:{as_text(next(filter(None, node.output), ''))}"


def domain_of(node: NodeProto | FunctionProto) -> str:
    return "" if node.domain == "ai.onnx" else as_text(node.domain)


def bodies_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def names_read_by(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its bodies take from around them."""
    yield from filter(None, node.input)
    for body in bodies_of(node):
        own = {declared.name for declared in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        read = [*(name for inner in body.node for name in names_read_by(inner)), *(out.name for out in body.output)]
        yield from (name for name in read if name not in own)


def sorted_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str], given: Container[str] = ()) -> list[NodeProto]:
    """The nodes that the outputs need, each after those that it reads, and otherwise in the file's order."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ModelError(f"Node '{name_of(node)}' gives '{as_text(name)}', a name that is already taken.")
            producers[name] = index

    needs: dict[int, list[int]] = {}
    waiting = [producers[name] for name in outputs if name in producers]
    while waiting:
        if (index := waiting.pop()) not in needs:
            needs[index] = [producers[name] for name in names_read_by(nodes[index]) if name in producers]
            waiting += needs[index]

    done: dict[int, None] = {}
    for root in sorted(needs):
        path = {} if root in done else {root: iter(needs[root])}
        while path:
            index = next(reversed(path))
            needed = next((other for other in path[index] if other not in done), None)
            if needed is None:
                done[path.popitem()[0]] = None
            elif needed in path:
                raise _cycle([nodes[other] for other in list(path)[list(path).index(needed) :]])
            else:
                path[needed] = iter(needs[needed])
    return [nodes[index] for index in done]


def _cycle(nodes: Sequence[NodeProto]) -> ModelError:
    through = ", ".join(f"'{name_of(node)}'" for node in nodes[1:6]) + (", ..." if len(nodes) > 6 else "")
    return ModelError(
        f"Node '{name_of(nodes[0])}' depends on its own output{through and f' through {through}'}: "
        "the graph has a cycle."
    )

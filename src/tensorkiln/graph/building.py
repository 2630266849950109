"""Where new nodes go. The functions of `ops` add to whichever graph is being built in this thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorkiln.graph.operator import Operator
from tensorkiln.graph.structure import Graph, Node, Tensor

_site: ContextVar[tuple[Graph, tuple[str, ...]]] = ContextVar("site")


@contextmanager
def building(graph: Graph, origins: tuple[str, ...] = ()) -> Iterator[Graph]:
    token = _site.set((graph, origins))
    try:
        yield graph
    finally:
        _site.reset(token)


def current_graph() -> Graph:
    return _site.get()[0]


def current_origins() -> tuple[str, ...]:
    return _site.get()[1]


def add_node(operator: Operator, *inputs: Tensor) -> Node:
    graph, origins = _site.get()
    graph.nodes.append(Node(operator, inputs, origins))
    return graph.nodes[-1]


def merge_origins(*origins: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in origins for name in names))

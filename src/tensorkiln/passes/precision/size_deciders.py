"""The nodes on whose values the size of an output depends, as a voice's durations decide the length of its sound.

Such a size is rounded or counted, so the least error can change it. These nodes stay in float in every precision.
"""

from __future__ import annotations

from collections import defaultdict

from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.ops.control.if_loop import Loop
from tensorkiln.sizes import Symbol, symbols_of

DECIDES_A_SIZE = "the size of an output depends on it"


def size_deciders(graph: Graph) -> set[Node]:
    pending: list[Tensor | Symbol] = [symbol for output in graph.outputs for symbol in symbols_of(*output.shape)]
    definers = [node for body in graph.walk() for node in body.nodes if node.operator.defines or node.operator.graphs]
    sources = _indirect_sources(definers)
    seen: set[Tensor | Symbol] = set()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        pending += sources[each]
        if isinstance(each, Tensor):
            pending += symbols_of(*each.shape)
            if each.node and not each.node.operator.graphs:
                pending += [*each.node.inputs, *each.node.operator.symbols]
    return {each.node for each in seen if isinstance(each, Tensor) and each.node}


def _indirect_sources(nodes: list[Node]) -> dict[Tensor | Symbol, list[Tensor | Symbol]]:
    """What each symbol is made from, and each tensor that enters or leaves a body."""
    sources: dict[Tensor | Symbol, list[Tensor | Symbol]] = defaultdict(list)
    for node in nodes:
        operator, bodies = node.operator, node.operator.graphs
        control = [*operator.symbols, *(symbol for body in bodies for symbol in symbols_of(*body.exports))]
        loop = operator if isinstance(operator, Loop) else None
        for symbol in (*operator.defines, *(loop.varying if loop else ())):
            sources[symbol] += control if bodies else node.inputs
        for body in bodies:
            for outer, inner in zip(node.outputs, body.outputs, strict=True):
                sources[outer] += [inner, *control]
            for number, (inner, outer) in enumerate(zip(body.inputs, node.inputs, strict=True)):
                sources[inner].append(outer)
                if loop and number < loop.carried:
                    sources[inner].append(body.outputs[number])
                    sources[node.outputs[number]].append(outer)
    return sources

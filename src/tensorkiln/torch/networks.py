"""From a graph that `Tracing` gives to a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tensorkiln import ops
from tensorkiln.dtypes import INT64
from tensorkiln.frontends.torch.exported import input_type, relate, signature_of
from tensorkiln.frontends.torch.symbols import example_of, guess_of
from tensorkiln.frontends.torch.translation import Translation
from tensorkiln.graph import Graph, Network, Tensor, TensorType, building

#: The last input of a network that draws random numbers.
SEED = "random seed"


def new_seed() -> int:
    """From PyTorch's generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(1 << 62, (), device="cpu"))


class Draft:
    """A network in the making, whose inputs are `first`, then these placeholders by name, then `last`."""

    def __init__(
        self, placeholders: Mapping[str, Node], first: Sequence[Tensor] = (), last: Sequence[Tensor] = ()
    ) -> None:
        given = {
            node: Tensor(input_type(name, example_of(node).dtype, example_of(node).shape), name=name)
            for name, node in placeholders.items()
        }
        self.graph, self._translation = Graph([*first, *given.values(), *last]), Translation()
        self._translation.seed = self._seed = Tensor(TensorType(INT64, ()), name=SEED)
        with building(self.graph, ("inputs",)):
            self._translation.values.update(relate(given, self._translation.symbols))

    def bind_integer(self, placeholder: Node, scalar: Tensor) -> None:
        """Says which input holds the value of an integer."""
        number = example_of(placeholder)
        with building(self.graph, ("inputs",)):
            size = ops.read_size(scalar, ops.any_integer(scalar.name, guess_of(number)))
            self._translation.symbols.bind(number, size)

    def translate(self, graph: torch.fx.Graph, others: Mapping[Node, Tensor] | None = None) -> None:
        """`others` are the values of the remaining placeholders."""
        self._translation.values.update(others or {})
        with building(self.graph):
            self._translation.run(graph.nodes)

    def value(self, node: Node) -> Any:
        with building(self.graph):
            return self._translation.value(node)

    def network(self, outputs: Mapping[str, Tensor]) -> Network:
        graph = self.graph
        graph.outputs = list(outputs.values())
        graph.tidy()
        graph.inputs += [self._seed] if self._seed.uses else []
        inputs = [signature_of(tensor.name, tensor.type) for tensor in graph.inputs]
        return Network(graph, inputs, [signature_of(name, tensor.type) for name, tensor in outputs.items()])

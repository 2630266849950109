"""The reference interpreter: runs a graph in NumPy, for constant folding, diagnostics and tests only."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tensorkiln.dtypes import FLOAT64, Array, DType
from tensorkiln.errors import CompilerError
from tensorkiln.graph.operator import TensorType
from tensorkiln.graph.structure import Graph, Network, Node, Tensor
from tensorkiln.sizes import Size, Symbol, as_atom, evaluate


class Interpreter:
    """If `in_fp64`, every float is a float64 and nothing is rounded to its own type."""

    def __init__(self, *, in_fp64: bool = False, hook: Callable[[Tensor, Array], None] | None = None) -> None:
        self.in_fp64 = in_fp64
        self.hook = hook
        self.sizes: dict[Symbol, int] = {}
        #: The node that is running.
        self.node: Node | None = None

    def evaluate(self, size: Size) -> int:
        return evaluate(size, self.sizes)

    def bind(self, type: TensorType, array: Array) -> None:
        """Give each axis that is a bare symbol the array's size."""
        for size, actual in zip(type.shape, array.shape, strict=True):
            if isinstance(symbol := as_atom(size), Symbol):
                self.sizes[symbol] = actual

    def run_network(self, network: Network, feeds: Mapping[str, Array]) -> dict[str, Array]:
        arrays = [np.asarray(feeds[signature.name]) for signature in network.inputs]
        for signature, array in zip(network.inputs, arrays, strict=True):
            self.bind(signature.type, array)
        results = self.run(network.graph, arrays)
        return {signature.name: result for signature, result in zip(network.outputs, results, strict=True)}

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """The symbols of the inputs' sizes must have been bound."""
        return self.run_nodes(graph.nodes, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs)

    def run_nodes(self, nodes: Iterable[Node], given: Mapping[Tensor, Array], wanted: Sequence[Tensor]) -> list[Array]:
        nodes = list(nodes)
        arrays = {tensor: self._held(array, tensor.dtype) for tensor, array in given.items()}
        readers = Counter([*wanted, *(tensor for node in nodes for tensor in node.inputs)])
        for node in nodes:
            results = self.run_node(node, [arrays[tensor] for tensor in node.inputs])
            arrays.update(zip(node.outputs, results, strict=True))
            readers.subtract(node.inputs)
            for tensor in {*node.inputs, *node.outputs}:
                if not readers[tensor]:
                    del arrays[tensor]
        return [arrays[tensor] for tensor in wanted]

    def run_node(self, node: Node, inputs: Sequence[Array]) -> list[Array]:
        self.node = node
        upcast = (self._computed(array, tensor.dtype) for array, tensor in zip(inputs, node.inputs, strict=True))
        with np.errstate(all="ignore"):
            results = node.operator.interpret(self, *(inputs if node.operator.moves_only else upcast))
            listed = results if isinstance(results, Sequence) else [results]
            arrays = [self._held(result, tensor.dtype) for result, tensor in zip(listed, node.outputs, strict=True)]
        for tensor, array in zip(node.outputs, arrays, strict=True):
            if array.shape != tuple(map(self.evaluate, tensor.shape)):
                raise CompilerError(f"the reference of {node} gave the shape {array.shape} for {tensor.type}")
            if self.hook:
                self.hook(tensor, array)
        return arrays

    def _held(self, array: Array, dtype: DType) -> Array:
        return np.asarray(array).astype((FLOAT64 if self.in_fp64 and dtype.is_float else dtype).numpy, copy=False)

    def _computed(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype.computed.numpy) if dtype.is_storage and array.dtype == dtype.numpy else array

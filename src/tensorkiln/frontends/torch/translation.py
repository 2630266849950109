"""Turns the nodes of an FX graph into ours, one at a time."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tensorkiln import ops, sizes
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.torch.call import Call, origin_of
from tensorkiln.frontends.torch.registry import converters
from tensorkiln.frontends.torch.symbols import SYMBOLIC, Symbols, expression_of
from tensorkiln.frontends.torch.tensors import as_array, check_tensor, dtype_of, example_of
from tensorkiln.graph import Graph, Tensor, building, current_graph


class Refusal(UnsupportedError):  # noqa: N818
    """These nodes cannot be translated, each for its reason."""

    def __init__(self, reasons: dict[Node, str]) -> None:
        self.reasons = reasons
        places: dict[str, list[str]] = {}
        for node, reason in reasons.items():
            places.setdefault(f"{operator_name(node)} {reason}", []).append(origin_of(node))
        lines = (
            f"  {what} (in '{first}'{f' and {len(rest)} more' if rest else ''})"
            for what, (first, *rest) in places.items()
        )
        super().__init__("the module uses operators that Tensorkiln cannot compile:\n" + "\n".join(lines))


def operator_name(node: Node) -> str:
    return str(
        node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", node)
    )


def reason_to_refuse(node: Node) -> str | None:
    """What can be seen without translating it."""
    if node.op != "call_function" or node.target is operator.getitem or is_arithmetic_on_sizes(node):
        return None
    if node.target not in converters():
        return "is not supported"
    try:
        for example in tree_leaves([example_of(each) for each in (node, *node.all_input_nodes)]):
            if isinstance(example, torch.Tensor):
                check_tensor(example)
    except UnsupportedError as error:
        return str(error)
    return None


def is_arithmetic_on_sizes(node: Node) -> bool:
    """Whether its value is an expression of symbols that other nodes define."""
    is_number = isinstance(example_of(node), (*SYMBOLIC, int, float))
    is_query = not isinstance(node.target, torch._ops.OpOverload) or node.target.__name__.startswith("sym_")
    return node.op == "call_function" and is_number and is_query and node.target is not operator.getitem


class Translation:
    """Adds to the graph that is being built. The caller first gives `values` those of the placeholders."""

    def __init__(self, symbols: Symbols | None = None) -> None:
        self.symbols = symbols or Symbols()
        self.values: dict[Node, Any] = {}

    def run(self, nodes: Iterable[Node]) -> None:
        graph = current_graph()
        for node in nodes:
            if node.op == "call_function":
                with _blaming(graph, node):
                    self.values[node] = self._translate(node)

    def value(self, argument: Any) -> Any:
        """Of a node, or of a structure with nodes in it."""
        return torch.fx.node.map_aggregate(argument, self._leaf)

    def _leaf(self, argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return dtype_of(argument)
        if not isinstance(argument, Node):
            return argument
        if argument not in self.values:
            self.values[argument] = self._late(argument)
        return self.values[argument]

    def _late(self, node: Node) -> Any:
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return ops.constant(as_array(attribute)) if isinstance(attribute, torch.Tensor) else attribute
        example = example_of(node)
        return self.symbols.value(example) if isinstance(example, SYMBOLIC) else example

    def _translate(self, node: Node) -> Any:
        if node.target is operator.getitem:
            results, number = self.value(node.args)
            return _named(results[number], node)
        if is_arithmetic_on_sizes(node):
            return self._late(node)
        converter = converters()[node.target]
        positional, named = map(self.value, converter.arguments(node))
        result = converter.function(Call(node, self.symbols), *positional, **named)
        return _named(self._conformed(result, example_of(node)), node)

    def _conformed(self, result: Any, example: Any) -> Any:
        """With PyTorch's types, and with sizes spelled as PyTorch spells them, so that equal ones are seen to be."""
        if result is None or example is None:
            return None
        if isinstance(example, tuple | list):
            results = [result] if isinstance(result, Tensor) else result
            return [self._conformed(*pair) for pair in zip(results, example, strict=False)]
        if not isinstance(example, torch.Tensor):
            self.symbols.bind(example, result)
            return result
        result = ops.cast(result, dtype_of(example.dtype))
        if result.rank != example.dim():
            # Only axes of size 1 differ: those that a reduction keeps, or that stood in for none.
            ops.require(sizes.equals(result.count, 1) if not example.dim() else 0, "gives a tensor of the wrong rank")
            return ops.reshape(result, ())
        for number, size in zip(example.shape, result.shape, strict=True):
            if isinstance(number, torch.SymInt) and not self.symbols.knows(expression_of(number)):
                self.symbols.bind(number, size)
        shape = self.symbols.shape(example.shape)
        return result if result.shape == shape else ops.with_shape(result, shape)


def _named(value: Any, node: Node) -> Any:
    if isinstance(value, Tensor):
        value.name = value.name or node.name
    return value


@contextmanager
def _blaming(graph: Graph, node: Node) -> Iterator[None]:
    origin = origin_of(node)
    try:
        with building(graph, (origin,)):
            yield
    except Refusal:
        raise
    except UnsupportedError as error:
        raise Refusal({node: str(error)}) from None
    except (ModelError, InputError) as error:
        raise ModelError(f"Node '{origin}' ({operator_name(node)}) {str(error).rstrip('.')}.") from error

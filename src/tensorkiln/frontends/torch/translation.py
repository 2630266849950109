"""The FX interpreter that imports a graph: it calls each node's converter, in order."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.torch.call import COMPLEX_TYPES, Call, as_complex, constant_of, origin_of, part_type
from tensorkiln.frontends.torch.registry import Converter, complex_converters, converters
from tensorkiln.frontends.torch.symbols import SYMBOLIC, Symbols, example_of, expression_of
from tensorkiln.graph import Graph, Tensor, building, current_graph
from tensorkiln.ops.control.bodies import open_body
from tensorkiln.ops.control.if_loop import as_condition, branch
from tensorkiln.ops.grad.barrier import barrier
from tensorkiln.ops.special.fft import Complex
from tensorkiln.ops.special.random import random_key
from tensorkiln.runtime.torch_tensors import check_tensor, dtype_of
from tensorkiln.torch_internals.dispatcher import OpOverload, pytree

#: Keys of a node's `meta`: the user's file and line, and an earlier node whose random numbers it draws again.
LINE, REPEATS = "line", "repeats"


class UnsupportedNodesError(UnsupportedError):
    """These nodes cannot be translated, each for its reason."""

    def __init__(self, reasons: dict[Node, str]) -> None:
        self.reasons = reasons
        nodes: dict[str, list[Node]] = {}
        for node, reason in reasons.items():
            nodes.setdefault(f"{operator_name(node)} {reason}", []).append(node)
        lines = (
            f"  {what} (in '{origin_of(first)}'{f' and {len(rest)} more' if rest else ''})"
            + (f", at {line}" if (line := first.meta.get(LINE)) else "")
            for what, (first, *rest) in nodes.items()
        )
        super().__init__("the module uses operators that Tensorkiln cannot compile:\n" + "\n".join(lines))


class NodeError(ModelError):
    """A node refuses its arguments, whatever the inputs."""

    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason
        super().__init__(f"Node '{origin_of(node)}' ({operator_name(node)}) {reason}.")


def summary_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def operator_name(node: Node) -> str:
    return str(node.target if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node))


def unsupported_reason(node: Node) -> str | None:
    """Why the node cannot be compiled, as far as shows without translating it."""
    if node.op != "call_function" or node.target is operator.getitem or is_size_arithmetic(node):
        return None
    if node.target is torch.ops.higher_order.cond:
        branches = (_attribute(branch_module) for branch_module in node.args[1:3] if isinstance(branch_module, Node))
        inner = [each for branch_module in branches for each in branch_module.graph.nodes]
        reasons = (f"holds {operator_name(each)}, which {why}" for each in inner if (why := unsupported_reason(each)))
        return next(reasons, None)
    if _converter_of(node) is None:
        return "is not supported" + " for complex numbers" * (node.target in converters())
    try:
        for example in _tensors_around(node):
            if not (example.is_cpu and example.layout is torch.strided and example.dtype in COMPLEX_TYPES):
                check_tensor(example)
    except UnsupportedError as error:
        return str(error)
    return None


def _tensors_around(node: Node) -> list[torch.Tensor]:
    examples = pytree.tree_leaves([example_of(each) for each in (node, *node.all_input_nodes)])
    return [example for example in examples if isinstance(example, torch.Tensor)]


def _converter_of(node: Node) -> Converter | None:
    is_complex = any(example.is_complex() for example in _tensors_around(node))
    return (complex_converters() if is_complex else converters()).get(node.target)


def is_size_arithmetic(node: Node) -> bool:
    """Whether its value is an expression of symbols that other nodes define."""
    is_number = isinstance(example_of(node), (*SYMBOLIC, int, float))
    is_query = not isinstance(node.target, OpOverload) or node.target.__name__.startswith("sym_")
    return node.op == "call_function" and is_number and is_query and node.target is not operator.getitem


class Translation:
    """Adds to the graph that is being built. The caller first gives `values` those of the placeholders."""

    def __init__(self, symbols: Symbols | None = None) -> None:
        self.symbols = symbols or Symbols()
        self.values: dict[Node, Any] = {}
        #: An int64 scalar that decides all random numbers. Without one, they differ at each run.
        self.seed: Tensor | None = None
        self._draws = itertools.count()
        self._keys: dict[Node, Tensor] = {}

    def run(self, nodes: Iterable[Node]) -> None:
        graph = current_graph()
        for node in nodes:
            if node.op == "call_function":
                with _attributing_errors(graph, node):
                    self.values[node] = self._translate(node)

    def value(self, argument: Any) -> Any:
        """Of a node, or of a structure with nodes in it."""
        return torch.fx.node.map_aggregate(argument, self._leaf)

    def _new_key(self, node: Node) -> Tensor:
        """Draws differ in their high bits, so a seed may simply count the runs."""
        if earlier := node.meta.get(REPEATS):
            return barrier(self._keys[earlier])
        self._keys[node] = key = random_key(None) if self.seed is None else ops.add(self.seed, next(self._draws) << 40)
        return key

    def _leaf(self, argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return dtype_of(part_type(argument))
        if not isinstance(argument, Node):
            return argument
        if argument not in self.values:
            self.values[argument] = self._value_from_metadata(argument)
        return self.values[argument]

    def _value_from_metadata(self, node: Node) -> Any:
        if node.op == "get_attr":
            attribute = _attribute(node)
            return constant_of(attribute) if isinstance(attribute, torch.Tensor) else attribute
        example = example_of(node)
        return self.symbols.value(example) if isinstance(example, SYMBOLIC) else example

    def _translate(self, node: Node) -> Any:
        if node.target is operator.getitem:
            results, number = self.value(node.args)
            return _named(results[number], node)
        if is_size_arithmetic(node):
            return self._value_from_metadata(node)
        if node.target is torch.ops.higher_order.cond:
            return self._conformed(self._branch(*self.value(node.args)), example_of(node))
        converter, call = _converter_of(node), Call(node, self.symbols, partial(self._new_key, node))
        assert converter is not None
        positional, named = map(self.value, converter.arguments(node))
        if converter.linear_arguments is None:
            result = converter.function(call, *positional, **named)
        else:
            parts = [as_complex(x) if n in converter.linear_arguments else (x, x) for n, x in enumerate(positional)]
            result = Complex(*(converter.function(call, *(x[part] for x in parts), **named) for part in range(2)))
        return _named(self._conformed(result, example_of(node)), node)

    def _branch(
        self, condition: Any, then: GraphModule, otherwise: GraphModule, operands: Sequence[Any]
    ) -> list[Tensor]:
        holds = as_condition(ops.cast(condition, BOOL)) if isinstance(condition, Tensor) else condition
        bodies, results = (Graph(), Graph()), []
        for body, branch_module in zip(bodies, (then, otherwise), strict=True):
            # What a branch reads from data means nothing outside it.
            inner = Translation(self.symbols.copy())
            inner.seed, inner._draws = self.seed, self._draws
            inner.values.update(zip(branch_module.graph.find_nodes(op="placeholder"), operands, strict=True))
            with open_body(body):
                inner.run(branch_module.graph.nodes)
                results.append(inner.value(branch_module.graph.output_node().args[0]))
        if not all(isinstance(result, Tensor) for each in results for result in each):
            raise UnsupportedError("with results other than real tensors is not supported")
        return branch(holds, *bodies, list(zip(*results, strict=True)))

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
        if isinstance(result, Complex):
            real, imaginary = (self._conformed(part, example) for part in result)
            if example.is_complex():
                return Complex(real, imaginary)
            return ops.elementwise("or", real, imaginary) if real.dtype is BOOL else real
        result = ops.cast(result, dtype_of(part_type(example.dtype)))
        if result.rank != example.dim():
            # Only axes of size 1 differ: those that a reduction keeps, or that stood in for none.
            ops.require(sizes.equals(result.count, 1) if not example.dim() else 0, "gives a tensor of the wrong rank")
            return ops.reshape(result, ())
        for number, size in zip(example.shape, result.shape, strict=True):
            if isinstance(number, torch.SymInt) and not self.symbols.knows(expression_of(number)):
                self.symbols.bind(number, size)
        shape = self.symbols.shape(example.shape)
        return result if result.shape == shape else ops.with_shape(result, shape)


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _named(value: Any, node: Node) -> Any:
    if isinstance(value, Tensor):
        value.name = value.name or node.name
    return value


@contextmanager
def _attributing_errors(graph: Graph, node: Node) -> Iterator[None]:
    try:
        with building(graph, (origin_of(node),)):
            yield
    except (UnsupportedNodesError, NodeError, MemoryError):
        raise
    except UnsupportedError as error:
        raise UnsupportedNodesError({node: str(error)}) from None
    except (ModelError, InputError) as error:
        raise NodeError(node, str(error).rstrip(".")) from error
    except Exception as error:
        raise UnsupportedNodesError({node: f"has arguments that are not understood ({summary_of(error)})"}) from error

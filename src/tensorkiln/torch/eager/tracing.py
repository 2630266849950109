"""Tracing one eager operator, with symbolic sizes, into a network and the interface by which calls use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.builder import SEED, NetworkBuilder
from tensorkiln.frontends.torch.declined import declined_reason
from tensorkiln.frontends.torch.strides import memory_order
from tensorkiln.frontends.torch.symbols import example_of, expression_of
from tensorkiln.frontends.torch.translation import UnsupportedNodesError
from tensorkiln.graph import Network, building
from tensorkiln.ops.checks import ReadSize
from tensorkiln.ops.data_checks import Asserted
from tensorkiln.torch.eager.memory import Order, Shape
from tensorkiln.torch.tracing import FakeTracer, inputs_and_outputs, prune_to
from tensorkiln.torch_internals.dispatcher import pytree
from tensorkiln.torch_internals.tracing import PythonPrinter, original_expression


class AbstractInput(NamedTuple):
    """The abstract value of an argument that is an input of the compiled code."""

    dtype: torch.dtype
    #: A tensor's axes as they lie in memory. None is for a number, and for a size, whose shape is `(size, 0)`.
    order: Order | None
    #: In memory order: the sizes that are constants, and None for those that may vary.
    sizes: tuple[int | None, ...]
    #: Roughly the logarithm of its count of elements. Tiles that suit one magnitude are slow for another.
    magnitude: int = 0


class AbstractCall(NamedTuple):
    function: Callable[..., Any]
    #: The positional and the named ones, with an `AbstractInput` for each input.
    arguments: tuple[list[Any], dict[str, Any]]
    #: Whether a result that is an input stands for that very tensor, and not for a copy.
    is_mutable: bool
    decompositions: dict[Any, Callable[..., Any]]


@dataclass(frozen=True)
class Interface:
    """All that a call needs to know of a trace. It is JSON, so that a later process need not trace.

    The network's outputs are the new values of the inputs in `changed`, and then the fresh results.
    """

    #: The inputs' shapes that were traced.
    examples: Sequence[Sequence[int]]
    #: A Python expression of the inputs' sizes: whether the network is valid for them.
    guard: str
    #: Another, for the fresh results' shapes in memory order. It is None if they depend on elements.
    shapes: str | None
    #: The index among the inputs' sizes of each symbol in that.
    symbols: dict[str, int]
    changed: list[int]
    #: Of each fresh result, the order of its axes and the name of its type.
    results: list[tuple[Sequence[int], str]]
    #: What the operator returns, in which a tensor is its index among the inputs and then the fresh results.
    returned: Any
    is_random: bool
    #: Whether it asserts something of elements, or reads a size from one.
    checks_elements: bool
    has_integers: bool

    def accepts(self, shapes: Sequence[Shape]) -> bool:
        named = {f"t{index}": size for index, size in enumerate(_flat(shapes))}
        return not self.guard or bool(eval(_compiled(self.guard), dict(SYMPY_INTERP), {"L": named}))

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape] | None:
        if self.shapes is None:
            return None
        sizes = _flat(shapes)
        named = {name: sizes[index] for name, index in self.symbols.items()}
        return [tuple(map(int, each)) for each in eval(_compiled(self.shapes), dict(SYMPY_INTERP), named)]


def trace(call: AbstractCall, shapes: Sequence[Sequence[int]]) -> tuple[Network, Interface]:
    # We are inside a kernel, where the thread has most of the dispatcher turned off.
    with ThreadPoolExecutor(1) as fresh_thread:
        return fresh_thread.submit(_Trace(call).run, shapes).result()


class _Trace:
    def __init__(self, call: AbstractCall) -> None:
        self._call = call
        self._leaves, self._structure = pytree.tree_flatten(call.arguments, _is_input)
        self._inputs: list[AbstractInput] = list(filter(_is_input, self._leaves))
        self._results: list[tuple[Sequence[int], str]] = []
        self._returned: Any = None

    def run(self, shapes: Sequence[Sequence[int]]) -> tuple[Network, Interface]:
        tracer = FakeTracer(environment := ShapeEnv())
        examples = [
            tracer.dynamic_tensor(shape, [axis for axis, size in enumerate(each.sizes) if size is None], each.dtype)
            for each, shape in zip(self._inputs, shapes, strict=True)
        ]
        sizes = _flat([x.shape for x in examples])
        symbols = {str(original_expression(x)): index for index, x in enumerate(sizes) if isinstance(x, torch.SymInt)}
        try:
            graph = tracer.graph_of(self._on_stored, examples, self._call.decompositions).graph
        except UnsupportedError:
            raise
        except Exception as error:  # Fake tensors and decompositions fail in many ways.
            first_line = str(error).strip().partition("\n")[0]
            raise UnsupportedError(f"PyTorch cannot trace it ({type(error).__name__}: {first_line})") from error
        placeholders, outputs = inputs_and_outputs(graph)
        changed = [index for index, node in enumerate(placeholders) if outputs[index] is not node]
        fresh = outputs[len(placeholders) :]
        prune_to(graph, outputs := [*(outputs[index] for index in changed), *fresh])
        if reasons := {node: reason for node in graph.nodes if (reason := declined_reason(node, is_on_cpu=False))}:
            raise UnsupportedNodesError(reasons)
        network = _network(graph, outputs)
        interface = Interface(
            examples=shapes,
            guard=environment.produce_guards_expression(sizes, ignore_static=False) or "",
            shapes=_source_of([example_of(node).shape for node in fresh], symbols),
            symbols=symbols,
            changed=changed,
            results=self._results,
            returned=self._returned,
            is_random=network.inputs[-1].name == SEED,
            checks_elements=any(isinstance(node.operator, ReadSize | Asserted) for node in network.graph.nodes),
            has_integers=any(x.order is not None and not x.dtype.is_floating_point for x in self._inputs),
        )
        return network, interface

    def _on_stored(self, *given: torch.Tensor) -> list[torch.Tensor]:
        """The operator, from and to tensors whose axes are in memory order."""
        values = list(map(_as_argument, self._inputs, given))
        rest = iter(values)
        leaves = [next(rest) if _is_input(leaf) else leaf for leaf in self._leaves]
        positional, named = pytree.tree_unflatten(leaves, self._structure)
        results = self._call.function(*positional, **named)
        aliases = {id(value): index for index, value in enumerate(values) if self._call.is_mutable}
        fresh: list[torch.Tensor] = []

        def numbered(result: torch.Tensor) -> int:
            if id(result) in aliases:
                return aliases[id(result)]
            self._results.append((order := memory_order(result), str(result.dtype).removeprefix("torch.")))
            fresh.append(result if order == sorted(order) else result.permute(order))
            return len(given) + len(fresh) - 1

        if not all(leaf is None or torch.is_tensor(leaf) for leaf in pytree.tree_leaves(results)):
            raise UnsupportedError("it gives more than tensors")
        self._returned = pytree.tree_map_only(torch.Tensor, numbered, results)
        return [*given, *fresh]


def _network(graph: torch.fx.Graph, outputs: Sequence[torch.fx.Node]) -> Network:
    builder = NetworkBuilder(is_seeded=True)
    builder.add_placeholders({f"argument {index}": x for index, x in enumerate(graph.find_nodes(op="placeholder"))})
    with building(builder.graph):
        builder.run(graph.nodes)
        results = {f"result {index}": builder.value(node) for index, node in enumerate(outputs)}
    return builder.finish(results)


def _source_of(shapes: Sequence[Sequence[Any]], symbols: dict[str, int]) -> str | None:
    expressions = [list(map(expression_of, shape)) for shape in shapes]
    if any(str(symbol) not in symbols for size in _flat(expressions) for symbol in size.free_symbols):
        return None
    printer = PythonPrinter()
    return "[" + ", ".join(f"[{', '.join(map(printer.doprint, shape))}]" for shape in expressions) + "]"


def _as_argument(kind: AbstractInput, stored: torch.Tensor) -> Any:
    if kind.order is None:
        return stored.shape[0] if kind.sizes else stored.item()
    is_in_order = list(kind.order) == sorted(kind.order)
    return stored if is_in_order else stored.permute([kind.order.index(axis) for axis in range(stored.dim())])


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, AbstractInput)


def _flat(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    return [size for shape in shapes for size in shape]


@lru_cache(4096)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<sizes>", "eval")

"""Outlining of repeated layers, so that AOTAutograd traces each kind of layer once.

In Dynamo's graph, calls of submodules that have the same nodes become calls of one opaque operator. The first of them
is traced alone, as a template. `inline` then copies that into AOTAutograd's graph for each call, so the compiler gets
the graph that it would have had anyway, and still fuses across layers.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from tensorkiln.frontends.torch.decompositions import decompositions
from tensorkiln.frontends.torch.symbols import SYMBOLIC, example_of, expression_of, guess_of
from tensorkiln.torch.tracing import inputs_and_outputs
from tensorkiln.torch_internals.dispatcher import pytree, without_dispatch_modes
from tensorkiln.torch_internals.dynamo import is_plain_effect
from tensorkiln.torch_internals.tensors import storage_id
from tensorkiln.torch_internals.tracing import (
    FakeTensor,
    FunctionalTensorMode,
    detect_fake_mode,
    dispatch_functionalize,
)

#: A call of the opaque operator costs as much as tracing a few nodes.
_MIN_NODES = 8
_STACK = "nn_module_stack"


@dataclass
class _Layer:
    """The nodes of one call of a submodule."""

    nodes: list[Node]
    #: How many modules are around it.
    depth: int

    @cached_property
    def stack(self) -> dict[str, Any]:
        return dict(list(self.nodes[0].meta[_STACK].items())[: self.depth + 1])

    @property
    def operands(self) -> list[Node]:
        own = set(self.nodes)
        return list(dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes if x not in own))

    @property
    def results(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]

    def signature(self) -> Hashable | None:
        """Equal for layers that compute the same, if their symbolic sizes are equal. None if it must stay as it is."""
        operands, results = self.operands, self.results
        if (
            len(self.nodes) < _MIN_NODES
            or any("unbacked_bindings" in node.meta for node in self.nodes)
            or not all(_is_plain_tensor(x) or isinstance(x, torch.SymInt) for x in map(_example, operands))
            or not all(size.node.has_hint() for size in _symbolic_sizes(operands))
            or not (results and all(map(_is_plain_tensor, map(_example, results))))
        ):
            return None
        names = {node: f"%{number}" for number, node in enumerate([*operands, *self.nodes])}
        calls = [(node.target, repr(map_arg((node.args, node.kwargs), names.__getitem__))) for node in self.nodes]
        paths = [_path(node.meta[_STACK]).removeprefix(_path(self.stack)) for node in self.nodes]
        types = [_type_of(_example(node), lambda size: f"{type(size)} {guess_of(size)}") for node in operands]
        return *calls, *paths, *types, *map(names.__getitem__, results), self.has_aliases

    @property
    def has_aliases(self) -> bool:
        return _share_memory([x for x in map(_example, self.operands) if torch.is_tensor(x)])

    def as_module(self) -> GraphModule:
        graph = torch.fx.Graph()
        values = {node: graph.placeholder(node.name) for node in self.operands}
        for node in self.nodes:
            values[node] = graph.node_copy(node, values.__getitem__)
        graph.output([values[node] for node in self.results])
        return GraphModule({}, graph)


@dataclass(eq=False)
class _Template:
    """A layer as a pure ATen graph."""

    module: GraphModule
    #: Of the submodule that was traced.
    path: str
    #: The places among the tensors of those that it writes to. Their new values are its first results.
    written: list[int]


#: By their `id`, which is how the opaque operator names them. Dynamo's graph keeps them alive.
_templates: weakref.WeakValueDictionary[int, _Template] = weakref.WeakValueDictionary()


@torch.library.custom_op("tensorkiln::layer", mutates_args=())
def _layer(template: int, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
    raise AssertionError("`inline` leaves no call of this operator")


@_layer.register_fake
def _layer_types(template: int, *operands: Any) -> list[torch.Tensor]:
    return [_fresh(example_of(node)) for node in inputs_and_outputs(_templates[template].module.graph)[1]]


def outline(module: GraphModule) -> None:
    """It guards that the layers' symbolic sizes stay equal: each layer's KV cache comes with symbols of its own."""
    graph = module.graph
    if not all(_example(node) is not None or is_plain_effect(node) for node in graph.nodes):
        return
    for node in reversed(graph.nodes):
        is_size = isinstance(_example(node), torch.SymInt) and "unbacked_bindings" not in node.meta
        if node.op == "call_function" and is_size and not node.users:
            graph.erase_node(node)
    for depth in range(max(len(node.meta.get(_STACK, ())) for node in graph.nodes)):
        kinds: defaultdict[Hashable, list[_Layer]] = defaultdict(list)
        for layer in _layers(graph, depth):
            kinds[layer.signature()].append(layer)
        for first, *others in (layers for kind, layers in kinds.items() if kind and len(layers) > 1):
            sizes = _symbolic_sizes(first.operands)
            for other in others:
                for size, same in zip(sizes, _symbolic_sizes(other.operands), strict=True):
                    bool(size == same)
            function = _outlined(first.as_module(), _path(first.stack), first.has_aliases)
            for layer in first, *others:
                _replace(layer, function)
    module.recompile()


def inline(module: GraphModule) -> None:
    graph = module.graph
    for call in graph.find_nodes(op="call_function", target=torch.ops.tensorkiln.layer.default):
        key, tensors, numbers = call.args
        template, path = _templates[key], _path(call.meta[_STACK])
        inputs, outputs = inputs_and_outputs(template.module.graph)
        values: dict[Node, Any] = dict(zip(inputs, [*tensors, *numbers], strict=True))
        with graph.inserting_before(call):
            for node in template.module.graph.nodes:
                if node.op == "get_attr":
                    setattr(module, name := f"{node.target}_{key}", getattr(template.module, node.target))
                    values[node] = graph.create_node("get_attr", name)
                    values[node].meta.update(node.meta)
                elif node.op == "call_function":
                    values[node] = graph.node_copy(node, values.__getitem__)
                    inner = _path(node.meta.get(_STACK, call.meta[_STACK])).removeprefix(template.path)
                    values[node].meta[_STACK] = {"": (path + inner, None)}
        for item in list(call.users):
            item.replace_all_uses_with(values[outputs[item.args[1]]])
            graph.erase_node(item)
        graph.erase_node(call)
    module.recompile()


def _layers(graph: torch.fx.Graph, depth: int) -> Iterator[_Layer]:
    def call_at_depth(node: Node) -> str | None:
        return next(itertools.islice(node.meta.get(_STACK, ()), depth, None), None)

    calls = [node for node in graph.nodes if node.op in ("call_function", "call_method")]
    return (_Layer(list(nodes), depth) for key, nodes in itertools.groupby(calls, call_at_depth) if key)


def _replace(layer: _Layer, function: Callable[..., Any]) -> None:
    graph, results = layer.nodes[0].graph, layer.results
    with graph.inserting_before(layer.nodes[-1]):
        call = graph.call_function(function, tuple(layer.operands))
        call.meta[_STACK] = layer.stack
        for number, node in enumerate(results):
            item = graph.call_function(operator.getitem, (call, number))
            item.meta["example_value"] = _example(node)
            node.replace_all_uses_with(item)
    for node in reversed(layer.nodes):
        graph.erase_node(node)


def _outlined(module: GraphModule, path: str, has_aliases: bool) -> Callable[..., Any]:
    templates: dict[Hashable, _Template | None] = {}

    def repeated_layer(*operands: Any) -> Any:
        """It traces only when AOTAutograd calls it, since only then are the strides and autocast's state known."""
        if detect_fake_mode(operands) is None or torch.is_grad_enabled():
            return module(*operands)
        tensors, numbers = _by_kind(operands)
        devices = [x.device.type for x in tensors]
        autocast = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in devices]
        key = *autocast, *(_type_of(x, expression_of) for x in operands)
        if key not in templates:
            templates[key] = _trace(module, operands, path)
        if (template := templates[key]) is None or (template.written and has_aliases):
            return Interpreter(module).run(*operands)
        _templates[id(template)] = template
        results = _layer(id(template), tensors, numbers)
        for place in template.written:
            tensors[place].copy_(results.pop(0))
        return results

    return repeated_layer


def _by_kind(operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return [x for x in operands if torch.is_tensor(x)], [x for x in operands if not torch.is_tensor(x)]


def _trace(module: GraphModule, operands: Sequence[Any], path: str) -> _Template | None:
    """None if the opaque operator would hide something: memory that tensors share, or a change to their shapes."""
    tensors, numbers = _by_kind(operands)

    def run(*given: Any) -> list[Any]:
        rests = iter(given[len(tensors) :]), iter(given)
        return [*given[: len(tensors)], *Interpreter(module).run(*(next(rests[torch.is_tensor(x)]) for x in operands))]

    def functional(*given: Any) -> Any:
        return dispatch_functionalize(run, FunctionalTensorMode())(*given)

    fake_mode: Any = detect_fake_mode(operands)
    with without_dispatch_modes(), fake_mode:
        traced = make_fx(functional, decompositions())(*map(_fresh, tensors), *numbers)
    inputs, outputs = inputs_and_outputs(traced.graph)
    written = [place for place in range(len(tensors)) if outputs[place] is not inputs[place]]
    results = [*(outputs[place] for place in written), *outputs[len(tensors) :]]
    if (
        _share_memory(list(map(example_of, [*inputs[: len(tensors)], *results])))
        or any(_type_of(example_of(outputs[x]), expression_of) != _type_of(tensors[x], expression_of) for x in written)
        or any(expression_of(example_of(node).storage_offset()) != 0 for node in results)
        or any("as_strided" in str(node.target) for node in traced.graph.nodes)
    ):
        return None
    traced.graph.output_node().args = (results,)
    traced.graph.eliminate_dead_code()
    return _Template(traced, path, written)


def _share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    return len({storage_id(x.untyped_storage()) for x in tensors}) < len(tensors)


def _fresh(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_plain_tensor(example: Any) -> bool:
    is_fake = type(example) is FakeTensor and example.layout is torch.strided
    return is_fake and not (example.is_conj() or example.is_neg())


def _numbers_of(x: Any) -> list[Any]:
    return [*x.shape, *x.stride()] if torch.is_tensor(x) else [x]


def _type_of(x: Any, spell: Callable[[Any], Hashable]) -> Hashable:
    return getattr(x, "dtype", None), getattr(x, "device", None), *map(spell, _numbers_of(x))


def _symbolic_sizes(nodes: Sequence[Node]) -> list[Any]:
    return [x for x in pytree.tree_leaves([_numbers_of(_example(node)) for node in nodes]) if isinstance(x, SYMBOLIC)]


def _path(stack: dict[str, Any]) -> str:
    return str(next(reversed(stack.values()))[0])

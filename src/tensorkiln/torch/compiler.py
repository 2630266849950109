"""The Dynamo back end of `torch.compile`.

AOTAutograd functionalises each graph, and handles mutated and aliased inputs. Each graph that it hands over is
partitioned into regions that we compile and operators that fall back to PyTorch.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tensorkiln.frontends.torch import saved_tensors
from tensorkiln.frontends.torch.call import origin_of
from tensorkiln.frontends.torch.decompositions import decompositions, without_upsample_decomposition
from tensorkiln.frontends.torch.fused_attention import fusing_attention_dropout
from tensorkiln.frontends.torch.partition import Partition, Region, mark_guarded
from tensorkiln.frontends.torch.regions import network_of
from tensorkiln.frontends.torch.symbols import example_of, is_fixed
from tensorkiln.frontends.torch.translation import UnsupportedNodesError, operator_name, unsupported_reason
from tensorkiln.graph import Network
from tensorkiln.torch.compiled_region import CompiledRegion, FrozenRegion
from tensorkiln.torch.eager.memory import is_on_device
from tensorkiln.torch.hooks import compiling
from tensorkiln.torch.options import BackendOptions
from tensorkiln.torch_internals.dynamo import aot_autograd, boxed, is_buffer
from tensorkiln.torch_internals.tracing import unset_fake_temporarily

Boxed = Callable[[list[Any]], Any]

_warned_of: set[tuple[str, str]] = set()


class FallbackWarning(UserWarning):
    """An operator runs in PyTorch, since Tensorkiln cannot compile it."""


@dataclass
class _Weights:
    """The inputs that may be frozen, by their indices in Dynamo's graph."""

    parameters: set[int] = field(default_factory=set)
    buffers: set[int] = field(default_factory=set)

    @staticmethod
    def of(module: GraphModule, examples: Sequence[Any]) -> _Weights:
        parameters = {index for index, example in enumerate(examples) if isinstance(example, torch.nn.Parameter)}
        buffers = {index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if is_buffer(node)}
        return _Weights(parameters, buffers)

    def among(self, graph: torch.fx.Graph) -> list[set[Node]]:
        """The parameters and the buffers of AOTAutograd's graph, less those that are mutated or have dynamic shapes."""
        changed = [getattr(output, "mutated_input", None) for output in graph.output_node().meta["desc"]]
        inputs = [node for node in graph.find_nodes(op="placeholder") if node.meta["desc"] not in changed]
        inputs = [node for node in inputs if torch.is_tensor(x := example_of(node)) and is_fixed(x.shape)]
        return [
            {node for node in inputs if getattr(node.meta["desc"], "idx", None) in indices}
            for indices in (self.parameters, self.buffers)
        ]


def backend(
    module: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point of `backend="tensorkiln"`. Every `mode` compiles alike."""
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    checked = BackendOptions.checked(options or {}, is_on_ocl=any(map(is_on_device, values)))
    weights = _Weights.of(module, examples) if checked.freeze else None
    compiler = aot_autograd(
        fw_compiler=partial(_compile_forward, options=checked, weights=None),
        bw_compiler=partial(_compile_graph, options=checked, weights=None),
        inference_compiler=partial(_compile_forward, options=checked, weights=weights),
        decompositions=decompositions(),
        partition_fn=saved_tensors.partition,
    )
    with nullcontext() if torch.is_grad_enabled() else without_upsample_decomposition(), fusing_attention_dropout():
        return compiler(module, examples)


def _compile_forward(
    module: GraphModule, examples: Sequence[Any], options: BackendOptions, weights: _Weights | None
) -> Boxed:
    mark_guarded(module.graph)
    return _compile_graph(module, examples, options, weights)


def _compile_graph(
    module: GraphModule, examples: Sequence[Any], options: BackendOptions, weights: _Weights | None
) -> Boxed:
    with unset_fake_temporarily():
        steps, networks = _translate(module.graph)
    parameters, buffers = weights.among(module.graph) if weights else (set(), set())

    def compile_region(region: Region) -> Boxed:
        if parameters.isdisjoint(region.tensors) and buffers.isdisjoint(region.tensors):
            return CompiledRegion(region, networks.pop(id(region)), options, {})
        return FrozenRegion(region, options, parameters, buffers)

    with compiling():
        return boxed(_stitched(module, steps, compile_region).forward)


def _translate(graph: torch.fx.Graph) -> tuple[list[Region | Node], dict[int, Network]]:
    """Some nodes prove unsupported only when they are translated, and the graph is then partitioned again."""
    # PyTorch draws the random numbers, so that `torch.manual_seed` gives what it gives without us.
    random_nodes = {
        node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    }
    random_nodes = {node for node in random_nodes if "attention" not in str(node.target)}
    # In a checkpoint, AOTAutograd wraps each draw to save or to restore the generator's state.
    random_nodes |= {node for node in graph.nodes if node.op == "call_function" and "rng_state" in operator_name(node)}
    reasons = {
        node: reason for node in graph.nodes if node not in random_nodes and (reason := unsupported_reason(node))
    }
    while True:
        steps = Partition(graph, random_nodes | reasons.keys()).steps()
        try:
            networks = {id(step): network_of(step, {}) for step in steps if isinstance(step, Region)}
        except UnsupportedNodesError as error:
            if error.reasons.keys() <= reasons.keys():
                raise
            reasons |= error.reasons
        else:
            break
    for node, reason in reasons.items():
        _warn(node, reason)
    return steps, networks


def _warn(node: Node, reason: str) -> None:
    if (subject := (operator_name(node), reason)) not in _warned_of:
        _warned_of.add(subject)
        message = f"{subject[0]} (in '{origin_of(node)}') {reason}, so Tensorkiln leaves it to PyTorch."
        warnings.warn(message, FallbackWarning, stacklevel=1)


def _stitched(
    module: GraphModule, steps: Sequence[Region | Node], compile_region: Callable[[Region], Boxed]
) -> GraphModule:
    """A module that runs the steps, and makes the views and sizes that they and the caller need."""
    graph = torch.fx.Graph()
    compiled: dict[str, _RegionModule] = {}
    values = {node: graph.placeholder(node.name) for node in module.graph.find_nodes(op="placeholder")}

    def value(node: Node) -> Node:
        if node not in values:
            values[node] = graph.node_copy(node, value)
        return values[node]

    for step in steps:
        if isinstance(step, Node):
            value(step)
            continue
        numbers = [
            value(node) if axis is None else graph.call_method("size", (value(node), axis))
            for node, axis, _ in step.numbers
        ]
        compiled[name := f"region_{len(compiled)}"] = _RegionModule(compile_region(step))
        results = graph.call_method("run", (graph.get_attr(name), [*map(value, step.tensors), *numbers]))
        for index, node in enumerate(step.results):
            values[node] = graph.call_function(operator.getitem, (results, index))
    value(module.graph.output_node())
    attributes = {
        str(node.target): operator.attrgetter(str(node.target))(module) for node in values if node.op == "get_attr"
    }
    return GraphModule(attributes | compiled, graph)


class _RegionModule(torch.nn.Module):
    """Wraps a compiled region, since a `GraphModule` holds only modules and tensors as attributes."""

    def __init__(self, run: Boxed) -> None:
        super().__init__()
        self.run = run

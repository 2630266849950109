"""The Dynamo back end of `torch.compile`.

AOTAutograd functionalises each graph, and handles mutated and aliased inputs. Each graph that it hands over is
partitioned into regions that we compile and operators that fall back to PyTorch. Whatever fails falls back too: one
node if it cannot be translated, and the whole graph if it cannot be traced or compiled.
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

from tensorkiln.errors import DeviceError
from tensorkiln.frontends.torch import saved_tensors
from tensorkiln.frontends.torch.call import origin_of
from tensorkiln.frontends.torch.declined import declined_reason
from tensorkiln.frontends.torch.decompositions import decompositions, without_upsample_decomposition
from tensorkiln.frontends.torch.fused_attention import fusing_attention_dropout
from tensorkiln.frontends.torch.partition import Partition, Region, mark_guarded
from tensorkiln.frontends.torch.regions import network_of
from tensorkiln.frontends.torch.symbols import example_of, is_fixed
from tensorkiln.frontends.torch.translation import (
    NodeError,
    UnsupportedNodesError,
    operator_name,
    summary_of,
    unsupported_reason,
)
from tensorkiln.graph import Network
from tensorkiln.runtime.process.garbage import collector_paused
from tensorkiln.torch import repeated_layers
from tensorkiln.torch.compiled_region import CompiledRegion, FreezingError, FrozenRegion
from tensorkiln.torch.eager.memory import is_on_device
from tensorkiln.torch.hooks import compiling
from tensorkiln.torch.options import BackendOptions
from tensorkiln.torch_internals.dynamo import DYNAMO_SIGNALS, aot_autograd, boxed, is_buffer, presume_dynamic
from tensorkiln.torch_internals.tracing import unset_fake_temporarily

Boxed = Callable[[list[Any]], Any]

_TOKEN_TYPES = (torch.int64, torch.int32, torch.bool)
_warned_of: set[tuple[str, str]] = set()
#: No fallback hides these. A warning is among them since a filter may have made it an error.
_PASSED_ON = (*DYNAMO_SIGNALS, Warning, DeviceError, MemoryError)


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
    is_inference = not torch.is_grad_enabled()
    try:
        if is_inference:
            repeated_layers.outline(module)
        upsampling = without_upsample_decomposition() if is_inference else nullcontext()
        with upsampling, fusing_attention_dropout(), collector_paused():
            return compiler(module, examples)
    except _PASSED_ON:
        raise
    except Exception as error:
        _warn_of_graph("traced", error)
        return module.forward


def _length_axis(tensor: torch.Tensor) -> int | None:
    """A matrix of integers is nearly always tokens, or their mask or positions, whose length changes at the next call.

    Training is left to Dynamo, since a long run repays the kernels that are tuned for one length.
    """
    return 1 if tensor.dim() == 2 and tensor.dtype in _TOKEN_TYPES and not torch.is_grad_enabled() else None


presume_dynamic("tensorkiln", _length_axis)


def _compile_forward(
    module: GraphModule, examples: Sequence[Any], options: BackendOptions, weights: _Weights | None
) -> Boxed:
    repeated_layers.inline(module)
    mark_guarded(module.graph)
    return _compile_graph(module, examples, options, weights)


def _compile_graph(
    module: GraphModule, examples: Sequence[Any], options: BackendOptions, weights: _Weights | None
) -> Boxed:
    try:
        function = _compiled(module, options, weights).forward
    except _PASSED_ON:
        raise
    except Exception as error:
        _warn_of_graph("compiled", error)
        return boxed(module.forward)
    return boxed(_unless_freezing_fails(function, module) if weights else function)


def _unless_freezing_fails(function: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """Frozen regions are compiled during a call. The graph is pure, so PyTorch may begin it again."""

    def call(*arguments: Any) -> Any:
        nonlocal function
        try:
            return function(*arguments)
        except FreezingError as failure:
            if isinstance(failure.error, _PASSED_ON):
                raise failure.error from None
            _warn_of_graph("compiled", failure.error)
            function = module.forward
        return function(*arguments)

    return call


def _compiled(module: GraphModule, options: BackendOptions, weights: _Weights | None) -> GraphModule:
    _unwrap_checks(module.graph)
    with unset_fake_temporarily():
        steps, networks = _translate(module.graph, options)
    parameters, buffers = weights.among(module.graph) if weights else (set(), set())

    def compile_region(region: Region) -> Boxed:
        if parameters.isdisjoint(region.tensors) and buffers.isdisjoint(region.tensors):
            return CompiledRegion(region, networks.pop(id(region)), options, {})
        return FrozenRegion(region, options, parameters, buffers)

    with compiling():
        return _stitched(module, steps, compile_region)


def _unwrap_checks(graph: torch.fx.Graph) -> None:
    """AOTAutograd threads a token through each check of a factorisation, to keep it alive. A region needs none."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, check, *arguments = node.args
        if check is torch.ops.aten._linalg_check_errors.default:
            for item in list(node.users):
                item.replace_all_uses_with(token)
                graph.erase_node(item)
            node.target, node.args, node.meta["val"] = check, tuple(arguments), None


def _translate(graph: torch.fx.Graph, options: BackendOptions) -> tuple[list[Region | Node], dict[int, Network]]:
    """Some nodes prove unsupported only when they are translated, and the graph is then partitioned again."""
    # PyTorch draws the random numbers, so that `torch.manual_seed` gives what it gives without us.
    random_nodes = {
        node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    }
    random_nodes = {node for node in random_nodes if "attention" not in str(node.target)}
    # In a checkpoint, AOTAutograd wraps each draw to save or to restore the generator's state.
    random_nodes |= {node for node in graph.nodes if node.op == "call_function" and "rng_state" in operator_name(node)}
    declined = partial(declined_reason, is_on_cpu=options.config.device == "cpu")
    others = [node for node in graph.nodes if node not in random_nodes]
    reasons = {node: reason for node in others if (reason := unsupported_reason(node) or declined(node))}
    while True:
        steps = Partition(graph, random_nodes | reasons.keys()).steps()
        try:
            networks = {id(step): network_of(step, {}) for step in steps if isinstance(step, Region)}
        except UnsupportedNodesError as error:
            if error.reasons.keys() <= reasons.keys():
                raise
            reasons |= error.reasons
        except NodeError as error:
            # If the arguments are really wrong, PyTorch's kernel says so in its own way.
            if error.node in reasons:
                raise
            reasons[error.node] = error.reason
        else:
            break
    for node, reason in reasons.items():
        _warn(operator_name(node), f" (in '{origin_of(node)}')", reason)
    return steps, networks


def _warn_of_graph(stage: str, error: Exception) -> None:
    _warn("A whole graph", "", f"cannot be {stage} ({summary_of(error)})")


def _warn(subject: str, place: str, reason: str) -> None:
    if (subject, reason) not in _warned_of:
        _warned_of.add((subject, reason))
        warnings.warn(f"{subject}{place} {reason}, so Tensorkiln leaves it to PyTorch.", FallbackWarning, stacklevel=1)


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

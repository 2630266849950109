"""Saved activations: AOTAutograd's min-cut partition, with what is saved for the backward pass in our own layout."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from tensorkiln.frontends.torch.declined import mark_hidden_vectors
from tensorkiln.frontends.torch.registry import converters
from tensorkiln.frontends.torch.symbols import example_of
from tensorkiln.frontends.torch.translation import operator_name, unsupported_reason
from tensorkiln.torch_internals.dispatcher import pytree
from tensorkiln.torch_internals.dynamo import min_cut_rematerialization_partition

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default)
_MAX_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
_POOL_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.avg_pool2d_backward.default,
    aten.avg_pool3d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
)


def partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    """Saved feature maps are channels-last, as convolutions make and read them, and max-pool indices are int32."""
    _avoid_saving_pool_inputs(joint.graph)
    _recompute_attention_plainly(joint.graph)
    mark_hidden_vectors(joint.graph, pytree.tree_leaves(joint.graph.output_node().args)[: settings["num_fwd_outputs"]])
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
    _type_repeated_draws(joint.graph, backward.graph)
    outputs = pytree.tree_leaves(forward.graph.output_node().args[0])
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    features = _feature_maps(forward.graph).difference(outputs[: settings["num_fwd_outputs"]])
    for index, node in enumerate(outputs):
        if node in features and node.name in placeholders and example_of(node).is_contiguous():
            outputs[index] = _save_channels_last(node, placeholders[node.name])
    forward.graph.output_node().args = (tuple(outputs),)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _avoid_saving_pool_inputs(graph: torch.fx.Graph) -> None:
    """A pool's gradient takes the pool's input only for its shape, which is no reason to save it."""
    for node in [node for node in graph.nodes if node.target in _POOL_GRADIENTS and not unsupported_reason(node)]:
        x = node.args[1]
        example = example_of(x)
        with graph.inserting_before(node):
            shape = [
                size if isinstance(size, int) else _call(x, aten.sym_size.int, x, axis)
                for axis, size in enumerate(example.shape)
            ]
            node.update_arg(1, _call(x, aten.full.default, shape, 0, dtype=example.dtype, device=example.device))


def _recompute_attention_plainly(graph: torch.fx.Graph) -> None:
    """PyTorch counts its fused attention as random, and in a checkpoint would wrap it to save the generator's state."""
    fused = aten._scaled_dot_product_flash_attention_for_cpu.default
    for node in graph.find_nodes(op="call_function", target=fused):
        if "recompute" in node.meta and not unsupported_reason(node):
            heads, named = converters()[fused].arguments(node)
            arguments = *heads, named["attn_mask"], None, 0.0, named["is_causal"], named["scale"]
            with graph.inserting_before(node):
                plain = graph.call_function(torch.ops.tensorkiln.attention.default, arguments)
            node.replace_all_uses_with(plain, propagate_meta=True)
            graph.erase_node(node)


def _type_repeated_draws(joint: torch.fx.Graph, backward: torch.fx.Graph) -> None:
    """The nodes that draw a checkpoint's random numbers again come with no example value."""
    for node in backward.nodes:
        if node.op == "call_function" and operator_name(node) == "run_with_rng_state":
            examples: Any = map_arg((node.args[1:], node.kwargs), example_of)
            (draw, *arguments), named = examples
            with example_of(next(x for x in joint.nodes if torch.is_tensor(example_of(x)))).fake_mode:
                node.meta["val"] = draw(*arguments, **named)


def _feature_maps(graph: torch.fx.Graph) -> set[Node]:
    """The results of convolutions, and what we make of them with the axes left as they are."""
    ranks: dict[Node, int] = {}
    for node in graph.nodes:
        moves_axes = getattr(node.target, "is_view", False) and node.target not in _ALIASES
        if node.op != "call_function" or moves_axes or unsupported_reason(node):
            continue
        example, inherited = example_of(node), [ranks[each] for each in node.all_input_nodes if each in ranks]
        if node.target is aten.convolution.default:
            ranks[node] = example.dim()
        elif inherited and (not isinstance(example, torch.Tensor) or example.dim() == inherited[0]):
            ranks[node] = inherited[0]
    return {node for node in ranks if isinstance(example_of(node), torch.Tensor)}


def _save_channels_last(node: Node, placeholder: Node) -> Node:
    """Returns what is saved in the node's place. Inside a region these copies and casts come to nothing."""
    example, readers = example_of(node), list(placeholder.users)
    is_pool_index = (
        node.target is operator.getitem and node.all_input_nodes[0].target in _MAX_POOLS and node.args[1] == 1
    )
    rank = example.dim()
    with node.graph.inserting_before(node.graph.output_node()):
        saved = _rearranged(node, [0, *range(2, rank), 1], torch.int32 if is_pool_index else example.dtype)
    placeholder.meta["val"] = example_of(saved)
    with placeholder.graph.inserting_before(next(each for each in placeholder.graph.nodes if each.op != "placeholder")):
        restored = _rearranged(placeholder, [0, rank - 1, *range(1, rank - 1)], example.dtype)
    for reader in readers:
        reader.replace_input_with(placeholder, restored)
    return saved


def _rearranged(node: Node, axes: Sequence[int], dtype: torch.dtype) -> Node:
    permuted = _call(node, aten.permute.default, node, axes)
    return _call(node, aten._to_copy.default, permuted, dtype=dtype, memory_format=torch.contiguous_format)


def _call(source: Node, function: Any, *arguments: Any, **named: Any) -> Node:
    """Add a node that has the same origin as `source`."""
    result = source.graph.call_function(function, arguments, named)
    with example_of(source).fake_mode:
        result.meta = {**source.meta, "val": function(*map_arg(arguments, example_of), **named)}
    result.meta.pop("tensor_meta", None)
    return result

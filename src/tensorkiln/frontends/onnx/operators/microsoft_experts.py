"""ONNX Runtime's mixture-of-experts operators, with float weights and with quantised ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, fixed_shape, require_rank
from tensorkiln.frontends.onnx.operators.microsoft_blocks import block_quantized_matrix, unpacked
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import divide_evenly
from tensorkiln.ops.nn.activations import swish
from tensorkiln.ops.nn.experts import mixture_of_experts
from tensorkiln.ops.special.sort import sort

_SWIGLU = ("swiglu_fusion", "swiglu_limit", "activation_alpha", "activation_beta")
_LIMITS = "No sparse mixer or third layer. SwiGLU's two projections are both in the first."
#: Each expert adds its own nodes to the graph.
_MAX_EXPERTS = 1024


class _Layer(NamedTuple):
    #: An expert's `[outputs, inputs]` matrix, by its number.
    matrix: Callable[[int], Tensor]
    biases: Tensor | None

    def apply(self, x: Tensor, number: int) -> Tensor:
        y = ops.upcast(ops.matmul(x, ops.transpose(self.matrix(number), (1, 0))))
        return y if self.biases is None else ops.add(y, ops.upcast(ops.index_axis(self.biases, 0, number)))


@converter("MoE", domain=MICROSOFT, limits=_LIMITS, ignorable=_SWIGLU)
def experts(
    node: SourceNode,
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_biases: Tensor | None,
    second: Tensor,
    second_biases: Tensor | None = None,
) -> Tensor:
    count = _count_experts(logits, first, first_biases, second, second_biases)
    layers = (
        _Layer(partial(ops.index_axis, first, 0), first_biases),
        _Layer(partial(ops.index_axis, second, 0), second_biases),
    )
    _, chosen = _top_k(node, logits, count)
    shares = _picked(ops.softmax(ops.upcast(logits), 1), chosen)
    return _mixed(node, x, chosen, _normalized(node, shares), layers, count)


@converter(
    "QMoE",
    domain=MICROSOFT,
    limits=f"{_LIMITS} Integers of 2, 4 or 8 bits.",
    ignorable=[*_SWIGLU, "normalize_routing_weights", "accuracy_level", "fc3_expert_weight_bits"],
)
def quantized_experts(
    node: SourceNode,
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_scales: Tensor,
    first_biases: Tensor | None,
    second: Tensor,
    second_scales: Tensor,
    second_biases: Tensor | None = None,
    third: Tensor | None = None,
    third_scales: Tensor | None = None,
    third_biases: Tensor | None = None,
    first_zeros: Tensor | None = None,
    second_zeros: Tensor | None = None,
    third_zeros: Tensor | None = None,
    router_weights: Tensor | None = None,
) -> Tensor:
    if node.text("quant_type", "int") != "int" or node.integer("weights_prepacked", 0) == 1:
        raise UnsupportedError("is supported with integer weights that are not prepacked for a GPU")
    tensors = first, first_scales, first_biases, first_zeros, second, second_scales, second_biases, second_zeros
    count = _count_experts(logits, *tensors)
    layers = (
        _Layer(_quantized_matrices(node, "fc1", first, first_scales, first_zeros), first_biases),
        _Layer(_quantized_matrices(node, "fc2", second, second_scales, second_zeros), second_biases),
    )
    best, chosen = _top_k(node, logits, count)
    if router_weights is None:
        # Unlike MoE, this takes the softmax of the chosen alone, whatever `normalize_routing_weights` says.
        shares = ops.softmax(best, 1)
    else:
        shares = _normalized(node, _picked(ops.upcast(ops.with_shape(router_weights, logits.shape)), chosen))
    return _mixed(node, x, chosen, shares, layers, count)


def _quantized_matrices(
    node: SourceNode, layer: str, packed: Tensor, scales: Tensor, zeros: Tensor | None
) -> Callable[[int], Tensor]:
    bits = node.integer(f"{layer}_expert_weight_bits", node.integer("expert_weight_bits", 4))
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"has weights of {bits} bits, and only 2, 4 and 8 are supported")
    _, rows, row_bytes = fixed_shape(packed, "weights", 3)
    depth, block = row_bytes * 8 // bits, node.integer("block_size", 0)
    block = block if block > 0 and scales.rank == 3 else depth
    if not depth or depth % block:
        raise ModelError(f"cannot divide rows of {depth} weights into blocks of {block}")

    def matrix(number: int) -> Tensor:
        own_zeros = zeros and ops.index_axis(zeros, 0, number)
        if own_zeros is not None:
            shape = (rows, depth // block) if own_zeros.rank == 2 else (1, rows)
            own_zeros = unpacked(own_zeros, bits, *shape, "zero points")
        codes = unpacked(ops.index_axis(packed, 0, number), bits, rows, depth, "weights")
        return block_quantized_matrix(codes, ops.index_axis(scales, 0, number), own_zeros, block)

    return matrix


def _count_experts(logits: Tensor, first: Tensor, *others: Tensor | None) -> int:
    require_rank(logits, "router_probs", 2)
    require_rank(first, "weights", 3)
    if not isinstance(count := first.shape[0], int) or not 0 < count <= _MAX_EXPERTS:
        raise UnsupportedError(f"has {count} experts, and needs a fixed number from 1 to {_MAX_EXPERTS}")
    for size in (logits.shape[1], *(x.shape[0] for x in others if x is not None)):
        ops.require_equal(size, count, "has {1} experts, but an input for {0}")
    return count


def _top_k(node: SourceNode, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if node.flag("use_sparse_mixer") or node.flag("swiglu_limit_after_activation"):
        raise UnsupportedError("sets 'use_sparse_mixer' or 'swiglu_limit_after_activation', which is not supported")
    if not 0 < (k := node.integer("k", 1)) <= count:
        raise ModelError(f"cannot choose {k} of {count} experts")
    return sort(ops.upcast(logits), 1, k, is_descending=True)


def _picked(table: Tensor, chosen: Tensor) -> Tensor:
    return ops.gather(table, [0, None], [chosen], chosen.shape)


def _normalized(node: SourceNode, shares: Tensor) -> Tensor:
    return ops.divide(shares, ops.reduce("add", shares, [1])) if node.flag("normalize_routing_weights") else shares


def _mixed(
    node: SourceNode, x: Tensor, chosen: Tensor, shares: Tensor, layers: tuple[_Layer, _Layer], count: int
) -> Tensor:
    require_rank(x, "an input", 2, 3)
    rows = sizes.product(x.shape[:-1])
    ops.require_equal(chosen.shape[0], rows, "got router_probs for {0} tokens, but has {1}")

    def expert(number: int, tokens: Tensor) -> Tensor:
        hidden = _activated(node, layers[0].apply(tokens, number))
        return layers[1].apply(ops.cast(hidden, x.dtype), number)

    tokens = ops.with_shape(ops.reshape(x, [rows, x.shape[-1]]), [chosen.shape[0], x.shape[-1]])
    y = mixture_of_experts(tokens, chosen, shares, [partial(expert, number) for number in range(count)])
    return ops.reshape(ops.cast(ops.with_shape(y, [rows, x.shape[-1]]), x.dtype), x.shape)


def _activated(node: SourceNode, x: Tensor) -> Tensor:
    match node.choice("activation_type", ("relu", "gelu", "silu", "swiglu", "identity"), "relu"):
        case "relu":
            return ops.maximum(x, 0)
        case "gelu":
            return ops.elementwise("gelu_tanh", x)
        case "silu":
            return swish(x)
        case "swiglu":
            return _swiglu(node, x)
    return x


def _swiglu(node: SourceNode, x: Tensor) -> Tensor:
    """The gates and the linear terms alternate, unless `swiglu_fusion` is 2."""
    rows, half = x.shape[0], divide_evenly(x.shape[1], 2)
    axis = 1 if node.integer("swiglu_fusion", 0) == 2 else 2
    pairs = ops.reshape(x, [rows, 2, half] if axis == 1 else [rows, half, 2])
    gate, linear = (ops.index_axis(pairs, axis, part) for part in range(2))
    if (limit := node.number("swiglu_limit", math.inf)) < math.inf:
        gate, linear = ops.minimum(gate, limit), ops.clip(linear, -limit, limit)
    gate = swish(gate, node.number("activation_alpha", 1))
    return ops.multiply(gate, ops.add(linear, node.number("activation_beta", 0)))

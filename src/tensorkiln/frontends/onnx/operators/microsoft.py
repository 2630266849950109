"""ONNX Runtime's fused operators (`com.microsoft`). Each is decomposed, and the schedule fuses it in its own way.

The modules whose names start like this one's have the rest of that domain, by subject.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, fixed_shape, one_size, require_rank
from tensorkiln.frontends.onnx.operators.activations import activate
from tensorkiln.frontends.onnx.operators.arithmetic import gemm, scaled
from tensorkiln.frontends.onnx.operators.conv_pool import conv, max_pool
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length, divide_evenly
from tensorkiln.ops.data_checks import embedding_lookup
from tensorkiln.ops.nn.activations import swish
from tensorkiln.ops.nn.normalization import affine, group_norm, norm_statistics

_EPSILON = 1e-12
_MAX_DISTANCE = 1 << 20


def _total(*terms: Tensor | None) -> Tensor:
    return reduce(ops.add, filter(None, terms))


@converter("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: SourceNode, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.elementwise("gelu_tanh" if node.op_type == "FastGelu" else "gelu", _total(x, bias))


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: SourceNode, x: Tensor) -> Tensor:
    return swish(x, node.number("alpha", 1.702))


@converter("ScaledSiLU", domain=MICROSOFT, ignorable=["alpha"])
def scaled_silu(node: SourceNode, x: Tensor, scale: Tensor | None = None) -> Tensor:
    factor = node.number("alpha", 1) if scale is None else ops.cast(as_scalar(scale, "scale"), x.dtype.computed)
    return swish(ops.cast(ops.multiply(ops.upcast(x), factor), x.dtype))


@converter("GemmFastGelu", domain=MICROSOFT)
def matmul_gelu(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.elementwise("gelu_tanh", _total(ops.matmul(x, weights), bias))


@converter("BiasSplitGelu", domain=MICROSOFT)
def split_gelu(node: SourceNode, x: Tensor, bias: Tensor) -> Tensor:
    x = ops.add(x, bias)
    half = divide_evenly(x.shape[-1], 2)
    return ops.multiply(ops.narrow(x, -1, 0, half), ops.elementwise("gelu", ops.narrow(x, -1, half, half)))


@converter("BiasAdd", domain=MICROSOFT)
def bias_add(node: SourceNode, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return _total(x, bias, skip)


@converter("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, letter: str) -> Tensor:
        x = ops.move_axis(x, 0, -2) if node.flag(f"transBatch{letter}") else x
        return ops.move_axis(x, -1, -2) if node.flag(f"trans{letter}") and x.rank > 1 else x

    return scaled(ops.matmul(arranged(a, "A"), arranged(b, "B")), node.number("alpha", 1))


@converter("FusedGemm", domain=MICROSOFT, ignorable=["c"])
def fused_gemm(node: SourceNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    names = (f"activation_{letter}" for letter in ("alpha", "beta", "gamma"))
    return _activated(node, gemm(node, a, b, c), [node.number(name) for name in names if node.has(name)])


@converter("FusedConv", domain=MICROSOFT)
def fused_conv(
    node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    return _activated(node, _total(conv(node, x, weights, bias), skip), node.numbers("activation_params", []))


def _activated(node: SourceNode, x: Tensor, parameters: list[float]) -> Tensor:
    return activate(name, x, parameters) if (name := node.text("activation", "")) else x


@converter("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(node: SourceNode, x: Tensor) -> Tensor:
    return ops.move_axis(max_pool(node, ops.move_axis(x, -1, 1))[0], 1, -1)


@converter("NhwcFusedConv", domain=MICROSOFT)
def channels_last_fused_conv(
    node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    y = fused_conv(node, ops.move_axis(x, -1, 1), weights, bias, skip and ops.move_axis(skip, -1, 1))
    return ops.move_axis(y, 1, -1)


@converter("NhwcConv", domain=MICROSOFT)
def channels_last_conv(node: SourceNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.move_axis(conv(node, ops.move_axis(x, -1, 1), ops.move_axis(weights, -1, 1), bias), 1, -1)


@converter("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    node: SourceNode, x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    require_rank(x, "an input", 4)
    axis = -1 if node.flag("channels_last", True) else 1
    if skip is not None and skip.rank == 2:
        skip = ops.move_axis(ops.unsqueeze(skip, 2, 3), 1, axis)
    x = _total(x, skip, bias and ops.along(bias, axis, 4))
    y = group_norm(ops.move_axis(x, axis, 1), node.integer("groups"), node.number("epsilon", 1e-5), scale, shift)
    return [ops.move_axis(swish(y) if node.flag("activation") else y, 1, axis), x]


@converter("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    node: SourceNode, x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    x, epsilon = _total(x, bias, skip), node.number("epsilon", _EPSILON)
    is_centered = node.op_type == "SkipLayerNormalization"
    y = affine(ops.normalize(x, [-1], epsilon, is_centered=is_centered), scale, shift)
    return [y, *norm_statistics(x, [-1], epsilon, FLOAT32, is_centered=is_centered), x]


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(node: SourceNode, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    return skip_layer_norm(node, x, skip, scale, None, bias)


@converter("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(node: SourceNode, table: Tensor, query_count: Tensor, key_count: Tensor) -> Tensor:
    """T5's: half of the buckets are for the nearest distances, and the others grow geometrically.

    The table is declared as `[buckets, heads]`, but its elements lie the other way round.
    """
    (count, heads), farthest = fixed_shape(table, "a table", 2), node.integer("max_distance")
    is_two_sided = node.flag("is_bidirectional")
    buckets = count // 2 if is_two_sided else count
    if not 0 < (exact := buckets // 2) < farthest <= _MAX_DISTANCE:
        raise ModelError(f"cannot spread {count} buckets over distances of up to {farthest}")
    offsets = np.arange(-farthest, farthest + 1)
    distances = np.abs(offsets) if is_two_sided else np.maximum(-offsets, 0)
    growth = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(np.log(farthest / exact))
    numbers = np.where(distances < exact, distances, np.minimum(exact + growth * (buckets - exact), buckets - 1))
    numbers = numbers.astype(np.int64) + buckets * (is_two_sided & (offsets > 0))
    by_offset = ops.take(ops.reshape(table, [heads, count]), ops.constant(numbers), 1)
    queries, keys = (ops.iota(as_length(one_size(node, "a length", x), "a length")) for x in (query_count, key_count))
    places = ops.clip(ops.add(ops.subtract(keys, ops.unsqueeze(queries, 1)), farthest), 0, 2 * farthest)
    return ops.unsqueeze(ops.take(by_offset, places, 1), 0)


@converter("EmbedLayerNormalization", domain=MICROSOFT, ignorable=["mask_index_type"])
def embed_layer_norm(
    node: SourceNode,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> list[Tensor]:
    require_rank(tokens, "input_ids", 2)
    (batch, length), longest = tokens.shape, position_table.shape[0]
    if positions is None:
        ops.require(sizes.at_most(length, longest), "got {0} tokens, but has only {1} positions", length, longest)
    x = _total(
        embedding_lookup(token_table, tokens, "input_ids"),
        embedding_lookup(position_table, positions, "position_ids")
        if positions
        else ops.narrow(position_table, 0, 0, length),
        segments
        and segment_table
        and embedding_lookup(segment_table, ops.with_shape(segments, tokens.shape), "segment_ids"),
    )
    counts = ops.full([batch], 0, INT32)
    if mask is not None:
        is_token = ops.equal(ops.with_shape(mask, tokens.shape), 1)
        counts = ops.squeeze(ops.reduce("add", ops.cast(is_token, INT32), [1]), 1)
    return [affine(ops.normalize(x, [-1], node.number("epsilon", _EPSILON)), scale, shift), counts, x]

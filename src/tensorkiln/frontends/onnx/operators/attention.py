"""Attention and RoPE: the standard's operators, and ONNX Runtime's `com.microsoft` ones but for GQA."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, require_rank
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length, divide_evenly
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.nn.attention import (
    Step,
    append_kv,
    attention_scores,
    length_step,
    mask_step,
    masked_softmax,
    merge_heads,
    repeat_kv,
    rope,
    scale_step,
    softcap_steps,
    split_heads,
    window_steps,
)
from tensorkiln.ops.shapes import split
from tensorkiln.sizes import Size


def per_sequence(x: Tensor, batch: Size) -> Tensor:
    """A number for each sequence, which broadcasts to the scores."""
    return ops.along(ops.with_shape(ops.reshape(ops.cast(x, INT64), [x.count]), [batch]), 0, 4)


@converter(
    "Attention",
    ignorable=["softmax_precision", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "right_window_size"],
)
def attention(
    node: SourceNode,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    key_counts: Tensor | None = None,
) -> list[Tensor | None]:
    require_rank(queries, "queries", 3, 4)
    require_rank(keys, "keys", queries.rank)
    require_rank(values, "values", queries.rank)
    if (past_keys is None) != (past_values is None) or (past_keys and key_counts):
        raise ModelError("needs past_key and past_value together, and neither with nonpad_kv_seqlen")
    if is_merged := queries.rank == 3:
        queries = split_heads(queries, node.integer("q_num_heads"))
        keys, values = (split_heads(x, node.integer("kv_num_heads")) for x in (keys, values))
    present = append_kv(past_keys, keys), append_kv(past_values, values)
    keys, values = (repeat_kv(ops.cast(x, queries.dtype), queries.shape[1]) for x in present)

    scale = [scale_step(queries, node.number("scale") if node.has("scale") else None)]
    capped = scale + softcap_steps(node.number("softcap", 0))
    steps = capped + ([] if mask is None else [mask_step(_padded_mask(mask, queries, keys.shape[2]), queries)])
    offset: ops.TensorLike = past_keys.shape[2] if past_keys else 0
    if key_counts is not None:
        counts = per_sequence(in_range(key_counts, "nonpad_kv_seqlen", 0, keys.shape[2]), queries.shape[0])
        offset = ops.subtract(counts, queries.shape[2])
        steps.append(length_step(counts))
    right = 0 if node.flag("is_causal") else node.integer("right_window_size", -1)
    steps += window_steps(queries, keys, offset, left=node.integer("left_window_size", -1), right=right)

    y = ops.attention(queries, keys, values, steps, zeroes_masked_rows=True)
    scores = None
    if node.wants(3):
        if not 0 <= (mode := node.integer("qk_matmul_output_mode", 0)) <= 3:
            raise ModelError(f"needs qk_matmul_output_mode to be from 0 to 3, but it is {mode}")
        scores = attention_scores(queries, keys, [scale, capped, steps, steps][mode])
        scores = ops.cast(masked_softmax(scores) if mode == 3 else scores, queries.dtype)
    return [merge_heads(y) if is_merged else y, *present, scores]


def _padded_mask(mask: Tensor, queries: Tensor, key_count: Size) -> Tensor:
    """Keys past the end of the mask are masked out."""
    require_rank(mask, "a mask", 1, 2, 3, 4)
    mask = mask if mask.dtype is BOOL else ops.cast(mask, queries.dtype.computed)
    length = mask.shape[-1]
    ops.require(sizes.at_most(length, key_count), "got a mask for {0} keys, but has only {1}", length, key_count)
    return ops.pad_axis(mask, -1, 0, key_count - length, 0 if mask.dtype is BOOL else -math.inf)


def rope_tables(positions: Tensor, length: Size, cosines: Tensor, sines: Tensor) -> list[Tensor]:
    """The tables of `rope`, for `[batch, length]` positions."""
    require_rank(positions, "position_ids", 2)
    ops.require_equal(positions.shape[1], length, "got {0} position_ids for {1} tokens")
    positions = in_range(positions, "positions", 0, cosines.shape[0] - 1)
    return [ops.take(table, positions, 0) for table in (cosines, sines)]


@converter("RotaryEmbedding", ignorable=["num_heads"])
def rotary_embedding(
    node: SourceNode, x: Tensor, cosines: Tensor, sines: Tensor, positions: Tensor | None = None
) -> Tensor:
    require_rank(x, "an input", 3, 4)
    heads = split_heads(x, node.integer("num_heads")) if x.rank == 3 else x
    if positions is not None:
        cosines, sines = rope_tables(positions, heads.shape[2], cosines, sines)
    pairs = divide_evenly(node.integer("rotary_embedding_dim", 0) or heads.shape[-1], 2)
    cosines, sines = (ops.with_shape(table, [*table.shape[:2], pairs]) for table in (cosines, sines))
    y = rope(heads, cosines, sines, is_interleaved=node.flag("interleaved"))
    return merge_heads(y) if x.rank == 3 else y


def _refuse(node: SourceNode, *flags: str, inputs: Sequence[Tensor | None] = (), what: str = "") -> None:
    for flag in flags:
        if node.flag(flag):
            raise UnsupportedError(f"sets '{flag}', which is not supported")
    if any(inputs):
        raise UnsupportedError(f"has inputs for {what}, which is not supported")


def split_last(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    return split(ops.with_shape(x, ops.with_axis(x.shape, -1, sizes.total(widths))), -1, widths)


def bias_steps(bias: Tensor | None, queries: Tensor) -> list[Step]:
    return [] if bias is None else [("add", None, ops.cast(bias, queries.dtype.computed))]


def _steps(
    node: SourceNode, queries: Tensor, keys: Tensor, mask: Tensor | None, bias: Tensor | None, past: Size
) -> list[Step]:
    steps = [scale_step(queries, node.number("scale", 0) or None), *bias_steps(bias, queries)]
    if mask is not None:
        penalty = ops.scalar(node.number("mask_filter_value", -10000), queries.dtype.computed)
        steps.append(("add", None, ops.select(_key_padding_mask(mask, queries.shape[0], keys.shape[2]), 0, penalty)))
    if not node.flag("unidirectional"):
        return steps
    length, key_count = queries.shape[2], keys.shape[2]
    if past + length == key_count:
        return steps + window_steps(queries, keys, past, right=0)
    # As in ONNX Runtime, the last query sees every key. So does a lone one, whose cache was joined outside the node.
    is_last = ops.equal(ops.unsqueeze(ops.iota(length), 1), length - 1)
    return steps + window_steps(queries, keys, ops.select(is_last, ops.scalar(key_count, INT64), past), right=0)


def _key_padding_mask(mask: Tensor, batch: Size, key_count: Size) -> Tensor:
    """A mask has a flag for each key, or is a vector of each sequence's end, which their starts may follow."""
    if mask.rank in (2, 3):
        return ops.unsqueeze(ops.less(0, mask), *range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise UnsupportedError(f"has a mask of rank {mask.rank}, which is not supported")
    count, positions = mask.shape[0], ops.iota(key_count)
    is_known = sizes.any_of([sizes.equals(count, batch), sizes.equals(count, 2 * batch)])
    ops.require(is_known, "needs one or two mask indices for each of {0} sequences, but got {1}", batch, count)
    mask = in_range(mask, "mask indices", 0, key_count)
    is_attended = ops.less(positions, per_sequence(ops.narrow(mask, 0, 0, batch), batch))
    if count == batch:
        return is_attended
    starts = ops.pad(ops.narrow(mask, 0, batch, count - batch), [0], [2 * batch - count])
    return ops.elementwise("and", is_attended, ops.less_equal(per_sequence(starts, batch), positions))


@converter(
    "Attention",
    domain=MICROSOFT,
    limits="No `do_rotary`, shared cache buffer or mask of rank 4.",
    ignorable=["mask_filter_value", "rotary_embedding_dim"],
)
def contrib_attention(
    node: SourceNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    _refuse(node, "do_rotary", "past_present_share_buffer", inputs=[past_length], what="a shared cache buffer")
    require_rank(weights, "weights", 2)
    projected = ops.matmul(x, weights) if bias is None else ops.add(ops.matmul(x, weights), bias)
    widths: Sequence[Size] = node.integers("qkv_hidden_sizes", []) or [divide_evenly(weights.shape[1], 3)] * 3
    parts = split_last(projected, [as_length(width, "sizes") for width in widths])
    queries, keys, values = (split_heads(part, node.integer("num_heads")) for part in parts)
    if past is not None:
        past = ops.with_shape(past, ops.with_axis(past.shape, 0, 2))
        keys, values = (append_kv(ops.index_axis(past, 0, i), new) for i, new in enumerate((keys, values)))
    steps = _steps(node, queries, keys, mask, score_bias, past.shape[3] if past else 0)
    y = merge_heads(ops.attention(queries, keys, values, steps))
    return y, ops.stack([keys, values], 0) if node.wants(1) else None


@converter(
    "MultiHeadAttention",
    domain=MICROSOFT,
    limits="No shared cache buffer or beam search.",
    ignorable=["mask_filter_value"],
)
def multi_head_attention(
    node: SourceNode,
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *shared_buffer: Tensor | None,
) -> list[Tensor | None]:
    _refuse(node, inputs=shared_buffer, what="a shared cache buffer")
    heads = node.integer("num_heads")
    parts = [part for x in (queries, keys, values) if x is not None for part in _unpack_qkv(x)]
    if len(parts) != 3:
        raise ModelError("needs queries, keys and values, apart or packed")
    if bias is not None:
        biases = split_last(bias, [x.shape[2] if x.rank == 3 else heads * x.shape[3] for x in parts])
        # Keys and values that already have heads come from a cache, and have had their bias.
        parts = [ops.add(x, own) if x.rank == 3 else x for x, own in zip(parts, biases, strict=True)]
    queries, keys, values = (x if x.rank == 4 else split_heads(x, heads) for x in parts)
    keys, values = append_kv(past_keys, keys), append_kv(past_values, values)
    steps = _steps(node, queries, keys, mask, score_bias, past_keys.shape[2] if past_keys else 0)
    scores = ops.cast(attention_scores(queries, keys, steps), queries.dtype) if node.wants(3) else None
    return [merge_heads(ops.attention(queries, keys, values, steps)), keys, values, scores]


def _unpack_qkv(x: Tensor) -> list[Tensor]:
    """`[batch, length, heads, parts, depth]` holds several of the queries, keys and values."""
    if x.rank != 5 or not isinstance(count := x.shape[3], int):
        return [x]
    return [ops.reshape(ops.narrow(x, 3, i, 1), [*x.shape[:2], x.shape[2] * x.shape[4]]) for i in range(min(count, 4))]


@converter(
    "RotaryEmbedding",
    domain=MICROSOFT,
    limits="No `is_packed_batching`, and no `scale` but 1.",
    ignorable=["num_heads"],
)
def contrib_rotary_embedding(node: SourceNode, x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    _refuse(node, "is_packed_batching")
    if (scale := node.number("scale", 1)) != 1:
        raise UnsupportedError(f"sets 'scale' to {scale}, and only 1 is supported")
    require_rank(x, "an input", 3, 4)
    require_rank(cosines, "tables", 2)
    heads = x
    if x.rank == 3:
        count = node.integer("num_heads", 0) or divide_evenly(x.shape[2], 2 * cosines.shape[1])
        heads = split_heads(x, count)
    if positions.rank < 2:
        first = ops.cast(as_scalar(positions, "position_ids"), INT64)
        positions = ops.unsqueeze(ops.add(ops.iota(heads.shape[2]), first), 0)
    tables = rope_tables(positions, heads.shape[2], cosines, sines)
    if width := node.integer("rotary_embedding_dim", 0):
        pairs = as_length(divide_evenly(width, 2), "a rotary_embedding_dim")
        ops.require(sizes.at_most(pairs, cosines.shape[1]), "needs tables for {0} pairs", pairs)
        tables = [ops.narrow(ops.with_shape(table, tables[0].shape), -1, 0, pairs) for table in tables]
    y = rope(heads, *tables, is_interleaved=node.flag("interleaved"))
    return merge_heads(y) if x.rank == 3 else y

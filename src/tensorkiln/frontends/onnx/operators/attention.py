"""Attention and RoPE: the standard's operators, and ONNX Runtime's `com.microsoft` ones, including MHA and GQA."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, one_size, require_rank
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length, divide_evenly
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.nn.attention import (
    KeyRange,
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


def _per_sequence(x: Tensor, batch: Size) -> Tensor:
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
        counts = _per_sequence(in_range(key_counts, "nonpad_kv_seqlen", 0, keys.shape[2]), queries.shape[0])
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


def _rope_tables(positions: Tensor, length: Size, cosines: Tensor, sines: Tensor) -> list[Tensor]:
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
        cosines, sines = _rope_tables(positions, heads.shape[2], cosines, sines)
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


def _split_last(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    return split(ops.with_shape(x, ops.with_axis(x.shape, -1, sizes.total(widths))), -1, widths)


def _bias_steps(bias: Tensor | None, queries: Tensor) -> list[Step]:
    return [] if bias is None else [("add", None, ops.cast(bias, queries.dtype.computed))]


def _steps(
    node: SourceNode, queries: Tensor, keys: Tensor, mask: Tensor | None, bias: Tensor | None, past: Size
) -> list[Step]:
    steps = [scale_step(queries, node.number("scale", 0) or None), *_bias_steps(bias, queries)]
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
    is_attended = ops.less(positions, _per_sequence(ops.narrow(mask, 0, 0, batch), batch))
    if count == batch:
        return is_attended
    starts = ops.pad(ops.narrow(mask, 0, batch, count - batch), [0], [2 * batch - count])
    return ops.elementwise("and", is_attended, ops.less_equal(_per_sequence(starts, batch), positions))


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
    parts = _split_last(projected, [as_length(width, "sizes") for width in widths])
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
        biases = _split_last(bias, [x.shape[2] if x.rank == 3 else heads * x.shape[3] for x in parts])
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


#: Without `do_rotary`, these have no meaning.
_FOR_ROTARY = ("rotary_interleaved", "cosines", "sines", "positions")


@converter(
    "GroupQueryAttention",
    domain=MICROSOFT,
    limits="No quantised or sliding cache, smooth softmax, head sink, norm weights, `query_seqlens` or score output.",
    ignorable=[*_FOR_ROTARY, "kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"],
)
def group_query_attention(
    node: SourceNode,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *others: Tensor | None,
) -> list[Tensor]:
    _refuse(node, "sliding_window_cache", "qk_output", inputs=others, what="sinks, scales, norms or padded queries")
    if node.integer("smooth_softmax", 0) == 1:
        _refuse(node, "smooth_softmax")
    if any(node.text(f"{letter}_quant_type", "NONE") != "NONE" for letter in "kv"):
        raise UnsupportedError("has a quantised cache, which is not supported")
    if (keys is None) != (values is None) or (past_keys is None) != (past_values is None):
        raise ModelError("needs key and value together, and past_key and past_value together")
    heads, shared = node.integer("num_heads"), node.integer("kv_num_heads")
    if keys is None or values is None:
        depth = divide_evenly(queries.shape[-1], heads + 2 * shared)
        queries, keys, values = _split_last(queries, [count * depth for count in (heads, shared, shared)])
    queries, keys, values = split_heads(queries, heads), split_heads(keys, shared), split_heads(values, shared)

    batch, _, length, _ = queries.shape
    total = as_length(one_size(node, "total_sequence_length", total_length), "a total length")
    for x in (keys, values):
        ops.require_equal(x.shape[2], length, "got {0} new keys or values for {1} queries")
    # A first prompt may be padded on the right, and then has fewer tokens than positions.
    is_first = sizes.equals(total, length)
    least = sizes.select(is_first, 0, length - 1)
    lasts = _per_sequence(in_range(last_positions, "seqlens_k", least, total - 1), batch)
    starts = ops.maximum(ops.subtract(lasts, length - 1), 0)
    if node.flag("do_rotary"):
        if cosines is None or sines is None:
            raise ModelError("sets 'do_rotary', but lacks cos_cache or sin_cache")
        tables = _rope_tables(_positions(positions, starts, length, is_first), length, cosines, sines)
        queries, keys = (rope(x, *tables, is_interleaved=node.flag("rotary_interleaved")) for x in (queries, keys))
    present = [_updated_cache(past, new, starts, total) for past, new in ((past_keys, keys), (past_values, values))]
    keys, values = (repeat_kv(ops.narrow(x, 2, 0, total), heads) for x in present)

    steps = [scale_step(queries, node.number("scale", 0) or None), *softcap_steps(node.number("softcap", 0))]
    steps += [*_bias_steps(score_bias, queries), _gqa_range(node, starts, lasts, length)]
    return [merge_heads(ops.attention(queries, keys, values, steps, zeroes_masked_rows=True)), *present]


def _positions(given: Tensor | None, starts: Tensor, length: Size, is_first: Size) -> Tensor:
    """In a first prompt, the schema has every sequence count on from the first element of `position_ids`."""
    batch = starts.shape[0]
    if given is None:
        return ops.add(ops.reshape(starts, [batch, 1]), ops.iota(length))
    require_rank(given, "position_ids", 2)
    given = ops.cast(ops.with_shape(given, [batch, given.shape[1]]), INT64)
    ops.require(sizes.at_most(length, given.shape[1]), "got {0} position_ids for {1} tokens", given.shape[1], length)
    first = ops.narrow(ops.narrow(given, 0, 0, sizes.minimum(batch, 1)), 1, 0, 1)
    return ops.select(ops.scalar(is_first, BOOL), ops.add(first, ops.iota(length)), ops.narrow(given, 1, 0, length))


def _gqa_range(node: SourceNode, starts: Tensor, lasts: Tensor, length: Size) -> Step:
    """No query attends to the padding after its sequence. A window counts the query's own key."""
    window = node.integer("local_window_size", -1)
    if not node.flag("causal", True):
        if window != -1:
            raise ModelError(f"needs local_window_size to be -1 when causal is 0, but it is {window}")
        return length_step(ops.add(lasts, 1))
    own = ops.add(ops.unsqueeze(ops.iota(length), 1), starts)
    stop = ops.add(ops.minimum(own, lasts), 1)
    return length_step(stop) if window < 0 else KeyRange(ops.subtract(own, window - 1), stop)


def _updated_cache(past: Tensor | None, new: Tensor, starts: Tensor, total: Size) -> Tensor:
    """The cache, at least `total` long, with each sequence's new entries at its own offset and zeros after them."""
    length = new.shape[2]
    ops.require(sizes.within(length - 1, total), "got {0} new tokens for a total length of {1}", length, total)
    past = past or ops.narrow(new, 2, 0, 0)
    past = ops.with_shape(past, ops.with_axis(new.shape, 2, past.shape[2]))
    held = past.shape[2]
    message = "got a total length of {0}, but only {1} cached tokens and {2} new ones"
    ops.require(sizes.at_most(total, held + length), message, total, held, length)
    grown = ops.pad_axis(past, 2, 0, sizes.maximum(total, held) - held)
    positions = ops.subtract(ops.along(ops.iota(grown.shape[2]), 2, 4), starts)
    fresh = ops.gather(new, [0, 1, None, 3], [ops.minimum(ops.maximum(positions, 0), length - 1)], grown.shape)
    return ops.select(ops.less(positions, 0), grown, ops.select(ops.less(positions, length), fresh, 0))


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
    tables = _rope_tables(positions, heads.shape[2], cosines, sines)
    if width := node.integer("rotary_embedding_dim", 0):
        pairs = as_length(divide_evenly(width, 2), "a rotary_embedding_dim")
        ops.require(sizes.at_most(pairs, cosines.shape[1]), "needs tables for {0} pairs", pairs)
        tables = [ops.narrow(ops.with_shape(table, tables[0].shape), -1, 0, pairs) for table in tables]
    y = rope(heads, *tables, is_interleaved=node.flag("interleaved"))
    return merge_heads(y) if x.rank == 3 else y

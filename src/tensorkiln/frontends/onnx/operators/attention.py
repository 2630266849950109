"""Attention and rotary position embeddings. Inside, tensors are `[batch, heads, length, depth]`."""

from __future__ import annotations

import math

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import divide_evenly
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.nn.attention import (
    append_kv,
    attention_scores,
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
from tensorkiln.sizes import Size


def per_sequence(x: Tensor, batch: Size) -> Tensor:
    """A number for each sequence, which broadcasts to the scores."""
    return ops.along(ops.with_shape(ops.reshape(ops.cast(x, INT64), [x.count]), [batch]), 0, 4)


@converter(
    "Attention",
    harmless=["softmax_precision", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "right_window_size"],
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
    keys, values = (ops.cast(repeat_kv(x, queries.shape[1]), queries.dtype) for x in present)

    scale = [scale_step(queries, node.number("scale") if node.has("scale") else None)]
    capped = scale + softcap_steps(node.number("softcap", 0))
    steps = capped + ([] if mask is None else [mask_step(_padded_mask(mask, queries, keys.shape[2]), queries)])
    offset: ops.TensorLike = past_keys.shape[2] if past_keys else 0
    if key_counts is not None:
        counts = per_sequence(in_range(key_counts, "nonpad_kv_seqlen", 0, keys.shape[2]), queries.shape[0])
        offset = ops.subtract(counts, queries.shape[2])
        steps.append(mask_step(ops.less(ops.iota(keys.shape[2]), counts), queries))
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
    """Keys past the end of the mask are hidden."""
    require_rank(mask, "a mask", 1, 2, 3, 4)
    mask = mask if mask.dtype is BOOL else ops.cast(mask, queries.dtype.computed)
    length, zeros = mask.shape[-1], (0,) * mask.rank
    ops.require(sizes.at_most(length, key_count), "got a mask for {0} keys, but has only {1}", length, key_count)
    return ops.pad(mask, zeros, ops.with_axis(zeros, -1, key_count - length), 0 if mask.dtype is BOOL else -math.inf)


def rope_tables(positions: Tensor, length: Size, cosines: Tensor, sines: Tensor) -> list[Tensor]:
    """The tables of `rope`, for `[batch, length]` positions."""
    require_rank(positions, "position_ids", 2)
    ops.require_equal(positions.shape[1], length, "got {0} position_ids for {1} tokens")
    positions = in_range(positions, "positions", 0, cosines.shape[0] - 1)
    return [ops.take(table, positions, 0) for table in (cosines, sines)]


@converter("RotaryEmbedding", harmless=["num_heads"])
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

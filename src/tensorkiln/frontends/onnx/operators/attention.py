"""Attention and rotary position embeddings. Inside, tensors are `[batch, heads, length, depth]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import TypeAlias

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.nn.layers import divided, widened
from tensorkiln.sizes import Size

#: See `ops.attention`.
Step: TypeAlias = tuple[str, *tuple[ops.TensorLike | None, ...]]


def split_heads(x: Tensor, heads: Size) -> Tensor:
    require_rank(x, "an input", 3)
    return ops.transpose(ops.reshape(x, [*x.shape[:2], heads, divided(x.shape[2], heads)]), (0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), [batch, length, heads * depth])


def share_heads(x: Tensor, heads: Size) -> Tensor:
    """Keys or values, with each head repeated for its group of query heads."""
    batch, own, *rest = x.shape
    if own == heads:
        return x
    repeated = ops.broadcast_to(ops.unsqueeze(x, 2), [batch, own, divided(heads, own), *rest])
    return ops.reshape(repeated, [batch, heads, *rest])


def after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else ops.concat([past, new], 2)


def scaling(queries: Tensor, scale: float | None) -> Step:
    if scale is not None:
        return "multiply", None, scale
    return "multiply", None, ops.divide(1, ops.sqrt(ops.scalar(queries.shape[-1], queries.dtype.computed)))


def capping(cap: float) -> list[Step]:
    return [("divide", None, cap), ("tanh", None), ("multiply", None, cap)] if cap > 0 else []


def masking(is_seen: Tensor) -> Step:
    return "select", is_seen, None, -math.inf


def banding(queries: Tensor, keys: Tensor, offset: ops.TensorLike, *, back: int = -1, ahead: int = -1) -> list[Step]:
    """Query `i` stands at `offset + i`, and sees that many keys to each side. -1 is all of them."""
    own, other = ops.add(ops.unsqueeze(ops.iota(queries.shape[2]), 1), offset), ops.iota(keys.shape[2])
    tests = [ops.less_equal(other, ops.add(own, ahead))] if ahead >= 0 else []
    tests += [ops.less_equal(ops.subtract(own, back), other)] if back >= 0 else []
    return [masking(reduce(partial(ops.elementwise, "and"), tests))] if tests else []


def per_sequence(x: Tensor, batch: Size) -> Tensor:
    """A number for each sequence, which broadcasts to the scores."""
    return ops.along(ops.with_shape(ops.reshape(ops.cast(x, INT64), [x.count]), [batch]), 0, 4)


def scores_after(queries: Tensor, keys: Tensor, steps: Sequence[Step]) -> Tensor:
    scores = ops.matmul(widened(queries), ops.move_axis(widened(keys), -1, -2))
    for operation, *operands in steps:
        scores = ops.elementwise(operation, *(scores if operand is None else operand for operand in operands))
    return scores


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
    present = after(past_keys, keys), after(past_values, values)
    keys, values = (ops.cast(share_heads(x, queries.shape[1]), queries.dtype) for x in present)

    scale = [scaling(queries, node.number("scale") if node.has("scale") else None)]
    capped = scale + capping(node.number("softcap", 0))
    steps = capped + ([] if mask is None else [_mask_step(mask, queries, keys.shape[2])])
    offset: ops.TensorLike = past_keys.shape[2] if past_keys else 0
    if key_counts is not None:
        counts = per_sequence(in_range(key_counts, "nonpad_kv_seqlen", 0, keys.shape[2]), queries.shape[0])
        offset = ops.subtract(counts, queries.shape[2])
        steps.append(masking(ops.less(ops.iota(keys.shape[2]), counts)))
    ahead = 0 if node.flag("is_causal") else node.integer("right_window_size", -1)
    steps += banding(queries, keys, offset, back=node.integer("left_window_size", -1), ahead=ahead)

    y = ops.attention(queries, keys, values, steps, zeroes_masked_rows=True)
    scores = None
    if node.wants(3):
        if not 0 <= (mode := node.integer("qk_matmul_output_mode", 0)) <= 3:
            raise ModelError(f"needs qk_matmul_output_mode to be from 0 to 3, but it is {mode}")
        scores = scores_after(queries, keys, [scale, capped, steps, steps][mode])
        if mode == 3:
            is_masked = ops.equal(ops.reduce("maximum", scores, [-1]), -math.inf)
            scores = ops.select(is_masked, 0, ops.softmax(scores, -1))
        scores = ops.cast(scores, queries.dtype)
    return [merge_heads(y) if is_merged else y, *present, scores]


def _mask_step(mask: Tensor, queries: Tensor, key_count: Size) -> Step:
    """Keys past the end of the mask are hidden."""
    require_rank(mask, "a mask", 1, 2, 3, 4)
    mask = mask if mask.dtype is BOOL else ops.cast(mask, queries.dtype.computed)
    length, zeros = mask.shape[-1], (0,) * mask.rank
    ops.require(sizes.at_most(length, key_count), "got a mask for {0} keys, but has only {1}", length, key_count)
    mask = ops.pad(mask, zeros, ops.with_axis(zeros, -1, key_count - length), 0 if mask.dtype is BOOL else -math.inf)
    return masking(mask) if mask.dtype is BOOL else ("add", None, mask)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor, *, is_interleaved: bool) -> Tensor:
    """Turn pairs of each head's first elements. The tables are `[batch, length, pairs]`."""
    *front, depth = x.shape
    pairs = cosines.shape[-1]
    ops.require(sizes.at_most(2 * pairs, depth), "cannot rotate {0} pairs in heads of size {1}", pairs, depth)
    axis = -1 if is_interleaved else -2
    paired = ops.reshape(
        widened(ops.narrow(x, -1, 0, 2 * pairs)), [*front, *((pairs, 2) if is_interleaved else (2, pairs))]
    )
    cosines, sines = (
        ops.broadcast_to(ops.unsqueeze(ops.cast(table, paired.dtype), 1, axis), paired.shape)
        for table in (cosines, sines)
    )
    signs = ops.along(ops.constant([-1, 1], paired.dtype), axis, paired.rank)
    partners = ops.multiply(ops.narrow(paired, axis, 1, 2, -1), signs)
    turned = ops.cast(ops.add(ops.multiply(paired, cosines), ops.multiply(partners, sines)), x.dtype)
    return ops.concat([ops.reshape(turned, [*front, 2 * pairs]), ops.narrow(x, -1, 2 * pairs, depth - 2 * pairs)], -1)


def angles_at(positions: Tensor, length: Size, cosines: Tensor, sines: Tensor) -> list[Tensor]:
    """The tables of `rotate`, for `[batch, length]` positions."""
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
        cosines, sines = angles_at(positions, heads.shape[2], cosines, sines)
    pairs = divided(node.integer("rotary_embedding_dim", 0) or heads.shape[-1], 2)
    cosines, sines = (ops.with_shape(table, [*table.shape[:2], pairs]) for table in (cosines, sines))
    y = rotate(heads, cosines, sines, is_interleaved=node.flag("interleaved"))
    return merge_heads(y) if x.rank == 3 else y

"""ONNX Runtime's attention for GenAI's decoders: GQA on a cache that may be windowed or quantised, and its kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT8, INT64, UINT8
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, fixed_shape, one_size, require_rank
from tensorkiln.frontends.onnx.operators.attention import bias_steps, per_sequence, rope_tables, split_last
from tensorkiln.frontends.onnx.operators.microsoft_blocks import fields
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length, divide_evenly
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.nn.attention import (
    KeyRange,
    Step,
    attention_with_log_sum_exp,
    length_step,
    mask_step,
    merge_heads,
    repeat_kv,
    rope,
    scale_step,
    softcap_steps,
    split_heads,
)
from tensorkiln.ops.nn.kv_cache import extend, write_entries
from tensorkiln.ops.quantized.qdq import dequantize, quantize, saturate
from tensorkiln.sizes import Size

#: Without `do_rotary`, these have no meaning.
_FOR_ROTARY = ("rotary_interleaved", "cosines", "sines")


class _Tokens(NamedTuple):
    """Where the new tokens of a call lie among the rows of a cache."""

    #: How many there are in each sequence, and how many rows all the sequences fit into.
    length: Size
    total: Size
    #: For each sequence, as `[batch, 1, 1, 1]`: the row of its first new token, and of its last that is no padding.
    starts: Tensor
    lasts: Tensor

    @property
    def rows(self) -> Tensor:
        """`[batch, 1, length, 1]`."""
        return ops.add(ops.unsqueeze(ops.iota(self.length), 1), self.starts)


@converter(
    "GroupQueryAttention",
    domain=MICROSOFT,
    limits="No norm weights, `query_seqlens`, score output or 8-bit float cache, and no bias with a windowed cache.",
    ignorable=[*_FOR_ROTARY, "positions", "kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"],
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
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    *others: Tensor | None,
) -> list[Tensor]:
    if node.flag("qk_output") or any(others):
        raise UnsupportedError("has norm weights, query_seqlens or qk_output, which are not supported")
    if (past_keys is None) != (past_values is None):
        raise ModelError("needs past_key and past_value together")
    if past_keys and past_values and past_keys.rank == past_values.rank == 4:
        ops.require_equal(past_keys.shape[2], past_values.shape[2], "got {0} cached keys, but {1} cached values")
    queries, keys, values = _heads(node, queries, keys, values)
    tokens = _locate(node, queries, last_positions, "seqlens_k", total_length)
    queries, keys = _rotated(node, (queries, keys), tokens, cosines, sines, positions)
    formats = _CacheFormat.of(node, "k", key_scale, keys), _CacheFormat.of(node, "v", value_scale, values)
    entries = (past_keys, formats[0].encode(keys)), (past_values, formats[1].encode(values))
    if node.flag("sliding_window_cache"):
        if past_keys is None or score_bias is not None:
            raise UnsupportedError("has a windowed cache, which needs a past and takes no attention_bias")
        tokens, kept = _in_window(tokens, past_keys.shape[2], node.integer("local_window_size", -1))
        caches = [_updated_cache(past, new, tokens) for past, new in entries]
        present = [ops.gather(x, [0, 1, None, 3], [kept], ops.with_axis(x.shape, 2, kept.shape[2])) for x in caches]
    else:
        present = caches = [_updated_cache(past, new, tokens) for past, new in entries]
    keys, values = (
        repeat_kv(ops.cast(format.decode(ops.narrow(x, 2, 0, tokens.total)), queries.dtype), queries.shape[1])
        for format, x in zip(formats, caches, strict=True)
    )

    steps = [scale_step(queries, node.number("scale", 0) or None), *softcap_steps(node.number("softcap", 0))]
    steps += [*bias_steps(score_bias, queries), _key_range(node, tokens)]
    is_smooth = node.integer("smooth_softmax", 0) == 1
    if sinks is None and not is_smooth:
        return [merge_heads(ops.attention(queries, keys, values, steps, zeroes_masked_rows=True)), *present]
    # A sink is one more score, of a key with no value. It takes its share of the softmax from all the others alike.
    y, log_sum = attention_with_log_sum_exp(queries, keys, values, steps, zeroes_masked_rows=True)
    if sinks is not None:
        log_sum = ops.subtract(log_sum, ops.unsqueeze(ops.upcast(ops.with_shape(sinks, [y.shape[1]])), 1))
    y = ops.multiply(ops.upcast(y), ops.unsqueeze(ops.elementwise("sigmoid", log_sum), 3))
    return [merge_heads(ops.cast(y, queries.dtype)), *present]


def _heads(
    node: SourceNode, queries: Tensor, keys: Tensor | None, values: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if (keys is None) != (values is None):
        raise ModelError("needs key and value together")
    heads, shared = node.integer("num_heads"), node.integer("kv_num_heads")
    if keys is None or values is None:
        depth = divide_evenly(queries.shape[-1], heads + 2 * shared)
        queries, keys, values = split_last(queries, [count * depth for count in (heads, shared, shared)])
    queries, keys, values = split_heads(queries, heads), split_heads(keys, shared), split_heads(values, shared)
    for x in (keys, values):
        ops.require_equal(x.shape[2], queries.shape[2], "got {0} new keys or values for {1} queries")
    return queries, keys, values


def _locate(node: SourceNode, queries: Tensor, lasts: Tensor, what: str, total_length: Tensor) -> _Tokens:
    batch, _, length, _ = queries.shape
    total = as_length(one_size(node, "total_sequence_length", total_length), "a total length")
    ops.require(sizes.within(length - 1, total), "got {0} new tokens for a total length of {1}", length, total)
    # A first prompt may be padded on the right, and then has fewer tokens than positions.
    least = sizes.select(sizes.equals(total, length), 0, length - 1)
    lasts = per_sequence(in_range(lasts, what, least, total - 1), batch)
    return _Tokens(length, total, ops.maximum(ops.subtract(lasts, length - 1), 0), lasts)


def _rotated(
    node: SourceNode,
    heads: Sequence[Tensor],
    tokens: _Tokens,
    cosines: Tensor | None,
    sines: Tensor | None,
    positions: Tensor | None = None,
) -> Sequence[Tensor]:
    if not node.flag("do_rotary"):
        return heads
    if cosines is None or sines is None:
        raise ModelError("sets 'do_rotary', but lacks cos_cache or sin_cache")
    positions = _positions(positions, tokens.starts, tokens.length, sizes.equals(tokens.total, tokens.length))
    tables = rope_tables(positions, tokens.length, cosines, sines)
    return [rope(x, *tables, is_interleaved=node.flag("rotary_interleaved")) for x in heads]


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


def _key_range(node: SourceNode, tokens: _Tokens) -> Step:
    """No query attends to the padding after its sequence. A window counts the query's own key."""
    window = node.integer("local_window_size", -1)
    if not node.flag("causal", True):
        if window != -1:
            raise ModelError(f"needs local_window_size to be -1 when causal is 0, but it is {window}")
        return length_step(ops.add(tokens.lasts, 1))
    stop = ops.add(ops.minimum(tokens.rows, tokens.lasts), 1)
    return length_step(stop) if window < 0 else KeyRange(ops.subtract(tokens.rows, window - 1), stop)


def _updated_cache(past: Tensor | None, new: Tensor, tokens: _Tokens) -> Tensor:
    """The cache, at least `total` long, with each sequence's new entries at its own offset."""
    length, total, starts, _ = tokens
    past = past or ops.narrow(new, 2, 0, 0)
    if past.dtype is not new.dtype:
        raise ModelError(f"needs a cache of {new.dtype}, but got one of {past.dtype}")
    past = ops.with_shape(past, ops.with_axis(new.shape, 2, past.shape[2]))
    held = past.shape[2]
    message = "got a total length of {0}, but only {1} cached tokens and {2} new ones"
    ops.require(sizes.at_most(total, held + length), message, total, held, length)
    return write_entries(extend(past, 2, sizes.maximum(total, held), starts), new, starts)


def _in_window(tokens: _Tokens, capacity: Size, window: int) -> tuple[_Tokens, Tensor]:
    """The tokens' place behind the rows of a windowed cache, and which rows of both then stay in it.

    Such a cache drops its oldest rows when it is full, all at once, down to those that the window still needs.
    """
    if window < 1:
        raise ModelError(f"needs a positive local_window_size for a windowed cache, but it is {window}")
    ops.require(sizes.at_most(window, capacity), f"needs a cache of at least {window} rows, but got {{0}}", capacity)
    stride = sizes.maximum(capacity - window + 1, 1)

    def dropped(count: Tensor) -> Tensor:
        excess = ops.add(ops.maximum(ops.subtract(count, capacity), 0), stride - 1)
        return ops.subtract(excess, ops.elementwise("remainder", excess, stride))

    before, after = dropped(tokens.starts), dropped(ops.add(tokens.lasts, 1))
    total = capacity + tokens.length
    kept = ops.minimum(ops.add(ops.along(ops.iota(capacity), 2, 4), ops.subtract(after, before)), total - 1)
    return _Tokens(tokens.length, total, ops.subtract(tokens.starts, before), ops.subtract(tokens.lasts, before)), kept


class _CacheFormat(NamedTuple):
    """Floats if there is no scale. Otherwise int8, or two 4-bit codes to a byte with a zero point of 8."""

    scale: Tensor | None
    bits: int = 8

    @staticmethod
    def of(node: SourceNode, letter: str, scale: Tensor | None, new: Tensor) -> _CacheFormat:
        if (mode := node.choice(f"{letter}_quant_type", ("NONE", "PER_TENSOR", "PER_CHANNEL"), "NONE")) == "NONE":
            return _CacheFormat(None)
        if scale is None or (bits := node.integer("kv_cache_bit_width", 8)) not in (4, 8):
            raise ModelError(f"has a quantised cache, which needs {letter}_scale and a width of 4 or 8 bits")
        shape = (1, 1, 1) if mode == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
        ops.require_equal(scale.count, sizes.product(shape), f"got {{0}} elements of {letter}_scale, but needs {{1}}")
        return _CacheFormat(ops.reshape(ops.cast(scale, FLOAT32), shape), bits)

    def encode(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        codes = quantize(ops.cast(x, FLOAT32), self.scale, ops.scalar(0, INT8))
        if self.bits == 8:
            return codes
        codes = ops.cast(ops.add(saturate(codes, -8, 7), 8), UINT8)
        pairs = ops.reshape(codes, [*x.shape[:3], divide_evenly(x.shape[3], 2), 2])
        return ops.add(ops.index_axis(pairs, 4, 0), ops.multiply(ops.index_axis(pairs, 4, 1), 16))

    def decode(self, cache: Tensor) -> Tensor:
        if self.scale is None:
            return cache
        codes = fields(cache, self.bits)
        return dequantize(codes, self.scale, ops.scalar(8 if self.bits == 4 else 0, codes.dtype))


@converter("SparseAttention", domain=MICROSOFT, ignorable=_FOR_ROTARY)
def block_sparse_attention(
    node: SourceNode,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    past_keys: Tensor,
    past_values: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    total_length: Tensor,
    lengths: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
) -> list[Tensor]:
    """Causal GQA under a mask of square blocks. The heads take turns among several such masks."""
    queries, keys, values = _heads(node, queries, keys, values)
    tokens = _locate(node, queries, ops.subtract(lengths, 1), "key_total_sequence_lengths less 1", total_length)
    queries, keys = _rotated(node, (queries, keys), tokens, cosines, sines)
    present = [_updated_cache(past, new, tokens) for past, new in ((past_keys, keys), (past_values, values))]
    keys, values = (repeat_kv(ops.narrow(x, 2, 0, tokens.total), queries.shape[1]) for x in present)

    if (block := node.integer("sparse_block_size")) < 1:
        raise ModelError(f"needs a positive sparse_block_size, but got {block}")
    layouts = _block_masks(node, row_starts, columns)
    count, blocks, _ = layouts.shape
    ops.require(sizes.at_most(tokens.total, blocks * block), "has a mask for fewer than {0} tokens", tokens.total)
    layout = ops.along(ops.elementwise("remainder", ops.iota(queries.shape[1]), count), 1, 4)
    places = [layout, *(ops.elementwise("quotient", x, block) for x in (tokens.rows, ops.iota(tokens.total)))]
    mask = ops.gather(layouts, [None] * 3, places, [*queries.shape[:3], tokens.total])
    steps = [scale_step(queries, node.number("scale", 0) or None), mask_step(mask, queries), _key_range(node, tokens)]
    return [merge_heads(ops.attention(queries, keys, values, steps, zeroes_masked_rows=True)), *present]


def _block_masks(node: SourceNode, row_starts: Tensor, columns: Tensor) -> Tensor:
    """`[layouts, blocks, blocks]`, from compressed sparse rows."""
    count, bounds = fixed_shape(row_starts, "block_row_indices", 2)
    masks = np.zeros((count, bounds - 1, bounds - 1), bool)
    for mask, starts, listed in zip(masks, node.known(row_starts), node.known(columns), strict=True):
        mask[np.repeat(np.arange(bounds - 1), np.diff(starts)), listed[starts[0] : starts[-1]]] = True
    return ops.constant(masks)


@converter("MRotaryEmbedding", domain=MICROSOFT, limits="No `is_packed_batching`.", ignorable=["num_heads"])
def multimodal_rope(node: SourceNode, x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """M-RoPE: a token has a position in time, height and width, and each pair of a head is rotated by one of them."""
    if node.flag("is_packed_batching"):
        raise UnsupportedError("sets 'is_packed_batching', which is not supported")
    require_rank(x, "an input", 3, 4)
    require_rank(positions, "position_ids", 3)
    longest, width = fixed_shape(cosines, "tables", 2)
    heads = split_heads(x, node.integer("num_heads", 0) or divide_evenly(x.shape[2], 2 * width)) if x.rank == 3 else x
    sections = node.integers("mrope_section")
    if len(sections) != 3 or min(sections) < 0 or (pairs := sum(sections)) > width:
        raise ModelError(f"needs three sections within tables for {width} pairs, but has {sections}")
    ops.require_equal(
        2 * pairs, node.integer("rotary_embedding_dim", 0) or heads.shape[3], "has sections for {0} of {1}"
    )
    sources = np.repeat(range(3), sections)
    if node.flag("mrope_layout"):
        sources[:] = 0
        for source in (1, 2):
            sources[source : 3 * sections[source] : 3] = source
    positions = ops.with_shape(positions, [3, heads.shape[0], heads.shape[2]])
    rows = ops.take(
        ops.move_axis(in_range(positions, "positions", 0, longest - 1), 0, 2), ops.constant(sources, INT64), 2
    )
    tables = (
        ops.gather(ops.with_shape(each, cosines.shape), [None, 2], [rows], rows.shape) for each in (cosines, sines)
    )
    scaled = (ops.multiply(table, node.number("scale", 1)) for table in tables)
    y = rope(heads, *scaled, is_interleaved=node.flag("interleaved"))
    return merge_heads(y) if x.rank == 3 else y

"""Embedding bags, forward and backward."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.dtypes import INT64
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.operators.indexing import count_up_to, embedding
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.frontends.torch.symbols import example_of
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import asserted
from tensorkiln.ops.indexing import scatter
from tensorkiln.sizes import Size

_SUM, _MEAN, _MAXIMUM = range(3)


def _bags(indices: Tensor, offsets: Tensor) -> Tensor:
    """Which bag each index is in."""
    before = ops.narrow(ops.pad(offsets, [1], [0]), 0, 0, offsets.count)
    is_first = ops.equal(ops.iota(offsets.count), 0)
    is_in_order = ops.select(is_first, ops.equal(offsets, 0), ops.less_equal(before, offsets))
    offsets = asserted(offsets, is_in_order, "needs offsets that start at 0 and never fall")
    return ops.subtract(count_up_to(offsets, indices.count), 1)


def _slots(indices: Tensor, bags: Tensor, count: Size, padding: int) -> Tensor:
    """Padding goes into one more bag, as does whatever follows a last offset."""
    return ops.select(ops.equal(indices, padding), count, bags)


@converter("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    *,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int,
) -> list[Tensor]:
    """With what the backward pass reads: each index's bag, the bags' sizes, and the rows that the maxima are from."""
    (count, width), bags = call.shape, _bags(indices, offsets)
    slots = ops.unsqueeze(_slots(indices, bags, count, padding_idx), 1)
    rows = ops.upcast(embedding(call, table, indices))
    if per_sample_weights is not None:
        rows = ops.multiply(rows, ops.unsqueeze(ops.upcast(per_sample_weights), 1))
    empty = ops.full([count + 1, width], -math.inf if mode == _MAXIMUM else 0, rows.dtype)
    result = scatter(empty, [None, 1], [slots], rows, "maximum" if mode == _MAXIMUM else "add")
    members = scatter(ops.full([count + 1, 1], 0, INT64), [None, 1], [slots], ops.full(slots.shape, 1, INT64), "add")
    if mode == _MEAN:
        result = ops.divide(result, ops.cast(members, rows.dtype))
    if mode != _SUM:
        result = ops.select(ops.equal(members, 0), 0, result)
    sources = lengths = ops.squeeze(members, 1)
    if mode == _MAXIMUM:
        is_largest = ops.equal(rows, ops.take(result, ops.squeeze(slots, 1), 0))
        places = ops.select(is_largest, ops.unsqueeze(ops.iota(indices.count), 1), indices.count)
        firsts = scatter(ops.full(result.shape, indices.count, INT64), [None, 1], [slots], places, "minimum")
        sources = ops.take(ops.pad(indices, [0], [1]), firsts, 0)
    pairs = zip((result, bags, lengths, sources), example_of(call.node), strict=True)
    return [ops.narrow(x, 0, 0, call.symbols.shape(example.shape)[0]) for x, example in pairs]


def _spread(gradient: Tensor, indices: Tensor, offsets: Tensor, padding: int) -> Tensor:
    """For each index, the gradient of its bag."""
    slots = _slots(indices, _bags(indices, offsets), gradient.shape[0], padding)
    return ops.take(ops.pad_axis(gradient, 0, 0, 1), slots, 0)


@converter("_embedding_bag_backward")
def embedding_bag_backward(
    call: Call,
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    *,
    bag_size: Tensor,
    maximum_indices: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int,
) -> Tensor:
    if scale_grad_by_freq:
        raise UnsupportedError("with gradients scaled by frequency is not supported")
    gradient = ops.upcast(gradient)
    zeros = ops.full(call.shape, 0, gradient.dtype)
    members = ops.unsqueeze(ops.narrow(bag_size, 0, 0, gradient.shape[0]), 1)
    if mode == _MAXIMUM:
        return scatter(zeros, [None, 1], [maximum_indices], ops.select(ops.equal(members, 0), 0, gradient), "add")
    if mode == _MEAN:
        gradient = ops.divide(gradient, ops.cast(members, gradient.dtype))
    rows = _spread(gradient, indices, offsets, padding_idx)
    if per_sample_weights is not None:
        rows = ops.multiply(rows, ops.unsqueeze(ops.upcast(per_sample_weights), 1))
    return scatter(zeros, [None, 1], [ops.unsqueeze(indices, 1)], rows, "add")


@converter("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    call: Call, gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, *, padding_idx: int
) -> Tensor:
    rows = _spread(ops.upcast(gradient), indices, offsets, padding_idx)
    return ops.squeeze(ops.reduce("add", ops.multiply(rows, ops.upcast(embedding(call, table, indices))), [1]), 1)

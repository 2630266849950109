"""Embedding bags."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.dtypes import INT64
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.operators.indexing import embedding
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.assertions import asserted
from tensorkiln.ops.layers import widened
from tensorkiln.ops.scanning import accumulate
from tensorkiln.ops.scattering import scatter

_SUM, _MEAN, _MAXIMUM = range(3)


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
) -> Tensor:
    if any(map(call.wants, (1, 2, 3))):
        raise UnsupportedError("with the results that its backward pass reads is not supported")
    count, width = call.shape
    before = ops.narrow(ops.pad(offsets, [1], [0]), 0, 0, offsets.count)
    is_in_order = ops.select(
        ops.equal(ops.iota(offsets.count), 0), ops.equal(offsets, 0), ops.less_equal(before, offsets)
    )
    offsets = asserted(offsets, is_in_order, "needs offsets that start at 0 and never fall")
    starts = scatter(
        ops.full([indices.count + 1], 0, INT64), [None], [offsets], ops.full(offsets.shape, 1, INT64), "add"
    )
    bags = ops.subtract(accumulate("add", ops.narrow(starts, 0, 0, indices.count), 0), 1)
    # Padding goes into one more bag, as does whatever lies behind a last offset.
    bags = ops.unsqueeze(ops.select(ops.equal(indices, padding_idx), count, bags), 1)
    rows = widened(embedding(call, table, indices))
    if per_sample_weights is not None:
        rows = ops.multiply(rows, ops.unsqueeze(widened(per_sample_weights), 1))
    empty = ops.full([count + 1, width], -math.inf if mode == _MAXIMUM else 0, rows.dtype)
    result = scatter(empty, [None, 1], [bags], rows, "maximum" if mode == _MAXIMUM else "add")
    members = scatter(ops.full([count + 1, 1], 0, INT64), [None, 1], [bags], ops.full(bags.shape, 1, INT64), "add")
    if mode == _MEAN:
        result = ops.divide(result, ops.cast(members, rows.dtype))
    return ops.narrow(result if mode == _SUM else ops.select(ops.equal(members, 0), 0, result), 0, 0, count)

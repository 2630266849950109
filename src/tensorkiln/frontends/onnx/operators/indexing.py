"""Gather, scatter, and selection by a mask."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT64
from tensorkiln.errors import DynamicSizeError, ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.indexing import follows_along, follows_except, nd_indices, one_hot, scatter, scatter_mean
from tensorkiln.ops.reduction import Combiner
from tensorkiln.ops.shapes import reverse_sequences, take_or_view
from tensorkiln.ops.special.scan import flat_nonzero, unravel


@converter("Gather")
def gather(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    return take_or_view(data, indices, node.axis(data.rank, default=0))


@converter("GatherElements")
def gather_elements(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(data.rank, default=0)
    require_rank(indices, "indices", data.rank)
    return ops.gather(data, follows_along(data, indices, axis), [indices], indices.shape)


@converter("GatherND", domain=MICROSOFT)
@converter("GatherND")
def gather_nd(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    batch = node.integer("batch_dims", 0)
    if not 0 <= batch < min(data.rank, indices.rank):
        raise ModelError(f"cannot take {batch} batch axes from {data.type} and {indices.type}")
    if not isinstance(depth := indices.shape[-1], int):
        raise DynamicSizeError("needs the last size of its indices to be known when it is compiled", depth)
    if not 1 <= depth <= data.rank - batch:
        raise ModelError(f"cannot index {data.type} by {depth} coordinates after {batch} batch axes")
    indices = ops.with_shape(indices, data.shape[:batch] + indices.shape[batch:])
    return ops.gather(data, *nd_indices(data, indices, batch, depth))


@converter("OneHot")
def encode_one_hot(node: SourceNode, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis = node.axis(indices.rank + 1, default=-1)
    (count,) = ops.as_sizes(ops.with_shape(ops.reshape(ops.cast(depth, INT64), [depth.count]), [1]))
    ops.require(sizes.within(count, sizes.LARGEST_AXIS + 1), "got the depth {0}", count)
    count = sizes.maximum(count, 0)
    positions = ops.unsqueeze(ops.cast(indices, INT64), axis)
    if node.opset >= 11:
        positions = ops.select(ops.less(positions, 0), ops.add(positions, count), positions)
    values = ops.with_shape(values, [2])
    off, on = (ops.reshape(ops.narrow(values, 0, index, 1), []) for index in range(2))
    return ops.select(one_hot(positions, count, axis), on, off)


_COMBINERS: dict[str, Combiner | None] = {
    "none": None,
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def _scatter(
    node: SourceNode, data: Tensor, follows: Sequence[int | None], indices: Sequence[Tensor], updates: Tensor
) -> Tensor:
    if (reduction := node.choice("reduction", [*_COMBINERS, "mean"], "none")) == "mean":
        return scatter_mean(data, follows, indices, updates)
    return scatter(data, follows, indices, updates, _COMBINERS[reduction])


@converter("Scatter", "ScatterElements")
def scatter_elements(node: SourceNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = node.axis(data.rank, default=0)
    require_rank(indices, "indices", data.rank)
    return _scatter(node, data, follows_along(data, indices, axis), [indices], ops.with_shape(updates, indices.shape))


@converter("ScatterND")
def scatter_nd(node: SourceNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if not data.rank or not indices.rank:
        raise ModelError(f"cannot index {data.type} by {indices.type}")
    if not isinstance(depth := indices.shape[-1], int):
        depth = data.rank + indices.rank - 1 - updates.rank
        indices = ops.with_shape(indices, ops.with_axis(indices.shape, -1, max(depth, 0)))
    if not 0 <= depth <= data.rank:
        raise ModelError(f"cannot index {data.type} by {depth} coordinates")
    follows, coordinates, shape = nd_indices(data, indices, 0, depth)
    return _scatter(node, data, follows, coordinates, ops.with_shape(updates, shape))


@converter("TensorScatter")
def tensor_scatter(node: SourceNode, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    if (axis := node.axis(cache.rank, default=-2)) == 0:
        raise ModelError("cannot write along the batch axis")
    require_rank(update, "an update", cache.rank)
    count, capacity = update.shape[axis], cache.shape[axis]
    ops.require(sizes.at_most(count, capacity), "cannot write {0} entries into a cache of {1}", count, capacity)
    positions = ops.along(ops.iota(count), axis, cache.rank)
    is_circular = node.choice("mode", ("linear", "circular"), "linear") == "circular"
    if starts is not None:
        starts = starts if is_circular else in_range(starts, "write_indices", 0, capacity - count)
        positions = ops.add(positions, ops.along(ops.with_shape(starts, cache.shape[:1]), 0, cache.rank))
    if is_circular:
        positions = ops.elementwise("remainder", positions, capacity)
    update = ops.with_shape(update, ops.with_axis(cache.shape, axis, count))
    return scatter(cache, follows_except(axis, cache.rank), [positions], update, is_unique=True)


@converter("NonZero")
def non_zero(node: SourceNode, x: Tensor) -> Tensor:
    positions = flat_nonzero(x, f"{node.name} count")
    return ops.stack(unravel(positions, x.shape), 0) if x.rank else ops.full([0, positions.count], 0, INT64)


@converter("Compress")
def compress(node: SourceNode, x: Tensor, condition: Tensor) -> Tensor:
    # paddle2onnx gives a mask of the tensor's own shape, which ONNX Runtime flattens.
    condition = condition if node.has("axis") else ops.reshape(condition, [condition.count])
    require_rank(condition, "a condition", 1)
    x, axis = (x, node.axis(x.rank)) if node.has("axis") else (ops.reshape(x, [x.count]), 0)
    condition = ops.narrow(condition, 0, 0, sizes.minimum(condition.count, x.shape[axis]))
    return ops.take(x, flat_nonzero(condition, f"{node.name} count"), axis)


@converter("ReverseSequence")
def reverse_sequence(node: SourceNode, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = node.axis(x.rank, "batch_axis", default=1), node.axis(x.rank, "time_axis", default=0)
    return reverse_sequences(x, lengths, batch, time)

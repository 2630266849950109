"""Writing at positions that a tensor gives, and selecting by a mask."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.bounds import in_range
from tensorkiln.ops.reduction import Combiner
from tensorkiln.ops.scanning import true_positions, unravel
from tensorkiln.ops.scattering import scatter, scatter_mean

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


def _all_but(axis: int, rank: int) -> list[int | None]:
    return [None if other == axis else other for other in range(rank)]


@converter("Scatter", "ScatterElements")
def scatter_elements(node: SourceNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = node.axis(data.rank, default=0)
    require_rank(indices, "indices", data.rank)
    for other, (count, length) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis:
            ops.require(sizes.at_most(count, length), "got {0} indices along an axis of size {1}", count, length)
    return _scatter(node, data, _all_but(axis, data.rank), [indices], ops.with_shape(updates, indices.shape))


@converter("ScatterND")
def scatter_nd(node: SourceNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if not data.rank or not indices.rank:
        raise ModelError(f"cannot index {data.type} by {indices.type}")
    if not isinstance(depth := indices.shape[-1], int):
        depth = data.rank + indices.rank - 1 - updates.rank
        indices = ops.with_shape(indices, ops.with_axis(indices.shape, -1, max(depth, 0)))
    if not 0 <= depth <= data.rank:
        raise ModelError(f"cannot index {data.type} by {depth} coordinates")
    front, rest = indices.shape[:-1], data.shape[depth:]
    coordinates = [ops.reshape(ops.narrow(indices, -1, axis, 1), front + (1,) * len(rest)) for axis in range(depth)]
    follows = [*[None] * depth, *range(len(front), len(front) + len(rest))]
    return _scatter(node, data, follows, coordinates, ops.with_shape(updates, front + rest))


@converter("TensorScatter")
def tensor_scatter(node: SourceNode, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    if (axis := node.axis(cache.rank, default=-2)) == 0:
        raise ModelError("cannot write along the batch axis")
    require_rank(update, "an update", cache.rank)
    count, room = update.shape[axis], cache.shape[axis]
    ops.require(sizes.at_most(count, room), "cannot write {0} entries into a cache of {1}", count, room)
    positions = ops.along(ops.iota(count), axis, cache.rank)
    is_circular = node.choice("mode", ("linear", "circular"), "linear") == "circular"
    if starts is not None:
        starts = starts if is_circular else in_range(starts, "write_indices", 0, room - count)
        positions = ops.add(positions, ops.along(ops.with_shape(starts, cache.shape[:1]), 0, cache.rank))
    if is_circular:
        positions = ops.elementwise("remainder", positions, room)
    update = ops.with_shape(update, ops.with_axis(cache.shape, axis, count))
    return scatter(cache, _all_but(axis, cache.rank), [positions], update)


@converter("NonZero")
def non_zero(node: SourceNode, x: Tensor) -> Tensor:
    positions = true_positions(x, f"{node.name} count")
    return ops.stack(unravel(positions, x.shape), 0) if x.rank else ops.full([0, positions.count], 0, INT64)


@converter("Compress")
def compress(node: SourceNode, x: Tensor, condition: Tensor) -> Tensor:
    require_rank(condition, "a condition", 1)
    x, axis = (x, node.axis(x.rank)) if node.has("axis") else (ops.reshape(x, [x.count]), 0)
    condition = ops.narrow(condition, 0, 0, sizes.minimum(condition.count, x.shape[axis]))
    return ops.take(x, true_positions(condition, f"{node.name} count"), axis)


@converter("ReverseSequence")
def reverse_sequence(node: SourceNode, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = node.axis(x.rank, "batch_axis", default=1), node.axis(x.rank, "time_axis", default=0)
    if batch == time:
        raise ModelError("needs its batch and time axes to differ")
    lengths = in_range(lengths, "sequence_lens", 0, x.shape[time])
    lengths = ops.along(ops.with_shape(lengths, [x.shape[batch]]), batch, x.rank)
    steps = ops.along(ops.iota(x.shape[time]), time, x.rank)
    sources = ops.select(ops.less(steps, lengths), ops.subtract(ops.subtract(lengths, 1), steps), steps)
    return ops.gather(x, _all_but(time, x.rank), [sources], x.shape)

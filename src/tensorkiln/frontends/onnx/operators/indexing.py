"""Reading at positions that a tensor gives."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT64
from tensorkiln.errors import DynamicSizeError, ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.gathering import BAD_INDEX


@converter("Gather")
def gather(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(data.rank, default=0)
    if indices.count != 1 or not indices.dtype.is_integer or (known := ops.sizes_in(indices)) is None:
        return ops.take(data, indices, axis)
    # One known index is a view, which costs nothing.
    index, length = known.flat[0], data.shape[axis]
    position = index + length * sizes.less(index, 0)
    ops.require(sizes.within(position, length), BAD_INDEX, index, length)
    return ops.reshape(ops.narrow(data, axis, position, 1), data.shape[:axis] + indices.shape + data.shape[axis + 1 :])


@converter("GatherElements")
def gather_elements(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(data.rank, default=0)
    require_rank(indices, "indices", data.rank)
    for other, (count, length) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis:
            ops.require(sizes.at_most(count, length), "got {0} indices along an axis of size {1}", count, length)
    return ops.gather(data, [None if other == axis else other for other in range(data.rank)], [indices], indices.shape)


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
    front, rest = indices.shape[:-1], data.shape[batch + depth :]
    coordinates = [ops.reshape(ops.narrow(indices, -1, axis, 1), front + (1,) * len(rest)) for axis in range(depth)]
    follows = [*range(batch), *[None] * depth, *range(len(front), len(front) + len(rest))]
    return ops.gather(data, follows, coordinates, front + rest)


@converter("OneHot")
def one_hot(node: SourceNode, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis = node.axis(indices.rank + 1, default=-1)
    (count,) = ops.as_sizes(ops.with_shape(ops.reshape(ops.cast(depth, INT64), [depth.count]), [1]))
    ops.require(sizes.within(count, sizes.LARGEST_AXIS + 1), "got the depth {0}", count)
    count = sizes.maximum(count, 0)
    positions = ops.unsqueeze(ops.cast(indices, INT64), axis)
    if node.opset >= 11:
        positions = ops.select(ops.less(positions, 0), ops.add(positions, count), positions)
    values = ops.with_shape(values, [2])
    off, on = (ops.reshape(ops.narrow(values, 0, place, 1), []) for place in range(2))
    return ops.select(ops.equal(positions, ops.along(ops.iota(count), axis, positions.rank)), on, off)

"""Gathers, scatters, segment reductions and diagonals."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.errors import DynamicSizeError, ModelError
from tensorkiln.frontends.operands import as_scalar, checked_axis, require_rank
from tensorkiln.frontends.tflite.node import SourceNode, sizes_from
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.data_checks import embedding_lookup
from tensorkiln.ops.indexing import nd_indices, one_hot, scatter
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.ops.shapes import reverse_sequences, take_or_view, update_slice
from tensorkiln.ops.special.scan import flat_nonzero, unravel


@converter("GATHER", only_moves=True)
def gather(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    options = node.options("Gather")
    axis, batch = checked_axis(options.axis, data.rank), options.batchDims + indices.rank * (options.batchDims < 0)
    if batch == 0:
        return take_or_view(data, indices, axis)
    if not 0 < batch <= min(axis, indices.rank):
        raise ModelError(f"cannot take {batch} batch axes from {data.type} and {indices.type}")
    picks, behind = indices.shape[batch:], data.shape[axis + 1 :]
    indices = ops.with_shape(indices, data.shape[:batch] + picks)
    indices = ops.reshape(indices, data.shape[:batch] + (1,) * (axis - batch) + picks + (1,) * len(behind))
    follows = [*range(axis), None, *range(axis + len(picks), indices.rank)]
    return ops.gather(data, follows, [indices], data.shape[:axis] + picks + behind)


@converter("EMBEDDING_LOOKUP", only_moves=True)
def look_up(node: SourceNode, rows: Tensor, table: Tensor) -> Tensor:
    return embedding_lookup(table, rows, "indices")


def _coordinate_count(indices: Tensor, rank: int) -> int:
    if not indices.rank:
        raise ModelError("needs indices with an axis for their coordinates")
    if not isinstance(depth := indices.shape[-1], int):
        raise DynamicSizeError("needs the last size of its indices to be known when it is compiled", depth)
    if not 1 <= depth <= rank:
        raise ModelError(f"cannot index a tensor of rank {rank} by {depth} coordinates")
    return depth


@converter("GATHER_ND", only_moves=True)
def gather_nd(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    return ops.gather(data, *nd_indices(data, indices, 0, _coordinate_count(indices, data.rank)))


def _scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, combiner: Combiner | None) -> Tensor:
    follows, coordinates, shape = nd_indices(data, indices, 0, _coordinate_count(indices, data.rank))
    return scatter(data, follows, coordinates, ops.broadcast_to(updates, shape), combiner, nonnegative="indices")


def _filled(shape: Tensor, value: Tensor) -> Tensor:
    return ops.broadcast_to(value, [as_length(size, "sizes") for size in sizes_from(shape, "a shape")])


@converter("SCATTER_ND")
def scatter_nd(node: SourceNode, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = _filled(shape, ops.scalar(0, updates.dtype))
    return _scatter_nd(zeros, indices, updates, "maximum" if updates.dtype is BOOL else "add")


@converter("SPARSE_TO_DENSE")
def sparse_to_dense(node: SourceNode, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    indices = indices if indices.rank == 2 else ops.reshape(indices, [indices.count, 1])
    return _scatter_nd(_filled(shape, as_scalar(default, "default")), indices, values, None)


@converter("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(node: SourceNode, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A start is moved so that the update lies inside."""
    require_rank(update, "an update", x.rank)
    positions = []
    for start, count, length in zip(sizes_from(starts, "its starts", x.rank), update.shape, x.shape, strict=True):
        ops.require(sizes.at_most(count, length), "cannot write {0} elements into an axis of size {1}", count, length)
        positions.append(sizes.clamp(start, 0, length - count))
    return update_slice(x, update, positions)


_SEGMENT_COMBINERS: dict[str, Combiner] = {"SUM": "add", "PROD": "multiply", "MAX": "maximum", "MIN": "minimum"}


@converter("SEGMENT_SUM", *(f"UNSORTED_SEGMENT_{name}" for name in _SEGMENT_COMBINERS))
def reduce_segments(node: SourceNode, data: Tensor, segments: Tensor, count: Tensor | None = None) -> Tensor:
    """An element of a negative segment is dropped. An empty segment gets a finite number."""
    combiner, rest = _SEGMENT_COMBINERS[node.type.rpartition("_")[2]], data.shape[segments.rank :]
    data = ops.reshape(ops.with_shape(data, segments.shape + rest), [segments.count, *rest])
    segments = ops.along(segments, 0, data.rank)
    count = count or ops.maximum(ops.reduce("maximum", ops.add(segments, 1), [0]), 0)
    rows = as_length(sizes_from(count, "its count", 1)[0], "a count")
    identity = identity_of(combiner, data.dtype)
    if data.dtype.is_float:
        identity = min(max(identity, -data.dtype.limits.largest), data.dtype.limits.largest)
    # Row 0 takes what is dropped.
    targets, empty = ops.add(ops.maximum(segments, -1), 1), ops.full([rows + 1, *rest], identity, data.dtype)
    return ops.narrow(scatter(empty, [None, *range(1, data.rank)], [targets], data, combiner), 0, 1, rows)


@converter("ONE_HOT")
def encode_one_hot(node: SourceNode, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    axis = checked_axis(node.options("OneHot").axis, indices.rank + 1)
    count = as_length(sizes_from(depth, "its depth", 1)[0], "a depth")
    is_on = one_hot(ops.unsqueeze(ops.cast(indices, INT64), axis), count, axis)
    return ops.select(is_on, as_scalar(on, "on_value"), as_scalar(off, "off_value"))


@converter("WHERE")
def where(node: SourceNode, x: Tensor) -> Tensor:
    positions = flat_nonzero(x, f"{node.name} count")
    return ops.stack(unravel(positions, x.shape), 1) if x.rank else ops.full([positions.count, 0], 0, INT64)


@converter("REVERSE_SEQUENCE")
def reverse_sequence(node: SourceNode, x: Tensor, lengths: Tensor) -> Tensor:
    options = node.options("ReverseSequence")
    return reverse_sequences(x, lengths, checked_axis(options.batchDim, x.rank), checked_axis(options.seqDim, x.rank))


@converter("MATRIX_DIAG")
def diagonal_matrix(node: SourceNode, diagonal: Tensor) -> Tensor:
    return set_diagonal(node, ops.full([*diagonal.shape, diagonal.shape[-1]], 0, diagonal.dtype), diagonal)


@converter("MATRIX_SET_DIAG")
def set_diagonal(node: SourceNode, x: Tensor, diagonal: Tensor) -> Tensor:
    *batch, rows, columns = x.shape
    diagonal = ops.with_shape(diagonal, [*batch, sizes.minimum(rows, columns)])
    by_row = ops.unsqueeze(ops.pad_axis(diagonal, -1, 0, rows - diagonal.shape[-1]), -1)
    return ops.select(one_hot(ops.unsqueeze(ops.iota(rows), 1), columns, 1), by_row, x)

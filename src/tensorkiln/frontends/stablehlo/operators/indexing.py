"""Gather and scatter, with all their dimension numbers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64, UINT64
from tensorkiln.frontends.stablehlo.integers import agreeing, as_shape
from tensorkiln.frontends.stablehlo.module import Block
from tensorkiln.frontends.stablehlo.operators.regions import combiner_of, dtypes_of, only_operation
from tensorkiln.frontends.stablehlo.operators.shapes import broadcast_along
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Call
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.if_loop import Iteration, loop
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.reduction import Combiner
from tensorkiln.sizes import Size

#: The names that a gather and a scatter have for the same dimension numbers.
_GATHER = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
_SCATTER = (
    "update_window_dims inserted_window_dims scattered_dims_to_operand_dims input_batching_dims "
    "scatter_indices_batching_dims"
)


class _Windows:
    """Where each element of a gather's result, or of a scatter's updates, lies in the data.

    Some of that tensor's axes run along a window. The others are those of the indices, which give the window's start.
    """

    def __init__(self, numbers: dict[str, list[int]], names: str, data: Tensor, indices: Tensor) -> None:
        window_axes, collapsed, indexed, batched, index_batches = (numbers[name] for name in names.split())
        vector = numbers["index_vector_dim"]
        assert isinstance(vector, int)
        if indices.dtype is UINT64:
            indices = ops.minimum(indices, sizes.LARGEST_AXIS + 1)
        indices = indices if indices.dtype is INT32 else ops.cast(indices, INT64)
        indices = ops.unsqueeze(indices, -1) if vector == indices.rank else ops.move_axis(indices, vector, -1)
        self._data, self._rank = data, len(window_axes) + indices.rank - 1
        index_axes = [axis for axis in range(self._rank) if axis not in window_axes]
        #: The sizes along the axes of the indices.
        self.index_sizes = dict(zip(index_axes, indices.shape, strict=False))
        #: For each axis of the data that a window spans, the axis that runs along it.
        spanned = (axis for axis in range(data.rank) if axis not in collapsed and axis not in batched)
        self.window_axes = dict(zip(spanned, window_axes, strict=True))
        self._batch_axes = {axis: index_axes[i - (i > vector)] for axis, i in zip(batched, index_batches, strict=True)}
        for axis, own in self._batch_axes.items():
            ops.require_equal(data.shape[axis], self.index_sizes[own])
        indices = ops.with_shape(indices, (*indices.shape[:-1], len(indexed)))
        self.starts = {
            axis: broadcast_along(ops.index_axis(indices, -1, i), index_axes, [None] * self._rank)
            for i, axis in enumerate(indexed)
        }

    def slack(self, axis: int, shape: Sequence[Size]) -> Size:
        """The last start from which a window fits."""
        length, size = shape[self.window_axes[axis]] if axis in self.window_axes else 1, self._data.shape[axis]
        fits = sizes.any_of([sizes.at_most(length, size), sizes.equals(sizes.product(shape), 0)])
        ops.require(fits, "got a window of {0} for an axis of size {1}", length, size)
        return size - length

    def positions(self, starts: dict[int, Tensor], shape: Sequence[Size]) -> tuple[list[int | None], list[Tensor]]:
        """The `follows` and the indices of `ops.gather`."""
        follows: list[int | None] = []
        indices = []
        for axis in range(self._data.rank):
            own = self.window_axes.get(axis, self._batch_axes.get(axis))
            follows.append(None if axis in starts else own)
            if axis in self.window_axes:
                self.slack(axis, shape)
            if follows[-1] is None:
                start = starts.get(axis) or ops.scalar(0, INT32)
                indices.append(start if own is None else ops.add(start, _offsets(shape, own, start)))
        return follows, indices


def _offsets(shape: Sequence[Size], axis: int, like: Tensor) -> Tensor:
    return ops.along(ops.cast(ops.iota(shape[axis]), like.dtype), axis, len(shape))


@converter("gather", "dynamic_gather", moves=1)
def gather(call: Call, data: Tensor, indices: Tensor, given: Tensor | None = None) -> Tensor:
    """A window that would not fit is moved until it does."""
    windows = _Windows(call["dimension_numbers"], _GATHER, data, indices)
    lengths = as_shape(given) if given else call["slice_sizes"]
    by_axis = windows.index_sizes | {own: lengths[axis] for axis, own in windows.window_axes.items()}
    shape = [by_axis[axis] for axis in sorted(by_axis)]
    if 0 in shape or not data.rank:
        return ops.broadcast_to(ops.scalar(0, data.dtype) if data.rank else data, shape)
    starts = {axis: ops.clip(start, 0, windows.slack(axis, shape)) for axis, start in windows.starts.items()}
    follows, positions = windows.positions(starts, shape)
    if not positions:
        data, follows, positions = ops.unsqueeze(data, 0), [None, *follows], [ops.scalar(0, INT32)]
    return ops.gather(data, follows, positions, shape)


@converter("scatter")
def scatter_windows(call: Call, *operands: Tensor) -> list[Tensor]:
    """A window that would not fit is dropped whole, as in XLA."""
    (region,), count = call.operation.regions, len(operands) // 2
    data, updates = (
        agreeing([ops.cast(x, dtype) for x, dtype in zip(group, dtypes_of(region), strict=False)])
        for group in (operands[:count], operands[count + 1 :])
    )
    windows = _Windows(call["scatter_dimension_numbers"], _SCATTER, data[0], operands[count])
    shape = [windows.index_sizes.get(axis, size) for axis, size in enumerate(updates[0].shape)]
    if 0 in (*shape, *data[0].shape):
        return data
    updates, starts = [ops.with_shape(x, shape) for x in updates], {}
    for axis, start in windows.starts.items():
        if axis in windows.window_axes:
            fits = ops.minimum(ops.less_equal(0, start), ops.less_equal(start, windows.slack(axis, shape)))
            start = ops.select(fits, start, start.dtype.lowest)
        starts[axis] = start
    follows, positions = windows.positions(starts, shape)

    only, combiner = only_operation(region), combiner_of(region)
    if only and only.name == "subtract" and only.operands == region.arguments:
        updates, combiner = [ops.elementwise("negate", updates[0])], "add"
    if combiner or (not region.operations and region.returned == region.arguments[count:]):
        return _scatter(data, follows, positions, updates, combiner)
    if call.get("unique_indices") and positions:
        return _update(call, region, data, follows, positions, updates)
    return _update_in_turn(call, region, data, follows, positions, updates)


def _scatter(
    data: Sequence[Tensor],
    follows: Sequence[int | None],
    positions: Sequence[Tensor],
    updates: Sequence[Tensor],
    combiner: Combiner | None = None,
) -> list[Tensor]:
    return [scatter(x, follows, positions, y, combiner, drops_outside=True) for x, y in zip(data, updates, strict=True)]


def _update(
    call: Call,
    region: Block,
    data: Sequence[Tensor],
    follows: Sequence[int | None],
    positions: Sequence[Tensor],
    updates: Sequence[Tensor],
) -> list[Tensor]:
    """Any region, for updates that all go to different elements."""
    lengths = (size for size, axis in zip(data[0].shape, follows, strict=True) if axis is None)
    inside = [ops.clip(position, 0, length - 1) for position, length in zip(positions, lengths, strict=True)]
    olds = [ops.gather(x, follows, inside, updates[0].shape) for x in data]
    return _scatter(data, follows, positions, call.mapped(region, [*olds, *updates]))


def _update_in_turn(
    call: Call,
    region: Block,
    data: Sequence[Tensor],
    follows: Sequence[int | None],
    positions: Sequence[Tensor],
    updates: Sequence[Tensor],
) -> list[Tensor]:
    """Any region: a loop over the axes along which updates may meet."""
    shape = updates[0].shape
    if not positions:
        front = _update_in_turn(
            call, region, [ops.unsqueeze(x, 0) for x in data], [None, *follows], [ops.scalar(0, INT32)], updates
        )
        return [ops.squeeze(x, 0) for x in front]
    serial = [axis for axis in range(len(shape)) if axis not in follows]
    lengths = [shape[axis] for axis in serial]

    def step(iteration: Size, state: list[Tensor]) -> Iteration[Tensor]:
        steps = list(zip(serial, sizes.unflatten(iteration, lengths), strict=True))

        def own(x: Tensor) -> Tensor:
            return reduce(lambda y, at: ops.narrow(y, *at, 1), steps, ops.broadcast_to(x, shape))

        return Iteration(_update(call, region, state, follows, list(map(own, positions)), list(map(own, updates))))

    return loop(step, data, sizes.product(lengths))[0]


@converter("torch_index_select")
def torch_index_select(call: Call, data: Tensor, indices: Tensor) -> Tensor:
    axis, batch = call["dim"] % data.rank, call["batch_dims"] % (indices.rank + 1)
    shape = (*data.shape[:axis], *indices.shape[batch:], *data.shape[axis + 1 :])
    end = axis + indices.rank - batch
    placed = broadcast_along(indices, [*range(batch), *range(axis, end)], [None] * len(shape))
    follows = [*range(axis), None, *range(end, len(shape))]
    return ops.gather(data, follows, [ops.clip(ops.cast(placed, INT64), 0, data.shape[axis] - 1)], shape)

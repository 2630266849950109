"""Gather and scatter, with all their dimension numbers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64
from tensorkiln.frontends.stablehlo.integers import agreeing, as_shape
from tensorkiln.frontends.stablehlo.module import Block
from tensorkiln.frontends.stablehlo.operators.regions import combiner_of, dtypes_of, only_operation
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Call
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.if_loop import Iteration, loop
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.reduction import Combiner
from tensorkiln.ops.shapes import broadcast_along
from tensorkiln.ops.windowed_indexing import DimensionNumbers, Windows, gather_windows
from tensorkiln.sizes import Size

#: The names that a gather and a scatter have for the same dimension numbers.
_GATHER = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
_SCATTER = (
    "update_window_dims inserted_window_dims scattered_dims_to_operand_dims input_batching_dims "
    "scatter_indices_batching_dims"
)


def _numbers(attribute: dict[str, Any], names: str) -> DimensionNumbers:
    return DimensionNumbers(attribute["index_vector_dim"], *(attribute[name] for name in names.split()))


@converter("gather", "dynamic_gather", moves=1)
def gather(call: Call, data: Tensor, indices: Tensor, given: Tensor | None = None) -> Tensor:
    numbers = _numbers(call["dimension_numbers"], _GATHER)
    return gather_windows(data, indices, numbers, as_shape(given) if given else call["slice_sizes"])


@converter("scatter")
def scatter_windows(call: Call, *operands: Tensor) -> list[Tensor]:
    """A window that would not fit is dropped whole, as in XLA."""
    (region,), count = call.operation.regions, len(operands) // 2
    data, updates = (
        agreeing([ops.cast(x, dtype) for x, dtype in zip(group, dtypes_of(region), strict=False)])
        for group in (operands[:count], operands[count + 1 :])
    )
    windows = Windows(_numbers(call["scatter_dimension_numbers"], _SCATTER), data[0], operands[count])
    shape = [windows.index_sizes.get(axis, size) for axis, size in enumerate(updates[0].shape)]
    if 0 in (*shape, *data[0].shape):
        return data
    updates = [ops.with_shape(x, shape) for x in updates]
    follows, positions = windows.scatter_positions(shape)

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
            return reduce(lambda y, at: ops.narrow(y, at[0], at[1], 1), steps, ops.broadcast_to(x, shape))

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

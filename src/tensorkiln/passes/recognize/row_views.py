"""Views that keep the last axis, and so only regroup the rows of a batch of matrices. Einsums leave them behind.

A matmul commutes with one, if the rows that end up in one matrix all meet the same right operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln import ops
from tensorkiln.graph import Tensor
from tensorkiln.ops.matching import rebroadcast, source_of, unbroadcast
from tensorkiln.passes.simplify.views import unbroadcast_shape
from tensorkiln.sizes import Shape

RowView: TypeAlias = ops.Reshape | ops.Transpose


def is_row_view(tensor: Tensor) -> bool:
    if isinstance(view := tensor.operator, ops.Transpose):
        return view.axes[-1] == tensor.rank - 1
    if not isinstance(view, ops.Reshape) or min(tensor.rank, source_of(tensor).rank) < 2:
        return False
    return tensor.shape[-1] == source_of(tensor).shape[-1]


def swaps_matrices(tensor: Tensor) -> bool:
    """Whether it is a row view of the transposed matrices."""
    return isinstance(view := tensor.operator, ops.Transpose) and view.axes[-1] == tensor.rank - 2


def without_swap(view: RowView) -> RowView:
    assert isinstance(view, ops.Transpose)
    last = len(view.axes) - 1
    return ops.Transpose(tuple({last: last - 1, last - 1: last}.get(axis, axis) for axis in view.axes))


def inverses(tensors: Sequence[Tensor]) -> list[RowView]:
    """For the row views among these."""
    return [
        ops.Transpose(tuple(map(x.operator.axes.index, range(x.rank))))
        if isinstance(x.operator, ops.Transpose)
        else ops.Reshape(source_of(x).shape)
        for x in tensors
        if isinstance(x.operator, RowView)
    ]


def views_of(tensors: Sequence[Tensor]) -> list[RowView]:
    """The row views among these, which come last first, in the order in which they apply."""
    return [x.operator for x in reversed(tensors) if isinstance(x.operator, RowView)]


def view_rows(x: Tensor, views: Sequence[RowView]) -> Tensor:
    """The views of a tensor whose rows may have another length."""
    for view in views:
        x = ops.apply(view, x) if isinstance(view, ops.Transpose) else ops.reshape(x, (*view.shape[:-1], x.shape[-1]))
    return x


def view_matrices(matrices: Tensor, rows: Shape, views: Sequence[RowView]) -> Tensor | None:
    """The right operands that rows of that shape meet once they are regrouped. None if a matrix would need several."""
    if not views:
        return matrices
    sides = matrices.shape[-2:]
    distinct = rebroadcast(unbroadcast(matrices), unbroadcast(matrices).shape[:-2] + sides)
    each = ops.reshape(distinct, (1,) * (len(rows) + 1 - distinct.rank) + (*distinct.shape[:-2], 1, *sides))
    for view in views:
        if isinstance(view, ops.Transpose):
            each, rows = ops.transpose(each, (*view.axes, len(view.axes))), tuple(rows[axis] for axis in view.axes[:-1])
            continue
        repeated, rows = ops.apply(ops.Broadcast(rows + sides), each), view.shape[:-1]
        if (shape := unbroadcast_shape(repeated, rows + sides)) is None:
            return None
        each = ops.reshape(each, shape)
    return rebroadcast(ops.squeeze(each, -3), rows[:-1] + sides) if each.shape[-3] == 1 else None

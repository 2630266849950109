"""Moves elementwise work in front of views: it is done at its own size, and next to whatever makes its operand."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.passes.matching import compact, source_of, spread
from tensorkiln.passes.views import compact_shape
from tensorkiln.sizes import Size


@rule(ops.Elementwise, ops.Cast)
def compute_before_broadcast(node: Node) -> Replacement:
    if not all(isinstance(x.operator, ops.Broadcast) for x in node.inputs):
        return None
    sources = [compact(x) for x in node.inputs]
    shape: list[Size] = []
    for axis, full in enumerate(node.output.shape):
        lengths = {x.shape[axis] for x in sources} - {1}
        shape.append(full if len(lengths) > 1 else next(iter(lengths), 1))
    if tuple(shape) == node.output.shape:
        return None
    return spread(ops.apply(node.operator, *(spread(x, shape) for x in sources)), node.output.shape)


@rule(ops.Elementwise, ops.Cast)
def compute_before_rearranging(node: Node) -> Replacement:
    """Transposes then meet and cancel, and a scale or a bias meets the product that it belongs to."""
    leader = next((x for x in node.inputs if isinstance(x.operator, ops.Reshape | ops.Transpose)), None)
    if leader is None or leader.is_constant or not all(_can_undo(leader, x) for x in node.inputs):
        return None
    assert leader.operator
    return ops.apply(leader.operator, ops.apply(node.operator, *(_undo(leader, x) for x in node.inputs)))


def _can_undo(view: Tensor, x: Tensor) -> bool:
    """Whether `x` can be arranged like the view's source at no cost."""
    shape = source_of(view).shape
    if isinstance(x.operator, ops.Broadcast):
        return isinstance(view.operator, ops.Transpose) or compact_shape(x, shape) is not None
    return x.is_constant or (x.operator == view.operator and source_of(x).shape == shape)


def _undo(view: Tensor, x: Tensor) -> Tensor:
    if isinstance(transpose := view.operator, ops.Transpose):
        return ops.transpose(x, [transpose.axes.index(axis) for axis in range(x.rank)])
    return ops.reshape(x, source_of(view).shape)


RULES = (compute_before_broadcast, compute_before_rearranging)

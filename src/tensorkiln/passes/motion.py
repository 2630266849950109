"""Moves elementwise work in front of views: it is done at its own size, and next to whatever makes its operand."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.passes.matching import compact, source_of, spread
from tensorkiln.passes.slices import Cut, cuts_of, is_crop
from tensorkiln.passes.views import compact_shape
from tensorkiln.sizes import Shape, Size

#: A constant may be repeated up to this many elements, if a view can then be taken of it.
_MOST_REPEATED = 1 << 14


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
    """Transposes then meet and cancel, and a scale or an activation meets the product that it belongs to."""
    for view in node.inputs:
        if not view.is_constant and (isinstance(view.operator, ops.Reshape | ops.Transpose) or is_crop(view)):
            break
    else:
        return None
    sources = []
    for x in node.inputs:
        if (source := _undo(view, x)) is None:
            return None
        sources.append(source)
    assert view.operator
    return ops.apply(view.operator, ops.apply(node.operator, *sources))


def _undo(view: Tensor, x: Tensor) -> Tensor | None:
    """A tensor of which the same view gives `x`, if one can be had at no cost."""
    operator, shape = view.operator, source_of(view).shape
    if x.operator == operator and source_of(x).shape == shape:
        return source_of(x)
    if not x.is_constant and not isinstance(x.operator, ops.Broadcast):
        return None
    if isinstance(operator, ops.Transpose):
        return ops.transpose(x, [operator.axes.index(axis) for axis in range(x.rank)])
    if isinstance(operator, ops.Slice):
        assert view.node
        axes = zip(cuts_of(view.node), shape, compact(x).shape, strict=True)
        return spread(compact(x), shape) if all(own == 1 or cut == Cut.whole(size) for cut, size, own in axes) else None
    if not isinstance(x.operator, ops.Broadcast) or compact_shape(x, shape) is not None:
        return ops.reshape(x, shape)
    return _reshape_repeated(x, shape) if compact(x).is_constant else None


def _reshape_repeated(x: Tensor, shape: Shape) -> Tensor | None:
    """Reshape a broadcast constant, writing out its repeats along the axes that are joined with its own."""
    source = compact(x)
    before: list[Size] = []
    after: list[Size] = []
    for old, new in sizes.reshape_groups(x.shape, shape):
        is_repeated = all(size == 1 for size in source.shape[old])
        before += source.shape[old] if is_repeated else x.shape[old]
        after += [1] * len(shape[new]) if is_repeated else shape[new]
    if not isinstance(count := sizes.product(before), int) or count > _MOST_REPEATED:
        return None
    return spread(ops.reshape(spread(source, before), after), shape)

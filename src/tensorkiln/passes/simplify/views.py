"""Chains of views. They tend to one order: slice, reshape, transpose, broadcast. Neighbours of a kind merge.

Moves elementwise work in front of views: it is done at its own size, and next to whatever makes its operand.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.passes.matching import compact, operator_of, source_of, spread
from tensorkiln.passes.simplify.slices import Cut, cuts_of, is_crop
from tensorkiln.sizes import Shape, Size


@rule(ops.Reshape, ops.Broadcast)
def drop_idle_view(node: Node) -> Replacement:
    return node.inputs[0] if node.inputs[0].shape == node.output.shape else None


@rule(ops.Reshape, ops.Broadcast)
def merge_views_of_a_kind(node: Node) -> Replacement:
    (x,) = node.inputs
    return ops.apply(node.operator, source_of(x)) if type(x.operator) is type(node.operator) else None


@rule(ops.Transpose)
def merge_transposes(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(inner := x.operator, ops.Transpose):
        return None
    return ops.transpose(source_of(x), [inner.axes[axis] for axis in operator_of(node, ops.Transpose).axes])


@rule(ops.Transpose)
def reshape_for_idle_transpose(node: Node) -> Replacement:
    """Moving only axes of size 1 moves no element."""
    (x,) = node.inputs
    moved = [axis for axis in operator_of(node, ops.Transpose).axes if x.shape[axis] != 1]
    return ops.reshape(x, node.output.shape) if moved == sorted(moved) else None


@rule(ops.Transpose)
def transpose_before_broadcast(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(x.operator, ops.Broadcast):
        return None
    return spread(ops.apply(node.operator, source_of(x)), node.output.shape)


@rule(ops.Reshape)
def reshape_before_broadcast(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(x.operator, ops.Broadcast) or (shape := compact_shape(x, node.output.shape)) is None:
        return None
    return spread(ops.reshape(source_of(x), shape), node.output.shape)


def compact_shape(broadcast: Tensor, shape: Shape) -> Shape | None:
    """The shape to give a broadcast's source, so that it broadcasts to what reshaping the broadcast would give."""
    source = source_of(broadcast).shape
    result: list[Size] = []
    for old, new in sizes.reshape_groups(broadcast.shape, shape):
        if source[old] == broadcast.shape[old]:
            result += shape[new]
        elif all(size == 1 for size in source[old]):
            result += [1] * len(shape[new])
        elif broadcast.shape[old] == shape[new]:
            result += source[old]
        else:
            return None
    return tuple(result)


@rule(ops.Reshape)
def reshape_before_transpose(node: Node) -> Replacement:
    """This is possible if the axes that the reshape joins were neighbours before the transpose too."""
    (x,), shape = node.inputs, node.output.shape
    if not isinstance(transpose := x.operator, ops.Transpose):
        return None
    source = source_of(x)
    long_axes = [axis for axis, size in enumerate(source.shape) if size != 1]
    runs: list[tuple[int, range]] = []
    for old, new in sizes.reshape_groups(x.shape, shape):
        places = [long_axes.index(axis) for axis in transpose.axes[old] if axis in long_axes]
        first = places[0] if places else runs[-1][0] if runs else -1
        if places != list(range(first, first + len(places))):
            return None
        runs.append((first, range(len(shape))[new]))
    order = [axis for _, axes in sorted(runs, key=lambda run: run[0]) for axis in axes]
    reshaped = ops.reshape(source, [shape[axis] for axis in order])
    return ops.transpose(reshaped, [order.index(axis) for axis in range(len(shape))])


RULES = (
    drop_idle_view,
    merge_views_of_a_kind,
    merge_transposes,
    reshape_for_idle_transpose,
    transpose_before_broadcast,
    reshape_before_broadcast,
    reshape_before_transpose,
)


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

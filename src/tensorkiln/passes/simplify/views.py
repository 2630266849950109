"""Canonicalisation of view chains, towards the order slice, reshape, transpose, broadcast.

Elementwise work is hoisted above views, so that it is done at its own size and next to its producer.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import operator_of, rebroadcast, source_of, unbroadcast
from tensorkiln.passes.simplify.slices import AxisRange, is_crop, ranges_of
from tensorkiln.sizes import Shape, Size


@rule(ops.Reshape, ops.Broadcast)
def drop_identity_view(node: Node) -> Replacement:
    return node.inputs[0] if node.inputs[0].shape == node.output.shape else None


@rule(ops.Reshape, ops.Broadcast)
def merge_repeated_views(node: Node) -> Replacement:
    (x,) = node.inputs
    return ops.apply(node.operator, source_of(x)) if type(x.operator) is type(node.operator) else None


@rule(ops.Transpose)
def merge_transposes(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(inner := x.operator, ops.Transpose):
        return None
    return ops.transpose(source_of(x), [inner.axes[axis] for axis in operator_of(node, ops.Transpose).axes])


@rule(ops.Transpose)
def transpose_to_reshape(node: Node) -> Replacement:
    """Moving only axes of size 1 moves no element."""
    (x,) = node.inputs
    moved = [axis for axis in operator_of(node, ops.Transpose).axes if x.shape[axis] != 1]
    return ops.reshape(x, node.output.shape) if moved == sorted(moved) else None


@rule(ops.Transpose)
def transpose_before_broadcast(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(x.operator, ops.Broadcast):
        return None
    return rebroadcast(ops.apply(node.operator, source_of(x)), node.output.shape)


@rule(ops.Reshape)
def reshape_before_broadcast(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(x.operator, ops.Broadcast) or (shape := unbroadcast_shape(x, node.output.shape)) is None:
        return None
    return rebroadcast(ops.reshape(source_of(x), shape), node.output.shape)


def unbroadcast_shape(broadcast: Tensor, shape: Shape) -> Shape | None:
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
        positions = [long_axes.index(axis) for axis in transpose.axes[old] if axis in long_axes]
        first = positions[0] if positions else runs[-1][0] if runs else -1
        if positions != list(range(first, first + len(positions))):
            return None
        runs.append((first, range(len(shape))[new]))
    order = [axis for _, axes in sorted(runs, key=lambda run: run[0]) for axis in axes]
    reshaped = ops.reshape(source, [shape[axis] for axis in order])
    return ops.transpose(reshaped, [order.index(axis) for axis in range(len(shape))])


RULES = (
    drop_identity_view,
    merge_repeated_views,
    merge_transposes,
    transpose_to_reshape,
    transpose_before_broadcast,
    reshape_before_broadcast,
    reshape_before_transpose,
)


#: A constant may be repeated up to this many elements, if a view can then be taken of it.
_MAX_REPEATED = 1 << 14


@rule(ops.Elementwise, ops.Cast)
def compute_before_broadcast(node: Node) -> Replacement:
    if not all(isinstance(x.operator, ops.Broadcast) for x in node.inputs):
        return None
    sources = [unbroadcast(x) for x in node.inputs]
    shape: list[Size] = []
    for axis, full in enumerate(node.output.shape):
        lengths = {x.shape[axis] for x in sources} - {1}
        shape.append(full if len(lengths) > 1 else next(iter(lengths), 1))
    if tuple(shape) == node.output.shape:
        return None
    return rebroadcast(ops.apply(node.operator, *(rebroadcast(x, shape) for x in sources)), node.output.shape)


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


@rule(ops.Concat)
def concatenate_before_transposing(node: Node) -> Replacement:
    """With channels last, the transposes between the convolutions on both sides of a concat then cancel."""
    transpose = node.inputs[0].operator
    if not isinstance(transpose, ops.Transpose) or any(x.operator != transpose for x in node.inputs):
        return None
    if node.output.is_constant:
        return None
    joined = ops.apply(ops.Concat(transpose.axes[operator_of(node, ops.Concat).axis]), *map(source_of, node.inputs))
    return ops.apply(transpose, joined)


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
        axes = zip(ranges_of(view.node), shape, unbroadcast(x).shape, strict=True)
        is_uniform = all(own == 1 or span == AxisRange.whole(size) for span, size, own in axes)
        return rebroadcast(unbroadcast(x), shape) if is_uniform else None
    if not isinstance(x.operator, ops.Broadcast) or unbroadcast_shape(x, shape) is not None:
        return ops.reshape(x, shape)
    return _reshape_repeated(x, shape) if unbroadcast(x).is_constant else None


def _reshape_repeated(x: Tensor, shape: Shape) -> Tensor | None:
    """Reshape a broadcast constant, writing out its repeats along the axes that are joined with its own."""
    source = unbroadcast(x)
    before: list[Size] = []
    after: list[Size] = []
    for old, new in sizes.reshape_groups(x.shape, shape):
        is_repeated = all(size == 1 for size in source.shape[old])
        before += source.shape[old] if is_repeated else x.shape[old]
        after += [1] * len(shape[new]) if is_repeated else shape[new]
    if not isinstance(count := sizes.product(before), int) or count > _MAX_REPEATED:
        return None
    return rebroadcast(ops.reshape(rebroadcast(source, before), after), shape)

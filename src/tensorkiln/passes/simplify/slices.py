"""Canonicalisation of slices, which move towards their source; and of concats, pads and strided gathers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.indexing import BAD_INDEX
from tensorkiln.ops.matching import inputs_of, only_reader, operator_of, rebroadcast, source_of, unbroadcast
from tensorkiln.sizes import Index, Size, Symbol

_MAX_MARGIN = 32


class AxisRange(NamedTuple):
    """What a slice takes of one axis."""

    start: Size
    step: Size
    length: Size

    @staticmethod
    def whole(size: Size) -> AxisRange:
        return AxisRange(0, 1, size)


def ranges_of(node: Node) -> list[AxisRange]:
    view = operator_of(node, ops.Slice)
    return [AxisRange(*span) for span in zip(view.starts, view.steps, view.shape, strict=True)]


def take_ranges(x: Tensor, ranges: list[AxisRange]) -> Tensor:
    return ops.strided_slice(x, *zip(*ranges, strict=True)) if ranges else x


def is_crop(tensor: Tensor) -> bool:
    """Whether the tensor is a slice that takes off no more than thin margins."""
    if not isinstance(view := tensor.operator, ops.Slice):
        return False
    for step, length, size in zip(view.steps, view.shape, source_of(tensor).shape, strict=True):
        widest = size // 8 if isinstance(size, int) else _MAX_MARGIN
        if step != 1 or not isinstance(margin := size - length, int) or margin > widest:
            return False
    return True


@rule(ops.Slice)
def drop_whole_slice(node: Node) -> Replacement:
    (x,) = node.inputs
    pairs = zip(ranges_of(node), x.shape, strict=True)
    return x if all(span == AxisRange.whole(size) or span.length == size == 1 for span, size in pairs) else None


@rule(ops.Slice)
def merge_slices(node: Node) -> Replacement:
    (x,) = node.inputs
    if not x.node or not isinstance(x.operator, ops.Slice):
        return None
    pairs = zip(ranges_of(x.node), ranges_of(node), strict=True)
    merged = [AxisRange(a.start + a.step * b.start, a.step * b.step, b.length) for a, b in pairs]
    return take_ranges(source_of(x), merged)


@rule(ops.Slice)
def slice_before_transpose(node: Node) -> Replacement:
    (x,), ranges = node.inputs, ranges_of(node)
    if not isinstance(transpose := x.operator, ops.Transpose):
        return None
    moved = [ranges[transpose.axes.index(axis)] for axis in range(x.rank)]
    return ops.apply(transpose, take_ranges(source_of(x), moved))


@rule(ops.Slice)
def slice_before_broadcast(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(x.operator, ops.Broadcast):
        return None
    ranges = []
    for span, size, full in zip(ranges_of(node), source_of(x).shape, x.shape, strict=True):
        if size != 1 and size != full and span != AxisRange.whole(full):
            return None
        ranges.append(span if size == full != 1 else AxisRange.whole(size))
    return rebroadcast(take_ranges(source_of(x), ranges), node.output.shape)


@rule(ops.Slice)
def slice_before_reshape(node: Node) -> Replacement:
    """This is possible if the reshape leaves alone the axes that are sliced."""
    (x,), ranges = node.inputs, ranges_of(node)
    if not isinstance(x.operator, ops.Reshape):
        return None
    source = source_of(x)
    moved: list[AxisRange] = []
    for old, new in sizes.reshape_groups(source.shape, x.shape):
        if source.shape[old] == x.shape[new]:
            moved += ranges[new]
        elif ranges[new] == list(map(AxisRange.whole, x.shape[new])):
            moved += map(AxisRange.whole, source.shape[old])
        else:
            return None
    return ops.reshape(take_ranges(source, moved), node.output.shape)


@rule(ops.Slice)
def skip_pieces_outside_slice(node: Node) -> Replacement:
    (x,), ranges = node.inputs, ranges_of(node)
    if not isinstance(concat := x.operator, ops.Concat):
        return None
    span, pieces = ranges[concat.axis], list(inputs_of(x))
    ends = span.start, span.start + span.step * (span.length - 1)
    lowest, highest = ends if sizes.proves_nonnegative(span.step) else (sizes.minimum(*ends), sizes.maximum(*ends))
    start: Size = 0
    end = x.shape[concat.axis]
    while len(pieces) > 1 and sizes.proves_at_most(start + pieces[0].shape[concat.axis], lowest):
        start += pieces.pop(0).shape[concat.axis]
    while len(pieces) > 1 and sizes.proves_at_most(highest + 1, end - pieces[-1].shape[concat.axis]):
        end -= pieces.pop().shape[concat.axis]
    # A second concatenation beside the first would be more work, not less.
    if len(pieces) == len(inputs_of(x)) or (len(pieces) > 1 and not only_reader(x)):
        return None
    ranges[concat.axis] = span._replace(start=span.start - start)
    return take_ranges(ops.concat(pieces, concat.axis), ranges)


@rule(ops.Concat)
def flatten_concat(node: Node) -> Replacement:
    """Take in the pieces of concatenations along the same axis, and leave out empty ones."""
    axis = operator_of(node, ops.Concat).axis
    pieces: list[Tensor] = []
    for piece in node.inputs:
        if piece.operator == node.operator and only_reader(piece) and not piece.is_constant:
            pieces += inputs_of(piece)
        elif piece.shape[axis] != 0:
            pieces.append(piece)
    return ops.concat(pieces, axis) if pieces and (pieces != node.inputs or len(pieces) == 1) else None


@rule(ops.Pad)
def pad_to_slice(node: Node) -> Replacement:
    pad, x = operator_of(node, ops.Pad), node.inputs[0]
    if not all(sizes.proves_at_most(amount, 0) for amount in (*pad.before, *pad.after)):
        return None
    return ops.strided_slice(x, [-amount for amount in pad.before], (1,) * x.rank, node.output.shape)


_MAX_TABLE_LENGTH = 1 << 16
_MAX_DEPTH = 12


@rule(ops.Gather)
def gather_to_slice(node: Node) -> Replacement:
    """A gather whose indices are evenly spaced is a view."""
    data, *indices = node.inputs
    shape, given = node.output.shape, iter(indices)
    ranges: list[AxisRange] = []
    #: For each axis of the data, the axis of the result that it runs along, if any.
    targets: list[int | None] = []
    for axis, size in zip(operator_of(node, ops.Gather).follows, data.shape, strict=True):
        found = _strided_range(unbroadcast(next(given)), size) if axis is None else (AxisRange.whole(shape[axis]), axis)
        if found is None or (found[1] is not None and found[1] in targets):
            return None
        ranges.append(found[0])
        targets.append(found[1])

    lengths = dict(zip(targets, (span.length for span in ranges), strict=True))
    order = sorted(range(data.rank), key=lambda axis: targets[axis] or 0)
    taken = ops.transpose(take_ranges(data, ranges), order)
    return rebroadcast(ops.reshape(taken, [lengths.get(axis, 1) for axis in range(len(shape))]), shape)


@rule(ops.Gather)
def gather_to_reshape(node: Node) -> Replacement:
    """A gather that counts through a whole axis in row-major order is a view. Exporters flatten `x[i, j]` so."""
    data, indices, *others = node.inputs
    first, *follows = operator_of(node, ops.Gather).follows
    indices, shape = unbroadcast(indices), node.output.shape
    lead = indices.shape[: len(shape) - len(follows)]
    if others or first is not None or follows != list(range(len(lead), len(shape))):
        return None
    if not sizes.product(lead) == indices.count == data.shape[0] or shape[len(lead) :] != data.shape[1:]:
        return None
    index = tuple(0 if length == 1 else Symbol("index", below=length).size for length in indices.shape)
    if _element(indices, index, _MAX_DEPTH) != sizes.flatten(index, indices.shape):
        return None
    return rebroadcast(ops.reshape(data, (*lead, *data.shape[1:])), shape)


def _strided_range(indices: Tensor, size: Size) -> tuple[AxisRange, int | None] | None:
    """What evenly spaced indices take of an axis of that size, and their own axis. Their range is checked."""
    axes = [axis for axis, length in enumerate(indices.shape) if length != 1]
    if len(axes) > 1:
        return None
    count = indices.count
    index = Symbol("index", below=count)
    element = _element(indices, tuple(0 if length == 1 else index.size for length in indices.shape), _MAX_DEPTH)
    if element is None:
        return None
    step, first = sizes.split_linear(element, index)
    if not isinstance(step, int) or index in sizes.symbols_of(first):
        return None
    if step == 0 and axes:
        return None
    last = first + step * (count - 1)
    lowest, highest = (first, last) if step > 0 else (last, first)
    is_negative: Size
    if sizes.proves_nonnegative(lowest):
        is_negative, furthest, is_inside = 0, highest, sizes.less(highest, size)
    elif sizes.proves_at_most(highest, -1):
        is_negative, furthest, is_inside = 1, lowest, sizes.at_most(-size, lowest)
    elif not axes:
        is_negative, furthest, is_inside = sizes.less(first, 0), first, sizes.within(first + size, 2 * size)
    else:
        return None
    if (is_valid := sizes.any_of([sizes.equals(count, 0), is_inside])) == 0:
        return None
    ops.require(is_valid, BAD_INDEX, furthest, size)
    return AxisRange(first + is_negative * size, step or 1, count), axes[0] if axes else None


def _element(tensor: Tensor, index: Index, depth: int) -> Size | None:
    """An element of a tensor of integers, if sizes can express it."""
    operator, inputs = tensor.operator, inputs_of(tensor)
    if tensor.dtype not in (INT32, INT64) or not depth:
        return None
    if isinstance(operator, ops.Iota):
        return index[0]
    if isinstance(operator, ops.View):
        return _element(inputs[0], operator.source_index(index, inputs[0].shape), depth - 1)
    if isinstance(operator, ops.Cast):
        return _element(inputs[0], index, depth - 1)
    if isinstance(operator, ops.Elementwise) and operator.operation in ("add", "subtract", "multiply", "negate"):
        elements = [_element(x, index, depth - 1) for x in inputs]
        on_sizes = ops.SCALARS[operator.operation].on_sizes
        return on_sizes(*elements) if on_sizes and None not in elements else None
    if isinstance(operator, ops.Sizes):
        return operator.at(sizes.flatten(index, tensor.shape))
    if isinstance(operator, ops.Constant) and 0 < operator.array.size <= _MAX_TABLE_LENGTH:
        table = operator.array.ravel()
        steps = np.diff(table) if len(table) > 1 else np.zeros(1)
        if np.all(steps == steps[0]):
            return int(table[0]) + int(steps[0]) * sizes.flatten(index, tensor.shape)
    return None


RULES = (
    drop_whole_slice,
    merge_slices,
    slice_before_transpose,
    slice_before_broadcast,
    slice_before_reshape,
    skip_pieces_outside_slice,
    flatten_concat,
    pad_to_slice,
    gather_to_slice,
    gather_to_reshape,
)

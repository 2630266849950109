"""Gathers whose indices are evenly spaced, and so are views."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.indexing import BAD_INDEX
from tensorkiln.passes.matching import compact, inputs_of, operator_of, spread
from tensorkiln.passes.simplify.slices import Cut, take_cuts
from tensorkiln.sizes import Index, Size, Symbol

_LONGEST_TABLE = 1 << 16
_DEEPEST = 12


@rule(ops.Gather)
def slice_for_regular_gather(node: Node) -> Replacement:
    data, *indices = node.inputs
    shape, given = node.output.shape, iter(indices)
    cuts: list[Cut] = []
    #: For each axis of the data, the axis of the result that it runs along, if any.
    targets: list[int | None] = []
    for axis, size in zip(operator_of(node, ops.Gather).follows, data.shape, strict=True):
        found = _regular_cut(compact(next(given)), size) if axis is None else (Cut.whole(shape[axis]), axis)
        if found is None or (found[1] is not None and found[1] in targets):
            return None
        cuts.append(found[0])
        targets.append(found[1])

    lengths = dict(zip(targets, (cut.length for cut in cuts), strict=True))
    order = sorted(range(data.rank), key=lambda axis: targets[axis] or 0)
    taken = ops.transpose(take_cuts(data, cuts), order)
    return spread(ops.reshape(taken, [lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _regular_cut(indices: Tensor, size: Size) -> tuple[Cut, int | None] | None:
    """What evenly spaced indices take of an axis of that size, and their own axis. Their range is checked."""
    axes = [axis for axis, length in enumerate(indices.shape) if length != 1]
    if len(axes) > 1:
        return None
    count = indices.count
    place = Symbol("place", below=count)
    element = _element(indices, tuple(0 if length == 1 else place.size for length in indices.shape), _DEEPEST)
    if element is None:
        return None
    step, first = sizes.split_linear(element, place)
    if not isinstance(step, int) or place in sizes.symbols_of(first):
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
    return Cut(first + is_negative * size, step or 1, count), axes[0] if axes else None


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
    if isinstance(operator, ops.Constant) and 0 < operator.array.size <= _LONGEST_TABLE:
        table = operator.array.ravel()
        steps = np.diff(table) if len(table) > 1 else np.zeros(1)
        if np.all(steps == steps[0]):
            return int(table[0]) + int(steps[0]) * sizes.flatten(index, tensor.shape)
    return None


RULES = (slice_for_regular_gather,)

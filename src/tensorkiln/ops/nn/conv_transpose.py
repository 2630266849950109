"""Transposed convolution by sub-pixel (polyphase) decomposition; and flat max-pool indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import require_groups
from tensorkiln.ops.nn.conv_pool import Window
from tensorkiln.ops.special.scan import unravel
from tensorkiln.ops.special.sort import equal_or_both_nan
from tensorkiln.sizes import Size

#: Each phase of a stride may be a convolution of its own.
_MAX_PHASES = 4096


def transposed_length(window: Window, outputs: Size) -> Size:
    """The output size of a transposed convolution: the least input length that gives that many outputs."""
    return (outputs - 1) * window.stride + window.span - window.before - window.after


def padded_to_fit(window: Window, outputs: Size, length: Size) -> Window:
    """The window, with its end padded so that `transposed_length` gives that length."""
    return window._replace(after=window.after + transposed_length(window, outputs) - length)


def conv_transpose(
    x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int = 1, bias: Tensor | None = None
) -> Tensor:
    """Weights are `[channels, filters / groups, *window]`. The windows' padding is cut off, or added if negative.

    Results that are a stride apart use the same few taps. So this is one ordinary convolution, with a set of
    filters for each phase of the stride, whose results interleave; no zeros are put between the input's elements.
    Phases whose taps differ are convolutions of their own: a tap filled in with zero would make NaN of an infinity.
    """
    rank = len(windows)
    if x.rank != rank + 2 or weights.rank != x.rank or groups < 1:
        raise ModelError(f"cannot apply a transposed convolution to {x.type} with {weights.type} in {groups} groups")
    if any(window.stride < 1 or window.dilation < 1 for window in windows):
        raise ModelError(f"needs positive strides and dilations, but got {list(windows)}")
    channels, filters = weights.shape[:2]
    require_groups(channels, groups, "channels")
    strides = [window.stride for window in windows]
    lengths = [transposed_length(window, outputs) for window, outputs in zip(windows, x.shape[2:], strict=True)]
    for length in lengths:
        ops.require(sizes.at_most(0, length), "would give an axis of size {0}", length)
    for axis, window in enumerate(windows, 2):
        if window.stride > 1 and (window.dilation > 1 or window.size % window.stride != 0):
            return _interleave_phases(x, weights, windows, groups, bias, axis)

    slides, skips = [], []
    for axis, (window, length) in enumerate(zip(windows, lengths, strict=True), 2):
        weights = _reverse_periods(weights, axis, window.stride)
        slide = Window(window.size // window.stride, dilation=window.dilation)
        before = sizes.maximum(slide.span - 1 - window.before // window.stride, 0)
        skip = window.before - (slide.span - 1 - before) * window.stride
        after = sizes.ceil_divide(skip + length, window.stride) - slide._replace(before=before).output_size(
            x.shape[axis]
        )
        slides.append(slide._replace(before=before, after=sizes.maximum(after, 0)))
        skips.append(skip)

    # The filter runs fastest, so that with channels last the phases are already where they belong.
    taps, phases = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    pairs = [size for slide, stride in zip(slides, strides, strict=True) for size in (slide.size, stride)]
    weights = ops.reshape(weights, [groups, channels // groups, filters, *pairs])
    weights = ops.transpose(weights, [0, *phases, 2, 1, *taps])
    sets = [groups, *strides, filters]
    weights = ops.reshape(weights, [sizes.product(sets), channels // groups, *pairs[::2]])
    result = ops.conv(x, weights, slides, groups)
    if bias is not None:
        bias = ops.reshape(ops.with_shape(bias, [groups * filters]), [groups, *[1] * rank, filters])
        result = ops.add(result, ops.along(ops.broadcast_to(bias, sets), 1, x.rank))

    batch, outputs = result.shape[0], result.shape[2:]
    interleaved = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    result = ops.transpose(ops.reshape(result, [batch, *sets, *outputs]), [0, 1, 2 + rank, *interleaved])
    whole = [count * stride for count, stride in zip(outputs, strides, strict=True)]
    result = ops.reshape(result, [batch, groups * filters, *whole])
    return ops.strided_slice(result, [0, 0, *skips], [1] * x.rank, [*result.shape[:2], *lengths])


def _reverse_periods(weights: Tensor, axis: int, stride: int) -> Tensor:
    """Reverse the order of the stride-long groups of taps along an axis."""
    periods = [*weights.shape[:axis], weights.shape[axis] // stride, stride, *weights.shape[axis + 1 :]]
    return ops.reshape(ops.flip(ops.reshape(weights, periods), axis), weights.shape)


def _interleave_phases(
    x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int, bias: Tensor | None, axis: int
) -> Tensor:
    """`conv_transpose`, as one of stride 1 for each phase of this axis's stride."""
    size, stride, dilation, before, _ = windows[axis - 2]
    if stride > _MAX_PHASES:
        raise UnsupportedError(f"has a stride of {stride:,}. The limit is {_MAX_PHASES:,}")
    whole = (x.shape[0], weights.shape[1] * groups, *map(transposed_length, windows, x.shape[2:]))
    # The phases choose their taps now, so of padding that is known only at run time they skip only whole strides.
    start = before if isinstance(before, int) else before // stride * stride
    periods = sizes.ceil_divide(whole[axis] + before - start, stride)
    shape, common = ops.with_axis(whole, axis, periods), math.gcd(stride, dilation)
    period = stride // common

    def phase(position: Size) -> Tensor:
        first = next((tap for tap in range(period) if (position - tap * dilation) % stride == 0), None)
        if first is None or (count := sizes.ceil_divide(size - first, period)) == 0:
            return ops.broadcast_to(ops.along(bias, 1, x.rank), shape) if bias else ops.full(shape, 0, x.dtype)
        starts = ops.with_axis([0] * weights.rank, axis, first)
        steps = [period if each == axis else 1 for each in range(weights.rank)]
        taps = ops.strided_slice(weights, starts, steps, ops.with_axis(weights.shape, axis, count))
        own = Window(count, dilation=dilation // common, before=(position - first * dilation) // stride)
        others = [*windows[: axis - 2], padded_to_fit(own, x.shape[axis], periods), *windows[axis - 1 :]]
        return ops.with_shape(conv_transpose(x, taps, others, groups, bias), shape)

    interleaved = ops.stack([phase(start + number) for number in range(stride)], axis + 1)
    interleaved = ops.reshape(interleaved, ops.with_axis(shape, axis, periods * stride))
    return ops.narrow(interleaved, axis, before - start, whole[axis])


def tap_positions(windows: Sequence[Window], outputs: Sequence[Size]) -> list[Tensor]:
    """For each axis, where the taps fall. The tensors broadcast to `[*window, *outputs]`."""
    rank = len(windows)
    return [
        ops.add(
            ops.along(ops.multiply(ops.iota(window.size), window.dilation), axis, 2 * rank),
            ops.along(ops.subtract(ops.multiply(ops.iota(count), window.stride), window.before), rank + axis, 2 * rank),
        )
        for axis, (window, count) in enumerate(zip(windows, outputs, strict=True))
    ]


def flat_max_indices(x: Tensor, maxima: Tensor, windows: Sequence[Window], is_column_major: bool) -> Tensor:
    """The position in the flattened tensor of each window's first maximum. The order concerns the spatial axes."""
    rank, space, outputs = len(windows), x.shape[2:], maxima.shape[2:]
    # A tap in the padding moves, by whole dilations, onto one of the same window that is inside.
    positions = []
    for taps, window, length in zip(tap_positions(windows, outputs), windows, space, strict=True):
        first = ops.elementwise("remainder", taps, window.dilation)
        last = ops.subtract(length - 1, ops.elementwise("remainder", ops.subtract(length - 1, taps), window.dilation))
        positions.append(ops.maximum(ops.clip(taps, first, last), 0))
    element = ops.gather(x, [0, 1, *[None] * rank], positions, [*x.shape[:2], *(w.size for w in windows), *outputs])
    flat = reduce(ops.add, map(ops.multiply, positions, sizes.strides_of(space)))
    is_found = equal_or_both_nan(element, ops.unsqueeze(maxima, *range(2, 2 + rank)))
    found = ops.reduce("minimum", ops.select(is_found, flat, sizes.product(space) - 1), range(2, 2 + rank))
    found = ops.reshape(found, maxima.shape)
    if is_column_major:
        found = reduce(ops.add, map(ops.multiply, unravel(found, space), sizes.strides_of(space[::-1])[::-1]))
    planes = ops.reshape(ops.iota(x.shape[0] * x.shape[1]), [*x.shape[:2], *[1] * rank])
    return ops.add(found, ops.multiply(planes, sizes.product(space)))

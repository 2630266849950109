"""The pieces of layers that every front end builds in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.conv_pool import Window
from tensorkiln.sizes import Size


def widened(x: Tensor) -> Tensor:
    """In the type that a formula of several steps is computed in, so that only its result is rounded."""
    return ops.cast(x, x.dtype.computed)


def leaky_relu(x: Tensor, alpha: ops.TensorLike = 0.01) -> Tensor:
    return ops.select(ops.less(x, 0), ops.multiply(x, alpha), x)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return ops.along(ops.with_shape(vector, [x.shape[1]]), 1, x.rank)


def affine(x: Tensor, scale: Tensor | None, shift: Tensor | None = None) -> Tensor:
    y = x if scale is None else ops.multiply(x, ops.broadcast_to(ops.cast(scale, x.dtype), x.shape))
    return y if shift is None else ops.add(y, ops.broadcast_to(ops.cast(shift, x.dtype), x.shape))


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = ops.mean(x, axes)
    centered = ops.subtract(x, mean)
    return mean, ops.mean(ops.multiply(centered, centered), axes)


def statistics(x: Tensor, axes: Sequence[int], epsilon: float, dtype: DType, *, is_centered: bool) -> list[Tensor]:
    """What a norm subtracts, and what it then multiplies by."""
    x = widened(x)
    mean, variance = moments(x, axes)
    if not is_centered:
        mean, variance = ops.full(mean.shape, 0, x.dtype), ops.mean(ops.multiply(x, x), axes)
    return [ops.cast(y, dtype) for y in (mean, ops.divide(1, ops.sqrt(ops.add(variance, epsilon))))]


def divided(size: Size, parts: Size) -> Size:
    ops.require(sizes.less(0, parts), "cannot cut an axis into {0} parts", parts)
    ops.require(sizes.equals(size % parts, 0), "cannot cut an axis of size {0} into {1} equal parts", size, parts)
    return size // parts


def in_groups(x: Tensor, groups: int) -> Tensor:
    """From `[batch, channels, *space]` to `[batch, groups, channels / groups, *space]`."""
    return ops.reshape(x, [x.shape[0], groups, divided(x.shape[1], groups), *x.shape[2:]])


def overhanging(windows: Sequence[Window]) -> list[Window]:
    """A last window may hang over the padding, as long as it starts inside the tensor."""
    return [w._replace(after=sizes.maximum(w.after, sizes.minimum(w.after + w.stride, w.span) - 1)) for w in windows]


def average_pool(x: Tensor, windows: Sequence[Window], counted: Sequence[Window] | None) -> Tensor:
    """The padding of the `counted` windows takes part in the mean, as zeros."""
    total = ops.pool("add", widened(x), windows)
    return ops.cast(ops.divide(total, ops.cast(tap_counts(x, windows, counted), total.dtype)), x.dtype)


def tap_counts(x: Tensor, windows: Sequence[Window], counted: Sequence[Window] | None) -> Tensor:
    """What `average_pool` divides by."""
    counts = []
    for axis, window in enumerate(windows, 2):
        before, after = (counted[axis - 2].before, counted[axis - 2].after) if counted else (0, 0)
        counts.append(ops.along(_count_taps(window, x.shape[axis], before, after), axis, x.rank))
    return reduce(ops.multiply, counts)


def _count_taps(window: Window, length: Size, before: Size, after: Size) -> Tensor:
    """For each place of the window, how many of its taps fall on the axis or on that much of its padding."""
    if sizes.proves_at_most(window.before, before) and sizes.proves_at_most(window.after, after):
        return ops.from_sizes([window.size])
    starts = ops.subtract(ops.multiply(ops.iota(window.places(length)), window.stride), window.before)

    def taps_below(border: Size) -> Tensor:
        reach = ops.minimum(ops.maximum(ops.subtract(border, starts), 0), window.span)
        return reach if window.dilation == 1 else ops.divide(ops.add(reach, window.dilation - 1), window.dilation)

    return ops.subtract(taps_below(length + after), taps_below(-before))

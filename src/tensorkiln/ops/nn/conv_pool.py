"""Convolution and pooling, on `[batch, channels, *space]`. How tensors lie in memory is the schedule's choice."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, multiply_add
from tensorkiln.ops.arithmetic import add, cast, divide, maximum, minimum, multiply, subtract, upcast
from tensorkiln.ops.checks import require, require_groups
from tensorkiln.ops.concatenation import pad
from tensorkiln.ops.constants import apply, from_sizes, iota
from tensorkiln.ops.forms import Map, Operand, View
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import along, move_axis, numbers, squeeze, transpose, unsqueeze, with_axis, with_shape
from tensorkiln.sizes import Index, Shape, Size


class Window(NamedTuple):
    """The geometry of a sliding window along one axis, which is padded by `before` and `after`."""

    size: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    @property
    def span(self) -> Size:
        return (self.size - 1) * self.dilation + 1

    def output_size(self, length: Size) -> Size:
        """The output size for an input of that length."""
        return (length + self.before + self.after - self.span) // self.stride + 1

    def source(self, output: Size, tap: Size) -> Size:
        """The input position that a tap reads for an output. Outside the axis, it is in the padding."""
        return output * self.stride + tap * self.dilation - self.before

    def is_inside(self, output: Size, tap: Size, length: Size) -> Size:
        position = self.source(output, tap)
        is_past_start = 1 if sizes.proves_at_most(self.before, 0) else sizes.at_most(0, position)
        return is_past_start * (1 if sizes.proves_at_most(self.after, 0) else sizes.less(position, length))


def output_shape(windows: Sequence[Window], space: Shape) -> Shape:
    return tuple(window.output_size(length) for window, length in zip(windows, space, strict=True))


def window_sources(windows: Sequence[Window], outputs: Index, taps: Index) -> Index:
    return tuple(window.source(output, tap) for window, output, tap in zip(windows, outputs, taps, strict=True))


def margins(windows: Sequence[Window]) -> tuple[Shape, Shape]:
    """The padding before and after each axis of the whole tensor."""
    return (0, 0, *(window.before for window in windows)), (0, 0, *(window.after for window in windows))


def unpadded(windows: Sequence[Window]) -> tuple[Window, ...]:
    return tuple(window._replace(before=0, after=0) for window in windows)


def visit_taps(
    k: KernelBuilder, windows: Sequence[Window], outputs: Index, space: Shape, *, unroll: bool = False
) -> Iterator[Index]:
    """Loop over the taps of one window that fall outside the padding."""
    if not windows:
        yield ()
        return
    for tap in range(*numbers([windows[0].size])) if unroll else k.loop(windows[0].size):
        with k.when(windows[0].is_inside(outputs[0], tap, space[0])):
            for rest in visit_taps(k, windows[1:], outputs[1:], space[1:], unroll=unroll):
                yield (tap, *rest)


def slide(x: Array, windows: Sequence[Window], fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each tap, with the input elements that it reads for all outputs."""
    outputs = numbers(output_shape(windows, x.shape[2:]))
    pads = [numbers([sizes.maximum(w.before, 0), sizes.maximum(w.after, 0)]) for w in windows]
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=np.array(fill, x.dtype))
    for taps in np.ndindex(numbers([window.size for window in windows])):
        starts = numbers([w.source(0, tap) + ends[0] for w, tap, ends in zip(windows, taps, pads, strict=True)])
        ranges = (slice(i, i + n * w.stride, w.stride) for i, n, w in zip(starts, outputs, windows, strict=True))
        yield taps, padded[:, :, *ranges]


@dataclass(frozen=True)
class Conv(Map):
    """Weights are `[filters, channels / groups, *window]`, and the padding is zeros. A bias is an addition."""

    is_heavy = True

    windows: tuple[Window, ...]
    groups: int = 1
    #: As in `MatMul`.
    arithmetic: DType | None = None

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        is_window_right = weights.shape[2:] == tuple(window.size for window in self.windows)
        self.expect(x.dtype is weights.dtype and x.rank == weights.rank and is_window_right, "its window", x, weights)
        return TensorType(x.dtype, (x.shape[0], weights.shape[0], *output_shape(self.windows, x.shape[2:])))

    def reference(self, x: Array, weights: Array) -> Array:
        outputs = numbers(output_shape(self.windows, x.shape[2:]))
        batch, filters, depth, pixels = len(x), len(weights), weights.shape[1], int(np.prod(outputs))
        result = np.zeros((batch, self.groups, filters // self.groups, pixels), x.dtype)
        by_tap = np.moveaxis(weights, (0, 1), (-2, -1))
        for taps, element in slide(x, self.windows, 0):
            matrices = np.ascontiguousarray(by_tap[taps]).reshape(self.groups, filters // self.groups, depth)
            result += matrices @ element.reshape(batch, self.groups, depth, pixels)
        return result.reshape(batch, filters, *outputs)

    def element(self, k: KernelBuilder, index: Index, x: Operand, weights: Operand) -> Value:
        image, filter, *outputs = index
        depth = weights.shape[1]
        first = filter // (weights.shape[0] // self.groups) * depth if self.groups > 1 else 0
        result = k.variable(0, x.dtype.computed)
        for taps in visit_taps(k, self.windows, tuple(outputs), x.shape[2:]):
            sources = window_sources(self.windows, tuple(outputs), taps)
            for channel in k.loop(depth):
                tap_input = x[image, first + channel, *sources]
                result.set(multiply_add(tap_input, weights[filter, channel, *taps], result.get()))
        return result.get()

    def cost(self, x: TensorType, weights: TensorType) -> Size:
        return 2 * sizes.product(weights.shape[1:])


@dataclass(frozen=True)
class Pool(Map):
    """Reduces each window, ignoring the padding. An average is a sum, divided."""

    is_heavy = True

    combiner: Combiner
    windows: tuple[Window, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, x.shape[:2] + output_shape(self.windows, x.shape[2:]))

    def reference(self, x: Array) -> Array:
        identity = identity_of(self.combiner, DType.of(x.dtype))
        result = np.full(x.shape[:2] + numbers(output_shape(self.windows, x.shape[2:])), identity, x.dtype)
        for _, element in slide(x, self.windows, identity):
            result = SCALARS[self.combiner].reference(result, element)
        return result

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        result = k.variable(identity_of(self.combiner, x.dtype), x.dtype.computed)
        for taps in visit_taps(k, self.windows, index[2:], x.shape[2:]):
            tap_input = x[*index[:2], *window_sources(self.windows, index[2:], taps)]
            result.set(SCALARS[self.combiner].lower(result.get(), tap_input))
        return result.get()

    def cost(self, x: TensorType) -> Size:
        return sizes.product(window.size for window in self.windows)


@dataclass(frozen=True)
class Im2Col(View):
    """im2col as a view: the unpadded windows of all outputs, as `[batch, *outputs, *taps, channels]`."""

    windows: tuple[Window, ...]

    def infer(self, x: TensorType) -> TensorType:
        taps = (window.size for window in self.windows)
        return TensorType(x.dtype, (x.shape[0], *output_shape(self.windows, x.shape[2:]), *taps, x.shape[1]))

    def reference(self, x: Array) -> Array:
        shape = numbers(self.infer(TensorType(DType.of(x.dtype), x.shape)).shape)
        return np.stack([np.moveaxis(element, 1, -1) for _, element in slide(x, self.windows, 0)], -2).reshape(shape)

    def source_index(self, index: Index, source: Shape) -> Index:
        outputs, taps = index[1 : len(source) - 1], index[len(source) - 1 : -1]
        return (index[0], index[-1], *window_sources(self.windows, outputs, taps))


def im2col(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """See `Im2Col`. The padding is zeros, and the caller guarantees that the windows fit."""
    padded = pad(x, *margins(windows))
    if all((window.size, window.stride) == (1, 1) for window in windows):
        return unsqueeze(move_axis(padded, 1, -1), *range(x.rank - 1, 2 * x.rank - 3))
    return apply(Im2Col(unpadded(windows)), padded)


def _require_fit(x: Tensor, windows: Sequence[Window]) -> None:
    if x.rank != len(windows) + 2:
        raise ModelError(f"slides a window of rank {len(windows)}, but got a tensor of rank {x.rank}")
    for window, length in zip(windows, x.shape[2:], strict=True):
        if window.stride < 1 or window.dilation < 1 or sizes.proves_at_most(window.size, 0):
            raise ModelError(f"needs a positive window, stride and dilation, but got {window}")
        fits = sizes.at_most(0, window.output_size(length))
        require(fits, "got an axis of size {0}, too short for its window of {1}", length, window.span)


def conv(x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    _require_fit(x, windows)
    are_numbers = weights.dtype is x.dtype and x.dtype.kind != "bool"
    if not are_numbers or weights.shape[2:] != tuple(window.size for window in windows) or groups < 1:
        raise ModelError(f"cannot convolve {x.type} with {weights.type} in {groups} groups")
    require_groups(weights.shape[0], groups, "filters")
    x = with_shape(x, with_axis(x.shape, 1, weights.shape[1] * groups))
    return apply(Conv(tuple(windows), groups), x, weights)


def pool(combiner: Combiner, x: Tensor, windows: Sequence[Window]) -> Tensor:
    _require_fit(x, windows)
    return apply(Pool(combiner, tuple(windows)), x)


class Planes:
    """A tensor as a pool takes it: two axes that have no window are its batch and its channels."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._added = max(2 - list(windows).count(Window(1)), 0)
        windows = [Window(1)] * self._added + list(windows)
        batch, *others = (axis for axis, window in enumerate(windows) if window == Window(1))
        channels = others[-1] if windows[-1] == Window(1) else others[0]
        self._order = [batch, channels, *(axis for axis in range(len(windows)) if axis not in (batch, channels))]
        self.windows = [windows[axis] for axis in self._order[2:]]

    def of(self, x: Tensor) -> Tensor:
        return transpose(unsqueeze(x, *range(self._added)), self._order)

    def restored(self, x: Tensor) -> Tensor:
        return squeeze(transpose(x, [self._order.index(axis) for axis in range(x.rank)]), *range(self._added))


def same_padding(window: Window, length: Size, is_upper: bool) -> Window:
    """SAME padding: `ceil(length / stride)` outputs. An odd element goes to the end if `is_upper`."""
    total = sizes.maximum(window.span - 1 - (length - 1) % window.stride, 0)
    before = total // 2 if is_upper else (total + 1) // 2
    # The window reaches no further into this than into the exact padding, and the expression is simpler.
    return window._replace(before=before, after=total - before if isinstance(total, int) else window.span - 1 - before)


def with_ceil_mode(windows: Sequence[Window]) -> list[Window]:
    """`ceil_mode`: a last window may overhang the padding, as long as it starts inside the tensor."""
    return [w._replace(after=sizes.maximum(w.after, sizes.minimum(w.after + w.stride, w.span) - 1)) for w in windows]


def average_pool(x: Tensor, windows: Sequence[Window], counted: Sequence[Window] | None) -> Tensor:
    """The padding of the `counted` windows takes part in the mean, as zeros."""
    total = pool("add", upcast(x), windows)
    return cast(divide(total, tap_counts(x, windows, counted, total.dtype)), x.dtype)


def tap_counts(x: Tensor, windows: Sequence[Window], counted: Sequence[Window] | None, dtype: DType) -> Tensor:
    """What `average_pool` divides by."""
    counts = []
    for axis, window in enumerate(windows, 2):
        before, after = (counted[axis - 2].before, counted[axis - 2].after) if counted else (0, 0)
        counts.append(along(cast(_count_taps(window, x.shape[axis], before, after), dtype), axis, x.rank))
    return functools.reduce(multiply, counts)


def _count_taps(window: Window, length: Size, before: Size, after: Size) -> Tensor:
    """For each output, how many of its taps fall on the axis or on that much of its padding."""
    if sizes.proves_at_most(window.before, before) and sizes.proves_at_most(window.after, after):
        return from_sizes([window.size])
    starts = subtract(multiply(iota(window.output_size(length)), window.stride), window.before)

    def taps_below(border: Size) -> Tensor:
        reach = minimum(maximum(subtract(border, starts), 0), window.span)
        return reach if window.dilation == 1 else divide(add(reach, window.dilation - 1), window.dilation)

    return subtract(taps_below(length + after), taps_below(-before))

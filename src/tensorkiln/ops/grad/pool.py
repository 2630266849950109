"""Pooling backward, in gather form: each input element visits the windows that cover it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.nn.conv_pool import Window, output_shape, slide, visit_taps, window_sources
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size

_MAX_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class MaxPoolIndices(Map):
    """Max-pool indices in the flattened plane: each window's first maximum or last NaN; -1 if it is all padding."""

    is_heavy = True

    windows: tuple[Window, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT32, x.shape[:2] + output_shape(self.windows, x.shape[2:]))

    def reference(self, x: Array) -> Array:
        shape, lowest = x.shape[:2] + numbers(output_shape(self.windows, x.shape[2:])), DType.of(x.dtype).lowest
        best, found = np.full(shape, lowest, x.dtype), np.full(shape, -1, np.int32)
        for (_, element), at in zip(slide(x, self.windows, lowest), _positions(self.windows, x.shape[2:]), strict=True):
            wins = (at >= 0) & ((element > best) | (element != element) | (found < 0))
            best, found = np.where(wins, element, best), np.where(wins, at, found)
        return found

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        best, found = k.variable(x.dtype.lowest, x.dtype.computed), k.variable(-1, INT32)
        # Unrolled, a window with no padding loses its tests of `position`.
        count = sizes.product(window.size for window in self.windows)
        is_small = isinstance(count, int) and 0 < count <= _MAX_UNROLLED_TAPS
        for taps in visit_taps(k, self.windows, index[2:], x.shape[2:], unroll=is_small):
            sources = window_sources(self.windows, index[2:], taps)
            tap_input, so_far, position = x[*index[:2], *sources], best.get(), found.get()
            wins = (tap_input > so_far) | tap_input.is_nan() | (position < 0)
            best.set(where(wins, tap_input, so_far))
            found.set(where(wins, k.value(sizes.flatten(sources, x.shape[2:]), INT32), position))
        return found.get()

    def cost(self, x: TensorType) -> Size:
        return 4 * sizes.product(window.size for window in self.windows)


@dataclass(frozen=True)
class PoolGradient(Map):
    """The gradient of a `Pool`'s input, whose lengths are `space`, from that of its result.

    For maxima, the second input is what `MaxPoolIndices` gave. Sums have none, and their windows are not dilated.
    """

    is_heavy = True

    windows: tuple[Window, ...]
    space: Shape

    def infer(self, gradient: TensorType, *maxima: TensorType) -> TensorType:
        self.expect(gradient.rank - 2 == len(self.windows) == len(self.space), "a pool's result", gradient)
        self.expect(maxima in ((), (TensorType(INT32, gradient.shape),)), "a position for each window", *maxima)
        self.expect(bool(maxima) or all(window.dilation == 1 for window in self.windows), "no dilation", gradient)
        return TensorType(gradient.dtype, gradient.shape[:2] + self.space)

    def reference(self, gradient: Array, *maxima: Array) -> Array:
        space = numbers(self.space)
        # The last element of each plane takes what falls into the padding.
        result = np.zeros((*gradient.shape[:2], math.prod(space) + 1), gradient.dtype)
        for positions in maxima or _positions(self.windows, space):
            np.add.at(result, (*np.indices(gradient.shape, sparse=True)[:2], positions), gradient)
        return result[..., :-1].reshape(*gradient.shape[:2], *space)

    def element(self, k: KernelBuilder, index: Index, gradient: Operand, *maxima: Operand) -> Value:
        result = k.variable(0, gradient.dtype.computed)
        own = k.value(sizes.flatten(index[2:], self.space), INT32)
        for outputs in _covering(k, self.windows, index[2:], gradient.shape[2:]):
            at = (*index[:2], *outputs)
            term = where(maxima[0][at].equals(own), gradient[at], 0) if maxima else gradient[at]
            result.set(result.get() + term)
        return result.get()

    def cost(self, gradient: TensorType, *maxima: TensorType) -> Size:
        return 3 * sizes.product(sizes.ceil_divide(window.span, window.stride) for window in self.windows)


def _positions(windows: Sequence[Window], space: Sequence[int]) -> Iterator[Array]:
    """For each tap, its position in the flattened plane for every output; -1 in the padding."""
    plane = np.arange(math.prod(space), dtype=np.int32).reshape(1, 1, *space)
    return (element for _, element in slide(plane, windows, -1))


def _covering(k: KernelBuilder, windows: Sequence[Window], positions: Index, counts: Shape) -> Iterator[Index]:
    """Loop over the outputs whose windows cover that position."""
    if not windows:
        yield ()
        return
    window, padded = windows[0], positions[0] + windows[0].before
    for back in k.loop(sizes.ceil_divide(window.span, window.stride)):
        output = padded // window.stride - back
        is_spanned = sizes.less(padded % window.stride + back * window.stride, window.span)
        with k.when(is_spanned * sizes.within(output, counts[0])):
            for rest in _covering(k, windows[1:], positions[1:], counts[1:]):
                yield (k.let(output, below=counts[0]), *rest)


def max_pool_indices(x: Tensor, windows: Sequence[Window]) -> Tensor:
    plane = sizes.product(x.shape[2:])
    ops.require(sizes.at_most(plane, int(INT32.highest)), "cannot locate maxima in planes of {0} elements", plane)
    return ops.apply(MaxPoolIndices(tuple(windows)), x)


def pool_gradient(gradient: Tensor, windows: Sequence[Window], space: Shape, maxima: Tensor | None = None) -> Tensor:
    shape = gradient.shape[:2] + output_shape(windows, space)
    inputs = [gradient] if maxima is None else [gradient, ops.cast(maxima, INT32)]
    return ops.apply(PoolGradient(tuple(windows), space), *(ops.with_shape(x, shape) for x in inputs))

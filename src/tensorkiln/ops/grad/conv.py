"""Convolution backward: the weight gradient and the input gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, multiply_add
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.nn.conv_pool import Window, output_shape, slide, window_sources
from tensorkiln.ops.nn.conv_transpose import conv_transpose, padded_to_fit
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size


@dataclass(frozen=True)
class ConvWeightGradient(Map):
    """From a `Conv`'s input and the gradient of its result, to the gradient of its weights."""

    is_heavy = True

    windows: tuple[Window, ...]
    groups: int = 1

    def infer(self, x: TensorType, gradient: TensorType) -> TensorType:
        # Its sizes are checked at run time instead, since passes may give equal sizes different expressions.
        is_matched = x.dtype is gradient.dtype and x.rank == gradient.rank == len(self.windows) + 2
        self.expect(is_matched, "the gradient of a convolution's result", x, gradient)
        return TensorType(x.dtype, (gradient.shape[1], x.shape[1] // self.groups, *(w.size for w in self.windows)))

    def reference(self, x: Array, gradient: Array) -> Array:
        def by_group(y: Array) -> Array:
            return y.swapaxes(0, 1).reshape(self.groups, y.shape[1] // self.groups, len(y) * math.prod(y.shape[2:]))

        shape = (gradient.shape[1], x.shape[1] // self.groups, *numbers([window.size for window in self.windows]))
        rows = by_group(gradient)
        taps = [rows @ by_group(element).swapaxes(1, 2) for _, element in slide(x, self.windows, 0)]
        return np.stack(taps, -1).reshape(shape)

    def element(self, k: KernelBuilder, index: Index, x: Operand, gradient: Operand) -> Value:
        filter, channel, *taps = index
        if self.groups > 1:
            channel += filter // (gradient.shape[1] // self.groups) * (x.shape[1] // self.groups)
        # Each image has a sum of its own, so that rounding errors do not pile up.
        result = k.variable(0, x.dtype.computed)
        for image in k.loop(x.shape[0]):
            total = k.variable(0, x.dtype.computed)
            for outputs in k.loops(gradient.shape[2:]):
                with k.when(sizes.product(map(Window.is_inside, self.windows, outputs, taps, x.shape[2:]))):
                    tap_input = x[image, channel, *window_sources(self.windows, outputs, tuple(taps))]
                    total.set(multiply_add(tap_input, gradient[image, filter, *outputs], total.get()))
            result.set(result.get() + total.get())
        return result.get()

    def cost(self, x: TensorType, gradient: TensorType) -> Size:
        return 2 * gradient.shape[0] * sizes.product(gradient.shape[2:])


def conv_weight_gradient(x: Tensor, gradient: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    gradient = ops.with_shape(gradient, [x.shape[0], gradient.shape[1], *output_shape(windows, x.shape[2:])])
    return ops.apply(ConvWeightGradient(tuple(windows), groups), x, gradient)


def conv_input_gradient(
    gradient: Tensor, weights: Tensor, windows: Sequence[Window], groups: int, space: Shape
) -> Tensor:
    """As a transposed convolution of the result's gradient. `space` holds the lengths of the input."""
    return conv_transpose(gradient, weights, list(map(padded_to_fit, windows, gradient.shape[2:], space)), groups)

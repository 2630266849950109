"""Producer fusion for Winograd convolution: what its input transform can make of how the image was computed."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, DType
from tensorkiln.graph import Tensor
from tensorkiln.kernel import Value, where
from tensorkiln.ops.matching import operands, split_number
from tensorkiln.ops.nn.conv_pool import Window, im2col
from tensorkiln.ops.nn.resize import ResizeNearest
from tensorkiln.sizes import Size


class PixelReader(NamedTuple):
    """Reads the pixels that an indirection buffer points at, through a leaky ReLU if it has a slope."""

    storage: DType
    slope: float | None = None

    def load(self, address: Value, channel: Size) -> Value:
        value = address.builder.pointer(address, self.storage)[channel]
        return value if self.slope is None else where(value < 0, value * self.slope, value)


def before_leaky_relu(image: Tensor) -> tuple[Tensor, float | None]:
    """The image before its leaky ReLU, with the slope, if that is stored anyway. Otherwise the image and None.

    The residual blocks of vocoders need both tensors, and are bound by memory if they store both.
    """
    if image.node and isinstance(image.operator, ops.View):
        source, slope = before_leaky_relu(image.node.inputs[0])
        return image if slope is None else ops.apply(image.node.operator, source), slope
    if image.dtype is FLOAT32 and (sides := operands(image, "select")):
        test, scaled, x = operands(sides[0], "less"), split_number(sides[1], "multiply"), sides[2]
        is_leaky = test and test[0] is x and ops.number_in(test[1]) == 0 and scaled and scaled[0] is x
        has_other_readers = any(use not in (image.node, sides[0].node, sides[1].node) for use in x.uses)
        if is_leaky and scaled and math.isfinite(scaled[1]) and has_other_readers:
            return x, scaled[1]
    return image, None


def merge_last_taps(
    image: Tensor, weights: Tensor, windows: tuple[Window, ...]
) -> tuple[Tensor, Tensor, tuple[Window, ...]]:
    """The same convolution with the last axis's taps as channels. With its padding in place, they are contiguous."""
    *outer, last = windows
    depth = last.size * image.shape[1]
    rows = im2col(image, [*(Window(1) for _ in outer), last])
    rows = ops.move_axis(ops.reshape(rows, (*rows.shape[: image.rank - 1], depth)), -1, 1)
    weights = ops.reshape(ops.move_axis(weights, -1, 1), (weights.shape[0], depth, *weights.shape[2:-1], 1))
    return rows, weights, (*outer, Window(1))


def is_doubled(image: Tensor, axis: int) -> bool:
    """Whether it is made by repeating each element along that axis."""
    while image.node and isinstance(resize := image.operator, ResizeNearest):
        (image,) = image.node.inputs
        if resize.axis == axis:
            length, step, start, unit = resize.mapping
            return (step, start) == (1, 0) and unit % 2 == 0 and length == image.shape[axis] * unit
    return False

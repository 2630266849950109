"""The gradients of layer norm: one pass over each row for the input's, and one over the columns for the parameters'."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.nn.moments import channel_weighted_sums


@dataclass(frozen=True)
class NormalizeGradient(Composite):
    """The gradient of a layer norm's input, from that of its result. The other inputs are broadcast to that shape.

    The statistics depend on the input too, which takes out the gradient's mean and its slope along the input.
    """

    axes: tuple[int, ...]

    def infer(self, gradient: TensorType, *others: TensorType) -> TensorType:
        is_alike = len(others) == 4 and all(x.shape == gradient.shape for x in others)
        self.expect(is_alike, "an input, its mean, its reciprocal deviation and a scale", gradient, *others)
        return TensorType(gradient.dtype.computed, gradient.shape)

    def reference(self, gradient: Array, x: Array, mean: Array, rstd: Array, scale: Array) -> Array:
        scaled, normalized = gradient * scale, (x - mean) * rstd
        length = np.prod([x.shape[axis] for axis in self.axes])
        offset, slope = (each.sum(self.axes, keepdims=True) / length for each in (scaled, scaled * normalized))
        return np.asarray((scaled - offset - normalized * slope) * rstd)

    def expand(self, *inputs: Tensor) -> Tensor:
        gradient, x, mean, rstd, scale = map(ops.upcast, inputs)
        scaled, normalized = ops.multiply(gradient, scale), ops.multiply(ops.subtract(x, mean), rstd)
        offset, slope = (ops.mean(each, self.axes) for each in (scaled, ops.multiply(scaled, normalized)))
        return ops.multiply(ops.subtract(ops.subtract(scaled, offset), ops.multiply(normalized, slope)), rstd)


def layer_norm_gradients(
    gradient: Tensor, x: Tensor, axes: Sequence[int], mean: Tensor, rstd: Tensor, scale: Tensor | None
) -> list[Tensor]:
    """Of the input, the scale and the shift. The axes are the last ones."""
    gradient, dtype, first = ops.with_shape(gradient, x.shape), x.dtype.computed, x.rank - len(axes)
    mean, rstd = (ops.with_shape(ops.cast(each, dtype), (*x.shape[:first], *[1] * len(axes))) for each in (mean, rstd))
    scale = ops.with_shape(ops.cast(scale, dtype), x.shape[first:]) if scale else ops.scalar(1, dtype)
    operands = (ops.broadcast_to(each, x.shape) for each in (mean, rstd, scale))
    of_input = ops.apply(NormalizeGradient(tuple(axes)), gradient, x, *operands)

    # Written as `x - mean`, the difference would be shared with the forward pass, and stored for that.
    normalized = ops.multiply(ops.subtract(mean, ops.upcast(x)), ops.elementwise("negate", rstd))
    matrix = sizes.product(x.shape[:first]), sizes.product(x.shape[first:])
    weights, terms = (ops.reshape(each, matrix) for each in (ops.upcast(gradient), normalized))
    of_shift, of_scale = channel_weighted_sums(weights, terms, ops.full(matrix[1:], 0, dtype))
    return [of_input, *(ops.reshape(each, x.shape[first:]) for each in (of_scale, of_shift))]

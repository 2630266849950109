"""The backward operators of core ATen that PyTorch has no decomposition for."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.operators.sliding import Numbers, batched, bins, fixed_groups, unbatched, windows_of
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.layers import in_groups, overhanging, tap_counts, widened
from tensorkiln.ops.scattering import scatter
from tensorkiln.ops.spreading import conv_transpose, spread_length
from tensorkiln.sizes import Size


def _spread_back(gradient: Tensor, weights: Tensor, windows: Sequence[Window], groups: int, x: Tensor) -> Tensor:
    """The transposed convolution whose result has the lengths of `x`."""
    fitted = [
        window._replace(after=window.after + spread_length(window, places) - length)
        for window, places, length in zip(windows, gradient.shape[2:], x.shape[2:], strict=True)
    ]
    return conv_transpose(gradient, weights, fitted, groups)


def _correlate(x: Tensor, gradient: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The weights' gradient: a convolution over the batch, in which strides and dilations change roles."""
    images = ops.transpose(in_groups(x, groups), [2, 1, 0, *range(3, x.rank + 1)])
    images = ops.reshape(images, [images.shape[0], groups * x.shape[0], *x.shape[2:]])
    swapped = [
        Window(places, window.dilation, window.stride, window.before, window.after)
        for window, places in zip(windows, gradient.shape[2:], strict=True)
    ]
    y = ops.move_axis(ops.conv(images, ops.move_axis(gradient, 0, 1), swapped, groups), 0, 1)
    return ops.strided_slice(y, [0] * y.rank, [1] * y.rank, [*y.shape[:2], *(window.size for window in windows)])


@converter("convolution_backward")
def convolution_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    weights: Tensor,
    *,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    groups: Size,
) -> list[Tensor]:
    windows, groups = windows_of(x.rank - 2, weights.shape[2:], stride, padding, dilation), fixed_groups(groups)
    if transposed:
        of_input = ops.strided_slice(ops.conv(gradient, weights, windows, groups), [0] * x.rank, [1] * x.rank, x.shape)
        of_weights = _correlate(gradient, x, windows, groups)
    else:
        of_input, of_weights = (
            _spread_back(gradient, weights, windows, groups, x),
            _correlate(x, gradient, windows, groups),
        )
    of_bias = ops.reduce("add", widened(gradient), [0, *range(2, x.rank)])
    return [of_input, of_weights, ops.reshape(of_bias, [gradient.shape[1]])]


@converter("max_pool2d_with_indices_backward")
def max_pool_backward(call: Call, gradient: Tensor, x: Tensor, *, indices: Tensor) -> Tensor:
    zeros = ops.full([*x.shape[:-2], sizes.product(x.shape[-2:])], 0, x.dtype)
    return ops.reshape(scatter(zeros, [*range(x.rank - 2), None], [indices], gradient, "add"), x.shape)


@converter("avg_pool2d_backward")
def mean_pool_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    strides: Numbers,
    pads: Numbers,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    images, padded = batched(x, 2), windows_of(2, kernel, strides, pads)
    windows = overhanging(padded) if rounds_up else padded
    counts = ops.cast(tap_counts(images, windows, padded if counts_padding else None), x.dtype.computed)
    shares = ops.divide(widened(batched(gradient, 2)), divisor or counts)
    planes = ops.reshape(shares, [shares.shape[0] * shares.shape[1], 1, *shares.shape[2:]])
    ones = ops.full([1, 1, *(window.size for window in windows)], 1, shares.dtype)
    return unbatched(ops.reshape(_spread_back(planes, ones, windows, 1, images), images.shape), x)


@converter("_adaptive_avg_pool2d_backward")
def adaptive_mean_pool_backward(call: Call, gradient: Tensor, x: Tensor) -> Tensor:
    y = widened(gradient)
    rows, columns = (
        ops.divide(*(ops.cast(each, y.dtype) for each in bins(x.shape[axis], y.shape[axis]))) for axis in (-2, -1)
    )
    return ops.matmul(ops.transpose(rows, [1, 0]), ops.matmul(y, columns))

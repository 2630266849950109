"""The backward operators of convolution, pooling, padding, embedding, log-softmax and the NLL loss."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.dtypes import INT64
from tensorkiln.frontends.torch.call import Call, ranked
from tensorkiln.frontends.torch.operators.conv_pool import (
    Numbers,
    adaptive_bins,
    batched,
    fixed_groups,
    rank_of,
    unbatched,
    windows_of,
)
from tensorkiln.frontends.torch.operators.normalization import MEAN
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.grad.conv import conv_input_gradient, conv_weight_gradient
from tensorkiln.ops.grad.cross_entropy import NllGradient, log_softmax_gradient
from tensorkiln.ops.grad.embedding import SegmentSum
from tensorkiln.ops.grad.pool import pool_gradient
from tensorkiln.ops.indexing import follows_except, scatter
from tensorkiln.ops.nn.conv_pool import tap_counts, with_ceil_mode
from tensorkiln.ops.nn.conv_transpose import padded_to_fit
from tensorkiln.ops.nn.moments import channel_sums
from tensorkiln.ops.shapes import split
from tensorkiln.sizes import Size, divide_exactly, maximum, product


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
        convolved = ops.conv(gradient, weights, windows, groups)
        grad_input = ops.strided_slice(convolved, [0] * x.rank, [1] * x.rank, x.shape)
        # The result may be longer than the windows need, and what lies beyond them is not read.
        fitted = list(map(padded_to_fit, windows, x.shape[2:], gradient.shape[2:]))
        grad_weights = conv_weight_gradient(gradient, x, fitted, groups)
    else:
        grad_input = conv_input_gradient(gradient, weights, windows, groups, x.shape[2:])
        grad_weights = conv_weight_gradient(x, gradient, windows, groups)
    return [grad_input, grad_weights, ops.reshape(channel_sums(ops.upcast(gradient)), [gradient.shape[1]])]


@converter("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    strides: Numbers,
    pads: Numbers,
    dilations: Numbers,
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    rank = rank_of(call)
    windows = windows_of(rank, kernel, strides, pads, dilations)
    windows = with_ceil_mode(windows) if ceil_mode else windows
    return unbatched(pool_gradient(batched(gradient, rank), windows, x.shape[-rank:], batched(indices, rank)), x)


@converter("avg_pool2d_backward", "avg_pool3d_backward")
def avg_pool_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    strides: Numbers,
    pads: Numbers,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    rank = rank_of(call)
    images, padded = batched(x, rank), windows_of(rank, kernel, strides, pads)
    windows = with_ceil_mode(padded) if ceil_mode else padded
    counts = tap_counts(images, windows, padded if counts_padding else None, x.dtype.computed)
    terms = ops.divide(ops.upcast(batched(gradient, rank)), divisor or counts)
    return unbatched(pool_gradient(terms, windows, images.shape[2:]), x)


@converter("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_avg_pool_backward(call: Call, gradient: Tensor, x: Tensor) -> Tensor:
    y = ops.upcast(gradient)
    for axis in range(x.rank - rank_of(call), x.rank):
        front, count, back = y.shape[:axis], y.shape[axis], y.shape[axis + 1 :]
        length = x.shape[axis]
        if count != 0 and (width := divide_exactly(length, count)) is not None:
            terms = ops.divide(ops.unsqueeze(y, axis + 1), width)
            y = ops.reshape(ops.broadcast_to(terms, [*front, count, width, *back]), [*front, length, *back])
        else:
            # A product with a matrix of weights would carry an infinity out of its bin, as 0 times infinity.
            is_inside, widths = adaptive_bins(length, count, len(back))
            terms = ops.divide(ops.unsqueeze(y, axis + 1), ops.cast(widths, y.dtype))
            y = ops.squeeze(ops.reduce("add", ops.select(is_inside, terms, 0), [axis]), axis)
    return y


@converter(*(f"{kind}_max_pool{rank}d_backward" for kind in ("adaptive", "fractional") for rank in (2, 3)))
def irregular_max_pool_backward(call: Call, gradient: Tensor, x: Tensor, *, indices: Tensor) -> Tensor:
    planes = x.shape[: -rank_of(call)]
    positions, updates = (ops.reshape(y, [*planes, product(y.shape[len(planes) :])]) for y in (indices, gradient))
    zeros = ops.full([*planes, product(x.shape[len(planes) :])], 0, x.dtype.computed)
    sums = scatter(zeros, follows_except(len(planes), zeros.rank), [positions], ops.upcast(updates), "add")
    return ops.reshape(sums, x.shape)


@converter(*(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def replication_pad_backward(call: Call, gradient: Tensor, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    """The first and the last element of an axis also get the sums of their copies."""
    y = ops.upcast(gradient)
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        y = ops.pad_axis(y, axis, maximum(-before, 0), maximum(-after, 0))
        length, before, after = x.shape[axis], maximum(before, 0), maximum(after, 0)
        head, y, tail = split(y, axis, [before, length, after])
        for copies, edge in (head, 0), (tail, length - 1):
            is_edge = ops.equal(ops.along(ops.iota(length), axis, x.rank), edge)
            y = ops.add(y, ops.select(is_edge, ops.reduce("add", copies, [axis]), 0))
    return y


@converter("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    reduction: int,
    ignored: Size,
    total_weight: Tensor,
) -> Tensor:
    axis, labels, term = min(x.rank - 1, 1), ops.cast(labels, INT64), ops.elementwise("negate", ops.upcast(gradient))
    if reduction == MEAN:
        term = ops.divide(term, ops.upcast(total_weight))
    per_label = ops.with_axis(x.shape, axis, 1)
    labels, term = (ops.reshape(ops.broadcast_to(each, labels.shape), per_label) for each in (labels, term))
    is_ignored = ops.equal(labels, ignored)
    if weights is not None:
        term = ops.multiply(term, ops.take(ops.upcast(weights), ops.select(is_ignored, 0, labels), 0))
    return ops.apply(NllGradient(axis, x.shape[axis]), labels, ops.select(is_ignored, 0, term))


@converter("_log_softmax_backward_data")
def log_softmax_backward(call: Call, gradient: Tensor, result: Tensor, axis: int) -> Tensor:
    gradient = ranked(gradient)
    return log_softmax_gradient(gradient, ranked(result), axis % gradient.rank)


@converter("embedding_dense_backward")
def embedding_backward(
    call: Call, gradient: Tensor, indices: Tensor, count: Size, padding: Size, scales_by_frequency: bool
) -> Tensor:
    labels = ops.reshape(ops.cast(indices, INT64), [indices.count])
    labels = ops.select(ops.equal(labels, padding), -1, labels)
    rows = ops.reshape(ops.upcast(gradient), [indices.count, gradient.shape[-1]])
    sums = ops.apply(SegmentSum(count), rows, labels)
    if not scales_by_frequency:
        return sums
    uses = ops.apply(SegmentSum(count), ops.full([indices.count, 1], 1, rows.dtype), labels)
    return ops.divide(sums, ops.maximum(uses, 1))

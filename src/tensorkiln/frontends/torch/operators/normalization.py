"""Layer, RMS, group and batch norm, with the statistics that backward passes read; and binary cross-entropy.

In training, each direction of a batch norm is one reduction for the statistics, and then a map.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tensorkiln import ops
from tensorkiln.dtypes import UINT8
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.operators.creation import as_probability
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.grad.normalization import layer_norm_gradients
from tensorkiln.ops.nn.moments import channel_count, channel_moments, channel_weighted_sums
from tensorkiln.ops.nn.normalization import (
    affine,
    batch_norm,
    channel_affine,
    group_norm,
    norm_statistics,
    split_groups,
)
from tensorkiln.ops.views import per_channel
from tensorkiln.sizes import Size


def _with_statistics(call: Call, y: Tensor, x: Tensor, axes: Sequence[int], epsilon: float) -> list[Tensor]:
    is_wanted = call.wants(1) or call.wants(2)
    return [y, *norm_statistics(x, axes, epsilon, x.dtype.computed, is_centered=True)] if is_wanted else [y]


@converter("native_layer_norm")
def layer_norm(
    call: Call, x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    axes = range(x.rank - len(shape), x.rank)
    return _with_statistics(call, affine(ops.normalize(x, axes, epsilon), weight, bias), x, axes, epsilon)


@converter("native_layer_norm_backward")
def layer_norm_backward(
    call: Call, gradient: Tensor, x: Tensor, shape: Sequence[Size], mean: Tensor, rstd: Tensor, weight: Tensor | None
) -> list[Tensor]:
    return layer_norm_gradients(gradient, x, range(x.rank - len(shape), x.rank), mean, rstd, weight)


@converter("rms_norm")
def rms_norm(call: Call, x: Tensor, shape: Sequence[Size], weight: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = torch.finfo(getattr(torch, x.dtype.computed.label)).eps if epsilon is None else epsilon
    return affine(ops.normalize(x, range(x.rank - len(shape), x.rank), epsilon, is_centered=False), weight)


@converter("native_group_norm")
def native_group_norm(
    call: Call, x: Tensor, *, weight: Tensor | None, bias: Tensor | None, group: int, eps: float
) -> list[Tensor]:
    grouped = split_groups(x, group)
    y, *rest = _with_statistics(call, group_norm(x, group, eps, weight, bias), grouped, range(2, grouped.rank), eps)
    return [y, *(ops.reshape(each, grouped.shape[:2]) for each in rest)]


def _rstd(variance: Tensor, epsilon: Operand) -> Tensor:
    return ops.divide(1, ops.sqrt(ops.add(variance, typed(epsilon, variance.dtype))))


def _normalize_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: Operand) -> list[Tensor]:
    """The result, and each channel's mean, reciprocal standard deviation and variance."""
    x = ops.upcast(x)
    mean, variance = channel_moments(x)
    rstd = _rstd(variance, epsilon)
    y = affine(ops.subtract(x, mean), affine(rstd, weight and per_channel(weight, x)), bias and per_channel(bias, x))
    return [y, *(ops.reshape(each, [x.shape[1]]) for each in (mean, rstd, variance))]


@converter("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *, eps: Operand
) -> list[Tensor]:
    x = ops.upcast(x)
    center, variance = (per_channel(ops.cast(each, x.dtype), x) for each in (mean, variance))
    scale, shift = (each and per_channel(ops.cast(each, x.dtype), x) for each in (weight, bias))
    return [batch_norm(x, center, variance, typed(eps, x.dtype), scale, shift), *[ops.full([0], 0, x.dtype)] * 2]


@converter("_native_batch_norm_legit.no_stats")
def batch_norm_training(
    call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float | Tensor
) -> list[Tensor]:
    if call.wants(1) or call.wants(2) or isinstance(eps, Tensor):
        return _normalize_batch(x, weight, bias, eps)[:3]
    axes = [0, *range(2, x.rank)]
    y = ops.normalize(x, [axis for axis in axes if x.shape[axis] != 1] or axes, eps)
    return [channel_affine(y, weight, bias)]


@converter("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional")
def batch_norm_with_update(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    momentum: Operand,
    eps: Operand,
    training: bool = True,
) -> list[Tensor]:
    running = [running_mean, running_variance]
    if not training:
        return [*batch_norm_inference(call, x, weight, bias, *running, eps=eps), *running]
    y, mean, rstd, variance = _normalize_batch(x, weight, bias, eps)
    weight_of_new, count = typed(momentum, y.dtype), channel_count(x)
    unbiased = ops.multiply(variance, ops.divide(ops.scalar(count, y.dtype), count - 1))
    updated = [
        ops.add(ops.multiply(new, weight_of_new), ops.multiply(ops.cast(old, y.dtype), ops.subtract(1, weight_of_new)))
        for old, new in zip(running, (mean, unbiased), strict=True)
    ]
    reserve = [ops.full([0], 0, UINT8)] if call.name == "_batch_norm_with_update_functional" else []
    return [y, mean, rstd, *reserve, *updated]


@converter("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    rstd: Tensor,
    is_training: bool,
    epsilon: Operand,
) -> list[Tensor]:
    x, gradient = ops.upcast(x), ops.with_shape(ops.upcast(gradient), x.shape)
    if not is_training:
        mean, rstd = running_mean, _rstd(ops.cast(running_variance, x.dtype), epsilon)
    mean, rstd = (per_channel(ops.cast(each, x.dtype), x) for each in (mean, rstd))
    grad_bias, correlation = channel_weighted_sums(gradient, x, mean)
    grad_weight = ops.multiply(correlation, rstd)
    if is_training:
        # The statistics depend on the input too, which takes out the gradient's mean and its slope along the input.
        grad_mean, slope = (ops.divide(each, channel_count(x)) for each in (grad_bias, ops.multiply(grad_weight, rstd)))
        # Written as `x - mean`, the difference would be shared with the forward pass, and stored for that.
        gradient = ops.add(ops.subtract(gradient, grad_mean), ops.multiply(ops.subtract(mean, x), slope))
    grad_input = ops.multiply(gradient, affine(rstd, weight and per_channel(weight, x)))
    return [grad_input, *(ops.reshape(each, [x.shape[1]]) for each in (grad_weight, grad_bias))]


#: How ATen encodes `reduction=`.
NONE, MEAN, SUM = range(3)
_MIN_LOG = -100


@converter("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    """PyTorch's decomposition would drop the checks of the arguments."""
    x, target = as_probability(call.computed(x), "input"), as_probability(call.computed(target), "target")
    of_true = ops.maximum(ops.log(x), _MIN_LOG)
    of_false = ops.maximum(ops.elementwise("log1p", ops.elementwise("negate", x)), _MIN_LOG)
    loss = ops.subtract(ops.multiply(ops.subtract(target, 1), of_false), ops.multiply(target, of_true))
    loss = loss if weight is None else ops.multiply(loss, call.computed(weight))
    if reduction == NONE:
        return loss
    return ops.mean(loss, range(loss.rank)) if reduction == MEAN else ops.reduce("add", loss, range(loss.rank))

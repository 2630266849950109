"""Scaled dot-product attention (SDPA), forward and backward."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT64
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.operators.creation import apply_dropout
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.attention import (
    Step,
    attention_scores,
    attention_with_log_sum_exp,
    default_scale,
    mask_step,
    repeat_kv,
    scale_step,
    window_steps,
)
from tensorkiln.ops.reduction import log_sum_exp
from tensorkiln.sizes import Size


@converter("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: Operand | None,
    enable_gqa: bool = True,
) -> Tensor | list[Tensor]:
    if enable_gqa and queries.rank > 2:
        keys, values = (repeat_kv(x, queries.shape[-3]) for x in (keys, values))
    steps = _steps(queries, keys, attn_mask, is_causal, scale)
    if dropout_p:
        scores = attention_scores(queries, keys, steps)
        weights = _weights(scores, _zero_if_masked(ops.squeeze(log_sum_exp(scores, [-1]), -1)))
        return ops.matmul(apply_dropout(call, weights, dropout_p)[0], ops.upcast(values))
    zeroes = attn_mask is not None
    if call.name == "scaled_dot_product_attention" or not call.wants(1):
        return ops.attention(queries, keys, values, steps, zeroes_masked_rows=zeroes)
    result, logsumexp = attention_with_log_sum_exp(queries, keys, values, steps, zeroes_masked_rows=zeroes)
    return [result, _zero_if_masked(logsumexp) if zeroes else logsumexp]


@converter("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    call: Call,
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    *,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: Operand | None,
) -> list[Tensor]:
    """Recomputes the weights from the log-sum-exp. With dropout PyTorch decomposes attention, and never comes here."""
    heads, gradient = keys.shape[-3], ops.upcast(gradient)
    keys, values = (ops.upcast(repeat_kv(x, queries.shape[-3])) for x in (keys, values))
    weights = _weights(attention_scores(queries, keys, _steps(queries, keys, attn_mask, is_causal, scale)), logsumexp)
    delta = ops.reduce("add", ops.multiply(gradient, ops.upcast(result)), [-1])
    grad_weights = ops.matmul(gradient, _swapped(values))
    grad_scores = ops.multiply(ops.multiply(ops.subtract(grad_weights, delta), weights), _scale(queries, scale))
    grad_keys = ops.matmul(_swapped(grad_scores), ops.upcast(queries))
    grad_values = ops.matmul(_swapped(weights), gradient)
    return [ops.matmul(grad_scores, keys), _sum_kv_groups(grad_keys, heads), _sum_kv_groups(grad_values, heads)]


def _scale(queries: Tensor, scale: Operand | None) -> Tensor:
    return typed(default_scale(queries, FLOAT64) if scale is None else scale, queries.dtype.computed)


def _steps(queries: Tensor, keys: Tensor, mask: Tensor | None, is_causal: bool, scale: Operand | None) -> list[Step]:
    steps = [scale_step(queries, _scale(queries, scale)), *window_steps(queries, keys, 0, right=0 if is_causal else -1)]
    return steps if mask is None else [*steps, mask_step(mask, queries)]


def _zero_if_masked(logsumexp: Tensor) -> Tensor:
    """PyTorch has 0 for a fully masked row, so that the weights which the backward pass makes from it are zeros."""
    return ops.select(ops.equal(logsumexp, -math.inf), 0, logsumexp)


def _swapped(x: Tensor) -> Tensor:
    return ops.move_axis(x, -1, -2)


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    return ops.exp(ops.subtract(scores, ops.unsqueeze(logsumexp, -1)))


def _sum_kv_groups(gradient: Tensor, heads: Size) -> Tensor:
    """The gradient of `repeat_kv`."""
    *batch, wanted, length, depth = gradient.shape
    grouped = ops.reshape(gradient, [*batch, heads, wanted // heads, length, depth])
    return ops.squeeze(ops.reduce("add", grouped, [-3]), -3)

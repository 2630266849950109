"""Attention, forward and backward."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT64
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.operators.creation import dropped
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.attention import (
    Step,
    attention_scores,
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
        return ops.matmul(dropped(call, _weights(scores, _log_total(scores)), dropout_p)[0], ops.upcast(values))
    result = ops.attention(queries, keys, values, steps, zeroes_masked_rows=attn_mask is not None)
    if call.name == "scaled_dot_product_attention" or not call.wants(1):
        return result
    return [result, _log_total(attention_scores(queries, keys, steps))]


@converter("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    call: Call,
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    result: Tensor,
    log_total: Tensor,
    *,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: Operand | None,
) -> list[Tensor]:
    """The weights are made again. With dropout PyTorch spells attention out, and never comes here."""
    heads, gradient = keys.shape[-3], ops.upcast(gradient)
    keys, values = (ops.upcast(repeat_kv(x, queries.shape[-3])) for x in (keys, values))
    weights = _weights(attention_scores(queries, keys, _steps(queries, keys, attn_mask, is_causal, scale)), log_total)
    level = ops.reduce("add", ops.multiply(gradient, ops.upcast(result)), [-1])
    of_weights = ops.matmul(gradient, _swapped(values))
    of_scores = ops.multiply(ops.multiply(ops.subtract(of_weights, level), weights), _scale(queries, scale))
    of_keys, of_values = ops.matmul(_swapped(of_scores), ops.upcast(queries)), ops.matmul(_swapped(weights), gradient)
    return [ops.matmul(of_scores, keys), _summed_heads(of_keys, heads), _summed_heads(of_values, heads)]


def _scale(queries: Tensor, scale: Operand | None) -> Tensor:
    return typed(default_scale(queries, FLOAT64) if scale is None else scale, queries.dtype.computed)


def _steps(queries: Tensor, keys: Tensor, mask: Tensor | None, is_causal: bool, scale: Operand | None) -> list[Step]:
    steps = [scale_step(queries, _scale(queries, scale)), *window_steps(queries, keys, 0, right=0 if is_causal else -1)]
    return steps if mask is None else [*steps, mask_step(mask, queries)]


def _log_total(scores: Tensor) -> Tensor:
    """Each row's log-sum-exp, which the backward pass reads. It is 0 for a fully masked row."""
    total = log_sum_exp(scores, [-1])
    return ops.squeeze(ops.select(ops.equal(total, -math.inf), 0, total), -1)


def _swapped(x: Tensor) -> Tensor:
    return ops.move_axis(x, -1, -2)


def _weights(scores: Tensor, log_total: Tensor) -> Tensor:
    return ops.exp(ops.subtract(scores, ops.unsqueeze(log_total, -1)))


def _summed_heads(gradient: Tensor, heads: Size) -> Tensor:
    """The gradient of `repeat_kv`."""
    *batch, wanted, length, depth = gradient.shape
    grouped = ops.reshape(gradient, [*batch, heads, wanted // heads, length, depth])
    return ops.squeeze(ops.reduce("add", grouped, [-3]), -3)

"""Scaled dot-product attention (SDPA), forward and backward."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT32
from tensorkiln.frontends.torch import fused_attention  # noqa: F401 (It defines the operators.)
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.grad.attention import attention_gradients
from tensorkiln.ops.nn.attention import (
    Dropout,
    Step,
    attention_with_log_sum_exp,
    default_scale,
    mask_step,
    repeat_kv,
    scale_step,
    window_steps,
)
from tensorkiln.ops.special.random import random
from tensorkiln.ops.views import broadcast_shape
from tensorkiln.sizes import Shape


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
    zeroes = attn_mask is not None
    if dropout_p:
        batch = broadcast_shape(*(x.shape[:-2] for x in (queries, keys, values)))
        dropout = Dropout(dropout_p, _seeds(call, (*batch, queries.shape[-2], 1)))
        return _with_log_sum_exp(queries, keys, values, steps, dropout, zeroes=zeroes)[0]
    if call.name == "scaled_dot_product_attention" or not call.wants(1):
        return ops.attention(queries, keys, values, steps, zeroes_masked_rows=zeroes)
    return _with_log_sum_exp(queries, keys, values, steps, None, zeroes=zeroes)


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
    return attention_with_seeds_backward(
        call, gradient, result, logsumexp, queries, keys, values, attn_mask, None, 0, is_causal, scale
    )


@converter("tensorkiln::attention")
def attention_with_seeds(
    call: Call,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: Operand | None,
) -> list[Tensor]:
    keys, values = (repeat_kv(x, queries.shape[-3]) for x in (keys, values))
    steps, dropout = _steps(queries, keys, mask, is_causal, scale), Dropout(rate, seeds) if seeds else None
    return _with_log_sum_exp(queries, keys, values, steps, dropout, zeroes=mask is not None)


@converter("tensorkiln::attention_backward")
def attention_with_seeds_backward(
    call: Call,
    gradient: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: Operand | None,
) -> list[Tensor]:
    steps, dropout = _steps(queries, keys, mask, is_causal, scale), Dropout(rate, seeds) if seeds else None
    return attention_gradients(gradient, queries, keys, values, steps, result, logsumexp, dropout)


def _with_log_sum_exp(
    queries: Tensor, keys: Tensor, values: Tensor, steps: list[Step], dropout: Dropout | None, *, zeroes: bool
) -> list[Tensor]:
    """PyTorch has 0 for a fully masked row, so that the weights which its backward pass makes from it are zeros."""
    result, total = attention_with_log_sum_exp(queries, keys, values, steps, zeroes_masked_rows=zeroes, dropout=dropout)
    return [result, ops.select(ops.equal(total, -math.inf), 0, total) if zeroes else total]


def _seeds(call: Call, shape: Shape) -> Tensor:
    """A float has 24 random bits, so each seed is made from two."""
    halves = ops.cast(ops.multiply(random(call.new_key(), (2, *shape), FLOAT32), 2**16), INT32)
    return ops.add(ops.multiply(ops.subtract(ops.index_axis(halves, 0, 0), 2**15), 2**16), ops.index_axis(halves, 0, 1))


def _scale(queries: Tensor, scale: Operand | None) -> Tensor:
    return typed(default_scale(queries, FLOAT64) if scale is None else scale, queries.dtype.computed)


def _steps(queries: Tensor, keys: Tensor, mask: Tensor | None, is_causal: bool, scale: Operand | None) -> list[Step]:
    steps = [scale_step(queries, _scale(queries, scale)), *window_steps(queries, keys, 0, right=0 if is_causal else -1)]
    return steps if mask is None else [*steps, mask_step(mask, queries)]

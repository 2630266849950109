"""Attention, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT64
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.operators.random import dropped
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.layers import widened
from tensorkiln.sizes import Size

_Step: TypeAlias = tuple[str, *tuple[Operand | None, ...]]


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
        keys, values = (_shared_heads(x, queries) for x in (keys, values))
    steps = _steps(queries, keys, attn_mask, is_causal, scale)
    if dropout_p:
        scores = _scores(queries, keys, steps)
        return ops.matmul(dropped(call, _weights(scores, _log_total(scores)), dropout_p)[0], widened(values))
    result = ops.attention(queries, keys, values, steps, zeroes_masked_rows=attn_mask is not None)
    if call.name == "scaled_dot_product_attention" or not call.wants(1):
        return result
    return [result, _log_total(_scores(queries, keys, steps))]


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
    heads, gradient = keys.shape[-3], widened(gradient)
    keys, values = (widened(_shared_heads(x, queries)) for x in (keys, values))
    weights = _weights(_scores(queries, keys, _steps(queries, keys, attn_mask, is_causal, scale)), log_total)
    level = ops.reduce("add", ops.multiply(gradient, widened(result)), [-1])
    of_weights = ops.matmul(gradient, _swapped(values))
    of_scores = ops.multiply(ops.multiply(ops.subtract(of_weights, level), weights), _scale(queries, scale))
    of_keys, of_values = ops.matmul(_swapped(of_scores), widened(queries)), ops.matmul(_swapped(weights), gradient)
    return [ops.matmul(of_scores, keys), _summed_heads(of_keys, heads), _summed_heads(of_values, heads)]


def _scale(queries: Tensor, scale: Operand | None) -> Tensor:
    scale = ops.divide(1, ops.sqrt(ops.scalar(queries.shape[-1], FLOAT64))) if scale is None else scale
    return typed(scale, queries.dtype.computed)


def _steps(queries: Tensor, keys: Tensor, mask: Tensor | None, is_causal: bool, scale: Operand | None) -> list[_Step]:
    steps: list[_Step] = [("multiply", None, _scale(queries, scale))]
    if is_causal:
        is_seen = ops.less_equal(ops.iota(keys.shape[-2]), ops.unsqueeze(ops.iota(queries.shape[-2]), 1))
        steps.append(("select", is_seen, None, -math.inf))
    if mask is not None and mask.dtype is BOOL:
        steps.append(("select", mask, None, -math.inf))
    elif mask is not None:
        steps.append(("add", None, ops.cast(mask, queries.dtype.computed)))
    return steps


def _swapped(x: Tensor) -> Tensor:
    return ops.move_axis(x, -1, -2)


def _scores(queries: Tensor, keys: Tensor, steps: Sequence[_Step]) -> Tensor:
    scores = ops.matmul(widened(queries), _swapped(widened(keys)))
    for operation, *operands in steps:
        scores = ops.elementwise(operation, *(scores if x is None else x for x in operands))
    return scores


def _log_total(scores: Tensor) -> Tensor:
    """The logarithm of each row's sum of exponentials, which the backward pass reads. It is 0 for a masked row."""
    top = ops.reduce("maximum", scores, [-1])
    total = ops.add(ops.log(ops.reduce("add", ops.exp(ops.subtract(scores, top)), [-1])), top)
    return ops.squeeze(ops.select(ops.equal(top, -math.inf), 0, total), -1)


def _weights(scores: Tensor, log_total: Tensor) -> Tensor:
    return ops.exp(ops.subtract(scores, ops.unsqueeze(log_total, -1)))


def _shared_heads(x: Tensor, queries: Tensor) -> Tensor:
    """Each head of keys or values, once for every head of queries that uses it."""
    heads, wanted = x.shape[-3], queries.shape[-3]
    if heads in (1, wanted):
        return x
    spread = ops.broadcast_to(ops.unsqueeze(x, -3), [*x.shape[:-2], wanted // heads, *x.shape[-2:]])
    return ops.reshape(spread, ops.with_axis(x.shape, -3, wanted // heads * heads))


def _summed_heads(gradient: Tensor, heads: Size) -> Tensor:
    """The gradient of `_shared_heads`."""
    *batch, wanted, length, depth = gradient.shape
    grouped = ops.reshape(gradient, [*batch, heads, wanted // heads, length, depth])
    return ops.squeeze(ops.reduce("add", grouped, [-3]), -3)

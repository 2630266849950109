"""Attention with dropout as one PyTorch operator, with another for its gradient.

On a CPU, PyTorch decomposes such attention before autograd sees it, and the backward pass keeps the weights and their
mask. These operators keep one seed for each query instead, which PyTorch's generator decides.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import DispatchKey, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln.ops.nn.attention_dropout import reference_factors
from tensorkiln.torch_internals.dispatcher import call_composite, forget_kernels

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


@torch.library.custom_op("tensorkiln::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp. The bodies here run only where a graph is left to PyTorch."""
    result, log_sum_exp = _unfused(query, key, value, mask, seeds, rate, is_causal, scale)
    return result.contiguous(), log_sum_exp.contiguous()


@torch.library.custom_op("tensorkiln::attention_backward", mutates_args=())
def attention_backward(
    gradient: Tensor,
    result: Tensor,
    log_sum_exp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    pull_back = torch.func.vjp(lambda *x: _unfused(*x, mask, seeds, rate, is_causal, scale)[0], query, key, value)[1]  # type: ignore[call-arg]
    a, b, c = (_like_projection(x).copy_(x) for x in pull_back(gradient))
    return a, b, c


def _unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    dtype = _computed(query)
    key, value = (x.to(dtype).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.to(dtype) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else mask
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    is_masked = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_masked, 0)
    weights = scores.softmax(-1).masked_fill(is_masked, 0)
    if seeds is not None:
        numbers = np.array(seeds.tolist(), np.int32)
        weights = weights * weights.new_tensor(reference_factors(rate, numbers, key.shape[-2]))
    return (weights @ value).to(query.dtype), scores.logsumexp(-1).masked_fill(is_masked[..., 0], 0)


def _computed(query: Tensor) -> torch.dtype:
    return torch.promote_types(query.dtype, torch.float32)


def _like_projection(x: Tensor) -> Tensor:
    return torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device)


@attention.register_fake
def _attention_types(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=_computed(query))


@attention_backward.register_fake
def _gradient_types(gradient: Tensor, result: Tensor, log_sum_exp: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(map(_like_projection, inputs[:3]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 5


attention.register_autograd(_backward, setup_context=_save)


@contextmanager
def fusing_attention_dropout() -> Iterator[None]:
    """While PyTorch traces, its attention with dropout becomes `attention`."""
    kernels = dict(_SDPA.py_kernels)
    _SDPA.py_kernels[DispatchKey.AutogradCPU] = _attend
    forget_kernels(_SDPA)
    try:
        yield
    finally:
        _SDPA.py_kernels.clear()
        _SDPA.py_kernels.update(kernels)
        forget_kernels(_SDPA)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> Any:
    mask = attn_mask
    if (
        not 0 < dropout_p <= 1
        or not query.is_floating_point()
        or (mask is not None and mask.requires_grad)
        or not fits_flash_attention(query, key, value, mask, is_causal, **named)
        # Such weights are no larger than the queries, so it costs little to draw what eager PyTorch does.
        or statically_known_true(key.shape[-2] <= key.shape[-1])
    ):
        return call_composite(_SDPA, query, key, value, mask, dropout_p, is_causal, **named)
    high, low = (torch.rand(2, *query.shape[:-1], 1, dtype=torch.float32, device=query.device) * 2**16).int()
    return attention(query, key, value, mask, (high - 2**15) * 2**16 + low, dropout_p, is_causal, named.get("scale"))[0]


def fits_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    *,
    enable_gqa: bool = False,
    **_: Any,
) -> bool:
    if not (query.dim() == key.dim() == 4 and key.shape == value.shape and query.numel() and key.numel()):
        return False
    (batch, heads, _length, depth), (kv_batch, kv_heads, _kv_length, kv_depth) = query.shape, key.shape
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and query.dtype is key.dtype is value.dtype
        and (batch, depth) == (kv_batch, kv_depth)
        and (heads == kv_heads or (enable_gqa and not heads % kv_heads))
        and (mask is None or (not is_causal and mask.dim() in (2, 4) and mask.dtype in (torch.bool, query.dtype)))
    )

"""Composite operators that "ocl" takes whole. In PyTorch's pieces they would cost several calls, or much memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensorkiln.frontends.torch.fused_attention import fits_flash_attention
from tensorkiln.torch.eager.operators import EagerOperator
from tensorkiln.torch_internals.dispatcher import OpOverload, call_composite

aten = torch.ops.aten


def kernels() -> dict[OpOverload, Callable[..., Any]]:
    """Each is called above autograd, and only for tensors that no mode, subclass or transform has a claim on."""
    layers = aten.linear.default, aten.layer_norm.default, aten.group_norm.default, aten.rms_norm.default
    attention = aten.scaled_dot_product_attention.default
    return {x: partial(_layer, x, EagerOperator(x)) for x in layers} | {
        attention: partial(_attention, EagerOperator(attention))
    }


def _needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments)


def _layer(overload: OpOverload, whole: EagerOperator, /, *arguments: Any) -> Any:
    return call_composite(overload, *arguments) if _needs_gradient(*arguments) else whole(*arguments)


def _attention(
    whole: EagerOperator,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> Any:
    """For a device that it does not know, PyTorch would store the scores. The CPU's fused operator has a derivative."""
    arguments = query, key, value, mask, dropout, is_causal
    if not dropout and not _needs_gradient(*arguments):
        return whole(*arguments, **named)
    if dropout or _needs_gradient(mask) or not fits_flash_attention(query, key, value, mask, is_causal, **named):
        return call_composite(aten.scaled_dot_product_attention.default, *arguments, **named)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu.default
    return fused(query, key, value, 0.0, is_causal, attn_mask=mask, scale=named.get("scale"))[0]

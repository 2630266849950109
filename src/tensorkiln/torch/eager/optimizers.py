"""The operators behind `fused=True` and `GradScaler`. Each parameter's whole update is one elementwise program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorkiln.torch.eager.operators import EagerOperator
from tensorkiln.torch_internals.dispatcher import OpOverload

aten = torch.ops.aten


def kernels() -> dict[OpOverload, Callable[..., Any]]:
    unscale, update_scale = aten._amp_foreach_non_finite_check_and_unscale_.default, aten._amp_update_scale_.default
    table: dict[OpOverload, Callable[..., Any]] = {
        unscale: partial(_unscale_all, EagerOperator(unscale, _unscale)),
        update_scale: partial(_returning_first, EagerOperator(update_scale, _update_scale)),
    }
    for packet, update, arrange in (
        (aten._fused_adam_, _adam, partial(_arrange_adam, is_decoupled=False)),
        (aten._fused_adamw_, _adam, partial(_arrange_adam, is_decoupled=True)),
        (aten._fused_sgd_, _sgd, _arrange),
        (aten._fused_adagrad_, _adagrad, _arrange),
    ):
        step = EagerOperator(packet.default, update)
        table |= dict.fromkeys([packet.default, packet.tensor_lr], partial(_update_all, step, arrange))
    return table


def _update_all(step: EagerOperator, arrange: Callable[..., Any], /, *lists: Sequence[Tensor], **named: Any) -> None:
    """A list of state that the options do not call for is empty."""
    common = [named.pop("grad_scale", None), named.pop("found_inf", None), named.pop("maximize")]
    settings = arrange(**named)
    for index in range(len(lists[0])):
        step(*(each[index] if each else None for each in lists), *common, **settings)


def _arrange_adam(*, beta1: float, beta2: float, amsgrad: bool, weight_decay: float, **rest: Any) -> dict[str, Any]:
    """A beta is so near to 1 that only its distance from there is accurate in fp32."""
    return {"rate1": 1 - beta1, "rate2": 1 - beta2, "weight_decay": weight_decay or None, **rest}


def _arrange(*, weight_decay: float, **rest: Any) -> dict[str, Any]:
    return {"weight_decay": weight_decay or None, **rest}


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _assign(x: Tensor, new: Tensor, found_inf: Tensor | None) -> None:
    x.copy_(new if found_inf is None else torch.where(found_inf == 1, x, new))


def _descent(gradient: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None, maximize: bool) -> Tensor:
    """The gradient to follow. The stored one is unscaled too."""
    wide = _wide(gradient)
    if grad_scale is not None:
        _assign(gradient, wide := wide / grad_scale, found_inf)
    return -wide if maximize else wide


def _adam(
    parameter: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    max_square: Tensor | None,
    step: Tensor,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    maximize: bool,
    *,
    lr: float | Tensor,
    rate1: float,
    rate2: float,
    weight_decay: float | None,
    eps: float,
    is_decoupled: bool,
) -> None:
    x, g = _wide(parameter), _descent(gradient, grad_scale, found_inf, maximize)
    if weight_decay is not None:
        x, g = (x - x * lr * weight_decay, g) if is_decoupled else (x, g + x * weight_decay)
    first, second = _wide(mean) + (g - mean) * rate1, _wide(square) + (g * g - square) * rate2
    _assign(mean, first, found_inf)
    _assign(square, second, found_inf)
    if max_square is not None:
        _assign(max_square, second := torch.maximum(second, max_square), found_inf)
    one = x.new_ones(())
    correction1, correction2 = (-torch.expm1(step * torch.log1p(-one * rate)) for rate in (rate1, rate2))
    _assign(parameter, x - first / correction1 * lr / (second.sqrt() / correction2.sqrt() + eps), found_inf)


def _sgd(
    parameter: Tensor,
    gradient: Tensor,
    velocity: Tensor | None,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    maximize: bool,
    *,
    weight_decay: float | None,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> None:
    x, g = _wide(parameter), _descent(gradient, grad_scale, found_inf, maximize)
    g = g if weight_decay is None else g + x * weight_decay
    if velocity is not None:
        moved = g if is_first_step else _wide(velocity) * momentum + (g - g * dampening)
        _assign(velocity, moved, found_inf)
        g = g + moved * momentum if nesterov else moved
    _assign(parameter, x - g * lr, found_inf)


def _adagrad(
    parameter: Tensor,
    gradient: Tensor,
    total: Tensor,
    step: Tensor,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    maximize: bool,
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float | None,
    eps: float,
) -> None:
    x, g = _wide(parameter), _descent(gradient, grad_scale, found_inf, maximize)
    g = g if weight_decay is None else g + x * weight_decay
    _assign(total, summed := _wide(total) + g * g, found_inf)
    _assign(parameter, x - g * lr / (1 + (step - 1) * lr_decay) / (summed.sqrt() + eps), found_inf)


def _unscale_all(unscale: EagerOperator, gradients: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    for gradient in gradients:
        unscale(gradient, found_inf.view(()), inverse.view(()))


def _unscale(gradient: Tensor, found_inf: Tensor, inverse: Tensor) -> None:
    found_inf.copy_(torch.where(gradient.isfinite().all(), found_inf, 1.0))
    gradient.copy_(_wide(gradient) * inverse)


def _returning_first(update: EagerOperator, *arguments: Any) -> Any:
    update(*(x.view(()) if isinstance(x, Tensor) else x for x in arguments))
    return arguments[0]


def _update_scale(
    scale: Tensor, tracker: Tensor, found_inf: Tensor, growth: float, backoff: float, period: int
) -> None:
    has_failed, successes, grown = found_inf != 0, tracker + 1, scale * growth
    is_due = successes == period
    scale.copy_(torch.where(has_failed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    tracker.copy_(torch.where(has_failed | is_due, 0, successes))

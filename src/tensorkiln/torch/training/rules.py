"""The optimisers' arithmetic. Every number in it is an input of the program, so a scheduler costs no compiling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Tensor

Group = Mapping[str, Any]


@dataclass(frozen=True)
class Sgd:
    counts_steps: ClassVar[bool] = False

    has_momentum: bool
    is_nesterov: bool

    @staticmethod
    def of(group: Group) -> Sgd:
        return Sgd(bool(group["momentum"] != 0), bool(group["nesterov"]))

    @property
    def moments(self) -> tuple[str, ...]:
        """The keys of the tensors that the optimiser keeps for each parameter."""
        return ("momentum_buffer",) if self.has_momentum else ()

    def coefficients(self, group: Group, steps: float) -> tuple[float, ...]:
        """For a parameter that has had so many steps."""
        intake = 1 - group["dampening"] if steps else 1
        return -1 if group["maximize"] else 1, group["weight_decay"], group["momentum"], intake, group["lr"]

    def update(
        self, x: Tensor, gradient: Tensor, moments: Sequence[Tensor], coefficients: Sequence[Tensor]
    ) -> list[Tensor]:
        """The new parameter, and the new moments."""
        sign, decay, momentum, intake, rate = coefficients
        direction = _mix(gradient, sign, x, decay)
        if self.has_momentum:
            moments = [_mix(moments[0], momentum, direction, intake)]
            direction = ops.add(direction, ops.multiply(moments[0], momentum)) if self.is_nesterov else moments[0]
        return [ops.subtract(x, ops.multiply(direction, rate)), *moments]


@dataclass(frozen=True)
class Adam:
    counts_steps: ClassVar[bool] = True

    keeps_maximum: bool

    @staticmethod
    def of(group: Group) -> Adam:
        return Adam(bool(group["amsgrad"]))

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.keeps_maximum]

    def coefficients(self, group: Group, steps: float) -> tuple[float, ...]:
        rate, decay, (first, second) = float(group["lr"]), group["weight_decay"], map(float, group["betas"])
        decay, shrinkage = (0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1)
        corrections = rate / (1 - first ** (steps + 1)), 1 / math.sqrt(1 - second ** (steps + 1))
        sign = -1 if group["maximize"] else 1
        return sign, decay, shrinkage, first, 1 - first, second, 1 - second, *corrections, group["eps"]

    def update(
        self, x: Tensor, gradient: Tensor, moments: Sequence[Tensor], coefficients: Sequence[Tensor]
    ) -> list[Tensor]:
        sign, decay, shrinkage, first, first_intake, second, second_intake, rate, correction, epsilon = coefficients
        gradient = _mix(gradient, sign, x, decay)
        mean = _mix(moments[0], first, gradient, first_intake)
        squares = [_mix(moments[1], second, ops.multiply(gradient, gradient), second_intake)]
        if self.keeps_maximum:
            squares.append(ops.maximum(moments[2], squares[0]))
        direction = ops.divide(mean, ops.add(ops.multiply(ops.sqrt(squares[-1]), correction), epsilon))
        return [ops.subtract(ops.multiply(x, shrinkage), ops.multiply(direction, rate)), mean, *squares]


Rule = Sgd | Adam

# By exact type: a subclass may do anything in its `step`.
_RULES: dict[type, type[Rule]] = {torch.optim.SGD: Sgd, torch.optim.Adam: Adam, torch.optim.AdamW: Adam}
_OTHERWISE = 'use torch.compile(model, backend="tensorkiln") and call the optimiser as usual.'


def rule_for(optimizer: torch.optim.Optimizer) -> type[Rule]:
    if type(optimizer) not in _RULES:
        raise UnsupportedError(
            f"train_step cannot compile the optimiser {type(optimizer).__name__}. Take torch.optim's SGD, Adam or "
            f"AdamW, or {_OTHERWISE}"
        )
    if any(step_hooks_of(optimizer)):
        raise UnsupportedError(
            f"the optimiser has step hooks, which train_step cannot run. Remove them, or {_OTHERWISE}"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UnsupportedError(f"train_step cannot compile a differentiable optimiser. Turn that off, or {_OTHERWISE}")
    return _RULES[type(optimizer)]


def step_hooks_of(optimizer: torch.optim.Optimizer) -> tuple[Mapping[int, Any], ...]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return *own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks


def _mix(a: Tensor, weight_of_a: Tensor, b: Tensor, weight_of_b: Tensor) -> Tensor:
    return ops.add(ops.multiply(a, weight_of_a), ops.multiply(b, weight_of_b))

"""The optimisers' arithmetic. Every number in it is an input of the program, so a scheduler costs no compiling.

A PyTorch optimiser's state and settings, as the inputs of a compiled update.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, ClassVar

import numpy as np
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.graph import Tensor
from tensorkiln.torch.training.survey import Kept, Survey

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


@dataclass(frozen=True)
class Cohort:
    """Parameters that share their coefficients: those of one group that have had equally many steps."""

    group: int
    rule: Rule
    places: tuple[int, ...]
    #: Where its coefficients lie in the vector of them all.
    span: range


class Updater:
    """What it adds to the optimiser's state shows there only once a step has succeeded."""

    def __init__(self, optimizer: torch.optim.Optimizer, survey: Survey, trained: Iterable[int]) -> None:
        self._optimizer, self._kind = optimizer, rule_for(optimizer)
        self._groups, self._structure = optimizer.param_groups, self._read_structure(optimizer, rule_for(optimizer))
        self._unseen: list[tuple[torch.Tensor, dict[str, torch.Tensor]]] = []
        #: For each parameter's place, the tensors that its rule keeps.
        self.moments: dict[int, list[Kept]] = {}
        rules, members = [self._kind.of(group) for group in self._groups], dict[tuple[int, float], list[int]]()
        trained = list(trained)
        # Adam's `step` tensors are views of this, so that one addition counts for them all.
        self._counts = np.zeros(len(trained), np.float32)
        for position, place in enumerate(trained):
            group = survey.groups[place]
            steps = self._adopt(place, survey.kept[place], rules[group], self._counts[position, ...])
            members.setdefault((group, steps), []).append(place)
        self._counted = self._counts.tobytes()
        self._steps = [steps for _, steps in members]
        self.cohorts: list[Cohort] = []
        for (group, steps), places in members.items():
            start = self.cohorts[-1].span.stop if self.cohorts else 0
            span = range(start, start + len(rules[group].coefficients(self._groups[group], steps)))
            self.cohorts.append(Cohort(group, rules[group], tuple(places), span))
        self._watch()

    def coefficients(self) -> list[float]:
        """Of the next step, from the settings as they are now."""
        numbers: list[float] = []
        for cohort, steps in zip(self.cohorts, self._steps, strict=True):
            numbers += map(float, cohort.rule.coefficients(self._groups[cohort.group], steps))
        return numbers

    def count_step(self) -> None:
        self._steps = [steps + 1 for steps in self._steps]
        self._counts += 1
        self._counted = self._counts.tobytes()
        for parameter, entries in self._unseen:
            self._optimizer.state[parameter].update(entries)
        self._unseen.clear()
        # A scheduler warns unless the optimiser has made a step before it does.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]

    def _watch(self) -> None:
        """Notes the objects that the optimiser holds, for `is_current`."""
        self._collections = list(self._live_views())
        self._seen = list(chain.from_iterable(self._collections))

    def is_current(self) -> bool:
        now = list(chain.from_iterable(self._collections))
        return (
            len(now) == len(self._seen)
            and all(map(is_, now, self._seen))
            and self._counts.tobytes() == self._counted
            and self._read_structure(self._optimizer, self._kind) == self._structure
        )

    def _live_views(self) -> Iterator[Iterable[Any]]:
        optimizer = self._optimizer
        dicts: list[Any] = [vars(optimizer), *step_hooks_of(optimizer), optimizer.state, *optimizer.state.values()]
        yield from (each.values() for each in dicts)
        yield from (self._groups, *(group["params"] for group in self._groups))

    @staticmethod
    def _read_structure(optimizer: torch.optim.Optimizer, kind: type[Rule]) -> list[Hashable]:
        return [(id(group["params"]), kind.of(group)) for group in optimizer.param_groups]

    def _adopt(self, place: int, parameter: Kept, rule: Rule, count: Array) -> float:
        """Gives the number of steps that the parameter has had. For SGD, any number is as good as 1."""
        x, state = parameter.tensor, self._optimizer.state.get(parameter.tensor, {})
        missing = {key: torch.zeros_like(x) for key in rule.moments if state.get(key) is None}
        entries = {**state, **missing}
        self.moments[place] = [Kept(f"{parameter.name}.{key}", entries[key], parameter.order) for key in rule.moments]
        for moment in self.moments[place]:
            if (moment.tensor.shape, moment.tensor.dtype) != (x.shape, x.dtype):
                raise InputError(
                    f"the optimiser's '{moment.name}' is {moment.tensor.dtype} of shape {tuple(moment.tensor.shape)}, "
                    f"but its parameter is {x.dtype} of shape {tuple(x.shape)}. Load a state of this model."
                )
        steps = float(state.get("step", 0) if rule.counts_steps else not missing)
        if rule.counts_steps:
            count[...] = steps
            if "step" in state:
                state["step"] = torch.from_numpy(count)
            else:
                missing = {"step": torch.from_numpy(count)} | missing
        if missing:
            self._unseen.append((x, missing))
        return steps

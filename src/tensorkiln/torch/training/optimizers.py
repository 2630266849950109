"""SGD, Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019) as graph operations.

Every hyperparameter is an input of the program, so a learning-rate scheduler causes no recompilation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, ClassVar

import numpy as np
import torch

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.frontends.torch.builder import UPDATED
from tensorkiln.graph import Graph, Tensor, building
from tensorkiln.torch.training.proxies import original_of
from tensorkiln.torch.training.state_tensors import CapturedState, StateTensor
from tensorkiln.torch_internals.modules import mark_stepped, step_hooks_of

Group = Mapping[str, Any]

#: The input that holds the coefficients.
SETTINGS = "optimiser settings"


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
        """For a parameter whose step count is `steps`."""
        gradient_weight = 1 - group["dampening"] if steps else 1
        return -1 if group["maximize"] else 1, group["weight_decay"], group["momentum"], gradient_weight, group["lr"]

    def update(
        self, x: Tensor, gradient: Tensor, moments: Sequence[Tensor], coefficients: Sequence[Tensor]
    ) -> list[Tensor]:
        """The new parameter, and the new moments."""
        sign, decay, momentum, gradient_weight, lr = coefficients
        direction = _weighted_sum(gradient, sign, x, decay)
        if self.has_momentum:
            moments = [_weighted_sum(moments[0], momentum, direction, gradient_weight)]
            direction = ops.add(direction, ops.multiply(moments[0], momentum)) if self.is_nesterov else moments[0]
        return [ops.subtract(x, ops.multiply(direction, lr)), *moments]


@dataclass(frozen=True)
class Adam:
    counts_steps: ClassVar[bool] = True

    is_amsgrad: bool

    @staticmethod
    def of(group: Group) -> Adam:
        return Adam(bool(group["amsgrad"]))

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.is_amsgrad]

    def coefficients(self, group: Group, steps: float) -> tuple[float, ...]:
        lr, decay, (beta1, beta2) = float(group["lr"]), group["weight_decay"], map(float, group["betas"])
        decay, decay_factor = (0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1)
        corrections = lr / (1 - beta1 ** (steps + 1)), 1 / math.sqrt(1 - beta2 ** (steps + 1))
        sign = -1 if group["maximize"] else 1
        return sign, decay, decay_factor, beta1, 1 - beta1, beta2, 1 - beta2, *corrections, group["eps"]

    def update(
        self, x: Tensor, gradient: Tensor, moments: Sequence[Tensor], coefficients: Sequence[Tensor]
    ) -> list[Tensor]:
        sign, decay, decay_factor, beta1, one_minus_beta1, beta2, one_minus_beta2, lr, correction, epsilon = (
            coefficients
        )
        gradient = _weighted_sum(gradient, sign, x, decay)
        mean = _weighted_sum(moments[0], beta1, gradient, one_minus_beta1)
        squares = [_weighted_sum(moments[1], beta2, ops.multiply(gradient, gradient), one_minus_beta2)]
        if self.is_amsgrad:
            squares.append(ops.maximum(moments[2], squares[0]))
        direction = ops.divide(mean, ops.add(ops.multiply(ops.sqrt(squares[-1]), correction), epsilon))
        return [ops.subtract(ops.multiply(x, decay_factor), ops.multiply(direction, lr)), mean, *squares]


UpdateRule = Sgd | Adam

# By exact type: a subclass may do anything in its `step`.
_RULES: dict[type, type[UpdateRule]] = {torch.optim.SGD: Sgd, torch.optim.Adam: Adam, torch.optim.AdamW: Adam}
_OTHERWISE = 'use torch.compile(model, backend="tensorkiln") and call the optimiser as usual.'


def rule_for(optimizer: torch.optim.Optimizer) -> type[UpdateRule]:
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


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def element(vector: Tensor, at: int) -> Tensor:
    return ops.reshape(ops.narrow(vector, 0, at, 1), ())


def _weighted_sum(a: Tensor, weight_of_a: Tensor, b: Tensor, weight_of_b: Tensor) -> Tensor:
    return ops.add(ops.multiply(a, weight_of_a), ops.multiply(b, weight_of_b))


@dataclass(frozen=True)
class ParameterBucket:
    """Parameters that share their coefficients: those of one group that have the same step count."""

    group: int
    rule: UpdateRule
    indices: tuple[int, ...]
    #: Where its coefficients lie in the vector of them all.
    span: range


class Updater:
    """A PyTorch optimiser's state and hyperparameters, as the inputs of a compiled update.

    Entries that it adds to the optimiser's state appear there only once a step has succeeded.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, captured: CapturedState, trained: Iterable[int]) -> None:
        self._optimizer, self._kind = optimizer, rule_for(optimizer)
        self._groups, self._structure = optimizer.param_groups, self._read_structure(optimizer, rule_for(optimizer))
        self._pending: list[tuple[torch.Tensor, dict[str, torch.Tensor]]] = []
        #: For each parameter's index, the tensors that its rule keeps.
        self.moments: dict[int, list[StateTensor]] = {}
        rules, members = [self._kind.of(group) for group in self._groups], dict[tuple[int, float], list[int]]()
        self.parameters = {index: captured.tensors[index] for index in trained}
        # Adam's `step` tensors are views of this, so that one addition counts for them all.
        self._counts = np.zeros(len(self.parameters), np.float32)
        for position, (index, parameter) in enumerate(self.parameters.items()):
            group = captured.groups[index]
            steps = self._bind_state(index, parameter, rules[group], self._counts[position, ...])
            members.setdefault((group, steps), []).append(index)
        self._counted = self._counts.tobytes()
        self._steps = [steps for _, steps in members]
        self.buckets: list[ParameterBucket] = []
        for (group, steps), indices in members.items():
            start = self.buckets[-1].span.stop if self.buckets else 0
            span = range(start, start + len(rules[group].coefficients(self._groups[group], steps)))
            self.buckets.append(ParameterBucket(group, rules[group], tuple(indices), span))
        self._record_objects()

    @property
    def key(self) -> Hashable:
        """All that the update's graph depends on, beside the types of the parameters."""
        places = {index: place for place, index in enumerate(self.parameters)}
        return tuple((each.rule, *map(places.get, each.indices)) for each in self.buckets)

    def coefficients(self) -> list[float]:
        """Of the next step, from the current hyperparameters."""
        numbers: list[float] = []
        for bucket, steps in zip(self.buckets, self._steps, strict=True):
            numbers += map(float, bucket.rule.coefficients(self._groups[bucket.group], steps))
        return numbers

    def new_values(
        self, graph: Graph, old: Mapping[StateTensor, Tensor], gradient_of: Callable[[int], Tensor], settings: Tensor
    ) -> dict[StateTensor, Tensor]:
        """Of the parameters and their moments, each in its order. `settings` starts with the coefficients."""
        new: dict[StateTensor, Tensor] = {}
        for bucket in self.buckets:
            for index in bucket.indices:
                parameter, moments = self.parameters[index], self.moments[index]
                dtype, shape = old[parameter].dtype, old[parameter].shape
                # What has no origin lends no name to the dispatches that share it.
                with building(graph):
                    numbers = [ops.cast(element(settings, at), dtype.computed) for at in bucket.span]
                    numbers = [ops.broadcast_to(number, shape) for number in numbers]
                with building(graph, (f"{parameter.name} (update)",)):
                    gradient = ops.cast(ops.transpose(gradient_of(index), parameter.order), dtype.computed)
                    x, *kept = (ops.upcast(old[each]) for each in (parameter, *moments))
                    results = [ops.cast(y, dtype) for y in bucket.rule.update(x, gradient, kept, numbers)]
                for each, result in zip((parameter, *moments), results, strict=True):
                    result.name, new[each] = each.name + UPDATED, result
        return new

    def commit(self) -> None:
        """Counts a step that has succeeded."""
        self._steps = [steps + 1 for steps in self._steps]
        self._counts += 1
        self._counted = self._counts.tobytes()
        for parameter, entries in self._pending:
            self._optimizer.state[parameter].update(entries)
        self._pending.clear()
        mark_stepped(self._optimizer)

    def _record_objects(self) -> None:
        """Notes the objects that the optimiser holds, for `is_current`."""
        self._collections = list(self._live_views())
        self._objects = list(chain.from_iterable(self._collections))

    def is_current(self) -> bool:
        now = list(chain.from_iterable(self._collections))
        return (
            len(now) == len(self._objects)
            and all(map(is_, now, self._objects))
            and self._counts.tobytes() == self._counted
            and self._read_structure(self._optimizer, self._kind) == self._structure
        )

    def _live_views(self) -> Iterator[Iterable[Any]]:
        optimizer = self._optimizer
        dicts: list[Any] = [vars(optimizer), *step_hooks_of(optimizer), optimizer.state, *optimizer.state.values()]
        yield from (each.values() for each in dicts)
        yield from (self._groups, *(group["params"] for group in self._groups))

    @staticmethod
    def _read_structure(optimizer: torch.optim.Optimizer, kind: type[UpdateRule]) -> list[Hashable]:
        return [(id(group["params"]), kind.of(group)) for group in optimizer.param_groups]

    def _bind_state(self, index: int, parameter: StateTensor, rule: UpdateRule, count: Array) -> float:
        """Returns the parameter's step count. For SGD, any number is as good as 1."""
        x, state = parameter.tensor, self._optimizer.state.get(parameter.tensor, {})
        missing = {key: torch.zeros_like(original_of(x)) for key in rule.moments if state.get(key) is None}
        entries = {**state, **missing}
        self.moments[index] = [
            StateTensor(f"{parameter.name}.{key}", entries[key], parameter.order) for key in rule.moments
        ]
        for moment in self.moments[index]:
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
            self._pending.append((x, missing))
        return steps

"""`max_grad_norm` and `accumulate`, against the loop that one writes for them in plain PyTorch."""

import copy
import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import tensorkiln as kiln
from tensorkiln.torch import FallbackWarning, train_step
from tests.torch.twins import OPTIMIZERS, Twins, adam, assert_near, batch, small_net

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")
everywhere = pytest.mark.parametrize("device", ["cpu", "opencl", "ocl"])


def sgd(model):
    """Adam would hide a gradient's wrong scale."""
    return optim.SGD(model.parameters(), 0.1, momentum=0.5, weight_decay=0.1)


class Accumulating(Twins):
    def __init__(self, device, model=None, new_optimizer=sgd, *, accumulate=3, max_grad_norm=0.4):
        super().__init__(device, model, new_optimizer)
        self.settings, self.count = {"accumulate": accumulate, "max_grad_norm": max_grad_norm}, 0
        self.step = train_step(self.model, F.cross_entropy, self.optimizer, device, **self.settings)

    def train(self, count=1, new_batch=batch):
        for _ in range(count):
            inputs, targets = new_batch()
            (expected := F.cross_entropy(self.plain(inputs), targets)).backward()
            assert_near(self.step(inputs, targets), expected.detach())
            self.count += 1
            if self.count == self.settings["accumulate"]:
                self.update()
            assert self.step.accumulated == self.count

    def update(self):
        for x in self.plain.parameters():
            x.grad = None if x.grad is None else x.grad / self.count
        limit = self.settings["max_grad_norm"]
        assert_near(self.step.grad_norm, limit and nn.utils.clip_grad_norm_(self.plain.parameters(), limit))
        self.plain_optimizer.step()
        self.plain_optimizer.zero_grad()
        self.count = 0


@everywhere
def test_updates_follow_eager_under_a_scheduler(device, builds):
    twins = Accumulating(device)
    schedulers = [optim.lr_scheduler.OneCycleLR(each, 0.5, total_steps=4) for each in twins.optimizers]
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            twins.train(3)
            for scheduler in schedulers:
                scheduler.step()
    twins.train(2)
    twins.check()
    assert sorted(x.outputs[-1].name for x in builds if len(x.outputs) > 4) == ["gradient norm", "loss"]
    assert all(x.grad is None for x in twins.model.parameters())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimiser_updates_in_place(name):
    twins = Accumulating("cpu", new_optimizer=OPTIMIZERS[name], accumulate=2)
    twins.train(6)
    twins.check()


@pytest.mark.parametrize(("accumulate", "limit"), [(1, 0.1), (1, math.inf), (2, None)])
def test_either_setting_alone(accumulate, limit):
    twins = Accumulating("cpu", accumulate=accumulate, max_grad_norm=limit)
    twins.train(4)
    twins.check()


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.terms = nn.ParameterList([torch.randn(3), torch.randn(3), torch.randn(()), torch.randn(0)]).double()

    def forward(self, x):
        first, second, scale, empty = self.terms
        return (x[:, :3] + (first + second)) * scale + empty.sum()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_doubles_that_share_a_gradient_or_have_no_axis_or_no_element(accumulate):
    twins = Accumulating("cpu", Offsets(), accumulate=accumulate)
    twins.train(4)
    torch.testing.assert_close(twins.model.state_dict(), twins.plain.state_dict(), rtol=1e-12, atol=0)


def test_flush_takes_the_mean_of_the_batches_so_far():
    twins = Accumulating("cpu")
    twins.step.flush()
    assert twins.step.grad_norm is None
    for count in (2, 4):
        twins.train(count)
        twins.step.flush()
        twins.update()
        twins.step.flush()
        twins.check()


@everywhere
def test_a_batch_that_fails_is_not_counted(device):
    twins = Accumulating(device)
    for _ in range(4):
        with pytest.raises(kiln.InputError, match=r"loss.*\b7\b"):
            twins.step(batch()[0], torch.full((8,), 7))
        twins.check()
        twins.train()
    twins.check()


def test_a_refused_update_leaves_the_last_batch_uncounted():
    twins = Accumulating("cpu")
    twins.train(5)
    with twins.optimizer.register_step_pre_hook(print), pytest.raises(kiln.UnsupportedError, match="step hooks"):
        twins.step(*batch())
    twins.train()
    twins.check()


def test_a_run_resumes_from_its_state_dicts():
    first, second = (Accumulating("cpu", new_optimizer=adam) for _ in range(2))
    second.train(3)
    first.train(6)
    for model, optimizer in zip(second.models, second.optimizers, strict=True):
        model.load_state_dict(first.model.state_dict())
        optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.train(6)
    second.check()
    assert {int(state["step"]) for state in second.optimizer.state.values()} == {4}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.chosen, self.draws = nn.ModuleDict({x: nn.Linear(5, 3) for x in "ab"}), "a", False

    def forward(self, x):
        return self.heads[self.chosen](x) * (random.randint(1, 1) if self.draws else 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.extended)])
def test_batches_may_train_different_parameters_and_run_eagerly(device):
    twins = Accumulating(device, Heads(), accumulate=2)
    with pytest.warns(FallbackWarning, match="random"):
        for chosen in "abbbaaAbaB":
            for model in twins.models:
                model.chosen, model.draws = chosen.lower(), chosen.isupper()
            twins.train()
    twins.check()


def test_a_parameter_may_change_its_layout_between_two_batches():
    twins = Accumulating("cpu", nn.Linear(5, 3))
    twins.train()
    twins.model.weight.data = twins.model.weight.data.T.contiguous().T
    twins.train(3)
    twins.check()
    twins.model.weight.data, twins.model.bias.data = torch.ones(4, 5), torch.ones(4)
    with pytest.raises(kiln.InputError, match="'weight' has changed its shape"):
        twins.step(*batch())


def test_a_gradient_that_is_not_finite_spreads_as_in_eager_and_leaves_the_sums():
    twins = Accumulating("cpu", nn.Linear(5, 3), accumulate=2)
    weights = copy.deepcopy(twins.model.state_dict())
    for _ in range(2):
        twins.step(torch.full((8, 5), math.inf), batch()[1])
    assert twins.step.grad_norm.isnan()
    assert twins.model.bias.isnan().all()
    twins.model.load_state_dict(weights)
    twins.optimizer.state.clear()
    twins.train(2)
    twins.check()


@pytest.mark.parametrize(
    ("name", "value"),
    [("accumulate", 0), ("accumulate", 2.0), ("accumulate", True), ("max_grad_norm", 0), ("max_grad_norm", math.nan)],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(kiln.InputError, match=f"{name} must be .* {value!r}"):
        train_step(model := small_net(), F.cross_entropy, adam(model), **{name: value})

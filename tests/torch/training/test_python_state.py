"""`train_step` follows the Python state of the model and the loss, and changes it as eager PyTorch does."""

# ruff: noqa: NPY002

import logging
import math
import random
from collections import UserDict, deque
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorkiln as kiln
from tensorkiln.torch import FallbackWarning, train_step
from tests.torch.twins import Twins, assert_near, batch, plain_step

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")
STEPS = 6
iteration = 0


class Net(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.linear, self.tail = nn.Linear(5, 3), tail
        self.weight, self.calls, self.last = 1.0, 0, None
        self.config, self.scales, self.table = SimpleNamespace(scale=1.0), [1.0], np.ones(3, np.float32)
        self.options, self.recent, self.generator = UserDict(), deque(maxlen=2), random.Random(0)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        return self.tail(self, self.linear(x))


def run(tail, edit=None, device=None, steps=STEPS):
    """The losses and the state after some steps, which without a device are plain PyTorch's."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model = Net(tail).to("ocl" if device == "ocl" else "cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = train_step(model, F.cross_entropy, optimizer, device) if device else partial(plain_step, model, optimizer)
    losses = []
    for number in range(steps):
        globals()["iteration"] = number + 2
        losses.append(step(*batch()))
        if edit:
            edit(model, number)
    generators = random.random(), np.random.rand(), model.generator.random()
    return losses, model.state_dict(), model.weight, model.calls, model.last, generators


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


def counting(model, y):
    model.calls -= 1
    model.weight *= 0.9
    return y * model.calls * model.weight


def recurrent(model, y):
    y = y if model.last is None else y + model.last
    model.last = y.detach()
    model.mean = 0.9 * model.mean + 0.1 * model.last.mean(0)
    return y - model.mean


def anneal(model, number):
    model.weight = model.config.scale = model.scales[0] = 0.1 * number
    model.table += 1


def hook(model, number):
    if number == 1:
        model.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    elif number == 3:
        model.linear.register_forward_hook(lambda _, inputs, y: y + y.tanh())


#: The end of the forward pass, the edit between steps, and how many programs all steps take.
FOLLOWED = {
    "numbers": (lambda m, y: y * m.weight + y.tanh() * (1 - m.config.scale) + y.abs() * m.scales[0], anneal, 2),
    "array": (lambda m, y: y * torch.from_numpy(m.table) / np.sqrt(np.prod(y.shape[1:])), anneal, 1),
    "global": (lambda m, y: y * min(1, iteration / 100) + y[:iteration].sum(0), None, 2),
    "ramp": (lambda m, y: y * math.exp(-5 * (1 - m.weight) ** 2) * math.cos(m.weight), anneal, 2),
    "branch": (lambda m, y: 2 * y if m.weight > 0.25 else y, anneal, 2),
    "backward": (lambda m, y: Reversal.apply(y, m.weight), anneal, 2),
    "counter": (counting, None, 2),
    "recurrent": (recurrent, None, 2),
    "hooks": (lambda m, y: y, hook, 3),
    "missing key": (lambda m, y: y * m.options.get("scale", 1), lambda m, _: m.options.update(scale=2), 2),
    "checkpoint": (lambda m, y: checkpoint(torch.tanh, y, use_reentrant=False), None, 1),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cpu") for name in FOLLOWED), ("counter", "opencl"), ("recurrent", "opencl"), ("recurrent", "ocl")],
)
def test_python_state_is_followed(name, device, builds):
    tail, edit, programs = FOLLOWED[name]
    assert_near(run(tail, edit, device), run(tail, edit))
    assert sum(model.outputs[-1].name == "loss" for model in builds) == programs


def test_a_teacher_and_a_weight_in_the_closure_of_the_loss(builds):
    teacher, weight = nn.Linear(3, 3).requires_grad_(False), 0.0
    twins = Twins("cpu", loss_fn=lambda y, t: F.cross_entropy(y, t) + weight * F.mse_loss(y, teacher(y)))
    for _ in range(STEPS):
        twins.train()
        weight += 0.5
        teacher.weight.mul_(0.5)
    twins.check()
    assert len(builds) == 2


def test_a_float_in_the_batch_is_an_input(builds):
    twins = Twins("cpu", nn.Linear(5, 3), loss_fn=lambda y, targets: F.cross_entropy(y, targets[0]) * targets[1])
    for _ in range(STEPS):
        inputs, labels = batch()
        twins.train(1, lambda: (inputs, (labels, np.random.beta(1, 1))))
    assert len(builds) == 2


def test_a_method_that_is_replaced_on_its_class_is_followed(monkeypatch):
    twins = Twins("cpu", Net(lambda m, y: y))
    twins.train(2)
    monkeypatch.setattr(Net, "forward", lambda self, x: 2 * self.linear(x))
    twins.train(2)


def test_a_batch_that_the_model_stores_or_changes():
    class HalfPrecision(nn.Linear):
        def forward(self, x):
            self.last = x.mul_(0.5)
            return super().forward(x)

    model, (inputs, targets) = HalfPrecision(5, 3), batch()
    expected = inputs / 2
    train_step(model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0.1))(inputs, targets)
    assert_near((inputs, model.last), (expected, expected))

    twins, same = Twins("cpu", HalfPrecision(5, 5), loss_fn=F.mse_loss), inputs.clone()
    with pytest.warns(FallbackWarning, match="shares its memory"):
        assert_near(twins.step(inputs, inputs), plain_step(twins.plain, twins.plain_optimizer, same, same, F.mse_loss))


def test_messages_come_at_every_step(caplog, capsys):
    logger = logging.getLogger(__name__)

    def talking(model, y):
        model.calls += 1
        logger.warning("call %d", model.calls)
        print("call", model.calls)
        return y

    run(talking, device="cpu", steps=4)
    expected = [f"call {n}" for n in range(1, 5)]
    assert [each.getMessage() for each in caplog.records if each.name == __name__] == expected
    assert capsys.readouterr().out.splitlines() == expected


def test_a_step_that_fails_leaves_python_as_it_was():
    twins = Twins("cpu", Net(counting))
    twins.train(3)
    with pytest.raises(kiln.InputError, match=r"loss.*\b7\b"):
        twins.step(batch()[0], torch.full((8,), 7))
    assert (twins.model.calls, twins.model.weight) == (twins.plain.calls, twins.plain.weight)
    twins.train()


def test_python_that_asks_whether_it_is_compiled_may_skip_its_look_at_the_values():
    """As transformers does with a padding mask."""
    twins = Twins("cpu", Net(lambda m, y: y if not torch.compiler.is_compiling() and y.isinf().all() else y.tanh()))
    twins.train(2)


def remembering(model, y):
    model.recent.append(y.detach())
    return y + sum(model.recent)


def aliasing(model, y):
    model.last = model.linear.weight.detach()
    return y


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (lambda m, y: y * np.random.beta(1, 1), r"test_python_state\.py:\d+"),
        (lambda m, y: y * random.random(), r"Random\.random|`random`"),
        (lambda m, y: y * random.uniform(0, 1), "`random`"),
        (lambda m, y: y * m.generator.uniform(0, 1), "`random`"),
        (lambda m, y: 2 * y if random.randint(0, 1) else y, r"test_python_state\.py:\d+"),
        (lambda m, y: print(end="") or y, "message cannot wait"),
        (remembering, "deque"),
        (aliasing, "view of a parameter"),
    ],
)
def test_what_is_not_one_graph_runs_eagerly(tail, reason):
    with pytest.warns(FallbackWarning, match=reason) as caught:
        ours = run(tail, device="cpu")
    assert len(caught) == 1
    assert_near(ours, run(tail))


def test_an_eager_step_leaves_gradients_alone_and_undoes_a_failure():
    twins = Twins("cpu", loss_fn=lambda y, t: F.cross_entropy(y, t) + 0 * np.random.rand())
    twins.model[3].bias.grad = gradient = torch.ones(3)
    with pytest.warns(FallbackWarning):
        twins.train(2)
    with pytest.raises(IndexError):
        twins.step(batch()[0], torch.full((8,), 7))
    twins.check()
    assert twins.model[3].bias.grad is gradient
    assert twins.model[3].weight.grad is None
    with pytest.raises(kiln.UnsupportedError, match="runs in eager PyTorch"):
        twins.step.profile(*batch())


def test_a_value_that_needs_a_program_each_time_stops_compiling(builds, monkeypatch):
    monkeypatch.setattr("tensorkiln.torch.training.step._MAX_MISSES", 2)
    tail, edit = lambda m, y: y * len(m.scales), lambda m, number: number < 4 and m.scales.append(0)
    with pytest.warns(FallbackWarning, match="scales"):
        assert_near(run(tail, edit, "cpu", steps=10), run(tail, edit, steps=10))
    # The first, second and fourth steps, and the eighth, when the list has come to rest.
    assert len(builds) == 4


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_batch_that_has_gradients(is_trained):
    twins, other = Twins("cpu", nn.Linear(5, 5)), nn.Linear(5, 5)
    (inputs, targets), encoders = batch(), twins.models if is_trained else (other, other)
    plain_step(twins.plain, twins.plain_optimizer, encoders[0](inputs), targets)
    with pytest.warns(FallbackWarning, match="batch was computed") if is_trained else nullcontext():
        twins.step(encoders[1](inputs), targets)
    twins.check()

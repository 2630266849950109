"""`train_step` against plain PyTorch. Most tests share one small model, so that its kernels are built once."""

import copy
import gc
import io
import pickle
import warnings
from enum import Enum
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import tensorkiln as kiln
from examples.train_mnist import Net
from tensorkiln.torch import train_step
from tests.torch.twins import OPTIMIZERS, Twins, adam, assert_near, batch, plain_step, small_net

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")
everywhere = pytest.mark.parametrize("device", ["cpu", "opencl", "ocl"])
on_both = pytest.mark.parametrize("device", ["cpu", "opencl"])
# For tests whose many kernels take PoCL long to build.
on_both_if_large = pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.large)])


@pytest.mark.parametrize(("name", "device"), [*((name, "cpu") for name in OPTIMIZERS), ("dampened", "opencl")])
def test_optimisers(name, device, builds):
    twins = Twins(device, new_optimizer=OPTIMIZERS[name])
    twins.train(5)
    twins.check()
    assert len(builds) == 1


@on_both_if_large
def test_twenty_steps_of_the_mnist_network_follow_eager(device):
    twins = Twins(device, Net((12, 12)), lambda model: optim.Adam(model.parameters(), 1e-3))
    for _ in range(20):
        images, labels = torch.randn(8, 1, 12, 12), torch.randint(10, (8,))
        expected = plain_step(twins.plain, twins.plain_optimizer, images, labels)
        assert twins.step(images, labels).item() == pytest.approx(expected.item(), abs=1e-3)
    torch.testing.assert_close(twins.model.conv2.weight, twins.plain.conv2.weight, atol=1e-3, rtol=0)


@on_both
def test_a_scheduler_neither_compiles_nor_warns(device, builds):
    twins = Twins(device)
    schedulers = [optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=6) for each in twins.optimizers]
    with warnings.catch_warnings(action="error"):
        for _ in range(5):
            twins.train()
            for scheduler in schedulers:
                scheduler.step()
    twins.check()
    assert len(builds) == 1


def test_frozen_tied_and_unused_parameters():
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3))
    model[3].weight, model.unused = model[1].weight, nn.Parameter(torch.ones(2))
    model[0].requires_grad_(False)
    twins = Twins("cpu", model, lambda m: optim.AdamW(m.parameters(), 0.01, weight_decay=0.5))
    twins.train(2)
    twins.check()
    for each in twins.models:
        each[0].requires_grad_(True)
        each[4].bias.requires_grad = False
    twins.train(2)
    twins.check()


@everywhere
def test_edits_between_steps_are_honoured(device, builds):
    twins, other = Twins(device), small_net().state_dict()
    edits = [
        lambda model, optimizer: model[3].weight.mul_(0.5),
        lambda model, optimizer: model[3].bias.data.fill_(0.25),
        lambda model, optimizer: setattr(model[0].weight, "data", model[0].weight.data.clone()),
        lambda model, optimizer: setattr(model[1], "running_mean", torch.ones_like(model[1].running_mean)),
        lambda model, optimizer: model.load_state_dict(other),
        lambda model, optimizer: optimizer.state[model[0].weight]["exp_avg"].zero_(),
        lambda model, optimizer: [state["step"].fill_(50) for state in optimizer.state.values()],
        lambda model, optimizer: optimizer.state.clear(),
    ]
    for edit in edits:
        twins.train(2)
        with torch.no_grad():
            for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
                edit(model, optimizer)
    twins.train(2)
    twins.check()
    assert sum(model.outputs[-1].name == "loss" for model in builds) == 1


@on_both
def test_every_way_of_reading_sees_the_last_step(device):
    twins, x = Twins(device), batch()[0]
    readers = [
        lambda model: model[3].weight.tolist(),
        lambda model: model[3].bias.detach().numpy(),
        lambda model: torch.cat([each.flatten() for each in model.parameters()]),
        lambda model: copy.deepcopy(model).state_dict(),
        lambda model: pickle.loads(pickle.dumps(model)).state_dict(),
        lambda model: model.eval()(x),
        lambda model: torch.compile(model.eval(), backend="tensorkiln")(x),
        lambda model: torch.compile(model.eval(), backend="tensorkiln")(x),
        lambda model: kiln.compile(model.eval(), example_inputs=(x,))(x),
    ]
    for read in readers:
        twins.train(2)
        with torch.no_grad():
            assert_near(read(twins.model), read(twins.plain))
        for model in twins.models:
            model.train()
    twins.train()
    del twins.step
    gc.collect()
    twins.check()
    assert {type(each) for each in twins.model.parameters()} == {nn.Parameter}


def test_state_stays_on_the_device():
    twins = Twins("opencl")
    twins.train(3)
    queue, moved = twins.step._bound.model.specializer.device.queue, []
    with pytest.MonkeyPatch.context() as patch:
        transfer = queue._transfer
        patch.setattr(queue, "_transfer", lambda *given: moved.append(given[3].shape) or transfer(*given))
        patch.setattr(twins.step._bound.model.specializer.executable.runner, "is_guarded", False)
        twins.optimizer.zero_grad()
        assert next(twins.model.parameters()).device.type == "cpu"
        twins.train()
    assert sorted(moved) == [(), (8,), (8, 5), (10,)]


@everywhere
def test_a_checkpoint_resumes_in_plain_pytorch_and_back(device):
    def hand_over(sources, destinations):
        torch.save([each.state_dict() for each in sources], file := io.BytesIO())
        for each, state in zip(destinations, torch.load(io.BytesIO(file.getvalue())), strict=True):
            each.load_state_dict(state)

    twins, model = Twins(device), small_net()
    twins.train(3)
    hand_over((twins.model, twins.optimizer), (model, optimizer := adam(model)))
    for inputs, targets in (batch(), batch()):
        expected = plain_step(twins.plain, twins.plain_optimizer, inputs, targets)
        assert_near(plain_step(model, optimizer, inputs, targets), expected)
    hand_over((model, optimizer), (twins.model, twins.optimizer))
    twins.train(3)
    twins.check()


def test_steps_of_every_kind_take_turns_on_one_model():
    twins = Twins("cpu")
    steps = [train_step(twins.model, F.cross_entropy, twins.optimizer, each) for each in ("opencl", "opencl", "cpu")]
    for step in [*steps, partial(plain_step, twins.model, twins.optimizer)] * 2:
        twins.step = step
        twins.train(2)
    twins.check()


def test_modes_and_settings_of_modules(builds):
    twins = Twins("cpu")
    for change in (nn.Module.eval, nn.Module.train, lambda m: m[1].eval(), lambda m: setattr(m[1], "eps", 0.5)):
        for model in twins.models:
            change(model)
        twins.train(2)
    twins.check()
    twins.model.train()[1].eps = twins.plain.train()[1].eps = 1e-5
    twins.train()
    assert len(builds) == 3


@everywhere
@pytest.mark.parametrize("view", [torch.t, lambda x: x[:3]], ids=["transposed", "pruned"])
def test_data_may_become_a_view_of_itself(view, device):
    twins = Twins(device, nn.Linear(5, 5, bias=False), lambda model: optim.SGD(model.parameters(), 0.1))
    twins.train(3)
    for model in twins.models:
        model.weight.data = view(model.weight.data)
    twins.train(2)
    twins.check()


class Scaled(nn.Linear):
    def __init__(self, scale, read):
        super().__init__(5, 3)
        self.scale, self.read, self.log = scale, read, []

    def forward(self, x):
        return super().forward(x) * float(self.read(self.scale))


class Strength(Enum):
    WEAK, STRONG = 1, 3


@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (np.float32, float),
        (Strength, lambda scale: scale.value),
        (lambda n: torch.Size([n]), sum),
        (lambda n: ((n,),), lambda scale: scale[0][0]),
        (lambda n: [n], sum),
        (lambda n: {"all": n}, lambda scale: scale["all"]),
        (np.array, float),
    ],
    ids=["scalar", "enum", "size", "nested", "list", "dict", "array"],
)
def test_a_setting_that_is_replaced_is_followed(holder, read, builds):
    twins = Twins("cpu", Scaled(holder(1), read))
    for number in (1, 3, 1):
        twins.model.scale, twins.plain.scale = holder(number), holder(number)
        twins.train(2)
    assert 1 <= len(builds) <= 2


def test_a_hook_on_all_modules_is_followed():
    twins = Twins("cpu")
    twins.train(3)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: 2 * y if type(module) is nn.Tanh else y):
        twins.train(2)
    twins.train()


def test_a_list_that_is_only_appended_to_compiles_nothing(builds):
    twins = Twins("cpu", Scaled(1, float))
    for rows in (8, 4, 8, 4):
        twins.train(1, partial(batch, rows))
        twins.model.log.append(rows)
    assert len(builds) == 2


def test_the_third_shape_serves_all_later_ones(builds):
    twins = Twins("cpu")
    for rows in (8, 5, 8, 5, 7, 2, 30, 8):
        twins.train(1, lambda: batch(rows))
    twins.check()
    assert len(builds) == 3


def test_python_that_asks_about_sizes_is_followed():
    twins = Twins("cpu", nn.Linear(5, 3), loss_fn=lambda y, t: F.cross_entropy(y, t) * (2 if len(t) > 6 else 1))
    for rows in (2, 3, 4, 5, 7, 1):
        twins.train(1, lambda: batch(rows))


def test_dropout_follows_the_seed():
    model = nn.Sequential(nn.Linear(1, 4000, bias=False), nn.Dropout(0.25))
    step = train_step(model, lambda y, _: y.sum(), optim.SGD(model.parameters(), 0.75))

    def kept(seed=None):
        nn.init.zeros_(model[0].weight)
        if seed is not None:
            torch.manual_seed(seed)
        step(torch.ones(1, 1))
        return -model[0].weight.detach().clone()

    first = kept(1)
    assert first.unique().tolist() == pytest.approx([0, 1])
    assert first.mean().item() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(kept(), first)
    assert torch.equal(kept(1), first)


def test_structured_batches_and_a_loss_that_reads_parameters():
    class Pair(nn.Linear):
        def forward(self, a, b, scale=1.0):
            self.last = super().forward(a) * b
            return {"y": self.last * scale}

    def loss_for(parameters):
        return lambda outputs, targets: F.mse_loss(outputs["y"], targets[0]) * targets[1] + parameters[1].abs().sum()

    plain = Pair(3, 2).double()
    model = copy.deepcopy(plain)
    step, optimizer = train_step(model, loss_for([*model.parameters()]), adam(model)), adam(plain)
    a, b, y = torch.randn(3, 4).double().T, torch.randn(4, 2).double(), torch.randn(4, 2).double()
    for inputs, scale in (((a, b), 1.0), ({"b": b.numpy(), "a": a, "scale": 2.0}, 2.0)):
        optimizer.zero_grad()
        (loss := loss_for([*plain.parameters()])(plain(a, b, scale), (y, 3))).backward()
        optimizer.step()
        torch.testing.assert_close(step(inputs, (y, 3)), loss.detach())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model.last, plain.last.detach())


@on_both
def test_inputs_may_be_on_the_device(device):
    twins, holder = Twins(device), kiln.compile(nn.Identity(), example_inputs=(torch.ones(1),), device=device)
    for move in (lambda x: x.to("ocl"), holder.to_device):
        inputs, targets = batch()
        expected = plain_step(twins.plain, twins.plain_optimizer, inputs, targets)
        assert_near(twins.step(move(inputs), move(targets)), expected)


@everywhere
def test_a_bad_label_changes_nothing(device):
    twins = Twins(device)
    for _ in range(2):
        with pytest.raises(kiln.InputError, match=r"loss.*\b7\b"):
            twins.step(batch()[0], torch.full((8,), 7))
        twins.check()
        twins.train(2)
    twins.check()


class Odd(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda y: y @ y[:3].matrix_exp(), kiln.UnsupportedError, r"matrix_exp\.default is not supported \(in '1'"),
        (
            lambda y: y if y.sum() > 0 else -y,
            kiln.UnsupportedError,
            r"'1' asks in Python for the values.*test_train_step\.py:\d+",
        ),
        (lambda y: y @ y, kiln.ModelError, r"'1' fails when it is traced on inputs \(8, 5\), targets \(8,\)"),
        (lambda y: y.detach(), kiln.InputError, "depends on none of the optimiser's parameters"),
    ],
)
def test_a_model_that_is_refused_is_left_as_it_was(function, error, message):
    twins = Twins("cpu", nn.Sequential(small_net(), Odd(function)))
    with pytest.raises(error, match=message):
        twins.step(*batch())
    twins.check()
    assert not any(module._forward_hooks for module in twins.model.modules())


def test_what_cannot_be_compiled_is_named():
    class Tweaked(optim.Adam):
        pass

    model = small_net()
    for kind in (optim.RMSprop, Tweaked):
        with pytest.raises(kiln.UnsupportedError, match=f"the optimiser {kind.__name__}"):
            train_step(model, F.cross_entropy, kind(model.parameters()))
    with pytest.raises(kiln.InputError, match="loss_fn must be a function"):
        train_step(model, adam(model), F.cross_entropy)
    with pytest.raises(kiln.DeviceError, match="no device 'cuda'"):
        train_step(model, F.cross_entropy, adam(model), "cuda")
    with pytest.raises(kiln.InputError, match=r"one element, but it gave a tensor of shape \(8,\)"):
        train_step(model, nn.CrossEntropyLoss(reduction="none"), adam(model))(*batch())

    twins = Twins("cpu")
    twins.train()
    with twins.optimizer.register_step_pre_hook(print), pytest.raises(kiln.UnsupportedError, match="step hooks"):
        twins.step(*batch())
    with register_optimizer_step_post_hook(print), pytest.raises(kiln.UnsupportedError, match="step hooks"):
        twins.step(*batch())
    with twins.model[3].bias.register_hook(print), pytest.raises(kiln.UnsupportedError, match=r"'3\.bias' has a hook"):
        twins.step(*batch())
    twins.check()


@pytest.mark.parametrize("shift", [0, 5])
def test_parameters_that_share_memory_are_refused(shift):
    model, memory = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)), torch.randn(30)
    model[0].weight.data, model[1].weight.data = memory[:25].view(5, 5), memory[shift : shift + 25].view(5, 5)
    with pytest.raises(kiln.UnsupportedError, match=r"'0\.weight' and '1\.weight' share memory"):
        train_step(model, F.cross_entropy, adam(model))(*batch())


def test_parameters_may_interleave_in_one_storage():
    twins = Twins("cpu", nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))
    first, second = twins.model
    first.weight.data, second.weight.data = torch.cat([first.weight.data, second.weight.data], 1).chunk(2, 1)
    twins.train(2)
    twins.check()

"""What fine-tuning asks of a step: padded batches, frozen weights, checkpoints, autocast, and transformers' idioms."""

import copy
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import tensorkiln as kiln
from tensorkiln.torch import train_step
from tensorkiln.torch.training import proxies
from tensorkiln.torch.training.labels import users_line
from tests.torch.twins import Twins, adam, assert_near, batch, plain_step

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")


class Tagger(nn.Module):
    """It has what transformers' models have: a default that is set at the first call, LayerDrop, and a hook."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 8).requires_grad_(False), nn.Linear(8, 3)
        self.embedding.register_forward_hook(lambda module, _, y: y.requires_grad_(True))
        self.problem, self.layerdrop = None, 0.0

    def forward(self, tokens):
        if self.problem is None:
            self.problem = "tagging"
        x = self.embedding(tokens)[:, None]
        if not torch.rand([]) < self.layerdrop:
            x = x + F.scaled_dot_product_attention(x, x, x, (tokens > 0)[:, None, None])
        return self.head(x[:, 0]).mT


def tokens(rows, length):
    ids = torch.randint(1, 20, (rows, length))
    ids[0, -1] = 0
    return ids, torch.randint(3, (rows, length)).where(ids > 0, -100)


def test_one_program_serves_every_padded_batch(builds):
    twins = Twins("cpu", Tagger())
    for shape in (4, 4), (4, 9), (3, 2), (2, 70), (4, 4):
        twins.train(1, lambda: tokens(*shape))
    twins.check()
    assert len(builds) == 1
    twins.train(1, lambda: tokens(1, 5))


def test_layerdrop_that_may_drop_is_refused_at_its_line():
    twins = Twins("cpu", Tagger())
    twins.model.layerdrop = 0.5
    with pytest.raises(kiln.UnsupportedError, match=r"values of a tensor \(at .*test_fine_tuning\.py:\d+\)"):
        twins.step(*tokens(2, 3))


def test_a_gradient_that_reaches_no_parameter_is_refused():
    with pytest.raises(kiln.InputError, match="none of the optimiser's parameters"):
        train_step(Tagger(), F.cross_entropy, adam(Tagger()))(*tokens(2, 3))


def test_an_unsupported_operator_is_named_with_its_line():
    line, model = sys._getframe().f_lineno + 1, nn.Linear(5, 3)
    step = train_step(model, lambda y, _: torch.linalg.matrix_exp(y[:3]).sum(), adam(model))
    with pytest.raises(kiln.UnsupportedError, match=rf"matrix_exp.*\(in 'loss.*at {re.escape(__file__)}:{line}\b"):
        step(*batch())


def test_the_users_line_comes_before_a_librarys():
    frames = [("main.py", 1), ("main.py", 7), (nn.__file__, 2), (pytest.__file__, 3), (F.__file__, 4)]
    assert users_line(frames) == f"main.py:7, which calls {pytest.__file__}:3"
    assert users_line(frames[2:]) == f"{pytest.__file__}:3"


def with_frozen_layer():
    wide = nn.Linear(128, 128).requires_grad_(False)
    return nn.Sequential(nn.Linear(5, 128), nn.Tanh(), wide, nn.Tanh(), nn.Linear(128, 3))


def takes_frozen_weight(program):
    return "2.weight" in [port.name for port in program.inputs]


def test_a_frozen_weight_is_a_constant_until_it_changes(builds):
    twins = Twins("cpu", with_frozen_layer())
    twins.train(2)
    twins.model.load_state_dict(copy.deepcopy(twins.model.state_dict()))
    twins.model[2].weight = copy.deepcopy(twins.model[2].weight)
    twins.train()
    assert list(map(takes_frozen_weight, builds)) == [False]
    for row in range(3):
        for model in twins.models:
            model[2].weight.data[row, 7] += 5
        twins.train()
    twins.check()
    assert list(map(takes_frozen_weight, builds)) == [False, True]


def test_freezing_can_be_turned_off(builds):
    twins = Twins("cpu", with_frozen_layer())
    twins.step = train_step(twins.model, F.cross_entropy, twins.optimizer, freeze=False)
    twins.train(2)
    assert list(map(takes_frozen_weight, builds)) == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which memory is a private mapping")
def test_weights_that_safetensors_has_mapped_stay_on_the_device(tmp_path):
    twins, path = Twins("opencl"), tmp_path / "model.safetensors"
    save_file(twins.model.state_dict(), path)
    saved = path.read_bytes()
    twins.model.load_state_dict(load_file(path), assign=True)
    twins.optimizers = twins.plain_optimizer, twins.optimizer = twins.plain_optimizer, adam(twins.model)
    twins.step = train_step(twins.model, F.cross_entropy, twins.optimizer, "opencl")
    twins.train(2)
    assert all(map(proxies.is_proxy, twins.model.parameters()))
    twins.check()
    assert path.read_bytes() == saved


class Stack(nn.Module):
    def __init__(self, is_checkpointed, depth=4):
        super().__init__()
        layers = (
            nn.Sequential(nn.Linear(5, 64), nn.GELU(), nn.Dropout(0.25), nn.Linear(64, 5), nn.LayerNorm(5))
            for _ in range(depth)
        )
        self.layers, self.is_checkpointed, self.last = nn.ModuleList(layers), is_checkpointed, None

    def block(self, x, *, number):
        self.last = number
        return x + self.layers[number](x), None

    def forward(self, x):
        for number in range(len(self.layers)):
            settings = {"number": number, "use_reentrant": False}
            x, _ = checkpoint(self.block, x, **settings) if self.is_checkpointed else self.block(x, number=number)
        return x


def test_checkpoints_save_memory_and_draw_the_same_masks(builds):
    data, results, arenas = batch(256), [], []
    for is_checkpointed in (False, True):
        torch.manual_seed(1)
        model = Stack(is_checkpointed)
        step = train_step(model, F.cross_entropy, optim.SGD(model.parameters(), 0.5))
        results.append(([step(*data) for _ in range(3)], model.state_dict(), model.last))
        arenas.append(builds[-1].specializer.executable.runner.nbytes)
    assert_near(*results)
    assert arenas[1] < 0.5 * arenas[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("ocl", marks=pytest.mark.extended)])
def test_autocast_multiplies_in_bf16(device):
    model = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
    twins = Twins(device, model, lambda model: optim.SGD(model.parameters(), 0.5))
    twins.step = train_step(twins.model, F.cross_entropy, twins.optimizer, max_grad_norm=100)
    for _ in range(4):
        inputs, targets = batch(32)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            expected = plain_step(twins.plain, twins.plain_optimizer, inputs, targets)
        with torch.autocast(device, torch.bfloat16):
            assert twins.step(inputs, targets).item() == pytest.approx(expected.item(), rel=1e-2)
    products = [x for x in twins.step._bound.program.joint.module.graph.nodes if "mm." in str(x.target)]
    assert [x.meta["val"].dtype for x in products] == [torch.bfloat16] * 8
    torch.testing.assert_close(
        twins.model.state_dict(), twins.plain.state_dict(), atol=1e-2, rtol=0, check_device=False
    )


def test_a_model_in_bf16_trains_as_in_eager():
    model = nn.Sequential(nn.Linear(5, 32), nn.LayerNorm(32), nn.Linear(32, 3)).bfloat16()
    twins = Twins("cpu", model, lambda model: optim.SGD(model.parameters(), 0.5))
    twins.step = train_step(twins.model, F.cross_entropy, twins.optimizer, max_grad_norm=100)
    inputs, targets = batch(32)
    expected = plain_step(twins.plain, twins.plain_optimizer, inputs.bfloat16(), targets)
    torch.testing.assert_close(twins.step(inputs.bfloat16(), targets), expected)
    torch.testing.assert_close(twins.model.state_dict(), twins.plain.state_dict(), atol=4e-3, rtol=1e-2)

import gc
import subprocess
import sys
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tensorkiln as kiln


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3))

    def forward(self, tokens, extras, scale=2):
        y = self.layers(tokens) * scale + extras["shift"]
        return {"y": y, "bounds": Pair(y.min(), y.max()), "nothing": None, "rows": tokens.shape[0]}


@pytest.fixture(scope="module")
def structured():
    module = Structured()
    examples = {"tokens": torch.tensor([1, 2]), "extras": {"shift": torch.ones(2, 1)}, "scale": 3}
    rows = Dim("rows", max=100)
    dynamic = {"tokens": {0: rows}, "extras": {"shift": {0: rows}}, "scale": None}
    return module, kiln.compile(module, example_inputs=examples, dynamic_shapes=dynamic)


@pytest.mark.parametrize("rows", [1, 7])
def test_calls_have_the_structure_of_the_module(structured, rows):
    module, model = structured
    tokens, extras = torch.arange(rows), {"shift": torch.randn(rows, 1)}
    results = model(tokens, scale=3, extras=extras)
    assert_close(results, module(tokens, extras, 3))
    assert type(results["bounds"]) is Pair
    assert isinstance(model(tokens.numpy(), {"shift": extras["shift"].numpy()}, 3)["y"], np.ndarray)
    assert [port.name for port in model.outputs] == ["y", "bounds.low", "bounds.high", "rows"]


@pytest.mark.parametrize(
    ("tokens", "rows", "rest", "message"),
    [
        ([1, 2], 2, [4], "'scale' is 4, but the module was compiled for 3"),
        ([1, 2], 2, [], "missing a required argument: 'scale'"),
        ([1, 2], 3, [3], "extras.shift"),
        ([1] * 101, 101, [3], "up to 100"),
        ([1, 10], 2, [3], "'layers.0' got the index 10"),
        ([1, -1], 2, [3], "'layers.0' got the index"),
        ([1.0, 2.0], 2, [3], "'tokens' has type float32"),
    ],
)
def test_bad_calls(structured, tokens, rows, rest, message):
    with pytest.raises(kiln.InputError, match=message):
        structured[1](torch.tensor(tokens), {"shift": torch.ones(rows, 1)}, *rest)


def test_an_artifact_runs_without_pytorch(structured, tmp_path):
    module, model = structured
    model.save(tmp_path / "model.kiln")
    script = """if True:
        import sys, tensorkiln
        outputs = tensorkiln.load(sys.argv[1]).run({"tokens": [5], "extras.shift": [[1.0]]})
        print(outputs["bounds.high"], "torch" in sys.modules)"""
    high, has_torch = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.kiln"]).split()
    assert float(high) == pytest.approx(module(torch.tensor([5]), {"shift": 1}, 3)["bounds"].high.item(), abs=1e-5)
    assert has_torch == b"False"


@pytest.mark.parametrize("cache", [False, True])
def test_a_model_is_a_snapshot_and_lets_go_of_the_weights(cache):
    module, x = nn.Linear(40, 40), torch.randn(2, 40)
    first, expected = kiln.compile(module, example_inputs=(x,), cache=cache), module(x)
    module.weight[7, 7] += 1
    assert_close(kiln.compile(module, example_inputs=(x,), cache=cache)(x), module(x))
    assert_close(first(x), expected)
    weight = weakref.ref(module.weight)
    del module
    gc.collect()
    assert weight() is None


def test_an_exported_transformer_compiles_once_for_all_sizes():
    module = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    program = torch.export.export(module, (torch.randn(2, 5, 16),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    model = kiln.compile(program)
    for x in torch.randn(1, 1, 16), torch.randn(3, 17, 16):
        assert_close(model(x), module(x))
    dispatches = model.profile({"src": x}, seconds=0.01).dispatches
    assert len(dispatches) <= 8
    assert {"self_attn", "linear1", "norm2"} <= {origin for dispatch in dispatches for origin in dispatch.origins}


def test_a_test_of_sizes_in_python_is_kept_as_a_check():
    module = Function(lambda x: x + 1 if x.shape[0] % 4 == 0 else x - 1)
    model = kiln.compile(module, example_inputs=(torch.ones(8),), dynamic_shapes=({0: Dim.AUTO},))
    assert_close(model(torch.ones(12)), torch.full([12], 2.0))
    with pytest.raises(kiln.InputError, match="exported for sizes"):
        model(torch.ones(6))


def test_a_size_may_be_a_multiple():
    module = Function(lambda x: x.view(-1, 3).sum(1))
    model = kiln.compile(module, example_inputs=(torch.ones(12),), dynamic_shapes=({0: 3 * Dim("third")},))
    assert_close(model(torch.ones(6)), torch.full([2], 3.0))
    with pytest.raises(kiln.InputError):
        model(torch.ones(7))


def test_branches_and_sizes_from_data():
    module = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, lambda y: y * 2, [x])[x.abs() > 1])
    model = kiln.compile(module, example_inputs=(torch.ones(3),))
    for x in torch.tensor([[2, 0.5, 3], [-2, 0, 0], [0, 0, 0]]):
        assert_close(model(x), module(x))


def test_an_input_is_changed_in_place():
    x = torch.ones(3)
    model = kiln.compile(Function(lambda x: x.mul_(2) + 1), example_inputs=(x,))
    assert (model(x).tolist(), x.tolist()) == ([3, 3, 3], [2, 2, 2])


def test_a_trace_names_the_module_at_fault():
    module = nn.Sequential(nn.ReLU(), Function(lambda x: x / x), nn.Tanh())
    model = kiln.compile(module, example_inputs=(torch.ones(3),))
    assert model.trace({"input": -torch.ones(3)}).first_bad.node == "1"


@pytest.mark.parametrize(
    ("module", "examples", "error", "message"),
    [
        (nn.ReLU(), None, kiln.InputError, "needs example_inputs"),
        (nn.BatchNorm1d(3), (torch.ones(2, 3),), kiln.UnsupportedError, "changes its own"),
        (Function(lambda x: x if x.sum() > 0 else -x), (torch.ones(2),), kiln.ModelError, "cannot trace"),
        (
            Function(lambda x: x.int().gcd(x.histogram(2)[0].int())),
            (torch.ones(2),),
            kiln.UnsupportedError,
            "(?s)hist.*gcd",
        ),
        (Function(torch.fft.rfft), (torch.ones(2),), kiln.UnsupportedError, "a complex result"),
    ],
)
def test_refusals(module, examples, error, message):
    with pytest.raises(error, match=message):
        kiln.compile(module, example_inputs=examples)

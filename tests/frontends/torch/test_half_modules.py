"""`precision="fp16"` on PyTorch modules whose activations are beyond its range."""

import pytest
import torch
from torch import nn

import tensorkiln as kiln

QUIET = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
LOUD = 1e6 * QUIET


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 80), nn.ReLU(), nn.Linear(80, 72), nn.LayerNorm(72), nn.Linear(72, 64)).eval()


def assert_right(result, x):
    torch.testing.assert_close(result, network()(x), rtol=0, atol=3e-3)


def test_the_examples_find_what_overflows():
    with pytest.warns(RuntimeWarning, match="kept in fp32"):
        model = kiln.compile(network(), precision="fp16", example_inputs=(LOUD,), cache=False)
    assert_right(model(LOUD), LOUD)


def test_a_run_finds_it_though_the_caller_has_let_go_of_the_module():
    model = kiln.compile(network(), precision="fp16", example_inputs=(QUIET,), cache=False)
    with pytest.warns(RuntimeWarning, match="kept in fp32"):
        assert_right(model(LOUD), LOUD)


def test_weights_that_have_changed_since_are_not_taken_up():
    module = network()
    model = kiln.compile(module, precision="fp16", example_inputs=(QUIET,), cache=False)
    nn.init.zeros_(module[0].weight)
    with pytest.raises(kiln.InputError, match=r"(?s)as fp16.*the module has changed"):
        model(LOUD)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_under_torch_compile(freeze):
    compiled = torch.compile(
        network(), backend="tensorkiln", options={"precision": "fp16", "freeze": freeze, "cache": False}
    )
    assert_right(compiled(QUIET), QUIET)
    with pytest.warns(RuntimeWarning, match="kept in fp32"):
        assert_right(compiled(LOUD), LOUD)

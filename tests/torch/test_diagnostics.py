"""The profiler and the tracer, on a whole step, under torch.compile and on "ocl"."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorkiln as kiln
import tensorkiln.torch
from tests.torch.twins import Twins, assert_near, batch, plain_step


class Root(nn.Module):
    """Its gradient at 0 is infinite, and below 0 it is NaN itself."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(1.0))

    def forward(self, x):
        return (x.relu() + self.shift).sqrt()


def named_net():
    return nn.Sequential(OrderedDict(stem=nn.Linear(5, 6), root=Root(), head=nn.Linear(6, 3)))


def stepper(way):
    twins = Twins("ocl" if way == "ocl" else "cpu", named_net())
    if way == "ocl":
        return twins, lambda x, y: plain_step(twins.model, twins.optimizer, x.to("ocl"), y.to("ocl"))
    compiled = torch.compile(twins.model, backend="tensorkiln")
    return twins, twins.step if way == "step" else partial(plain_step, compiled, twins.optimizer)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_step_is_profiled_and_traced_without_training(device):
    twins, given = Twins(device), batch()
    twins.train()
    profile = twins.step.profile(*given, seconds=0)
    assert {"0", "0 (backward)", "3", "3 (backward)", "loss"} <= {each.name for each in profile.dispatches}
    assert (profile.device is not None) == (device == "opencl")

    trace = twins.step.trace(*given, keep=["3.weight.grad"])
    assert trace.first_bad is None
    twins.check()
    (expected,) = torch.autograd.grad(F.cross_entropy(twins.plain(given[0]), given[1]), twins.plain[3].weight)
    assert_near(torch.from_numpy(trace.tensors["3.weight.grad"]), expected)


@pytest.mark.parametrize(("shift", "node"), [(-1.0, "root"), (0.0, "root (backward)")])
def test_the_trace_of_a_step_names_the_module_and_the_pass(shift, node):
    twins = Twins("cpu", named_net())
    twins.model.root.shift.fill_(shift)
    twins.model.root.forward = lambda x: (x * (x > 0) + twins.model.root.shift).sqrt()
    assert twins.step.trace(*batch()).first_bad.node == node


@pytest.mark.parametrize("way", ["step", "compiled", pytest.param("ocl", marks=pytest.mark.large)])
def test_a_block_is_profiled(way):
    _, step = stepper(way)
    for _ in range(2):
        step(*batch())
    with tensorkiln.torch.profile() as profile:
        for _ in range(3):
            step(*batch())
        with pytest.raises(kiln.InputError, match="once its `with` block has ended"):
            profile.summary()
    stem = [each for each in profile.dispatches if each.name.startswith("stem") and "matmul" in each.kind]
    assert [each.calls for each in stem] == [3, 3]
    assert stem[0].flops == 3 * 2 * 8 * 5 * 6
    assert "head" in profile.summary(rows=100)
    assert "compiling" not in {each.kind for each in profile.findings}
    if way == "ocl":
        assert {"stem", "stem (backward)", "Adam.step"} <= {each.name for each in profile.dispatches}
        assert profile.device.upload_bytes >= 3 * (8 * 5 * 4 + 8 * 8)
        (advice,) = (each for each in profile.findings if each.kind == "too small for the device")
        assert "train_step" in advice.remedy


def test_an_empty_block_says_so():
    with tensorkiln.torch.profile() as profile:
        torch.ones(3).sum()
    with pytest.raises(kiln.InputError, match="ran nothing through Tensorkiln"):
        profile.summary()


@pytest.mark.parametrize("way", ["step", "compiled", "ocl"])
def test_a_block_is_traced(way):
    twins, step = stepper(way)
    with tensorkiln.torch.trace() as trace:
        step(*batch())
    assert trace.dispatches
    assert trace.first_bad is None
    twins.model.root.shift.fill_(-1)
    with tensorkiln.torch.trace() as trace:
        assert step(*batch()).isnan()
    assert (trace.first_bad.node, trace.first_bad.kind) == ("root", "nan")
    assert "'root'" in trace.first_bad.message


def test_a_mask_on_ocl_is_no_fault():
    scores, hidden = torch.randn(4, 4).to("ocl"), torch.ones(4, 4).triu(1).bool().to("ocl")
    with tensorkiln.torch.trace() as trace:
        (scores.masked_fill(hidden, -torch.inf) * 2).softmax(1)
    assert trace.first_bad is None

"""The first use of operators on "ocl": the backlog, the common build, the cache and the choice of kernels."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tensorkiln as kiln
import tensorkiln.torch
from tensorkiln import pipeline
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.opencl.programs import ProgramCache
from tensorkiln.targets.gpus import intel_target
from tensorkiln.torch.eager import backlog, operators
from tensorkiln.torch.eager.operators import EagerOperator
from tests.torch.twins import assert_near

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def started():
    torch.ocl.init()
    torch.ocl.synchronize()


def test_new_operators_wait_and_are_built_as_one_program(monkeypatch):
    built, from_source = [], ProgramCache.from_source
    monkeypatch.setattr(ProgramCache, "from_source", lambda *given: built.append(1) or from_source(*given))
    x = torch.rand(6)
    y = x.to("ocl").atanh().cosh().acosh().asinh()
    assert (len(backlog.waiting), y.shape, built) == (4, x.shape, [])
    assert_near(y, x.atanh().cosh().acosh().asinh())
    assert (len(backlog.waiting), len(built)) == (0, 1)
    assert y.asinh() is not None
    assert not backlog.waiting


def test_what_waits_sees_its_tensors_as_they_were():
    def run(device):
        torch.manual_seed(0)
        x, number, host = torch.randn(2, 3).to(device), torch.tensor(2.0), torch.randn(2, 3)
        y = EagerOperator(aten.mul.Tensor)(x, number) if device == "ocl" else x * number
        assert device == "cpu" or backlog.waiting
        number.zero_()
        uploaded = host.to(device, copy=True)
        host.zero_()
        x.t_().fill_(1)
        y[1] = uploaded[0]
        grown = torch.mul(y, number + 3, out=torch.empty(0, device=device))
        return x, y, uploaded, grown

    assert_near(run("ocl"), run("cpu"))


def test_a_bad_index_is_reported_by_its_own_call():
    x = torch.ones(3, device="ocl")
    with pytest.raises(kiln.InputError, match="index"):
        EagerOperator(aten.index_select.default)(x, 0, torch.tensor([0, 3]).to("ocl"))


def test_an_error_in_the_backlog_says_where_it_is_from_and_the_rest_goes_on():
    done = []
    backlog.defer(lambda: 1 / 0)
    backlog.submit(done.append, 1)
    with pytest.raises(ZeroDivisionError, match="earlier operator"):
        torch.ocl.synchronize()
    torch.ocl.synchronize()
    assert done == [1]


def test_a_later_process_traces_nothing(monkeypatch):
    """A new `EagerOperator` knows only what is on disk."""
    EagerOperator(aten.cat.default)([torch.ones(2, 3, device="ocl"), torch.ones(4, 3, device="ocl")])
    monkeypatch.delattr(operators, "trace")
    parts = [torch.randn(5, 2), torch.randn(3, 2)]
    assert_near(EagerOperator(aten.cat.default)([each.to("ocl") for each in parts]), torch.cat(parts))


@pytest.mark.parametrize("layer", ["linear", "mm", "conv", "attention"])
def test_layers_in_fp16_reach_the_matrix_unit(layer, monkeypatch):
    class TracedError(Exception):
        pass

    def stop_after(call, shapes):
        raise TracedError(trace(call, shapes)[0])

    def half(*shape):
        return torch.empty(shape, dtype=torch.float16, device="ocl")

    calls = {
        "linear": lambda: F.linear(half(2, 1024, 320), half(640, 320), half(640)),
        "mm": lambda: half(1000, 640) @ half(320, 640).t(),
        "conv": lambda: F.conv2d(half(2, 64, 32, 32), half(128, 64, 3, 3), half(128), padding=1),
        "attention": lambda: F.scaled_dot_product_attention(*[half(2, 1024, 8, 64).transpose(1, 2)] * 3),
    }
    trace = operators.trace
    monkeypatch.setattr(operators, "trace", stop_after)
    with pytest.raises(TracedError) as caught:
        calls[layer]()
    options = replace(CompileOptions(), targets=(intel_target("opencl:dg2"),))
    text = pipeline.stage_text(caught.value.args[0], options, "opencl")
    assert "matrix_mad" in text
    assert f"// kiln_{'matmul' if layer in ('linear', 'mm') else layer}_0" in text

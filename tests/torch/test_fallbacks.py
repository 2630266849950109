"""Whatever we cannot do under `torch.compile`, PyTorch does, with one warning."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensorkiln import ops, pipeline
from tensorkiln.frontends.torch import saved_tensors
from tensorkiln.torch import FallbackWarning


def fallbacks(function, *inputs, dynamic=None, **options):
    """The warnings from two calls, whose results are checked."""
    fast = torch.compile(function, backend="tensorkiln", fullgraph=True, dynamic=dynamic, options=options)
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as caught:
        for _ in range(2):
            assert_close(fast(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)
    return [str(warning.message) for warning in caught if warning.category is FallbackWarning]


def broken(*arguments, **named):
    raise KeyError("broken")


def test_a_missing_operator():
    def function(x):
        y = torch.gcd((x * 2).t()[1:], x[0, 0])
        return torch.gcd(y + 1, y * y - 1) * x.sum()

    [warning] = fallbacks(function, torch.randint(50, (3, 4)), dynamic=True)
    assert warning.startswith("aten.gcd.default (in 'gcd') is not supported")


def test_a_converter_that_fails(monkeypatch):
    monkeypatch.setattr(ops, "softmax", broken)
    [warning] = fallbacks(lambda x: x.sin().softmax(0) + 1, torch.randn(3))
    assert "aten._softmax.default" in warning
    assert "KeyError: 'broken'" in warning


@pytest.mark.parametrize("freeze", [False, True])
def test_a_compiler_that_fails(monkeypatch, freeze):
    monkeypatch.setattr(pipeline.Compilation, "optimize", broken)
    with torch.no_grad():
        [warning] = fallbacks(nn.Linear(3, 2), torch.randn(3), freeze=freeze, cache=False)
    assert warning.startswith("A whole graph cannot be compiled (KeyError")


def test_tracing_that_fails(monkeypatch):
    monkeypatch.setattr(saved_tensors, "partition", broken)
    [warning] = fallbacks(nn.Linear(3, 2), torch.randn(3))
    assert warning.startswith("A whole graph cannot be traced (KeyError")


def test_the_warning_can_be_an_error():
    with warnings.catch_warnings(action="error", category=FallbackWarning), pytest.raises(Exception, match="gcd"):
        torch.compile(lambda x: x.gcd(x + 2), backend="tensorkiln")(torch.arange(3))


def test_a_loop_and_an_operator_that_writes_to_its_argument():
    @torch.library.custom_op("test_fallbacks::double", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        double(y := x.exp())
        return torch.while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (y,))[0] - 1

    assert len(fallbacks(function, torch.randn(3))) == 2


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (torch.linalg.det, (65, 65), "faster in LAPACK"),
        (torch.linalg.svdvals, (9, 9), "faster in LAPACK"),
        (lambda x: tuple(torch.linalg.eigh(x)), (3, 3), "signs are LAPACK's choice"),
        (lambda x: torch.fft.rfft(x).abs(), (40, 400), "faster in PyTorch"),
    ],
)
def test_what_libraries_do_better_stays_with_them(function, shape, reason):
    [warning] = fallbacks(lambda x: function(x / 8), torch.randn(shape))
    assert reason in warning

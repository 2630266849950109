"""Tensors whose memory does not hold their values: a negation is pending, or there is no memory."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorkiln as kiln
from tests.frontends.onnx.spelling import build, parse

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")


def negated(values):
    """The same values, over memory that holds their opposites."""
    return (-values)._neg_view()


def imaginary(values):
    """Likewise, with gaps, as public functions make it."""
    return torch.complex(values, -values).conj().imag


def zeros(values):
    return torch._efficientzerotensor(values.shape, dtype=values.dtype)


LAZY = pytest.mark.parametrize("lazy", [negated, imaginary, zeros])


@pytest.fixture(scope="module")
def doubling():
    return build(parse("(float[n] x) => (float[n] y) { y = Add(x, x) }"))


@LAZY
def test_as_an_input_of_any_model(doubling, lazy):
    x = lazy(torch.arange(1.0, 100))
    expected = [2 * each for each in x.clone().tolist()]
    assert doubling(x).tolist() == expected
    assert doubling(doubling.to_device(x)).tolist() == expected
    assert doubling.stream({}).run({"x": x})["y"].tolist() == expected


class Wrapper(torch.Tensor):
    __torch_dispatch__ = classmethod(lambda cls, function, types, args, kwargs=None: args[0])


def test_what_has_no_plain_values_is_refused(doubling):
    x, hidden = np.ones(2, np.float32), np.ma.array(np.ones(2, np.float32), mask=[True, False])
    with pytest.raises(kiln.InputError, match="cannot be read as an array"):
        doubling(torch.Tensor._make_wrapper_subclass(Wrapper, [2]))
    with pytest.raises(kiln.InputError, match="masked"):
        doubling(hidden)
    for out, message in [(hidden, "masked"), (torch.ones(1).expand(2).numpy(), "broadcast"), (torch.ones(2), "NumPy")]:
        with pytest.raises(kiln.InputError, match=message):
            doubling.run({"x": x}, out={"y": out})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_as_a_modules_example_input_and_weight(dtype):
    layer, x = nn.Linear(3, 2, dtype=dtype), torch.randn(4, 3, dtype=dtype)
    memory = layer.weight.detach()
    for weight in (memory, memory._neg_view()):
        layer.weight = nn.Parameter(weight)
        model = kiln.compile(layer, example_inputs=(negated(x),))
        for each in (x, negated(x), zeros(x)):
            assert_close(model(each), layer(each))


class Accumulating(nn.Module):
    def forward(self, total, x):
        return total.add_(x) * x


def test_as_an_input_that_changes():
    total, x = negated(torch.ones(3)), torch.full([3], 2.0)
    model = kiln.compile(Accumulating(), example_inputs=(torch.ones(3), x))
    assert model(total, x).tolist() == [6] * 3
    assert total.tolist() == [3] * 3
    with pytest.raises(kiln.InputError, match="'x' shares its memory"):
        model(x, x)
    with pytest.raises(kiln.InputError, match="Give a tensor or an array"):
        model(model.to_device(total), x)


@LAZY
@pytest.mark.parametrize("freeze", [False, True])
def test_under_torch_compile(lazy, freeze):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    fast = torch.compile(lambda x: (layer(x), x.t()[1:] + 1), backend="tensorkiln", options={"freeze": freeze})
    for each in (x, lazy(x)):
        assert_close(fast(each), (layer(each), each.t()[1:] + 1))
    layer.weight = nn.Parameter(lazy(layer.weight))
    assert_close(fast(x)[0], layer(x))


@LAZY
def test_as_a_gradient(lazy):
    x, gradient = torch.randn(5, requires_grad=True), lazy(torch.randn(5))
    with torch.enable_grad():
        torch.compile(lambda x: x.exp(), backend="tensorkiln")(x).backward(gradient)
    assert_close(x.grad, x.exp() * gradient.clone())

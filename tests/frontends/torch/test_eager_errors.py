"""What eager PyTorch refuses is refused, with the same kind of exception, and what it takes still gives its values."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.testing import assert_close

import tensorkiln as kiln
from tensorkiln.ops.data_checks import Asserted

WHOLE, ROW, TABLE = tensor([7, -7]), tensor([0.25, 0.5]), torch.arange(6.0).reshape(3, 2)
DIVISORS, ZERO = tensor([2, 3]), tensor([2, 0])
FIRST, BEFORE = tensor([0]), tensor([-1])


def asserting(x):
    torch._assert_async(x.min() > 0)
    return x + 1


#: A function, an argument that it takes, and those that it refuses.
CASES = {
    "floor_divide": (lambda b: WHOLE.to(b.device) // b, DIVISORS, ZERO),
    "truncate": (lambda b: torch.div(b + 5, b, rounding_mode="trunc"), DIVISORS, ZERO),
    "remainder": (lambda b: 7 % b, DIVISORS, ZERO),
    "fmod": (lambda b: torch.fmod(b + 5, b), DIVISORS, ZERO),
    "bce input": (lambda x: F.binary_cross_entropy(x, x.new_ones(2), x), ROW, ROW * 3, -ROW, ROW * math.nan),
    "bce target": (lambda y: F.binary_cross_entropy(y.sigmoid(), y, reduction="none"), ROW * 2, ROW * 3),
    "class": (lambda y: F.cross_entropy(TABLE[:1].to(y.device), y), FIRST, BEFORE, FIRST + 2),
    "embedding": (lambda i: F.embedding(i, TABLE.to(i.device)), FIRST, BEFORE, FIRST + 3),
    "gather": (lambda i: (i + 1).gather(0, i), FIRST, BEFORE),
    "index_add": (lambda i: ROW.to(i.device).index_add(0, i, i + 1.0), FIRST, BEFORE, FIRST + 2),
    "index_copy": (lambda i: ROW.to(i.device).clone().index_copy_(0, i, i + 1.0), FIRST, BEFORE),
    "unpool": (lambda i: F.max_unpool1d(i.view(1, 2, 1) + 1.0, i.view(1, 2, 1), 2), ZERO // 2, ZERO, -ZERO // 2),
    "one_hot": (lambda i: F.one_hot(i, 2), FIRST, BEFORE, FIRST + 2),
    "bernoulli": (torch.bernoulli, tensor([0.0, 1.0]), ROW * 3),
    "assertion": (asserting, ROW, -ROW),
    "offsets": (lambda o: F.embedding_bag(tensor([0, 1, 2]), TABLE, o), tensor([0, 1, 1]), tensor([1, 1, 2])),
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def by_torch_compile(function, example):
    return torch.compile(Function(function), backend="tensorkiln", fullgraph=True)


def by_kiln_compile(function, example):
    return kiln.compile(Function(function), example_inputs=(example,))


def on_ocl(function, example):
    import tensorkiln.torch.ocl  # noqa: F401

    return lambda x: function(x.to("ocl")).cpu()


WAYS = pytest.mark.parametrize("way", [by_torch_compile, by_kiln_compile, on_ocl])


@WAYS
@pytest.mark.parametrize("name", CASES)
def test_bad_values(name, way):
    if (name, way) == ("offsets", on_ocl):
        pytest.skip("'ocl' has no embedding bags")
    function, good, *bad = CASES[name]
    compiled = way(function, good)
    for x in bad:
        with pytest.raises((RuntimeError, IndexError)) as eager:
            function(x)
        with pytest.raises(eager.type):
            compiled(x)
    assert_close(compiled(good), function(good))


@WAYS
@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: x // 0, WHOLE, "by zero"),
        (lambda x: x**-1, WHOLE, "negative power"),
        (lambda x: x.masked_fill(x > 0, 1).masked_fill(x > 0, -1e9), ROW.half(), "overflow"),
        (lambda x: F.pad(x, (1, 1), value=300), WHOLE.to(torch.int8), "overflow"),
        (lambda x: x.index_add(0, x[0, :1].long(), x[:1, :1]), TABLE, "must match"),
        (lambda x: x[x > 9].max(), ROW, r"no elements|numel\(\) == 0"),
    ],
)
def test_calls_that_no_values_could_mend(function, x, message, way):
    with pytest.raises(RuntimeError):
        function(x)
    with pytest.raises((RuntimeError, kiln.ModelError), match=message):
        way(function, x)(x)


def test_a_divisor_that_is_known_costs_no_check():
    module = Function(lambda x: x // 3 + x % x.shape[0] + x // DIVISORS.sum())
    model = kiln.compile(module, example_inputs=(torch.arange(5),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for length in (0, 9):
        assert_close(model(torch.arange(length)), module(torch.arange(length)))
    graph = model.specializer.source().read(model.specializer.options).network.graph
    assert not any(isinstance(node.operator, Asserted) for node in graph.nodes)


def test_checks_hold_where_gradients_are_recorded():
    def loss(x, indices):
        return F.binary_cross_entropy(x.index_add(0, indices, x[:1]), torch.ones(2), reduction="sum")

    x, fast = ROW.clone().requires_grad_(), torch.compile(loss, backend="tensorkiln", fullgraph=True)
    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(each(x, FIRST), x) for each in (fast, loss)))
        with pytest.raises(IndexError):
            fast(x, BEFORE)
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            fast(x * 3, FIRST)

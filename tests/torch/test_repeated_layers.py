"""A program stalls once for compiling, and not for each layer or each length."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tensorkiln.torch import repeated_layers

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def templates(monkeypatch):
    made, trace = [], repeated_layers._trace
    monkeypatch.setattr(repeated_layers, "_trace", lambda *given: made.append(trace(*given)) or made[-1])
    return made


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, x, past):
        queries, keys, values = self.project(self.norm(x))[:, None].chunk(3, -1)
        keys = torch.cat([torch.tensor([]) if past is None else past, keys], 2)
        return x + F.scaled_dot_product_attention(queries, keys, keys)[:, 0] * values[:, 0], keys


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(10, 8), nn.ModuleList(Block() for _ in range(3))

    def forward(self, tokens, cache=(None,) * 3):
        x, updated = self.embed(tokens), []
        for layer, past in zip(self.layers, cache, strict=True):
            x, keys = layer(x, past)
            updated.append(keys)
        return x[:, -1], updated


def test_a_decoder_compiles_its_prompt_and_its_step_once(builds, templates):
    fast = torch.compile(decoder := Decoder(), backend="tensorkiln", fullgraph=True)
    for length in 4, 7:
        arguments = [torch.randint(10, (1, length))]
        for _ in range(3):
            assert_close(result := fast(*arguments), decoder(*arguments))
            arguments = torch.randint(10, (1, 1)), result[1]
    assert (len(builds), len(templates), all(templates)) == (2, 2, True)
    uneven = [keys[:, :, number:].clone() for number, keys in enumerate(result[1])]
    assert_close(fast(arguments[0], uneven), decoder(arguments[0], uneven))


@pytest.mark.parametrize(("backend", "dynamic"), [("tensorkiln", False), (lambda module, _: module, None)])
def test_lengths_stay_fixed_if_asked_and_for_other_back_ends(backend, dynamic):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    fast = torch.compile(lambda tokens: tokens + 1, backend=backend, dynamic=dynamic)
    for length in 4, 7:
        assert fast(torch.zeros(1, length, dtype=torch.int64)).sum() == length
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 2


class Steps(nn.Module):
    def __init__(self, begin=lambda x: x, end=lambda x, y: y, scale=0.5):
        super().__init__()
        self.linear, self.begin, self.end, self.scale = nn.Linear(4, 4), begin, end, scale

    def forward(self, x):
        y = self.linear(self.begin(x)).sin().add(1).sqrt().mul(self.scale).cos().neg().tanh()
        return self.end(x, y.contiguous())


def check(*layers, around=lambda network: network):
    function, x = around(nn.Sequential(*layers)), torch.randn(3, 4)
    ours, theirs = x.clone(), x.clone()
    assert_close(
        torch.compile(function, backend="tensorkiln", fullgraph=True)(ours), function(theirs), atol=1e-2, rtol=0
    )
    assert_close(ours, theirs)


def test_layers_that_differ_in_a_number_are_kept_apart(templates):
    check(*(Steps(scale=scale) for scale in (0.5, 2, 0.5, 2, 3)))
    assert len(templates) == 2


def test_a_layer_may_write_to_its_input(templates):
    check(*(Steps(begin=lambda x: x.mul_(2)) for _ in range(2)))
    assert [template.written for template in templates] == [[0]]


def test_a_layer_that_gives_back_its_input_is_traced_as_usual(templates):
    check(*(Steps(end=lambda x, y: x.add_(y).view(3, 4)) for _ in range(2)))
    assert templates == [None]


def test_a_write_reaches_an_operand_that_shares_its_memory():
    class Shifted(Steps):
        def forward(self, x, alias):
            return super().forward(x.add_(1)) + alias

    def around(network):
        return lambda x: [layer(x, x[0]) for layer in network]

    check(Shifted(), Shifted(), around=around)


def test_autocast_is_heeded(templates):
    def around(network):
        def function(x):
            with torch.autocast("cpu"):
                narrow = network[0](x)
            return narrow, network[1](x)

        return function

    check(Steps(), Steps(), around=around)
    assert len(templates) == 2


def test_errors_name_each_layer():
    class Lookup(Steps):
        def forward(self, x):
            return super().forward(x).index_select(1, self.order)

    network = nn.Sequential(*(Lookup() for _ in range(3)))
    for layer, last in zip(network, (3, 4, 3), strict=True):
        layer.register_buffer("order", torch.tensor([0, 1, 2, last]))
    with pytest.raises(IndexError, match=r"network\.1"):
        torch.compile(lambda x: network(x) + 1, backend="tensorkiln")(torch.randn(3, 4))

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tensorkiln import InputError, pipeline

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="tensorkiln", fullgraph=True, dynamic=dynamic, options=options)


def small_network():
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 4 * 4, 5))
    network[1].running_mean.normal_()
    return network.eval()


@pytest.fixture
def builds(monkeypatch):
    """The networks that go through the compiler."""
    seen, optimize = [], pipeline.Compilation.optimize
    monkeypatch.setattr(pipeline.Compilation, "optimize", lambda *given: seen.append(given[1]) or optimize(*given))
    return seen


def test_live_weights_are_never_stale(builds):
    network, x = small_network(), torch.randn(2, 3, 6, 6)
    fast = compiled(network, cache=False)
    changes = [
        lambda: None,
        lambda: network.load_state_dict(small_network().state_dict()),
        lambda: network.load_state_dict(small_network().state_dict(), assign=True),
        lambda: network[4].weight.data.add_(torch.randn(5, 1) @ torch.randn(1, 128)),
        lambda: setattr(network[0].weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: network[1].running_var.detach().numpy().fill(3),
    ]
    for change in changes:
        change()
        assert_close(fast(x), network(x), atol=1e-4, rtol=1e-4)
    assert len(builds) == 1


def test_each_frozen_module_keeps_its_own_weights():
    first, second, x = small_network(), small_network(), torch.randn(2, 3, 6, 6)
    expected = first(x)
    assert_close(compiled(first, freeze=True)(x), expected)
    assert_close(compiled(second, freeze=True)(x), second(x))
    first[4].weight.zero_()
    first[1].running_mean.zero_()
    assert_close(compiled(first, freeze=True)(x), expected)


def test_freezing_leaves_state_alone(builds):
    class Counter(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("total", torch.zeros(2))
            self.register_buffer("last", torch.zeros(2))

        def forward(self, x):
            self.total.add_(super().forward(x))
            self.last = self.last + 1
            return self.total * self.last

    eager = Counter()
    fast = compiled(copy.deepcopy(eager), freeze=True, cache=False)
    for x in torch.randn(4, 2):
        assert_close(fast(x.clone()), eager(x))
    assert len(builds) <= 2


def test_a_graph_is_found_in_the_cache(builds):
    for _ in range(2):
        torch.compiler.reset()
        assert_close(compiled(lambda x: x.cos() * 17)(torch.zeros(3)), torch.full([3], 17.0))
    assert len(builds) == 1


def test_sizes_and_numbers_vary_without_compiling_again(builds):
    def function(x, offset):
        return torch.cat([x, x[:, :1]], 1).softmax(-1) / x.shape[1] ** 0.5 + offset * torch.tensor([[1.5]]), x.shape[
            0
        ] * 2

    fast = compiled(function, dynamic=True, cache=False)
    for rows, columns, offset in (2, 5, 7), (3, 40, -9), (17, 2, 2**40):
        x = torch.randn(rows, columns)
        assert_close(fast(x, offset), function(x, offset))
    assert len(builds) == 1


def test_a_number_that_is_part_of_a_size_may_be_negative():
    def function(x, amount, lowest, highest):
        return F.pad(x, (2, amount), "replicate") * 2, x.histc(3, lowest, highest)

    fast, x = compiled(function, dynamic=True), torch.randn(2, 3, 5)
    for numbers in (-3, 0, 0), (-2, -4, 4):
        assert_close(fast(x, *numbers), function(x, *numbers))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_of_any_strides_are_read_where_they_lie(dynamic, monkeypatch):
    def function(*tensors):
        return [x * 2 for x in tensors]

    base = torch.randn(4, 6, 8, 10)
    inputs = base.to(memory_format=torch.channels_last), base[1:, :, ::2, 3], torch.randn(7).expand(3, 7), base[:0]
    fast = compiled(function, dynamic)
    assert_close(fast(*inputs), function(*inputs), check_stride=True)
    with torch.profiler.profile() as profile:
        fast(*inputs)
    assert not [event for event in profile.events() if event.name == "aten::copy_"]


def test_a_channels_last_network_gives_channels_last():
    network = small_network()[:3].to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last)
    assert_close(compiled(network)(x), network(x), check_stride=True)


def test_outputs_share_memory_as_they_do_in_eager():
    def function(x):
        y = x + 1
        return y, y[1].unsqueeze(0).expand(2, 4), y.t(), x[:, 1], x.clone(), x * 1, x + 1

    def sharing(tensors):
        addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [(addresses.index(a), x.storage_offset()) for a, x in zip(addresses, tensors, strict=True)]

    x = torch.randn(3, 4)
    results, expected = compiled(function)(x), function(x)
    assert_close(results, expected, check_stride=True)
    assert sharing([x, *results]) == sharing([x, *expected])


def test_changes_in_place_reach_every_alias():
    def function(x, row):
        x[:, 1:3] *= 2
        x.diagonal().add_(1)
        y = x.t().clone()
        y[0].zero_()
        return y + row.sum()

    ours = torch.randn(4, 4)
    theirs = ours.clone()
    assert_close(compiled(function)(ours, ours[2]), function(theirs, theirs[2]))
    assert_close(ours, theirs)


def test_random_numbers_follow_the_seed():
    def function(x):
        return (x + torch.randn_like(x)).exp() * torch.rand(3)

    results = []
    for run in compiled(function), function:
        torch.manual_seed(5)
        results.append(run(torch.ones(2, 3)))
    assert_close(*results)


def test_sizes_may_come_from_data():
    def function(x):
        chosen = x[x > 0]
        return chosen * 2, torch.ones(chosen.shape[0]).sum() + (x > 1).sum().item()

    fast = compiled(function)
    for x in torch.randn(9), -torch.ones(9):
        assert_close(fast(x), function(x))


def test_a_branch_on_data():
    def function(x):
        return torch.cond(x.sum() > 0, torch.exp, torch.neg, [x.double().t()])

    fast = compiled(function)
    for x in torch.rand(2, 3), -torch.rand(2, 3):
        assert_close(fast(x), function(x))


def test_a_graph_of_views_and_checks_alone():
    def function(x):
        torch._assert_async(x[0, 0] > 0, "needs a positive corner")
        return x.t()

    x = torch.ones(2, 3)
    assert compiled(function)(x).data_ptr() == x.data_ptr()
    with pytest.raises(InputError, match="positive corner"):
        compiled(function)(-x)


def test_upsampling_stays_whole(builds):
    def function(x):
        return F.interpolate(x, scale_factor=2), F.interpolate(x, size=(7, 9), mode="bilinear")

    x = torch.randn(2, 3, 4, 5)
    assert_close(compiled(function, dynamic=True, cache=False)(x), function(x))
    assert "gather" not in {node.operator.name for node in builds[0].graph.nodes}


def test_gradients_are_right():
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    eager = nn.Sequential(*layers, nn.LayerNorm(3))
    twin, x = copy.deepcopy(eager), torch.randn(5, 2, 8, 8)
    with torch.enable_grad():
        for network in eager, compiled(twin, freeze=True):
            F.cross_entropy(network(x), torch.tensor([0, 1, 2, 1, 0])).backward()
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in eager.parameters()], atol=1e-4, rtol=1e-4)
    assert_close(twin.state_dict(), eager.state_dict())


def test_bfloat16_crosses():
    x = torch.randn(4, 8).bfloat16()
    assert_close(compiled(lambda x: F.silu(x @ x.t()))(x), F.silu(x @ x.t()))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frozen": True}, "no option 'frozen'"), ({"freeze": 1}, "True or False"), ({"shapes": {}}, "mark_dynamic")],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("int16", 2e-3), ("fp16", 2e-3), ("int8", 5e-2)])
def test_convolutions_of_live_weights_take_every_precision(precision, tolerance):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 24, 5, 2), nn.Conv2d(24, 56, 3), nn.ConvTranspose2d(56, 3, 2, 2)
    module, x = nn.Sequential(*layers), torch.randn(1, 3, 36, 52)
    y, expected = compiled(module, precision=precision)(x), module(x)
    assert (y - expected).norm() <= tolerance * expected.norm()

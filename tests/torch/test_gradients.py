"""Gradients under `torch.compile` against PyTorch's own, which are taken in float64."""

import copy
import warnings

import pytest

from tensorkiln import targets
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.runtime.process import openmp

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

CPUS = [{"target": name} for name in ("x86-64", "avx2", "avx512", "aarch64") if targets.can_run(targets.named(name))]
OPENCL = {"device": "opencl"}


@pytest.fixture(autouse=True)
def fresh_torch():
    from tensorkiln.torch import FallbackWarning

    torch.manual_seed(0)
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


class Call(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def compiled(module, options=None, dynamic=False):
    return torch.compile(module, backend="tensorkiln", options=options, dynamic=dynamic, fullgraph=True)


def outcome(module, inputs, dtype):
    """The results, and the gradients of a weighted sum of them."""
    inputs = [x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in inputs]
    results = torch.utils._pytree.tree_leaves(module(*inputs))
    generator = torch.Generator().manual_seed(1)
    torch.autograd.backward(results, [torch.randn(y.shape, generator=generator).to(y.dtype) for y in results])
    found = {f"result {i}": y.detach() for i, y in enumerate(results)}
    found |= {f"input {i}": x.grad for i, x in enumerate(inputs)}
    found |= {name.removeprefix("_orig_mod."): x.grad for name, x in module.named_parameters()}
    return found | {name.removeprefix("_orig_mod."): x for name, x in module.named_buffers()}


def assert_agree(got, expected, tolerance=1e-5):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        if value is None:
            assert got[name] is None, name
        else:
            assert relative_error(got[name].double(), value) < tolerance, name


def check(module, *inputs, options=None, tolerance=1e-5):
    expected = outcome(copy.deepcopy(module).double(), inputs, torch.float64)
    assert_agree(outcome(compiled(copy.deepcopy(module), options), inputs, torch.float32), expected, tolerance)


def side_by_side(cases):
    """One module of all the layers, since tracing costs less for one graph than for many. And its inputs."""
    layers = [layer if isinstance(layer, nn.Module) else Call(layer) for layer, _ in cases]

    def run(*arguments):
        return [layer(x) for layer, x in zip(arguments[: len(layers)], arguments[len(layers) :], strict=True)]

    return Call(run, *layers), *(torch.randn(x) if isinstance(x, tuple) else x for _, x in cases)


def shaken(norm):
    """With parameters and statistics that are not the neutral ones."""
    for x in (*norm.parameters(), *norm.buffers()):
        if x.is_floating_point():
            x.data.uniform_(0.5, 1.5)
    return norm


def convolutions():
    return [
        (nn.Conv2d(1, 32, 3), (3, 1, 12, 11)),
        (nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 17, 20)),
        (nn.Conv2d(19, 70, 3, padding=1), (2, 19, 6, 7)),
        (nn.Conv2d(16, 24, 3, 2, 1), (2, 16, 9, 8)),
        (nn.Conv2d(16, 24, 1, 2), (2, 16, 7, 8)),
        (nn.Conv2d(20, 20, 3, 2, 1, groups=20), (2, 20, 9, 10)),
    ]


def rare_convolutions():
    return [
        (nn.Conv2d(12, 18, (2, 3), (1, 2), (2, 1), (3, 2), groups=3), (2, 12, 9, 10)),
        (nn.Conv2d(4, 8, 5, padding=2, groups=4), (2, 4, 6, 6)),
        (nn.Conv2d(3, 16, 4, 4), (2, 3, 9, 12)),
        (nn.Conv1d(5, 7, 4, 3, 5), (3, 5, 20)),
        (nn.Conv3d(3, 5, (2, 3, 1), (1, 2, 1), 1), (2, 3, 4, 5, 3)),
        (nn.ConvTranspose2d(6, 8, 3, 2, 1, 1, groups=2), (2, 6, 4, 5)),
        (nn.ConvTranspose1d(4, 3, 3, 1, 1, 2, dilation=3), (2, 4, 6)),
    ]


def deep_convolutions():
    """Enough pixels for Winograd's method, and for sums that are taken in parts."""
    return [
        (nn.Conv2d(64, 64, 3, padding=1), (5, 64, 30, 27)),
        (nn.Conv2d(75, 100, 3, padding=(0, 2)), (2, 75, 18, 13)),
        (nn.Conv2d(2, 8, 3), (9, 2, 60, 70)),
        (nn.Conv2d(32, 32, 3, padding=1, groups=32), (3, 32, 23, 9)),
    ]


def products():
    return [
        (nn.Linear(70, 33), (50, 70)),
        (nn.Linear(300, 10), (3, 300)),
        (nn.Linear(5, 3), (4, 701, 5)),
        (nn.Linear(20, 700), (130, 20)),
        (lambda x: x.mT @ x.flip(0), (2, 40, 21)),
    ]


def pools():
    return [
        (nn.MaxPool2d(2), (2, 20, 7, 8)),
        (nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)), (2, 5, 9, 10)),
        (nn.MaxPool2d((2, 3), (1, 2), 1, (2, 1), ceil_mode=True), (3, 8, 8)),
        (nn.MaxPool3d(2, 1), (1, 2, 3, 4, 3)),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), (2, 18, 8, 7)),
        (nn.AvgPool3d(2, 3), (1, 2, 5, 6, 5)),
        (nn.AdaptiveAvgPool2d((3, 2)), (2, 3, 7, 5)),
        (nn.AdaptiveAvgPool2d(1), (2, 3, 7, 5)),
    ]


def norms():
    return [
        (shaken(nn.BatchNorm2d(20)), (3, 20, 5, 6)),
        (nn.Sequential(nn.Conv2d(3, 40, 1, bias=False), shaken(nn.BatchNorm2d(40)), nn.ReLU()), (3, 3, 19, 17)),
        (shaken(nn.BatchNorm1d(7)), (9, 7)),
        (nn.BatchNorm1d(3, affine=False, track_running_stats=False), (2, 3, 40)),
        (shaken(nn.BatchNorm2d(6)).eval(), (2, 6, 3, 3)),
        (shaken(nn.LayerNorm(24)), (3, 5, 24)),
        (nn.LayerNorm((3, 7), elementwise_affine=False), (3, 7)),
        (shaken(nn.RMSNorm(24, 1e-6)), (5, 24)),
        (shaken(nn.GroupNorm(3, 12)), (2, 12, 4, 5)),
        (shaken(nn.InstanceNorm2d(4, affine=True)), (2, 4, 4, 5)),
    ]


def attentions():
    mask, bias = torch.rand(9, 9) < 0.6, torch.randn(2, 1, 9, 9)
    mask[3] = False
    attend = F.scaled_dot_product_attention
    return [
        (lambda x: attend(*x, is_causal=True), (3, 2, 2, 9, 8)),
        (lambda x: attend(*x, attn_mask=mask, scale=0.2), (3, 2, 2, 9, 8)),
        (lambda x: attend(*x, attn_mask=bias.to(x.dtype)), (3, 2, 2, 9, 8)),
        (lambda x: attend(x[0, :, :, :5], x[1, :, :2], x[2, :, :2], enable_gqa=True), (3, 1, 4, 9, 8)),
    ]


def embeddings():
    tokens = torch.randint(11, (3, 9))
    return [(nn.Embedding(23, 20, padding_idx=2), tokens), (nn.Embedding(11, 3, scale_grad_by_freq=True), tokens.int())]


def losses():
    labels, weights, wanted = torch.tensor([0, 4, -100, 2, 4, 1]), torch.rand(5), torch.rand(6, 5)
    return [
        (lambda x: F.cross_entropy(x, labels), (6, 5)),
        (lambda x: F.cross_entropy(x, labels, weights.to(x.dtype), label_smoothing=0.1), (6, 5)),
        (lambda x: F.cross_entropy(x, labels.view(1, 2, 3), reduction="none"), (1, 5, 2, 3)),
        (lambda x: F.binary_cross_entropy_with_logits(x, wanted.to(x.dtype)), (6, 5)),
        (lambda x: F.binary_cross_entropy(x.sigmoid(), wanted.to(x.dtype)), (6, 5)),
        (lambda x: F.kl_div(x.log_softmax(1), wanted.to(x.dtype), reduction="batchmean"), (6, 5)),
        (lambda x: F.mse_loss(*x) + F.l1_loss(*x) + F.smooth_l1_loss(*x) + F.huber_loss(*x), (2, 6, 5)),
    ]


TUNED = [convolutions, deep_convolutions, products, pools, norms]
OTHERS = [rare_convolutions, attentions, embeddings, losses]


def place_name(value):
    return next(iter(value.values())) if isinstance(value, dict) else None


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.large)


@pytest.mark.parametrize(
    ("cases", "options"),
    [
        *((cases, cpu) for cases in TUNED for cpu in CPUS),
        *((cases, CPUS[-1]) for cases in OTHERS),
        *(slow(cases, cpu) for cases in OTHERS for cpu in CPUS[:-1]),
        *(slow(cases, OPENCL) for cases in TUNED + OTHERS),
    ],
    ids=place_name,
)
def test_backward_kernels(cases, options):
    check(*side_by_side(cases()), options=options)


def small_network():
    layers = nn.Conv2d(2, 16, 3, bias=False), shaken(nn.BatchNorm2d(16)), nn.ReLU6(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Conv2d(16, 8, 3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def test_small_network_on_opencl():
    check(small_network()[:4], torch.randn(3, 2, 9, 8), options=OPENCL)


class ReluClearOfZero(nn.Module):
    """Drops the units that the first call finds near zero, where any rounding can switch a gradient on or off."""

    is_clear = None

    def forward(self, x):
        if self.is_clear is None:
            self.is_clear = x.abs() > 1e-3
        return x.relu_() * self.is_clear


@pytest.mark.parametrize("options", [CPUS[-1], *map(slow, [*CPUS[:-1], OPENCL])], ids=place_name)
@pytest.mark.extended
def test_resnet18(options):
    from benchmarks.resnets import resnet18

    model, x = resnet18(), torch.randn(4, 3, 64, 64)
    for name in [name for name, layer in model.named_modules() if isinstance(layer, nn.ReLU)]:
        model.set_submodule(name, ReluClearOfZero())
    model(x)
    check(model, x, options=options, tolerance=1e-4)


@pytest.mark.parametrize("options", [CPUS[-1], *map(slow, [*CPUS[:-1], OPENCL])], ids=place_name)
def test_transformer(options):
    def predict(embedding, layer, head, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], dtype=head.weight.dtype)
        logits = head(layer(embedding(tokens), mask, is_causal=True))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0, activation="gelu", batch_first=True)
    check(Call(predict, nn.Embedding(50, 32), layer, nn.Linear(32, 50)), torch.randint(50, (3, 13)), options=options)


def test_dropout_draws_what_eager_does():
    def drop(x):
        return F.scaled_dot_product_attention(*F.dropout2d(F.dropout(x, 0.3), 0.2).unsqueeze(1), dropout_p=0.4)

    x, found = torch.randn(3, 4, 6, 8), []
    for module in Call(drop), compiled(Call(drop)):
        torch.manual_seed(7)
        found.append(outcome(module, [x], torch.float32))
    assert_agree(found[1], found[0])


def test_accumulation_frozen_layers_modes_and_other_sizes():
    network = small_network()
    network[0].weight.requires_grad_(False)
    exact, fast = copy.deepcopy(network).double(), compiled(network, dynamic=None)
    for shape, is_training in (
        ((6, 2, 12, 12), True),
        ((6, 2, 12, 12), False),
        ((4, 2, 12, 12), True),
        ((3, 2, 9, 14), True),
    ):
        images = [torch.randn(shape)]
        got = outcome(fast.train(is_training), images, torch.float32)
        assert_agree(got, outcome(exact.train(is_training), images, torch.float64))
        assert got["0.weight"] is None


def test_saved_feature_maps_are_never_copied(monkeypatch):
    from tensorkiln.schedule.buffer_assignment import BufferAssignment

    copied, copy_tensor = [], BufferAssignment.copy
    monkeypatch.setattr(
        BufferAssignment, "copy", lambda self, x, *rest: copied.append(x.shape) or copy_tensor(self, x, *rest)
    )
    check(small_network(), torch.randn(5, 2, 12, 12), options={"cache": False})
    assert copied
    assert not [shape for shape in copied if shape[0] == 5 and 16 in shape]


def test_a_pool_saves_its_positions_and_not_its_input():
    saved, network = [], nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.MaxPool2d(2))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(network)(torch.randn(5, 2, 12, 12))
    features = {x.dtype: x.shape for x in saved if x.shape[0] == 5 and 8 in x.shape}
    assert features == {torch.bool: (5, 10, 10, 8), torch.int32: (5, 5, 5, 8)}


def test_channels_last_under_autocast():
    network, images = small_network().to(memory_format=torch.channels_last), [torch.randn(8, 2, 12, 12)]
    with torch.autocast("cpu"):
        expected, got = (outcome(x, images, torch.float32) for x in (copy.deepcopy(network), compiled(network)))
    assert got["0.weight"].stride() == expected["0.weight"].stride()
    assert_agree(got, {name: x.double() for name, x in expected.items()}, tolerance=0.1)


def test_pytorch_still_runs_in_parallel_after_its_threads_were_sent_away(monkeypatch):

    if not (pause := openmp.pause_function()):
        pytest.skip("this PyTorch has no OpenMP 5")
    statuses, threads = [], torch.get_num_threads()
    monkeypatch.setattr(openmp, "_MIN_SECONDS_PER_THREAD", 0)
    monkeypatch.setattr(openmp, "pause_function", lambda: lambda kind: statuses.append(pause(kind)))
    double, x = compiled(Call(lambda x: 2 * x), {"threads": 2}), torch.ones(1 << 18)
    for _ in range(3):
        x = double(x) + 1
    assert (statuses, torch.get_num_threads(), x.unique().tolist()) == ([0, 0], threads, [15])


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((5, 37), {}),
        ((37,), {"reduction": "sum"}),
        ((2, 7, 3, 4), {"ignore_index": 2, "weight": torch.linspace(0, 2, 7), "reduction": "none"}),
        ((5, 7), {"label_smoothing": 0.1, "ignore_index": 2}),
    ],
)
def test_cross_entropy_with_ignored_labels_and_impossible_classes(shape, settings):
    axis = min(len(shape) - 1, 1)
    logits, labels = torch.randn(shape) * 30, torch.randint(1, 4, shape[:axis] + shape[axis + 1 :])
    logits.select(axis, 0).fill_(-9 if "label_smoothing" in settings else -torch.inf)
    labels.view(-1)[1:2] = settings.get("ignore_index", -100)

    def gradient(function):
        x = logits.clone().requires_grad_()
        return torch.autograd.grad(function(x, labels, **settings).sum(), x)

    compiled = torch.compile(F.cross_entropy, backend="tensorkiln", fullgraph=True)
    torch.testing.assert_close(gradient(compiled), gradient(F.cross_entropy))

"""What a script that was written for "xpu" expects of "ocl"."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorkiln as kiln
import tensorkiln.torch
from tests.torch.twins import assert_near


def test_a_generator_draws_the_numbers_of_the_cpu():
    generator, plain = torch.Generator(device="ocl").manual_seed(3), torch.Generator().manual_seed(3)
    assert generator.device == torch.device("ocl:0")
    assert plain.device == torch.device("cpu")
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert_near(torch.randn(5, device="ocl", generator=generator), torch.randn(5, generator=plain))
    twins = pickle.loads(pickle.dumps(generator)), copy.deepcopy(generator), generator.clone_state()
    expected = torch.randperm(9, generator=plain)
    for each in (generator, *twins):
        assert each.device.type == "ocl"
        assert_near(torch.randperm(9, device="ocl", generator=each), expected)


def test_seeds_and_the_generators_state():
    torch.ocl.manual_seed(5)
    state, x = torch.ocl.get_rng_state(), torch.ones(64, device="ocl")
    first, second = F.dropout(x), F.dropout(x)
    torch.ocl.set_rng_state(state)
    assert torch.ocl.initial_seed() == 5
    assert F.dropout(x).tolist() == first.tolist() != second.tolist()


def test_the_memory_figures_follow_the_tensors():
    torch.ocl.empty_cache()
    torch.ocl.reset_peak_memory_stats()
    before, size = torch.ocl.memory_allocated(), 1 << 22
    x = torch.empty(size, dtype=torch.uint8, device="ocl")
    assert torch.ocl.memory_allocated() == before + size
    del x
    assert (torch.ocl.memory_allocated("ocl"), torch.ocl.memory_reserved(0)) == (before, before + size)
    torch.ocl.empty_cache()
    assert (torch.ocl.memory_reserved(), torch.ocl.max_memory_allocated()) == (before, before + size)
    total = torch.ocl.get_device_properties().total_memory
    assert torch.ocl.mem_get_info() == (total - before, total)
    assert torch.ocl.get_device_name() in [each.name for each in kiln.devices()]
    with pytest.raises(kiln.DeviceError, match="only the device 'ocl:0'"):
        torch.ocl.set_device(1)


def test_streams_and_events():
    stream, (start, end) = torch.ocl.Stream(), (torch.ocl.Event(enable_timing=True) for _ in range(2))
    stream.wait_stream(torch.ocl.current_stream())
    with torch.ocl.device(0), torch.ocl.stream(stream):
        start.record()
        (x := torch.ones(2, device="ocl")).record_stream(stream)
        stream.record_event(end)
    assert end.query()
    assert start.elapsed_time(end) >= 0
    assert x.to("cpu", non_blocking=True).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(torch.ocl.Event())


def test_an_operator_that_we_lack_runs_on_the_cpu_with_one_warning():
    x = torch.randn(3, 4)
    with pytest.warns(tensorkiln.torch.FallbackWarning, match=r"aten\.histogram\.\w+ runs on the CPU") as caught:
        results = [each.to("ocl").histogram(2) for each in (x, x, x[:2].t())]
    assert len(caught) == 1
    assert results[0].hist.device.type == "ocl"
    assert_near(tuple(results[2]), tuple(x[:2].t().histogram(2)))


def test_the_fallback_heeds_a_pending_conjugation():
    z = torch.randn(2, 2, dtype=torch.complex64)
    with pytest.warns(tensorkiln.torch.FallbackWarning, match="complex64"):
        assert_near(z.to("ocl").mH @ z.to("ocl"), z.mH @ z)


def test_the_fallback_writes_through_a_view():
    x = (plain := torch.randint(100, (3, 4))).to("ocl")
    with pytest.warns(tensorkiln.torch.FallbackWarning, match="gcd"):
        assert (row := x[1]).gcd_(x[0]) is row
    plain[1].gcd_(plain[0])
    assert_near(x, plain)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.extended)])
def test_autocast(dtype):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    expected = torch.autograd.grad(layer(x).exp().sum(), layer.weight)[0]
    layer, x = layer.to("ocl"), x.to("ocl")
    with torch.autocast("ocl", dtype=dtype):
        y = layer(x)
        assert (y.dtype, y.exp().dtype, torch.addcmul(y, y, layer.bias).dtype) == (dtype, torch.float32, torch.float32)
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32
        with pytest.raises(RuntimeError, match="unsafe under autocast"):
            F.binary_cross_entropy(x, x)
        loss = y.exp().sum()
    loss.backward()
    torch.testing.assert_close(layer.weight.grad.cpu(), expected, rtol=0, atol=16 * torch.finfo(dtype).eps)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.AdamW, lr=0.1, fused=True),
        slow(partial(torch.optim.Adam, lr=0.1, weight_decay=0.1, amsgrad=True, maximize=True, fused=True)),
        slow(partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, fused=True)),
        slow(partial(torch.optim.Adagrad, lr=0.1, lr_decay=0.1, fused=True)),
        slow(partial(torch.optim.AdamW, lr=0.1, foreach=True)),
    ],
)
def test_optimizers_under_a_gradient_scaler(make):
    def train(device):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(shape).to(device)) for shape in ((2, 3), (5,))]
        optimizer, scaler = make(parameters), torch.amp.GradScaler(device, init_scale=8, growth_interval=2)
        scaler.scale(torch.ones((), device=device))
        for number in range(5):
            for parameter in parameters:
                parameter.grad = (torch.randn(parameter.shape) * (torch.inf if number == 2 else 8)).to(device)
            scaler.step(optimizer)
            scaler.update()
            optimizer.param_groups[0]["lr"] *= 0.9
        return parameters, scaler.get_scale(), optimizer.state_dict()["state"]

    assert_near(train("ocl"), train("cpu"))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_that_would_take_the_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, False], [False, False, True]])
    expected = encoder(x, src_key_padding_mask=padding)
    actual = encoder.to("ocl")(x.to("ocl"), src_key_padding_mask=padding.to("ocl"))
    assert_near(actual.cpu()[~padding], expected[~padding])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("queries", "keys", "mask"),
    [((1, 2, 9), (1, 2, 9), (9, 9)), ((3, 4, 7), (3, 2, 9), (3, 1, 7, 9)), ((2, 3, 5), (2, 1, 5), None)],
    ids=["masked", "grouped", "causal"],
)
def test_attention_keeps_no_scores_for_its_backward_pass(queries, keys, mask):
    def attend(device):
        torch.manual_seed(0)
        inputs = [torch.randn(*shape, 4).to(device).requires_grad_() for shape in (queries, keys, keys)]
        allowed = mask and torch.ones(mask).tril().bool().to(device)
        y = F.scaled_dot_product_attention(*inputs, allowed, is_causal=not mask, enable_gqa=True)
        assert "Flash" in y.grad_fn.name()
        return y, torch.autograd.grad(y, inputs, torch.randn(y.shape).to(device))

    assert_near(attend("ocl"), attend("cpu"))


@pytest.mark.extended
def test_transforms_see_through_a_layer_that_is_taken_whole():
    def derivatives(device):
        torch.manual_seed(0)
        x, weight = torch.randn(2, 3).to(device), torch.randn(4, 3).to(device)
        with torch.no_grad(), torch.autograd.forward_ad.dual_level():
            dual = F.linear(torch.autograd.forward_ad.make_dual(x, x), weight)
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        with torch.inference_mode():
            return tangent, torch.vmap(F.linear, (0, None))(x, weight), F.linear(x, weight)

    assert_near(derivatives("ocl"), derivatives("cpu"))

"""The eager device. Each case runs on the CPU and on "ocl" from the same seed."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorkiln as kiln
from examples.train_mnist import Net
from tests.torch.twins import Twins, assert_near, batch, plain_step


def views_share_memory(device):
    x = torch.randn(4, 5).to(device)
    row, corner = x[1], x[1:, 1:]
    x[:, 2] = 3
    row.mul_(2)
    corner.add_(x[:3, :4].clone())
    x[2].copy_(x[3])
    x.transpose_(0, 1).unsqueeze_(0)
    return x, row, corner, x.contiguous(), x.stride(), corner.storage_offset(), row.expand(2, 5) * 1


def aliases_follow_a_storage_that_grows(device):
    x = torch.arange(4.0).to(device)
    front = x[:2]
    if device == "ocl" and not hasattr(x.untyped_storage(), "_swap_data_ptr_"):
        with pytest.raises(kiln.UnsupportedError, match="shares its memory"):
            x.resize_(100)
        assert x.clone().resize_(100)[:4].tolist() == x.tolist()
        pytest.skip("this PyTorch cannot swap a storage's memory")
    x.resize_(100)[4:] = 7
    x.add_(1)
    return x, front, front.untyped_storage().nbytes()


def pending_negations(device):
    x, y = torch.randn(2, 3).to(device), torch.zeros(2, 3, device=device)
    negated = x._neg_view()
    y._neg_view().copy_(x).add_(1)
    arrived = torch.complex(torch.randn(3), torch.randn(3)).conj().imag.to(device)
    return negated + 1, negated.cpu().resolve_neg(), negated.double(), negated[0, 0].item(), y, arrived.resolve_neg()


def compiled_negations(device):
    x = torch.randn(2, 3).to(device).requires_grad_()
    y = torch.compile(lambda a, b: a.exp() * b, backend="tensorkiln")(x, x.detach()._neg_view())
    y.backward(torch.randn(2, 3).to(device)._neg_view())
    return y, x.grad, x.detach() + torch.tensor(2.0)._neg_view()


def indices(device):
    x = torch.randn(4, 5).to(device)
    x[[0, 2]] += 1
    return x, x[x > 0], x[torch.tensor([3, 1])]


def factories(device):
    made = torch.zeros(2, device=device), torch.arange(5, device=device), torch.tensor([[True]], device=device)
    drawn = torch.randn(3, device=device), torch.empty(2, 3, device=device).t().uniform_()
    return made, drawn, torch.ones(0, 3, device=device) + 1, torch.full((2,), 3, dtype=torch.bfloat16, device=device)


def conversions(device):
    x = torch.randn(2, 3).to(device)
    out = torch.add(x, torch.tensor(2.0), out=torch.empty(0, device=device))
    return out, x.long(), x.view(torch.int32), x.tolist(), x[1, 2].item(), x.cpu().numpy(), torch.equal(x, x + 1)


def changing_numbers(device):
    x, whole = torch.randn(3).to(device), torch.arange(3).to(device)
    return [(x.add(x, alpha=k), whole * k, 1 / (x * zero)) for k, zero in ((2, 0.0), (3, -0.0), (4, 0.0), (0.5, 1.0))]


def changing_default_type(device):
    whole = torch.arange(3).to(device)
    narrow = whole / 2, whole * 0.5
    torch.set_default_dtype(torch.float64)
    try:
        return narrow, whole / 2, whole * 0.1, (whole * 0.1).cpu() == torch.arange(3) * 0.1
    finally:
        torch.set_default_dtype(torch.float32)


def copies(device):
    layer = nn.Linear(3, 2).to(device)
    twin, pickled = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    torch.save(layer.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=device)
    assert loaded["bias"].device == twin.bias.device == layer.bias.device
    nn.init.zeros_(layer.weight)
    return twin.state_dict(), pickled.state_dict(), loaded, layer.state_dict()


def recurrent_cells(device):
    x = torch.randn(2, 3).to(device)
    return nn.LSTMCell(3, 3).to(device)(x), nn.GRUCell(3, 3).to(device)(x)


def upsampling_gradient(device):
    x = torch.randn(2, 2, 3).to(device).requires_grad_()
    return torch.autograd.grad(F.interpolate(x, scale_factor=2), x, torch.randn(2, 2, 6).to(device))


def complex_numbers_are_held(device):
    z = torch.randn(2, 3, dtype=torch.complex64).to(device)
    z[0] = 1 + 2j
    z[1].conj().copy_(torch.randn(3, dtype=torch.complex64))
    return z, z.conj().cpu().resolve_conj(), z.imag * 2, z.t().contiguous(), z.real.to(torch.complex128)


def truth_values_keep_their_type(device):
    x = torch.tensor([True, False]).to(device)
    return x * True, x * False


def compiled(device):
    layer, x = nn.Linear(3, 2).to(device), torch.randn(4, 6).to(device)[:, ::2]
    y = torch.compile(layer, backend="tensorkiln", fullgraph=True)(x)
    y.backward(torch.randn(4, 2).to(device))
    assert y.device == layer.weight.grad.device == x.device
    return y, layer.weight.grad


@pytest.mark.parametrize(
    "case",
    [
        views_share_memory,
        aliases_follow_a_storage_that_grows,
        pending_negations,
        compiled_negations,
        indices,
        factories,
        conversions,
        changing_numbers,
        changing_default_type,
        copies,
        recurrent_cells,
        upsampling_gradient,
        complex_numbers_are_held,
        truth_values_keep_their_type,
        compiled,
    ],
)
def test_as_on_the_cpu(case):
    expected = case("cpu")
    torch.manual_seed(0)
    assert_near(case("ocl"), expected)


@pytest.mark.large
def test_the_mnist_network_follows_the_cpu_and_new_sizes_build_nothing(programs):
    twins = Twins("ocl", Net((14, 14)), lambda model: torch.optim.Adam(model.parameters(), 1e-3))
    for number, rows in enumerate([4, 4, 3, 17, *[4] * 16]):
        if number == 2:
            programs.clear()
        images, labels = torch.randn(rows, 1, 14, 14), torch.randint(10, (rows,))
        loss = plain_step(twins.model, twins.optimizer, images.to("ocl:0"), labels.to("ocl:0"))
        expected = plain_step(twins.plain, twins.plain_optimizer, images, labels)
        assert loss.item() == pytest.approx(expected.item(), abs=1e-3)
    assert not programs
    assert_near(twins.model.bn.num_batches_tracked, torch.tensor(20))


def test_elementwise_code_serves_every_rank(programs):
    torch.ones(5, device="ocl").exp()
    programs.clear()
    for x in (torch.randn(7, 1, 3), torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)):
        assert_near(y := x.to("ocl").exp(), x.exp())
        assert y.is_contiguous() == x.is_contiguous()
    assert not programs


def test_moving_a_module_keeps_its_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = weight = model[0].weight
    assert model.to("ocl")[1].weight is weight
    assert weight.device == torch.device("ocl:0")
    assert model.cpu()[1].weight is weight


def test_dynamo_does_not_compile_the_kernels_after_a_graph_break():
    graphs = []

    def backend(module, examples):
        graphs.append([node.target for node in module.graph.nodes if node.op.startswith("call")])
        return module

    def function(x):
        return x.exp().tolist(), str(x.neg()), x.exp()

    x = torch.ones(2)
    assert_near(torch.compile(function, backend=backend)(x.to("ocl"))[::2], function(x)[::2])
    assert {target for graph in graphs for target in graph} == {"exp", "neg"}


def test_printing():
    assert str(torch.tensor([1.5, 2.0]).to("ocl")) == "tensor([1.5000, 2.0000], device='ocl:0')"


def test_errors():
    x, (_, labels) = torch.ones(8, 3, device="ocl"), batch()
    with pytest.raises(kiln.UnsupportedError, match="sparse"):
        x.to_sparse()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match=r"broadcast|must match"):
        x + x[:5]
    with pytest.raises(RuntimeError, match="share their memory"):
        x[0].expand(2, 3).add_(1)
    with pytest.raises(kiln.InputError, match="index"):
        x.index_select(1, (labels + 3).to("ocl"))
    with pytest.raises(kiln.DeviceError, match="no device 'ocl:1'"):
        x.to("ocl:1")
    assert x.cpu().eq(1).all()


def run(before, after):
    check = "def fails(words):\n  with pytest.raises(tensorkiln.DeviceError, match=words): layer.to('ocl')"
    code = (
        f"import sys, pytest, torch\nlayer = torch.nn.Linear(2, 2)\n{check}\n{before}\nimport tensorkiln.torch\n{after}"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.extended
def test_importing_changes_nothing_for_a_program_on_the_cpu():
    run(
        "accelerator = torch.accelerator.current_accelerator()",
        """
import os
torch.export.export(layer, (torch.ones(2),))
assert torch.accelerator.current_accelerator() == accelerator and "pyopencl" not in sys.modules
assert torch.ocl.is_available()
layer(torch.ones(2)).sum().backward()
if not torch.accelerator.is_available():
    assert torch.get_device_module() is torch.cpu or accelerator
    with pytest.warns(UserWarning, match="no accelerator"):
        assert len(list(torch.utils.data.DataLoader(range(3), pin_memory=True))) == 3
    if not (child := os.fork()):
        layer(torch.ones(2)).sum().backward()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
interface = vars(torch._C).pop("_acc")
fails("interface for devices written in Python")
torch._C._acc = interface
x = torch.ones(2, device="ocl", requires_grad=True)
x.view(1, 2).backward(torch.ones(1, 2, device="ocl"))
assert x.grad.tolist() == [1, 1]
""",
    )


@pytest.mark.extended
def test_as_the_accelerator():
    run(
        "import warnings, tensorkiln.torch.ocl",
        """
accelerator = torch.accelerator
assert accelerator.is_available() and accelerator.device_count() == 1
device = accelerator.current_accelerator()
assert device == torch.device("ocl") and torch.get_device_module() is torch.ocl
with warnings.catch_warnings(action="error"):
    (x,) = torch.utils.data.DataLoader(torch.ones(3, 2), 3, pin_memory=True)
expected = layer(x)
y = torch.compile(layer.to(device), backend="tensorkiln")(x.to(device, non_blocking=True))
accelerator.synchronize()
accelerator.empty_cache()
assert 0 < accelerator.memory_allocated() <= accelerator.max_memory_allocated() < accelerator.get_memory_info()[1]
assert accelerator.current_device_index() == 0 and accelerator.current_stream().device == y.device
torch.testing.assert_close(y.to("cpu", non_blocking=True), expected)
""",
    )


@pytest.mark.extended
def test_beside_another_accelerator_the_name_waits_until_it_is_used():
    run(
        "torch.accelerator.current_accelerator = lambda **_: torch.device('cuda')\ntorch.cuda.device_count = lambda: 1",
        """
layer.to("cpu"), torch.ones(1).to(torch.int8)
assert torch._C._get_privateuse1_backend_name() == "privateuseone"
with pytest.warns(RuntimeWarning, match="backward passes on 'cuda'"):
    assert torch.ones(1).to("ocl").device == layer.to("ocl").weight.device == torch.device("ocl:0")
""",
    )


@pytest.mark.extended
def test_without_pyopencl_or_a_free_slot_the_error_says_so():
    run(
        "sys.modules['pyopencl'] = None",
        """
fails("pyopencl is not installed")
del sys.modules["pyopencl"]
torch.utils.rename_privateuse1_backend("npu")
fails("its 'npu'")
""",
    )

"""The networks of diffusion models at their full size, compiled from PyTorch and held against it."""

import diffusers
import numpy as np
import onnx
import pytest
import torch

import tensorkiln as kiln
from benchmarks.exports import diffusion_networks as networks
from benchmarks.workloads import TOLERANCE
from examples.diffusion.folders import Folder
from examples.diffusion.sampling import Request, generate
from tensorkiln.diagnostics.benchmark import relative_error

pytestmark = pytest.mark.large

DDPM = "google/ddpm-cifar10-32"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error_of(actual, expected):
    error = relative_error(getattr(actual, "sample", actual).numpy(), getattr(expected, "sample", expected).numpy())
    print(f"error {error:.1e}")
    return error


def decoder():
    return networks.Decoder(networks.sd15_vae())


@pytest.mark.parametrize(
    ("network", "shapes"),
    [
        (networks.ddpm_unet, [(2, 3, 32, 32), ()]),
        (decoder, [(1, 4, 16, 16)]),
        (networks.sd15_unet, [(2, 4, 16, 16), (), (2, 77, 768)]),
    ],
)
def test_modules_agree_with_pytorch(network, shapes):
    module, inputs = network(), tuple(torch.randn(shape) if shape else torch.tensor(981) for shape in shapes)
    assert error_of(kiln.compile(module, example_inputs=inputs)(*inputs), module(*inputs)) < TOLERANCE


@pytest.mark.parametrize(("precision", "decibels"), [(None, 80), ("fp16", 40)])
def test_the_trained_ddpm_draws_the_picture_that_pytorch_does(precision, decibels):
    request, scheduler = Request(), diffusers.DDIMScheduler.from_pretrained(DDPM)
    pipeline, generator = (
        diffusers.DDIMPipeline(networks.ddpm_unet(), scheduler),
        torch.Generator().manual_seed(request.seed),
    )
    (expected,) = pipeline(generator=generator, num_inference_steps=request.steps, output_type="np").images
    psnr = -10 * np.log10(np.mean(np.square(generate(Folder(DDPM), request, precision=precision) - expected)))
    print(f"PSNR {psnr:.1f} dB")
    assert psnr >= decibels


def loud_decoder():
    return networks.Decoder(networks.amplify(networks.sd15_vae(), 2e5))


def test_a_vae_beyond_the_range_of_fp16_stays_right(tmp_path):
    module, latent = loud_decoder(), torch.randn(1, 4, 8, 8)
    with pytest.warns(RuntimeWarning, match="kept in fp32") as caught:
        kiln.compile(module, precision="fp16", example_inputs=(latent,)).save(tmp_path / "vae.kiln")
    print(caught.pop(RuntimeWarning).message)
    other = torch.randn_like(latent)
    assert error_of(torch.from_numpy(kiln.load(tmp_path / "vae.kiln")(other.numpy())), module(other)) < 1e-2


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_saved_as_plain_fp16_its_trace_names_the_node(tmp_path):
    module, latent, file = loud_decoder(), torch.randn(1, 4, 4, 4), tmp_path / "vae.onnx"
    expected = module(latent)
    torch.onnx.export(module.half(), (latent.half(),), file, input_names=["latent"], opset_version=17, dynamo=False)
    assert onnx.load(file).graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    finding = kiln.compile(file).trace({"latent": latent.half().numpy()}).first_bad
    print(finding.message)
    assert finding.node == "/decoder/up_blocks.0/upsamplers.0/conv/Conv"
    assert "overflows float16" in finding.message
    with pytest.warns(RuntimeWarning, match="up_blocks.0/upsamplers.0/conv"):
        result = kiln.compile(file, precision="fp16")(latent.half().numpy())
    assert error_of(torch.from_numpy(result), expected) < 1e-2


class Attention(torch.nn.Module):
    def forward(self, queries, keys, values):
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values)


@pytest.mark.parametrize("head", [40, 64, 80, 160, 512])
def test_attention_over_16384_tokens_takes_memory_linear_in_the_length(head):
    inputs = tuple(torch.randn(1, 1, 16384, head) for _ in range(3))
    model = kiln.compile(Attention(), example_inputs=inputs, threads=2)
    assert error_of(model(*inputs)[:, :, ::97], Attention()(inputs[0][:, :, ::97], *inputs[1:])) < TOLERANCE
    print(f"working memory {model.specializer.executable.runner.nbytes:,} bytes")
    assert model.specializer.executable.runner.nbytes < inputs[0].nbytes

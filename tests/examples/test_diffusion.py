"""`examples/diffusion` draws what diffusers' own pipelines do."""

import numpy as np
import pytest
import torch

pytest.importorskip("diffusers")

import typer
from PIL import Image

import tensorkiln as kiln
from examples.diffusion.__main__ import main
from examples.diffusion.folders import Folder
from examples.diffusion.networks import load_module
from examples.diffusion.sampling import Request, generate
from tests.examples import tiny_pipelines


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_the_command_writes_a_png(tmp_path, capsys):
    pipeline = tiny_pipelines.ddpm()
    pipeline.save_pretrained(tmp_path)
    main(str(tmp_path), output=tmp_path / "out.png", steps=4, seed=3)
    expected = 255 * tiny_pipelines.picture(pipeline, Request(steps=4, seed=3))
    np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "out.png")), expected, atol=0.6)
    assert "Denoising" in capsys.readouterr().err
    with pytest.raises(typer.Exit):
        main(str(tmp_path), prompt="a kiln")
    assert "takes no prompt" in capsys.readouterr().err


def test_a_folder_that_is_no_pipeline(tmp_path):
    with pytest.raises(kiln.ModelError, match=r"has no model_index\.json"):
        Folder(str(tmp_path))


def export(folder, part, inputs, outputs):
    """As the exporters write them: sizes that vary, and ids in int32."""
    (folder / part).mkdir(exist_ok=True)
    axes = {name: {0: "batch"} for name, value in inputs.items() if value.dim()}
    axes |= {name: {0: "batch", 2: "height", 3: "width"} for name, value in inputs.items() if value.dim() == 4}
    module, file = load_module(Folder(str(folder)), part), folder / part / "model.onnx"
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(module, tuple(inputs.values()), file, **names, opset_version=14, dynamo=False)


def convert_to_onnx(folder, is_xl):
    ids, states = {"input_ids": torch.full((2, 12), 53, dtype=torch.int32)}, [f"hidden_states.{n}" for n in range(3)]
    export(folder, "text_encoder", ids, ["last_hidden_state", "pooler_output", *states])
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.ones(() if is_xl else 2)}
    inputs["encoder_hidden_states"] = torch.randn(2, 12, 32 if is_xl else 16)
    if is_xl:
        export(folder, "text_encoder_2", ids, ["text_embeds", "last_hidden_state", *states])
        inputs |= {"text_embeds": torch.randn(2, 12), "time_ids": torch.randn(2, 6)}
    export(folder, "unet", inputs, ["out_sample"])
    export(folder, "vae_decoder", {"latent_sample": torch.randn(1, 4, 8, 8)}, ["sample"])
    for weights in folder.glob("*/*.safetensors"):
        weights.unlink()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "is_onnx"),
    [
        ("sdxl", False),
        pytest.param("sdxl", True, marks=pytest.mark.large),
        pytest.param("stable_diffusion", False, marks=pytest.mark.large),
        pytest.param("stable_diffusion", True, marks=pytest.mark.large),
    ],
)
def test_stable_diffusion(name, is_onnx, tmp_path):
    pipeline, request = getattr(tiny_pipelines, name)(), Request("a kiln", steps=3, size=(16, 24))
    pipeline.save_pretrained(tmp_path)
    if is_onnx:
        convert_to_onnx(tmp_path, is_xl=name == "sdxl")
    np.testing.assert_allclose(
        generate(Folder(str(tmp_path)), request), tiny_pipelines.picture(pipeline, request), atol=1e-4
    )

"""Export diffusion networks with dynamic sizes: `python -m benchmarks.exports.from_diffusers NAME FOLDER`."""

import sys
import tempfile
from pathlib import Path

import onnx
import torch

from benchmarks.exports import diffusion_networks
from benchmarks.exports.from_pytorch import Flat, export_by_tracing

IMAGE = {0: "batch", 2: "height", 3: "width"}


def ddpm_unet(file: Path) -> None:
    unet = diffusion_networks.ddpm_unet()
    inputs = {"sample": torch.randn(2, 3, 32, 32), "timestep": torch.tensor([500.0, 500.0])}
    axes = {"sample": {0: "batch"}, "timestep": {0: "batch"}}
    export_by_tracing(Flat(unet, lambda *x: unet(*x).sample), inputs, ["out_sample"], axes, file)


def sd15_unet(file: Path) -> None:
    unet = diffusion_networks.sd15_unet()
    inputs = {
        "sample": torch.randn(2, 4, 16, 16),
        "timestep": torch.tensor([500.0, 500.0]),
        "encoder_hidden_states": torch.randn(2, 77, 768),
    }
    axes = {"sample": IMAGE, "timestep": {0: "batch"}, "encoder_hidden_states": {0: "batch", 1: "sequence"}}
    # Past 2 GB the exporter writes a file for each weight.
    with tempfile.TemporaryDirectory(dir=file.parent) as scattered:
        draft = Path(scattered, file.name)
        export_by_tracing(Flat(unet, lambda *x: unet(*x).sample), inputs, ["out_sample"], axes, str(draft))
        onnx.save(onnx.load(draft), file, save_as_external_data=True, location="weights.pb")


def sd15_vae_decoder(file: Path) -> None:
    vae = diffusion_networks.sd15_vae()
    inputs, axes = {"latent_sample": torch.randn(1, 4, 8, 8)}, {"latent_sample": IMAGE}
    export_by_tracing(Flat(vae, lambda latent: vae.decode(latent).sample), inputs, ["sample"], axes, file)


EXPORTS = {export.__name__: export for export in (ddpm_unet, sd15_unet, sd15_vae_decoder)}

if __name__ == "__main__":
    folder = Path(sys.argv[2])
    folder.mkdir()
    with torch.no_grad():
        EXPORTS[sys.argv[1]](folder / "model.onnx")

"""The device "ocl" under an unchanged diffusers script."""

import warnings

import diffusers
import numpy as np
import pytest
import torch

import tensorkiln.torch

pytestmark = pytest.mark.large


def test_diffusers_draws_the_trained_ddpms_picture_as_on_the_cpu():
    pipeline = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")

    def draw(device):
        generator = torch.Generator(device).manual_seed(0)
        return pipeline.to(device)(generator=generator, num_inference_steps=8, output_type="np").images

    expected = draw("cpu")
    with warnings.catch_warnings(action="error", category=tensorkiln.torch.FallbackWarning):
        psnr = -10 * np.log10(np.mean(np.square(draw("ocl") - expected)))
    print(f"PSNR {psnr:.1f} dB")
    assert psnr > 80

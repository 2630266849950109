"""The device "ocl" on PyTorch's own samples, and under an unchanged diffusers script.

PoCL takes about ten minutes to build the kernels of all operators, so by default one shard runs.
`OPINFO_SHARD=1/1` runs all, and `OPINFO_SAMPLES=0` takes every sample of each.
"""

import os
import warnings

import diffusers
import numpy as np
import pytest
import torch

import tensorkiln.torch
from tests.large import opinfo

pytestmark = pytest.mark.large

OPERATORS = opinfo.operators(shard=os.environ.get("OPINFO_SHARD", "4/12"))


@pytest.mark.parametrize("name", OPERATORS)
def test_opinfo(name):
    outcome = opinfo.check(OPERATORS[name], opinfo.MODES["ocl"], int(os.environ.get("OPINFO_SAMPLES", "2")))
    assert outcome.status not in opinfo.FAILURES, outcome.detail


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

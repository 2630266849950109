"""Diffusion models. Their inputs are noise in real use too."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workloads.sources import cached, call
from benchmarks.workloads.workload import Feeds, Workload


def exported(name: str) -> Path:
    export = partial(call, sys.executable, "-m", "benchmarks.exports.from_diffusers", name)
    return cached(name, export) / "model.onnx"


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ddpm_feeds(batch: int = 1) -> Feeds:
    return {"sample": noise(batch, 3, 32, 32), "timestep": np.full(batch, 500, np.float32)}


def unet_feeds(batch: int = 1, height: int = 64, width: int = 64) -> Feeds:
    return {
        "sample": noise(batch, 4, height, width),
        "timestep": np.full(batch, 500, np.float32),
        "encoder_hidden_states": noise(batch, 77, 768),
    }


def decoder_feeds(batch: int = 1, height: int = 32, width: int = 32) -> Feeds:
    return {"latent_sample": noise(batch, 4, height, width)}


WORKLOADS = (
    Workload(
        "ddpm-unet",
        "DDPM CIFAR-10 UNet",
        partial(exported, "ddpm_unet"),
        feeds=ddpm_feeds,
        samples=lambda: [ddpm_feeds(1), ddpm_feeds(3)],
    ),
    Workload(
        "sd15-unet",
        "Stable Diffusion 1.5 UNet (seeded weights), 64×64 latent",
        partial(exported, "sd15_unet"),
        feeds=unet_feeds,
        samples=lambda: [unet_feeds(1, 32, 32), unet_feeds(2, 16, 24)],
    ),
    Workload(
        "sd15-vae-decoder",
        "Stable Diffusion 1.5 VAE decoder (seeded weights), 32×32 latent",
        partial(exported, "sd15_vae_decoder"),
        feeds=decoder_feeds,
        samples=lambda: [decoder_feeds(1, 16, 16), decoder_feeds(2, 5, 9)],
    ),
)

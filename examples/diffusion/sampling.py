"""Diffusion sampling: text encoding, denoising with classifier-free guidance, and VAE decoding.

Each network is released before the next is loaded.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np
import torch
from transformers import CLIPTokenizer

import tensorkiln as kiln
from examples.diffusion.folders import Folder
from examples.diffusion.networks import Network

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Request:
    prompt: str = ""
    negative_prompt: str | None = None
    steps: int = 40
    guidance: float = 7.5
    #: Height and width in pixels. None is the size that the model was trained on.
    size: tuple[int, int] | None = None
    seed: int = 0


def generate(
    folder: Folder, request: Request, track: Callable[[Any], Iterable[Any]] = iter, **options: Any
) -> np.ndarray:
    """Returns `[height, width, channels]`, from 0 to 1. The options are `kiln.compile`'s."""
    is_latent = folder.has("vae") or folder.has("vae_decoder")
    vae = (folder.config("vae_decoder") or folder.config("vae")) if is_latent else {}
    # A folder with no configurations is taken for Stable Diffusion 1.5's.
    scale = 2 ** (len(vae.get("block_out_channels", range(4))) - 1) if is_latent else 1
    unet = folder.config("unet")
    height, width = map(int, request.size or np.broadcast_to(unet.get("sample_size", 64), 2) * scale)
    if height % scale or width % scale:
        raise kiln.InputError(f"the size {height}x{width} is not a multiple of {scale}, as this model needs.")
    if request.prompt and not folder.has("text_encoder"):
        raise kiln.InputError(f"'{folder.name}' has no text encoder, so it takes no prompt.")

    conditions = _conditions(folder, request, (height, width), options) if folder.has("text_encoder") else {}
    shape = (1, unet.get("in_channels", 4), height // scale, width // scale)
    sample = _denoise(Network(folder, "unet", **options), _scheduler(folder), shape, conditions, request, track)
    if is_latent:
        latent = sample / vae.get("scaling_factor", 0.18215)
        sample = Network(folder, "vae_decoder", **options)(latent_sample=latent)["sample"]
    return (sample[0] / 2 + 0.5).clamp(0, 1).permute(1, 2, 0).numpy()


def _scheduler(folder: Folder) -> Any:
    """The folder's own, but DDIM in the place of DDPM's, which wants a thousand steps."""
    name = str(folder.class_name("scheduler")).replace("DDPM", "DDIM")
    return getattr(diffusers, name).from_config(folder.config("scheduler", "scheduler_config.json"))


def _conditions(folder: Folder, request: Request, size: tuple[int, int], options: dict[str, Any]) -> Tensors:
    """The UNet's conditioning. With guidance that is a batch of two, the negative prompt first."""
    prompts = [request.negative_prompt or "", request.prompt] if request.guidance > 1 else [request.prompt]

    def encode(suffix: str) -> Tensors:
        tokenizer = CLIPTokenizer.from_pretrained(folder.name, subfolder=f"tokenizer{suffix}")
        tokens = tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt")
        return Network(folder, f"text_encoder{suffix}", **options)(input_ids=tokens.input_ids)

    if not folder.has("text_encoder_2"):
        return {"encoder_hidden_states": encode("")["last_hidden_state"]}
    first, second = encode(""), encode("_2")
    states = [[value for name, value in each.items() if name.startswith("hidden_states.")] for each in (first, second)]
    text = {"encoder_hidden_states": torch.cat([each[-2] for each in states], -1), "text_embeds": second["text_embeds"]}
    if len(prompts) > 1 and request.negative_prompt is None and folder.index.get("force_zeros_for_empty_prompt", True):
        for tensor in text.values():
            tensor[0] = 0
    # The original size, the corner of the crop, and the size that is wanted.
    return text | {"time_ids": torch.tensor([[*size, 0, 0, *size]] * len(prompts), dtype=torch.float32)}


def _denoise(
    unet: Network,
    scheduler: Any,
    shape: tuple[int, ...],
    conditions: Tensors,
    request: Request,
    track: Callable[..., Any],
) -> torch.Tensor:
    generator = torch.Generator().manual_seed(request.seed)
    seeded = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    copies = len(conditions["encoder_hidden_states"]) if conditions else 1
    scheduler.set_timesteps(request.steps)
    sample = torch.randn(shape, generator=generator) * scheduler.init_noise_sigma
    for timestep in track(scheduler.timesteps):
        scaled = scheduler.scale_model_input(torch.cat([sample] * copies), timestep)
        noise = unet(sample=scaled, timestep=timestep.float(), **conditions)["out_sample"]
        if copies > 1:
            noise = torch.lerp(noise[:1], noise[1:], request.guidance)
        sample = scheduler.step(noise, timestep, sample, **seeded).prev_sample
    return sample

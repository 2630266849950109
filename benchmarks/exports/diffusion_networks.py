"""The networks of diffusion models. Those of Stable Diffusion have their full size, but seeded weights."""

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel


def ddpm_unet() -> torch.nn.Module:
    return UNet2DModel.from_pretrained("google/ddpm-cifar10-32").eval()


def sd15_unet() -> torch.nn.Module:
    torch.manual_seed(0)
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768).eval()


def sd15_vae() -> torch.nn.Module:
    torch.manual_seed(0)
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=512,
    ).eval()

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


def sdxl_unet() -> torch.nn.Module:
    torch.manual_seed(0)
    return UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    ).eval()


class Decoder(torch.nn.Module):
    def __init__(self, vae: torch.nn.Module) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(latent).sample


@torch.no_grad()
def amplify(vae: torch.nn.Module, factor: float) -> torch.nn.Module:
    """Scales all that joins the decoder's residual path from its first upsampling on, as in SDXL's own."""
    first, *later = vae.decoder.up_blocks
    for layer in (first.upsamplers[0].conv, *(resnet.conv2 for block in later for resnet in block.resnets)):
        layer.weight *= factor
        layer.bias *= factor
    return vae

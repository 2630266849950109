"""Diffusers pipelines with the architectures of the real ones, a few channels wide and with seeded weights."""

import string

import diffusers
import torch
import transformers

SMALL = {"layers_per_block": 1, "norm_num_groups": 4}
NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def vae(**config):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(16, 32), **blocks, **SMALL, **config).eval()


def ddpm():
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",)}
    unet = diffusers.UNet2DModel(sample_size=8, block_out_channels=(16,), **blocks, **SMALL)
    return diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())


def stable_diffusion():
    parts = (vae(), _text_encoder(transformers.CLIPTextModel), _tokenizer(), _unet(cross_attention_dim=16))
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **NOISE)
    return diffusers.StableDiffusionPipeline(*parts, scheduler, None, None, requires_safety_checker=False)


def sdxl():
    unet = _unet(
        cross_attention_dim=32,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=12 + 6 * 8,
    )
    encoders = map(_text_encoder, (transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection))
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **NOISE)
    parts = (vae(scaling_factor=0.13025), *encoders, _tokenizer(), _tokenizer(), unet, scheduler)
    return diffusers.StableDiffusionXLPipeline(*parts, add_watermarker=False)


def _unet(**config):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"sample_size": 8, "block_out_channels": (16,), "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(**blocks, **sizes, **SMALL, **config).eval()


def _tokenizer():
    words = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {word: number for number, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12)


def _text_encoder(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    tokens = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    return kind(transformers.CLIPTextConfig(max_position_embeddings=12, projection_dim=12, **sizes, **tokens)).eval()


def picture(pipeline, request):
    """What the pipeline itself draws."""
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": request.steps, "generator": torch.Generator().manual_seed(request.seed)}
    if request.prompt:
        height, width = request.size or (None, None)
        options |= {
            "prompt": request.prompt,
            "negative_prompt": request.negative_prompt,
            "guidance_scale": request.guidance,
        }
        options |= {"height": height, "width": width}
    return pipeline(output_type="np", **options).images[0]

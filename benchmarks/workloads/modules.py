"""Real PyTorch models with real inputs. Each function gives the modules to compile, and a call that uses them."""

from functools import partial

from benchmarks.workloads import WORKLOADS, diffusion, material, speech, text, vision

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
NEW_TOKENS = 20


def _pretrained(kind: str, repository: str):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(repository)


def _tensors(feeds):
    import torch

    return {name: torch.from_numpy(array.copy()) for name, array in feeds.items()}


def classifier(repository: str, feeds):
    model, (pixels,) = _pretrained("AutoModelForImageClassification", repository), _tensors(feeds(1, 224, 224)).values()
    return [model], lambda: model(pixels).logits


def minilm(length: int):
    model, inputs = _pretrained("AutoModel", MINILM), _tensors(text.minilm_feeds([length]))
    return [model], lambda: model(**inputs).last_hidden_state


def whisper():
    """Transcribes five seconds of speech, by one pass of the encoder and a step of the decoder for each token."""
    model = _pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny")
    (features,) = _tensors(speech.whisper_features(1, 5)).values()
    return [model.model.encoder, model], lambda: model.generate(features, language="en", max_new_tokens=NEW_TOKENS)


def distilgpt2():
    model = _pretrained("GPT2LMHeadModel", GPT2)
    inputs = _tensors({"input_ids": material.tokens(GPT2, 12)[None]})
    return [model], lambda: model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)


def denoiser(network: str, feeds):
    from benchmarks.exports import diffusion_networks

    model, inputs = getattr(diffusion_networks, network)(), _tensors(feeds())
    return [model], lambda: model(**inputs).sample


def vae_decoder():
    from benchmarks.exports import diffusion_networks

    model = diffusion_networks.Decoder(diffusion_networks.sd15_vae())
    (latent,) = _tensors(diffusion.decoder_feeds()).values()
    return [model], lambda: model(latent)


MODULES = {
    "resnet50": partial(classifier, "microsoft/resnet-50", vision.resnet_feeds),
    "minilm-16": partial(minilm, 16),
    "minilm-128": partial(minilm, 128),
    "vit": partial(classifier, "google/vit-base-patch16-224", vision.vit_feeds),
    "whisper": whisper,
    "distilgpt2": distilgpt2,
    "ddpm-unet": partial(denoiser, "ddpm_unet", diffusion.ddpm_feeds),
    "sd15-unet": partial(denoiser, "sd15_unet", diffusion.unet_feeds),
    "sd15-vae-decoder": vae_decoder,
}
MODULE_TITLES = {name: WORKLOADS[name].description for name in MODULES if name in WORKLOADS} | {
    "whisper": "Whisper tiny, `generate`",
    "distilgpt2": f"DistilGPT-2, `generate` of {NEW_TOKENS} tokens",
}

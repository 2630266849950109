"""Export trained models from PyTorch, as their users would: `python -m benchmarks.exports.from_pytorch NAME FILE`.

PyTorch's two exporters write very different graphs, so some models take each.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

Tensors = dict[str, torch.Tensor]
Axes = dict[str, dict[int, str]]


class Flat(torch.nn.Module):
    """A model behind a function from tensors to tensors, which is all that ONNX can hold."""

    def __init__(self, model: torch.nn.Module, function: Callable[..., object]) -> None:
        super().__init__()
        self.model = model
        self.function = function
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.function(*tensors)


def export_by_tracing(module: Flat, inputs: Tensors, outputs: Sequence[str], axes: Axes, file: Path) -> None:
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def export_by_dynamo(module: Flat, inputs: Tensors, outputs: Sequence[str], axes: Axes, file: Path) -> None:
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(tuple(axes[name] for name in inputs),),
        external_data=False,
        verbose=False,
        dynamo=True,
    )


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def gather_cache(tensors: Sequence[torch.Tensor]) -> DynamicCache:
    cache = DynamicCache()
    for layer, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        # Updating an empty layer concatenates, which would put a needless copy in the graph.
        cache.update(key[:, :, :0], value[:, :, :0], layer)
        cache.layers[layer].keys, cache.layers[layer].values = key, value
    return cache


def flatten_cache(cache: DynamicCache) -> Iterator[torch.Tensor]:
    for layer in cache.layers:
        yield from (layer.keys, layer.values)


def cache_axes(names: Iterable[str], length: str) -> Axes:
    return {name: {0: "batch", 2: length} for name in names}


def image_classifier(repository: str, export: Callable[..., None], file: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    module = Flat(model, lambda pixels: model(pixels).logits)
    axes = {"pixel_values": {0: "batch"}, "logits": {0: "batch"}}
    export(module, {"pixel_values": torch.randn(2, 3, 224, 224)}, ["logits"], axes, file)


def resnet50(file: Path) -> None:
    image_classifier("microsoft/resnet-50", export_by_tracing, file)


def vit(file: Path) -> None:
    image_classifier("google/vit-base-patch16-224", export_by_dynamo, file)


def wav2vec2(file: Path) -> None:
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    module = Flat(model, lambda samples: model(samples).logits)
    axes = {"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}}
    export_by_tracing(module, {"input_values": torch.randn(2, 8000)}, ["logits"], axes, file)


def distilgpt2(file: Path) -> None:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    past, present = (cache_names(prefix, model.config.n_layer) for prefix in ("past", "present"))

    def step(tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *cache: torch.Tensor) -> object:
        result = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=gather_cache(cache))
        return result.logits, *flatten_cache(result.past_key_values)

    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
        **{name: torch.randn(2, model.config.n_head, 5, 64) for name in past},
    }
    axes = {
        **{name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids", "logits")},
        "attention_mask": {0: "batch", 1: "total_length"},
        **cache_axes(past, "past_length"),
        **cache_axes(present, "total_length"),
    }
    export_by_tracing(Flat(model, step), inputs, ["logits", *present], axes, file)


def whisper_encoder(file: Path) -> None:
    """The encoder also gives the keys and values of cross-attention, which every step of the decoder then reads."""
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    outputs = ["last_hidden_state", *cache_names("cross", model.config.decoder_layers)]

    def encode(features: torch.Tensor) -> object:
        hidden = model.encoder(features).last_hidden_state
        attentions = [layer.encoder_attn for layer in model.decoder.layers]
        projected = [project(hidden) for attention in attentions for project in (attention.k_proj, attention.v_proj)]
        return hidden, *(tensor.reshape(-1, 1500, 6, 64).transpose(1, 2) for tensor in projected)

    axes = {name: {0: "batch"} for name in ("input_features", *outputs)}
    export_by_tracing(Flat(model, encode), {"input_features": torch.randn(1, 80, 3000)}, outputs, axes, file)


def whisper_decoder(file: Path) -> None:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    past, present, cross = (cache_names(prefix, model.config.decoder_layers) for prefix in ("past", "present", "cross"))

    def step(tokens: torch.Tensor, *caches: torch.Tensor) -> object:
        cache = EncoderDecoderCache(gather_cache(caches[: len(past)]), gather_cache(caches[len(past) :]))
        # With a full cross-attention cache the decoder reads none of the encoder's values, but wants a tensor there.
        unread = torch.zeros(tokens.shape[0], 1500, model.config.d_model)
        hidden = model.model.decoder(tokens, encoder_hidden_states=unread, past_key_values=cache).last_hidden_state
        return model.proj_out(hidden), *flatten_cache(cache.self_attention_cache)

    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        **{name: torch.randn(2, 6, 5, 64) for name in past},
        **{name: torch.randn(2, 6, 1500, 64) for name in cross},
    }
    axes = {
        "input_ids": {0: "batch", 1: "length"},
        **cache_axes(past, "past_length"),
        **{name: {0: "batch"} for name in cross},
    }
    export_by_dynamo(Flat(model, step), inputs, ["logits", *present], axes, file)


EXPORTS = {
    export.__name__: export for export in (resnet50, vit, wav2vec2, distilgpt2, whisper_encoder, whisper_decoder)
}

if __name__ == "__main__":
    with torch.no_grad():
        EXPORTS[sys.argv[1]](Path(sys.argv[2]))

"""Export trained models from PyTorch, as their users would: `python -m benchmarks.exports.from_pytorch NAME FILE`.

PyTorch's two exporters write very different graphs, so some models take each.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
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


def name_in_transformers(name: str) -> str:
    """From the name of a weight in timm's ResNet."""
    name = re.sub(r"\.layer(\d)\.", lambda stage: f".encoder.stages.{int(stage[1]) - 1}.layers.", name)
    for number, (theirs, ours) in enumerate({"conv": "convolution", "bn": "normalization"}.items()):
        name = name.replace(f".model.{theirs}1.", f".model.embedder.embedder.{ours}.")
        name = name.replace(f".downsample.{number}.", f".shortcut.{ours}.")
        for layer in range(3):
            name = name.replace(f".{theirs}{layer + 1}.", f".layer.{layer}.{ours}.")
    return name


def detr(file: Path) -> None:
    """The checkpoint names timm's ResNet. Transformers' own is the same network, and needs no other package."""
    repository = "facebook/detr-resnet-50"
    config = transformers.DetrConfig.from_pretrained(repository)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    weights = {name_in_transformers(name): weight for name, weight in weights.items()}
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not report["missing_keys"], report

    def detect(pixels: torch.Tensor) -> object:
        result = model(pixels)
        return result.logits, result.pred_boxes

    outputs = ["logits", "pred_boxes"]
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}, **{name: {0: "batch"} for name in outputs}}
    export_by_tracing(Flat(model, detect), {"pixel_values": torch.randn(2, 3, 96, 128)}, outputs, axes, file)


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


def t5_encoder(file: Path) -> None:
    """It gives the keys and values of cross-attention, which every step of the decoder then reads."""
    model = transformers.T5Model.from_pretrained("google-t5/t5-small")
    config, outputs = model.config, cache_names("cross", model.config.num_decoder_layers)

    def encode(tokens: torch.Tensor, mask: torch.Tensor) -> object:
        hidden = model.encoder(tokens, attention_mask=mask).last_hidden_state
        attentions = [block.layer[1].EncDecAttention for block in model.decoder.block]
        projected = [project(hidden) for attention in attentions for project in (attention.k, attention.v)]
        return tuple(x.reshape(x.shape[0], -1, config.num_heads, config.d_kv).transpose(1, 2) for x in projected)

    inputs = {
        "input_ids": torch.ones(2, 7, dtype=torch.int64),
        "attention_mask": torch.tril(torch.ones(2, 7), 5).long(),
    }
    axes = {**{name: {0: "batch", 1: "source_length"} for name in inputs}, **cache_axes(outputs, "source_length")}
    export_by_tracing(Flat(model, encode), inputs, outputs, axes, file)


def t5_decoder(file: Path) -> None:
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    config = model.config
    past, present, cross = (cache_names(prefix, config.num_decoder_layers) for prefix in ("past", "present", "cross"))

    def step(tokens: torch.Tensor, mask: torch.Tensor, *caches: torch.Tensor) -> object:
        cache = EncoderDecoderCache(gather_cache(caches[: len(past)]), gather_cache(caches[len(past) :]))
        # With a full cross-attention cache the decoder reads none of the encoder's values, but wants a tensor there.
        unread = torch.zeros(mask.shape[0], mask.shape[1], config.d_model)
        result = model(attention_mask=mask, decoder_input_ids=tokens, encoder_outputs=(unread,), past_key_values=cache)
        return result.logits, *flatten_cache(cache.self_attention_cache)

    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "encoder_attention_mask": torch.tril(torch.ones(2, 7), 5).long(),
        **{name: torch.randn(2, config.num_heads, 5, config.d_kv) for name in past},
        **{name: torch.randn(2, config.num_heads, 7, config.d_kv) for name in cross},
    }
    axes = {
        **{name: {0: "batch", 1: "length"} for name in ("input_ids", "logits")},
        "encoder_attention_mask": {0: "batch", 1: "source_length"},
        **cache_axes(past, "past_length"),
        **cache_axes(present, "total_length"),
        **cache_axes(cross, "source_length"),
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
    export.__name__: export
    for export in (resnet50, vit, detr, wav2vec2, distilgpt2, t5_encoder, t5_decoder, whisper_encoder, whisper_decoder)
}

if __name__ == "__main__":
    with torch.no_grad():
        EXPORTS[sys.argv[1]](Path(sys.argv[2]))

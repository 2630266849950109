"""From a Hugging Face folder's config.json to a description, as transformers 4 and 5 spell it."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.decoder import rope
from tensorkiln.frontends.decoder.description import (
    EMBEDDING,
    HEAD,
    MAX_DEPTH,
    MAX_LAYERS,
    Checkpoint,
    Description,
    Layer,
    Stored,
    Weights,
    check_heads,
)
from tensorkiln.frontends.decoder.fields import Fields, read_json
from tensorkiln.frontends.decoder.rope import Rope
from tensorkiln.frontends.decoder.safetensors_file import read_safetensors
from tensorkiln.frontends.formats import SAFETENSORS, SAFETENSORS_INDEX
from tensorkiln.runtime.files.sources import SourceFiles

_FULL, _SLIDING = "full_attention", "sliding_attention"

_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": True,
}
#: By `model_type`, what a config means by leaving a key out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8},
    "ministral": {"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
#: Keys that would change the arithmetic, with the values at which they do not.
_NEUTRAL = {
    "use_bidirectional_attention": False,
    "is_causal": True,
    "num_local_experts": 0,
    "num_experts": 0,
    "per_layer_config": {},
    "quantization": None,
}
#: Buffers that old checkpoints hold, and the parts of a multimodal model that text does not pass through.
_UNUSED = re.compile(r".*\.rotary_emb\.inv_freq|(model\.)?(vision_tower|multi_modal_projector)\..*")


def hugging_face_checkpoint(files: SourceFiles) -> Checkpoint:
    description = describe(read_json(files, files.path))
    folder = files.path.parent
    if not any((folder / name).exists() for name in (SAFETENSORS, SAFETENSORS_INDEX)):
        is_pickled = any(folder.glob("pytorch_model*.bin"))
        remedy = "Its .bin files are pickles, which are never opened. " if is_pickled else ""
        raise ModelError(
            f"'{folder}' has neither {SAFETENSORS} nor {SAFETENSORS_INDEX}. {remedy}"
            "Download the weights, or write them with transformers' `save_pretrained`."
        )
    tensors = _text_model(read_safetensors(files))
    if description.is_tied and (head := tensors.pop(f"{HEAD}.weight", None)):
        # A tied model may store the one matrix under either name, or under both. If they differ, each is used.
        embedding = tensors.setdefault(f"{EMBEDDING}.weight", head)
        if not _are_equal(embedding, head):
            description, tensors[f"{HEAD}.weight"] = replace(description, is_tied=False), head
    return Checkpoint(description, Weights(f"'{folder}'", tensors))


def describe(whole: Fields) -> Description:
    kind = whole.choice("model_type", _DEFAULTS, "architecture")
    if "quantization_config" in whole:
        method = whole.section("quantization_config").text("quant_method", "bitsandbytes")
        raise UnsupportedError(
            f"{whole.what} has weights quantised by {method[:40]!r}, which is not supported. "
            'Open a GGUF file of the model, or its unquantised folder with precision="int4".'
        )
    given = whole.section("text_config") if kind == "gemma3" else whole
    config = given.with_defaults(_DEFAULTS[kind])
    config.refuse(_NEUTRAL)
    is_gemma = kind.startswith("gemma3")

    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    depth = config.count("head_dim", width // heads, most=MAX_DEPTH)
    window = config.count("sliding_window") if "sliding_window" in config else None
    kinds = _layer_kinds(kind, config, window)
    layers, context = {}, config.count("max_position_embeddings")
    for layer_kind in set(kinds):
        parameters = _rope_parameters(config, layer_kind, is_gemma=is_gemma)
        if kind != "phi3":
            parameters.refuse({"partial_rotary_factor": 1})
        rotated = int(depth * parameters.number("partial_rotary_factor", 1))
        check_heads(whole.what, heads, kv_heads, depth, rotated)
        scaled, reach = _scaled_rope(parameters, rotated // 2, config, is_phi=kind == "phi3")
        layers[layer_kind], context = Layer(scaled, window if layer_kind == _SLIDING else None), max(context, reach)
    key, default = ("hidden_activation", "gelu_pytorch_tanh") if is_gemma else ("hidden_act", "silu")
    description = Description(
        architecture=kind,
        vocabulary=config.count("vocab_size"),
        context=context,
        width=width,
        inner_width=config.count("intermediate_size"),
        depth=depth,
        heads=heads,
        kv_heads=kv_heads,
        layers=tuple(layers[each] for each in kinds),
        epsilon=config.number("rms_norm_eps", 1e-6),
        is_tied=whole.flag("tie_word_embeddings", config.flag("tie_word_embeddings", False)),
        activation=_ACTIVATIONS[config.choice(key, _ACTIVATIONS, "activation", default)],
        biased=_biased(kind, config),
        has_qk_norms=is_gemma or kind == "qwen3",
    )
    if not is_gemma:
        return description
    return replace(
        description,
        attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        embedding_scale=math.sqrt(width),
        logit_cap=config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
        has_post_norms=True,
        gain_offset=1,
    )


def _layer_kinds(kind: str, config: Fields, window: int | None) -> list[str]:
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    if kind == "llama" or (kind.startswith("qwen") and not config.flag("use_sliding_window", False)):
        return [_FULL] * count
    if "layer_types" in config and kind != "phi3":
        return config.each("layer_types", count, (_FULL, _SLIDING))
    if kind.startswith("gemma3"):
        period = config.count("sliding_window_pattern", 6)
        return [_SLIDING if (layer + 1) % period else _FULL for layer in range(count)]
    first = config.count("max_window_layers", least=0) if kind.startswith("qwen") else 0
    return [_SLIDING if window and layer >= first else _FULL for layer in range(count)]


def _biased(kind: str, config: Fields) -> frozenset[str]:
    names = ["q_proj", "k_proj", "v_proj"] if kind == "qwen2" else []
    if kind in ("llama", "qwen3", "gemma3", "gemma3_text") and config.flag("attention_bias", False):
        names += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if kind == "llama" and config.flag("mlp_bias", False):
        names += ["gate_proj", "up_proj", "down_proj"]
    return frozenset(names)


def _rope_parameters(config: Fields, layer_kind: str, *, is_gemma: bool) -> Fields:
    """Version 5 has them all in `rope_parameters`, perhaps by the kind of layer. Version 4 has some at the top."""
    is_local = is_gemma and layer_kind == _SLIDING
    parameters = config.section("rope_parameters")
    if _FULL in parameters or _SLIDING in parameters:
        parameters = parameters.section(layer_kind)
    if config.section("rope_scaling").values and not is_local:
        parameters = config.section("rope_scaling").with_defaults(parameters.values if is_gemma else {})
    base = config.base("rope_local_base_freq" if is_local else "rope_theta", 10_000)
    at_top = {"rope_theta": base, "partial_rotary_factor": config.values.get("partial_rotary_factor")}
    return parameters.with_defaults(at_top | {"rope_type": parameters.values.get("type")})


def _scaled_rope(parameters: Fields, pairs: int, config: Fields, *, is_phi: bool) -> tuple[Rope, int]:
    """Also gives the context that the scaling is for, which a config for YaRN may not state."""
    kinds = ("default", "linear", "llama3", "yarn", "longrope", "su")
    kind, base = parameters.choice("rope_type", kinds, "RoPE scaling", "default"), parameters.base("rope_theta", 10_000)
    parameters.refuse({"mrope_section": None, "llama_4_scaling_beta": 0})
    plain, context = Rope.of(base, pairs), config.count("max_position_embeddings")
    if kind in ("default", "linear"):
        return plain.divided(parameters.number("factor") if kind == "linear" else 1), context
    key = "original_max_position_embeddings"
    original = config.count(key, parameters.count(key, context))
    factor = parameters.number("factor", None if kind == "llama3" else context / original)
    if kind == "llama3":
        low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
        return rope.llama3(plain, factor, original, low, high), context
    if kind == "yarn" and not is_phi:  # The first Phi 3 configs call LongRoPE so.
        turns = parameters.number("beta_fast", 32), parameters.number("beta_slow", 1)
        scaled = rope.yarn(base, pairs, factor, original, turns, is_rounded=parameters.flag("truncate", True))
        if all(parameters.values.get(key) for key in ("mscale", "mscale_all_dim")):
            above, below = (rope.yarn_magnitude(factor, parameters.number(key)) for key in ("mscale", "mscale_all_dim"))
            scaled = replace(scaled, magnitude=above / below)
        magnitude = parameters.number("attention_factor", scaled.magnitude)
        return replace(scaled, magnitude=magnitude), int(factor * original)
    plain = replace(plain, magnitude=parameters.number("attention_factor", rope.longrope_magnitude(factor, original)))
    short, long = parameters.numbers("short_factor", pairs), parameters.numbers("long_factor", pairs)
    return rope.longrope(plain, short, long, original), context


def _text_model(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Under the names that they have in a model for text alone."""

    def renamed(name: str) -> str:
        return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)

    return {renamed(name): stored for name, stored in tensors.items() if not _UNUSED.fullmatch(name)}


def _are_equal(a: Stored, b: Stored) -> bool:
    return (a.format, a.shape) == (b.format, b.shape) and a.data.data == b.data.data

"""From a GGUF file's keys and tensors to a description, by the conventions of llama.cpp's converter and loader."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from functools import partial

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
    Weights,
    check_heads,
)
from tensorkiln.frontends.decoder.fields import Fields
from tensorkiln.frontends.decoder.gguf_file import Contents
from tensorkiln.frontends.decoder.rope import Rope

_MODULES = {
    EMBEDDING: "token_embd",
    "model.norm": "output_norm",
    HEAD: "output",
    "input_layernorm": "attn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
#: Each architecture's own names. Mistral is written as "llama".
_ARCHITECTURES = {
    "llama": _MODULES,
    "qwen2": _MODULES,
    "qwen3": _MODULES,
    "gemma3": _MODULES
    | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    "phi3": _MODULES | {"mlp.gate_up_proj": "ffn_up"},
}
#: Keys that would change the arithmetic, with the values at which they do not.
_NEUTRAL = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "attn_logit_softcapping": 0,
    "use_parallel_residual": False,
    "embedding_scale": 1,
    "residual_scale": 1,
    "logit_scale": 1,
    "rope.dimension_sections": None,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
#: No key holds these. The largest Gemma 3 scales attention in its own way, and is known by its number of layers.
_GEMMA_PERIOD, _GEMMA_27B_LAYERS = 6, 62


def gguf_checkpoint(contents: Contents) -> Checkpoint:
    metadata, tensors = contents
    if (kind := metadata.text("general.type", "model")) != "model":
        raise UnsupportedError(f"{metadata.what} is of the type {kind[:40]!r}. Only a whole model is supported.")
    architecture = metadata.choice("general.architecture", _ARCHITECTURES, "architecture")
    keys = metadata.under(f"{architecture}.")
    keys.refuse(_NEUTRAL)
    weights = Weights(metadata.what, tensors, partial(_spell, _ARCHITECTURES[architecture]))
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise ModelError(f"{metadata.what} lacks the tensor 'token_embd.weight'.")

    width, heads = keys.count("embedding_length"), _uniform(keys, "attention.head_count")
    kv_heads = _uniform(keys, "attention.head_count_kv", heads)
    depth = keys.count("attention.key_length", width // heads, most=MAX_DEPTH)
    keys.refuse({"attention.value_length": depth})
    rotated = keys.count("rope.dimension_count", depth)
    check_heads(metadata.what, heads, kv_heads, depth, rotated)
    layers = _layers(architecture, keys, _scaled_rope(keys, weights, rotated // 2))
    context = keys.count("context_length")
    if keys.text("rope.scaling.type", "") == "yarn":
        context = max(context, int(_factor(keys) * _original_context(keys)))
    modules = (name for name in _MODULES if f"model.layers.0.{name}.bias" in weights or f"{name}.bias" in weights)
    biased = {name.rpartition(".")[2] for name in modules}
    description = Description(
        architecture=architecture,
        vocabulary=_vocabulary_size(metadata, embedding.shape[0]),
        context=context,
        width=width,
        inner_width=_uniform(keys, "feed_forward_length"),
        depth=depth,
        heads=heads,
        kv_heads=kv_heads,
        layers=layers,
        epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        is_tied=f"{HEAD}.weight" not in weights,
        biased=frozenset(biased | ({"q_proj", "k_proj", "v_proj"} if "qkv_proj" in biased else set())),
        attention_scale=_optional(keys, "attention.scale"),
        logit_cap=_optional(keys, "final_logit_softcapping"),
        has_qk_norms=architecture in ("qwen3", "gemma3"),
        is_interleaved=architecture == "llama",
    )
    return Checkpoint(_as_gemma(description) if architecture == "gemma3" else description, weights)


def _spell(modules: dict[str, str], name: str) -> str:
    match = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.(\w+)", name)
    assert match
    layer, module, kind = match.groups()
    return f"{f'blk.{layer}.' if layer else ''}{modules.get(module, module)}.{kind}"


def _as_gemma(description: Description) -> Description:
    """The converter has added the 1 to its norms' gains already."""
    scale = description.attention_scale
    if scale is None and len(description.layers) == _GEMMA_27B_LAYERS:
        scale = math.sqrt(description.heads / description.width)
    return replace(
        description,
        activation="gelu_tanh",
        attention_scale=scale,
        embedding_scale=math.sqrt(description.width),
        has_post_norms=True,
    )


def _vocabulary_size(metadata: Fields, rows: int) -> int:
    tokens = metadata.values.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) > rows:
        raise ModelError(f"{metadata.what} lists {len(tokens):,} tokens, but its embedding has only {rows:,} rows.")
    return rows


def _layers(architecture: str, keys: Fields, scaled: Rope) -> tuple[Layer, ...]:
    count = keys.count("block_count", most=MAX_LAYERS)
    window = keys.count("attention.sliding_window", 0, least=0) or None
    if isinstance(keys.values.get(pattern := "attention.sliding_window_pattern"), list):
        slides = keys.each(pattern, count, (False, True))
    else:
        # The last layer of each period attends to all keys. A Qwen's window is not in use unless it has a pattern.
        period = keys.count(pattern, {"gemma3": _GEMMA_PERIOD, "qwen2": 1, "qwen3": 1}.get(architecture, 0), least=0)
        slides = [not period or (layer + 1) % period for layer in range(count)]
    local = scaled
    if architecture == "gemma3":
        local = Rope.of(keys.base("rope.freq_base_swa", 10_000), len(scaled.frequencies))
    return tuple(Layer(local, window) if window and is_sliding else Layer(scaled) for is_sliding in slides)


def _scaled_rope(keys: Fields, weights: Weights, pairs: int) -> Rope:
    def factors(name: str) -> tuple[float, ...]:
        return Fields({name: weights.vector(name, pairs).tolist()}, keys.what).numbers(name, pairs)

    base = keys.base("rope.freq_base", 10_000)
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "RoPE scaling", "linear")
    if kind == "yarn":
        turns = keys.number("rope.scaling.yarn_beta_fast", 32), keys.number("rope.scaling.yarn_beta_slow", 1)
        is_rounded = keys.flag("rope.scaling.yarn_truncate", True)
        scaled = rope.yarn(base, pairs, _factor(keys), _original_context(keys), turns, is_rounded=is_rounded)
        scaled = replace(scaled, magnitude=keys.number("rope.scaling.yarn_attn_factor", scaled.magnitude))
    else:
        scaled = Rope.of(base, pairs).divided(1 if kind == "none" else _factor(keys))
    scaled = replace(scaled, magnitude=scaled.magnitude * keys.number("rope.scaling.attn_factor", 1))
    if "rope_freqs.weight" in weights:  # Llama 3's scaling, which the converter has worked out.
        return scaled.divided(factors("rope_freqs.weight"))
    if kind == "longrope" or "rope_factors_long.weight" in weights:
        short, long = factors("rope_factors_short.weight"), factors("rope_factors_long.weight")
        return rope.longrope(scaled, short, long, _original_context(keys))
    return scaled


def _factor(keys: Fields) -> float:
    return _optional(keys, "rope.scaling.factor") or _optional(keys, "rope.scale_linear") or 1


def _original_context(keys: Fields) -> int:
    return keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length")


def _optional(keys: Fields, key: str) -> float | None:
    """Writers leave it out, or give 0."""
    return None if keys.values.get(key, 0) == 0 else keys.number(key)


def _uniform(keys: Fields, key: str, default: int | None = None) -> int:
    """It may be listed for each layer."""
    if isinstance(listed := keys.values.get(key), list) and listed:
        keys.refuse({key: listed[:1] * len(listed)})
        keys = Fields({key: listed[0]}, keys.what)
    return keys.count(key, default)

"""A decoder in float64 NumPy, from a config.json and with no cache. The large tests hold it to transformers."""

import math

import numpy as np


def depth_of(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def frequencies(config, length):
    """And the factor on the sines and cosines."""
    base, scaling = config["rope_theta"], config.get("rope_scaling", {})
    rotated = int(depth_of(config) * config.get("partial_rotary_factor", 1))
    plain = base ** (-np.arange(0, rotated, 2) / rotated)
    factor, original = scaling.get("factor"), (config | scaling).get("original_max_position_embeddings")
    match scaling.get("rope_type", scaling.get("type")):
        case "linear":
            return plain / factor, 1.0
        case "llama3":
            ends = scaling["low_freq_factor"], scaling["high_freq_factor"]
            return plain * np.interp(plain * original / math.tau, ends, [1 / factor, 1]), 1.0
        case "yarn":
            first, last = (rotated / 2 * math.log(original / (turns * math.tau), base) for turns in (32, 1))
            ends = max(math.floor(first), 0), math.ceil(last)
            return plain * np.interp(range(len(plain)), ends, [1, 1 / factor]), 1 + math.log(factor) / 10
        case "longrope":
            magnitude = math.sqrt(1 + math.log(config["max_position_embeddings"] / original, original))
            return plain / scaling["long_factor" if length > original else "short_factor"], magnitude
    return plain, 1.0


def window_of(config, layer):
    is_full = layer < config.get("max_window_layers", 0) or (layer + 1) % config.get("sliding_window_pattern", 99) == 0
    return None if is_full else config.get("sliding_window")


def logits(config, weights, tokens):
    is_gemma, length, depth = config["model_type"] == "gemma3_text", len(tokens), depth_of(config)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    def norm(x, name):
        if (gain := weights.get(f"{name}.weight")) is None:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * (gain + is_gemma)

    def linear(x, *names):
        return np.hstack([x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0) for name in names])

    def either(x, parent, fused, *parts):
        return linear(x, *(f"{parent}.{x}_proj" for x in ([fused] if config["model_type"] == "phi3" else parts)))

    def rotate(x, is_local):
        own = config | {"rope_theta": config["rope_local_base_freq"], "rope_scaling": {}} if is_local else config
        steps, magnitude = frequencies(own, length)
        first, second, rest = np.split(x, [len(steps), 2 * len(steps)], -1)
        turned = (first + 1j * second) * magnitude * np.exp(1j * np.outer(range(length), steps))
        return np.concatenate([turned.real, turned.imag, rest], -1)

    def attend(x, name, window):
        projected = either(x, name, "qkv", "q", "k", "v").reshape(length, -1, depth).swapaxes(0, 1)
        queries, keys, values = np.split(projected, [heads, heads + kv_heads])
        queries = rotate(norm(queries, f"{name}.q_norm"), is_gemma and window)
        keys = rotate(norm(keys, f"{name}.k_norm"), is_gemma and window)
        keys, values = (each.repeat(heads // kv_heads, 0) for each in (keys, values))
        scores = np.exp(queries @ keys.swapaxes(1, 2) / math.sqrt(config.get("query_pre_attn_scalar", depth)))
        scores = np.triu(np.tril(scores), 1 - (window or length))
        return linear(np.hstack(scores / scores.sum(-1, keepdims=True) @ values), f"{name}.o_proj")

    def feed_forward(x, name):
        gate, up = np.split(either(x, name, "gate_up", "gate", "up"), 2, -1)
        inner = 2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3) if is_gemma else gate
        return linear(gate / (1 + np.exp(-inner)) * up, f"{name}.down_proj")

    x = weights["model.embed_tokens.weight"][tokens].astype(float) * (config["hidden_size"] ** 0.5 if is_gemma else 1)
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        y = attend(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", window_of(config, layer))
        if is_gemma:
            x = x + norm(y, f"{name}.post_attention_layernorm")
            y = feed_forward(norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
            x = x + norm(y, f"{name}.post_feedforward_layernorm")
        else:
            x = x + y + feed_forward(norm(x + y, f"{name}.post_attention_layernorm"), f"{name}.mlp")
    x = linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in weights else "model.embed_tokens")
    return cap * np.tanh(x / cap) if (cap := config.get("final_logit_softcapping")) else x

"""Small seeded models of each architecture: as configs, as Hugging Face folders and as GGUF files."""

import json
import math
import zlib

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.frontends.decoder import reference

#: Sequences of this length pass every case's window and original context.
LENGTH = 40

_SHARED = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_SHORT = {"original_max_position_embeddings": 16}
_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "phi3": "Phi3"}


def config_of(kind, **changes):
    return {"architectures": [f"{_CLASSES.get(kind, 'Gemma3')}ForCausalLM"], "model_type": kind} | _SHARED | changes


CASES = {
    "llama": config_of(
        "llama",
        attention_bias=True,
        mlp_bias=True,
        rope_scaling={"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0} | _SHORT,
    ),
    "mistral": config_of("mistral", head_dim=32, sliding_window=9, rope_scaling={"type": "linear", "factor": 2.0}),
    "qwen2": config_of(
        "qwen2", tie_word_embeddings=True, use_sliding_window=True, sliding_window=7, max_window_layers=1
    ),
    "qwen3": config_of("qwen3", head_dim=32, rope_scaling={"rope_type": "yarn", "factor": 4.0} | _SHORT),
    "gemma3": config_of(
        "gemma3_text",
        head_dim=32,
        query_pre_attn_scalar=32,
        num_hidden_layers=3,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        sliding_window=8,
        sliding_window_pattern=2,
        rope_local_base_freq=30.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        final_logit_softcapping=3.0,
    ),
    "phi3": config_of(
        "phi3",
        sliding_window=24,
        partial_rotary_factor=0.75,
        rope_scaling={
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 2.5, 3.0, 3.5, 4.0],
        },
        **_SHORT,
    ),
}


def tokens_of(length=LENGTH, seed=0):
    return np.random.default_rng(seed).integers(3, _SHARED["vocab_size"], length)


def weights_of(config):
    """By transformers' names. Each value fits both fp16 and bf16, so that every file holds the same model."""
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    depth = reference.depth_of(config)
    queries, keys = config["num_attention_heads"] * depth, config["num_key_value_heads"] * depth
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)}
    if kind == "phi3":
        layer |= {"self_attn.qkv_proj": (queries + 2 * keys, width), "mlp.gate_up_proj": (2 * inner, width)}
    else:
        layer |= {f"self_attn.{x}_proj": (queries if x == "q" else keys, width) for x in "qkv"}
        layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    if kind in ("qwen3", "gemma3_text"):
        layer |= {"self_attn.q_norm": (depth,), "self_attn.k_norm": (depth,)}
    if kind == "gemma3_text":
        layer |= {"pre_feedforward_layernorm": (width,), "post_feedforward_layernorm": (width,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = config["vocab_size"], width
    for number in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            shapes[f"model.layers.{number}.{name}.weight"] = shape
            is_biased = config.get("mlp_bias" if "mlp" in name else "attention_bias") and "_proj" in name
            if is_biased or (kind == "qwen2" and name[-6:] in ("q_proj", "k_proj", "v_proj")):
                shapes[f"model.layers.{number}.{name}.bias"] = shape[:1]

    def seeded(name, shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        values = values / math.sqrt(shape[1]) if len(shape) == 2 else values / 4
        values += "norm" in name and kind != "gemma3_text"
        return values.astype(ml_dtypes.bfloat16).astype(np.float16).astype(np.float32)

    return {name: seeded(name, shape) for name, shape in shapes.items()}


def write_folder(folder, config, weights=None, *, dtype=ml_dtypes.bfloat16, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = weights_of(config) if weights is None else weights
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: names[n % shards] if shards > 1 else "model.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        own = {name: weights[name].astype(dtype) for name in weights if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def converted(config, weights=None):
    """The architecture, keys and fp32 tensors that llama.cpp's converter gives, with any window stated in full."""
    kind, layers, depth = config["model_type"], config["num_hidden_layers"], reference.depth_of(config)
    architecture = {"mistral": "llama", "gemma3_text": "gemma3"}.get(kind, kind)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    tensors = {}
    for name, tensor in (weights_of(config) if weights is None else weights).items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            tensor = tensor.reshape(len(tensor) // depth, 2, depth // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
        shift = architecture == "gemma3" and "norm" in name
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor + np.float32(shift)
    keys = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": layers,
        "vocab_size": config["vocab_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": depth,
        "attention.value_length": depth,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "attention.sliding_window_pattern": config.get("sliding_window_pattern"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "rope.dimension_count": int(depth * config.get("partial_rotary_factor", 1)),
        "rope.freq_base": config["rope_theta"],
        "rope.freq_base_swa": config.get("rope_local_base_freq"),
    }
    if "max_window_layers" in config:
        keys["attention.sliding_window_pattern"] = [n >= config["max_window_layers"] for n in range(layers)]
    scaling = config.get("rope_scaling", {})
    original = (config | scaling).get("original_max_position_embeddings")
    match scaling.get("rope_type", scaling.get("type")):
        case "linear" | "yarn" as type:
            keys |= {"rope.scaling.type": type, "rope.scaling.factor": scaling["factor"]}
            keys["rope.scaling.original_context_length"] = original
        case "llama3":
            plain, scaled = (reference.frequencies(config | change, 0)[0] for change in ({"rope_scaling": {}}, {}))
            tensors["rope_freqs.weight"] = np.float32(plain / scaled)
        case "longrope":
            keys["rope.scaling.original_context_length"] = original
            keys["rope.scaling.attn_factor"] = reference.frequencies(config, 0)[1]
            tensors |= {f"rope_factors_{x}.weight": np.float32(scaling[f"{x}_factor"]) for x in ("long", "short")}
    keys = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return architecture, keys | {"tokenizer.ggml.model": "none"}, tensors


def write_gguf(path, architecture, keys, tensors, format="F16", **splitting):
    """A tensor may be given as its blocks and their type. Gives the first of the files."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            kind = gguf.GGMLQuantizationType[format if tensor.ndim > 1 else "F32"]
            tensor = gguf.quantize(tensor, kind), kind
        writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]

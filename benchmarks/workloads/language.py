"""Trained language models, as Hugging Face folders and as GGUF files that llama.cpp has quantised."""

import ctypes
import json
from pathlib import Path

import numpy as np

from benchmarks.workloads.sources import cached, from_hub

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
_FILES = "model.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json"


def smollm2_folder(size: str) -> Path:
    """`size` is "135M" or "360M"."""
    return [from_hub(SMOLLM2.format(size), name) for name in _FILES][-1].parent


def smollm2_gguf(size: str, mix: str = "F16") -> Path:
    """`mix` is one of llama.cpp's names for a file's formats, such as "Q4_K_M"."""
    unquantized = cached(f"smollm2-{size}-F16.gguf", lambda file: _convert(smollm2_folder(size), file))
    return cached(f"smollm2-{size}-{mix}.gguf", lambda file: quantize(unquantized, file, mix))


def quantize(source: Path, file: Path, mix: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {mix}")


def _convert(folder: Path, file: Path) -> None:
    """A Llama with SmolLM's tokeniser, as llama.cpp's converter would write it."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads["q_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {each["content"] for each in tokenizer["added_tokens"] if each["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        weight = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):  # ggml's RoPE pairs neighbours, and transformers' the two halves.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.astype(np.float16) if weight.ndim > 1 else weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

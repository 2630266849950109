"""Small decoders of many families, as ONNX Runtime GenAI's builder writes them for a CPU, agree with ONNX Runtime."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

from tensorkiln.diagnostics.benchmark import relative_error
from tests.frontends.onnx.spelling import build, session_for

pytestmark = pytest.mark.large

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
#: The class, its configuration, the precision, and the operators that make it worth a test.
MODELS = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}, "int4", {"GatherBlockQuantized", "MatMulNBits"}),
    "gemma2": ("Gemma2ForCausalLM", WINDOWED, "fp32", {"GroupQueryAttention"}),
    "gpt-oss": ("GptOssForCausalLM", WINDOWED | EXPERTS, "fp32", {"MoE"}),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, "fp32", {"CausalConvWithState"}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", LINEAR, "fp32", {"LinearAttention", "MRotaryEmbedding"}),
    "qwen3.5 with experts": (
        "Qwen3_5MoeForConditionalGeneration",
        LINEAR | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
        "int4",
        {"QMoE", "LinearAttention"},
    ),
}


@pytest.fixture
def builder(monkeypatch):
    """Its modules import one another by their bare names."""
    monkeypatch.syspath_prepend(Path(importlib.util.find_spec("onnxruntime_genai").origin).parent / "models")
    return importlib.import_module("builder")


def save_checkpoint(name, folder):
    architecture, settings, *_ = MODELS[name]
    kind, settings = getattr(transformers, architecture), SIZES | settings
    if "vision_config" in kind.config_class.sub_configs:
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
        settings = {"text_config": settings, "vision_config": vision}
    torch.manual_seed(0)
    kind(kind.config_class(**settings)).save_pretrained(folder)
    save_tokenizer(folder)


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def feeds_for(session, length, total, caches):
    """At first a cache is empty, unless it is windowed."""
    generator, positions = np.random.default_rng(total), np.arange(total - length, total)[None]
    known = {"input_ids": generator.integers(0, 256, (1, length)), "attention_mask": np.ones((1, total), np.int64)}
    known |= {"inputs_embeds": generator.standard_normal((1, length, 128), np.float32)} | caches
    feeds = {}
    for port in session.get_inputs():
        if port.name == "position_ids":
            feeds[port.name] = (
                positions if len(port.shape) == 2 else np.stack([positions, positions // 2, positions % 3])
            )
        else:
            open_sizes = {"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": 32}
            shape = [size if isinstance(size, int) else open_sizes.get(size, 6) for size in port.shape]
            feeds[port.name] = known.get(port.name, np.zeros(shape, np.float32))
    return feeds


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_and_some_steps(name, builder, tmp_path):
    save_checkpoint(name, tmp_path / "checkpoint")
    *_, precision, operators = MODELS[name]
    arguments = None, str(tmp_path / "checkpoint"), str(tmp_path / "built"), precision, "cpu", str(tmp_path / "cache")
    # By default ONNX Runtime would round the activations of 4-bit products to int8.
    options = builder.parse_extra_options(*arguments, ["hf_token=false", "accuracy_level=1"])
    builder.create_model(*arguments, **options)
    (path,) = (tmp_path / "built").glob("*.onnx")
    proto = onnx.load(path)
    assert operators <= {node.op_type for node in proto.graph.node}

    model, session, caches, total = build(path), session_for(proto), {}, 0
    pasts = [port.name for port in model.inputs if port.name.startswith("past")]
    for length in (5, 1, 1, 3):
        total += length
        feeds = feeds_for(session, length, total, caches)
        logits, *presents = model.run(feeds).values()
        assert relative_error(logits, session.run(None, feeds)[0]) < 1e-4
        caches = dict(zip(pasts, presents, strict=True))

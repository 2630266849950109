"""Each architecture agrees with transformers, llama.cpp and ONNX Runtime, past its window and its original context."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from benchmarks.workloads.language import SMOLLM2, smollm2_folder, smollm2_gguf
from benchmarks.workloads.seeded_gguf import Shape, write_seeded_gguf
from tensorkiln.language.loading import load
from tests.frontends.decoder import reference, tiny
from tests.frontends.decoder.running import assert_close, interpreted, stepped
from tests.large.test_genai_builder import builder, save_tokenizer  # noqa: F401

pytestmark = pytest.mark.large

TOKENS = tiny.tokens_of()


def theirs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens)[None]).logits[0].numpy()


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def llama_cpps(file, tokens, context=64):
    import llama_cpp

    model = llama_cpp.Llama(str(file), n_ctx=context, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    model.eval(list(tokens))
    return model.scores[: len(tokens)].copy()


@pytest.mark.parametrize("name", tiny.CASES)
def test_a_folder_and_a_gguf_file_agree_with_transformers(name, tmp_path):
    config = tiny.CASES[name]
    model = opened(old := tiny.write_folder(tmp_path / "old", config))
    model.save_pretrained(new := tmp_path / "new", max_shard_size="100KB")
    assert "rope_parameters" in json.loads((new / "config.json").read_text())
    expected, short = theirs(model, TOKENS), theirs(model, TOKENS[:12])
    assert_close(reference.logits(config, tiny.weights_of(config), TOKENS), expected, 5e-5)
    assert_close(interpreted(old, TOKENS), expected)
    for source in (new, tiny.write_gguf(tmp_path / "model.gguf", *tiny.converted(config))):
        decoder, _ = load(source)
        assert_close(stepped(decoder, TOKENS[:12], 5), short)
        assert_close(stepped(decoder, TOKENS, 30), expected)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5}}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 3.0, "beta_fast": 4, "truncate": False}}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 1.5}, "hidden_act": "gelu"}),
        ("llama", {"sliding_window": 4}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 5, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"sliding_window": 4, "head_dim": 16, "attention_bias": True}),
        ("gemma3_text", {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 6, "num_hidden_layers": 7}),
        ("phi3", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    ],
)
def test_other_settings_agree_with_transformers(kind, changes, tmp_path):
    folder = tiny.write_folder(tmp_path, tiny.config_of(kind, **changes))
    assert_close(interpreted(folder, TOKENS), theirs(opened(folder), TOKENS))


def test_the_text_of_a_multimodal_gemma(tmp_path):
    text = {key: value for key, value in tiny.CASES["gemma3"].items() if key != "final_logit_softcapping"}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32, "patch_size": 8})
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    weights = {name.removeprefix("model."): torch.tensor(x) for name, x in tiny.weights_of(text).items()}
    model.model.language_model.load_state_dict(weights)
    for is_original in (False, True):
        model.save_pretrained(folder := tmp_path / str(is_original), save_original_format=is_original)
        assert_close(interpreted(folder, TOKENS), theirs(model, TOKENS))


@pytest.mark.parametrize("name", tiny.CASES)
def test_llama_cpp_reads_the_tests_files_as_we_do(name, tmp_path):
    """It has windows for Gemma alone, and takes LongRoPE's factors by its context."""
    config = tiny.CASES[name] | ({} if name == "gemma3" else {"sliding_window": None})
    file = tiny.write_gguf(tmp_path / "model.gguf", *tiny.converted(config), "F32")
    assert_close(interpreted(file, TOKENS), llama_cpps(file, TOKENS), 2e-2)


@pytest.mark.parametrize("mix", ["Q4_0", "Q4_K_M", "Q5_1"])
def test_llama_cpp_agrees_on_a_seeded_file(mix, tmp_path):
    file = write_seeded_gguf(tmp_path / "model.gguf", Shape(3, 256, 512, 4, 2, vocabulary=1000), mix)
    expected = llama_cpps(file, TOKENS)
    assert 0.8 < expected.std() < 1.2
    assert (stepped(load(file)[0], TOKENS, 30) - expected).std() < 0.04  # Both round activations to int8.


def test_a_trained_model_from_the_hub_and_as_gguf():
    folder = smollm2_folder("135M")
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode("The quick brown fox jumps over a dog. " * 60)
    expected = theirs(opened(folder), tokens)
    for source in (f"hf:{SMOLLM2.format('135M')}", smollm2_gguf("135M")):
        assert_close(stepped(load(source)[0], tokens, len(tokens) - 4), expected, 0.1)


def onnx_runtimes(folder, depth):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    feeds = {"input_ids": TOKENS[None], "attention_mask": np.ones((1, len(TOKENS)), np.int64)}
    for port in session.get_inputs():
        if port.name == "position_ids":
            feeds[port.name] = np.arange(len(TOKENS))[None]
        elif port.name.startswith("past"):
            feeds[port.name] = np.zeros((1, port.shape[1], 0, depth), "float16" if "16" in port.type else "float32")
    return session.run(["logits"], feeds)[0][0]


#: Configs that the builder translates faithfully, and ONNX Runtime can run.
LONG = {"type": "longrope", "short_factor": [1.0] * 4 + [1.5] * 4, "long_factor": [2.0] * 4 + [3.0] * 4}
FOR_GENAI = {
    "llama": tiny.CASES["llama"],
    "mistral": tiny.config_of("mistral", sliding_window=None, tie_word_embeddings=True),
    "windowed": tiny.CASES["qwen2"],
    "qwen2": tiny.config_of("qwen2", num_key_value_heads=4),
    "qwen3": tiny.config_of("qwen3", head_dim=32),
    "phi3": tiny.config_of("phi3", rope_scaling=LONG, original_max_position_embeddings=16),
}


def built(builder, config, folder, precision, provider, *options):  # noqa: F811
    save_tokenizer(tiny.write_folder(folder / "checkpoint", config))
    arguments = None, str(folder / "checkpoint"), str(folder / "built"), precision, provider, str(folder / "cache")
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false", *options]))
    return folder / "built"


@pytest.mark.parametrize(
    ("name", "precision", "provider"),
    [
        *((name, "fp32", "cpu") for name in FOR_GENAI),
        *((name, "fp16", "cpu") for name in ("llama", "qwen2", "qwen3")),
        *((name, "fp16", "cuda") for name in ("mistral", "qwen3", "phi3")),
        ("qwen3", "fp16", "dml"),
    ],
)
def test_a_genai_folder_of_floats_agrees_with_its_checkpoint(name, precision, provider, builder, tmp_path):  # noqa: F811
    config = FOR_GENAI[name]
    folder = built(builder, config, tmp_path, precision, provider)
    for tokens in (TOKENS, TOKENS[:12]):
        assert_close(interpreted(folder, tokens), reference.logits(config, tiny.weights_of(config), tokens), 1e-2)


@pytest.mark.parametrize(
    ("name", "precision", "options"),
    [
        ("mistral", "int4", []),
        ("phi3", "int4", ["block_size=64"]),
        ("llama", "int4", ["is_symmetric=false"]),
        ("qwen3", "int4", ["op_types_to_quantize=MatMul/Gather", "block_size=16"]),
        ("qwen2", "int4", ["use_qdq=true"]),
        ("qwen2", "int8", ["prune_lm_head=true"]),
    ],
)
def test_a_quantized_genai_folder_agrees_with_onnx_runtime(name, precision, options, builder, tmp_path):  # noqa: F811
    config = FOR_GENAI[name]
    folder = built(builder, config, tmp_path, precision, "cpu", "accuracy_level=1", *options)
    expected = onnx_runtimes(folder, reference.depth_of(config))
    assert_close(interpreted(folder, TOKENS)[-len(expected) :], expected, 0.1 if "use_qdq=true" in options else 5e-3)
    assert (stepped(load(folder)[0], TOKENS, 30)[-len(expected) :] - expected).std() < 0.03

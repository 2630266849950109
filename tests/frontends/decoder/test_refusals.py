"""What is not supported is refused by name, and a damaged file says what is wrong with it."""

import json
import mmap
import os
import struct
import tracemalloc
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
from onnx import helper

import tensorkiln as kiln
from tensorkiln.frontends.decoder.gguf_file import read_gguf
from tensorkiln.runtime.files.sources import SourceFiles
from tests.frontends.decoder import tiny
from tests.frontends.decoder.genai_writer import genai_model, write_genai

LLAMA = tiny.config_of("llama")
Q = "blk.0.attn_q.weight"
Kind = gguf.GGUFValueType


def assert_refused(model, error, message, **options):
    with pytest.raises(error, match=message):
        kiln.language_model(model, **options)


def changed_gguf(path, keys=None, tensors=None, architecture="llama"):
    _, own_keys, own_tensors = tiny.converted(LLAMA)
    keys = {key if key.startswith(("general", "tokenizer")) else f"llama.{key}": x for key, x in (keys or {}).items()}
    keys, tensors = (
        {k: x for k, x in each.items() if x is not None} for each in (own_keys | keys, own_tensors | (tensors or {}))
    )
    return tiny.write_gguf(path / "m.gguf", architecture, keys, tensors)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "mamba"}, "the architecture 'mamba'.*llama, qwen2"),
        ({"keys": {"general.type": "adapter"}}, "'adapter'"),
        ({"keys": {"expert_count": 8}}, "'llama.expert_count' to 8"),
        ({"keys": {"rope.scaling.type": "spiral"}}, "RoPE scaling 'spiral'"),
        ({"keys": {"attention.head_count_kv": [2, 1]}}, r"head_count_kv' to \[2, 1\]"),
        ({"keys": {"attention.value_length": 8}}, "value_length"),
        ({"keys": {"block_count": 1}}, "the tensor 'blk.1.attn_k.weight', for which there is no place"),
        ({"tensors": {Q: (np.zeros((64, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}}, f"{Q}.*IQ2_XXS"),
    ],
)
def test_an_unsupported_gguf_file(changes, message, tmp_path):
    assert_refused(changed_gguf(tmp_path, **changes), kiln.UnsupportedError, message)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"block_count": 3}, {}, "lacks the tensor 'blk.2.attn_norm.weight'"),
        ({"block_count": 2**32 - 1}, {}, "'llama.block_count' as 4294967295, but it must be a whole number"),
        ({"embedding_length": None}, {}, "does not give 'llama.embedding_length'"),
        ({"embedding_length": "wide"}, {}, "'llama.embedding_length' as 'wide'"),
        ({"feed_forward_length": 2**31 - 1}, {}, r"shape \(96, 64\), but .* call for \(2147483647, 64\)"),
        ({"attention.head_count": 2**30}, {}, rf"'{Q}' of shape \(64, 64\)"),
        ({"attention.head_count": 0}, {}, "head_count' as 0"),
        ({"attention.head_count_kv": 3}, {}, "4 query heads, which its 3 KV heads do not divide"),
        ({"rope.dimension_count": 18}, {}, "rotate 18 elements"),
        ({"attention.layer_norm_rms_epsilon": float("nan")}, {}, "as nan, but it must be a positive number"),
        ({"tokenizer.ggml.tokens": ["a"] * 200}, {}, "lists 200 tokens, but its embedding has only 101 rows"),
        ({"general.alignment": 24}, {}, "a power of two"),
        ({}, {"token_embd.weight": None}, "lacks the tensor 'token_embd.weight'"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "'rope_freqs.weight' .* 8 positive numbers"),
    ],
)
def test_an_inconsistent_gguf_file(keys, tensors, message, tmp_path):
    assert_refused(changed_gguf(tmp_path, keys, tensors), kiln.ModelError, message)


def test_a_gguf_file_that_is_cut_off_anywhere(tmp_path):
    content = changed_gguf(tmp_path).read_bytes()
    for length in (*range(4, 200, 7), *range(200, 2200, 97), len(content) // 2, len(content) - 40):
        (tmp_path / "cut.gguf").write_bytes(content[:length])
        assert_refused(tmp_path / "cut.gguf", kiln.ModelError, f"cut.gguf' is cut off or damaged: it has {length:,} b")


def test_a_large_gguf_file_is_refused_before_it_is_hashed(tmp_path, monkeypatch):
    file = changed_gguf(tmp_path, {"feed_forward_length": 128})
    os.truncate(file, 2**22)
    monkeypatch.delattr("tensorkiln.runtime.files.sources.tree_digest")
    assert_refused(file, kiln.ModelError, "call for")


@pytest.mark.parametrize(
    ("offset", "layout", "value", "message"),
    [
        (0, "I", 9, "has 9 axes"),
        (4, "Q", 0, "the empty shape"),
        (12, "Q", 2**63, "cut off or damaged"),
        (20, "I", 12, "rows of 64, but a block of Q4_K holds 256"),
        (20, "I", 8, "but the data before it ends at"),
        (20, "I", 1000, "format number 1000"),
        (24, "Q", 0, "starts at 0, but the data before it ends at"),
    ],
)
def test_a_damaged_entry(offset, layout, value, message, tmp_path):
    content = bytearray((file := changed_gguf(tmp_path)).read_bytes())
    struct.pack_into(f"<{layout}", content, content.index(Q.encode()) + len(Q) + offset, value)
    file.write_bytes(content)
    assert_refused(file, (kiln.ModelError, kiln.UnsupportedError), message)


def header(tensors=0, keys=1, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, keys)


KEY = struct.pack("<Q", 1) + b"k"
ARRAY = header() + KEY + struct.pack("<I", Kind.ARRAY)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header(version=1), "has version 1"),
        (header(version=3 << 24), "is big-endian"),
        (header(tensors=2**60), "counts 1,152,921,504,606,846,976 tensors"),
        (header(keys=2**28), "268,435,456 keys"),
        (header(keys=2), "gives '' twice"),
        (header() + struct.pack("<Q", 2**64 - 1), "cut off or damaged"),
        (header() + struct.pack("<Q", 2**27), "metadata may take"),
        (header() + KEY + struct.pack("<I", 99), "the value of 'k' has the type 99"),
        (ARRAY + struct.pack("<IQ", Kind.STRING, 2**25), "counts 33,554,432 elements"),
        (ARRAY + struct.pack("<IQ", Kind.UINT8, 2**28), "counts 268,435,456 elements"),
        (ARRAY + struct.pack("<IQ", Kind.ARRAY, 2**21), "too many"),
        (ARRAY + struct.pack("<IQ", Kind.ARRAY, 1) * 5000, "nested more than 4 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_count_that_a_large_file_could_hold_costs_no_memory(start, message, tmp_path):
    content = mmap.mmap(-1, 2**29)
    content.write(start)
    tracemalloc.start()
    with pytest.raises((kiln.ModelError, kiln.UnsupportedError), match=message):
        read_gguf(Mock(SourceFiles, path=tmp_path / "m.gguf", read=lambda _: content))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_the_parts_of_a_split_file(tmp_path):
    first = tiny.write_gguf(tmp_path / "m.gguf", *tiny.converted(LLAMA), split_max_tensors=8)
    second, third = (tmp_path / f"m-0000{n}-of-00003.gguf" for n in (2, 3))
    assert_refused(second, kiln.ModelError, "part 2 of 3 of a model. Name the first part")
    (tmp_path / "renamed.gguf").write_bytes(first.read_bytes())
    assert_refused(tmp_path / "renamed.gguf", kiln.ModelError, "must end in '-00001-of-00003.gguf'")
    third.replace(second)
    assert_refused(first, kiln.ModelError, "00002-of-00003.gguf' is not part 2")
    second.unlink()
    assert_refused(first, kiln.ModelError, "00002-of-00003.gguf' is missing")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "the architecture 'mixtral'"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "the architecture 'bert'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised by 'awq'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised by 'gptq'"),
        ({"quantization": {"bits": 4}}, "'quantization'"),
        ({"num_local_experts": 8}, "'num_local_experts' to 8"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "'rope_parameters.mrope_section'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu2"}, "the activation 'relu2'"),
        ({"num_hidden_layers": 1}, "the tensor 'model.layers.1.input_layernorm.weight'"),
    ],
)
def test_an_unsupported_config(changes, message, tmp_path):
    assert_refused(tiny.write_folder(tmp_path, LLAMA | changes, tiny.weights_of(LLAMA)), kiln.UnsupportedError, message)


SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda x: x[:-9], "config.json' is not valid JSON"),
        ("config.json", lambda x: b"[]", "must hold a JSON object"),
        ("config.json", lambda x: x.replace(b"101", b"102"), r"shape \(101, 64\), but .* call for \(102, 64\)"),
        ("config.json", lambda x: x.replace(b"hidden_size", b"size"), "does not give 'hidden_size'"),
        (INDEX, None, "has neither model.safetensors nor"),
        (INDEX, lambda x: x.replace(SHARD.encode(), b"../other"), "not the name of a file in its own folder"),
        (INDEX, lambda x: x.replace(b"00002-of", b"00001-of"), "lacks the tensor .* places there"),
        (INDEX, lambda x: b"{}", "lists no tensors"),
        (SHARD, None, f"{SHARD}' is missing"),
        (SHARD, lambda x: b"", "cut off or damaged: it has 0 bytes"),
        (SHARD, lambda x: x[:-1], "cut off or damaged.*the tensor"),
        (SHARD, lambda x: b"\xff" * 8 + x[8:], "cut off or damaged.*its header"),
        (SHARD, lambda x: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (SHARD, lambda x: x.replace(b"[64]", b"[65]", 1), "a range of 130 bytes"),
        (SHARD, lambda x: x.replace(b"[0,", b"[2,", 1), "starts where the last tensor ends"),
        ("tokenizer.json", lambda x: b"{", "tokenizer.json"),
    ],
)
def test_a_damaged_folder(name, damage, message, tmp_path):
    file = tiny.write_folder(tmp_path, LLAMA, shards=2) / name
    file.write_bytes(damage(file.read_bytes() if file.exists() else b"")) if damage else file.unlink()
    assert_refused(tmp_path, kiln.ModelError, message)


def test_weights_in_another_type_or_in_a_pickle(tmp_path):
    assert_refused(tiny.write_folder(tmp_path, LLAMA, dtype=np.int8), kiln.UnsupportedError, "in the format I8")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, kiln.ModelError, "pickles, which are never opened")


def test_a_genai_folder(tmp_path):
    def first(model, kind):
        return next(node for node in model.graph.node if node.op_type == kind)

    model, _ = genai_model(is_int4=True)
    assert_refused(write_genai(tmp_path, model, type="gptoss"), kiln.UnsupportedError, "the architecture 'gptoss'")
    (write_genai(tmp_path, model) / "model.onnx.data").unlink()
    assert_refused(tmp_path, kiln.ModelError, "'model.onnx.data', and that is missing")
    (tmp_path / "model.onnx").unlink()
    assert_refused(tmp_path, kiln.ModelError, "model.onnx' is missing")
    first(model, "SkipSimplifiedLayerNormalization").input[0] = first(model, "MatMulNBits").output[0]
    assert_refused(write_genai(tmp_path, model), kiln.UnsupportedError, "the result of 'MatMulNBits_.*' once more")
    first(model, "GroupQueryAttention").attribute.append(helper.make_attribute("softcap", 50.0))
    assert_refused(write_genai(tmp_path, model), kiln.UnsupportedError, "'softcap' to 50")
    first(model, "Sigmoid").op_type = "Relu"
    assert_refused(write_genai(tmp_path, model), kiln.UnsupportedError, "the Relu .* decoder has Sigmoid")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.gguf", b"", "is empty"),
        ("m.gguf", b"GG", "not a GGUF file: it starts with b'GG'"),
        ("m.gguf", b"<html>", "an HTML or XML page"),
        ("m.gguf", b"version https://git-lfs", "Git LFS pointer"),
        ("m.txt", json.dumps([1]).encode(), "is not a language model"),
    ],
)
def test_what_is_no_language_model(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, kiln.ModelError, message)


def test_other_models_and_other_precisions(dense, tmp_path):
    kiln.compile(dense).save(tmp_path / "dense.kiln")
    assert_refused(tmp_path / "dense.kiln", kiln.ArtifactError, "not a language model. `kiln.load` opens it")
    with pytest.raises(kiln.InputError, match="'int4' is for language models"):
        kiln.compile(dense, precision="int4")
    dense.unlink()
    file = changed_gguf(tmp_path)
    assert_refused(tmp_path, kiln.ModelError, "Name one of its GGUF files")
    assert_refused(file, kiln.InputError, "no precision 'int16'. Give one of 'int4'", precision="int16")
    assert_refused(file, kiln.InputError, "context must be a whole number", context=0)

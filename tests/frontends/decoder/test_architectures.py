"""Each architecture, from each kind of file, against a plain NumPy decoder."""

import gguf
import numpy as np
import pytest

from tensorkiln.frontends.decoder import rope
from tensorkiln.language.loading import load
from tensorkiln.ops.quantized.blocks import BlockMatMul
from tests.frontends.decoder import reference, tiny
from tests.frontends.decoder.genai_writer import CONFIG, genai_model, write_genai
from tests.frontends.decoder.running import assert_close, interpreted, network_of, stepped

TOKENS = tiny.tokens_of()


def expected(config, weights=None, tokens=TOKENS):
    return reference.logits(config, weights or tiny.weights_of(config), tokens)


@pytest.mark.parametrize("name", tiny.CASES)
def test_the_graph_of_a_folder_and_of_a_gguf_file(name, tmp_path):
    config = tiny.CASES[name]
    sources = tiny.write_folder(tmp_path, config, shards=3), tiny.write_gguf(tmp_path / "m", *tiny.converted(config))
    for source in sources:
        for tokens in (TOKENS, TOKENS[:12]):
            assert_close(interpreted(source, tokens), expected(config, tokens=tokens))


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("gemma3", "cpu"),
        *(pytest.param(name, "cpu", marks=pytest.mark.extended) for name in ("mistral", "qwen2", "qwen3")),
        pytest.param("gemma3", "opencl", marks=pytest.mark.large),
    ],
)
def test_a_compiled_prompt_and_its_steps(name, device, tmp_path):
    """The tests of `Decoder` compile the other two."""
    decoder, _ = load(tiny.write_folder(tmp_path, config := tiny.CASES[name]), device=device)
    assert_close(stepped(decoder, TOKENS, 33), expected(config))


@pytest.mark.parametrize("is_int4", [False, True])
def test_a_genai_folder(is_int4, tmp_path):
    model, weights = genai_model(is_int4=is_int4)
    assert_close(interpreted(write_genai(tmp_path, model), TOKENS), expected(CONFIG, weights))
    assert network_of(tmp_path).metadata == {"architecture": "mistral", "context": "64"}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_frequencies_are_recovered_from_long_tables(dtype):
    spec = rope.yarn(1e6, 16, 4, 32_768, (32, 1), is_rounded=True)
    angles = np.outer(np.arange(131_072, dtype=np.float32), np.float32(spec.frequencies))
    cosines, sines = ((function(angles) * spec.magnitude).astype(dtype) for function in (np.cos, np.sin))
    found = rope.of_tables(cosines, sines)
    np.testing.assert_allclose(found.frequencies, spec.frequencies, rtol=2e-7, atol=1e-8)
    assert found.magnitude == pytest.approx(spec.magnitude, 1e-4)
    cosines[100_000:] = 1
    assert rope.of_tables(cosines, sines) is None


def test_a_split_gguf_file_and_one_in_memory(tmp_path):
    config = tiny.CASES["qwen2"]
    first = tiny.write_gguf(tmp_path / "m.gguf", *tiny.converted(config), split_max_tensors=10, small_first_shard=True)
    assert first.name == "m-00001-of-00004.gguf"
    assert_close(interpreted(first, TOKENS), expected(config))
    content = tiny.write_gguf(tmp_path / "whole.gguf", *tiny.converted(config), "BF16").read_bytes()
    assert_close(interpreted(content, TOKENS), expected(config))


@pytest.mark.parametrize("format", ["Q4_0", "Q5_1", "Q8_0"])
def test_blocks_are_permuted_and_cut_by_whole_rows(format, tmp_path):
    kind = gguf.GGMLQuantizationType[format]
    for config in (tiny.CASES["llama"], tiny.CASES["phi3"]):
        weights = tiny.weights_of(config)
        file = tiny.write_gguf(tmp_path / "m.gguf", *tiny.converted(config), format)
        weights |= {name: gguf.dequantize(gguf.quantize(x, kind), kind) for name, x in weights.items() if x.ndim == 2}
        assert_close(interpreted(file, TOKENS), expected(config, weights))


def test_the_text_of_a_multimodal_gemma(tmp_path):
    text = tiny.CASES["gemma3"]
    weights = {f"language_model.{name}": x for name, x in tiny.weights_of(text).items()}
    weights |= {"vision_tower.patches.weight": np.ones(3), "multi_modal_projector.norm.weight": np.ones(3)}
    tiny.write_folder(tmp_path, {"model_type": "gemma3", "text_config": text, "vision_config": {}}, weights)
    assert_close(interpreted(tmp_path, TOKENS), expected(text))


def test_a_tied_model_that_stores_its_head(tmp_path):
    weights = tiny.weights_of(config := tiny.CASES["qwen2"])
    table = weights.pop("model.embed_tokens.weight")
    for stored in ({}, {"model.embed_tokens.weight": table}, {"model.embed_tokens.weight": -table}):
        tiny.write_folder(tmp_path, config, held := weights | {"lm_head.weight": table} | stored)
        assert_close(interpreted(tmp_path, TOKENS), expected(config, {"model.embed_tokens.weight": table} | held))


def formats_in(model, precision):
    operators = (node.operator for node in network_of(model, precision).graph.nodes)
    *layers, head = (each.formats[0].name for each in operators if isinstance(each, BlockMatMul))
    return set(layers), head


def test_a_precision_quantizes_only_what_has_more_bits(tmp_path):
    config = tiny.config_of("llama", intermediate_size=48)
    folder = tiny.write_folder(tmp_path / "folder", config, dtype=np.float32)
    assert formats_in(folder, None) == ({"f32"}, "f32")
    assert formats_in(folder, "fp16") == ({"f16"}, "f16")
    assert formats_in(folder, "int8") == ({"q8_0", "f32"}, "q8_0")
    assert formats_in(folder, "int4") == ({"iq4_nl", "f32"}, "q8_0")
    errors = [(interpreted(folder, TOKENS, precision) - expected(config)).std() for precision in ("int8", "int4")]
    assert 1e-3 < errors[0] < 0.02 < errors[1] < 0.25
    for format, after in (("Q4_0", ({"q4_0"}, "q4_0")), ("Q8_0", ({"iq4_nl"}, "q8_0"))):
        file = tiny.write_gguf(tmp_path / "m.gguf", *tiny.converted(tiny.config_of("llama")), format)
        assert formats_in(file, "int4") == after

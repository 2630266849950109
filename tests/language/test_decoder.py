"""`Decoder` and `load`: slots, chunks, LongRoPE's switch, the cache, saved files, the Hub and the command line."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError

import tensorkiln as kiln
from tensorkiln.language import decoder as decoder_module
from tensorkiln.language.loading import load
from tests.artifacts import models
from tests.frontends.decoder import reference, tiny
from tests.frontends.decoder.running import assert_close, interpreted, stepped

LLAMA, PHI = tiny.CASES["llama"] | {"max_position_embeddings": 300}, tiny.CASES["phi3"]
TOKENS = tiny.tokens_of()

START = """
import sys, tensorkiln as kiln
for path in sys.argv[1:]:
    print(kiln.language_model(path).logits([5, 6]).argmax())
print(*sys.modules)
"""


def expected(tokens, config=LLAMA):
    return reference.logits(config, tiny.weights_of(config), tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its copies find it in the cache."""
    return tiny.write_folder(tmp_path_factory.mktemp("llama"), LLAMA, shards=2)


@pytest.fixture
def decoder(folder):
    return load(folder)[0]


def test_rows_at_their_own_positions_and_a_copied_prefix(decoder):
    first, second = TOKENS, tiny.tokens_of(seed=1)
    assert_close(stepped(decoder, first[:30], 25, slot=2), expected(first[:30]))
    decoder.forward([second[:7]], [0], [0])
    decoder.copy(2, 3, 10)
    logits = decoder.forward([first[30:33], second[7:10], second[:3]], [2, 0, 3], [30, 7, 10], all_logits=True)
    for row, tokens in zip(logits, (first[:33], second[:10], [*first[:10], *second[:3]]), strict=True):
        assert_close(row, expected(tokens)[-3:])


def test_a_long_prompt_goes_in_chunks_and_the_cache_grows(decoder, monkeypatch):
    monkeypatch.setattr(decoder_module, "_CHUNK", 50)
    tokens, calls, run = tiny.tokens_of(300), [], decoder.executable.run
    monkeypatch.setattr(decoder.executable, "run", lambda feeds, **more: calls.append(feeds) or run(feeds, **more))
    whole = expected(tokens)
    assert_close(decoder.forward([tokens[:110]], [0], [0])[0], whole[109:110])
    assert [(feeds["tokens"].size, feeds["wanted"].size) for feeds in calls] == [(50, 0), (50, 0), (10, 1)]
    assert_close(decoder.forward([tokens[110:]], [0], [110], all_logits=True)[0], whole[110:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[101]], [0], [0]), "no token 101"),
        (([[-1]], [0], [0]), "0 or more"),
        (([[0.5]], [0], [0]), "whole numbers"),
        (([[]], [0], [0]), "at least one token"),
        (([[1], [2]], [1, 1], [0, 5]), "a slot of its own"),
        (([[1, 2]], [0], [299]), "301 tokens does not fit the context of 300"),
    ],
)
def test_bad_arguments(arguments, message, decoder):
    with pytest.raises(kiln.InputError, match=message):
        decoder.forward(*arguments)


def test_a_context_may_be_shorter_than_the_models(folder):
    assert (load(folder)[0].context, load(folder, context=20)[0].context) == (300, 20)
    with pytest.raises(kiln.InputError, match="made for at most 300 tokens"):
        load(folder, context=301)


def test_longrope_follows_the_length_of_the_whole_sequence(tmp_path):
    decoder, _ = load(tiny.write_gguf(tmp_path / "phi.gguf", *tiny.converted(PHI)))
    logits = stepped(decoder, TOKENS[:19], 14)
    assert_close(logits[:16], expected(TOKENS[:16], PHI))
    assert_close(logits[16:], expected(TOKENS[:19], PHI)[16:])
    decoder.copy(0, 1, 9)
    short, long = decoder.forward([TOKENS[9:10], TOKENS[19:20]], [1, 0], [9, 19])[:, 0]
    assert_close(short, expected(TOKENS[:10], PHI)[-1])
    assert_close(long, expected(TOKENS[:20], PHI)[-1])


def test_a_warm_start_and_a_saved_file_need_no_compiler(folder, decoder, tmp_path):
    decoder.save(saved := tmp_path / "model.kiln")
    *results, modules = models.python(START, folder, saved).splitlines()
    assert results == [str(expected([5, 6]).argmax())] * 2
    unwanted = {"tensorkiln.pipeline", "tensorkiln.graph", "gguf", "onnx", "torch", "safetensors", "ml_dtypes"}
    assert not unwanted & set(modules.split())
    with pytest.raises(kiln.InputError, match="compiled already"):
        load(saved, "int4")
    with pytest.raises(kiln.ArtifactError):
        decoder.save(folder / "config.json")


def test_files_that_change_or_go(folder, decoder, tmp_path, builds):
    opened, _ = load(copy := shutil.copytree(folder, tmp_path / "copy"))
    assert not builds
    weights = tiny.weights_of(LLAMA)
    tiny.write_folder(copy, LLAMA, weights | {"lm_head.weight": -weights["lm_head.weight"]}, shards=2)
    assert_close(stepped(load(copy)[0], TOKENS, 39), -expected(TOKENS))
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    assert load(copy)[1].chat_template == "{{ messages }}"
    shutil.rmtree(copy)
    assert_close(stepped(opened, TOKENS, 39), expected(TOKENS))
    opened.save(tmp_path / "kept.kiln")
    assert_close(stepped(load(tmp_path / "kept.kiln")[0], TOKENS, 39), expected(TOKENS))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder that stands for the repository a/b, and the names of the files that have been asked for."""
    served, asked, repository = tmp_path / "served", [], tmp_path / "hub/models--a--b"
    for each in (served, repository / "refs", repository / "snapshots/abc"):
        each.mkdir(parents=True)
    (repository / "refs/main").write_text("abc")

    def download(_, name, revision):
        asked.append(name)
        if not (served / name).exists():
            raise EntryNotFoundError(name)
        return shutil.copy(served / name, repository / "snapshots/abc")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return served, asked


def test_a_repository_of_the_hub(hub, folder, decoder, builds):
    served, asked = hub
    with pytest.raises(kiln.ModelError, match=r"has no config\.json.*name one: hf:a/b/FILE"):
        load("hf:a/b")
    shutil.copytree(folder, served, dirs_exist_ok=True)
    assert_close(interpreted("hf:a/b", TOKENS), expected(TOKENS))
    assert sum(name.endswith(".safetensors") for name in asked) == 2
    assert load("hf:a/b")[0].vocabulary_size == 101
    assert not builds


def test_the_weights_of_an_unsupported_repository_are_not_fetched(hub):
    served, asked = hub
    tiny.write_folder(served, LLAMA | {"model_type": "gpt2"})
    with pytest.raises(kiln.UnsupportedError, match="'gpt2'"):
        load("hf:a/b")
    assert "model.safetensors" not in asked


def test_a_split_gguf_file_of_the_hub(hub):
    first = tiny.write_gguf(hub[0] / "m.gguf", *tiny.converted(LLAMA), split_max_tensors=20)
    assert_close(interpreted(f"hf:a/b/{first.name}", TOKENS), expected(TOKENS))
    assert hub[1] == [first.name, "m-00002-of-00002.gguf"]


def test_compile_and_bench(folder, command, tmp_path, plain):
    command("compile", folder, "-o", saved := tmp_path / "model.kiln")
    result = json.loads(command("bench", saved, "--prompt", 9, "--sequences", 2, "--seconds", 0, "--json").out)
    assert result["inputs"] == {"tokens": [2, 9]}
    assert min(result["engines"][0][f"{phase}_tokens_per_second"] for phase in ("prompt", "decoding")) > 0
    assert "takes 1 to 300" in command("bench", saved, "--prompt", 301, status=2).err
    assert "works out 'slots'" in command("bench", saved, "-i", "slots=1", status=2).err


@pytest.mark.extended
def test_bench_compares_precisions(folder, command, plain):
    printed = command("bench", folder, "--precisions", "int4", "--prompt", 9, "--seconds", 0).out
    assert printed.count("tokens/s") == 4
    assert 1e-3 < float(printed.split("KL divergence of ")[1].split()[0]) < 0.1


def test_profile_names_transformers_modules(folder, command, dense):
    printed = command("profile", folder, "--seconds", 0, "--top", 99).out
    assert all(name in printed for name in ("model.layers.*.self_attn.qkv_proj", "model.layers.*.mlp", "lm_head"))
    result = json.loads(command("profile", folder, "--seconds", 0, "--phase", "prompt", "--prompt", 7, "--json").out)
    assert [1, 7, 64] in [each["writes"][0] for each in result["dispatches"]]
    assert "--phase is for language models" in command("profile", dense, "--phase", "prompt", status=2).err


def test_trace_keeps_a_modules_result_and_finds_a_bad_weight(folder, command, tmp_path):
    np.save(tmp_path / "ids.npy", TOKENS)
    name = "model.layers.1.mlp.act_fn.output"
    command("trace", folder, "-i", f"tokens={tmp_path / 'ids.npy'}", "--keep", name, "--dump", tmp_path / "dump")
    assert np.load(tmp_path / "dump/tensors.npz")[name].shape == (1, 1, 96)
    weights = tiny.weights_of(LLAMA)
    weights["model.layers.0.mlp.down_proj.weight"][3, 4] = np.nan
    broken = tiny.write_folder(tmp_path / "broken", LLAMA, weights)
    assert "node      model.layers.0.mlp.down_proj" in command("trace", broken, status=1).out


@pytest.mark.extended
def test_compare_and_run(folder, command):
    assert "All is within" in command("compare", folder).out
    assert "[1, 1, 101]" in command("run", folder, "-i", "tokens=1x5").out

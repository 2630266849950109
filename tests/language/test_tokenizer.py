"""Tokens equal those of `tokenizers` with the whole vocabulary, and of SentencePiece."""

import json

import pytest
import tokenizers
from hypothesis import given, settings, strategies

import tensorkiln as kiln
from tensorkiln.frontends.decoder.text_spec import TextSpec
from tensorkiln.frontends.decoder.vocabulary import text_spec_of_folder, text_spec_of_gguf
from tensorkiln.language.tokenizer import Tokenizer
from tests.language.vocabularies import AWKWARD, CHATML, PATTERNS, byte_level, sentencepiece

MARKED = ["<|im_start|>user\n a <think>b<|im_end|><|im_end|> \n", "<|im_end|>\u0338e\u0301", "<|im_ end|>[PAD0]"]


def of_gguf(metadata):
    return Tokenizer(TextSpec.from_bytes(text_spec_of_gguf(metadata).to_bytes()).tokenizer)


def write_folder(folder, tokenizer, **documents):
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize("pre", PATTERNS)
def test_byte_level_vocabularies(pre, tmp_path):
    reference, metadata = byte_level(pre)
    for ours in (of_gguf(metadata), Tokenizer(text_spec_of_folder(write_folder(tmp_path, reference)).tokenizer)):
        for text in AWKWARD + MARKED:
            assert ours.encode(text) == reference.encode(text).ids, text
            if pre != "qwen2":
                assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_vocabularies(adds_space):
    reference, metadata = sentencepiece(adds_space=adds_space)
    ours = of_gguf(metadata)
    for text in AWKWARD:
        assert ours.encode(text) == [1, *reference.encode(text)], text
        assert ours.decode(ours.encode(text)) == text
    assert ours.encode("a</s>b") == [1, *reference.encode("a"), 2, *reference.encode("b")]


@pytest.mark.parametrize("metadata", [lambda: byte_level("qwen2")[1], lambda: sentencepiece()[1]])
def test_the_merges_that_a_text_can_use_give_what_all_would(metadata):
    ours = of_gguf(metadata())
    whole = tokenizers.Tokenizer.from_str(json.dumps(ours.index.whole()))
    words = strategies.sampled_from([*" ".join(AWKWARD + MARKED).split(" "), " ", "</s>", "<|im_end|>", "self", "end"])

    @settings(max_examples=100, deadline=None, derandomize=True)
    @given(strategies.lists(words | strategies.text(max_size=3)).map("".join))
    def check(text):
        assert ours.encode(text) == whole.encode(text).ids

    check()


def test_phi3s_markers_swallow_white_space():
    metadata = sentencepiece()[1]
    assert of_gguf(metadata | {"general.architecture": "phi3"}).encode("</s>\n a") == of_gguf(metadata).encode("</s>a")


def test_escaped_special_tokens_are_text():
    reference, metadata = byte_level("llama-bpe")
    literal = tokenizers.Tokenizer.from_str(reference.to_str())
    literal.encode_special_tokens = True
    ours = of_gguf(metadata)
    for text in MARKED:
        assert ours.encode(ours.escape(text)) == literal.encode(text).ids


def test_a_marker_that_is_not_flagged_as_special_is_escaped_too():
    metadata = byte_level()[1]
    types = [4 if kind == 3 else kind for kind in metadata["tokenizer.ggml.token_type"]]
    ours = of_gguf(metadata | {"tokenizer.ggml.token_type": types})
    assert 1 in ours.encode(MARKED[0]) and 1 not in ours.encode(ours.escape(MARKED[0]))


def test_mistrals_template_writes_its_own_spaces():
    reference, metadata = sentencepiece()
    ours = of_gguf(metadata | {"tokenizer.chat_template": "{{ bos_token + ' [INST] ' }}"})
    assert ours.encode("<s> [INST] a", adds_special=False) == [1, *reference.encode("[INST] a")]


def test_a_lone_surrogate_is_named():
    with pytest.raises(kiln.InputError, match=r"lone surrogate, U\+D83D"):
        of_gguf(byte_level()[1]).encode("a\ud83db")


def test_a_model_that_is_not_bpe_is_loaded_whole(tmp_path):
    reference = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "bb": 2}, "?"))
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ours = Tokenizer(text_spec_of_folder(write_folder(tmp_path, reference)).tokenizer)
    assert ours.encode("bb c a") == [2, 0, 1]
    assert ours.decode([2, 1]) == "bb a"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pre": "klingon"}, kiln.UnsupportedError, "pre-tokeniser is 'klingon'"),
        ({"pre": None}, kiln.UnsupportedError, "not named"),
        ({"model": "bert"}, kiln.UnsupportedError, "of the kind 'bert'"),
        ({"merges": None}, kiln.ModelError, "no tokenizer.ggml.merges"),
        ({"merges": ["a zzzzz"]}, kiln.ModelError, "'a zzzzz' does not join"),
        ({"tokens": [1, 2]}, kiln.ModelError, "list of strings"),
        ({"token_type": [1]}, kiln.ModelError, "has 1 entries"),
        ({"eos_token_id": 99999}, kiln.ModelError, "eos_token_id is 99999"),
        ({"eos_token_id": "2"}, kiln.ModelError, "should be of type int"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        text_spec_of_gguf(byte_level()[1] | {f"tokenizer.ggml.{key}": value for key, value in change.items()})


def test_a_folders_settings(tmp_path):
    reference = tokenizers.Tokenizer.from_str(byte_level()[0].to_str())
    reference.enable_truncation(4)
    size = reference.get_vocab_size()
    settings = {
        "eos_token": {"content": "<|im_end|>"},
        "add_bos_token": False,
        "chat_template": [{"name": "tool_use", "template": "no"}, {"name": "default", "template": CHATML}],
        "added_tokens_decoder": {str(size): {"content": "<late>", "special": True}},
    }
    generation = {"do_sample": True, "top_k": 20, "temperature": 0.6, "eos_token_id": [7]}
    spec = text_spec_of_folder(
        write_folder(tmp_path, reference, tokenizer_config=settings, generation_config=generation)
    )
    assert (spec.chat_template, spec.special_tokens) == (CHATML, {"eos_token": "<|im_end|>"})
    assert (spec.end_ids, spec.sampling) == ((0, 2, 7), {"temperature": 0.6, "top_k": 20})
    assert Tokenizer(spec.tokenizer).encode(f"{AWKWARD[6]}<late>") == [*byte_level()[0].encode(AWKWARD[6]).ids, size]
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert text_spec_of_folder(tmp_path).chat_template == "a\nb"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer.json", "{", "tokenizer.json' is not valid JSON"),
        ("tokenizer.json", '{"version": "1.0"}', "not as transformers writes them"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("generation_config.json", '{"do_sample": true, "top_p": "high"}', "top_p as 'high'"),
    ],
)
def test_a_damaged_folder_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(kiln.ModelError, match=message):
        text_spec_of_folder(tmp_path)

"""What one reply gives: its text, why it ends, and the errors of a bad request."""

import json
import sys

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.frontends.decoder.text_spec import TextSpec
from tests.language import vocabularies
from tests.language.fakes import END, FakeDecoder, fake_model, greedy, hashed, ids, reciting

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "size": {"enum": ["S", "大"]},
        "ok": {"type": "boolean"},
    },
    "required": ["name", "size", "ok"],
    "additionalProperties": False,
}
both_kinds = pytest.mark.parametrize("kind", [vocabularies.byte_level, vocabularies.sentencepiece])


def test_tokens_follow_the_logits():
    model, _ = fake_model()
    tokens = list(model.generate("Hello world", max_tokens=9, temperature=0))
    prompt = model.tokenize("Hello world")
    assert ids(tokens) == greedy(prompt, 9) == ids(model.generate(np.array(prompt), max_tokens=9, top_k=1))
    assert "".join(token.text for token in tokens) == model.detokenize(ids(tokens))
    logits = model.logits(prompt + ids(tokens))[len(prompt) - 1 : -1]
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    np.testing.assert_allclose([token.logprob for token in tokens], logprobs.max(axis=1), atol=1e-5)


def test_a_seed_repeats_a_reply():
    model, _ = fake_model()
    first, again, *others = (tuple(ids(model.generate("a", max_tokens=20, seed=s))) for s in (7, 7, -7, None, None))
    assert first == again
    assert len({first, *others}) == 4


@both_kinds
def test_text_never_splits_a_character(kind):
    text = "a 🫠 𠮷 b"
    reply = reciting(text, metadata=kind()[1]).chat(HELLO)
    pieces = [token.text for token in reply]
    assert "" in pieces
    assert ("".join(pieces), reply.text, reply.finish_reason) == (text, text, "end")


def test_only_a_continuation_keeps_sentencepieces_first_space():
    model = reciting("Hello", metadata=vocabularies.sentencepiece()[1])
    assert (model.generate("a").text, model.chat(HELLO).text) == (" Hello", "Hello")


def test_a_character_that_is_cut_off_is_replaced():
    assert reciting("a🫠").generate("x", max_tokens=2).text == "a\ufffd"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("o wor", "Hell", "stop"),
        (["again", "rld"], "Hello wo", "stop"),
        ("Hello", "", "stop"),
        ("🫠", "Hello world aaab ", "stop"),
        ("aab", "Hello world a", "stop"),
        (["world peace", "again!"], "Hello world aaab 🫠 again", "end"),
    ],
)
def test_stop_strings_span_tokens(stop, text, reason):
    reply = reciting("Hello world aaab 🫠 again").generate("x", stop=stop)
    assert ("".join(token.text for token in reply), reply.finish_reason) == (text, reason)


def test_a_reply_says_why_it_ended():
    model, _ = fake_model(context=10)
    for limit, count, reason in (0, 0, "max_tokens"), (6, 6, "max_tokens"), (7, 6, "context"), (None, 6, "context"):
        reply = model.generate([5] * 4, max_tokens=limit)
        assert reply.finish_reason is None
        assert (len(ids(reply)), reply.finish_reason) == (count, reason)
    reply = model.generate([5])
    next(reply), reply.close()
    assert (ids(reply), reply.finish_reason) == ([], "cancelled")


def test_ignore_eos():
    model = reciting([70, END, 71])
    assert ids(model.generate([5])) == [70]
    assert ids(model.generate([5], ignore_eos=True, max_tokens=3)) == [70, END, 71]


def test_a_prompt_is_never_cut():
    model, decoder = fake_model(context=10)
    with pytest.raises(kiln.ContextError, match="has 10 tokens, but the context holds 10"):
        model.generate([5] * 10)
    with pytest.raises(kiln.ContextError, match="30,000,000 characters"):
        model.generate("a b" * 10_000_000)
    with pytest.raises(kiln.ContextError, match="11 tokens"):
        model.logits([5] * 11)
    assert not decoder.shapes


@both_kinds
def test_a_reply_is_held_to_a_schema(kind):
    model, _ = fake_model(metadata=kind()[1])
    for seed in range(4):
        reply = model.chat(HELLO, json_schema=json.dumps(SCHEMA) if seed else SCHEMA, seed=seed, ignore_eos=seed == 1)
        document = json.loads(reply.text)
        assert (list(document), reply.finish_reason) == (SCHEMA["required"], "end")
        assert len(document["name"]) <= 12 and document["size"] in ("S", "大") and type(document["ok"]) is bool


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([5, 99999], {}, "from 0 to 1,535, but it is 99999"),
        ([[5]], {}, "must be an integer"),
        (["a", "b"], {}, "must be an integer"),
        (b"a", {}, "of type bytes"),
        ("a", {"temperature": -1}, "temperature must be a number from 0"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p must be a number from 0 to 1, but it is 1.5"),
        ("a", {"max_tokens": 1.5}, "max_tokens must be an integer of 0 or more"),
        ("a", {"logit_bias": {-1: 1}}, "token id"),
        ("a", {"stop": [""]}, "none of them empty"),
        ("a", {"json_schema": "{"}, "must be a JSON schema"),
        ("a", {"json_schema": {"type": "text"}}, "cannot be held.*text"),
        ("a", {"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be held.*uniqueItems"),
        ("a", {"json_schema": {"$ref": "other.json"}}, "cannot be held"),
    ],
)
def test_a_bad_request_is_refused_at_the_call(prompt, options, message):
    with pytest.raises(kiln.InputError, match=message):
        fake_model()[0].generate(prompt, **options)


def test_a_misspelt_keyword():
    with pytest.raises(TypeError, match="no keyword 'max_new_tokens'"):
        fake_model()[0].generate("a", max_new_tokens=1)


def test_the_models_own_settings_are_the_defaults():
    model, _ = fake_model(metadata=vocabularies.byte_level()[1] | {"general.sampling.top_k": 1})
    assert (
        ids(model.generate([5], max_tokens=20)) == greedy([5], 20) != ids(model.generate([5], max_tokens=20, top_k=0))
    )


def test_a_model_without_a_tokeniser_takes_ids():
    model = kiln.LanguageModel(FakeDecoder(hashed, 99), TextSpec())
    assert ids(model.generate([5], max_tokens=3, temperature=0)) == greedy([5], 3)
    with pytest.raises(kiln.InputError, match="without a tokeniser"):
        model.generate("a")
    with pytest.raises(kiln.InputError, match="no chat template"):
        model.chat(HELLO)


@pytest.mark.parametrize("package", ["tokenizers", "jinja2", "llguidance"])
def test_a_missing_library_names_the_extra(package, monkeypatch):
    model, _ = fake_model()
    for module in "template", "sandbox", "grammar":
        monkeypatch.delitem(sys.modules, f"tensorkiln.language.{module}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(kiln.UnsupportedError, match=rf"`{package}`: pip install \"tensorkiln\[llm\]\""):
        model.chat(HELLO, json_schema={})

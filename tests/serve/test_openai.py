"""OpenAI's API, through its own client, whose types are generated from the specification and here checked strictly."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Literal

import openai
import pydantic
import pytest

import tensorkiln as kiln
from benchmarks.workloads.seeded_gguf import Shape, write_seeded_gguf
from tests.language.fakes import fake_model, hashed, reciting
from tests.serve.servers import kiln_serve, serving

# The client marks completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def client_of(server, *, is_strict=True, key="none"):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=is_strict,
    )


@pytest.fixture(scope="module")
def server():
    with serving(fake_model(context=300)[0], batch=4) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def model():
    return fake_model(context=300)[0]


def test_models(client):
    assert [each.id for each in client.models.list()] == ["model"] == [client.models.retrieve("model").id]
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="gpt", messages=HELLO)
    assert caught.value.code == "model_not_found"


def test_a_chat_is_the_librarys(client, model):
    options = {"seed": 5, "temperature": 1.5, "top_p": 0.9, "frequency_penalty": 1, "logit_bias": {70: 8}}
    answer = client.chat.completions.create(
        model="model", messages=HELLO, max_completion_tokens=9, logprobs=True, top_logprobs=2, **options
    )
    reply, (choice,) = model.chat(HELLO, max_tokens=9, top_logprobs=2, **options), answer.choices
    assert (choice.message.content, choice.finish_reason) == (reply.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (count := len(reply.prompt_ids), count + 9)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(errors="replace") == reply.text
    for entry, token in zip(choice.logprobs.content, reply.tokens, strict=True):
        assert entry.logprob == token.logprob
        assert [other.logprob for other in entry.top_logprobs] == [logprob for _, logprob in token.alternatives]
    messages = [*HELLO, choice.message, {"role": "developer", "content": [{"type": "text", "text": "More"}]}]
    again = client.chat.completions.create(model="model", messages=messages, max_tokens=1, tools=[], store=False)
    assert again.usage.prompt_tokens > count + 9


def test_reuse_tells_nothing_of_a_prompt_but_whole_blocks():
    (model, decoder), secret = fake_model(), list(range(100, 300))
    with serving(model) as server:
        for known, cached in (1, 0), (63, 0), (64, 64), (65, 64), (127, 64), (128, 128):
            server.send("POST", COMPLETIONS, {"prompt": secret, "max_tokens": 1})
            guess = server.send("POST", COMPLETIONS, {"prompt": secret[:known] + [5] * (200 - known), "max_tokens": 1})
            assert guess.json["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            assert decoder.shapes[-1] == (1, 200 - cached)


def test_a_stream_adds_up_to_the_whole(client):
    options = {"model": "model", "messages": HELLO, "n": 3, "seed": 1, "max_tokens": 20, "logprobs": True}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}) as stream:
        *chunks, last = stream
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (last.choices, last.usage.completion_tokens, last.usage.total_tokens) == ([], 60, whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


def test_the_events_on_the_wire():
    with serving(reciting("a 🫠\n\nb c")) as server:
        answer = server.send("POST", CHAT, {"messages": HELLO, "stream": True, "stop": " c"})
    *events, done, nothing = answer.body.decode().split("\n\n")
    assert (answer.headers.get_content_type(), done, nothing) == ("text/event-stream", "data: [DONE]", "")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "a 🫠\n\nb"
    assert choices[-1]["finish_reason"] == "stop"


def test_completions(server, client, model):
    expected = [model.generate(prompt, max_tokens=16, temperature=0).text for prompt in ("a", "b")]
    for prompt in ["a", "b"], [model.tokenize("a"), model.tokenize("b")]:
        answer = client.completions.create(model="model", prompt=prompt, temperature=0, logprobs=1)
        assert [choice.text for choice in answer.choices] == expected
        assert (answer.usage.prompt_tokens, len(answer.choices[1].logprobs.text_offset)) == (2, 16)
    # The specification has no type for these chunks, whose finish_reason is null until the last.
    with client_of(server, is_strict=False) as lenient:
        stream = lenient.completions.create(model="model", prompt=model.tokenize("a"), temperature=0, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == expected[0]


def test_response_format(client):
    class Pot(pydantic.BaseModel):
        glaze: Literal["ash", "salt"]
        is_fired: bool

    answer = client.chat.completions.parse(model="model", messages=HELLO, response_format=Pot, seed=0)
    assert isinstance(answer.choices[0].message.parsed, Pot)
    answer = client.chat.completions.create(
        model="model", messages=HELLO, response_format={"type": "json_object"}, max_tokens=3
    )
    assert answer.choices[0].message.content.startswith("{")


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("change", "parameter", "message"),
    [
        ({"tools": [{"type": "function"}]}, "tools", "not supported"),
        ({"tool_choice": "required"}, "tool_choice", "not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "not supported"),
        ({"store": True}, "store", "not supported"),
        ({"temprature": 0}, "temprature", "not supported"),
        ({"temperature": 3}, "temperature", "<= 2"),
        ({"max_tokens": "5"}, "max_tokens", "Expected `int"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "disagree"),
        ({"messages": None}, "messages", "missing"),
        ({"messages": []}, "messages", "length >= 1"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages", "'tool'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image_url"),
        ({"top_logprobs": 2}, "top_logprobs", "needs 'logprobs'"),
        ({"stream_options": {}}, "stream_options", "needs 'stream'"),
        ({"n": 5}, "n", "at most 4"),
        ({"logit_bias": {"99999": 1}}, None, "token id"),
        ({"top_k": -2}, None, "top_k"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "goes with"),
        (with_schema({"$ref": "other.json"}), None, "cannot be held"),
        (with_schema({"enum": list(range(20000))}), "response_format", "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_supported_is_refused(server, change, parameter, message):
    answer = server.send("POST", CHAT, {"messages": HELLO} | change)
    assert (answer.status, answer.json["error"]["param"]) == (400, parameter)
    assert message in answer.json["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "\\ud800"}', b"[" * 99999, {"prompt": [1, "a"]}, {"prompt": "a", "echo": True}],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_body_is_refused(server, body):
    assert server.send("POST", COMPLETIONS, body).status == 400


def test_a_prompt_past_the_context(client):
    for messages in [{"role": "user", "content": "1 " * 300}], HELLO * 301:
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(model="model", messages=messages, stream=True)
        assert caught.value.code == "context_length_exceeded"


@contextmanager
def held(**limits):
    """A server whose steps wait for the event."""
    (model, decoder), may_step = fake_model(context=1 << 20), threading.Event()
    with serving(model, **limits) as server:
        decoder.hook = lambda _: may_step.wait(60)
        try:
            yield server, decoder, may_step
        finally:
            may_step.set()


def test_chats_join_and_leave_the_batch(model):
    bodies = [{"prompt": [10 + n] * 5, "max_tokens": 5 + 3 * n, "seed": n} for n in range(9)]
    with held(batch=4) as (server, decoder, may_step), ThreadPoolExecutor(9) as pool:
        answers = [pool.submit(server.send, "POST", COMPLETIONS, body) for body in bodies]
        server.wait_for("kiln_requests_in_flight", 9)
        may_step.set()
        texts = [answer.result().json["choices"][0]["text"] for answer in answers]
        assert server.metric('kiln_tokens_total{kind="generated"}') == sum(body["max_tokens"] for body in bodies)
    assert texts == [model.generate(**body).text for body in bodies]
    assert 1 < max(rows for rows, _ in decoder.shapes) <= len(decoder.slots) <= 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_frees_its_place(stream):
    with held(batch=1) as (server, decoder, may_step):
        may_step.set()
        with closing(server.connect()) as connection:
            connection.request("POST", CHAT, json.dumps({"messages": HELLO, "stream": stream}))
            server.wait_for("kiln_wait_seconds_count", 1)
        server.wait_for("kiln_requests_in_flight", 0)
        assert server.send("POST", CHAT, {"messages": HELLO, "max_tokens": 2}).status == 200
    assert len(decoder.slots) == 1


def test_a_long_wait_gets_429():
    with held(batch=1, wait_seconds=0.2) as (server, _, may_step), ThreadPoolExecutor(1) as pool:
        first = pool.submit(server.send, "POST", CHAT, {"messages": HELLO, "max_tokens": 2})
        server.wait_for("kiln_wait_seconds_count", 1)
        second = server.send("POST", CHAT, {"messages": HELLO, "stream": True})
        may_step.set()
        assert (first.result().status, second.status, second.json["error"]["type"]) == (200, 429, "rate_limit_error")


def test_a_failure_ends_its_own_request_and_logs_no_prompt(caplog):
    def logits(tokens):
        if tokens[0] == 77 and len(tokens) > 3:
            raise kiln.DeviceError(f"a fault in {'SECRET'.lower()}")
        return hashed(tokens)

    caplog.set_level(logging.DEBUG, "tensorkiln")
    with serving(fake_model(logits)[0], "key") as server, client_of(server, is_strict=False, key="key") as client:
        with pytest.raises(openai.InternalServerError):
            client.completions.create(model="model", prompt=[77])
        with pytest.raises(openai.APIError, match="the server failed"):
            list(client.completions.create(model="model", prompt=[77], stream=True))
        assert client.completions.create(model="model", prompt="secret").usage.completion_tokens == 16
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
    assert "DeviceError" in caplog.text and "secret" not in caplog.text


def test_kiln_serve(tmp_path):
    model = kiln.language_model(write_seeded_gguf(tmp_path / "a.gguf", Shape(1, 64, 64, 2, 1, 600, 512)))
    model.save(file := tmp_path / "tiny.kiln")
    with kiln_serve(file, "--context", 40) as (server, process), client_of(server) as client:
        assert "16 chats at once, of up to 40 tokens" in process.stderr.readline()
        answer = client.chat.completions.create(model="tiny", messages=HELLO, temperature=0, max_tokens=9)
    assert answer.choices[0].message.content == model.chat(HELLO, temperature=0, max_tokens=9).text

"""Many chats at once, with bad requests and dropped streams among them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

import tensorkiln as kiln
from benchmarks.workloads.seeded_gguf import Shape, write_seeded_gguf
from tests.serve.servers import kiln_serve
from tests.stress.amounts import amounts, seeds

CLIENTS, PATH = 16, "/v1/chat/completions"
#: Over the first requests, the KV cache and each thread's heap grow to their working sizes.
SETTLING = 5000
KINDS = {"whole": 40, "streamed": 35, "damaged": 12, "too long": 3, "dropped": 10}
SCHEMA = {"type": "array", "items": {"type": "boolean"}}


def conversation(number):
    """They share prefixes of many lengths."""
    messages = [{"role": "user", "content": "clay and fire " * (number % 40) + str(number)}]
    return messages, {"seed": number, "max_tokens": 1 + number % 12}, SCHEMA if number % 10 == 0 else None


def one_request(client, expected, seed):
    rng = random.Random(seed)
    (kind,), number = rng.choices(list(KINDS), KINDS.values()), rng.randrange(len(expected))
    messages, options, schema = conversation(number)
    request = {"messages": messages * (99 if kind == "too long" else 1), "stream": kind == "streamed", **options}
    if schema:
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}
    if kind == "dropped":
        with closing(client.connect()) as connection:
            connection.request("POST", PATH, json.dumps({"messages": messages, "stream": True, "ignore_eos": True}))
            if rng.random() < 0.7:
                connection.getresponse().readline()
        return
    body = bytearray(json.dumps(request).encode())
    if kind == "damaged":
        at = rng.randrange(len(body))
        body[at : at + rng.randint(0, 4)] = rng.randbytes(rng.randint(0, 4))
    reply = client.send("POST", PATH, body)
    assert reply.status in {"damaged": [200, 400], "too long": [400]}.get(kind, [200]), (seed, reply.body)
    if kind == "whole":
        assert reply.json["choices"][0]["message"]["content"] == expected[number], seed
    elif kind == "streamed":
        chunks = [json.loads(line[6:]) for line in reply.body.split(b"\n") if line.startswith(b"data: {")]
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == expected[number], seed


@amounts(500, 50_000)
def test_every_good_chat_gets_its_own_reply_in_flat_memory(count, tmp_path, plain, record_property):
    file = write_seeded_gguf(tmp_path / "model.gguf", Shape(1, 64, 64, 2, 1, vocabulary=1000, context=512))
    model, cases = kiln.language_model(file), map(conversation, range(200))
    expected = [model.chat(messages, json_schema=schema, **options).text for messages, options, schema in cases]
    with kiln_serve(file, "--max-batch", 8) as (client, process):

        def resident_after(numbers):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(lambda seed: one_request(client, expected, seed), numbers))
            client.wait_for("kiln_requests_in_flight", 0)
            return psutil.Process(process.pid).memory_info().rss

        numbers = seeds(count)
        early, late = resident_after(numbers[: count // 2]), resident_after(numbers[count // 2 :])
        record_property("resident bytes", (early, late))
        if count > SETTLING:
            assert late - early < 8 << 20
        assert client.metric('kiln_requests_total{status="500"}') == 0
        process.kill()
        assert process.stderr.read().count("\n") == 1

"""Many clients at once, with malformed and oversized requests and dropped connections among the good ones."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import onnx
import psutil

from tests.serve.servers import Reply, kiln_serve, parsed_model, request_for
from tests.stress.amounts import amounts, seeds

CLIENTS, MAX_BODY, TABLE = 16, 100_000, np.arange(8, dtype=np.float32)
MODEL = f"""(float[n, m] x, int64[n, m] i) => (float[n, m] y) {{
    table = Constant<value = float[8] {{{", ".join(map(str, TABLE))}}}>()
    picked = Gather(table, i)  y = Add(x, picked) }}"""
KINDS = {"json": 30, "binary": 40, "bad index": 6, "damaged": 12, "oversized": 3, "dropped": 6, "no HTTP": 3}


def one_request(client, connection, seed):
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    (kind,), shape = rng.choices(list(KINDS), KINDS.values()), (rng.randint(1, 3), rng.choice([1, 7, 300]))
    feeds = {"x": generator.standard_normal(shape, np.float32), "i": generator.integers(0, 8, shape)}
    if kind == "bad index":
        feeds["i"][-1, -1] = 8
    request, tail = request_for(**feeds) | {"id": str(seed)}, b""
    if kind == "binary" or (kind != "json" and rng.random() < 0.5):
        for described, array in zip(request["inputs"], feeds.values(), strict=True):
            described |= {"data": None, "parameters": {"binary_data_size": array.nbytes}}
            tail += array.tobytes()
    head = json.dumps(request).encode()
    body, headers = bytearray(head + tail), {"Inference-Header-Content-Length": str(len(head))}
    if kind == "damaged":
        at = rng.randrange(min(len(body), 200))
        body[at : at + rng.randint(0, 4)] = rng.randbytes(rng.randint(0, 4))
    elif kind == "oversized":
        body += bytes(MAX_BODY)
    elif kind in ("dropped", "no HTTP"):
        whole = f"POST {client.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(head)}\r\n\r\n".encode() + head
        with client.raw() as raw, suppress(ConnectionError):
            raw.sendall(whole[: rng.randint(1, 2 * len(whole))] if kind == "dropped" else rng.randbytes(300))
        return kind

    connection.request("POST", client.path, body, headers)
    reply = Reply((response := connection.getresponse()).status, response.headers, response.read())
    if kind in ("json", "binary"):
        np.testing.assert_array_equal(reply.output.astype(np.float32), feeds["x"] + TABLE[feeds["i"]])
        assert reply.json["id"] == str(seed)
    else:
        assert reply.status in {"bad index": [400], "damaged": [200, 400], "oversized": [413]}[kind], (seed, reply.body)
    return kind


@amounts(600, 50_000)
def test_every_good_request_gets_its_own_answer_in_flat_memory(count, tmp_path, plain, record_property):
    onnx.save(parsed_model(MODEL), tmp_path / "model.onnx")
    with kiln_serve(tmp_path / "model.onnx", "--max-body", MAX_BODY) as (client, process):

        def one_client(own):
            with closing(client.connect()) as connection:
                return Counter(one_request(client, connection, seed) for seed in own)

        def resident_after(numbers):
            with ThreadPoolExecutor(CLIENTS) as pool:
                kinds.update(sum(pool.map(one_client, (numbers[n::CLIENTS] for n in range(CLIENTS))), Counter()))
            client.wait_for("kiln_requests_in_flight", 0)
            return psutil.Process(process.pid).memory_info().rss

        kinds, numbers = Counter(), seeds(count)
        early, late = resident_after(numbers[: count // 5]), resident_after(numbers[count // 5 :])
        assert late - early < 4 << 20
        assert client.metric('kiln_requests_total{status="500"}') == 0
        process.kill()
        assert process.stderr.read().count("\n") == 1
    record_property("requests", dict(kinds))
    record_property("resident bytes", (early, late))

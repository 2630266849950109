"""Who may call, the limits, and batching. A stand-in for the model holds the batcher for as long as a test needs."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.runtime.io import Port
from tensorkiln.serve import Limits
from tensorkiln.serve.app import Application
from tensorkiln.serve.batcher import Batcher
from tensorkiln.serve.metrics import Metrics
from tensorkiln.serve.open_inference import Codec, OpenInference
from tests.serve.servers import parsed_model, request_for, running, serving

IN_FLIGHT, ONE = "kiln_requests_in_flight", np.ones((1, 2), np.float32)


class Doubler:
    """It refuses negative numbers, and waits to be let go if it is given a zero."""

    def __init__(self):
        self.calls, self.is_holding, self.may_go = [], threading.Event(), threading.Event()

    def __call__(self, feeds, check):
        self.calls.append(feeds["x"].shape)
        if not feeds["x"].all():
            self.is_holding.set()
            while not self.may_go.wait(0.005):
                check()
        if (feeds["x"] < 0).any():
            raise kiln.InputError("negative")
        if (feeds["x"] == 13).any():
            raise KeyError("a secret")
        return {"y": 2 * feeds["x"]}


@contextmanager
def doubling(api_key=None, joins_rows=True, **limits):
    model, limits, metrics = Doubler(), Limits(**limits), Metrics()
    codec = Codec("model", *([Port(name, np.dtype(np.float32), ("n", "m"))] for name in "xy"))
    service = OpenInference(codec, Batcher(model, limits, metrics, lambda _: joins_rows))
    with running(Application(service, limits, metrics, api_key), limits) as client, ThreadPoolExecutor(16) as pool:

        def queued(*arrays):
            """Sends these behind a request that holds the model, and gives their replies to come."""
            pool.submit(client.infer, x=0 * ONE)
            assert model.is_holding.wait(60)
            replies = []
            for count, x in enumerate(arrays, 2):
                replies.append(pool.submit(client.infer, x=x))
                client.wait_for(IN_FLIGHT, count)
            return replies

        try:
            yield client, model, queued
        finally:
            model.may_go.set()


def head(client, length):
    return f"POST {client.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def rows(count, width, first=1):
    return np.arange(first, first + count * width, dtype=np.float32).reshape(count, width)


@pytest.mark.parametrize(
    ("joins_rows", "calls"),
    [(True, [(4, 2), (1, 3), (1, 2), (3, 2)]), (False, [(1, 2), (1, 3), (2, 2), (1, 2), (1, 2), (3, 2)])],
)
def test_waiting_requests_of_one_width_are_joined_and_each_gets_its_own_rows(joins_rows, calls):
    arrays = [rows(*shape, 20 * n) for n, shape in enumerate([(1, 2), (1, 3), (2, 2), (1, 2), (1, 2), (3, 2)], 1)]
    with doubling(joins_rows=joins_rows, batch=4) as (client, model, queued):
        for x in arrays[:3]:  # The last one's shape has not run alone, so it joins nobody.
            client.infer(x=x)
        replies = queued(*arrays)
        model.calls.clear()
        model.may_go.set()
        for x, reply in zip(arrays, replies, strict=True):
            np.testing.assert_array_equal(reply.result().output, 2 * x)
        assert model.calls == calls


def test_one_bad_request_fails_alone_and_is_not_logged(caplog):
    with doubling() as (client, model, queued):
        client.infer(x=ONE)
        replies = queued(ONE, -ONE, 13 * ONE, 3 * ONE)
        model.may_go.set()
        assert [each.result().status for each in replies] == [200, 400, 500, 200]
        np.testing.assert_array_equal(replies[-1].result().output, 6 * ONE)
        assert (4, 2) in model.calls
        assert b"secret" not in replies[2].result().body
    assert "KeyError" in caplog.text
    assert "KeyError: " not in caplog.text


def test_a_full_server_answers_429_and_still_reports():
    with doubling(requests=2) as (client, model, queued):
        (waiting,) = queued(ONE)
        refused = client.infer(x=ONE)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert client.get("/v2/health/ready").status == 200
        model.may_go.set()
        assert waiting.result().status == 200
        client.wait_for('kiln_requests_total{status="429"}', 1)


def test_waiting_and_running_have_limits():
    with doubling(wait_seconds=0.3) as (client, _, queued):
        queued()
        assert "waited 0.3 s" in client.infer(x=ONE).json["error"]
    with doubling(run_seconds=0.05) as (client, *_):
        assert client.infer(x=0 * ONE).status == 413
        assert client.infer(x=ONE).status == 200


def test_a_real_model_is_cancelled_at_the_limit():
    text = """(int64[1] n) => (float[1] y) {
        one = Constant<value = float[1] {1}>()  count = Squeeze(n)
        y = Loop(count, "", one) <body = step (int64 i, bool c, float[1] a) => (bool d, float[1] b) {
            d = Identity(c)  b = Sin(a) }> }"""
    with serving(kiln.compile(parsed_model(text)), run_seconds=0.1) as client:
        assert client.infer(n=np.array([1 << 60])).status == 413
        np.testing.assert_allclose(client.infer(n=np.array([1])).output, np.sin([1]), rtol=1e-6)


def test_clients_that_go_away_free_their_places():
    with doubling() as (client, model, _):
        with ExitStack() as connections:
            for count, x in enumerate((0 * ONE, rows(1, 5)), 1):
                body = json.dumps(request_for(x=x)).encode()
                (last := connections.enter_context(client.raw())).sendall(head(client, len(body)) + body)
                assert model.is_holding.wait(60)
                client.wait_for(IN_FLIGHT, count)
            last.close()
            client.wait_for(IN_FLIGHT, 1)
        client.wait_for(IN_FLIGHT, 0)
        assert client.infer(x=rows(1, 3)).status == 200
        assert model.calls == [(1, 2), (1, 3)]


def test_large_bodies_are_refused_before_they_are_read():
    with doubling(body_bytes=1000) as (client, *_), client.raw() as raw:
        raw.sendall(head(client, 1 << 40))
        assert raw.recv(100).startswith(b"HTTP/1.1 413")
        assert client.post(iter([b" " * 600] * 2)).status == 413
        assert client.post(gzip.compress(b" " * 500_000), {"Content-Encoding": "gzip"}).status == 413
        assert client.post(b"", {"Content-Encoding": "br"}).status == 415


def test_the_bodies_held_have_a_limit_together():
    with doubling(body_bytes=1000) as (client, *_), ExitStack() as connections:
        for _ in range(8):
            connections.enter_context(client.raw()).sendall(head(client, 1000) + b" " * 999)
        client.wait_for(IN_FLIGHT, 8)
        assert client.infer(x=ONE).status == 429
        connections.close()
        client.wait_for(IN_FLIGHT, 0)
        assert client.infer(x=ONE).status == 200


def test_slow_and_endless_requests_are_cut_off():
    with doubling(wait_seconds=0.3) as (client, *_), client.raw() as idle, client.raw() as slow, client.raw() as long:
        slow.sendall(head(client, 10))
        idle.sendall(b"POST /")
        with suppress(ConnectionError):
            long.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 70_000)
        assert long.recv(100).startswith(b"HTTP/1.1 400")
        assert slow.recv(100).startswith(b"HTTP/1.1 408")
        assert idle.recv(100) == b""


def test_web_pages_cannot_call():
    with doubling() as (client, model, _):
        for headers in (
            {"Origin": "https://example.com"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": "rebound.example.com:8000"},
            {"Host": "localhost.example.com"},
            {"Host": "["},
        ):
            assert client.infer(headers, x=ONE).status == client.get("/metrics", headers).status == 403
        assert not model.calls
        for host in "localhost:1", "LOCALHOST", "[::1]:8000", "127.0.0.1":
            assert client.infer({"Host": host}, x=ONE).status == 200


def test_an_api_key_guards_all_but_the_health_checks():
    with doubling("sesame") as (client, *_):
        for authorization in "", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é":
            assert client.infer({"Authorization": authorization}, x=ONE).status == 401
        assert [client.get(path).status for path in ("/metrics", "/v2", "/v2/health/ready")] == [401, 401, 200]
        assert client.infer({"Authorization": "Bearer sesame", "Host": "example.com"}, x=ONE).status == 200

"""MiniLM behind `kiln serve`, beside ONNX Runtime behind the same Starlette, uvicorn and protocol code.

Each client keeps one connection on loopback, and sends one text after another as binary tensors. The clients share the
server's cores. ONNX Runtime gets the better of one call on all the threads and a call on each, and batches nothing.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import selectors
import socket
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import numpy as np

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS, REFERENCE
from benchmarks.workloads import Feeds
from benchmarks.workloads.text import minilm_feeds, minilm_path
from tensorkiln.diagnostics import benchmark, peers
from tensorkiln.serve import Limits, application, server
from tensorkiln.serve.app import Application
from tensorkiln.serve.metrics import Metrics
from tensorkiln.serve.open_inference import HEADER_LENGTH, Codec, OpenInference

CLIENTS, ROUNDS, TOLERANCE = 16, 4, 1e-4
#: Each with its title, and the lengths of its texts.
CASES = {
    "mixed": ("MiniLM-L6, texts of 6 to 24 tokens", range(6, 25)),
    "padded": ("MiniLM-L6, texts of 16 tokens", [16]),
}
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)\r\n")


class Unbatched:
    """Stands in for the batcher."""

    def __init__(self, run: peers.Runner, calls: int) -> None:
        self._run, self._pool = run, ThreadPoolExecutor(calls)

    def submit(self, feeds: Feeds) -> asyncio.Future:
        return asyncio.get_running_loop().run_in_executor(self._pool, self._run, feeds)

    def close(self) -> None:
        self._pool.shutdown()


def serve(engine: str, threads: int, calls: int, pipe) -> None:
    model, limits = kiln.compile(minilm_path(), threads=threads), Limits()
    if engine == OURS:
        app = application(model, "minilm")
    else:
        peer = Unbatched(peers.onnxruntime(minilm_path(), threads // calls), calls)
        app = Application(OpenInference(Codec("minilm", model.inputs, model.outputs), peer), limits, Metrics(), None)
    bound = server.bound_socket("127.0.0.1", 0, has_api_key=False)
    server.server_for(app, limits, lambda: pipe.send(bound.getsockname())).run([bound])


@contextmanager
def started(*arguments: object) -> Iterator[tuple[str, int]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=serve, args=(*arguments, theirs))).start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.terminate()
        process.join()


def message_for(feeds: Feeds) -> bytes:
    inputs = [
        {"name": name, "shape": x.shape, "datatype": "INT64", "parameters": {"binary_data_size": x.nbytes}}
        for name, x in feeds.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(x.tobytes() for x in feeds.values())])
    headers = f"Host: localhost\r\nContent-Length: {len(body)}\r\n{HEADER_LENGTH}: {len(head)}"
    return f"POST /v2/models/minilm/infer HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


def load(address: tuple[str, int], messages: Sequence[bytes], clients: int, seconds: float):
    """A closed loop. Gives the seconds that it took, each request's latency, and the last reply to each message."""
    latencies, replies, numbers = [], {}, count()

    def send(connection: socket.socket, state: list) -> None:
        state[:] = next(numbers) % len(messages), time.perf_counter(), b""
        connection.sendall(messages[state[0]])

    with selectors.DefaultSelector() as selector, ExitStack() as connections:
        start = time.perf_counter()
        for _ in range(clients):
            connection = connections.enter_context(socket.create_connection(address))
            send(connection, selector.register(connection, selectors.EVENT_READ, []).data)
        while selector.get_map():
            for key, _ in selector.select():
                if not (chunk := key.fileobj.recv(1 << 18)):
                    raise ConnectionError("the server closed a connection")
                key.data[2] += chunk
                number, sent, reply = key.data
                if 0 < (end := reply.find(b"\r\n\r\n")) <= len(reply) - 4 - int(_CONTENT_LENGTH.search(reply)[1]):
                    if not reply.startswith(b"HTTP/1.1 200"):
                        raise ConnectionError(reply[end:].decode())
                    latencies.append((now := time.perf_counter()) - sent)
                    replies[number] = reply
                    send(key.fileobj, key.data) if now < start + seconds else selector.unregister(key.fileobj)
        return time.perf_counter() - start, latencies, replies


def measure(name: str, servers: dict[str, tuple[str, int]], model: kiln.Model, seconds: float) -> report.Result:
    title, lengths = CASES[name]
    texts = [minilm_feeds([length]) for length in random.Random(0).choices(lengths, k=200)]
    messages, reference = list(map(message_for, texts)), peers.onnxruntime(minilm_path(), 1)
    expected = [reference(feeds)["last_hidden_state"].ravel() for feeds in texts]
    runs, direct = {(each, clients): [] for each in servers for clients in (CLIENTS, 1)}, []
    for _ in range(1 + ROUNDS):
        for (each, clients), done in runs.items():
            time.sleep(0.05)
            done.append(load(servers[each], messages, clients, seconds / ROUNDS / (1 if clients > 1 else 4)))
        for feeds in texts:
            start = time.perf_counter()
            model.run(feeds)
            direct.append(time.perf_counter() - start)

    def figures(each: str) -> dict[str, float]:
        busy, alone = ([x for _, own, _ in runs[each, clients][1:] for x in own] for clients in (CLIENTS, 1))
        answers = ((expected[n], reply) for *_, replies in runs[each, CLIENTS] for n, reply in replies.items())
        return {
            "requests_per_second": len(busy) / sum(took for took, *_ in runs[each, CLIENTS][1:]),
            "p99_seconds": float(np.percentile(busy, 99)),
            "alone_seconds": statistics.median(alone),
            "error": max(benchmark.relative_error(np.frombuffer(y[-x.nbytes :], x.dtype), x) for x, y in answers),
        }

    ours, *others = map(figures, servers)
    peer = max(others, key=lambda each: each["requests_per_second"])
    result = report.Result(name, title, {OURS: ours | {"direct_seconds": statistics.median(direct)}, REFERENCE: peer})
    if not ours["error"] <= TOLERANCE:
        result.fail(OURS, f"an answer is {ours['error']:.1e} from ONNX Runtime's.")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="for each server and case")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    threads, model = arguments.threads, kiln.compile(minilm_path(), threads=arguments.threads)
    ways = (OURS, threads, 1), (REFERENCE, threads, 1), (REFERENCE, threads, threads)
    with ExitStack() as stack:
        servers = {str(way): stack.enter_context(started(*way)) for way in ways}
        results = [measure(name, servers, model, arguments.seconds) for name in CASES]
    legend = __doc__.strip()
    return report.finish("serving", legend, results, peers=[REFERENCE], machine=arguments.record, threads=threads)


if __name__ == "__main__":
    sys.exit(main())

import json
import signal
import sys

import numpy as np
import onnx
import pytest

from tensorkiln.serve.server import bound_socket
from tests.serve.servers import kiln_serve, parsed_model, request_for


@pytest.fixture
def file(tmp_path):
    onnx.save(parsed_model("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"), tmp_path / "negate.onnx")
    return tmp_path / "negate.onnx"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot catch SIGTERM")
def test_sigterm_finishes_what_is_in_flight(file):
    body = json.dumps(request_for(x=np.array([[1, 2]], np.float32))).encode()
    with kiln_serve(file) as (client, process), client.raw() as raw:
        assert process.stderr.readline() == "POST /v2/models/negate/infer. Requests that wait are batched.\n"
        raw.sendall(f"POST {client.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        client.wait_for("kiln_requests_in_flight", 1)
        process.terminate()
        with pytest.raises(ConnectionError):
            client.wait_for("kiln_requests_in_flight", -1)
        raw.sendall(body)
        assert b'"data":[-1.0,-2.0]' in raw.makefile("rb").read()
        assert process.wait(60) == -signal.SIGTERM
        assert not process.stderr.read()


def test_another_address_needs_a_key(command, file, monkeypatch):
    monkeypatch.delenv("TENSORKILN_API_KEY", raising=False)
    for host in "0.0.0.0", "::", "":
        assert "needs an API key" in command("serve", file, "--host", host, status=2).err


def test_bad_options_are_refused(command, file):
    with bound_socket("127.0.0.1", 0, has_api_key=False) as taken:
        taken.listen()
        assert "cannot listen" in command("serve", file, "--port", taken.getsockname()[1], status=2).err
    for options, cause in (
        (["--max-batch", "0"], "above 0"),
        (["--max-body", "much"], "a size such as"),
        (["--name", "a/b"], "part of a URL"),
        (["--api-key", "a b"], "no spaces"),
    ):
        assert cause in command("serve", file, "--port", "0", *options, status=2).err

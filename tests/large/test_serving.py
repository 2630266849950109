"""The server with other projects' software: Triton's client, and Ray Serve."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

from benchmarks.workloads.sources import disposable_python
from tensorkiln.serve.server import bound_socket
from tests.serve.servers import Client, kiln_serve, parsed_model

pytestmark = pytest.mark.large

TRITON_PROGRAM = """
import sys
import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

client = triton.InferenceServerClient(sys.argv[1], concurrency=4)
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("mixed", "1")
assert not client.is_model_ready("other")
assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
assert [each["datatype"] for each in client.get_model_metadata("mixed")["inputs"]] == ["FP32", "BYTES"]
x, s = np.array([[1, 0], [-1, 4]], np.float32), np.array(["é", ""], object)

def inputs(is_binary, x=x):
    given = triton.InferInput("x", x.shape, "FP32"), triton.InferInput("s", s.shape, "BYTES")
    return [each.set_data_from_numpy(array, is_binary) for each, array in zip(given, (x, s))]

def check(result):
    np.testing.assert_allclose(result.as_numpy("y"), [[0, -np.inf], [np.nan, np.log(4)]], rtol=1e-6)
    assert [each if isinstance(each, str) else each.decode() for each in result.as_numpy("t")] == ["éé", ""]

for is_binary in (True, False):
    outputs = [triton.InferRequestedOutput(name, is_binary) for name in "ty"]
    check(client.infer("mixed", inputs(is_binary), outputs=outputs, request_id="7", model_version="1"))
for algorithm in ("gzip", "deflate"):
    compression = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    check(client.infer("mixed", inputs(True), **compression))
for pending in [client.async_infer("mixed", inputs(True)) for _ in range(8)]:
    check(pending.get_result())
for given, priority, cause in (inputs(True, x.reshape(1, 4)), 0, "(1, 4)"), (inputs(True), 1, "priority"):
    try:
        client.infer("mixed", given, priority=priority)
    except InferenceServerException as error:
        assert cause in error.message() and error.status() == "400", error
    else:
        raise AssertionError(cause)
"""


def test_tritons_client_works_unchanged(tmp_path):
    text = "(float[n, 2] x, string[m] s) => (float[n, 2] y, string[m] t) { y = Log(x)  t = StringConcat(s, s) }"
    onnx.save(parsed_model(text), tmp_path / "mixed.onnx")
    python = disposable_python(tmp_path / "client", "tritonclient[http]")
    with kiln_serve(tmp_path / "mixed.onnx") as (client, _):
        subprocess.run([python, "-c", TRITON_PROGRAM, f"127.0.0.1:{client.port}"], check=True, timeout=120)


def test_ray_serve_goes_on_when_a_replica_is_killed(tmp_path, pytestconfig):
    onnx.save(parsed_model("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"), tmp_path / "negate.onnx")
    with bound_socket("127.0.0.1", 0, has_api_key=False) as free:
        client = Client(free.getsockname()[1], "negate")

    def replicas():
        family = psutil.Process(example.pid).children(recursive=True)
        return {each for each in family if each.is_running() and "ServeReplica" in " ".join(each.cmdline())}

    def ask(number):
        reply = client.infer(x=(x := np.array([[number, 1]], np.float32)))
        if reply.status == 200:
            np.testing.assert_array_equal(reply.output, -x)
        return reply.status

    command = [sys.executable, "-m", "examples.ray_serve", tmp_path / "negate.onnx", "--port", str(client.port)]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True) as example:
        try:
            assert any(line.startswith("Serving at") for line in example.stdout)
            with ThreadPoolExecutor(4) as pool:
                assert set(pool.map(ask, range(100))) == {200}
                assert client.get("/v2/health/ready", {"Origin": "https://example.com"}).status == 403
                victim, survivor = replicas()
                statuses = pool.map(ask, range(300))
                victim.kill()
                assert sum(status != 200 for status in statuses) <= 4
                deadline = time.monotonic() + 120
                while not replicas() - {victim, survivor}:
                    assert ask(0) == 200
                    assert time.monotonic() < deadline
                    time.sleep(0.5)
                assert set(pool.map(ask, range(100))) == {200}
        finally:
            example.send_signal(signal.SIGINT)
            example.communicate(timeout=120)

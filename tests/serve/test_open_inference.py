import gzip
import json
import struct
import zlib

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.serve import application
from tests.serve.servers import parsed_model, request_for, serving

X, TABLE = np.array([[1, 2], [3, 4]], np.float32), np.array([10, 20, 30], np.float32)
GOOD = request_for(x=X, i=np.array([2, 0]))
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def client():
    text = """(float[n, 2] x, int64[n] i) => (float[n, 2] y, float[n] picked) {
        y = Log(x)  table = Constant<value = float[3] {10, 20, 30}>()  picked = Gather(table, i) }"""
    with serving(kiln.compile(parsed_model(text))) as client:
        yield client


def binary(document, *parts):
    head = json.dumps(document).encode()
    return head + b"".join(parts), {LENGTH: str(len(head))}


def described(name, datatype, shape, size):
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}


def test_health_and_metadata(client):
    assert [client.get(path).status for path in ("/v2/health/live", "/v2/health/ready")] == [200, 200]
    assert client.get("/v2").json == {
        "name": "tensorkiln",
        "version": kiln.__version__,
        "extensions": ["binary_tensor_data"],
    }
    assert client.get("/v2/models/model/versions/1/ready").json == {"name": "model", "ready": True}
    assert client.get("/v2/models/model").json["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, 2]},
        {"name": "i", "datatype": "INT64", "shape": [-1]},
    ]


@pytest.mark.parametrize(
    ("path", "status"),
    [("/v2/models/other", 404), ("/v2/models/model/versions/2", 404), ("/", 404), ("/v2/models/model/infer", 405)],
)
def test_what_is_not_there_is_an_error_in_json(client, path, status):
    reply = client.get(path)
    assert (reply.status, list(reply.json)) == (status, ["error"])


def test_json_may_be_flat_or_nested_and_the_id_comes_back(client):
    nested = {"id": "é", "inputs": [GOOD["inputs"][1], GOOD["inputs"][0] | {"data": X.tolist()}]}
    for request in GOOD, nested:
        reply = client.post(request)
        np.testing.assert_allclose(reply.output, np.log(X), rtol=1e-6)
        assert reply.json["outputs"][1] == {"name": "picked", "datatype": "FP32", "shape": [2], "data": [30, 10]}
        assert reply.json.get("id") == request.get("id")


def test_nan_and_infinity_are_not_lost(client):
    reply = client.infer(x=np.array([[0, -1]], np.float32), i=np.array([0]))
    np.testing.assert_array_equal(reply.output, [[-np.inf, np.nan]])


def test_no_rows(client):
    assert client.infer(x=X[:0], i=np.zeros(0, np.int64)).output.shape == (0, 2)


def test_binary_and_json_mix(client):
    outputs = [{"name": "picked"}, {"name": "y", "parameters": {"binary_data": False}}]
    inputs = [GOOD["inputs"][0], described("i", "INT64", [2], 16)]
    request = {"inputs": inputs, "outputs": outputs, "parameters": {"binary_data_output": True}}
    reply = client.post(*binary(request, struct.pack("<2q", 1, 2)))
    picked, y = reply.json["outputs"]
    assert picked == described("picked", "FP32", [2], 8)
    assert reply.body[int(reply.headers[LENGTH]) :] == TABLE[1:].tobytes()
    np.testing.assert_allclose(y["data"], np.log(X).ravel(), rtol=1e-6)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_request(client, encoding, compress):
    reply = client.post(compress(json.dumps(GOOD).encode()), {"Content-Encoding": encoding})
    np.testing.assert_allclose(reply.output, np.log(X), rtol=1e-6)


def test_strings_bools_and_halves():
    text = """(string[n] s, bool[n] b, float16[n] h) => (string[n] t, int32[n] c, float16[n] g) {
        t = StringConcat(s, s)  c = Cast<to = 6>(b)  g = Neg(h) }"""
    strings = b"".join(struct.pack("<I", len(each)) + each for each in ("é\0".encode(), b""))
    inputs = [
        described("s", "BYTES", [2], len(strings)),
        described("b", "BOOL", [2], 2),
        described("h", "FP16", [2], 4),
    ]
    with serving(kiln.compile(parsed_model(text))) as client:
        rest = b"\xff\0", np.array([0.5, 65504], np.float16).tobytes()
        reply = client.post(*binary({"inputs": inputs}, strings, *rest))
        assert [each["data"] for each in reply.json["outputs"]] == [["é\0é\0", ""], [1, 0], [-0.5, -65504]]
        outputs = [{"name": "t", "parameters": {"binary_data": True}}]
        reply = client.post(*binary({"inputs": inputs, "outputs": outputs}, strings, *rest))
        assert reply.body.endswith(b"\6\0\0\0" + "é\0é\0".encode() + b"\0\0\0\0")
        assert "UTF-8" in client.post(*binary({"inputs": inputs}, b"\xff" * len(strings), *rest)).json["error"]


def with_x(**changes):
    return {"inputs": [GOOD["inputs"][0] | changes, GOOD["inputs"][1]]}


def with_binary_x(size, data):
    return binary({"inputs": [described("x", "FP32", [2, 2], size), GOOD["inputs"][1]]}, data)


BAD = {
    "JSON is malformed": (b"{]",),
    "not valid": (b'{"inputs": [{"data": ' + b"[" * 100_000,),
    "missing required field `inputs`": ({},),
    "unknown field `priority`": (GOOD | {"parameters": {"priority": 1}},),
    "unknown field `classification`": (GOOD | {"outputs": [{"name": "y", "parameters": {"classification": 2}}]},),
    "unknown field `shared_memory_region`": (with_x(parameters={"shared_memory_region": "a"}),),
    "no output 'z'": (GOOD | {"outputs": [{"name": "z"}]},),
    "asked for twice": (GOOD | {"outputs": [{"name": "y"}] * 2},),
    "no input 'table'": (with_x(name="table"),),
    "given twice": ({"inputs": GOOD["inputs"] * 2},),
    "is missing": ({"inputs": GOOD["inputs"][:1]},),
    "must have 'FP32'": (with_x(datatype="FP64"),),
    "its data has [3]": (with_x(data=[1, 2, 3]),),
    "its data has [4]": (with_x(shape=[1 << 30, 1 << 30]),),
    ">= 0": (with_x(shape=[-1, 2]),),
    "cannot be made into an array": (with_x(data=[[1], [2, 3]]),),
    "must hold numbers": (with_x(data=["1", 2, 3, None]),),
    "cannot hold": (with_x(data=[1e99, 2, 3, 4]),),
    "needs either": (with_x(data=None),),
    "has shape (1, 4)": (with_x(shape=[1, 4]),),
    "got the index 3": (request_for(x=X, i=np.array([3, 0])),),
    "needs 16 bytes": with_binary_x(12, bytes(12)),
    "ends within": with_binary_x(16, bytes(15)),
    "belong to no input": with_binary_x(16, bytes(17)),
    "must be a count": (GOOD, {LENGTH: "99999"}),
    "cannot be decompressed": (GOOD, {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_request_is_told_its_cause(client, cause):
    reply = client.post(*BAD[cause])
    assert reply.status == 400
    assert cause in reply.json["error"]


def test_a_model_that_requests_would_recompile_is_refused():
    model = kiln.compile(parsed_model("(float[2, 3] x, int64[n] axes) => (float[] y) { y = Unsqueeze(x, axes) }"))
    with pytest.raises(kiln.UnsupportedError, match=r"cannot be served: .* depends on"):
        application(model, "model")

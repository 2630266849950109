"""Servers on loopback for the tests, and a plain client."""

import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import onnx

from tensorkiln.serve import Limits, application, server

DATATYPES = {"float32": "FP32", "int64": "INT64", "bool": "BOOL", "float16": "FP16"}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body[: int(self.headers.get("Inference-Header-Content-Length", len(self.body)))])

    @property
    def output(self):
        assert self.status == 200, self.body
        first = self.json["outputs"][0]
        return np.reshape(first["data"], first["shape"])


class Client:
    def __init__(self, port, name="model"):
        self.port, self.path, self.url = port, f"/v2/models/{name}/infer", f"http://127.0.0.1:{port}"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def raw(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def send(self, method, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers)

    def post(self, body, headers=None):
        return self.send("POST", self.path, body, headers)

    def infer(self, headers=None, **feeds):
        return self.post(request_for(**feeds), headers)

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.get("/metrics").body.decode(), re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_for(self, metric, value):
        deadline = time.monotonic() + 60
        while self.metric(metric) != value:
            assert time.monotonic() < deadline, f"{metric} is {self.metric(metric)}, and not {value}"
            time.sleep(0.005)


def request_for(**feeds):
    inputs = [
        {"name": name, "shape": x.shape, "datatype": DATATYPES[x.dtype.name], "data": x.ravel().tolist()}
        for name, x in feeds.items()
    ]
    return {"inputs": inputs}


def parsed_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> model {text}')


@contextmanager
def running(app, limits, name="model"):
    with server.bound_socket("127.0.0.1", 0, has_api_key=False) as bound:
        ready, port = threading.Event(), bound.getsockname()[1]
        uvicorn = server.server_for(app, limits, ready.set)
        thread = threading.Thread(target=uvicorn.run, args=([bound],))
        thread.start()
        try:
            assert ready.wait(60)
            yield Client(port, name)
        finally:
            uvicorn.should_exit = True
            thread.join()


def serving(model, api_key=None, **limits):
    limits = Limits(**limits)
    return running(application(model, "model", api_key=api_key, limits=limits), limits)


@contextmanager
def kiln_serve(file, *options):
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "tensorkiln", "serve", file, "--port", "0", *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving at http://127.0.0.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield Client(int(found[1]), file.stem), process
        finally:
            process.kill()

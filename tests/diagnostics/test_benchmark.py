import importlib.util
import math
import sys
import types
from itertools import groupby

import numpy as np
import onnx
import pytest

from tensorkiln.diagnostics import benchmark, peers
from tensorkiln.errors import Error

FEEDS = {"x": np.array([-1, 2], np.float32)}


class Clock:
    """Stands in for the `time` module. While `busy` seconds remain, the process uses a whole core in its sleep."""

    def __init__(self):
        self.now = self.used = self.busy = 0.0

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.used

    def sleep(self, seconds):
        spun = min(seconds, self.busy)
        self.now, self.used, self.busy = self.now + seconds, self.used + spun, self.busy - spun


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(benchmark, "time", Clock())
    return benchmark.time


@pytest.fixture
def relu(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> relu (float[n] x) => (float[n] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "relu.onnx")
    return tmp_path / "relu.onnx"


def test_engines_take_turns_and_a_burst_drops_its_cold_call(clock):
    log = []

    def engine(name, seconds):
        def call():
            clock.now += seconds if log[-1:] == [name] else 1
            log.append(name)

        return call

    timings = benchmark.time_interleaved(
        {"a": engine("a", 0.01), "b": engine("b", 0.2), "c": engine("c", 0.03)}, 0, min_rounds=3
    )
    assert "".join(name for name, _ in groupby(log)) == "abcbcacab"
    assert [timing.percentile(100) for timing in timings.values()] == pytest.approx([0.01, 0.2, 0.03])


def test_an_engine_waits_until_its_rival_has_stopped_spinning(clock):
    spinning = []

    def spinner():
        clock.now, clock.busy = clock.now + 0.01, 0.15

    def hook():
        clock.now += 0.01
        spinning.append(clock.busy)

    benchmark.time_interleaved({"spinner": spinner, "hook": hook}, seconds=5)
    assert clock.now >= 5
    assert max(spinning) == 0


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        ([], [], 0),
        ([0], [0], 0),
        ([1], [0], math.inf),
        ([[1]], [1], math.inf),
        ([math.nan], [1], math.inf),
        ([1], [math.nan], math.inf),
        ([-math.inf], [math.inf], math.inf),
        ([math.nan, -math.inf, 3], [math.nan, -math.inf, 2], 0.5),
    ],
)
def test_relative_error(actual, expected, error):
    assert benchmark.relative_error(actual, expected) == pytest.approx(error)


@pytest.mark.parametrize("peer", peers.PEERS)
def test_a_peer_runs_a_model(peer, relu):
    if importlib.util.find_spec(peer) is None:
        pytest.skip(f"{peer} is not installed")
    assert peers.load(peer, relu, FEEDS, threads=1)(FEEDS)["y"].tolist() == [0, 2]


def test_a_peer_that_cannot_be_used_says_why(relu, monkeypatch):
    with pytest.raises(Error, match="Choose from: onnxruntime, openvino"):
        peers.load("other", relu, FEEDS, threads=1)
    with pytest.raises(Error, match="onnxruntime cannot run"):
        peers.load("onnxruntime", relu, {"z": FEEDS["x"]}, threads=1)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(Error, match="pip install onnxruntime"):
        peers.load("onnxruntime", relu, FEEDS, threads=1)
    monkeypatch.setitem(sys.modules, "onnxruntime", types.ModuleType("tensorkiln.ort"))
    with pytest.raises(Error, match="stands in for it"):
        peers.load("onnxruntime", relu, FEEDS, threads=1)

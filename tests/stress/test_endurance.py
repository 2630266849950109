"""What a service does for weeks: many callers, many calls and many models."""

import functools
import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import tensorkiln as kiln
from tensorkiln.runtime import system
from tensorkiln.runtime.process import workers
from tests.frontends.onnx.spelling import normal, parse
from tests.stress.amounts import amounts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts what Linux says of a process")

CALLERS = 16
MEGABYTE = 2**20
CACHED = type(functools.cache(len))


def network(width=64):
    """With products, a sweep along rows, and a size that comes from data."""
    graph = f"""(float[n, {width}] x) => (float[n, {width}] y, int64[2, ?] large) {{
        p = MatMul(x, w)  s = Softmax(p)  y = MatMul(s, w)
        is_large = Greater(x, one)  large = NonZero(is_large)
    }}"""
    return parse(graph, w=normal(width, width), one=np.float32(1))


@pytest.fixture(autouse=True)
def as_it_ships(monkeypatch):
    """Guards would take calls off their usual path."""
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")


def holdings():
    """Without the compiler's caches of bounded size, which hundreds of models take to fill."""
    for module in [module for name, module in sys.modules.items() if name.startswith("tensorkiln.")]:
        for each in vars(module).values():
            if isinstance(each, CACHED) and each.cache_parameters()["maxsize"]:
                each.cache_clear()
    # Workers end by themselves, but only after some seconds.
    workers.stop_all()
    # Each collection frees one layer of nested sizes.
    while gc.collect():
        pass
    system.release_free_memory()
    process = psutil.Process()
    maps = process.memory_maps(grouped=False)
    return {
        "bytes": sum(each.anonymous for each in maps),
        "code": sum(each.size for each in maps if "x" in each.perms and each.path == "[anon]"),
        "mapped artifacts": sum(".kiln" in each.path for each in maps),
        "threads": process.num_threads(),
        "files": process.num_fds(),
    }


def growth(before):
    return {name: value - before[name] for name, value in holdings().items()}


@amounts(50, 2000, "calls")
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_many_threads_on_one_model(device, calls, record_property):
    calls //= 1 if device == "cpu" else 10
    inputs = [normal(rows, 64) for rows in (0, 1, 2, 7, 33, 100, 257)]
    expected = list(map(kiln.compile(network(), device=device, threads=1), inputs))
    model, start = kiln.compile(network(), device=device, threads=3), threading.Barrier(CALLERS)

    def call(caller):
        start.wait()
        for choice in np.random.default_rng(caller).integers(len(inputs) + 1, size=calls):
            if choice == len(inputs):
                with pytest.raises(kiln.InputError, match=rf"has shape \({caller}, 3\)"):
                    model(normal(caller, 3))
            else:
                assert all(map(np.array_equal, model(inputs[choice]), expected[choice]))

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(call, range(CALLERS)))
    record_property("calls", CALLERS * calls)


@amounts(5000, 100_000, "calls")
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_memory_stays_flat(device, calls, record_property):
    calls //= 1 if device == "cpu" else 10
    model, rows = kiln.compile(network(), device=device, threads=2), normal(300, 64)
    stream = model.stream({"x": "y"}, {"x": rows[:3]})

    def serve(count):
        for call in range(count):
            model(rows[: call % len(rows)])
            if call % 10 == 0:
                stream.run({})
                with suppress(kiln.InputError):
                    model(rows[:, :3])

    serve(2 * len(rows))
    before = holdings()
    serve(calls)
    grown = growth(before)
    record_property("calls", calls)
    record_property("growth", grown)
    assert grown.pop("bytes") < MEGABYTE
    assert max(grown.values()) <= 0


@amounts(12, 500)
def test_models_that_are_dropped_leave_nothing_behind(count, tmp_path, record_property):
    def come_and_go(widths):
        for width in widths:
            model = kiln.compile(network(width), threads=2, cache=bool(width % 2))
            model.save(tmp_path / "model.kiln")
            for each in (model, kiln.load(tmp_path / "model.kiln", threads=2), pickle.loads(pickle.dumps(model))):
                assert each(normal(3, width))[0].shape == (3, width)

    come_and_go(range(1, first := 3 + count // 5))
    # The first artifact that is large enough to be leased starts the one thread that serves all leases.
    come_and_go([first + count])
    before = holdings()
    for start in range(0, count, 25):
        come_and_go(range(first + start, first + min(start + 25, count)))
        # Left to fill, the bounded caches spread over 30 MB of Python's heap, which emptying them does not give back.
        holdings()
    grown = growth(before)
    record_property("models", count)
    record_property("growth", grown)
    assert grown.pop("bytes") < 8 * MEGABYTE
    assert max(grown.values()) <= 0

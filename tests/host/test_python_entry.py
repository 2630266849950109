"""Calls whose arguments are handled in native code. They give what the Python path gives, and leak nothing."""

import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as kiln
from tensorkiln import ort
from tensorkiln.runtime.addresses import address_of
from tensorkiln.runtime.runner import Runner
from tests.api.test_streams import DECODER, attend, random
from tests.frontends.onnx.spelling import parse
from tests.host.handmade import chain, model

pytestmark = pytest.mark.usefixtures("plain")

MIXED = """(float[n, 3] x, int64[m] ids, float gain) => (float[m, 3] rows, int64[2, ?] places, float total) {
    picked = Gather(x, ids)  rows = Mul(picked, gain)  places = NonZero(x)  total = ReduceSum<keepdims = 0>(x)
}"""
X, IDS, GAIN = np.eye(4, 3, dtype=np.float32), np.array([2, 0]), np.array(2, np.float32)
FEEDS = {"x": X, "ids": IDS, "gain": GAIN}
LARGE = 100_000


@pytest.fixture
def mixed():
    return kiln.compile(parse(MIXED), device="cpu")


@pytest.fixture
def only_native(monkeypatch):
    monkeypatch.delattr(Runner, "_run")


def assert_mixed(results, x=X, ids=IDS):
    for result, wanted in zip(results, (x[ids] * 2, np.array(x.nonzero()), x.sum()), strict=True):
        assert type(result) is np.ndarray
        assert result.flags.writeable
        assert result.flags.c_contiguous
        assert_array_equal(result, wanted, strict=True)


@pytest.mark.usefixtures("only_native")
def test_every_way_in(mixed):
    results = mixed.run(dict(reversed(FEEDS.items())))
    assert list(results) == ["rows", "places", "total"]
    session = ort.InferenceSession(parse(MIXED).SerializeToString())
    for each in (results.values(), mixed(X, IDS, GAIN), mixed(X, gain=GAIN, ids=IDS), session.run(None, FEEDS)):
        assert_mixed(each)
    assert_mixed(session.run(["total", "places", "rows"], FEEDS)[::-1])
    assert_mixed(mixed(X[:0], IDS[:0], GAIN), X[:0], IDS[:0])


@pytest.mark.usefixtures("only_native")
def test_what_cannot_be_read_in_place_is_converted_first(mixed):
    unaligned = np.ndarray(X.shape, X.dtype, bytearray(X.nbytes + 1), 1)
    unaligned[:] = X
    for x in (X.tolist(), np.asfortranarray(X), X.astype(">f4"), unaligned, X.view(np.recarray), X.repeat(2, 0)[::2]):
        assert_mixed(mixed(x, IDS, GAIN))
    for ids in (pickle.loads(pickle.dumps(IDS)), IDS.astype(np.longlong)):
        assert_mixed(mixed.specializer.try_execute([X, ids, GAIN]))


@pytest.mark.parametrize(
    "feeds",
    [
        FEEDS | {"x": X.astype(np.int32)},
        FEEDS | {"x": X[0]},
        FEEDS | {"x": X[:, :2].copy()},
        FEEDS | {"x": None},
        FEEDS | {"ids": IDS + 7},
        {"x": X, "idz": IDS, "gain": GAIN},
        {"x": X, 1: IDS, 2: GAIN},
    ],
)
def test_errors_are_those_of_the_python_path(mixed, feeds, monkeypatch):
    with pytest.raises(kiln.InputError) as native:
        mixed.run(feeds)
    assert_mixed(mixed(X, IDS, GAIN))
    monkeypatch.setattr(Runner, "try_run", lambda *_: None)
    with pytest.raises(kiln.InputError) as python:
        mixed.run(feeds)
    assert str(native.value) == str(python.value)


def test_no_reference_is_gained_or_lost(mixed):
    def calls():
        for feeds in (FEEDS, FEEDS | {"gain": 2}, FEEDS | {"ids": IDS + 7}, {"x": X, "ids": IDS, "wrong": GAIN}) * 1000:
            try:
                output = weakref.ref(mixed.run(feeds)["places"])
            except kiln.InputError:
                continue
            assert output() is None
        gc.collect()
        return np.array([sys.getrefcount(each) for each in (X, IDS, GAIN, X.dtype, IDS.dtype, None)])

    before = calls()
    assert (abs(calls() - before) <= [0, 0, 0, 500, 500, 500]).all()  # The interpreter shares the last three.


@pytest.mark.usefixtures("only_native")
def test_an_outputs_memory_is_used_again_only_when_nothing_refers_to_it():
    add, x = model(*chain(1)), np.zeros(LARGE, np.float32)
    kept = [add(x), add(x + 1)[5:], memoryview(add(x + 2))]
    addresses = set()
    for _ in range(20):
        addresses.add(address_of(x := add(x)))
    assert len(addresses) == 2
    assert not any(address % 64 for address in addresses)
    assert [set(np.unique(each)) for each in (*kept, x)] == [{1}, {2}, {3}, {20}]


@pytest.mark.usefixtures("only_native")
def test_an_output_that_is_checked_against_overcommit_is_recycled_too():
    add, x = model(*chain(1)), np.zeros(9 << 20, np.float32)
    kept, y = add(x), add(x + 1)
    block = weakref.ref(y.base)
    del y
    assert add(x + 2).base is block()
    assert (kept == 1).all()
    add(x[:1])
    assert block() is None


@pytest.mark.usefixtures("only_native")
def test_outputs_of_every_size_outlive_the_model_and_their_memory_does_not_outlive_them():
    add = model(*chain(1))
    block = weakref.ref(add(np.zeros(LARGE, np.float32)).base)
    lengths = [1, 8191, 8192, 8193, 9000, 3 * LARGE, LARGE, 9 << 20, 0, LARGE]
    outputs = [add(np.full(length, length, np.float32)) for length in lengths]
    assert block() is None
    del add
    gc.collect()
    assert all(y.shape == (length,) and (y == length + 1).all() for y, length in zip(outputs, lengths, strict=True))
    block = weakref.ref(outputs.pop().base)
    assert block() is None


def test_a_stream_appends_short_rows():
    graph = """net (float[n, w] past, float[m, w] x) => (float[?, w] present, float[?, w] y) {
        present = Concat <axis = 0> (past, x)
        y = Neg(present)
    }"""
    rows = random(2, 3)
    stream = kiln.compile(parse(graph), device="cpu").stream({"past": "present"}, initial={"past": rows})
    for seed, length in enumerate([1, 5, 0, 27, 1, 9001, 2]):
        rows = np.concatenate([rows, x := random(length, 3, seed=seed)])
        np.testing.assert_array_equal(stream.run({"x": x})["y"], -rows)


@pytest.mark.usefixtures("only_native")
def test_a_stream_appends_in_place_and_outgrows_its_buffer():
    stream, cache = kiln.compile(parse(DECODER), device="cpu").stream({"past": "present"}), random(3, 2, 0, 8)
    for seed, length in enumerate([1, 5, 0, 27, 1, 1, 60, 1]):
        x = random(3, 2, length, 8, seed=seed)
        cache = np.concatenate([cache, np.tanh(x)], 2)
        np.testing.assert_allclose(stream.run({"x": x})["y"], attend(x, cache), atol=1e-5)
    before = address_of(stream._state["past"])
    stream.run({"x": x})
    assert address_of(stream._state["past"]) == before
    with pytest.raises(kiln.InputError, match="is state"):
        stream.run({"past": cache})


def test_the_process_ends_cleanly_while_daemon_threads_are_calling():
    script = """if True:
        import threading, time
        import numpy as np
        from tests.host import handmade

        def call(add, x):
            while True:
                add(x)

        add = handmade.model(*handmade.chain())
        for length in (10, 50_000):
            threading.Thread(target=call, args=(add, np.zeros(length, np.float32)), daemon=True).start()
        time.sleep(0.1)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as kiln
from tensorkiln.runtime.hooks import Hook, Instruments
from tests.frontends.onnx.spelling import parse

pytestmark = pytest.mark.usefixtures("either_mode")

DECODER = """
decoder (float[batch, 2, n, 8] x, float[batch, 2, old, 8] past) => (float[] y, float[] present) {
    new = Tanh(x)
    present = Concat<axis = 2>(past, new)
    keys = Transpose<perm = [0, 1, 3, 2]>(present)
    scores = MatMul(x, keys)
    shares = Softmax<axis = -1>(scores)
    y = MatMul(shares, present)
}
"""
SUMMER = "summer (float[n] x, float[n] sum) => (float[n] y, float[n] next) { next = Add(sum, x) y = Neg(next) }"


def compiled(text):
    return kiln.compile(parse(text), threads=2)


def attend(x, cache):
    shares = np.exp(x @ cache.swapaxes(2, 3))
    return shares / shares.sum(-1, keepdims=True) @ cache


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_state_stays_between_calls_until_reset():
    stream = compiled(SUMMER).stream(state={"sum": "next"}, initial={"sum": [10, 20]})
    for _ in range(2):
        results = [stream.run({"x": [1, 2]}) for _ in range(3)]
        assert [list(result) for result in results] == [["y"]] * 3
        assert_array_equal([result["y"] for result in results], [[-11, -22], [-12, -24], [-13, -26]])
        stream.reset()


def test_state_starts_as_zeros_with_the_sizes_of_the_first_call():
    stream = compiled(SUMMER).stream({"sum": "next"})
    assert_array_equal(stream.run({"x": [1, 2, 3]})["y"], [-1, -2, -3])


@pytest.mark.on_opencl_too
def test_the_caller_cannot_disturb_the_state():
    initial = np.ones(2, np.float32)
    stream = compiled(SUMMER).stream({"sum": "next"}, {"sum": initial})
    initial[:] = 7
    stream.run({"x": [1, 1]}, outputs=["next"])["next"][:] = 9
    with pytest.raises(kiln.InputError):
        stream.run({"x": [1, 2, 3]})
    assert_array_equal(stream.run({"x": [0, 0]})["y"], [-2, -2])


@pytest.mark.parametrize("start", [None, 5])
def test_a_cache_grows_past_its_room_again_and_again(start):
    model = compiled(DECODER)
    first = random(3, 2, start or 0, 8)
    stream = model.stream({"past": "present"}, None if start is None else {"past": first})
    for _ in range(2):
        cache = first
        for seed, length in enumerate([7, 1, 1, 0, 24, 1, 1, 60, 1, 0, 1, 200, 1]):
            x = random(3, 2, length, 8, seed=seed)
            plainly = model.run({"x": x, "past": cache})
            cache = np.concatenate([cache, np.tanh(x)], 2)
            for result in (plainly, stream.run({"x": x}, outputs=["y", "present"])):
                assert_allclose(result["present"], cache, rtol=1e-5)
                assert_allclose(result["y"], attend(x, cache), atol=1e-5)
        stream.reset()


def test_appending_leaves_the_old_elements_where_they_are(monkeypatch):
    model = compiled(DECODER)
    stream = model.stream({"past": "present"})
    places = []

    class Look(Hook):
        def after(self, dispatch):
            if dispatch.description["name"] == "append":
                ((_, present),) = dispatch.writes()
                places.append((present.ctypes.data, dict(dispatch.reads())["past"].ctypes.data, present.shape[2]))

    run = model.specializer.executable.runner.run
    monkeypatch.setattr(model.specializer, "try_execute", lambda *_: None)
    monkeypatch.setattr(
        model.specializer.executable.runner,
        "run",
        lambda arrays, out, _, *rest: run(arrays, out, Instruments([Look()]), *rest),
    )
    for _ in range(20):
        stream.run({"x": random(1, 2, 1, 8)})
    assert places[1:] == [(places[0][0], places[0][0], length) for length in range(2, 21)]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.on_opencl_too
def test_appends_along_any_axis_and_an_output_may_be_given_twice(axis):
    model = compiled(f"""
        grow (int32[a, b] x, int32[c, d] old) => (int32[] new, int32[] same, int32[] before) {{
            new = Concat<axis = {axis}>(old, x, x)
            same = Identity(new)
            before = Identity(old)
        }}""")
    expected = np.zeros((3, 3), np.int32)
    stream = model.stream({"old": "new"}, {"old": expected})
    for step in range(12):
        x = np.arange(9, dtype=np.int32).reshape(3, 3) + step
        result = stream.run({"x": x})
        assert_array_equal(result["before"], expected)
        expected = np.concatenate([expected, x, x], axis)
        assert_array_equal(result["same"], expected)


def test_streams_of_one_model_are_independent_even_when_loaded(tmp_path):
    compiled(DECODER).save(tmp_path / "decoder.kiln")
    model = kiln.load(tmp_path / "decoder.kiln")
    streams = [model.stream({"past": "present"}) for _ in range(2)]
    xs = random(2, 1, 2, 4, 8)
    for position in range(4):
        for stream, x in zip(streams, xs, strict=True):
            step = x[:, :, position : position + 1]
            assert_allclose(stream.run({"x": step})["y"], attend(step, np.tanh(x[:, :, : position + 1])), atol=1e-5)


def test_refuses_what_cannot_be_state():
    model = compiled("f (float[n] x, float[m] s, int64[2] i) => (float[m] t) { t = Neg(s) }")
    feeds = {"x": [1], "i": [1, 2]}
    for attempt, message in [
        (lambda: model.stream({"z": "t"}), "no input 'z'"),
        (lambda: model.stream({"s": "z"}), "no output 'z'"),
        (lambda: model.stream(["s"]), "state must be a dict"),
        (lambda: model.stream({"i": "t"}), "cannot be the next value of input 'i'"),
        (lambda: model.stream({"s": "t"}, {"x": [1]}), "initial gives a value for 'x'"),
        (lambda: model.stream({"s": "t"}, {"s": [[1]]}), r"shape \(1, 1\), but the model takes \(m,\)"),
        (lambda: model.stream({"s": "t"}).run(feeds), "no input tells the size 'm'"),
        (lambda: model.stream({"s": "t"}).run(feeds | {"s": [1]}), "'s' is state"),
    ]:
        with pytest.raises(kiln.InputError, match=message):
            attempt()


def test_a_cache_may_be_fed_back_to_a_second_input():
    text = """(float[2, n] x, float[2, p] past, float[2, q] other) => (float[2, ?] present, float[2, q] y) {
        present = Concat<axis = 1>(past, x)  y = Neg(other)
    }"""
    empty, x = np.zeros((2, 0), np.float32), random(2, 3)
    stream = compiled(text).stream({"past": "present", "other": "present"}, {"past": empty, "other": empty})
    stream.run({"x": x})
    assert_array_equal(stream.run({"x": x})["y"], -x)

"""Inputs that are updated in place: in a stream, through `out=`, and through IO binding."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as kiln
from tensorkiln import ort
from tensorkiln.runtime.abi import TimingRecord
from tensorkiln.runtime.hooks import Instruments, TimingLog
from tests.frontends.onnx.spelling import normal, parse, session_for

GROUPED = """
(float[b, n, 128] qkv, float[b, 2, p, 16] keys, float[b, 2, p, 16] values, int32[b] lasts, int32 total)
    => (float[b, n, 64] y, float[b, 2, t, 16] new_keys, float[b, 2, t, 16] new_values) {
    y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
        qkv, , , keys, values, lasts, total, cosines, sines)
}"""
STATE = {"keys": "new_keys", "values": "new_values"}
STATIC = """
(float[2, c, 8] cache, float[2, n, 8] x, int64[2] at, int64[1] pick) => (float[2, c, 8] updated, float[2, 1, 8] y) {
    new = Neg(x)
    updated = TensorScatter(cache, new, at)
    y = Gather<axis = 1>(updated, pick)
}"""
TABLE = "(float[4] table, int64[1, 1] at, float[1] x) => (float[4] updated, float[?] y) {{ {} }}"


def grouped(dtype=np.float32):
    text = GROUPED.replace("float", "float16") if dtype is np.float16 else GROUPED
    return parse(text, cosines=np.cos(normal(128, 8)).astype(dtype), sines=np.sin(normal(128, 8)).astype(dtype))


def tokens(count, totals, dtype=np.float32):
    qkv = normal(max(totals), len(totals), count, 128)[0].astype(dtype)
    return {"qkv": qkv, "lasts": np.array(totals, np.int32) - 1, "total": np.array(max(totals), np.int32)}


def bytes_of_updates(model, call, monkeypatch):
    """What each dispatch that has work to do on a cache moves in that call, by its kind."""
    runner, log = model.specializer.executable.runner, TimingLog()
    run, dispatches = runner.run, runner.program["dispatches"]
    with monkeypatch.context() as patch:
        patch.setattr(runner, "try_run", lambda *_: None)
        patch.setattr(runner, "run", lambda arrays, out, _, *rest: run(arrays, out, Instruments(timing_log=log), *rest))
        call()
    return [
        (dispatches[number]["kind"], nbytes)
        for number, tasks, nbytes in log.entries()[:, [TimingRecord.DISPATCH, TimingRecord.TASKS, TimingRecord.BYTES]]
        if tasks and any("extents" in tensor for tensor in dispatches[number]["writes"])
    ]


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.extended)])
def test_group_query_attention_streams_as_onnx_runtime_runs(device):
    stream, session = kiln.compile(grouped(), device=device).stream(STATE), session_for(grouped())
    caches = dict.fromkeys(STATE, np.zeros((2, 2, 0, 16), np.float32))
    # The second prompt is padded, and the caches outgrow their capacity twice.
    for count, totals in [(9, [9, 4]), *((1, [10 + step, 5 + step]) for step in range(60))]:
        feeds = tokens(count, totals)
        y, *presents = session.run(None, feeds | caches)
        caches, ours = dict(zip(STATE, presents, strict=True)), stream.run(feeds, ["y", "new_keys"])
        assert_allclose(ours["y"], y, atol=1e-5)
        for row, total in enumerate(totals):
            assert_allclose(ours["new_keys"][row, :, :total], presents[0][row, :, :total], atol=1e-6)


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, None), (np.float16, None), (np.float16, "fp16")])
def test_a_token_moves_the_same_few_bytes_at_any_context(dtype, precision, monkeypatch):
    model, moved = kiln.compile(grouped(dtype), precision=precision, device="cpu"), []
    for held in (40, 120):
        stream = model.stream(STATE, dict.fromkeys(STATE, np.zeros((1, 2, held, 16), dtype)))
        moved.append(bytes_of_updates(model, partial(stream.run, tokens(1, [held + 1], dtype)), monkeypatch))
    ((kind, nbytes),) = moved[0]
    assert moved[1] == moved[0]
    # It writes 32 keys' and 32 values' elements, and reads as many and the tables of RoPE.
    assert kind == "scatter"
    assert 64 * np.dtype(dtype).itemsize < nbytes <= 1024


@pytest.mark.usefixtures("plain")
@pytest.mark.on_opencl_too
def test_out_donates_the_input_that_it_is(monkeypatch):
    model, expected = kiln.compile(parse(STATIC, opset=24)), normal(2, 500, 8)
    cache = model.to_device(expected)
    feeds = {"cache": cache, "x": normal(2, 3, 8), "at": [7, 400], "pick": [8]}
    expected[0, 7:10], expected[1, 400:403] = -feeds["x"]
    assert_array_equal(model.run(feeds)["updated"], expected)
    assert_array_equal(cache.numpy(), normal(2, 500, 8))

    if not model.specializer.device:
        ((kind, nbytes),) = bytes_of_updates(model, partial(model.run, feeds, out={"updated": cache}), monkeypatch)
        assert (kind, nbytes // 4) == ("scatter", pytest.approx(2 * feeds["x"].size, abs=16))
    results = model.run(feeds, out={"updated": cache})
    assert results["updated"] is cache
    assert_array_equal(cache.numpy(), expected)
    assert_array_equal(results["y"], expected[:, 8:9], strict=True)


@pytest.mark.usefixtures("either_mode")
def test_memory_that_another_input_shows_is_not_donated():
    cache = normal(2, 2, 8)
    expected, x = cache.copy(), cache.reshape(4, 8)[1:3].reshape(2, 1, 8)
    expected[0, 1], expected[1, 1] = -x[:, 0]
    feeds = {"cache": cache, "x": x, "at": [1, 1], "pick": [0]}
    kiln.compile(parse(STATIC, opset=24), device="cpu").run(feeds, out={"updated": cache})
    assert_array_equal(cache, expected)


@pytest.mark.usefixtures("either_mode")
def test_a_donated_input_that_is_too_short_is_refused_and_unchanged():
    keys, values = normal(2, 1, 2, 4, 16)
    with pytest.raises(kiln.InputError, match=r"out\['new_keys'\] has shape \(1, 2, 4, 16\), but .* \(1, 2, 5, 16\)"):
        kiln.compile(grouped()).run(tokens(1, [5]) | {"keys": keys, "values": values}, out={"new_keys": keys})
    assert_array_equal(keys, normal(2, 1, 2, 4, 16)[0])


@pytest.mark.usefixtures("plain")
def test_io_binding_shares_a_buffer_as_onnx_runtime_does():
    import onnxruntime

    results = []
    for module in (onnxruntime, ort):
        session, caches = module.InferenceSession(grouped().SerializeToString()), normal(2, 1, 2, 30, 16)
        binding = session.io_binding()
        binding.bind_output("y")
        for (past, present), cache in zip(STATE.items(), caches, strict=True):
            binding.bind_ortvalue_input(past, shared := module.OrtValue.ortvalue_from_numpy(cache))
            binding.bind_ortvalue_output(present, shared)
        for count, total in (6, 6), (1, 7), (1, 8):
            for name, value in tokens(count, [total]).items():
                binding.bind_cpu_input(name, value)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
        results.append((binding.copy_outputs_to_cpu()[0], caches))
    for theirs, ours in zip(*results, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)
    assert_array_equal(results[1][1][..., 8:, :], normal(2, 1, 2, 30, 16)[..., 8:, :])


@pytest.mark.usefixtures("either_mode")
@pytest.mark.on_opencl_too
def test_a_call_that_fails_changes_at_most_what_it_was_to_replace():
    first, x = normal(2, 6, 8), normal(2, 1, 8)
    stream = kiln.compile(parse(STATIC, opset=24)).stream({"cache": "updated"}, {"cache": first})
    look = partial(stream.run, {"x": x[:, :0], "at": [0, 0], "pick": [0]}, ["updated"])
    look()
    with pytest.raises(kiln.InputError, match="index 9"):
        stream.run({"x": x, "at": [2, 2], "pick": [9]})
    assert_array_equal(np.delete(look()["updated"], 2, 1), np.delete(first, 2, 1))
    assert_array_equal(stream.run({"x": x, "at": [2, 2], "pick": [2]})["y"], -x)


def test_a_scatter_may_follow_a_replaced_block():
    text = """(float[1, 4, 1] cache, float[1, 1, 1] x, int64[1] at) => (float[1, 4, 1] updated) {
        rest = Slice(cache, one, four, one)  joined = Concat<axis = 1>(x, rest)  updated = TensorScatter(joined, x, at)
    }"""
    stream = kiln.compile(parse(text, opset=24, one=[1], four=[4])).stream({"cache": "updated"})
    stream.run({"x": [[[5]]], "at": [2]})
    assert_array_equal(stream.run({"x": [[[7]]], "at": [3]}, ["updated"])["updated"].ravel(), [7, 0, 5, 7])


@pytest.mark.usefixtures("plain")
@pytest.mark.parametrize(
    ("body", "is_in_place"),
    [
        ("updated = ScatterND(table, at, x)  y = GatherND(updated, at)", True),
        ("half = ScatterND(table, at, x)  y = Neg(x)  updated = ScatterND(half, at, y)", True),
        ("a = Slice(table, n0, n1)  b = Slice(table, n2, n4)  updated = Concat<axis = 0>(a, x, b)  y = Neg(x)", True),
        ('updated = ScatterND<reduction = "add">(table, at, x)  y = GatherND(updated, at)', False),
        ("y = GatherND(table, at)  sum = Add(y, x)  updated = ScatterND(table, at, sum)", False),
        ("updated = ScatterND(table, at, x)  y = Identity(table)", False),
        ("half = ScatterND(table, at, x)  y = GatherND(half, at)  z = Neg(y)  updated = ScatterND(half, at, z)", False),
    ],
    ids=["replaces", "twice", "a block", "adds", "reads first", "reads later", "reads between"],
)
def test_only_an_update_that_can_be_repeated_is_in_place(body, is_in_place):
    proto = parse(TABLE.format(body), **{f"n{n}": [n] for n in (0, 1, 2, 4) if f"n{n}" in body})
    model, session, table = kiln.compile(proto), session_for(proto), np.arange(4, dtype=np.float32)
    assert ("room" in model.specializer.executable.runner.program["inputs"][0]) == is_in_place
    stream, own = model.stream({"table": "updated"}, {"table": table}), table.copy()
    for step in range(6):
        feeds = {"at": np.array([[step % 4]]), "x": np.array([step + 0.5], np.float32)}
        table, y = session.run(None, feeds | {"table": table})
        for ours in stream.run(feeds, ["updated", "y"]), model.run(feeds | {"table": own}, out={"updated": own}):
            assert_array_equal(ours["updated"], table)
            assert_array_equal(ours["y"], y)

"""Calls on a device: where tensors live, what the host waits for, and how memory is kept."""

import copy
import ctypes
import gc
import itertools
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as kiln
from tensorkiln.api.devices import target_of
from tensorkiln.api.specialize import Specializer
from tensorkiln.diagnostics.machine.microbenchmarks import artifact_of
from tensorkiln.errors import CompilerError
from tensorkiln.host.program import Launch
from tensorkiln.kernel import KernelBuilder
from tensorkiln.options import RuntimeConfig
from tensorkiln.runtime.abi import Link
from tensorkiln.runtime.addresses import function_address
from tensorkiln.runtime.hooks import Instruments, TimingLog
from tensorkiln.runtime.opencl import discovery, tensors
from tensorkiln.runtime.opencl.calls import calls
from tensorkiln.runtime.opencl.variants import codes_of
from tests.artifacts.models import python
from tests.frontends.onnx.spelling import parse
from tests.host.handmade import like, program, size, tensor
from tests.runtime.opencl.devices import adder, on_device, ramp, start_afresh

GATHER = "(float[n] table, int64[m] ids) => (float[m] y) { y = Gather(table, ids) }"
TWO = "(float[n] a, float[n] b) => (float[n] y, float[n] z) { y = Add(a, b) z = Sub(a, b) }"


@pytest.fixture(params=["plain", "guarded"], autouse=True)
def is_guarded(request, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", str(int(request.param == "guarded")))
    return request.param == "guarded"


def test_devices_are_listed_by_the_names_that_choose_them():
    devices = kiln.devices()
    assert [device.id for device in devices] == [f"opencl:{number}" for number in range(len(devices))]
    chosen = adder().specializer.device.info
    assert chosen in devices
    assert chosen.kind in ("gpu", "accelerator", "cpu")
    model = kiln.compile(parse(TWO), device=chosen.id)
    assert model.specializer.device is adder().specializer.device


def test_one_compilation_serves_every_size():
    model = adder()
    for count in (5, 0, 1, 1000, 5):
        assert_array_equal(model(ramp(count), ramp(count)), 2 * ramp(count), strict=True)
    assert_array_equal(model(ramp(8)[::2], [1, 1, 1, 1]), [1, 3, 5, 7])


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_tensors_stay_on_the_device_and_are_the_callers_own(device):
    model, host = kiln.compile(parse(TWO), device=device), ramp(6)
    a = model.to_device(host)
    host[:] = -1
    results = [a]
    for _ in range(3):
        results.append(model.run({"a": results[-1], "b": a}, keep_on_device=True)["y"])
    assert (results[-1].shape, results[-1].dtype, results[-1].nbytes) == ((6,), np.float32, 24)
    results[0].numpy()[:] = 9
    assert_array_equal([each.numpy() for each in results], np.outer([1, 2, 3, 4], ramp(6)))
    assert_array_equal(model(a, ramp(6))[0], 2 * ramp(6), strict=True)
    assert_array_equal(model.run({"a": a, "b": results[1]}, ["z"])["z"], -ramp(6), strict=True)


def test_an_array_may_change_as_soon_as_the_call_returns():
    model, x = adder(), ramp(100_000)
    y = model.run({"a": x, "b": x}, keep_on_device=True)["y"]
    x[:] = 0
    assert_array_equal(y.numpy(), 2 * ramp(100_000))


def test_a_tensor_goes_to_another_device_by_a_copy_and_is_never_shared_by_mistake():
    x = adder().to_device(ramp(3))
    assert_array_equal(kiln.compile(parse(TWO))(x, x)[0], [0, 2, 4])
    assert copy.copy(x).address != x.address
    assert_array_equal(copy.deepcopy(x), ramp(3))
    with pytest.raises(TypeError, match="numpy"):
        pickle.dumps(x)


def test_wrong_tensors_are_refused():
    model = adder()
    with pytest.raises(kiln.InputError, match="'a' has type int64, but the model takes float32"):
        model(model.to_device(np.arange(3)), ramp(3))
    with pytest.raises(kiln.InputError, match="of rank 2"):
        model(model.to_device(np.zeros((1, 3), np.float32)), ramp(3))
    for wrong in ([1, 2], np.array(["text"]), "text"):
        with pytest.raises(kiln.InputError, match="to_device"):
            model.to_device(wrong)
    with pytest.raises(kiln.InputError, match="the model runs on cpu"):
        kiln.compile(parse(TWO)).run({"a": ramp(3), "b": ramp(3)}, out={"y": model.to_device(ramp(3))})


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_outputs_go_into_the_callers_arrays_and_tensors(device, keep):
    model = kiln.compile(parse(TWO), device=device)
    a, strided = model.to_device(ramp(4)), np.zeros(8, np.float32)[::2]
    for turn in (1, 2):
        results = model.run({"a": a, "b": np.ones(4, np.float32)}, out={"y": a, "z": strided}, keep_on_device=keep)
        assert results["y"] is a
        assert results["z"] is strided
        assert_array_equal([a.numpy(), strided], [ramp(4) + turn, ramp(4) + turn - 2])
    other, plain = model.to_device(ramp(4)), np.zeros(4, np.float32)
    model.run({"a": ramp(4), "b": ramp(4)}, out={"y": plain, "z": other}, keep_on_device=keep)
    assert_array_equal([plain, other.numpy()], [2 * ramp(4), [0] * 4])
    with pytest.raises(kiln.InputError, match="share memory"):
        model.run({"a": ramp(4), "b": ramp(4)}, out={"y": a, "z": a})


def test_the_runner_writes_in_place_and_into_views():
    model = adder()
    whole = model.to_device(ramp(32))
    half = tensors.view(whole, (16,), offset=64)
    model.specializer.execute([half, half], lambda *_: half, keep=True)
    assert_array_equal(whole.numpy(), ramp(32) * np.repeat([1, 2], 16))


def test_a_bad_index_is_an_error_and_the_next_call_is_right():
    model = on_device(GATHER)
    for keep in (False, True):
        with pytest.raises(kiln.InputError, match=r"Gather.*\b7\b"):
            model.run({"table": ramp(3), "ids": [0, 7, 1]}, keep_on_device=keep)
        assert_array_equal(model(ramp(3), [2, -3]), [2, 0])


class Counter:
    """Stands between a context's compiled code and OpenCL."""

    def __init__(self, model, slot, name):
        (context,), function, self.count = model.specializer.executable.runner.idle_contexts, getattr(calls(), name), 0

        def count(*arguments):
            self.count += 1
            return function(*arguments)

        self._callback = ctypes.CFUNCTYPE(ctypes.c_int32, *function.argtypes)(count)
        context._link[slot] = function_address(self._callback)


def test_a_run_is_queued_with_no_wait_and_sets_only_arguments_that_changed(is_guarded, monkeypatch):
    if is_guarded:
        pytest.skip("guards wait around every dispatch")
    model = adder()
    x, y, b = (model.to_device(ramp(7)) for _ in range(3))
    model.run({"a": x, "b": b}, out={"y": y})
    reads, settings = Counter(model, Link.READ, "EnqueueReadBuffer"), Counter(model, Link.SET_ARGUMENT, "SetKernelArg")
    for name in ("Finish", "EnqueueReadBuffer", "EnqueueWriteBuffer", "CreateBuffer"):
        monkeypatch.setattr(calls(), name, None)
    model.run({"a": x, "b": b}, out={"y": y}, keep_on_device=True)
    monkeypatch.undo()
    assert (reads.count, settings.count) == (0, 0)
    model.run({"a": y, "b": b}, out={"y": x})
    assert settings.count == 2
    assert_array_equal(x.numpy(), 3 * ramp(7))


def test_tensors_in_one_buffer_share_an_argument_on_nvidias_driver(monkeypatch):
    start_afresh(monkeypatch)
    monkeypatch.setattr(discovery, "vendor_of", lambda _: "nvidia")
    ports = "(float[n] a, float[n] b, float[n] c, float[n] d) => (float[n] y)"
    model = on_device(ports + "{ e = Sub(a, b) f = Mul(e, c) y = Div(f, d) }")
    arrays = [(ramp(64) + 1) ** power for power in (1, 2, 3)]
    pools = [model.to_device(array) for array in arrays]
    for pattern in itertools.product(range(3), repeat=4):
        a, b, c, d = (arrays[pool][16 * place :][:16] for place, pool in enumerate(pattern))
        views = [tensors.view(pools[pool], (16,), offset=64 * place) for place, pool in enumerate(pattern)]
        assert_allclose(model(*views), (a - b) * c / d, rtol=1e-6)
    variant = model.specializer.default.executable.runner.variant
    assert all(b"if (!b" in code.text for code in codes_of(variant, model.specializer.device))


def test_a_new_buffer_at_an_old_address_is_set_again():
    model = adder()
    for value in range(4):
        model.specializer.device.memory.trim()
        assert_array_equal(model(ramp(9), np.full(9, value, np.float32)), ramp(9) + value)


def test_repeated_calls_take_no_more_memory_and_a_model_gives_its_own_back():
    gc.collect()
    memory = adder().specializer.device.memory
    memory.trim()
    before = memory.used
    model = on_device("(float[n, n] x) => (float[n, n] y) { h = MatMul(x, x) y = MatMul(h, x) }")
    x = np.eye(50, dtype=np.float32) * 2
    assert_allclose(model(x), x**3)
    first = memory.used
    for _ in range(10):
        model(x)
    assert memory.used == first > before
    del model
    gc.collect()
    memory.trim()
    assert memory.used == before


def test_threads_share_a_model():
    model, barrier = adder(), threading.Barrier(4)

    def work(number):
        barrier.wait()
        total = model.to_device(np.zeros(number, np.float32))
        for _ in range(30):
            total = model.run({"a": total, "b": ramp(number)}, keep_on_device=True)["y"]
        return total.numpy()

    with ThreadPoolExecutor(4) as pool:
        for number, total in enumerate(pool.map(work, range(1, 5)), 1):
            assert_array_equal(total, 30 * ramp(number))


def test_a_long_run_can_be_cancelled():
    model = on_device("""(float[2] x, int64 n) => (float[2] y) {
        y = Loop(n, "", x) <body = b(int64 i, bool on, float[2] s) => (bool more, float[2] t) {
            more = Identity(on)  t = Neg(s)
        }>
    }""")

    def cancel():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        model.specializer.run({"x": [1, 2], "n": 2**40}, instruments=Instruments(cancel=cancel))
    assert_array_equal(model([1, 2], 3), [-1, -2])


def handmade(inputs, outputs, steps):
    artifact = artifact_of(program(inputs, outputs, steps), target_of("opencl"))
    return kiln.Model(Specializer(artifact, RuntimeConfig("opencl")))


def shifted(result, source, shift=0):
    """Adds 10 to each element, and writes it so many places on."""
    k = KernelBuilder(target_of("opencl"), "shifted")
    (index,) = k.parallel(result.buffer.count)
    k.buffer(result.buffer)[index + shift] = k.buffer(source.buffer)[index] + 10
    return Launch(k.finish(), "test", ("shifted",), (), [source], [result])


def test_guards_find_a_write_past_the_end(is_guarded):
    if not is_guarded:
        pytest.skip("the write would be real")
    x = tensor("x", size("n"))
    with pytest.raises(CompilerError, match="wrote past the end of 'y'"):
        handmade([x], [y := like("y", x)], [shifted(y, x, 1)])(ramp(3))


FORKING = """
import os, sys
import tensorkiln as kiln
model = kiln.load(sys.argv[1], device="opencl")
x = model.to_device(model([1.0], [2.0]))
if os.fork() == 0:
    for attempt in (lambda: model(x, x), x.numpy, kiln.devices, lambda: kiln.load(sys.argv[1], device="opencl")):
        try:
            attempt()
        except kiln.DeviceError as error:
            print("spawn" in str(error), flush=True)
    sys.exit()
print(os.wait()[1], model(x, x))
"""


@pytest.mark.skipif(not hasattr(os, "fork") or sys.platform == "darwin", reason="needs fork")
def test_after_a_fork_the_child_is_told_what_to_do_and_the_parent_goes_on(tmp_path):
    adder().save(tmp_path / "adder.kiln")
    assert python(FORKING, tmp_path / "adder.kiln").split("\n") == ["True"] * 4 + ["0 [6.]", ""]


def test_a_profiled_context_is_back_on_the_shared_queue_before_another_thread_can_take_it():
    runner, queues = adder().specializer.executable.runner, []

    class Idle(list):
        def append(self, context):
            queues.append(context.slots.queue)

    runner.idle_contexts = Idle()
    with runner.with_timing_log(TimingLog()):
        pass
    assert queues == [runner.device.queue]

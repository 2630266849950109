"""The memory of a large call goes back once calls are small, and stays while sizes alternate."""

import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as kiln
from tensorkiln.dtypes import FLOAT32
from tensorkiln.runtime import abi, context
from tensorkiln.runtime.abi import Field
from tensorkiln.runtime.hooks import Hook, Instruments
from tests.frontends.onnx.spelling import parse
from tests.host.handmade import launch, like, model, size, tensor

pytestmark = pytest.mark.usefixtures("plain")

LARGE, SMALL = np.ones(1 << 19, np.float32), np.ones(8, np.float32)
ENOUGH = 2 * abi.TRIM_FIRST_PERIOD
ARENA = "(float[n] x) => (float[n] y) { sums = CumSum (x, zero) y = CumSum (sums, zero) }"
LOOP = """(float[n] x) => (float y) {
    count = Constant <value = int64 {3}> ()
    last, all = Loop (count, "", x) <body = body (int64 i, bool go, float[n] v) => (bool more, float[n] w, float[n] u) {
        more = Identity (go)
        w = Add (v, v)
        u = Neg (v)
    }>
    y = ReduceMin <keepdims = 0> (all)
}"""


def compiled(graph=ARENA, **options):
    return kiln.compile(parse(graph, zero=np.int64(0)), **options)


def call_small(run, times=ENOUGH):
    for _ in range(times):
        run(SMALL)


@pytest.fixture
def large_allocations(monkeypatch):
    sizes, fresh_pages = [], context.fresh_pages

    def noting(nbytes):
        sizes.extend([nbytes] * (nbytes >= abi.TRIM_MIN_BYTES))
        return fresh_pages(nbytes)

    monkeypatch.setattr(context, "fresh_pages", noting)
    return sizes


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("graph", [ARENA, LOOP], ids=["arena", "loop"])
def test_blocks_go_back_and_grow_again(graph):
    net = compiled(graph)
    small, large = net(SMALL), net(LARGE)
    assert net.specializer.executable.runner.nbytes > LARGE.nbytes
    call_small(net)
    assert net.specializer.executable.runner.nbytes < abi.TRIM_MIN_BYTES
    assert_array_equal(net(SMALL), small)
    assert_array_equal(net(LARGE), large)


def test_scratch_goes_back():
    x = tensor("x", size("n"))

    def through_scratch(k, source, out):
        scratch = k.scratch(FLOAT32, x.shape[0])
        scratch[0] = source[0]
        out[0] = scratch[0]

    y = like("y", x)
    net = model([x], [y], [launch("copy", through_scratch, [x], [y])])
    net(LARGE)
    assert net.specializer.executable.runner.nbytes > LARGE.nbytes
    call_small(net)
    assert net.specializer.executable.runner.nbytes < abi.TRIM_MIN_BYTES


@pytest.mark.parametrize("graph", [ARENA, LOOP], ids=["arena", "loop"])
def test_steady_calls_allocate_nothing(graph, large_allocations):
    net = compiled(graph, device="cpu")
    for _ in range(3):
        net(LARGE)
    large_allocations.clear()
    for _ in range(ENOUGH + 1):
        net(LARGE)
    assert not large_allocations


@pytest.mark.parametrize(("gap", "most"), [(1, 1), (100, 2), (400, 3)])
def test_sizes_that_alternate_settle(gap, most, large_allocations):
    net = compiled(device="cpu")
    for _ in range(10):
        net(LARGE)
        call_small(net, gap)
    assert len(large_allocations) <= most


def test_a_large_call_much_later_starts_the_period_over():
    net = compiled(device="cpu")
    for _ in range(3):
        net(LARGE)
        call_small(net)
        assert net.specializer.executable.runner.nbytes < abi.TRIM_MIN_BYTES
        net.specializer.executable.runner.idle_contexts[0].words[Field.TRIMMED_AT] -= abi.TRIM_SOON_NANOSECONDS


def test_the_contexts_of_threads_that_have_stopped_go_back():
    net, barrier = compiled(device="cpu"), threading.Barrier(3)

    class Meet(Hook):
        def before(self, dispatch):
            barrier.wait(60)

    threads = [
        threading.Thread(target=net.specializer.run, args=({"x": LARGE}, None, None, Instruments([Meet()])))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert net.specializer.executable.runner.nbytes > 3 * LARGE.nbytes
    call_small(net)
    assert net.specializer.executable.runner.nbytes < abi.TRIM_MIN_BYTES


def test_a_specialisation_that_is_no_longer_called_goes_back():
    net = compiled(ARENA.replace("float[n] x", "float[n] x, int64 zero"))
    net(x=LARGE, zero=-1)
    runner = net.specializer.resolve({"x": LARGE, "zero": -1})[0].executable.runner
    assert runner.nbytes > LARGE.nbytes
    call_small(net)
    assert runner.nbytes < abi.TRIM_MIN_BYTES


def test_dead_tensors_on_a_device_go_back_unless_sizes_alternate(monkeypatch):
    net = compiled("(float[n] x) => (float[n] y) { y = Neg (x) }", device="opencl")
    net(SMALL)
    memory = net.specializer.device.memory
    gc.collect()
    memory.trim()
    for name, value in {"_period": abi.TRIM_FIRST_PERIOD, "_calls_left": 0, "_trimmed_at": {}}.items():
        monkeypatch.setattr(memory, name, value)
    before, kept = memory.used, []
    for _ in range(4):
        assert_array_equal(net(LARGE), -LARGE)
        call_small(net)
        kept.append(memory.used - before > LARGE.nbytes)
    assert kept == [False, True, True, True]

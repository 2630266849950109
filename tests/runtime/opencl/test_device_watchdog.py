"""A long dispatch is cut into launches that a watchdog lets through."""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from tensorkiln.runtime.abi import Link
from tensorkiln.runtime.addresses import function_address
from tensorkiln.runtime.opencl import context, discovery
from tensorkiln.runtime.opencl.calls import calls
from tests.frontends.onnx.spelling import normal, parse
from tests.runtime.opencl.devices import adder, on_device, ramp, start_afresh


@pytest.fixture
def launch_limit(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")  # Guards would wait around every dispatch.
    monkeypatch.setattr(context, "_ITEMS_FOR_A_LANE", 0)
    start_afresh(monkeypatch)
    return lambda work: monkeypatch.setenv("TENSORKILN_OPENCL_LIMITS", f"launch={work},matrix=none")


def commands_of(model, *inputs):
    """The outputs of a call, and its commands: each launch as its range of tasks, and each flush as None."""
    model(*inputs)
    link, commands = model.specializer.executable.runner.idle_contexts[0]._link, []

    def launch(*given):
        first, count, items = (ctypes.c_size_t.from_address(address).value for address in given[3:6])
        commands.append(range(first, first + count // items))
        return calls().EnqueueNDRangeKernel(*given)

    spies = {
        Link.LAUNCH: ctypes.CFUNCTYPE(ctypes.c_int32, *calls().EnqueueNDRangeKernel.argtypes)(launch),
        Link.FLUSH: ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(lambda _: commands.append(None) or 0),
    }
    before = link.copy()
    link[list(spies)] = list(map(function_address, spies.values()))
    outputs = model(*inputs)
    link[list(spies)] = before[list(spies)]
    return outputs, commands


def test_a_long_product_is_cut_into_flushed_parts_with_the_same_result(launch_limit):
    x, w = normal(1000, 64), normal(64, 200)
    product = parse("(float[n, 64] x) => (float[n, 200] y) { y = MatMul(x, w) }", w=w)
    launch_limit("1G")
    whole, (tasks, _) = commands_of(on_device(product), x)
    launch_limit("20M")
    cut, commands = commands_of(model := on_device(product), x)
    parts = list(filter(None, commands))
    assert len(parts) == 4
    assert [task for part in parts for task in part] == list(tasks)
    assert all(None in pair for pair in itertools.pairwise(commands))
    np.testing.assert_array_equal(cut, whole)
    np.testing.assert_allclose(cut, x @ w, atol=1e-4)
    (dispatch,) = model.profile({"x": x}).dispatches
    assert 0 < dispatch.seconds < 60


def test_short_launches_are_flushed_once_their_work_adds_up(launch_limit):
    launch_limit("100K")
    sums = " ".join(f"x{n + 1} = Softmax(x{n})" for n in range(8))
    _, commands = commands_of(on_device(f"(float[2, 50] x0) => (float[2, 50] x8) {{ {sums} }}"), normal(2, 50))
    runs = "".join("x" if command else " " for command in commands).split()
    assert sum(map(len, runs)) == 8
    assert max(map(len, runs)) == 3


def test_no_part_is_too_small_to_fill_the_device(launch_limit, monkeypatch):
    launch_limit(1)
    model = adder()
    monkeypatch.setattr(context, "_ITEMS_FOR_A_LANE", -(-1024 // model.specializer.device.gpu.lanes))
    y, commands = commands_of(model, ramp(200_000), ramp(200_000))
    assert all(len(part) >= 1024 // 128 for part in list(filter(None, commands))[:-1])
    np.testing.assert_array_equal(y, 2 * ramp(200_000))


def test_the_limit_follows_the_rate_of_a_device_that_has_a_watchdog():
    def limit(kind="gpu", **facts):
        uhd_620 = {"vendor_id": 0x8086, "max_compute_units": 24, "max_clock_frequency": 1000, "extensions": ""}
        return discovery.launch_limit(SimpleNamespace(kind=kind, native=SimpleNamespace(**uhd_620 | facts)))

    nvidia = {"extensions": "cl_nv_device_attribute_query", "vendor_id": 0x10DE}
    nvidia |= {"compute_capability_major_nv": 8, "compute_capability_minor_nv": 6}
    assert limit() == 384e9 / 100
    assert limit(max_clock_frequency=0) > 0
    assert limit(**nvidia, kernel_exec_timeout_nv=1) == 16 * limit()
    assert limit(**nvidia, kernel_exec_timeout_nv=0) is None
    assert limit("cpu") is None

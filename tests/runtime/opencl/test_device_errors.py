"""Whatever keeps a model from a device is a `DeviceError` with a cause and a remedy, and never a run on the CPU."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.api.devices import target_of
from tensorkiln.emit import opencl
from tensorkiln.runtime.abi import Link
from tensorkiln.runtime.opencl import discovery, installation
from tensorkiln.runtime.opencl.calls import calls
from tests.artifacts import models
from tests.frontends.onnx.spelling import parse
from tests.runtime.opencl.devices import adder, on_device, ramp, start_afresh

FILLING = """(int64[2] count) => (float y) {
    filled = RandomUniform<shape = [1], seed = 1.0>()  wide = Expand(filled, count)
    zero = Constant<value = int64 {0}>()  sums = CumSum(wide, zero)  y = ReduceMax<keepdims = 0>(sums)
}"""


@pytest.fixture
def limit(monkeypatch):
    return lambda text: monkeypatch.setenv("TENSORKILN_OPENCL_LIMITS", text)


def fake(number, kind, **facts):
    usual = {"opencl_c_version": "OpenCL C 1.2", "version": "OpenCL 3.0", "available": True, "endian_little": True}
    usual |= {"max_compute_units": 8, "max_clock_frequency": 1000, "vendor_id": 0x8086, "host_unified_memory": False}
    return discovery.DeviceInfo(f"opencl:{number}", "a", kind, "b", "1", 1, True, SimpleNamespace(**usual | facts))


def test_without_pyopencl(monkeypatch):
    start_afresh(monkeypatch)
    monkeypatch.setattr(discovery, "all_devices", discovery.all_devices.__wrapped__)
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    assert kiln.devices() == []
    with pytest.raises(kiln.DeviceError, match=r'needs PyOpenCL.*\n.*pip install "tensorkiln\[opencl\]"'):
        adder()


def test_with_no_device(monkeypatch):
    start_afresh(monkeypatch)
    monkeypatch.setattr(discovery, "all_devices", tuple)
    monkeypatch.setattr(installation, "problems", lambda _: [])
    with pytest.raises(kiln.DeviceError, match=r"finds no device.*\nInstall the OpenCL driver"):
        adder()
    monkeypatch.setattr(installation, "problems", lambda _: [installation.Problem("", "it is lost", "Find it.")])
    with pytest.raises(kiln.DeviceError, match=r"It is lost\. Find it\."):
        adder()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("opencl:99", r"Choose one of these: opencl:0 \("),
        ("opencl:gpu", "'opencl:N'"),
        ("gpu", "'opencl'"),
        (0, "'cpu'"),
    ],
)
def test_no_such_device(name, message):
    with pytest.raises(kiln.DeviceError, match=f"there is no device {name!r}.*{message}"):
        kiln.compile(models.dense(), device=name)


@pytest.mark.parametrize("host", ["avx2", "aarch64", "avx2-windows", "aarch64-dotprod-macos"])
def test_a_recent_pocl_is_advised_on_linux(host, monkeypatch):
    monkeypatch.setattr(targets, "host", lambda: targets.named(host))
    assert ("pocl-cpu" in installation.driver_advice()) == (targets.named(host).system == "linux")


def test_the_best_device_is_a_discrete_gpu_that_works(monkeypatch):
    old_pocl = fake(0, "cpu", version="OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic")
    devices = [old_pocl, fake(1, "cpu"), fake(2, "gpu", host_unified_memory=True, max_compute_units=96), fake(3, "gpu")]
    devices += [fake(4, "gpu", vendor_id=0x10DE), fake(5, "gpu", vendor_id=0x10DE, opencl_c_version="OpenCL C 1.1")]
    assert [discovery.best(devices[:count]).id[-1] for count in range(2, 7)] == list("12344")
    monkeypatch.setattr(discovery, "all_devices", lambda: devices[:2])
    with pytest.raises(kiln.DeviceError, match=r"does not know this CPU.*\nInstall a newer PoCL.*pocl-cpu"):
        discovery.named("opencl:0")
    monkeypatch.setattr(installation, "gpus_present", lambda *_: {"amd"})
    with pytest.warns(RuntimeWarning, match="a CPU, since OpenCL lists no GPU"):
        assert discovery.named("opencl") is devices[1]


def test_a_failed_build_shows_the_log(monkeypatch):
    source_of = opencl.kernel_source
    monkeypatch.setattr(opencl, "kernel_source", lambda *given: source_of(*given)._replace(text="#error no such luck"))
    model = adder(cache=False)
    for _ in range(2):
        with pytest.raises(
            kiln.DeviceError, match=r"(?s)cannot build the kernel 'kiln_.*no such luck.*Update the driver"
        ):
            model(ramp(2), ramp(2))


def test_a_failed_launch_names_the_kernel():
    model = adder()
    model(ramp(2), ramp(2))
    link = model.specializer.executable.runner.idle_contexts[0]._link
    queue, link[Link.QUEUE] = link[Link.QUEUE], 0
    with pytest.raises(
        kiln.DeviceError, match=r"could not launch the kernel 'kiln_.*CL_INVALID_COMMAND_QUEUE.\n.*doctor"
    ):
        model(ramp(2), ramp(2))
    link[Link.QUEUE] = queue
    assert_array_equal(model(ramp(2), ramp(2)), [0, 2])


def test_too_little_memory_for_the_weights_a_tensor_or_a_call(limit):
    target_of("opencl")  # the trial of a matrix unit needs more than the limit
    limit("memory=100KB")
    heavy = parse("(float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=models.sawtooth(256, 256))
    with pytest.raises(kiln.DeviceError, match=r"the weights need 262 kB.*It has 100 kB.*\n.*precision='fp16'"):
        on_device(heavy)(np.zeros((1, 256), np.float32))
    with pytest.raises(kiln.DeviceError, match=r"shape \(30000,\) needs 120 kB"):
        adder().to_device(ramp(30_000))
    model = on_device(FILLING)
    with pytest.raises(MemoryError, match="this call needs"):
        model([1, 30_000])
    assert model([1, 100]) > 0


def test_a_driver_that_runs_out_is_given_back_what_is_idle(monkeypatch):
    model = adder()
    model.to_device(ramp(1000))
    memory, commit = model.specializer.device.memory, calls().EnqueueMigrateMemObjects
    monkeypatch.setattr(calls(), "EnqueueMigrateMemObjects", lambda *given: -4 if memory.idle_bytes else commit(*given))
    assert_array_equal(kept := model.to_device(ramp(777_777)), ramp(777_777))
    monkeypatch.setattr(calls(), "EnqueueMigrateMemObjects", lambda *_: -4)
    used = memory.used
    with pytest.raises(kiln.DeviceError, match="cannot give that"):
        model.to_device(kept.numpy())
    assert memory.used == used


def test_a_tensor_beyond_the_largest_buffer(limit):
    limit("buffer=64KiB")
    for attempt in (lambda: adder()(ramp(20_000), ramp(20_000)), lambda: on_device(FILLING)([1, 20_000])):
        with pytest.raises(kiln.DeviceError, match=r"in one piece, and the largest buffer .* has 65.5 kB.*\nGive"):
            attempt()


def test_a_tensor_with_too_many_elements_to_index():
    with pytest.raises(kiln.DeviceError, match=r"2,147,483,648 elements.*\nGive the model less"):
        on_device(FILLING)([2**16, 2**15])


def test_a_model_in_float64_on_a_device_without(limit, tmp_path):
    source = parse("(double[n] x) => (double[n] y) { y = Add(x, x) }")
    model = on_device(source)
    if model.specializer.device.gpu.has_fp64:
        assert model([1 + 2**-40]) == 2 + 2**-39
    model.save(tmp_path / "wide.kiln")
    limit("fp64=0")
    with pytest.raises(kiln.DeviceError, match=r"'Add:y' computes in float64.*\nExport the model in float32"):
        on_device(source)
    with pytest.raises(kiln.DeviceError, match=r"needs fp64.*'Add:y'.*\nExport the model in float32"):
        kiln.load(tmp_path / "wide.kiln", device="opencl")


def test_a_file_for_the_other_kind_of_device(tmp_path):
    kiln.compile(models.dense()).save(tmp_path / "cpu.kiln")
    on_device(models.dense()).save(tmp_path / "gpu.kiln")
    with pytest.raises(kiln.ArtifactError, match=r"code for CPUs only.*\nCompile the model with device='opencl'"):
        kiln.load(tmp_path / "cpu.kiln", device="opencl")
    with pytest.raises(kiln.ArtifactError, match="opencl needs device='opencl'"):
        kiln.load(tmp_path / "gpu.kiln")


def test_a_file_that_needs_more_than_the_device_has(monkeypatch, tmp_path):
    model = on_device(models.dense())
    model.save(tmp_path / "dense.kiln")
    monkeypatch.setattr(model.specializer.device, "gpu", replace(model.specializer.device.gpu, max_items=2))
    with pytest.raises(kiln.DeviceError, match=r"work-groups of \d+, and the device allows 2.*\nCompile the model on"):
        kiln.load(tmp_path / "dense.kiln", device="opencl")


def test_a_limit_that_is_none(limit):
    limit("buffer=lots")
    with pytest.raises(kiln.DeviceError, match="TENSORKILN_OPENCL_LIMITS has 'buffer=lots'"):
        adder()

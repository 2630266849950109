"""profile, trace, compare, inspect and doctor on a device."""

import json
import os
import sys
from dataclasses import replace
from importlib import metadata

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import cli
from tensorkiln.diagnostics.machine import doctor, kernel_benchmarks
from tensorkiln.diagnostics.profiling import exports
from tensorkiln.diagnostics.profiling.advice import advise
from tensorkiln.emit import opencl
from tensorkiln.runtime.opencl import discovery, installation
from tests.artifacts import models
from tests.diagnostics.planting import parse
from tests.runtime.opencl.devices import on_device

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the files are Linux's")

FEEDS = {"x": models.sawtooth(3, 8)}
ROOT = "(float[n, 8] x) => (float[n, 6] y) { h = MatMul(x, w) root = Sqrt(h) y = Neg(root) }"


@pytest.fixture
def command(capsys, tmp_path):
    onnx.save(models.dense(), tmp_path / "dense.onnx")

    def run(name, *arguments):
        with pytest.raises(SystemExit) as ending:
            cli.main([name, str(tmp_path / "dense.onnx"), *arguments])
        printed = capsys.readouterr()
        assert ending.value.code == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def profile(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
    return on_device(models.dense()).profile(FEEDS, seconds=0.05)


def test_a_profile_has_the_devices_times_and_transfers(profile):
    device = profile.device
    assert (device.upload_bytes, device.download_bytes, device.launches) == (96, 72, len(profile.dispatches))
    assert all(each.seconds > 0 and each.calls == 1 for each in profile.dispatches)
    assert sum(each.flops for each in profile.dispatches) >= 2 * 3 * 8 * 6
    assert profile.kernel_seconds + device.transfer_seconds + device.gap_seconds <= profile.seconds * (1 + 1e-9)
    events = [each for each in json.loads(exports.chrome_trace(profile))["traceEvents"] if each["ph"] == "X"]
    assert [each["name"] for each in sorted(events, key=lambda each: each["ts"])][:: len(events) - 1] == [
        "upload",
        "download",
    ]
    assert json.loads(json.dumps(profile.as_json()))["device"]["upload_bytes"] == 96


def test_tensors_on_the_device_are_profiled_with_no_transfers(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
    model = on_device(models.dense())
    device = model.profile({"x": model.to_device(FEEDS["x"])}, seconds=0).device
    assert (device.upload_bytes, device.download_bytes) == (0, 0)
    models.assert_right(model.run(FEEDS), models.dense(), FEEDS)


@pytest.mark.parametrize(
    ("kernels", "transfers", "gaps", "kind", "remedy"),
    [
        (0.2, 0.1, 0.1, "too small for the device", "device='cpu'"),
        (0.6, 0.3, 0.0, "transfers", "keep_on_device"),
        (0.6, 0.0, 0.3, "launch gaps", "larger batches"),
    ],
)
def test_what_outweighs_the_kernels_is_a_finding(profile, kernels, transfers, gaps, kind, remedy):
    device = replace(profile.device, upload_seconds=transfers, download_seconds=0, gap_seconds=gaps)
    kernel = replace(profile.dispatches[0], seconds=kernels, arithmetic_seconds=kernels)
    (advice,) = advise(replace(profile, seconds=1.0, dispatches=(kernel,), device=device))
    assert advice.kind == kind
    assert remedy in advice.remedy


def test_a_trace_names_the_node_that_makes_a_nan():
    weight = models.sawtooth(8, 6, period=13)
    trace = on_device(parse(ROOT, w=weight)).trace(FEEDS, keep=["h"])
    assert (trace.first_bad.node, trace.first_bad.kind) == ("ROOT", "nan")
    np.testing.assert_allclose(trace.tensors["h"], FEEDS["x"] @ weight)


def test_compare_holds_the_devices_results_against_float64(monkeypatch):
    assert kiln.compare(models.dense(), FEEDS, device="opencl").ok
    source_of = opencl.kernel_source

    def spoilt(*given):
        source = source_of(*given)
        return source._replace(text=f"#define fma(a, b, c) ((a) * (b) * 1.01f + (c))\n#define mad fma\n{source.text}")

    monkeypatch.setattr(opencl, "kernel_source", spoilt)
    assert kiln.compare(models.dense(), FEEDS, device="opencl").first_divergence.cause == "compiled code"


def test_the_commands_take_a_device(command, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
    on = ("--device", "opencl", "--input", "x=3x8")
    assert f" {opencl.ENTRY}(" in command("inspect", "--stage", "opencl")
    assert json.loads(command("inspect", *on, "--json"))["target"] == "opencl"
    assert json.loads(command("run", *on, "--json"))["outputs"][0]["shape"] == [3, 6]
    assert "transfers  96 B there" in command("profile", *on, "--seconds", "0")
    assert "tensorkiln" in command("bench", *on, "--seconds", "0")


def test_the_doctor_tries_the_devices_and_measures_one(monkeypatch, capsys):
    monkeypatch.setattr(kernel_benchmarks, "MATMULS", [(20, 24, 28)])
    monkeypatch.setattr(kernel_benchmarks, "LAYOUTS", ["NN"])
    monkeypatch.setattr(kernel_benchmarks, "CONVS", [])
    with pytest.raises(SystemExit) as ending:
        cli.main(["doctor", "--flops", "--device", "opencl", "--json"])
    document = json.loads(capsys.readouterr().out)
    facts = [check["facts"] for check in document["checks"] if check["subject"] == document["device"]]
    assert ending.value.code == 0
    assert "ran a small network" in facts[0]
    assert document["speeds"][0]["share_of_arithmetic"] > 0


GPU = {"id": "opencl:0", "name": "Arc", "kind": "gpu", "vendor": "intel", "platform": "Intel", "driver": "1"}
GPU |= {"memory_bytes": 8e9, "buffer_bytes": 4e9, "has_fp64": True, "obstacle": None, "failure": None, "best": True}
GPU |= {"flops": 9e12, "bandwidth": 4e11, "cpu_flops": 5e11, "matrix_unit": "dpas8", "objection": None}


@pytest.fixture
def no_chosen_drivers(monkeypatch):
    """A machine that is made of files has none of this one's drivers."""
    discovery.all_devices()  # The loader reads these only once.
    for variable in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(variable, raising=False)


def findings(monkeypatch, root, *devices, death=None):
    monkeypatch.setattr(doctor, "query_devices", lambda: (list(devices), death))
    checks = doctor.examine_devices(root)
    return [f"{check.status}: {check.facts} | {check.remedy}" for check in checks if check.status != "ok"]


@pytest.fixture
def machine(tmp_path, no_chosen_drivers):
    """Makes the files of a machine, and gives its root."""

    def make(pci_id, files):
        bus = {"sys/bus/pci/devices/0/class": "0x030000\n", "sys/bus/pci/devices/0/vendor": f"{pci_id:#x}\n"}
        for name, text in (bus | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kind": "cpu"}, ("warning", "posing as a GPU", "device='cpu' is faster")),
        ({"has_fp64": False}, ("warning", "no fp64", "float32")),
        ({"flops": 1e11}, ("warning", "slower than the CPU: 100 GFLOP/s against 500", "Use device='cpu'")),
        ({"objection": "wrong"}, ("warning", "failed the trial", "newer driver")),
        ({"failure": "it cannot build\nUpdate it."}, ("fault", "it cannot build | Update it.")),
        ({"obstacle": ["it is old", "Buy one."]}, ("warning", "since it is old | Buy one.")),
    ],
)
def test_the_doctor_explains_a_device(changes, words, no_chosen_drivers, monkeypatch, tmp_path):
    assert findings(monkeypatch, tmp_path, GPU) == []
    (finding,) = findings(monkeypatch, tmp_path, GPU | changes)
    assert all(word in finding for word in words)


NVIDIA_LIBRARY, ICD = "usr/lib/x86_64-linux-gnu/libnvidia-opencl.so.1", "etc/OpenCL/vendors/nvidia.icd"


@on_linux
@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"dev/nvidiactl": "", NVIDIA_LIBRARY: ""}, ("installed", NVIDIA_LIBRARY, "not registered", ICD)),
        ({"dev/nvidiactl": ""}, ("has no OpenCL driver", "Install NVIDIA's driver")),
        ({NVIDIA_LIBRARY: "", ICD: "libnvidia-opencl.so.1"}, ("no node under /dev", "--gpus all")),
        ({"dev/nvidiactl": "", ICD: "libnvidia-opencl.so.1"}, ("registered, but lists no GPU",)),
    ],
)
def test_the_doctor_explains_a_gpu_that_is_not_listed(files, words, machine, monkeypatch):
    (finding,) = findings(monkeypatch, machine(0x10DE, files))
    assert all(word in finding for word in words)


@on_linux
def test_the_doctor_finds_missing_permissions_and_a_driver_that_is_gone(machine, monkeypatch):
    root = machine(0x8086, {"dev/dri/renderD128": "", "etc/OpenCL/vendors/intel.icd": "/usr/lib/libigdrcl.so\n"})
    monkeypatch.setattr(os, "access", lambda *_: False)
    gone, closed = findings(monkeypatch, root)
    assert "'/usr/lib/libigdrcl.so', which does not exist" in gone
    assert "may not open" in closed
    assert "sudo usermod -aG" in closed
    assert installation.problems({"intel"}, root)[1:] == []


def test_the_doctor_outlives_a_driver_that_crashes(no_chosen_drivers, monkeypatch, tmp_path):
    (tmp_path / "crashing.py").write_text(
        f"import os\nprint('noise', '''{json.dumps(GPU)}''', sep='\\n', flush=True)\nos.kill(os.getpid(), 9)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "_SELF_TEST", "crashing")
    checks = doctor.examine_devices(tmp_path)
    assert [(check.subject, check.status) for check in checks] == [("opencl", "fault"), ("opencl:0", "ok")]


def test_pyopencl_is_missed_only_where_there_is_a_gpu(machine, monkeypatch, tmp_path):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    assert findings(monkeypatch, tmp_path) == []
    (finding,) = findings(monkeypatch, machine(0x1002, {}))
    assert 'not on the AMD GPU | pip install "tensorkiln[opencl]"' in finding

import json
import sys
from dataclasses import astuple

import pytest

from tensorkiln import targets
from tensorkiln.diagnostics.machine import doctor, kernel_benchmarks, microbenchmarks
from tensorkiln.diagnostics.machine.roofline import Roofline, roofline
from tensorkiln.runtime import system


@pytest.mark.extended
def test_a_healthy_machine_passes_and_measures_its_products(command, monkeypatch):
    monkeypatch.setattr(kernel_benchmarks, "MATMULS", [(20, 24, 28)])
    monkeypatch.setattr(kernel_benchmarks, "CONVS", [kernel_benchmarks.ConvCase("small", 3, 1, 2, 2, 4, 8, 9)])
    monkeypatch.setattr(kernel_benchmarks, "_SECONDS", 0)
    monkeypatch.setattr(microbenchmarks, "_ROUNDS", 1)
    status, text, _ = command("doctor", "--flops", "--json")
    document = json.loads(text)
    checks = {check["subject"]: check for check in document["checks"]}
    assert (status, checks["self-test"]["status"], checks["cache"]["status"]) == (0, "ok", "ok")
    assert targets.host().name in checks["processor"]["facts"]
    assert "Unset it" in checks["settings"]["remedy"]
    assert [speed["layout"] for speed in document["speeds"]] == [*kernel_benchmarks.LAYOUTS, "weights"]
    assert all(speed["share_of_arithmetic"] > 0 for speed in document["speeds"])


def test_faults_come_with_remedies(command, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(doctor, "_SELF_TEST", "no_such_module")
    status, text, _ = command("doctor")
    assert status == 1
    assert "set TENSORKILN_CACHE_DIR to another folder" in text
    assert "No module named no_such_module" in text


@pytest.mark.skipif(sys.platform != "linux", reason="signals and quotas are Linux's")
def test_a_crash_an_old_cpu_and_a_small_container_are_explained(monkeypatch, tmp_path):
    crash = "import resource as r, signal; r.setrlimit(r.RLIMIT_CORE, (0, 0)); signal.raise_signal(signal.SIGILL)"
    (tmp_path / "crash.py").write_text(crash)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "_SELF_TEST", "crash")
    monkeypatch.setattr(targets, "host", lambda: targets.named("x86-64"))
    monkeypatch.setattr(system, "cgroup_quota", lambda: 0.5)
    monkeypatch.setattr(system, "memory_bytes", lambda: (256e6, 100e6))
    assert "lower --target" in doctor.self_test().remedy
    assert "AVX2" in doctor.processor().remedy
    assert "whole number of cores" in doctor.cores().remedy
    assert doctor.memory().status == "warning"


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_memory_is_held_to_the_limit_of_the_cgroup(tmp_path):
    files = {"proc/meminfo": "MemTotal: 8000 kB\nMemAvailable: 6000 kB", "sys/fs/cgroup/memory.max": "1000000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert system.memory_bytes(tmp_path) == (1_000_000, 1_000_000)


def test_bandwidth_falls_smoothly_between_the_sizes_that_were_measured():
    limits = Roofline(1, ((100, 400), (400, 100)))
    assert [limits.bandwidth(size) for size in (0, 200, 1e9)] == pytest.approx([400, 200, 100])


def test_the_roofline_is_measured_until_it_is_reliable_and_only_ever_raised(monkeypatch):
    measurements = [Roofline(1, ((64, 9),), False), Roofline(5, ((64, 2),)), Roofline(3, ((64, 11),))]
    monkeypatch.setattr(microbenchmarks, "measure_roofline", lambda *_: astuple(measurements.pop(0)))
    assert not roofline("x86-64", 2).is_reliable
    assert roofline("x86-64", 2) == roofline("x86-64", 2) == Roofline(5, ((64, 9),))
    assert roofline("x86-64", 2, afresh=True) == Roofline(5, ((64, 11),))

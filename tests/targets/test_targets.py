"""The catalogue of targets, and finding out what this machine has."""

import os
import sys

import llvmlite.binding as llvm
import pytest

from tensorkiln import settings, targets
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.targets import detection

HASWELL = "sse2 sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 bmi bmi2 f16c fma lzcnt movbe"
AVX512 = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.mark.parametrize("name", targets.names())
def test_llvm_knows_every_cpu_and_feature(name, capfd):
    target = targets.named(name)
    llvm.initialize_all_targets()
    llvm.Target.from_triple(target.triple).create_target_machine(cpu=target.cpu, features=target.llvm_features)
    assert capfd.readouterr().err == ""


def test_a_wrong_name_gets_the_nearest_and_the_list():
    with pytest.raises(DeviceError, match=r"no target 'avx-512'. Did you mean 'avx512'\?\n.*aarch64-dotprod"):
        targets.named("avx-512")


@pytest.mark.parametrize(
    ("architecture", "running", "features", "expected"),
    [
        ("x86-64", "linux", "sse2 sse4.2 avx", "x86-64"),
        ("x86-64", "linux", HASWELL.replace("fma", ""), "x86-64"),
        ("x86-64", "linux", HASWELL, "avx2"),
        ("x86-64", "linux", f"{HASWELL} avx512f avx512cd", "avx2"),
        ("x86-64", "windows", f"{HASWELL} avxvnni", "avx2-vnni-windows"),
        ("x86-64", "linux", AVX512, "avx512"),
        ("x86-64", "linux", f"{AVX512} avxvnni avx512vnni", "avx512-vnni"),
        ("x86-64", "linux", f"{AVX512} avx512vnni avx512bf16 amx-tile", "avx512-bf16"),
        ("x86-64", "windows", f"{AVX512} avx512vnni avx512bf16 amx-tile amx-bf16 amx-int8", "amx-windows"),
        ("aarch64", "linux", "neon", "aarch64"),
        ("aarch64", "linux", "neon dotprod i8mm bf16", "aarch64-i8mm"),
        ("aarch64", "macos", "neon dotprod", "aarch64-dotprod-macos"),
    ],
)
def test_the_best_target_for_a_machine(monkeypatch, architecture, running, features, expected):
    monkeypatch.setattr(detection, "_architecture", lambda: architecture)
    monkeypatch.setattr(detection, "_system", lambda: running)
    monkeypatch.setattr(detection, "_cpu_features", features.split)
    assert targets.best_runnable(map(targets.named, targets.names())).name == expected


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc and /sys")


def test_this_system_reports_its_cores_and_memory():
    assert 1 <= system.usable_cores() <= os.cpu_count()
    total, available = system.memory_bytes()
    before = system.resident_bytes()
    touched = b"x" * 100_000_000
    assert 0 < available <= total
    assert 0.9 * len(touched) < system.resident_bytes() - before < total


@on_linux
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "150000 100000"}, 1.5),
        (
            {
                "proc/self/cgroup": "0::/jobs/mine",
                "sys/fs/cgroup/jobs/cpu.max": "200000 100000",
                "sys/fs/cgroup/jobs/mine/cpu.max": "800000 100000",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            0.5,
        ),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_quota(tmp_path, files, expected):
    assert system.cgroup_quota(lay_out(tmp_path, files)) == expected


@on_linux
def test_hyper_threads_count_once(tmp_path):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    lay_out(tmp_path, {siblings.format(cpu): f"{cpu % 2},{cpu % 2 + 2}" for cpu in range(4)})
    assert system.physical_cores_among({0, 1, 2, 3}, tmp_path) == 2
    assert system.physical_cores_among({0, 2}, tmp_path) == 1
    assert system.physical_cores_among({8, 9}, tmp_path) == 2


@pytest.mark.parametrize(("text", "limit"), [("0", 0), ("4096", 4096), ("500M", 500e6), ("1.5 GiB", 1.5 * 2**30)])
def test_cache_limit(monkeypatch, text, limit):
    monkeypatch.setenv("TENSORKILN_CACHE_LIMIT", text)
    assert settings.cache_limit() == limit


def test_a_cache_limit_that_is_no_size(monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_LIMIT", "plenty")
    with pytest.warns(UserWarning, match="'plenty', which is not a size"):
        assert settings.cache_limit() == settings.DEFAULT_CACHE_LIMIT

"""The checks of `kiln doctor`. The compiler and OpenCL's drivers run in other processes, since they may crash."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from tensorkiln import settings, targets
from tensorkiln.diagnostics.machine.roofline import processor_name
from tensorkiln.diagnostics.naming import counted
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.opencl import installation
from tensorkiln.runtime.opencl.calls import INSTALL_PYOPENCL
from tensorkiln.version import __version__

_LIBRARIES = ("llvmlite", "numpy", "ml_dtypes", "onnx")
_LITTLE_MEMORY, _LITTLE_DISK = 500e6, 1e9
_SELF_TEST = "tensorkiln.diagnostics.machine.self_test"
_SELF_TEST_SECONDS = 120
#: The exit status of a self-test whose code could not be loaded.
CANNOT_LINK = 3
#: The status of a process that met one: a signal, or Windows' STATUS_ILLEGAL_INSTRUCTION.
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000_001D)
_CODE_POLICIES = {
    "linux": "SELinux or MemoryDenyWriteExecute",
    "windows": "Arbitrary Code Guard",
    "macos": "the hardened runtime, without the entitlement allow-unsigned-executable-memory,",
}
_REINSTALL = "Install again, in a new environment: pip install --force-reinstall tensorkiln"


@dataclass(frozen=True)
class HealthCheck:
    subject: str
    facts: str
    #: With a warning, models run but worse than they might. With a fault, something does not work.
    status: Literal["ok", "warning", "fault"] = "ok"
    remedy: str | None = None


def examine() -> list[HealthCheck]:
    return [check() for check in (software, processor, cores, memory, cache, environment, self_test)]


def software() -> HealthCheck:
    facts = f"Tensorkiln {__version__}, Python {platform.python_version()} on {platform.system()}"
    for library in _LIBRARIES:
        try:
            facts += f", {library} {metadata.version(library)}"
        except metadata.PackageNotFoundError:
            return HealthCheck("software", f"{library} is not installed", "fault", _REINSTALL)
    return HealthCheck("software", facts)


def processor() -> HealthCheck:
    try:
        target = targets.host()
    except DeviceError as error:
        return HealthCheck("processor", str(error), "fault", "Use a 64-bit Python on x86-64 or AArch64.")
    except (ImportError, OSError) as error:
        return HealthCheck("processor", f"LLVM cannot be loaded to ask: {error}", "fault", _REINSTALL)
    features = " ".join(feature[1:] for feature in target.features)
    facts = f"{processor_name()}: the target {target.name}, with {8 * target.vector_bytes}-bit vectors ({features})"
    if target.architecture == "x86-64" and not target.has_fma:
        remedy = (
            "Without AVX2, models run several times more slowly. A virtual machine may be hiding it: pass the host's "
            "CPU through. On an Arm machine, use a Python that is built for Arm, and no emulator."
        )
        return HealthCheck("processor", facts, "warning", remedy)
    return HealthCheck("processor", facts)


def cores() -> HealthCheck:
    usable, logical = system.usable_cores(), os.cpu_count() or 1
    facts = f"{counted(usable, 'thread')} by default, of {counted(logical, 'logical processor')}"
    if sys.platform == "linux":
        allowed, quota = os.sched_getaffinity(0), system.cgroup_quota()
        facts += f"; {len(allowed)} allowed, on {counted(system.physical_cores_among(allowed), 'core')}; "
        facts += "no quota" if quota is None else f"a quota of {quota:g} cores"
        if quota is not None and quota < usable:
            remedy = "The system will pause runs to hold that quota. Give the container a whole number of cores."
            return HealthCheck("cores", facts, "warning", remedy)
    if sys.platform != "win32" and (load := os.getloadavg()[0]) > logical:
        remedy = (
            "Other work is waiting for these cores, so timings will be slow and uneven. Stop it, or use fewer threads."
        )
        return HealthCheck("cores", f"{facts}; a load of {load:.1f}", "warning", remedy)
    return HealthCheck("cores", facts)


def memory() -> HealthCheck:
    total, available = system.memory_bytes()
    if not total:
        return HealthCheck("memory", "its size is not known on this system")
    facts = f"{available / 1e9:.1f} GB available of {total / 1e9:.1f} GB"
    with suppress(OSError):
        if chosen := re.search(r"\[(\w+)]", Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()):
            facts += f"; huge pages: {chosen[1]}"
    if available < _LITTLE_MEMORY:
        remedy = "Compiling needs a few hundred MB. Free some, raise the container's limit, or load a .kiln file."
        return HealthCheck("memory", facts, "warning", remedy)
    return HealthCheck("memory", facts)


def cache() -> HealthCheck:
    folder, another = CacheFolder(settings.cache_folder()), f"set {settings.CACHE_FOLDER_VARIABLE} to another folder"
    try:
        folder.prepare()
        with tempfile.TemporaryFile(dir=folder.artifact_path("").parent) as file:
            file.write(b"kiln")
        free = shutil.disk_usage(folder.path).free
    except OSError as error:
        remedy = f"Every start will compile again. Make it a folder that only you can write to, or {another}."
        return HealthCheck(
            "cache", f"'{error.filename or folder.path}' cannot be used: {error.strerror}", "fault", remedy
        )
    entries = folder.entries()
    facts = (
        f"{folder.path}: {counted(len(entries), 'model')}, {sum(entry.nbytes for entry in entries) / 1e9:.2f} GB "
        f"of at most {settings.cache_limit() / 1e9:g} GB; {free / 1e9:.1f} GB free on its disk"
    )
    if free < _LITTLE_DISK:
        return HealthCheck("cache", facts, "warning", f"Free some space, run `kiln cache clear`, or {another}.")
    return HealthCheck("cache", facts)


def environment() -> HealthCheck:
    facts = ", ".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("TENSORKILN_"))
    if settings.debug():
        remedy = f"{settings.DEBUG_VARIABLE} checks every buffer around every dispatch. Unset it for speed."
        return HealthCheck("settings", facts, "warning", remedy)
    return HealthCheck("settings", facts or "all at their defaults")


def self_test() -> HealthCheck:
    """In a process of its own, which an instruction that the CPU lacks would kill."""
    started = time.perf_counter()
    try:
        # -P keeps a file in the current folder from standing in for a library.
        command = [sys.executable, "-P", "-m", _SELF_TEST]
        ended = subprocess.run(command, capture_output=True, errors="replace", timeout=_SELF_TEST_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        remedy = "Look for other work that holds the cores, and try a model with --threads 1."
        return HealthCheck("self-test", f"it did not end within {_SELF_TEST_SECONDS} s", "fault", remedy)
    if ended.returncode == 0:
        return HealthCheck("self-test", f"{ended.stdout.strip()}, in {time.perf_counter() - started:.1f} s")
    if ended.returncode in _ILLEGAL_INSTRUCTION:
        remedy = "The CPU claims an instruction that it lacks, as some virtual ones do. Compile with a lower --target."
        return HealthCheck("self-test", "it met an illegal instruction", "fault", remedy)
    last_error = _last_line(ended.stderr, ended.returncode)
    if ended.returncode == CANNOT_LINK:
        remedy = f"Let this process make memory executable, which {_CODE_POLICIES[targets.host().system]} may forbid."
        return HealthCheck("self-test", last_error, "fault", remedy)
    return HealthCheck("self-test", last_error, "fault", f"`python -m {_SELF_TEST}` shows more. {_REINSTALL}")


def _last_line(errors: str, status: int) -> str:
    """A process that crashed may have printed nothing."""
    return (errors.strip().splitlines() or [f"it ended with status {status}"])[-1]


_DEVICE_TEST_SECONDS = 300


def examine_devices(root: Path = Path("/")) -> list[HealthCheck]:
    """Only a device that `device="opencl"` would choose, and that does not work, is a fault."""
    try:
        version = metadata.version("pyopencl")
    except metadata.PackageNotFoundError:
        facts, remedy = "PyOpenCL is not installed, so models run on the CPU only", INSTALL_PYOPENCL
        if makers := [installation.MAKERS[vendor].name for vendor in sorted(installation.gpus_present(root))]:
            return [HealthCheck("opencl", f"{facts}, and not on the {' or '.join(makers)} GPU", "warning", remedy)]
        return [HealthCheck("opencl", f"{facts}; for a GPU, {remedy}")]
    devices, failure = query_devices()
    problems = installation.problems({device["vendor"] for device in devices if device["kind"] != "cpu"}, root)
    best = next((f"; device='opencl' is {device['id']}" for device in devices if device["best"]), "")
    checks = [HealthCheck("opencl", f"PyOpenCL {version} finds {counted(len(devices), 'device')}{best}")]
    if not devices and not problems:
        checks = [HealthCheck("opencl", f"{checks[0].facts}. {installation.driver_advice()}")]
    if failure:
        remedy = (
            f"Update or remove the driver at fault. `python -X faulthandler -m {_SELF_TEST} opencl` shows which it is."
        )
        checks = [HealthCheck("opencl", f"trying the devices {failure}", "fault", remedy)]
    checks += [HealthCheck(subject, facts, "warning", remedy) for subject, facts, remedy in problems]
    return checks + [check for device in devices for check in _checks_of(device)]


def query_devices() -> tuple[list[Json], str | None]:
    """What is known of each device, and how the process that tried them ended if it did not end well."""
    command = [sys.executable, "-P", "-m", _SELF_TEST, "opencl"]
    try:
        ended = subprocess.run(command, capture_output=True, timeout=_DEVICE_TEST_SECONDS, check=False)
        last_error = _last_line(ended.stderr.decode(errors="replace"), ended.returncode)
        how = f"was ended by signal {-ended.returncode}" if ended.returncode < 0 else f"failed: {last_error}"
        output, failure = ended.stdout, how if ended.returncode else None
    except subprocess.TimeoutExpired as timeout:
        output, failure = timeout.stdout or b"", f"did not end within {_DEVICE_TEST_SECONDS} s"
    devices: dict[str, Json] = {}
    for line in output.splitlines():
        # A driver may print lines of its own.
        with suppress(KeyError, TypeError, ValueError):
            facts = json.loads(line)
            devices.setdefault(facts["id"], {}).update(facts)
    return list(devices.values()), failure


def _checks_of(device: Json) -> Iterator[HealthCheck]:
    name, kind = device["id"], {"cpu": "a CPU", "gpu": "a GPU"}.get(device["kind"], "an accelerator")
    facts = f"{device['name']}, {kind} with {device['memory_bytes'] / 1e9:.1f} GB"
    facts += f"; {device['platform']}, driver {device['driver']}"
    if device["obstacle"]:
        reason, remedy = device["obstacle"]
        yield HealthCheck(name, f"{facts}; it cannot be used, since {reason}", "warning", remedy)
        return
    if device.get("failure"):
        *cause, remedy = device["failure"].splitlines()
        yield HealthCheck(name, f"{facts}; {' '.join(cause)}", "fault" if device["best"] else "warning", remedy)
        return
    if "flops" not in device:
        yield HealthCheck(name, f"{facts}; not tried")
        return
    speed = f"{device['flops'] / 1e9:,.0f} GFLOP/s and {device['bandwidth'] / 1e9:,.0f} GB/s"
    unit = f"; matrix unit {device['matrix_unit']}" if device["matrix_unit"] and not device["objection"] else ""
    yield HealthCheck(
        name, f"{facts}; ran a small network; {speed}; buffers of {device['buffer_bytes'] / 1e9:.1f} GB{unit}"
    )
    if device["kind"] == "cpu" and device["best"]:
        remedy = "device='cpu' is faster on the same cores. For a GPU, install its maker's OpenCL driver."
        yield HealthCheck(name, "device='opencl' gets this CPU, posing as a GPU", "warning", remedy)
    if not device["has_fp64"]:
        remedy = "Models that compute in float64 are refused. Export those in float32, or run them with device='cpu'."
        yield HealthCheck(name, "it has no fp64", "warning", remedy)
    if device["flops"] < device["cpu_flops"]:
        rates = f"{device['flops'] / 1e9:,.0f} GFLOP/s against {device['cpu_flops'] / 1e9:,.0f}"
        remedy = "Use device='cpu', unless its cores are needed for other work. On a laptop, plug the power in."
        yield HealthCheck(name, f"it measures slower than the CPU: {rates}", "warning", remedy)
    if device["objection"]:
        remedy = "fp16 runs without it, more slowly. A newer driver may mend it."
        yield HealthCheck(name, f"its matrix unit failed the trial: {device['objection']}", "warning", remedy)

"""The checks of `kiln doctor` for OpenCL. Drivers are loaded only in another process, which a bad one may kill."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from tensorkiln.diagnostics.machine.checkup import Check, last_line
from tensorkiln.diagnostics.naming import counted
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.opencl import installation
from tensorkiln.runtime.opencl.calls import INSTALL_PYOPENCL

_SURVEY = "tensorkiln.diagnostics.machine.device_survey"
_SURVEY_SECONDS = 300


def examine_devices(root: Path = Path("/")) -> list[Check]:
    """Only a device that `device="opencl"` would choose, and that does not work, is a fault."""
    try:
        version = metadata.version("pyopencl")
    except metadata.PackageNotFoundError:
        facts, remedy = "PyOpenCL is not installed, so models run on the CPU only", INSTALL_PYOPENCL
        if makers := [installation.MAKERS[vendor].name for vendor in sorted(installation.gpus_present(root))]:
            return [Check("opencl", f"{facts}, and not on the {' or '.join(makers)} GPU", "warning", remedy)]
        return [Check("opencl", f"{facts}; for a GPU, {remedy}")]
    devices, death = survey()
    problems = installation.problems({device["vendor"] for device in devices if device["kind"] != "cpu"}, root)
    best = next((f"; device='opencl' is {device['id']}" for device in devices if device["best"]), "")
    checks = [Check("opencl", f"PyOpenCL {version} finds {counted(len(devices), 'device')}{best}")]
    if not devices and not problems:
        checks = [Check("opencl", f"{checks[0].facts}. {installation.driver_advice()}")]
    if death:
        remedy = f"Update or remove the driver at fault. `python -X faulthandler -m {_SURVEY}` shows which it is."
        checks = [Check("opencl", f"trying the devices {death}", "fault", remedy)]
    checks += [Check(subject, facts, "warning", remedy) for subject, facts, remedy in problems]
    return checks + [check for device in devices for check in _checks_of(device)]


def survey() -> tuple[list[Json], str | None]:
    """What is known of each device, and how the survey ended if it did not end well."""
    command = [sys.executable, "-P", "-m", _SURVEY]
    try:
        ended = subprocess.run(command, capture_output=True, timeout=_SURVEY_SECONDS, check=False)
        last_words = last_line(ended.stderr.decode(errors="replace"), ended.returncode)
        how = f"was ended by signal {-ended.returncode}" if ended.returncode < 0 else f"failed: {last_words}"
        output, death = ended.stdout, how if ended.returncode else None
    except subprocess.TimeoutExpired as timeout:
        output, death = timeout.stdout or b"", f"did not end within {_SURVEY_SECONDS} s"
    devices: dict[str, Json] = {}
    for line in output.splitlines():
        # A driver may print lines of its own.
        with suppress(KeyError, TypeError, ValueError):
            facts = json.loads(line)
            devices.setdefault(facts["id"], {}).update(facts)
    return list(devices.values()), death


def _checks_of(device: Json) -> Iterator[Check]:
    name, kind = device["id"], {"cpu": "a CPU", "gpu": "a GPU"}.get(device["kind"], "an accelerator")
    facts = f"{device['name']}, {kind} with {device['memory_bytes'] / 1e9:.1f} GB"
    facts += f"; {device['platform']}, driver {device['driver']}"
    if device["obstacle"]:
        reason, remedy = device["obstacle"]
        yield Check(name, f"{facts}; it cannot be used, since {reason}", "warning", remedy)
        return
    if device.get("failure"):
        *cause, remedy = device["failure"].splitlines()
        yield Check(name, f"{facts}; {' '.join(cause)}", "fault" if device["best"] else "warning", remedy)
        return
    if "flops" not in device:
        yield Check(name, f"{facts}; not tried")
        return
    speed = f"{device['flops'] / 1e9:,.0f} GFLOP/s and {device['bandwidth'] / 1e9:,.0f} GB/s"
    unit = f"; matrix unit {device['matrix_unit']}" if device["matrix_unit"] and not device["objection"] else ""
    yield Check(name, f"{facts}; ran a small network; {speed}; buffers of {device['buffer_bytes'] / 1e9:.1f} GB{unit}")
    if device["kind"] == "cpu" and device["best"]:
        remedy = "device='cpu' is faster on the same cores. For a GPU, install its maker's OpenCL driver."
        yield Check(name, "device='opencl' gets this CPU, posing as a GPU", "warning", remedy)
    if not device["has_fp64"]:
        remedy = "Models that compute in float64 are refused. Export those in float32, or run them with device='cpu'."
        yield Check(name, "it has no fp64", "warning", remedy)
    if device["flops"] < device["cpu_flops"]:
        rates = f"{device['flops'] / 1e9:,.0f} GFLOP/s against {device['cpu_flops'] / 1e9:,.0f}"
        remedy = "Use device='cpu', unless its cores are needed for other work. On a laptop, plug the power in."
        yield Check(name, f"it measures slower than the CPU: {rates}", "warning", remedy)
    if device["objection"]:
        remedy = "fp16 runs without it, more slowly. A newer driver may mend it."
        yield Check(name, f"its matrix unit failed the trial: {device['objection']}", "warning", remedy)

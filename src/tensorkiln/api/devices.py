"""`kiln.devices`, an OpenCL device's target, and compiling for it. Only a model for such a device imports this."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from tensorkiln.diagnostics.machine import matrix_trial
from tensorkiln.errors import DeviceError
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.opencl import discovery, variants
from tensorkiln.runtime.opencl.calls import refuse_if_inherited
from tensorkiln.runtime.opencl.code import KernelCode
from tensorkiln.runtime.opencl.device import Device, open_device
from tensorkiln.runtime.opencl.discovery import DeviceInfo
from tensorkiln.runtime.opencl.programs import BUILDING, Build
from tensorkiln.runtime.process.threads import interruptible, on_large_stack
from tensorkiln.targets import Target, gpus
from tensorkiln.targets.gpus import MatrixUnit

_self_test_lock = threading.Lock()


@on_large_stack
def devices() -> list[DeviceInfo]:
    """The OpenCL devices of every platform. Entry N is the device "opencl:N", which is also its `id`.

    Each has a `name`, a `kind` ("gpu", "accelerator" or "cpu"), a `platform`, a `driver`, `memory_bytes` and
    `has_fp64`. Without OpenCL the list is empty, and `kiln doctor` says why. The device "cpu" is always there.
    """
    refuse_if_inherited()
    try:
        return list(discovery.all_devices())
    except DeviceError:
        return []


def working_unit(device: Device) -> MatrixUnit | None:
    """The matrix unit that the driver claims, if it passes a self-test."""
    with _self_test_lock:
        if not device.verdict:
            unit = device.claimed_unit
            device.verdict.append(unit if unit and not matrix_trial.objection(device, unit) else None)
        return device.verdict[0]


def target_of(name: str) -> Target:
    device = open_device(name)
    unit = working_unit(device)
    return replace(device.gpu, matrix_unit=unit).target(gpus.PRESENT)


def verify_unit_for(artifact: MappedArtifact, device: Device) -> None:
    """The self-test needs the compiler, so it runs only for an artifact that could use the unit."""
    if any(each.program["opencl"]["matrix_unit"] == device.claimed_unit for each in variants.device_variants(artifact)):
        working_unit(device)


@on_large_stack
@interruptible()
def build_for_device(
    compile: Callable[..., MappedArtifact],
    options: CompileOptions,
    config: RuntimeConfig,
    progress: Callable[[str], None],
) -> tuple[MappedArtifact, CompileOptions]:
    """The driver builds each kernel while `compile(options, on_source=...)` goes on to the next, and packs weights.

    A kernel that needs many registers may allow a smaller work-group than its device does. That shows only once it is
    built, and the model is then compiled again, for tiles within that limit.
    """
    try:
        device = open_device(gpus.PRESENT if config.device == "cpu" else config.device)
    except DeviceError:  # An unpickled model may have no device here, which its first call will say.
        return compile(options), options
    while True:
        with closing(Build(device.programs, uses_cache=config.uses_cache, progress=progress)) as build:
            artifact = compile(options, on_source=lambda symbol, text: build.foresee(KernelCode(symbol, text.encode())))
            progress(BUILDING)
            try:
                kernels = build.finish(variants.codes_of(artifact.variant(gpus.PRESENT), device))
                limit = min((kernel.lower_limit for kernel in kernels if kernel.lower_limit), default=0)
            except DeviceError:  # The first call will raise it again. Until then the model can be inspected.
                return artifact, options
        if limit < gpus.MIN_ITEMS or (targets := tuple(_within(x, limit) for x in options.targets)) == options.targets:
            return artifact, options
        options = replace(options, targets=targets)


def _within(target: Target, items: int) -> Target:
    return target.gpu.within(items).target(target.name) if target.gpu and target.name == gpus.PRESENT else target

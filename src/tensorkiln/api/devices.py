"""`kiln.devices`, an OpenCL device's target, and compiling for it. Only a model for such a device imports this."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module

from tensorkiln.diagnostics.machine import matrix_trial
from tensorkiln.errors import DeviceError
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.opencl import discovery, variants
from tensorkiln.runtime.opencl.calls import refuse_if_inherited
from tensorkiln.runtime.opencl.device import Device, open_device
from tensorkiln.runtime.opencl.discovery import DeviceInfo
from tensorkiln.runtime.opencl.programs import BUILDING, Build, in_background
from tensorkiln.runtime.process.threads import interruptible, on_large_stack
from tensorkiln.targets import Gpu, Target, gpus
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


def expected_target(name: str) -> Target:
    """For `build_for_device`, which holds the matrix unit's trial beside the compile, if there has been none."""
    device = open_device(name)
    if not _needs_trial(device):
        return target_of(name)
    return replace(matrix_trial.at_best(device), matrix_unit=device.claimed_unit).target(gpus.PRESENT)


def _needs_trial(device: Device) -> bool:
    unit = device.claimed_unit
    return unit is not None and not device.verdict and not matrix_trial.is_remembered(device, unit)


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
    """The driver builds each kernel while `compile(options, driver=...)` goes on to the next, and packs weights.

    The model is compiled again if the device turns out to offer less than the options expect: its matrix unit may fail
    its trial, and a kernel that needs many registers may be allowed a smaller work-group than the device's limit.
    """
    try:
        device = open_device(gpus.PRESENT if config.device == "cpu" else config.device)
    except DeviceError:  # An unpickled model may have no device here, which its first call will say.
        return compile(options), options
    await_unit: Callable[[], MatrixUnit | None] = partial(working_unit, device)
    if _needs_trial(device):
        import_module("tensorkiln.pipeline")  # Two threads that import it at once can see half a package.
        await_unit = in_background(await_unit)
    else:
        options = _limited(options, await_unit(), device.gpu.local_bytes)
    while True:
        with closing(Build(device.programs, uses_cache=config.uses_cache, progress=progress)) as build:
            artifact = compile(options, driver=build)
            progress(BUILDING)
            limited = _limited(options, await_unit(), device.gpu.local_bytes)
            # The first call will raise it again. Until then the model can be inspected.
            with suppress(DeviceError):
                if limited.targets == options.targets:
                    kernels = build.finish(variants.codes_of(artifact.variant(gpus.PRESENT), device))
                    if limits := [kernel.lower_limit for kernel in kernels if kernel.lower_limit]:
                        limited = _changed(options, partial(Gpu.within, items=max(min(limits), gpus.MIN_ITEMS)))
        if limited.targets == options.targets:
            return artifact, options
        options = limited


def _limited(options: CompileOptions, unit: MatrixUnit | None, local_bytes: int) -> CompileOptions:
    def limit(gpu: Gpu) -> Gpu:
        kept = unit if gpu.matrix_unit == unit else None
        return replace(gpu, matrix_unit=kept, local_bytes=min(gpu.local_bytes, local_bytes))

    return _changed(options, limit)


def _changed(options: CompileOptions, change: Callable[[Gpu], Gpu]) -> CompileOptions:
    """Only the target for the device at hand changes."""
    targets = (change(x.gpu).target(x.name) if x.gpu and x.name == gpus.PRESENT else x for x in options.targets)
    return replace(options, targets=tuple(targets))

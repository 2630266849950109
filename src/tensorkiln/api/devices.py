"""`kiln.devices`, and the target of an OpenCL device. Only a model for such a device imports this."""

from __future__ import annotations

import threading
from dataclasses import replace

from tensorkiln.diagnostics.machine import matrix_trial
from tensorkiln.errors import DeviceError
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.opencl import discovery, variants
from tensorkiln.runtime.opencl.calls import refuse_if_inherited
from tensorkiln.runtime.opencl.device import Device, open_device
from tensorkiln.runtime.opencl.discovery import DeviceInfo
from tensorkiln.runtime.process.threads import on_large_stack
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
    return replace(device.gpu, matrix_unit=working_unit(device)).target(gpus.PRESENT)


def verify_unit_for(artifact: MappedArtifact, device: Device) -> None:
    """The self-test needs the compiler, so it runs only for an artifact that could use the unit."""
    if any(each.program["opencl"]["matrix_unit"] == device.claimed_unit for each in variants.device_variants(artifact)):
        working_unit(device)

"""From an artifact to what runs it, on the CPU or on a device. Only a device brings OpenCL's modules in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.runtime.artifact.mapped import MappedArtifact, MappedVariant
from tensorkiln.runtime.process.interrupts import interruptible
from tensorkiln.runtime.process.stacks import on_large_stack, require_address_space
from tensorkiln.runtime.runner import Runner

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device

#: What LLVM's linker may allocate: this much, and this many times the size of the code.
_LINKER_BYTES, _LINKER_FACTOR = 2 << 20, 8


def opened_device(name: str) -> Device | None:
    """None for "cpu"."""
    return None if name == "cpu" else _open(name)


@on_large_stack
def _open(name: str) -> Device:
    from tensorkiln.runtime.opencl.device import open_device

    return open_device(name)


def variant_for(artifact: MappedArtifact, device: Device | None) -> MappedVariant:
    """The best that can run there. If none can, the error says what each one needs."""
    if device is None:
        return artifact.best_variant()
    from tensorkiln.runtime.opencl import variants

    return variants.best_for(device, variants.device_variants(artifact), artifact.name)


@on_large_stack
@interruptible()
def runner_for(artifact: MappedArtifact, device: Device | None, threads: int | None, *, uses_cache: bool) -> Runner:
    variant = variant_for(artifact, device)
    require_address_space(_LINKER_BYTES + _LINKER_FACTOR * sum(map(len, variant.objects)), "link the model's code")
    if device is None:
        return Runner(variant, threads)
    from tensorkiln.runtime.opencl.runner import DeviceRunner

    return DeviceRunner(variant, device, uses_cache=uses_cache)

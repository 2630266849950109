"""Which of an artifact's variants suits a device, and the sources and binaries of its kernels.

A variant for OpenCL has the attachments "source/SYMBOL", and may have "binary/SYMBOL". `program["opencl"]` says what
its kernels need of a device, and under "built_for", what the binaries are for.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tensorkiln import targets
from tensorkiln.errors import ArtifactError, DeviceError
from tensorkiln.runtime.artifact.format import Variant
from tensorkiln.runtime.artifact.mapped import MappedArtifact, MappedVariant
from tensorkiln.runtime.artifact.program import ProgramInfo
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.programs import Code
from tensorkiln.targets.gpus import is_opencl

SOURCE, BINARY = "source/", "binary/"
#: What "built_for" holds in front of the name of an Intel GPU, for binaries that were made without one.
OFFLINE = "Intel's "


def device_variants(artifact: MappedArtifact) -> list[MappedVariant]:
    return [artifact.variant(name) for name in artifact.targets if is_opencl(name)]


def best_for(device: Device, variants: list[MappedVariant], name: str = "the compiled model") -> MappedVariant:
    if not variants:
        raise ArtifactError(
            f"{name} holds code for CPUs only, so it cannot run on {device}.\n"
            "Compile the model with device='opencl', or with a target such as 'opencl:dg2'."
        )
    lacks = {variant.target: list(_lacks(device, variant)) for variant in variants}
    if runnable := [variant for variant in variants if not lacks[variant.target]]:
        return max(runnable, key=lambda variant: _merit(device, variant))
    needs = "".join(f"\n  {target} needs {' and '.join(lacking)}" for target, lacking in lacks.items())
    remedy = "Compile the model on this machine, with device='opencl'."
    if not device.gpu.has_fp64 and all(variant.program["opencl"]["fp64"] for variant in variants):
        remedy = "Export the model in float32, or run it with device='cpu'."
    raise DeviceError(f"{device} cannot run {name}:{needs}.\n{remedy}")


def codes_of(variant: MappedVariant, device: Device) -> list[Code]:
    symbols = [name.removeprefix(SOURCE) for name in variant.attachments if name.startswith(SOURCE)]
    is_matched = _may_match(device, variant)
    return [
        Code(symbol, variant.attachment(SOURCE + symbol), variant.attachment(BINARY + symbol) if is_matched else None)
        for symbol in symbols
    ]


def why_no_binaries(variant: MappedVariant, device: Device) -> str | None:
    """For a variant whose kernels had to be built. None if it never had binaries."""
    if (built_for := variant.program["opencl"].get("built_for")) is None:
        return None
    if _may_match(device, variant):
        return f"the driver of {device} refuses its binaries, which are for {built_for}"
    return f"its binaries are for {built_for}, and this is {device.identity}"


def with_binaries(variant: Variant, binaries: Mapping[str, bytes], built_for: str) -> Variant:
    """`binaries` are by symbol."""
    sources = {name: content for name, content in variant.attachments.items() if name.startswith(SOURCE)}
    program: ProgramInfo = {**variant.program, "opencl": {**variant.program["opencl"], "built_for": built_for}}
    attachments = sources | {BINARY + symbol: binary for symbol, binary in binaries.items()}
    return replace(variant, program=program, attachments=attachments)


def _may_match(device: Device, variant: MappedVariant) -> bool:
    """A driver may crash on another's binary. Intel's checks which of its GPUs a binary is for."""
    built_for = variant.program["opencl"].get("built_for", "")
    is_intel = device.gpu.vendor == "intel" and "intel" in device.info.platform.lower()
    return bool(built_for == device.identity or (built_for.startswith(OFFLINE) and is_intel))


def _merit(device: Device, variant: MappedVariant) -> tuple[bool, bool, bool, float]:
    needs = variant.program["opencl"]
    likeness = min(needs["lanes"], device.gpu.lanes) / max(needs["lanes"], device.gpu.lanes)
    is_own = needs.get("built_for") == device.identity
    return is_own, needs["vendor"] == device.gpu.vendor, needs["matrix_unit"] is not None, likeness


def _lacks(device: Device, variant: MappedVariant) -> Iterator[str]:
    needs, gpu = variant.program["opencl"], device.gpu
    if needs["host"] not in targets.names() or not targets.can_run(targets.named(needs["host"])):
        yield f"a host of the kind {needs['host']}"
    if needs["fp64"] and not gpu.has_fp64:
        yield f"fp64, which the device lacks, for the node '{needs['fp64']}'"
    if needs["local_bytes"] > gpu.local_bytes:
        yield f"{needs['local_bytes']:,} bytes of local memory, and the device has {gpu.local_bytes:,}"
    if needs["items"] > gpu.max_items:
        yield f"work-groups of {needs['items']}, and the device allows {gpu.max_items}"
    if needs["matrix_unit"] and needs["matrix_unit"] not in device.verdict:
        yield f"a working matrix unit of the kind '{needs['matrix_unit']}'"

"""Loading a variant on a device: choosing it, finding its kernels' code, and uploading its weights.

A variant for OpenCL has the attachments "source/SYMBOL". It may have binaries: "binary/SYMBOL" is a program of just
that text, and "bundle/SYMBOL,SYMBOL..." one of several kernels.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from tensorkiln import targets
from tensorkiln.errors import ArtifactError, DeviceError
from tensorkiln.runtime.artifact.format import Span, Variant
from tensorkiln.runtime.artifact.mapped import MappedArtifact, MappedVariant
from tensorkiln.runtime.artifact.program import ProgramInfo
from tensorkiln.runtime.failures import amount
from tensorkiln.runtime.opencl.code import KernelCode
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.memory import Allocation
from tensorkiln.runtime.opencl.programs import Build
from tensorkiln.runtime.opencl.tensors import out_of_memory, too_large
from tensorkiln.targets.gpus import is_opencl

SOURCE, BINARY, BUNDLE = "source/", "binary/", "bundle/"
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
    lacks = {variant.target: list(_unmet_needs(device, variant)) for variant in variants}
    if runnable := [variant for variant in variants if not lacks[variant.target]]:
        return max(runnable, key=lambda variant: _preference(device, variant))
    needs = "".join(f"\n  {target} needs {' and '.join(lacking)}" for target, lacking in lacks.items())
    remedy = "Compile the model on this machine, with device='opencl'."
    if not device.gpu.has_fp64 and all(variant.program["opencl"]["fp64"] for variant in variants):
        remedy = "Export the model in float32, or run it with device='cpu'."
    raise DeviceError(f"{device} cannot run {name}:{needs}.\n{remedy}")


def codes_of(variant: MappedVariant, device: Device) -> list[KernelCode]:
    binaries: dict[str, tuple[bytes, bool]] = {}
    for name in variant.attachments if _may_match(device, variant) else ():
        if not name.startswith(SOURCE):
            binary = variant.attachment(name), name.startswith(BUNDLE)
            binaries |= dict.fromkeys(name.partition("/")[2].split(","), binary)
    symbols = [name.removeprefix(SOURCE) for name in variant.attachments if name.startswith(SOURCE)]
    return [KernelCode(symbol, variant.attachment(SOURCE + symbol), *binaries.get(symbol, ())) for symbol in symbols]


def why_no_binaries(variant: MappedVariant, device: Device) -> str | None:
    """For a variant whose kernels had to be built. None if it never had binaries."""
    if (built_for := variant.program["opencl"].get("built_for")) is None:
        return None
    if _may_match(device, variant):
        return f"the driver of {device} refuses its binaries, which are for {built_for}"
    return f"its binaries are for {built_for}, and this is {device.identity}"


def with_binaries(variant: Variant, binaries: Mapping[str, bytes], built_for: str) -> Variant:
    """`binaries` are by the names of their attachments."""
    sources = {name: content for name, content in variant.attachments.items() if name.startswith(SOURCE)}
    program: ProgramInfo = {**variant.program, "opencl": {**variant.program["opencl"], "built_for": built_for}}
    return replace(variant, program=program, attachments={**sources, **binaries})


def with_own_binaries(variant: MappedVariant, device: Device, build: Build) -> Variant:
    bundles = build.binaries(codes_of(variant, device))
    binaries = {BUNDLE + ",".join(symbols): binary for symbols, binary in bundles.items()}
    return with_binaries(variant.unmapped(), binaries, device.identity)


def _may_match(device: Device, variant: MappedVariant) -> bool:
    """A driver may crash on another's binary. Intel's checks which of its GPUs a binary is for."""
    built_for = variant.program["opencl"].get("built_for", "")
    is_intel = device.gpu.vendor == "intel" and "intel" in device.info.platform.lower()
    return bool(built_for == device.identity or (built_for.startswith(OFFLINE) and is_intel))


def _preference(device: Device, variant: MappedVariant) -> tuple[bool, bool, bool, float]:
    needs = variant.program["opencl"]
    likeness = min(needs["lanes"], device.gpu.lanes) / max(needs["lanes"], device.gpu.lanes)
    is_own = needs.get("built_for") == device.identity
    return is_own, needs["vendor"] == device.gpu.vendor, needs["matrix_unit"] is not None, likeness


def _unmet_needs(device: Device, variant: MappedVariant) -> Iterator[str]:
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


#: Drivers map the host's memory only from the start of a page, and in whole cache lines.
_HOST_PAGE, _LINE = 4096, 64
#: A wider gap holds another target's weights.
_MAX_GAP = 64 << 10
#: A driver may stage a whole transfer in pinned memory.
_USUAL_CHUNK = 256 << 20


class DeviceWeights:
    def __init__(self, variant: MappedVariant, device: Device) -> None:
        memory, spans = device.memory, variant.weights[:-1]
        self._allocations: list[Allocation] = []
        if memory.is_shared and spans:
            weakref.finalize(self, _wait_with, device, variant.image).atexit = False
        placed: dict[Span, int] = {}
        for start, end, members in _chunks(sorted({span for span in spans if span.nbytes}), device):
            try:
                self._allocations.append(allocation := memory.constant(variant.image[start:end]))
            except MemoryError:
                self._allocations.clear()
                raise out_of_memory(
                    device, f"the weights need {amount(sum(span.nbytes for span in set(spans)))}"
                ) from None
            placed |= {span: allocation.address + span.offset - start for span in members}
        #: An empty weight is at address 0, which a kernel gets as a null buffer.
        self.addresses = [placed.get(span, 0) for span in spans]

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for allocation in self._allocations)


def _chunks(spans: list[Span], device: Device) -> list[tuple[int, int, list[Span]]]:
    limit = device.memory.page_bytes
    chunks: list[tuple[int, int, list[Span]]] = []
    for span in spans:
        if span.nbytes > limit:
            raise too_large(device, "one of the weights", span.nbytes)
        end = -(-(span.offset + span.nbytes) // _LINE) * _LINE
        if chunks and span.offset - chunks[-1][1] <= _MAX_GAP and end - chunks[-1][0] <= min(limit, _USUAL_CHUNK):
            start, _, members = chunks.pop()
        else:
            start, members = span.offset - span.offset % _HOST_PAGE, []
            start = start if end - start <= limit else span.offset
        members.append(span)
        chunks.append((start, end, members))
    return chunks


def _wait_with(device: Device, image: object) -> None:
    """Keeps the artifact mapped for the kernels that are still to read it."""
    with suppress(DeviceError):
        device.wait()

"""Putting a variant's weights on a device, in as few buffers as its limit allows."""

from __future__ import annotations

import weakref
from contextlib import suppress

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.artifact.format import Span
from tensorkiln.runtime.artifact.mapped import MappedVariant
from tensorkiln.runtime.failures import amount
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.memory import Allocation
from tensorkiln.runtime.opencl.tensors import no_room, too_large

#: Drivers map the host's memory only from the start of a page, and in whole cache lines.
_HOST_PAGE, _LINE = 4096, 64
#: A wider gap holds another target's weights.
_WIDEST_GAP = 64 << 10
#: A driver may stage a whole transfer in pinned memory.
_USUAL_CHUNK = 256 << 20


class Weights:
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
                raise no_room(device, f"the weights need {amount(sum(span.nbytes for span in set(spans)))}") from None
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
        if chunks and span.offset - chunks[-1][1] <= _WIDEST_GAP and end - chunks[-1][0] <= min(limit, _USUAL_CHUNK):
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

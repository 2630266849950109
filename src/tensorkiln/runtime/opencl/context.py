"""A context of `runtime.abi` whose memory and kernels are on a device, and its guard bytes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, Link, Pace, TimingRecord
from tensorkiln.runtime.addresses import address_of
from tensorkiln.runtime.artifact.mapped import MappedVariant
from tensorkiln.runtime.artifact.program import ProgramInfo
from tensorkiln.runtime.context import Context, Shape, Slots
from tensorkiln.runtime.guards import POISON, GuardedRegion, Guards
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.calls import calls
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.memory import Queue
from tensorkiln.runtime.opencl.programs import BuiltKernel
from tensorkiln.runtime.opencl.tensors import DeviceTensor

_FUNCTIONS = {
    Link.SET_ARGUMENT: "SetKernelArg",
    Link.LAUNCH: "EnqueueNDRangeKernel",
    Link.READ: "EnqueueReadBuffer",
    Link.COPY: "EnqueueCopyBuffer",
    Link.FLUSH: "Flush",
}
#: A driver may hold launches back until it is told to start. NVIDIA's starts each at once.
_FLUSH_EVERY = 32
#: Most GPUs have few units for float64.
_FP64_SLOWDOWN = 16
#: A lane needs several work-items to hide their waits.
_ITEMS_FOR_A_LANE = 4
_WORD = np.dtype(np.int64)


class DeviceSlots(Slots):
    """Its tensors are copies, each of which waits for the device."""

    def __init__(self, variant: MappedVariant, weights: Sequence[int], queue: Queue) -> None:
        super().__init__(variant, weights)
        self.queue = queue

    def read(self, address: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        self.queue.read(address, array)
        return array

    def write(self, address: int, array: Array) -> None:
        self.queue.write(address, array)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self.queue.fill(address, bytes([byte]), nbytes)


class DeviceContext(Context):
    """Each dispatch has a kernel object of its own, which keeps its arguments from one call to the next."""

    slots: DeviceSlots

    def __init__(
        self, variant: MappedVariant, device: Device, weights: Sequence[int], built: Mapping[str, BuiltKernel]
    ) -> None:
        slots = DeviceSlots(variant, weights, device.queue)
        super().__init__(variant, 1, slots)
        words, memory, blocks, call = self.words, device.memory, self.blocks, self.call
        described, dispatches = variant.program["opencl"], variant.program["dispatches"]

        self._link = link = np.zeros(Link.END, np.int64)
        for slot, name in _FUNCTIONS.items():
            link[slot] = calls().address(name)
        link[Link.QUEUE], link[Link.PAGES] = device.queue.handle, address_of(memory.pages)
        link[Link.FLUSH_EVERY] = abi.MAX_BYTES if device.gpu.vendor == "nvidia" else _FLUSH_EVERY
        words[Field.LINK], words[Field.PAGE_BYTES] = address_of(link), memory.page_bytes
        if device.launch_limit and "pace" in described:
            limit = device.launch_limit // (_FP64_SLOWDOWN if described["fp64"] else 1)
            words[described["pace"] + Pace.MAX_WORK] = max(limit, 1)
            words[described["pace"] + Pace.MIN_ITEMS] = _ITEMS_FOR_A_LANE * device.gpu.lanes

        kernels: list[int] = []
        weakref.finalize(self, _release, kernels).atexit = False
        for dispatch in dispatches:
            kernels.append(built[dispatch["symbol"]].instance())
            words[dispatch["kernel"]] = kernels[-1]

        #: The numbers of the dispatches that can report a fault, in the order of their places in the status buffer.
        self.reporters = [number for number, dispatch in enumerate(dispatches) if "status" in dispatch]
        if self.reporters:
            self._status_copy = np.zeros((len(self.reporters), abi.STATUS_WORDS), _WORD)
            self._status = tensors.upload(device, self._status_copy)
            link[Link.STATUS], link[Link.STATUS_COPY] = self._status.address, address_of(self._status_copy)
            link[Link.REPORTERS] = len(self.reporters)
            for place, number in enumerate(self.reporters):
                words[dispatches[number]["status"]] = self._status.address + place * self._status_copy.strides[0]
        self._entropy = None
        if "entropy" in described:
            self._entropy = tensors.upload(device, np.array([words[Field.ENTROPY]], _WORD))
            words[described["entropy"]] = self._entropy.address

        def allocate(nbytes: int) -> int:
            try:
                allocation = memory.allocate(nbytes)
            except MemoryError:
                return 0
            blocks[allocation.address] = allocation
            return allocation.address

        def poll(_: int) -> int:
            # A long loop must not run far ahead of the device, or it could neither be stopped nor held in memory.
            slots.queue.finish()
            if call.cancel:
                call.cancel()
            return 1

        self.serve(Field.ALLOCATE, allocate)
        self.serve(Field.POLL, poll)

    def use(self, queue: Queue) -> None:
        self.slots.queue.finish()
        self.slots.queue, self._link[Link.QUEUE] = queue, queue.handle

    def seed(self, call: int, entropy: int) -> None:
        super().seed(call, entropy)
        if self._entropy:
            self.slots.queue.fill(self._entropy.address, _WORD.type(entropy).tobytes(), abi.WORD)

    def forget_faults(self) -> None:
        """After a call that failed."""
        if self.reporters:
            self._link[Link.UNCHECKED] = 0
            self.slots.fill(self._status.address, 0, self._status.nbytes)

    def settle(self, entries: Array) -> None:
        queue = self.slots.queue
        queue.finish()
        for entry in entries:
            if event := int(entry[TimingRecord.START]):
                start, end = queue.times(event)
                if last := int(entry[TimingRecord.END]):  # The dispatch took several launches.
                    _, end = queue.times(last)
                entry[TimingRecord.START], entry[TimingRecord.END] = start, end
                entry[TimingRecord.BUSY] = end - start


def _release(kernels: list[int]) -> None:
    for kernel in kernels:
        calls().release("Kernel", kernel)


_BYTE = np.dtype(np.uint8)


class DeviceGuards(Guards[DeviceTensor]):
    def __init__(
        self,
        program: ProgramInfo,
        device: Device,
        slots: DeviceSlots,
        given: Sequence[DeviceTensor],
        in_place: Container[int],
        provider: Callable[[int, Shape], DeviceTensor | None] | None,
    ) -> None:
        self._device, self._slots = device, slots
        super().__init__(program, given, in_place, provider)

    def _guarded_copy(self, source: DeviceTensor) -> DeviceTensor:
        copy = tensors.with_margins(self._device, source.shape, source.dtype)
        self._assign(copy, source)
        GuardedRegion("", copy.address, copy.nbytes, is_fresh=False).write_guards(self._slots)
        return copy

    def _poisoned(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
        tensor = tensors.with_margins(self._device, shape, dtype)
        self._slots.fill(tensor.address, POISON, tensor.nbytes)
        return tensor

    def _assign(self, destination: DeviceTensor, source: DeviceTensor) -> None:
        self._slots.queue.copy(destination.address, source.address, destination.nbytes)

    def _bytes(self, source: DeviceTensor) -> bytes:
        return self._slots.read(source.address, (source.nbytes,), _BYTE).tobytes()

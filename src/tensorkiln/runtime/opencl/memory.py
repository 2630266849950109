"""A device's caching allocator, with virtual addresses, and the command queue that moves data between them.

OpenCL has buffers and no addresses, and limits a buffer's size. So each buffer is a *page*, and the address
`page * page_bytes + offset` lets the host program plan memory as it does for a CPU. A large allocation is a run of
pages, and no tensor lies in two.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Page
from tensorkiln.runtime.addresses import ALIGNMENT, address_of
from tensorkiln.runtime.opencl.calls import (
    NO_MEMORY,
    OUT_OF_RESOURCES,
    calls,
    failure,
    is_inherited,
    refuse_if_inherited,
)

_MAX_PAGES = 1 << 20
_MAX_PAGE_BYTES = 1 << 40
_MIN_CLASS = 256
#: The share of the memory that tensors which nobody holds may take up, before a new size makes them go.
_MAX_IDLE = 0.25

_READ_WRITE = 1
#: CL_MEM_READ_ONLY, CL_MEM_USE_HOST_PTR and CL_MEM_HOST_READ_ONLY, which let a driver use pages that it cannot write.
_MAPPED = 1 << 2 | 1 << 3 | 1 << 8


class Allocation:
    """Goes back to the driver with this object. The driver keeps it for as long as queued work needs it."""

    __slots__ = ("_memory", "address", "nbytes")

    def __init__(self, memory: DeviceMemory, address: int, nbytes: int) -> None:
        self._memory, self.address, self.nbytes = memory, address, nbytes

    def __del__(self) -> None:
        self._memory.release(self.address, self.nbytes)


class DeviceMemory:
    queue: Queue

    def __init__(self, context: int, *, page_bytes: int, capacity: int, is_shared: bool) -> None:
        self._context, self._calls = context, calls()
        self.page_bytes = max(min(page_bytes, _MAX_PAGE_BYTES) // ALIGNMENT, 1) * ALIGNMENT
        self.capacity, self.is_shared = capacity, is_shared
        #: What is allocated now, idle tensors included, and the most that ever was.
        self.used = self.peak = 0
        #: The table of `abi.Page`, which compiled code reads too. Page 0 is never used, so no address is 0.
        self.pages = np.zeros(_MAX_PAGES * Page.END, np.int64)
        self._words = self.pages.data
        self._next_page = 1
        self._free_runs: defaultdict[int, list[int]] = defaultdict(list)
        self._serials = itertools.count(1)
        #: The memory of all tensors, gone or not. The collector would release one that only a dead cycle held.
        self._lent: dict[int, Allocation] = {}
        #: By size, the addresses of tensors that are gone. They can be used at once, since the queue is in order.
        self._idle: dict[int, list[int]] = {}
        #: The same lists for the large sizes alone, and the addresses that were idle when this period of calls began.
        self._large: dict[int, list[int]] = {}
        self._stale: dict[int, list[int]] = {}
        self._period = self._calls_left = abi.TRIM_FIRST_PERIOD
        #: When each size last went back to the driver.
        self._trimmed_at: dict[int, int] = {}
        #: Held for the table, and for every use of a queue: NVIDIA's driver crashes if threads overlap in one.
        #: The collector may release an allocation while it is held.
        self.lock = threading.RLock()

    def locate(self, address: int) -> tuple[int, int]:
        """OpenCL's buffer, and the offset in it."""
        page, offset = divmod(address, self.page_bytes)
        return self._words[page * Page.END + Page.BUFFER], offset

    def free_list(self, nbytes: int) -> tuple[list[int], int]:
        """The idle addresses that serve a tensor of this size, and their size. There are eight sizes to an octave."""
        step = max(1 << max(nbytes.bit_length() - 4, 0), _MIN_CLASS)
        size = min(-(-max(nbytes, 1) // step) * step, max(self.page_bytes, nbytes))
        idle = self._idle.setdefault(size, [])
        if size >= abi.TRIM_MIN_BYTES:
            self._large[size] = idle
        return idle, size

    def allocate(self, nbytes: int) -> Allocation:
        """Raises `MemoryError` if the device has too little."""
        refuse_if_inherited()
        with self.lock:
            if self.idle_bytes > self.capacity * _MAX_IDLE:
                self.trim()
            with suppress(MemoryError):
                return self._allocate(nbytes)
            self.trim()
            self.queue.finish()
            return self._allocate(nbytes)

    def lend(self, size: int) -> int:
        """An address for when none of that size is idle. It is to be put among the idle ones afterwards."""
        with suppress(KeyError, IndexError):
            return self._stale[size].pop()
        if (trimmed_at := self._trimmed_at.get(size)) is not None:
            is_soon = time.monotonic_ns() - trimmed_at < abi.TRIM_SOON_NANOSECONDS
            longer = min(self._period * abi.TRIM_BACKOFF, abi.TRIM_MAX_PERIOD)
            self._period = self._calls_left = longer if is_soon else abi.TRIM_FIRST_PERIOD
            self._trimmed_at.clear()
        allocation = self.allocate(size)
        self._lent[allocation.address] = allocation
        return allocation.address

    def constant(self, data: Array) -> Allocation:
        """Bytes that fit one page and that kernels only read. They may be mapped, so they must outlive queued work."""
        if self.is_shared:
            with self.lock, suppress(MemoryError):
                return self._allocate(data.nbytes, address_of(data))
        allocation = self.allocate(data.nbytes)
        self.queue.write(allocation.address, data)
        return allocation

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(idle) for size, idle in [*self._idle.items(), *self._stale.items()])

    def trim(self) -> None:
        """Give the idle tensors' memory back to the driver."""
        for idle in [*self._idle.values(), *self._stale.values()]:
            for address in _drained(idle):
                del self._lent[address]

    def age(self, calls: int) -> None:
        """A victim cache: large tensors that stay idle for a whole trimming period go back."""
        self._calls_left -= calls
        if self._calls_left > 0:
            return
        self._calls_left = self._period
        for size, idle in list(self._large.items()):
            if stale := self._stale.get(size):
                self._trimmed_at[size] = time.monotonic_ns()
                for address in _drained(stale):
                    del self._lent[address]
            if idle:
                self._stale[size] = list(_drained(idle))

    def release(self, address: int, nbytes: int) -> None:
        first, count = address // self.page_bytes, -(-nbytes // self.page_bytes)
        for page in range(first, first + count):
            slot = page * Page.END
            buffer = self._words[slot + Page.BUFFER]
            self._words[slot + Page.BUFFER] = self._words[slot + Page.SERIAL] = 0
            if buffer:
                self._calls.release("MemObject", buffer)
        if not is_inherited():
            with self.lock:
                self.used -= nbytes
                self._free_runs[count].append(first)

    def _allocate(self, nbytes: int, host_address: int | None = None) -> Allocation:
        nbytes = max(nbytes, 1)
        count = -(-nbytes // self.page_bytes)
        # Some drivers promise more than they have, and then swap or end the process.
        if self.used + nbytes > self.capacity:
            raise MemoryError
        if runs := self._free_runs[count]:
            first = runs.pop()
        elif self._next_page + count < _MAX_PAGES:
            first, self._next_page = self._next_page, self._next_page + count
        else:
            raise MemoryError
        self.used += nbytes
        allocation = Allocation(self, first * self.page_bytes, nbytes)
        try:
            for page, start in enumerate(range(0, nbytes, self.page_bytes), first):
                self._create(page, min(nbytes - start, self.page_bytes), host_address)
        except BaseException:
            del allocation  # The traceback would keep it.
            raise
        self.peak = max(self.peak, self.used)
        return allocation

    def _create(self, page: int, nbytes: int, host_address: int | None) -> None:
        flags = _MAPPED if host_address else _READ_WRITE
        buffer, status = self._calls.create("Buffer", self._context, flags, nbytes, host_address)
        slot = page * Page.END
        self._words[slot + Page.BUFFER], self._words[slot + Page.SERIAL] = buffer, next(self._serials)
        if not status and not host_address:
            status = self.queue.commit(buffer)
        if status in (*NO_MEMORY, OUT_OF_RESOURCES) or (status and host_address):
            raise MemoryError
        if status:
            raise failure(self.queue.device, f"allocate {nbytes:,} bytes", status)


def _drained(addresses: list[int]) -> Iterator[int]:
    """Other threads take from the list and add to it meanwhile."""
    with suppress(IndexError):
        while True:
            yield addresses.pop()


_CONTENT_UNDEFINED = 1 << 1
_START, _END = 0x1282, 0x1283
_Triple = ctypes.c_size_t * 3


class TransferEvent(NamedTuple):
    is_upload: bool
    nbytes: int
    event: ctypes.c_void_p


class Queue:
    """Arrays are row-major. One that is moved without waiting must stay as it is until `finish`."""

    def __init__(self, native: Any, memory: DeviceMemory, device: object) -> None:
        self._native, self._locate, self._calls = native, memory.locate, calls()
        self._lock = memory.lock
        self.handle: int = native.int_ptr
        self.device = device
        #: Where transfers are recorded, while a profile is taken.
        self.transfers: list[TransferEvent] | None = None

    def write(self, address: int, array: Array, *, wait: bool = True) -> None:
        self._transfer(self._calls.EnqueueWriteBuffer, True, address, array, wait)

    def read(self, address: int, array: Array, *, wait: bool = True) -> None:
        self._transfer(self._calls.EnqueueReadBuffer, False, address, array, wait)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            (to, to_offset), (of, of_offset) = self._locate(destination), self._locate(source)
            status = self._use(self._calls.EnqueueCopyBuffer, of, to, of_offset, to_offset, nbytes, 0, None, None)
            self._check(status, "copy a tensor")

    def copy_rows(self, destination: int, to_pitch: int, source: int, of_pitch: int, rows: int, nbytes: int) -> None:
        """The first `nbytes` of each row."""
        if rows and nbytes:
            (to, to_offset), (of, of_offset) = self._locate(destination), self._locate(source)
            places = _Triple(of_offset, 0, 0), _Triple(to_offset, 0, 0), _Triple(nbytes, rows, 1)
            pitches = of_pitch, 0, to_pitch, 0
            status = self._use(self._calls.EnqueueCopyBufferRect, of, to, *places, *pitches, 0, None, None)
            self._check(status, "copy a tensor")

    def fill(self, address: int, pattern: bytes, nbytes: int) -> None:
        """The address and the count are multiples of the pattern's length, which is a power of two."""
        if nbytes:
            buffer, offset = self._locate(address)
            fill = self._calls.EnqueueFillBuffer
            self._check(self._use(fill, buffer, pattern, len(pattern), offset, nbytes, 0, None, None), "fill memory")

    def commit(self, buffer: int) -> int:
        """Have a driver that allocates lazily do so now, when a lack of memory can still be dealt with."""
        buffers = ctypes.byref(ctypes.c_void_p(buffer))
        return self._use(self._calls.EnqueueMigrateMemObjects, 1, buffers, _CONTENT_UNDEFINED, 0, None, None)

    def finish(self) -> None:
        self._check(self._use(self._calls.Finish), "finish its work")

    def times(self, event: int | ctypes.c_void_p) -> tuple[int, int]:
        """When a command that has run started and ended, in nanoseconds on the device's clock. Uses the event up."""
        start, end = ctypes.c_uint64(), ctypes.c_uint64()
        for which, stamp in ((_START, start), (_END, end)):
            self._check(self._calls.GetEventProfilingInfo(event, which, 8, ctypes.byref(stamp), None), "time a command")
        self._calls.ReleaseEvent(event)
        return start.value, end.value

    def _transfer(self, enqueue: Any, is_upload: bool, address: int, array: Array, wait: bool) -> None:
        if nbytes := array.nbytes:
            buffer, offset = self._locate(address)
            event = None
            if self.transfers is not None:
                self.transfers.append(TransferEvent(is_upload, nbytes, ctypes.c_void_p()))
                event = ctypes.byref(self.transfers[-1].event)
            if status := self._use(enqueue, buffer, wait, offset, nbytes, address_of(array), 0, None, event):
                raise failure(self.device, f"{'take' if is_upload else 'give back'} {nbytes:,} bytes", status)

    def _use(self, function: Any, *arguments: object) -> int:
        with self._lock:
            return int(function(self.handle, *arguments))

    def _check(self, status: int, action: str) -> None:
        if status:
            raise failure(self.device, action, status)

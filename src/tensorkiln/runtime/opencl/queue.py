"""What Python puts in a device's queue: transfers, copies and fills. Launches come from compiled code."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.dtypes import Array
from tensorkiln.runtime.addresses import address_of
from tensorkiln.runtime.opencl.calls import calls, failure

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.memory import Memory

_CONTENT_UNDEFINED = 1 << 1
_START, _END = 0x1282, 0x1283
_Triple = ctypes.c_size_t * 3


class Noted(NamedTuple):
    is_upload: bool
    nbytes: int
    event: ctypes.c_void_p


class Queue:
    """Arrays are row-major. One that is moved without waiting must stay as it is until `finish`."""

    def __init__(self, native: Any, memory: Memory, device: object) -> None:
        self._native, self._locate, self._calls = native, memory.locate, calls()
        self._lock = memory.lock
        self.handle: int = native.int_ptr
        self.device = device
        #: Where transfers are noted, while a profile is taken.
        self.transfers: list[Noted] | None = None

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
        for which, time in ((_START, start), (_END, end)):
            self._check(self._calls.GetEventProfilingInfo(event, which, 8, ctypes.byref(time), None), "time a command")
        self._calls.ReleaseEvent(event)
        return start.value, end.value

    def _transfer(self, enqueue: Any, is_upload: bool, address: int, array: Array, wait: bool) -> None:
        if nbytes := array.nbytes:
            buffer, offset = self._locate(address)
            event = None
            if self.transfers is not None:
                self.transfers.append(Noted(is_upload, nbytes, ctypes.c_void_p()))
                event = ctypes.byref(self.transfers[-1].event)
            if status := self._use(enqueue, buffer, wait, offset, nbytes, address_of(array), 0, None, event):
                raise failure(self.device, f"{'take' if is_upload else 'give back'} {nbytes:,} bytes", status)

    def _use(self, function: Any, *arguments: object) -> int:
        with self._lock:
            return int(function(self.handle, *arguments))

    def _check(self, status: int, action: str) -> None:
        if status:
            raise failure(self.device, action, status)

"""Read leases, as in Linux's fcntl(2), which keep a mapped file's contents as they were.

Whoever opens a leased file for writing is held up, and we get a signal. A thread then copies the file into memory, maps
the copy at the same address and gives up the lease. Code that reads the mapping meanwhile notices nothing.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import signal
import struct
import threading
import weakref
from contextlib import suppress
from functools import cache

import numpy as np

from tensorkiln.runtime.process import forks, threads

# Ignored by default, so one that strays to another thread does no harm.
_SIGNAL = signal.SIGURG
_F_SETOWN_EX, _F_OWNER_TID, _MAP_FIXED = 15, 0, 0x10
_STACK_BYTES = 1 << 20

_lock = threading.RLock()
_leases: weakref.WeakSet[Lease] = weakref.WeakSet()


class Lease:
    """A lease on a mapped file, which ends with the mapping."""

    def __init__(self, memory: mmap.mmap, descriptor: int, written: tuple[int, int]) -> None:
        #: Whether the file was written to before it could be copied. The mapping then holds zeros. That takes a
        #: process which is stopped for as long as Linux holds up a writer, or has no memory for the copy.
        self.is_lost = False
        self._memory, self._descriptor, self._written = weakref.ref(memory), descriptor, written
        weakref.finalize(memory, self._close).atexit = False

    def _renew(self) -> None:
        """Maps the file anew, under a lease of this process. OSError if there is none to be had."""
        fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, _SIGNAL)
        fcntl.fcntl(self._descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _signal_thread()))
        fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        if _last_write(self._descriptor) != self._written:
            raise OSError("the file has changed")
        self._map(self._descriptor)

    def _is_breaking(self) -> bool:
        return self in _leases and fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK

    def _detach(self) -> None:
        """Puts a copy in the file's place. The lease ends with the last mapping and descriptor of the open file."""
        if (memory := self._memory()) is None:
            return
        size = len(memory)
        with os.fdopen(os.memfd_create("tensorkiln"), "r+b", buffering=0) as copy:
            with suppress(OSError):
                while _last_write(self._descriptor) == self._written and (done := copy.tell()) < size:
                    os.sendfile(copy.fileno(), self._descriptor, done, size - done)
            if copy.tell() != size or _last_write(self._descriptor) != self._written:
                self.is_lost = True
                copy.truncate(0)
                copy.truncate(size)
            self._map(copy.fileno())
        self._close()

    def _map(self, descriptor: int) -> None:
        if (memory := self._memory()) is not None:
            address = np.frombuffer(memory, np.uint8).ctypes.data
            if _mmap()(address, len(memory), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _close(self) -> None:
        with _lock:
            if self in _leases:
                _leases.remove(self)
                os.close(self._descriptor)


def map_leased(descriptor: int) -> tuple[mmap.mmap, Lease]:
    """Maps a file that is open for reading.

    OSError if the file is another user's or is open for writing, or if its file system has no leases.
    """
    written = size, _ = _last_write(descriptor)
    # This only reserves addresses that Python will free. A mapping of the file itself would hold one more descriptor.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    # Starting a thread takes a lock that a fork takes before ours.
    _signal_thread()
    with _lock:
        lease = Lease(memory, os.dup(descriptor), written)
        _leases.add(lease)
        try:
            lease._renew()
        except BaseException:
            lease._close()
            raise
    return memory, lease


def _last_write(descriptor: int) -> tuple[int, int]:
    """Not the change time, which a rename alters too."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


@cache
def _mmap() -> ctypes._FuncPointer:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    function.restype = ctypes.c_void_p
    return function


@cache
def _signal_thread() -> int:
    """Starts the thread that takes the signal, and gives its id. It inherits the mask that makes the signal wait."""
    thread = threading.Thread(target=_handle_signals, name="tensorkiln-leases", daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {_SIGNAL})
    try:
        with threads.stack_size(_STACK_BYTES):
            thread.start()
    except (MemoryError, RuntimeError) as error:
        raise OSError(str(error)) from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert thread.native_id is not None
    return thread.native_id


def _handle_signals() -> None:
    while signal.sigwait({_SIGNAL}):
        with _lock:
            for lease in list(_leases):
                try:
                    if lease._is_breaking():
                        lease._detach()
                except OSError:
                    lease.is_lost = True


def _take_over() -> None:
    """A lease belongs to an open file, which a child of `fork` shares with its parent. So it opens each again."""
    _signal_thread.cache_clear()
    with _lock:
        for lease in list(_leases):
            try:
                with open(f"/proc/self/fd/{lease._descriptor}", "rb", buffering=0) as own:  # noqa: PTH123
                    os.dup2(own.fileno(), lease._descriptor, inheritable=False)
                lease._renew()
            except OSError:
                lease._detach()


forks.hold_at_fork(_lock)
forks.in_child(_take_over)

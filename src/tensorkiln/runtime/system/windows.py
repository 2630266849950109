"""Windows: its cores, its C runtime, executable memory and files."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_size_t, c_uint32, c_void_p
from pathlib import Path

_C_RUNTIME, _KERNEL = ctypes.CDLL("ucrtbase"), ctypes.CDLL("kernel32", use_last_error=True)
_KERNEL.VirtualAlloc.restype = c_void_p
_KERNEL.CreateFileW.restype = ctypes.c_ssize_t
C_LIBRARIES = (_C_RUNTIME, ctypes.CDLL("ntdll"), _KERNEL)
#: Copy-on-write would count twice against the commit limit, and copy each page at its first touch.
ANONYMOUS_ACCESS = mmap.ACCESS_WRITE

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_GENERIC_READ, _DELETE = 0x8000_0000, 0x1_0000
_SHARE_READ, _SHARE_DELETE = 1, 4
_OPEN_EXISTING, _DELETE_ON_CLOSE = 3, 0x400_0000

#: An affinity mask describes one processor group, which has at most this many.
_PROCESSORS_IN_A_GROUP = 64


class CodePages:
    """Memory that is written once and then executed. It is freed with this object."""

    def __init__(self, nbytes: int) -> None:
        self.address: int = _KERNEL.VirtualAlloc(None, c_size_t(nbytes), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
        if not self.address:
            raise MemoryError
        # Other threads may still be in the code while the interpreter shuts down.
        weakref.finalize(self, _KERNEL.VirtualFree, c_void_p(self.address), c_size_t(0), _MEM_RELEASE).atexit = False

    def fill(self, code: bytes) -> bool:
        """False if the process's policy forbids generated code."""
        ctypes.memmove(self.address, code, len(code))
        former = ctypes.byref(c_uint32())
        return bool(_KERNEL.VirtualProtect(c_void_p(self.address), c_size_t(len(code)), _PAGE_EXECUTE_READ, former))


def usable_cores() -> int:
    """Physical cores, and no more than the affinity mask has processors."""
    import psutil

    logical = os.cpu_count() or 1
    allowed = len(psutil.Process().cpu_affinity()) if logical <= _PROCESSORS_IN_A_GROUP else logical
    return min(psutil.cpu_count(logical=False) or logical, allowed)


def release_free_memory() -> None:
    _C_RUNTIME._heapmin()


def unload_file_pages(memory: mmap.mmap, start: int, length: int) -> None:
    """Windows trims a working set by itself."""


def around_fork(**handlers: Callable[[], object]) -> None:
    """Windows has no `fork`."""


def is_private(status: os.stat_result) -> bool:
    """Mode bits mean nothing here, and the access list of a user's profile is private from the start."""
    return True


def open_for_mapping(path: str | os.PathLike[str], flags: int) -> int:
    """Others may rename the file, but not write to it. OSError if one has it open for writing."""
    return _open(path, _GENERIC_READ, 0)


def replace_file(source: Path, destination: Path, spare_name: Path) -> None:
    """A mapped file cannot be replaced, but it can be renamed."""
    try:
        source.replace(destination)
    except PermissionError:
        if not os.access(destination, os.W_OK):
            raise
        destination.rename(spare_name)
        try:
            source.replace(destination)
        except OSError:
            spare_name.rename(destination)
            raise
        _delete_with_last_handle(spare_name)


def remove_file(path: Path, spare_name: Path) -> None:
    """A mapped file keeps its name until it is unmapped, so it first gets one that is in nobody's way."""
    _delete_with_last_handle(path.rename(spare_name))


def _delete_with_last_handle(path: Path) -> None:
    with suppress(OSError):
        os.close(_open(path, _DELETE, _DELETE_ON_CLOSE))


def _open(path: str | os.PathLike[str], access: int, flags: int) -> int:
    if sys.platform != "win32":
        raise NotImplementedError
    import msvcrt

    name, sharing = os.fspath(path), _SHARE_READ | _SHARE_DELETE
    handle = _KERNEL.CreateFileW(name, c_uint32(access), sharing, None, _OPEN_EXISTING, flags, None)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

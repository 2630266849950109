"""macOS: its cores and its allocator."""

from __future__ import annotations

import ctypes
import os

from tensorkiln.runtime.system.posix import LIBC


def usable_cores() -> int:
    """Only the performance cores of Apple Silicon, which psutil does not tell from the efficiency cores."""
    return _sysctl(b"hw.perflevel0.physicalcpu") or _sysctl(b"hw.physicalcpu") or os.cpu_count() or 1


def release_free_memory() -> None:
    LIBC.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))


def _sysctl(name: bytes) -> int:
    value = ctypes.c_int32(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = LIBC.sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if failed else value.value

"""Building kernels in worker processes, for a driver whose compiler lets one thread in at a time."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.runtime.opencl.device import open_device
from tensorkiln.runtime.opencl.discovery import DeviceInfo, vendor_of
from tensorkiln.runtime.opencl.programs import Code
from tensorkiln.runtime.process.workers import WorkerError, WorkerPool

#: A process takes as long to start as ten kernels take to build, and its driver takes some of the device's memory.
_KERNELS_FOR_A_PROCESS, _BYTES_FOR_A_PROCESS, _MOST_PROCESSES = 12, 2 << 30, 8

_pool = WorkerPool("builds OpenCL kernels", __file__, "binary_of", [*sys.path, str(Path(__file__).parents[3])])


def processes_for(device: DeviceInfo, kernels: int) -> int:
    """Zero if this process had better build them itself."""
    if vendor_of(device) != "nvidia":
        return 0
    limits = kernels // _KERNELS_FOR_A_PROCESS, device.memory_bytes // _BYTES_FOR_A_PROCESS, system.usable_cores()
    return count if (count := min(*limits, _MOST_PROCESSES)) > 1 else 0


def build_apart(device: DeviceInfo, texts: Sequence[bytes]) -> dict[bytes, bytes]:
    """Binaries by their text, if this pays. What is left out is for the caller to build, or to explain."""
    if not (processes := processes_for(device, len(texts))):
        return {}
    try:
        binaries = _pool.map(((device.id, text) for text in texts), processes)
    except (WorkerError, MemoryError):
        return {}
    finally:
        _pool.stop()
    return {text: binary for text, binary in zip(texts, binaries, strict=True) if binary}


def binary_of(device: str, text: bytes) -> bytes:
    """Runs in a worker. Empty if the kernel cannot be built."""
    programs = open_device(device).programs
    try:
        (program,), _ = programs.build([Code("kernel", text)], uses_cache=False)
    except DeviceError:
        return b""
    return program.binary()

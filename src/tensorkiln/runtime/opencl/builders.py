"""Building kernels in other processes, for a driver whose compiler lets one thread in at a time.

Run as a module, this is such a process: it reads programs' texts and writes their binaries.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.runtime.opencl.discovery import DeviceInfo, vendor_of

#: A process takes as long to start as ten kernels take to build, and its driver takes some of the device's memory.
_KERNELS_FOR_A_PROCESS, _BYTES_FOR_A_PROCESS, _MOST_PROCESSES = 12, 2 << 30, 8
_LENGTH_BYTES = 8


def processes_for(device: DeviceInfo, kernels: int) -> int:
    """Zero if this process had better build them itself."""
    if vendor_of(device) != "nvidia" or not sys.executable or getattr(sys, "frozen", False):
        return 0
    limits = kernels // _KERNELS_FOR_A_PROCESS, device.memory_bytes // _BYTES_FOR_A_PROCESS, system.usable_cores()
    return count if (count := min(*limits, _MOST_PROCESSES)) > 1 else 0


def build_apart(device: DeviceInfo, texts: Sequence[bytes]) -> dict[bytes, bytes]:
    """Binaries by their text, if this pays. What is left out is for the caller to build, or to explain."""
    if not (processes := processes_for(device, len(texts))):
        return {}
    waiting, binaries = deque(texts), {}
    command = [sys.executable, "-P", "-m", __name__, device.id]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}

    def serve() -> None:
        pipe = subprocess.PIPE
        with (
            suppress(OSError, IndexError),
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as builder,
        ):
            assert builder.stdin
            assert builder.stdout
            while True:
                _send(builder.stdin, text := waiting.popleft())
                if not (binary := _receive(builder.stdout)):
                    break
                binaries[text] = binary

    with ThreadPoolExecutor(processes, "tensorkiln-opencl") as pool:
        try:
            for future in [pool.submit(serve) for _ in range(processes)]:
                future.result()
        finally:
            waiting.clear()
    return binaries


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_LENGTH_BYTES) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    """Empty once the other side is gone."""
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    return message if len(message := pipe.read(length)) == length else b""


def _main(name: str) -> None:
    from tensorkiln.runtime.opencl.device import open_device
    from tensorkiln.runtime.opencl.programs import Code

    # A driver may print, so the binaries leave by a descriptor of their own.
    with os.fdopen(os.dup(1), "wb") as results, suppress(DeviceError):
        os.dup2(2, 1)
        programs = open_device(name).programs
        while text := _receive(sys.stdin.buffer):
            (program,), _ = programs.build([Code("kernel", text)], uses_cache=False)
            _send(results, program.binary())


if __name__ == "__main__":
    _main(sys.argv[1])

"""Bundles: several kernels to a program, which worker processes build in parallel while more are being made.

A driver spends as long on an empty program as on a small kernel or two. Its compiler may admit one thread at a time, as
NVIDIA's does, so only processes are sure to build in parallel.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from tensorkiln.runtime import system
from tensorkiln.runtime.opencl.code import ENTRY, PARAGRAPH, KernelCode
from tensorkiln.runtime.opencl.discovery import DeviceInfo
from tensorkiln.runtime.process.workers import Batch, WorkerError, WorkerPool

# The time of a build follows the length of its text. These are measured on NVIDIA's driver.
#: A bundle of this much takes ten times as long as an empty one. Larger ones would share out less evenly.
_FULL_BUNDLE = 64_000
#: A process takes as long to start as this much takes to build.
_TEXT_FOR_A_PROCESS = 250_000
#: Each process has a context, which takes some of the device's memory.
_MEMORY_FOR_A_PROCESS, _MAX_PROCESSES = 1 << 30, 12


class Bundle(list[KernelCode]):
    """The kernels of one program. Each has its `name` there."""

    @property
    def length(self) -> int:
        return sum(len(code.text) for code in self)

    @property
    def text(self) -> bytes:
        """A definition that several kernels need appears once."""
        texts = (code.text.replace(f" {ENTRY}(".encode(), f" {code.name}(".encode()) for code in self)
        return PARAGRAPH.join(dict.fromkeys(paragraph for text in texts for paragraph in text.split(PARAGRAPH)))

    def parts(self) -> list[Bundle]:
        return [Bundle([code]) for code in self]


class BundleQueue:
    """Takes kernels one at a time. Once there is enough work to pay for processes, they begin on it."""

    def __init__(self, device: DeviceInfo) -> None:
        self._device = device
        self._open, self._closed = Bundle(), list[Bundle]()
        self._length = 0
        #: One for each closed bundle that the workers have been given.
        self._batches: list[Batch] = []
        self._has_workers = False

    def add(self, code: KernelCode) -> None:
        self._length += len(code.text)
        # In older files the definitions are not set apart, so those of two kernels would collide.
        if PARAGRAPH not in code.text:
            self._close(Bundle([code]))
            return
        self._open.append(code)
        if self._open.length >= _FULL_BUNDLE:
            self._close_open()

    def flush(self) -> None:
        """No more are expected. Each process ends once its work is done, since the weights may need its memory."""
        self._close_open()
        self._retire()

    def drain(self) -> Iterator[tuple[Bundle, bytes]]:
        """Each bundle, with its binary if a worker has built it. The rest are for the caller to build, or explain."""
        self.flush()
        for number, bundle in enumerate(self._closed):
            binary = b""
            if number < len(self._batches):
                with suppress(WorkerError, MemoryError):
                    (binary,) = self._batches[number].results()
            yield bundle, binary

    def close(self) -> None:
        """Abandons what is not built yet."""
        for batch in self._batches:
            batch.close()
        if self._batches:
            self._retire()
            _pool().join()

    def _retire(self) -> None:
        if self._has_workers:
            _pool().retire(processes_for(self._device, self._length))
            self._has_workers = False

    def _close_open(self) -> None:
        if self._open:
            self._close(self._open)
            self._open = Bundle()

    def _close(self, bundle: Bundle) -> None:
        self._closed.append(bundle)
        if (processes := processes_for(self._device, self._length)) > 1:
            self._has_workers = True
            _pool().prestart(processes)
            for waiting in self._closed[len(self._batches) :]:
                self._batches.append(batch := Batch(_pool()))
                batch.submit((self._device.id, waiting.text))


def processes_for(device: DeviceInfo, length: int) -> int:
    """How many would pay for kernels with that much text."""
    affordable = device.memory_bytes // _MEMORY_FOR_A_PROCESS
    return min(length // _TEXT_FOR_A_PROCESS, affordable, system.usable_cores(), _MAX_PROCESSES)


@cache
def _pool() -> WorkerPool:
    file, folders = Path(__file__).with_name("device.py"), [*sys.path, str(Path(__file__).parents[3])]
    return WorkerPool("builds OpenCL kernels", str(file), "binary_of", folders)

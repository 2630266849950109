"""A device that is in use. All models on it share one in-order queue, so each sees what earlier calls wrote."""

from __future__ import annotations

import atexit
import ctypes
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, cast, get_args

from tensorkiln import settings, targets
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.runtime.opencl import discovery
from tensorkiln.runtime.opencl.calls import DOCTOR, pyopencl, refuse_if_inherited
from tensorkiln.runtime.opencl.memory import DeviceMemory, Queue
from tensorkiln.runtime.opencl.programs import ProgramCache
from tensorkiln.runtime.process.locks import Lock
from tensorkiln.targets.gpus import Gpu, MatrixUnit

_SIZE_LIMITS = ("buffer", "memory", "local", "items", "launch")
_UNITS = (*get_args(MatrixUnit), "none")

_opened: dict[tuple[str, str], Device] = {}
_opening = Lock()


class Device:
    def __init__(self, info: discovery.DeviceInfo, limits: dict[str, Any]) -> None:
        """`limits` make the device seem smaller than it is, as `TENSORKILN_OPENCL_LIMITS` does."""
        cl, native = pyopencl(), info.native
        self.info, self.name = info, info.id
        #: What a binary or a trial's verdict is good for.
        self.identity = f"{info.name}, {info.platform} driver {info.driver}"

        def limited(name: str, reported: int) -> int:
            return min(reported, int(limits.get(name, reported)))

        #: With no matrix unit, which is for a trial to add.
        self.gpu = Gpu(
            host=targets.baseline(targets.host()),
            vendor=discovery.vendor_of(info),
            lanes=discovery.lanes_of(info),
            local_bytes=limited("local", native.local_mem_size),
            max_items=limited("items", min(native.max_work_group_size, native.max_work_item_sizes[0])),
            has_fp64=info.has_fp64 and limits.get("fp64", True),
            has_fast_tf32=discovery.has_fast_tf32(info),
            has_dp4a=discovery.has_dp4a(info),
        )
        self.launch_limit: int | None = limits.get("launch", discovery.launch_limit(info))
        #: The trial of the matrix unit adds this to `gpu`, if the driver grants it.
        self.unreported_local_bytes = limited("local", discovery.unreported_local_bytes(info))
        self.claimed_unit = discovery.claimed_matrix_unit(info)
        #: The matrix unit that is known to work, or None. Until a trial has been held, there is no entry.
        self.verdict: list[MatrixUnit | None] = [limits["matrix"]] if "matrix" in limits else []
        try:
            self._context = cl.Context([native])
        except cl.Error as error:
            raise DeviceError(f"{info} cannot be opened: {error}.\nIt may be out of memory. {DOCTOR}") from None
        self.memory = DeviceMemory(
            self._context.int_ptr,
            page_bytes=limited("buffer", native.max_mem_alloc_size),
            capacity=limited("memory", info.memory_bytes),
            is_shared=discovery.shares_host_memory(info),
        )
        self.queue = self.memory.queue = Queue(cl.CommandQueue(self._context), self.memory, info)
        self.programs = ProgramCache(self._context.int_ptr, info, self.identity, limits.get("denormals", True))

    @cached_property
    def timed_queue(self) -> Queue:
        """For the profiler, since keeping times may slow a queue down. Its user orders it with the other by waiting."""
        cl = pyopencl()
        native = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        return Queue(native, self.memory, self.info)

    def wait(self) -> None:
        """Until all that is queued has run."""
        self.queue.finish()

    def __str__(self) -> str:
        return str(self.info)


def open_device(name: str) -> Device:
    """The one object for a device, under the limits that are set now."""
    refuse_if_inherited()
    limits = settings.opencl_limits()
    with _opening:
        if (name, limits) not in _opened:
            info = discovery.named(name)
            _opened[name, limits] = _opened.get((info.id, limits)) or Device(info, _parsed(limits))
            _opened[info.id, limits] = _opened[name, limits]
        return _opened[name, limits]


def binary_of(device: str, text: bytes) -> bytes:
    """Runs in a worker process of a `BundleQueue`. Empty if the text cannot be built."""
    try:
        return open_device(device).programs.from_source(text, "bundle").binary()
    except DeviceError:
        return b""


def _parsed(text: str) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    for part in filter(None, re.split(r"\s*,\s*", text)):
        name, _, value = part.partition("=")
        if name in _SIZE_LIMITS and (size := settings.parse_size(value)):
            limits[name] = size
        elif name in ("fp64", "denormals") and value == "0":
            limits[name] = False
        elif name == "matrix" and value in _UNITS:
            limits[name] = None if value == "none" else cast(MatrixUnit, value)
        else:
            raise DeviceError(
                f"{settings.OPENCL_LIMITS_VARIABLE} has {part!r}, which is no limit. "
                "Give any of these, with commas: buffer=256MiB, memory=2GB, local=32KiB, items=64, launch=1G, fp64=0, "
                "denormals=0, matrix=none."
            )
    return limits


@atexit.register
def _wait_for_all() -> None:
    """A driver that is still at work may crash as its library is unloaded."""
    for device in _opened.values():
        with suppress(DeviceError):
            device.wait()


def _abandon() -> None:
    """In a forked child. Releasing a queue there, as Python would on its way out, can crash the driver."""
    for device in _opened.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


system.around_fork(in_child=_abandon)

"""`torch.ocl`, with the functions that `torch.xpu` has. Until one needs the device, OpenCL is not loaded."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.process.locks import Lock
from tensorkiln.torch.eager import backlog
from tensorkiln.torch.eager.device import ocl_device
from tensorkiln.torch.eager.programs import release_workspaces
from tensorkiln.torch_internals import privateuse1
from tensorkiln.torch_internals.privateuse1 import NAME

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.memory import DeviceMemory

_starting = Lock()


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform_name: str
    vendor: str
    driver_version: str
    type: str
    total_memory: int
    max_compute_units: int
    max_work_group_size: int
    local_mem_size: int
    has_fp64: bool
    #: Both are storage types, which every device has.
    has_fp16: bool = True
    has_bfloat16_conversions: bool = True


def synchronize(device: object = None) -> None:
    """Waits until all queued operators have run."""
    _check(device)
    backlog.drain()
    ocl_device().wait()


class Event:
    """The queue keeps no times, so an event that is timed waits for the device as it is recorded."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        if self._is_timed:
            synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        """Later work follows the event anyway."""

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if self._seconds is None:
            synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be made with enable_timing=True, and recorded.")
        return (end_event._seconds - self._seconds) * 1e3


class Stream(torch.Stream):
    """All streams are the device's one in-order queue, which satisfies any order that a program asks for."""

    def __new__(cls, device: object = None, priority: int = 0) -> Stream:
        _check(device)
        # PyTorch asks the device for a stream, and this may be its first use.
        torch.empty(0, device=NAME)
        return super().__new__(cls, privateuse1.device())

    def __init__(self, device: object = None, priority: int = 0) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        (event := event or Event()).record(self)
        return event

    def query(self) -> bool:
        synchronize()
        return True

    def synchronize(self) -> None:
        synchronize()


class Backend(ModuleType):
    Event, Stream = Event, Stream
    synchronize = staticmethod(synchronize)
    #: The device's random numbers follow the CPU's generator, so a seed gives the CPU's numbers.
    default_generators = (torch.default_generator,)

    #: Whether PyTorch's own code is told of the device before its first use.
    is_accelerator = False
    _is_started = False

    def is_available(self) -> bool:
        return bool(self._count())

    def device_count(self) -> int:
        return self._count()

    def init(self) -> None:
        torch.empty(0, device=NAME)

    def is_initialized(self) -> bool:
        return self._is_started

    def current_device(self) -> int:
        return 0

    def set_device(self, device: object) -> None:
        _check(device)

    def device(self, device: object) -> AbstractContextManager[None]:
        _check(device)
        return nullcontext()

    def device_of(self, tensor: object) -> AbstractContextManager[None]:
        return nullcontext()

    def get_device_name(self, device: object = None) -> str:
        return self.get_device_properties(device).name

    def get_device_capability(self, device: object = None) -> dict[str, Any]:
        return dict(vars(self.get_device_properties(device)))

    def get_device_properties(self, device: object = None) -> DeviceProperties:
        _check(device)
        info, gpu = ocl_device().info, ocl_device().gpu
        described = info.name, info.platform, info.native.vendor, info.driver, info.kind, ocl_device().memory.capacity
        return DeviceProperties(*described, info.native.max_compute_units, gpu.max_items, gpu.local_bytes, gpu.has_fp64)

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return including_emulation or ocl_device().claimed_unit is not None

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def current_stream(self, device: object = None) -> Any:
        self.init()
        return Stream(device)

    def set_stream(self, stream: object) -> None:
        pass

    def stream(self, stream: object) -> AbstractContextManager[None]:
        return nullcontext()

    def is_current_stream_capturing(self) -> bool:
        return False

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(int(seed))

    def seed(self) -> None:
        torch.default_generator.seed()

    manual_seed_all, seed_all = manual_seed, seed

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device: object = None) -> None:
        torch.set_rng_state(new_state)

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [torch.get_rng_state()]

    def set_rng_state_all(self, new_states: Iterable[torch.Tensor]) -> None:
        for state in new_states:
            torch.set_rng_state(state)

    def empty_cache(self) -> None:
        """Gives the driver back the operators' workspaces, and the memory of tensors that are gone."""
        if self._is_started:
            synchronize()
            release_workspaces()
            ocl_device().memory.trim()

    def memory_allocated(self, device: object = None) -> int:
        memory = _memory(device)
        return memory.used - memory.idle_bytes

    def memory_reserved(self, device: object = None) -> int:
        return _memory(device).used

    def max_memory_reserved(self, device: object = None) -> int:
        return _memory(device).peak

    #: A tensor takes idle memory and gives it back without being counted, so this is an upper bound.
    max_memory_allocated = max_memory_reserved

    def reset_peak_memory_stats(self, device: object = None) -> None:
        """Idle memory goes first, or it would count towards the next peak."""
        (memory := _memory(device)).trim()
        memory.peak = memory.used

    def reset_accumulated_memory_stats(self, device: object = None) -> None:
        _check(device)

    def memory_stats(self, device: object = None) -> dict[str, int]:
        return {
            "allocated_bytes.all.current": self.memory_allocated(device),
            "allocated_bytes.all.peak": self.max_memory_allocated(device),
            "reserved_bytes.all.current": self.memory_reserved(device),
            "reserved_bytes.all.peak": self.max_memory_reserved(device),
        }

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        """The bytes that are free, and all. OpenCL does not tell what other processes hold."""
        memory = _memory(device)
        return memory.capacity - memory.used, memory.capacity

    def _count(self) -> int:
        """PyTorch's own code asks in any program that traces, which is no reason to load OpenCL's drivers."""
        from tensorkiln.runtime.opencl.discovery import all_devices

        is_pytorch = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")
        return int(self._is_started if is_pytorch and not self.is_accelerator else bool(all_devices()))

    def _is_in_bad_fork(self) -> bool:
        return False

    def _lazy_init(self) -> None:
        from tensorkiln.torch.eager import kernels

        with _starting:
            if not self._is_started:
                privateuse1.check_interface()
                kernels.start()
                self._is_started = True


def _memory(device: object) -> DeviceMemory:
    _check(device)
    backlog.drain()
    return ocl_device().memory


def _check(device: Any) -> None:
    """A negative index leaves the choice as it is."""
    if device is None or (isinstance(device, int) and device <= 0):
        return
    named = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if named.type != NAME or named.index:
        raise DeviceError(f"torch.{NAME} has only the device '{NAME}:0', but got '{named}'.")

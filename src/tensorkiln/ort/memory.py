"""Devices, kinds of memory and allocators, as programs name them. A session's values are in the host's memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from tensorkiln.ort.environment import PROVIDER
from tensorkiln.ort.values import check_device_type


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


@dataclass(frozen=True)
class OrtDevice:
    _number: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_device_type(ort_device_name)
        return OrtDevice(device_id)

    def device_id(self) -> int:
        return self._number

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType.CPU

    def device_vendor_id(self) -> int:
        return 0

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT

    device_mem_type = OrtDeviceMemoryType.DEFAULT
    device_vendor_id = 0


class OrtArenaCfg:
    """Keeps its settings. A compiled model plans its own arena."""

    _SETTINGS = ("max_mem", "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk")

    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        match settings:
            case [Mapping() as by_name]:
                vars(self).update(by_name)
            case _:
                vars(self).update(zip(self._SETTINGS, settings, strict=True))


class OrtHardwareDevice:
    type = OrtHardwareDeviceType.CPU
    vendor, vendor_id, device_id = "", 0, 0
    metadata: Mapping[str, str] = {}


class OrtEpDevice:
    """The one pair of a provider and a device."""

    ep_name, ep_vendor = PROVIDER, "Tensorkiln"
    device = OrtHardwareDevice()
    ep_metadata: Mapping[str, str] = {}
    ep_options: Mapping[str, str] = {}

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo:
        return OrtMemoryInfo()


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice()]

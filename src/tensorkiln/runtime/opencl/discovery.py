"""Finding the devices of every OpenCL platform, and choosing one by name."""

from __future__ import annotations

import ctypes
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.opencl import installation
from tensorkiln.runtime.opencl.calls import DOCTOR, calls, pyopencl
from tensorkiln.targets.gpus import MatrixUnit, Vendor

_VENDORS = {maker.pci_id: vendor for vendor, maker in installation.MAKERS.items()}
#: The fp32 lanes of what each vendor calls a compute unit. For Intel that is one vector engine.
_LANES: dict[Vendor, int] = {"nvidia": 128, "amd": 128, "intel": 8, "other": 32}
_CPU_LANES = 8
#: A launch's time at the device's peak rate. Windows allows 2 s, which leaves room for a kernel at 1 % of that rate.
_LAUNCH_SECONDS = 0.01
#: Some drivers report no clock.
_LOWEST_MHZ = 300
_OLDEST = (1, 2)
_SUB_GROUP_SIZES_INTEL = 0x4108
_NEW_POCL = f"Install a newer PoCL: {installation.RECENT_POCL}. The device 'cpu' needs none, and is faster."


@dataclass(frozen=True)
class DeviceInfo:
    """An OpenCL device, as `kiln.devices` lists it.

    Attributes:
        id: What to give as `device=`, such as "opencl:0".
        name: What the driver calls it.
        kind: "gpu", "accelerator" or "cpu".
        platform: The name of its OpenCL platform.
        driver: The driver's version.
        memory_bytes: The size of its memory.
        has_fp64: Whether it can run models that compute in float64.
    """

    id: str
    name: str
    kind: str
    platform: str
    driver: str
    memory_bytes: int
    has_fp64: bool
    #: PyOpenCL's object, for the rest of Tensorkiln.
    native: Any = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.id} ({self.name})"


@cache
def all_devices() -> tuple[DeviceInfo, ...]:
    """In the loader's order. A platform whose driver fails hides no other's devices."""
    cl = pyopencl()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return ()
    found: list[DeviceInfo] = []
    for platform in platforms:
        try:
            found += [_described(len(found) + n, platform, each) for n, each in enumerate(platform.get_devices())]
        except cl.Error:
            continue
    return tuple(found)


def named(name: str) -> DeviceInfo:
    """The device "opencl:N", or for "opencl" the best."""
    match = re.fullmatch(r"opencl(?::([0-9]+))?", name)
    if match is None:
        raise DeviceError(f"there is no device {name!r}. Give 'opencl', or 'opencl:N' as `kiln.devices()` numbers it.")
    devices = all_devices()
    if not devices:
        raise DeviceError(
            f"OpenCL finds no device on this machine.\n{_first_problem() or installation.driver_advice()} {DOCTOR}"
        )
    if match[1] is not None and int(match[1]) >= len(devices):
        raise DeviceError(f"there is no device {name!r}. Choose one of these: {', '.join(map(str, devices))}.")
    chosen = best(devices) if match[1] is None else devices[int(match[1])]
    if reason := obstacle(chosen):
        raise DeviceError(f"{chosen} cannot be used, since {reason[0]}.\n{reason[1]}")
    if match[1] is None and chosen.kind == "cpu" and installation.gpus_present():
        message = f"The device 'opencl' is {chosen}, a CPU, since OpenCL lists no GPU that works."
        warnings.warn(f"{message} {_first_problem() or DOCTOR}", RuntimeWarning, stacklevel=2)
    return chosen


def best(devices: Sequence[DeviceInfo]) -> DeviceInfo:
    return max(devices, key=_preference)


def obstacle(device: DeviceInfo) -> tuple[str, str] | None:
    """Why it can run no model, and the remedy."""
    native, update = device.native, "Update its driver, or choose another device."
    if re.search(r"PoCL.*x86_64.*-generic$", native.version, re.IGNORECASE):
        return (
            f"PoCL {device.driver} was built with an LLVM that does not know this CPU, and can build no kernel",
            _NEW_POCL,
        )
    version = re.search(r"(\d+)\.(\d+)", native.opencl_c_version)
    if version and tuple(map(int, version.groups())) < _OLDEST:
        return f"it has {native.opencl_c_version.strip()}, and kernels need 1.2", update
    if not native.available:
        return "its driver says that it is not available", update
    return None if native.endian_little else ("it is big-endian", "Choose another device.")


def vendor_of(device: DeviceInfo) -> Vendor:
    return _VENDORS.get(device.native.vendor_id, "other") if device.kind == "gpu" else "other"


def lanes_of(device: DeviceInfo) -> int:
    each = _CPU_LANES if device.kind == "cpu" else _LANES[vendor_of(device)]
    return int(device.native.max_compute_units) * each


def shares_host_memory(device: DeviceInfo) -> bool:
    try:
        return bool(device.native.host_unified_memory)
    except pyopencl().Error:
        return False


def claimed_matrix_unit(device: DeviceInfo) -> MatrixUnit | None:
    """What the driver's own account suggests. Only a trial shows whether it works."""
    if _compute_capability(device) >= (8, 0):
        return "mma"
    if "cl_intel_subgroup_matrix_multiply_accumulate" in device.native.extensions.split():
        return "dpas8" if _smallest_sub_group(device.native) == 8 else "dpas16"
    # AMD's own drivers name a GPU by its instruction set. Mesa's does not, and its compiler has no such built-ins.
    if found := re.match(r"gfx(11[0-5]|120)[0-9a-f]\b", device.name):
        return "wmma12" if found[1] == "120" else "wmma11"
    return None


def has_fast_tf32(device: DeviceInfo) -> bool:
    """By NVIDIA's data sheets, the A100, H100 and B200 have at least 7 times their fp32 rate in TF32.

    GeForce and workstation chips have at most twice, and so has the H20, which is a Hopper.
    """
    capability = _compute_capability(device)
    return (capability == (8, 0) or capability[0] in (9, 10)) and not re.search(r"\bH20\b", device.name)


def unreported_local_bytes(device: DeviceInfo) -> int:
    """What a work-group may get although the driver reports less. Only a trial shows whether it does.

    NVIDIA's reports 48 KiB for every GPU. This is half of what a core of an H100 or a B200 has.
    """
    return 113 << 10 if _compute_capability(device)[0] in (9, 10) else 0


def launch_limit(device: DeviceInfo) -> int | None:
    """How many operations one launch may have. None if no watchdog resets the device when a launch takes too long."""
    if device.kind == "cpu" or (_compute_capability(device)[0] and not device.native.kernel_exec_timeout_nv):
        return None
    hertz = max(device.native.max_clock_frequency, _LOWEST_MHZ) * 10**6
    return int(2 * lanes_of(device) * hertz * _LAUNCH_SECONDS)


def has_dp4a(device: DeviceInfo) -> bool:
    return _compute_capability(device) >= (6, 1)


def _compute_capability(device: DeviceInfo) -> tuple[int, int]:
    """NVIDIA's version of the hardware. It is zero for other makers."""
    native = device.native
    with suppress(pyopencl().Error):
        if "cl_nv_device_attribute_query" in native.extensions.split():
            return native.compute_capability_major_nv, native.compute_capability_minor_nv
    return 0, 0


def _first_problem() -> str | None:
    for _, facts, remedy in installation.problems(()):
        return f"{facts[0].upper()}{facts[1:]}. {remedy}"
    return None


def _smallest_sub_group(native: Any) -> int:
    sizes = (ctypes.c_size_t * 16)()
    calls().GetDeviceInfo(native.int_ptr, _SUB_GROUP_SIZES_INTEL, ctypes.sizeof(sizes), sizes, None)
    return min(filter(None, sizes), default=0)


def _preference(device: DeviceInfo) -> tuple[bool, bool, bool, int]:
    speed = lanes_of(device) * device.native.max_clock_frequency
    return not obstacle(device), device.kind != "cpu", not shares_host_memory(device), speed


def _described(number: int, platform: Any, native: Any) -> DeviceInfo:
    types, name = pyopencl().device_type, native.name.strip()
    # Some software renderers call themselves GPUs.
    is_cpu = native.type & types.CPU or re.search("llvmpipe|swiftshader|basic render", name, re.IGNORECASE)
    return DeviceInfo(
        id=f"opencl:{number}",
        name=name,
        kind="cpu" if is_cpu else "gpu" if native.type & types.GPU else "accelerator",
        platform=platform.name.strip(),
        driver=native.driver_version.strip(),
        memory_bytes=native.global_mem_size,
        has_fp64="cl_khr_fp64" in native.extensions.split(),
        native=native,
    )

"""Reaching OpenCL, and putting its errors into words.

PyOpenCL brings the loader, and finds and describes devices. What happens for each kernel or tensor goes straight to
the loader's C functions, as it does from compiled code: their wrappers cost more than a launch.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.runtime.addresses import function_address

DOCTOR = "`kiln doctor` looks for the cause."
#: Windows' cmd.exe takes only double quotes.
INSTALL_PYOPENCL = 'pip install "tensorkiln[opencl]"'

_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "z": ctypes.c_size_t, "u": ctypes.c_uint32, "f": ctypes.c_uint64}
#: Each parameter is a pointer, a size, an unsigned integer or flags.
_PARAMETERS = {
    "BuildProgram": "pupppp",
    "CreateBuffer": "pfzpp",
    "CreateKernel": "ppp",
    "CreateProgramWithBinary": "puppppp",
    "CreateProgramWithSource": "puppp",
    "EnqueueCopyBuffer": "pppzzzupp",
    "EnqueueCopyBufferRect": "ppppppzzzzupp",
    "EnqueueFillBuffer": "pppzzzupp",
    "EnqueueMigrateMemObjects": "pupfupp",
    "EnqueueNDRangeKernel": "ppupppupp",
    "EnqueueReadBuffer": "ppuzzpupp",
    "EnqueueWriteBuffer": "ppuzzpupp",
    "Finish": "p",
    "Flush": "p",
    "GetDeviceInfo": "puzpp",
    "GetEventProfilingInfo": "puzpp",
    "GetKernelWorkGroupInfo": "ppuzpp",
    "GetProgramBuildInfo": "ppuzpp",
    "GetProgramInfo": "puzpp",
    "ReleaseEvent": "p",
    "ReleaseKernel": "p",
    "ReleaseMemObject": "p",
    "ReleaseProgram": "p",
    "SetKernelArg": "puzp",
}

#: CL_MEM_OBJECT_ALLOCATION_FAILURE and CL_OUT_OF_HOST_MEMORY.
NO_MEMORY = (-4, -6)
OUT_OF_RESOURCES = -5
_TOO_MANY_ITEMS = (-54, -55)

_is_in_use = _is_inherited = False


def pyopencl() -> Any:
    global _is_in_use
    refuse_if_inherited()
    try:
        module = importlib.import_module("pyopencl")
    except (ImportError, OSError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "pyopencl"
        cause = "is not installed" if is_absent else f"cannot be loaded ({error})"
        raise DeviceError(f"OpenCL needs PyOpenCL, which {cause}.\nInstall it with `{INSTALL_PYOPENCL}`.") from None
    _is_in_use = True
    return module


def is_inherited() -> bool:
    """Whether a parent process had started the drivers, whose threads a `fork` leaves behind."""
    return _is_inherited


def refuse_if_inherited() -> None:
    if _is_inherited:
        raise DeviceError(
            "OpenCL was in use before this process was forked, and no driver works after a fork.\n"
            "Start processes with multiprocessing's 'spawn' method, or use the device only after the fork."
        )


def loader() -> ctypes.CDLL:
    """The OpenCL loader that PyOpenCL is linked with. Another would not know the drivers that this one has started."""
    extension = Path(pyopencl()._cl.__file__)
    if sys.platform != "win32":
        return ctypes.CDLL(str(extension))  # A look-up goes on to the libraries that it is linked with.
    # A wheel bundles a loader under a name of its own. Any other build has loaded OpenCL.dll by now.
    return ctypes.CDLL(str(next(extension.parents[1].glob("pyopencl.libs/opencl*.dll"), "OpenCL.dll")))


class Calls:
    """OpenCL's functions, without the `cl` in front. Each releases the GIL."""

    def __init__(self) -> None:
        library = loader()
        for name, parameters in _PARAMETERS.items():
            function = library[f"cl{name}"]
            function.argtypes = [_TYPES[letter] for letter in parameters]
            function.restype = ctypes.c_void_p if name.startswith("Create") else ctypes.c_int32
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Any:
        refuse_if_inherited()
        raise AttributeError(name)

    def address(self, name: str) -> int:
        return function_address(getattr(self, name))

    def create(self, name: str, *arguments: object) -> tuple[int, int]:
        """The new object, and the status."""
        status = ctypes.c_int32()
        handle = getattr(self, f"Create{name}")(*arguments, ctypes.byref(status))
        return handle or 0, status.value

    def release(self, kind: str, handle: int) -> None:
        if release := self.__dict__.get(f"Release{kind}"):
            release(handle)


@cache
def calls() -> Calls:
    return Calls()


def status_name(status: int) -> str:
    with suppress(ValueError):
        return f"CL_{pyopencl().status_code.to_string(status)}"
    return f"error {status}"


def failure(device: object, action: str, status: int) -> DeviceError:
    if status in NO_MEMORY:
        remedy = "It has too little memory left. Stop other work on it, use precision='fp16', or give smaller inputs."
    elif status in _TOO_MANY_ITEMS:
        remedy = "It takes smaller work-groups than it reports. Set TENSORKILN_OPENCL_LIMITS=items=64."
    else:
        remedy = (
            "It may have run out of memory, or have been reset in this or an earlier kernel. "
            f"Start the program again, with smaller inputs if it recurs. {DOCTOR}"
        )
    return DeviceError(f"{device} could not {action}: {status_name(status)}.\n{remedy}")


def _disown() -> None:
    global _is_inherited
    _is_inherited = _is_in_use
    if calls.cache_info().currsize:
        vars(calls()).clear()


system.around_fork(in_child=_disown)

"""The real PyOpenCL, with the PoCL of `pyopencl[pocl]` made to work on a CPU that is newer than it is.

That PoCL's LLVM calls such a CPU "generic", which its own Clang then refuses, and it has no setting for another name.
So this writes one into its private record of the device, in the one build whose record is known.

It takes effect wherever this folder comes before PyOpenCL on the path. That reaches subprocesses and worker processes
too, and costs nothing in those that use no device. With HIDE_POCL set, it leaves that PoCL out, so that tests get
another driver.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
UNKNOWN = "x86_64-unknown-linux-gnu-generic"
#: The word of the record that points to the CPU's name.
CPU_WORD = 80
#: It picks its library of built-ins by the CPU's features, and the name must have the same.
NAMES = {"avx512f": "skylake-avx512", "avx2": "haswell"}


def import_real():
    folders = [folder for folder in sys.path if not Path(folder, "pyopencl.py").exists()]
    if (spec := PathFinder.find_spec("pyopencl", folders)) is None:
        raise ModuleNotFoundError("No module named 'pyopencl'", name="pyopencl")
    sys.modules["pyopencl"] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def name_cpu(device):
    word = ctypes.c_char_p.from_address(device.int_ptr + CPU_WORD * ctypes.sizeof(ctypes.c_void_p))
    features = Path("/proc/cpuinfo").read_text().split()
    name = next((name for feature, name in NAMES.items() if feature in features), None)
    if name and word.value == b"generic":
        # The driver may free it.
        duplicate = ctypes.CDLL(None).strdup
        duplicate.restype = ctypes.c_void_p
        word.value = duplicate(name.encode())
        named[device.int_ptr] = name


def get_devices(platform, *positional, **keywords):
    devices = real_get_devices(platform, *positional, **keywords)
    for device in devices:
        if platform.version == BUILD and device.version.endswith(UNKNOWN):
            name_cpu(device)
    return devices


def version(device):
    """The driver's own text still says "generic", for which Tensorkiln would refuse the device."""
    return device.get_info(cl.device_info.VERSION).replace("generic", named.get(device.int_ptr, "generic"))


cl, named = import_real(), {}
if "HIDE_POCL" in os.environ:
    del os.environ["PYOPENCL_HOME"]  # Where PyOpenCL's loader looks for the PoCL beside it.
real_get_devices = cl.Platform.get_devices
cl.Platform.get_devices, cl.Device.version = get_devices, property(version)

"""Making the PoCL of `pyopencl[pocl]` work on a CPU that is newer than it is.

Its LLVM calls such a CPU "generic", which its own Clang then refuses, and it has no setting for another name. So we
write one into its record of the device. That is done only to the one build whose record we know.
"""

from __future__ import annotations

import ctypes
from typing import Any

from tensorkiln import targets

_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_UNKNOWN = "x86_64-unknown-linux-gnu-generic"
#: The word of the record that points to the CPU's name.
_CPU_WORD = 80
#: It picks its library of built-ins by the CPU's features, and the name must have the same.
_NAMES = {"+avx512f": b"skylake-avx512", "+avx2": b"haswell"}

#: Their version still ends in "generic".
mended: list[Any] = []


def mend(platform: Any, device: Any) -> None:
    if platform.version != _BUILD or not device.version.endswith(_UNKNOWN):
        return
    word = ctypes.c_char_p.from_address(device.int_ptr + _CPU_WORD * ctypes.sizeof(ctypes.c_void_p))
    name = next((name for feature, name in _NAMES.items() if feature in targets.host().features), None)
    if name and word.value == b"generic":
        # The driver may free it.
        duplicate = ctypes.CDLL(None).strdup
        duplicate.restype = ctypes.c_void_p
        word.value = duplicate(name)
        mended.append(device)

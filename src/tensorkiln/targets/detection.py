"""CPU feature detection: which targets this machine can run."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Iterable
from functools import cache

from tensorkiln.errors import DeviceError
from tensorkiln.targets.catalogue import Target, named, names, preference
from tensorkiln.targets.features import FEATURES, Hwcap

_ARCHITECTURES = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {"win32": "windows", "darwin": "macos"}


@cache
def host() -> Target:
    """The fastest target that this machine can run."""
    best = best_runnable(map(named, names()))
    if best is None:
        raise DeviceError(
            f"Tensorkiln has no target for this machine ({_architecture()}, {_system()}).\n"
            "It runs on x86-64 and AArch64, under Linux, Windows and macOS."
        )
    return best


def best_runnable(candidates: Iterable[Target]) -> Target | None:
    return max(filter(can_run, candidates), key=preference, default=None)


def can_run(target: Target) -> bool:
    return not missing(target)


def missing(target: Target) -> tuple[str, ...]:
    """What `target` needs and this machine lacks, in words for an error message."""
    if target.architecture != _architecture():
        return (f"an {target.architecture} CPU",)
    if target.system != _system():
        return (target.system,)
    return tuple(feature[1:] for feature in target.features if feature[1:] not in _cpu_features())


def _architecture() -> str:
    """Of this process. Windows would name the Arm machine on which it emulates an x86-64 Python."""
    if sys.platform == "win32":
        import sysconfig

        machine = sysconfig.get_platform().removeprefix("win-")
    else:
        machine = platform.machine().lower()
    return _ARCHITECTURES.get(machine, machine) if sys.maxsize > 2**32 else f"32-bit {machine}"


def _system() -> str:
    return _SYSTEMS.get(sys.platform, sys.platform)


@cache
def _cpu_features() -> frozenset[str]:
    """Never from /proc/cpuinfo, which under an emulator describes the machine beneath."""
    if _architecture() != "x86-64":
        tests = ((name, feature.test) for name, feature in FEATURES.items())
        return frozenset(["neon", *(name for name, test in tests if isinstance(test, Hwcap) and _arm_has(test))])
    import llvmlite.binding as llvm

    features = {"sse2", *(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)}
    tiles = {name for name in FEATURES if name.startswith("amx-")}
    if tiles <= features:
        from tensorkiln.targets import amx

        if amx.is_granted() and amx.passes_trial():
            return frozenset(features)
    return frozenset(features - tiles)


def _arm_has(test: Hwcap) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(test.windows))
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        answer = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(answer))
        libc.sysctlbyname(test.macos.encode(), ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(answer)
    return bool(libc.getauxval(ctypes.c_ulong(test.entry)) >> test.bit & 1)

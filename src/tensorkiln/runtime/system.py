"""All that the runtime does differently on Linux, Windows and macOS. Only the Linux branches have been run."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

#: The first version of cgroups spells "no limit" as a number above this.
_NO_LIMIT = 1 << 62


def usable_cores() -> int:
    """How many threads can compute at once: physical cores, within the affinity mask and the cgroup's quota."""
    if sys.platform == "linux":
        cores = physical_cores_among(os.sched_getaffinity(0))
        quota = cgroup_quota()
        return cores if quota is None else min(cores, math.ceil(quota))
    if sys.platform == "darwin":
        # The first counts only the performance cores of Apple's own CPUs.
        cores = _sysctl(b"hw.perflevel0.physicalcpu") or _sysctl(b"hw.physicalcpu")
    elif sys.platform == "win32":
        cores = _windows_physical_cores()
    return cores or os.cpu_count() or 1


def physical_cores_among(processors: set[int], root: Path = Path("/")) -> int:
    """How many cores Linux's logical `processors` lie on. Hyper-threads share their core's vector units."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / topology.format(processor)) or str(processor) for processor in processors})


def cgroup_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time that Linux allows this process: the least quota of its cgroup and those above."""
    quotas = []
    for folder in _cgroup_folders(root, "cpu"):
        version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        quota, _, period = (_read(folder / "cpu.max") or " ".join(version_1)).partition(" ")
        if quota.isdigit() and period.isdigit() and int(quota) and int(period):
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_bytes(root: Path = Path("/")) -> tuple[int, int]:
    """How much memory this process may have, and how much of that is not taken. Zeros where that is not known."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own length.
        ctypes.CDLL("kernel32").GlobalMemoryStatusEx(status)
        return int(status[1]), int(status[2])
    if sys.platform == "darwin":
        total = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        return total, total * _sysctl(b"kern.memorystatus_level") // 100
    sizes, groups = _numbers_in(root / "proc/meminfo"), list(_memory_groups(root))
    total = min([1024 * sizes.get("MemTotal:", 0), *(limit for limit, _ in groups)])
    return total, min(total, 1024 * sizes.get("MemAvailable:", total), *(spare for _, spare in groups))


def spare_bytes(root: Path = Path("/")) -> int | None:
    """How much more this process can touch, swap included, before Linux ends one. None on other systems."""
    total, available = memory_bytes(root) if sys.platform == "linux" else (0, 0)
    if not total:
        return None
    swaps = [1024 * _numbers_in(root / "proc/meminfo").get("SwapFree:", 0)]
    for folder in _cgroup_folders(root, "memory") if swaps[0] else ():
        swaps.append(_left(folder, "memory.swap.max", "memory.swap.current"))
        # The first version of cgroups limits the sum of memory and swap.
        both = _left(folder, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
        memory = _left(folder, "memory.limit_in_bytes", "memory.usage_in_bytes")
        swaps.append(both - memory if both < sys.maxsize else both)
    return available + max(min(swaps), 0)


def untouched_bytes(address: int, nbytes: int) -> int:
    """How much of that memory Linux has yet to find pages for."""
    start = address - address % mmap.PAGESIZE
    length = address + nbytes - start
    pages = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    failed = _c_libraries()[0].mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), pages)
    return 0 if failed else pages.raw.count(0) * mmap.PAGESIZE


def _memory_groups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each cgroup that has one, and what is left of it. Cached files count as free: they give way."""
    for folder in _cgroup_folders(root, "memory"):
        for limit, usage, prefix in (("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")):
            if (text := _read(folder / f"memory.{limit}")).isdigit() and int(text) < _NO_LIMIT:
                counts = _numbers_in(folder / "memory.stat")
                files = counts.get(f"{prefix}active_file", 0) + counts.get(f"{prefix}inactive_file", 0)
                yield int(text), max(_left(folder, f"memory.{limit}", f"memory.{usage}") + files, 0)


def _left(folder: Path, limit: str, usage: str) -> int:
    most, used = _read(folder / limit), _read(folder / usage)
    return int(most) - int(used or 0) if most.isdigit() else sys.maxsize


def _numbers_in(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\S+) +(\d+)", _read(path), re.MULTILINE)}


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/", f"1:{controller}:/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container may see its own group mounted at the top, and yet be told the host's name for it.
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            below = Path(group.lstrip("/"))
            yield from (mount / part for part in (below, *below.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _sysctl(name: bytes) -> int:
    value = ctypes.c_int32(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = _c_libraries()[0].sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if failed else value.value


def _windows_physical_cores() -> int:
    """Counts the records, each of which gives its own length, that Windows keeps for the relation "same core"."""
    query = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx
    length = ctypes.c_uint32(0)
    query(0, None, ctypes.byref(length))
    records = ctypes.create_string_buffer(length.value)
    if not query(0, records, ctypes.byref(length)):
        return 0
    cores = offset = 0
    while offset < length.value:
        cores += 1
        offset += int.from_bytes(records.raw[offset + 4 : offset + 8], "little")
    return cores


@cache
def _c_libraries() -> tuple[ctypes.CDLL, ...]:
    if sys.platform == "win32":
        return tuple(ctypes.CDLL(name) for name in ("ucrtbase", "ntdll", "kernel32"))
    return (ctypes.CDLL(None),)


def c_symbol(name: str) -> int | None:
    """The address of a function of the system's C library."""
    for library in _c_libraries():
        with suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    return None


def resident_bytes() -> int:
    """The memory that this process holds, mapped files included."""
    if sys.platform == "win32":
        counters = (ctypes.c_uint64 * 9)()  # PROCESS_MEMORY_COUNTERS, whose third word is the working set.
        this_process = ctypes.c_void_p(-1)
        ctypes.CDLL("kernel32").K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return int(counters[2])
    if sys.platform == "darwin":
        task = (ctypes.c_uint64 * 12)()  # proc_taskinfo (flavour 4), whose second word is the resident size.
        _c_libraries()[0].proc_pidinfo(os.getpid(), 4, ctypes.c_uint64(0), task, ctypes.sizeof(task))
        return int(task[1])
    return int((_read(Path("/proc/self/statm")) or "0 0").split()[1]) * mmap.PAGESIZE


def release_free_memory() -> None:
    """Hands back to the system the pages that the C allocator holds and no longer uses."""
    library = _c_libraries()[0]
    if sys.platform == "darwin":
        library.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    elif sys.platform == "win32":
        library._heapmin()
    elif hasattr(library, "malloc_trim"):  # musl has none.
        library.malloc_trim(ctypes.c_size_t(0))


def unload_file_pages(memory: mmap.mmap, start: int, length: int) -> None:
    """Stops pages of a mapped file from counting as this process's memory. They come back when they are read."""
    if sys.platform != "win32":
        with suppress(OSError):  # Refused in a process that has locked its memory.
            memory.madvise(mmap.MADV_DONTNEED, start, length)


def unload_library_pages(name: str) -> None:
    """The same for the code and constants of a shared library, where the system says which pages those are."""
    if sys.platform != "linux":
        return
    unchanged = rf"^(\w+)-(\w+) r-[x-]p .*/{re.escape(name)}\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
    for start, end in re.findall(unchanged, _read(Path("/proc/self/smaps")), re.MULTILINE):
        length = ctypes.c_size_t(int(end, 16) - int(start, 16))
        _c_libraries()[0].madvise(ctypes.c_void_p(int(start, 16)), length, mmap.MADV_DONTNEED)


def around_fork(
    *,
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
    in_child: Callable[[], object] = lambda: None,
) -> None:
    """Has these called at every `fork`, where there is such a thing."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can change a file or a folder."""
    if sys.platform == "win32":
        # Mode bits mean nothing there, and the access list of a user's profile is private from the start.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def replace_file(source: Path, destination: Path) -> None:
    """Gives `source` the name `destination` in one step. Whoever has the old file mapped keeps the old contents."""
    if sys.platform == "win32" and destination.exists():
        # Windows neither replaces nor deletes a mapped file, but it may let one be moved aside.
        try:
            source.replace(destination)
        except PermissionError:
            aside = destination.replace(source.with_suffix(".old"))
            source.replace(destination)
            with suppress(OSError):
                aside.unlink()
        return
    source.replace(destination)

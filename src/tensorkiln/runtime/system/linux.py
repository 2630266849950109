"""Linux: cores and memory, within the limits of the affinity mask and the cgroups.

psutil knows nothing of cgroups, and importing it would add 3 % to a warm start, so this reads /proc and /sys.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.runtime.system.posix import LIBC

#: The first version of cgroups spells "no limit" as a number above this.
_NO_LIMIT = 1 << 62


def usable_cores() -> int:
    """How many threads can compute at once: physical cores, within the affinity mask and the cgroup's quota."""
    cores = physical_cores_among(os.sched_getaffinity(0))
    quota = cgroup_quota()
    return cores if quota is None else min(cores, math.ceil(quota))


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
    sizes, groups = _numbers_in(root / "proc/meminfo"), list(_memory_groups(root))
    total = min([1024 * sizes.get("MemTotal:", 0), *(limit for limit, _ in groups)])
    return total, min(total, 1024 * sizes.get("MemAvailable:", total), *(spare for _, spare in groups))


def spare_bytes(root: Path = Path("/")) -> int | None:
    """How much more this process can touch, swap included, before Linux ends one. None if it does not say."""
    total, available = memory_bytes(root)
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
    failed = LIBC.mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), pages)
    return 0 if failed else pages.raw.count(0) * mmap.PAGESIZE


def resident_bytes() -> int:
    """The memory that this process holds, mapped files included."""
    return int((_read(Path("/proc/self/statm")) or "0 0").split()[1]) * mmap.PAGESIZE


def release_free_memory() -> None:
    """Hands back to the system the pages that the C allocator holds and no longer uses."""
    if hasattr(LIBC, "malloc_trim"):  # musl has none.
        LIBC.malloc_trim(ctypes.c_size_t(0))


def unload_library_pages(name: str) -> None:
    """Stops a shared library's code and constants from counting as this process's memory, until they are read."""
    unchanged = rf"^(\w+)-(\w+) r-[x-]p .*/{re.escape(name)}\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
    for start, end in re.findall(unchanged, _read(Path("/proc/self/smaps")), re.MULTILINE):
        length = ctypes.c_size_t(int(end, 16) - int(start, 16))
        LIBC.madvise(ctypes.c_void_p(int(start, 16)), length, mmap.MADV_DONTNEED)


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


def copy_on_write_ranges() -> list[range]:
    """The addresses at which files are mapped so that writes stay in this process."""
    spans = re.findall(rb"^(\w+)-(\w+) rw-p \S+ \S+ [1-9]", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]

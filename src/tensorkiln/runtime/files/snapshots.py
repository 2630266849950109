"""Snapshots: a file's bytes as they were when it was opened, whatever is done to the file afterwards.

A plain mapping would show each later write, and end the process with SIGBUS once the file is cut short. So a file is
mapped only where the system keeps writers from it: under a lease on Linux, and by its share mode on Windows.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tensorkiln.runtime import system

if TYPE_CHECKING:
    from tensorkiln.runtime.system.leases import Lease

Buffer = bytes | mmap.mmap

#: A smaller file costs less to read than to map, or to keep a note of.
LARGE_FILE = 1 << 20

_MAX_IN_MEMORY = 4 << 20
_SECOND = 1_000_000_000
# tmpfs, ramfs and hugetlbfs, by their numbers in statfs(2).
_IN_MEMORY = (0x01021994, 0x858458F6, 0x958458F6)


class FileChangedError(OSError):
    def __init__(self, path: Path) -> None:
        super().__init__(errno.ESTALE, "It changed while it was being read. Try again once it is written", str(path))

    def __str__(self) -> str:
        return f"'{self.filename}' changed while it was being read. Try again once it is written"


class Identity(NamedTuple):
    """What a change to a file alters, if `Snapshot.is_dated`. No program can set `changed` back."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> Identity:
        return Identity(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self) -> bool:
        """Whether the file system's clock has ticked since the last change. Until then, another would not show."""
        return self.seconds_to_settle() < 0

    def seconds_to_settle(self) -> float:
        latest = max(self.changed, self.modified)
        tick = 2 * _SECOND if latest % (_SECOND // 100) == 0 else _SECOND // 20
        return (latest + tick - time.time_ns()) / _SECOND


@dataclass(frozen=True)
class Snapshot:
    path: Path
    #: Starts on a page boundary, unless it is empty.
    content: Buffer
    status: os.stat_result
    #: Whether `content` is the file's own pages, which all processes share.
    is_mapped: bool
    #: Whether any later change to the file is sure to alter its `Identity`.
    is_dated: bool = False
    lease: Lease | None = None

    @staticmethod
    def of(path: Path) -> Snapshot:
        return Snapshot.mapped(path) or Snapshot.copied(path)

    @staticmethod
    def mapped(path: Path) -> Snapshot | None:
        """None for a small file, and for one that writers cannot be kept from."""
        try:
            if path.stat().st_size < LARGE_FILE:
                return None
            if sys.platform == "win32":
                return Snapshot.of_own(path)
            if sys.platform == "linux":
                from tensorkiln.runtime.system.leases import map_leased

                with path.open("rb", buffering=0) as file:
                    content, lease = map_leased(file.fileno())
                    status = os.fstat(file.fileno())
                    return Snapshot(path, content, status, True, _is_dated(file.fileno(), status), lease)
        except (OSError, ValueError):
            pass
        return None

    @staticmethod
    def of_own(path: Path) -> Snapshot:
        """For a file that only Tensorkiln writes, and so is only ever replaced by renaming."""
        with open(path, "rb", buffering=0, opener=system.open_for_mapping) as file:
            status = os.fstat(file.fileno())
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
            return Snapshot(path, content, status, True, _is_dated(file.fileno(), status))

    @staticmethod
    def copied(path: Path) -> Snapshot:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_dated = _is_dated(file.fileno(), status)
            if is_dated:
                # A write through a mapping moves the times only if its page is clean.
                try:
                    os.fsync(file.fileno())
                except OSError:
                    is_dated = False
            content = mmap.mmap(-1, status.st_size, access=mmap.ACCESS_COPY) if status.st_size else b""
            count = file.readinto(content) if isinstance(content, mmap.mmap) else 0
            after = os.fstat(file.fileno())
            if (count, status.st_size, status.st_mtime_ns) != (after.st_size, after.st_size, after.st_mtime_ns):
                raise FileChangedError(path)
            return Snapshot(path, content, status, False, is_dated)


def spilled(content: bytes) -> Buffer:
    """Large bytes go to a temporary file, which lasts as long as its mapping."""
    if len(content) <= _MAX_IN_MEMORY:
        return content
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _is_dated(descriptor: int, status: os.stat_result) -> bool:
    """Only Linux promises to move a file's times at a write through a mapping, and only for a file on a disk."""
    if sys.platform != "linux" or status.st_size < LARGE_FILE or not Identity.of(status).is_settled():
        return False
    facts = (ctypes.c_ulong * 32)()  # struct statfs, which starts with the type.
    return ctypes.CDLL(None).fstatfs(descriptor, facts) == 0 and facts[0] not in _IN_MEMORY

"""POSIX: what Linux and macOS do alike."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LIBC = ctypes.CDLL(None)
C_LIBRARIES = (LIBC,)
#: How to map memory that is this process's alone, and not shared with a forked child.
ANONYMOUS_ACCESS = mmap.ACCESS_COPY


def unload_file_pages(memory: mmap.mmap, start: int, length: int) -> None:
    """Stops pages of a mapped file from counting as this process's memory. They come back when they are read."""
    with suppress(OSError):  # Refused in a process that has locked its memory.
        memory.madvise(mmap.MADV_DONTNEED, start, length)


def around_fork(
    *,
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
    in_child: Callable[[], object] = lambda: None,
) -> None:
    """Has these called at every `fork`."""
    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can change a file or a folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def open_for_mapping(path: str | os.PathLike[str], flags: int) -> int:
    """An opener for `open`, after which the file can still be replaced and removed."""
    return os.open(path, flags)


def replace_file(source: Path, destination: Path, spare_name: Path) -> None:
    """Gives `source` the name `destination`. Whoever has the old file mapped keeps the old contents."""
    source.replace(destination)


def remove_file(path: Path, spare_name: Path) -> None:
    """Whoever has the file mapped keeps its contents."""
    path.unlink()

"""Writing a file all at once or not at all, and telling whether a file has changed without reading it."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tensorkiln.runtime import system

UNFINISHED_SUFFIX = ".unfinished"

_SECOND = 1_000_000_000


@contextmanager
def replacing(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` when the block ends well, and vanishes otherwise.

    The old file is never written to, so a process that has it mapped goes on undisturbed.
    A `durable` file is on the disk before it gets its name.
    """
    path = Path(os.path.realpath(path))
    old_mode = _mode_of_regular_file(path)
    unfinished = path.with_name(f".{path.name[:48]}.{os.urandom(6).hex()}{UNFINISHED_SUFFIX}")
    mode = 0o600 if private else 0o666
    try:
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old_mode is not None and not private:
                with suppress(OSError):
                    unfinished.chmod(old_mode)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        system.replace_file(unfinished, path)
    except BaseException:
        with suppress(OSError):
            unfinished.unlink()
        raise


def _mode_of_regular_file(path: Path) -> int | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        what = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
        raise OSError(errno.EEXIST, f"It is {what}", str(path))
    return stat.S_IMODE(mode)


class Identity(NamedTuple):
    """What any change to a file alters. A program can set a file's modification time back, but not `changed`."""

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
        latest = max(self.changed, self.modified)
        tick = 2 * _SECOND if latest % (_SECOND // 100) == 0 else _SECOND // 20
        return time.time_ns() - latest > tick

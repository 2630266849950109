"""Atomic writes and removals, which disturb no process that has the old file mapped."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensorkiln.errors import Error, InputError
from tensorkiln.runtime import system

UNFINISHED_SUFFIX = ".unfinished"


@contextmanager
def replacing(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` when the block ends well, and vanishes otherwise.

    The old file is never written to, so a process that has it mapped goes on undisturbed.
    A `durable` file is on the disk before it gets its name.
    """
    path = Path(os.path.realpath(path))
    old_mode = _mode_of_regular_file(path)
    unfinished = _temporary_name(path)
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
        system.replace_file(unfinished, path, _temporary_name(path))
    except BaseException:
        with suppress(OSError):
            unfinished.unlink()
        raise


def remove(path: Path) -> None:
    system.remove_file(path, _temporary_name(path))


def check_destination(path: str | os.PathLike[str], sources: Iterable[Path], kind: type[Error] = InputError) -> None:
    """Refuses a file to write that is one of the `sources`, by whatever name or link."""
    for source in sources:
        with suppress(OSError, ValueError):
            if source.samefile(path):
                raise kind(f"writing '{os.fspath(path)}' would destroy '{source}', which is read. Name another file.")


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:48]}.{os.urandom(6).hex()}{UNFINISHED_SUFFIX}")


def _mode_of_regular_file(path: Path) -> int | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        what = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
        raise OSError(errno.EEXIST, f"It is {what}", str(path))
    return stat.S_IMODE(mode)

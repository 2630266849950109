"""The cache's folder: its layout, its permissions, and least-recently-used eviction.

models/KEY.kiln   an artifact
models/KEY.used   an empty file, touched whenever the artifact is used
binaries/         OpenCL kernels, each under a key that covers its source, the device and the driver
notes/            small facts that spare a warm start from working them out again
locks/            one lock for all the keys that start alike; none is ever deleted, so none is deleted while held
"""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_128_hexdigest

from tensorkiln.runtime import system
from tensorkiln.runtime.files.atomic import UNFINISHED_SUFFIX, remove, replacing

_MAX_NOTES = 4096
# A file that nobody has written to for so long was left by a process that was killed.
_ABANDONED_AFTER_SECONDS = 600
# After so long, the holder of a lock is taken to be stopped, and the waiting process compiles for itself.
_LOCK_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    nbytes: int
    last_used: float


class CacheFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._models = path / "models"
        self._locks = path / "locks"
        self.notes = Notes(path / "notes")
        self.binaries = Binaries(path / "binaries")

    def prepare(self) -> None:
        """Makes the folders. Raises OSError if they cannot be made, or if another user could put code in them."""
        for folder in (self._models, self.notes.folder, self.binaries.folder, self._locks):
            if not folder.is_dir():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.mkdir(mode=0o700, exist_ok=True)
            if not system.is_private(folder.stat()):
                raise OSError(errno.EPERM, "Other users can write to it", str(folder))

    def artifact_path(self, key: str) -> Path:
        return self._models / f"{key}.kiln"

    def mark_used(self, key: str) -> None:
        """Touches a file of its own: touching the artifact would change its identity, by which its check is kept."""
        with suppress(OSError):
            self.artifact_path(key).with_suffix(".used").touch(mode=0o600)

    @contextmanager
    def locked(self, key: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """Keeps other threads and processes out, if it can. Writes are atomic anyway, so the lock only saves work."""
        import filelock

        lock = filelock.FileLock(self._locks / f"{key[:3]}.lock", mode=0o600)
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except filelock.Timeout:
                    on_wait()
                    held.enter_context(lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS))
            yield

    def entries(self) -> list[CacheEntry]:
        """The artifacts, from the most recently used to the least."""
        used = {path.stem: status.st_mtime for path, status in _files(self._models, ".used")}
        found = [
            CacheEntry(path, status.st_size, max(status.st_mtime, used.get(path.stem, 0)))
            for path, status in _files(self._models, ".kiln")
        ]
        return sorted(found, key=lambda entry: entry.last_used, reverse=True)

    def binary_entries(self) -> list[CacheEntry]:
        return [CacheEntry(path, x.st_size, x.st_mtime) for path, x in _files(self.binaries.folder, BINARY_SUFFIX)]

    def shrink_to(self, nbytes: int) -> int:
        """Evicts the least recently used, and gives the bytes that stay. A process that has one mapped keeps it."""
        entries = sorted([*self.entries(), *self.binary_entries()], key=lambda entry: entry.last_used, reverse=True)
        total = sum(entry.nbytes for entry in entries)
        while entries and total > nbytes:
            evicted = entries.pop()
            _remove(evicted.path, evicted.path.with_suffix(".used"))
            total -= evicted.nbytes
        notes = sorted(_files(self.notes.folder, NOTE_SUFFIX), key=lambda note: note[1].st_mtime, reverse=True)
        _remove(*(path for path, _ in notes[_MAX_NOTES:]))
        abandoned = time.time() - _ABANDONED_AFTER_SECONDS
        _remove(*(path for path, status in self._unfinished() if status.st_mtime < abandoned))
        return total

    def remove_unfinished(self, key: str) -> None:
        """Removes what killed processes left of one artifact. The caller holds its lock."""
        _remove(*(path for path, _ in self._unfinished() if path.name.startswith(f".{key}.")))

    def clear(self) -> None:
        """Removes only the kinds of file that the cache makes, since the folder may be one with other uses."""
        files = [*_files(self._models, ".kiln", ".used"), *_files(self.notes.folder, NOTE_SUFFIX), *self._unfinished()]
        _remove(*(path for path, _ in files), *(entry.path for entry in self.binary_entries()))

    def _unfinished(self) -> list[tuple[Path, os.stat_result]]:
        folders = (self._models, self.notes.folder, self.binaries.folder)
        return [found for folder in folders for found in _files(folder, UNFINISHED_SUFFIX)]


def _files(folder: Path, *suffixes: str) -> Iterator[tuple[Path, os.stat_result]]:
    """The cache's own files with those suffixes. Other processes may be removing them meanwhile."""
    for path in folder.glob(".*" if suffixes == (UNFINISHED_SUFFIX,) else "[0-9a-f]" * 32 + ".*"):
        if path.suffix in suffixes:
            with suppress(OSError):
                yield path, path.stat()


def _remove(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            remove(path)


NOTE_SUFFIX = ".note"


class Notes:
    """JSON values by subject. Any note may be lost, damaged or unwritable: it is then simply not known."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def recall(self, subject: str) -> Any:
        try:
            with self._path(subject).open("rb") as file:
                if not system.is_private(os.fstat(file.fileno())):
                    return None
                checksum, _, text = file.read().partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if checksum == _checksum(subject, text) else None

    def remember(self, subject: str, value: object) -> None:
        text = json.dumps(value).encode()
        with suppress(OSError), replacing(self._path(subject), private=True, durable=False) as file:
            file.write(_checksum(subject, text) + b"\n" + text)

    def _path(self, subject: str) -> Path:
        return self.folder / (xxh3_128_hexdigest(subject.encode()) + NOTE_SUFFIX)


def _checksum(subject: str, text: bytes) -> bytes:
    return xxh3_64_hexdigest(subject.encode() + text).encode()


BINARY_SUFFIX = ".binary"
_CHECKSUM_BYTES = 8


class Binaries:
    """A driver may crash on a damaged binary, so each has a checksum in front. One that fails it is not there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, key: str) -> bytes | None:
        path = self.folder / (key + BINARY_SUFFIX)
        try:
            with path.open("rb") as file:
                if not system.is_private(os.fstat(file.fileno())):
                    return None
                checksum, binary = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return binary if checksum == xxh3_64_digest(key.encode() + binary) else None

    def write(self, key: str, binary: bytes) -> None:
        with suppress(OSError), replacing(self.folder / (key + BINARY_SUFFIX), private=True, durable=False) as file:
            file.write(xxh3_64_digest(key.encode() + binary) + binary)

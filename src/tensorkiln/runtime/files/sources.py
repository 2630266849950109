"""A model's file, its companions and its external data, each pinned to the version that was seen first.

Everything that reads a model's files reads them through here. So the cache's key, the compiled code, later variants of
it and the diagnostics all come from the same bytes, or there is an error.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from tensorkiln.options import sha256
from tensorkiln.runtime import system
from tensorkiln.runtime.files.snapshots import LARGE_FILE, Buffer, FileChangedError, Identity, Snapshot
from tensorkiln.runtime.process.threads import stack_size

if TYPE_CHECKING:
    from tensorkiln.runtime.cache.folder import Notes
    from tensorkiln.runtime.system.leases import Lease

_MAX_WAIT_SECONDS = 0.05
_LEAF_BYTES, _MAX_THREADS = 8 << 20, 8


def tree_digest(content: Buffer, meanwhile: Callable[[], None] = lambda: None) -> str:
    """SHA-256 as a Merkle tree of one level, so that every core takes part. This thread first does `meanwhile`."""
    starts = range(0, len(content), _LEAF_BYTES)
    pending, leaves = deque(starts), {}

    def hash_leaves() -> None:
        with suppress(IndexError):
            while True:
                start = pending.popleft()
                leaves[start] = sha256(memoryview(content)[start : start + _LEAF_BYTES]).encode()

    sha256()  # It imports `hashlib`, for which another thread would have to fight for the GIL.
    helpers = min(len(starts), system.usable_cores(), _MAX_THREADS) - 1 if len(starts) > 1 else 0
    threads = [threading.Thread(target=hash_leaves, name="tensorkiln-hash", daemon=True) for _ in range(helpers)]
    try:
        with suppress(RuntimeError, MemoryError):  # The process may have no more threads.
            for thread in threads:
                with stack_size():
                    thread.start()
        meanwhile()
        hash_leaves()
    finally:
        pending.clear()
    for thread in threads:
        if thread.ident:
            thread.join()
    return sha256(*(leaves[start] for start in starts))


class Version(NamedTuple):
    """One state of a file. It is told by its identity where that is enough, and by a checksum elsewhere."""

    identity: Identity
    checksum: str | None

    @staticmethod
    def of(snapshot: Snapshot) -> Version:
        checksum = None if snapshot.is_dated else xxh3_128_hexdigest(snapshot.content)
        return Version(Identity.of(snapshot.status), checksum)

    def is_in(self, snapshot: Snapshot) -> bool:
        if self.checksum is None:
            return Identity.of(snapshot.status) == self.identity
        return xxh3_128_hexdigest(snapshot.content) == self.checksum

    def is_at(self, path: Path) -> bool:
        try:
            with path.open("rb", buffering=0) as file:
                identity = Identity.of(os.fstat(file.fileno()))
                if self.checksum is None or identity.size != self.identity.size:
                    return identity == self.identity
                from hashlib import file_digest

                return file_digest(file, xxh3_128).hexdigest() == self.checksum
        except OSError:
            return False


class SourceFiles:
    def __init__(self, path: Path, companions: tuple[Path, ...] = ()) -> None:
        #: Of the model itself.
        self.path = path
        #: The files that belong to it by their names, in its folder or below, as a SavedModel's variables do.
        self.companions = companions
        self.versions: dict[Path, Version] = {}
        self._leases: list[tuple[Path, Lease]] = []
        self._mappings: list[weakref.ref[Buffer]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_leases": [], "_mappings": []}

    def rooted_at(self, path: Path) -> SourceFiles:
        """For a model within this one, such as the ONNX file that a config names. What it reads is pinned here too."""
        inner = SourceFiles(path)
        inner.versions, inner._leases, inner._mappings = self.versions, self._leases, self._mappings
        return inner

    @property
    def paths(self) -> list[Path]:
        """All that are known so far."""
        return list(dict.fromkeys([self.path, *self.companions, *self.versions]))

    @property
    def is_mapped(self) -> bool:
        return any(mapping() is not None for mapping in self._mappings)

    def read(self, path: Path) -> Buffer:
        """The pinned version. FileChangedError if the file no longer holds it."""
        identity = Identity.of(path.stat())
        if identity.size >= LARGE_FILE and 0 <= (wait := identity.seconds_to_settle()) <= _MAX_WAIT_SECONDS:
            # Otherwise a file that was just written would be known by its checksum, at every later start too.
            time.sleep(wait)
        snapshot = Snapshot.of(path)
        if path not in self.versions:
            self.versions[path] = Version.of(snapshot)
        elif not self.versions[path].is_in(snapshot):
            raise FileChangedError(path)
        if snapshot.is_mapped:
            self._mappings.append(weakref.ref(snapshot.content))
        if snapshot.lease:
            self._leases.append((path, snapshot.lease))
        return snapshot.content

    def digest(
        self,
        path: Path,
        notes: Notes,
        meanwhile: Callable[[], None] = lambda: None,
        before: Callable[[], None] = lambda: None,
    ) -> str:
        """The `tree_digest` of the pinned version. A note spares a large file from being hashed again, and `before`."""
        subject = f"version and tree digest of {os.fsencode(path)!r}"
        if note := notes.recall(subject):
            identity, checksum = note["version"]
            noted = Version(Identity(*identity), checksum)
            if noted == self.versions.get(path) or (path not in self.versions and noted.is_at(path)):
                self.versions[path] = noted
                return str(note["digest"])
        before()
        digest, version = tree_digest(self.read(path), meanwhile), self.versions[path]
        if version.identity.size >= LARGE_FILE:
            notes.remember(subject, {"version": version, "digest": digest})
        return digest

    def changed(self) -> Path | None:
        """A file that no longer holds its pinned version, if there is one."""
        return next((path for path, version in list(self.versions.items()) if not version.is_at(path)), None)

    def check_reads(self) -> None:
        """FileChangedError if something that `read` gave has not stayed whole."""
        for path, lease in self._leases:
            if lease.is_lost:
                raise FileChangedError(path)

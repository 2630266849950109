"""Finding a file that the processes of a machine can share, for an artifact that cannot be mapped where it lies."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tensorkiln import settings
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact import HEADER_BYTES
from tensorkiln.runtime.cache import open_checked
from tensorkiln.runtime.cache_folder import CacheFolder
from tensorkiln.runtime.files import replacing
from tensorkiln.runtime.mapped import MappedArtifact
from tensorkiln.runtime.snapshots import LARGE_FILE, Snapshot


def loaded(path: Path) -> MappedArtifact:
    """A user's file. If it cannot be kept from changing under a mapping, a copy in the cache is mapped instead."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size >= LARGE_FILE:
            if snapshot := Snapshot.mapped(path):
                return open_checked(path, lambda _: snapshot)
            if found := _earlier_copy(path):
                return found
            artifact = open_checked(path, Snapshot.copied)
            return _cached(artifact.content()) or artifact
    return open_checked(path)


def mapped(content: memoryview, home: Path | None, *, uses_cache: bool) -> MappedArtifact:
    """Bytes from a pickle: in the file that they were mapped from, or else in the cache, or else in memory."""
    is_ours = home is not None and home.is_relative_to(settings.cache_folder().absolute())
    found = _same(home, content, Snapshot.of_own if is_ours else Snapshot.of) if home else None
    if found and (found.is_mapped or found.nbytes < LARGE_FILE):
        return found
    return (_cached(content) if uses_cache else None) or MappedArtifact.of_bytes(content)


def _earlier_copy(path: Path) -> MappedArtifact | None:
    with suppress(OSError, ArtifactError), path.open("rb") as file:
        folder, key = CacheFolder(settings.cache_folder()), _key(header := file.read(HEADER_BYTES))
        folder.prepare()
        copy = open_checked(folder.artifact_path(key), Snapshot.of_own)
        if _is_private(copy) and (copy.header, copy.nbytes) == (header, path.stat().st_size):
            folder.mark_used(key)
            return copy
    return None


def _cached(content: memoryview) -> MappedArtifact | None:
    if len(content) > settings.cache_limit():
        return None
    folder, key = CacheFolder(settings.cache_folder()), _key(content)
    path = folder.artifact_path(key)
    try:
        folder.prepare()
        if not (found := _same(path, content, Snapshot.of_own)):
            with folder.locked(key, on_wait=lambda: None):
                if not (found := _same(path, content, Snapshot.of_own)):
                    folder.remove_unfinished(key)
                    folder.shrink_to(settings.cache_limit() - len(content))
                    with replacing(path, private=True, durable=False) as file:
                        file.write(content)
                    found = _same(path, content, Snapshot.of_own)
    except OSError:
        return None
    folder.mark_used(key)
    return found


def _key(content: bytes | memoryview) -> str:
    return hashlib.sha256(content[:HEADER_BYTES]).hexdigest()[:32]


def _same(path: Path, content: memoryview, take: Callable[[Path], Snapshot]) -> MappedArtifact | None:
    """The path may be another machine's, so it proves nothing: each byte is compared, and no other user may write."""
    with suppress(ArtifactError):
        artifact = MappedArtifact.open(path, check_weights=False, take=take)
        if _is_private(artifact) and artifact.equals(content):
            artifact.check_weights()
            return artifact
    return None


def _is_private(artifact: MappedArtifact) -> bool:
    return artifact.status is not None and system.is_private(artifact.status)

"""Finding a file for an artifact that came as bytes, so that all the processes of a machine share its pages."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

from tensorkiln import settings
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact import HEADER_BYTES
from tensorkiln.runtime.cache_folder import CacheFolder
from tensorkiln.runtime.files import replacing
from tensorkiln.runtime.mapped import MappedArtifact


def mapped(content: memoryview, home: Path | None, *, uses_cache: bool) -> MappedArtifact:
    """From the file that it was mapped from, or else from the cache, or else from memory of its own."""
    if home and (found := _same(home, content)):
        return found
    if uses_cache and len(content) <= settings.cache_limit():
        with suppress(OSError):
            if found := _cached(content):
                return found
    return MappedArtifact.of_bytes(content)


def _cached(content: memoryview) -> MappedArtifact | None:
    folder = CacheFolder(settings.cache_folder())
    folder.prepare()
    # The header holds the checksums of all the rest.
    key = hashlib.sha256(content[:HEADER_BYTES]).hexdigest()[:32]
    path = folder.artifact_path(key)
    if not (found := _same(path, content)):
        with folder.locked(key, on_wait=lambda: None):
            if not (found := _same(path, content)):
                folder.remove_unfinished(key)
                folder.shrink_to(settings.cache_limit() - len(content))
                with replacing(path, private=True, durable=False) as file:
                    file.write(content)
                found = _same(path, content)
    folder.mark_used(key)
    return found


def _same(path: Path, content: memoryview) -> MappedArtifact | None:
    """The path may be another machine's, so it proves nothing: each byte is compared, and no other user may write."""
    with suppress(ArtifactError):
        artifact = MappedArtifact.open(path, check_weights=False)
        if artifact.status and system.is_private(artifact.status) and artifact.equals(content):
            artifact.check_weights()
            return artifact
    return None

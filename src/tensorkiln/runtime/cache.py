"""The compile cache. Nothing that is wrong with it ever fails a compile: the model is then built in memory."""

from __future__ import annotations

import errno
import hashlib
import logging
import os
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

import llvmlite
from xxhash import xxh3_128

from tensorkiln import settings
from tensorkiln.errors import ArtifactError, NeedsValues
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact import Artifact, write_artifact
from tensorkiln.runtime.cache_folder import CacheFolder
from tensorkiln.runtime.files import Identity, replacing
from tensorkiln.runtime.mapped import MappedArtifact
from tensorkiln.runtime.notes import Notes
from tensorkiln.version import __version__

_log = logging.getLogger(__name__)

# Weights are checked at some 10 GB/s. Only those of a larger artifact are trusted because they were checked before.
_CHECKED_ONCE_FROM = 256 << 20


class Built(Protocol):
    @property
    def artifact(self) -> Artifact: ...

    @property
    def external_files(self) -> Sequence[Path]:
        """The files, other than the source itself, that the compiler read."""


def find_or_build(
    source: Path | bytes, options: str, build: Callable[[], Built], progress: Callable[[str], None]
) -> MappedArtifact:
    """The artifact of `source` under `options` (any text that tells them apart), built only if the cache lacks it."""
    folder = CacheFolder(settings.cache_folder())
    try:
        folder.prepare()
        slot = _Slot(folder, source, options)
    except OSError as error:
        built = build()
        _warn_unusable(folder, error)
        return MappedArtifact.in_memory(built.artifact)
    if found := slot.find():
        return found
    with folder.locked(slot.key, on_wait=lambda: progress("waiting for another process that is compiling")):
        return slot.find() or slot.fill(build, progress)


def open_checked(path: Path) -> MappedArtifact:
    """Opens an artifact and checks its weights, unless it is large and has not changed since they were checked."""
    artifact = MappedArtifact.open(path, check_weights=False)
    assert artifact.status is not None
    identity = Identity.of(artifact.status)
    if identity.size < _CHECKED_ONCE_FROM or not identity.is_settled():
        artifact.check_weights()
        return artifact
    notes = CacheFolder(settings.cache_folder()).notes
    subject = f"weights checked in {identity}"
    if not notes.recall(subject):
        artifact.check_weights()
        notes.remember(subject, True)
    return artifact


@cache
def compiler_identity() -> str:
    """Covers the package's own source, which in an editable install changes while the version stays."""
    digest = xxh3_128(f"{__version__} {llvmlite.__version__}".encode())
    for folder, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("."):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


class _Slot:
    """The place in the cache of one source under one set of options.

    Which external files a model has cannot be seen without parsing it, so a note under the slot's key lists them.
    The artifact's key then adds their contents: two models may differ in nothing but their external weights.
    """

    def __init__(self, folder: CacheFolder, source: Path | bytes, options: str) -> None:
        self._folder = folder
        self._notes: Notes = folder.notes
        self._started = time.time_ns()
        if isinstance(source, Path):
            self._source_identities = {source: Identity.of(source.stat())}
            self._base, content = source.parent, self._notes.file_digest(source)
        else:
            self._source_identities = {}
            self._base, content = Path(), hashlib.sha256(source).hexdigest()
        self.key = _key(compiler_identity(), options, content)

    def find(self) -> MappedArtifact | None:
        note = self._notes.recall(self.key)
        if note is None:
            return None
        if "needs_values" in note:
            need = NeedsValues(note["needs_values"], map(tuple, note["needs_axes"]))
            need.manifest = note["manifest"]
            raise need
        try:
            key = self._artifact_key(note["external_files"])
            artifact = open_checked(self._folder.artifact_path(key))
        except (OSError, ArtifactError) as error:
            _log.info("The cached model cannot be used: %s", error)
            return None
        if artifact.status is None or not system.is_private(artifact.status):
            return None
        self._folder.mark_used(key)
        _log.debug("Found the compiled model at %s", artifact.path)
        return artifact

    def fill(self, build: Callable[[], Built], progress: Callable[[str], None]) -> MappedArtifact:
        try:
            built = build()
        except NeedsValues as error:
            if not self._changed_meanwhile([]):
                note = {"needs_values": error.names, "needs_axes": error.axes, "manifest": error.manifest}
                self._notes.remember(self.key, note)
            raise
        progress("packing weights")
        try:
            if stored := self._store(built):
                return stored
        except (OSError, ArtifactError) as error:
            _warn_unusable(self._folder, error)
        return MappedArtifact.in_memory(built.artifact)

    def _store(self, built: Built) -> MappedArtifact | None:
        size, limit = built.artifact.size_bound(), settings.cache_limit()
        if size > limit:
            raise OSError(errno.EFBIG, f"The model is larger than {settings.CACHE_LIMIT_VARIABLE} ({limit:,} bytes)")
        external_files = sorted({os.path.relpath(path, self._base) for path in built.external_files})
        key = self._artifact_key(external_files)
        path = self._folder.artifact_path(key)
        self._folder.remove_unfinished(key)
        self._folder.shrink_to(limit - size)
        try:
            with replacing(path, private=True, durable=size >= _CHECKED_ONCE_FROM) as file:
                write_artifact(built.artifact, file)
                # Weights are read as they are written, so only now is it known that all came from the hashed files.
                if self._changed_meanwhile(built.external_files):
                    raise _SourceChangedError
        except _SourceChangedError:
            _log.info("The model changed while it was being compiled, so it is not cached")
            return None
        self._notes.remember(self.key, {"external_files": external_files})
        return MappedArtifact.open(path, check_weights=False)

    def _artifact_key(self, external_files: Sequence[str]) -> str:
        digests = [self._notes.file_digest(self._base / name) for name in external_files]
        # The data of a model that is a link may lie beside the link's end, and a link can be pointed elsewhere.
        link_ends = [repr(path.resolve()) for path in self._source_identities if digests and path.is_symlink()]
        return _key(self.key, *digests, *link_ends)

    def _changed_meanwhile(self, external_files: Sequence[Path]) -> bool:
        try:
            return any(Identity.of(path.stat()) != was for path, was in self._source_identities.items()) or any(
                self._started < path.stat().st_ctime_ns <= time.time_ns() for path in external_files
            )
        except OSError:
            return True


class _SourceChangedError(Exception):
    """Abandons a write whose contents may not be what its key says."""


def _key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _warn_unusable(folder: CacheFolder, error: Exception) -> None:
    reason = (error.strerror if isinstance(error, OSError) else None) or str(error)
    warnings.warn(
        f"The compiled model cannot be kept in '{folder.path}', so the next start will compile it again. "
        f"{reason.rstrip('.')}. {settings.CACHE_FOLDER_VARIABLE} chooses another folder.",
        RuntimeWarning,
        stacklevel=2,
    )

"""The compile cache, keyed by content. No fault in it ever fails a compile: the model is then built in memory.

It also holds copies of artifacts that cannot be mapped where they lie, so that processes can share their pages.
"""

from __future__ import annotations

import errno
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from xxhash import xxh3_128

from tensorkiln import settings
from tensorkiln.errors import ArtifactError, NeedsValues
from tensorkiln.options import sha256
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.format import HEADER_BYTES, Artifact, write_artifact
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache.folder import CacheFolder, Notes
from tensorkiln.runtime.files.atomic import replacing
from tensorkiln.runtime.files.snapshots import LARGE_FILE, FileChangedError, Identity, Snapshot
from tensorkiln.runtime.files.sources import SourceFiles, tree_digest
from tensorkiln.version import __version__

_log = logging.getLogger(__name__)

# Weights are checked at some 10 GB/s. Only those of a larger artifact are trusted because they were checked before.
_CHECKED_ONCE_FROM = 256 << 20


def find_or_build(
    source: SourceFiles | bytes,
    options: str,
    build: Callable[[], Artifact],
    progress: Callable[[str], None],
    prepare: Callable[[], None] = lambda: None,
    may_keep: Callable[[], bool] = lambda: True,
    check: Callable[[], None] = lambda: None,
) -> MappedArtifact:
    """The artifact of `source` under `options` (any text that tells them apart), built only if the cache lacks it.

    `prepare` runs while a large source is being hashed, if no model of its size has ever been compiled.
    `check` runs before a large file is hashed, and may refuse it. `may_keep` is asked after building.
    """
    folder = CacheFolder(settings.cache_folder())
    try:
        folder.prepare()
        slot = _Lookup(folder, source, options, prepare, check)
    except OSError as error:
        artifact = build()
        _warn_unusable(folder, error)
        return MappedArtifact.in_memory(artifact)
    if found := slot.find():
        return found
    with folder.locked(slot.key, on_wait=lambda: progress("waiting for another process that is compiling")):
        return slot.find() or slot.fill(build, progress, may_keep)


def open_checked(path: Path, take: Callable[[Path], Snapshot] = Snapshot.of) -> MappedArtifact:
    """Opens an artifact and checks its weights, unless it is large and has not changed since they were checked."""
    artifact = MappedArtifact.open(path, check_weights=False, take=take)
    assert artifact.status is not None
    identity = Identity.of(artifact.status)
    if identity.size < _CHECKED_ONCE_FROM or not artifact.is_dated:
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
    for folder, folders, names in os.walk(Path(__file__).parents[2]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("."):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


class _Lookup:
    """The place in the cache of one source under one set of options.

    Which external files a model has cannot be seen without parsing it, so a note under the slot's key lists them.
    The artifact's key then adds their contents: two models may differ in nothing but their external weights.
    """

    def __init__(
        self,
        folder: CacheFolder,
        source: SourceFiles | bytes,
        options: str,
        prepare: Callable[[], None],
        check: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._notes: Notes = folder.notes
        self._files = source if isinstance(source, SourceFiles) else None
        self._size = len(source) if isinstance(source, bytes) else source.path.stat().st_size
        self._size_subject = f"a model of {self._size} bytes under {_key(compiler_identity(), options)}"

        def if_new() -> None:
            if self._size >= LARGE_FILE and not self._notes.recall(self._size_subject):
                prepare()

        if isinstance(source, bytes):
            content = tree_digest(source, if_new)
        else:
            content = source.digest(
                source.path, self._notes, if_new, check if self._size >= LARGE_FILE else lambda: None
            )
        # Equal files of different names have different companions.
        companions = [_name_beside(self._files.path, path) for path in self._files.companions] if self._files else []
        self.key = _key(compiler_identity(), options, content, *companions)

    def find(self) -> MappedArtifact | None:
        note = self._notes.recall(self.key)
        if note is None:
            return None
        if "needs_values" in note:
            need = NeedsValues(note["needs_values"], map(tuple, note["needs_axes"]))
            need.manifest = note["manifest"]
            raise need
        pinned = dict(self._files.versions) if self._files else {}
        try:
            key = self._artifact_key(note["external_files"])
            artifact = open_checked(self._folder.artifact_path(key), Snapshot.of_own)
            if artifact.status and system.is_private(artifact.status):
                self._folder.mark_used(key)
                _log.debug("Found the compiled model at %s", artifact.path)
                return artifact
        except (OSError, ArtifactError) as error:
            _log.info("The cached model cannot be used: %s", error)
        if self._files:
            # The note may be of the same model in another place, whose data is not this one's.
            self._files.versions = pinned
        return None

    def fill(
        self, build: Callable[[], Artifact], progress: Callable[[str], None], may_keep: Callable[[], bool]
    ) -> MappedArtifact:
        if self._size >= LARGE_FILE:
            self._notes.remember(self._size_subject, True)
        try:
            artifact = build()
        except NeedsValues as error:
            note = {"needs_values": error.names, "needs_axes": error.axes, "manifest": error.manifest}
            self._notes.remember(self.key, note)
            raise
        progress("packing weights")
        if not may_keep():
            return MappedArtifact.in_memory(artifact)
        try:
            return self._store(artifact)
        except FileChangedError as error:
            _log.info("The model is not cached: %s", error)
        except (OSError, ArtifactError) as error:
            _warn_unusable(self._folder, error)
        return MappedArtifact.in_memory(artifact)

    def _store(self, artifact: Artifact) -> MappedArtifact:
        size = artifact.weights_bound()
        room = _room_beside(size)
        files = self._files
        external_files = sorted(_name_beside(files.path, path) for path in files.paths[1:]) if files else []
        key = self._artifact_key(external_files)
        path = self._folder.artifact_path(key)
        self._folder.remove_unfinished(key)
        others = self._folder.shrink_to(room)
        with replacing(path, private=True, durable=size >= _CHECKED_ONCE_FROM) as file:
            write_artifact(artifact, file)
            if files:
                files.check_reads()
            if others > (room := _room_beside(artifact.size_bound())):
                self._folder.shrink_to(room)
        self._notes.remember(self.key, {"external_files": external_files})
        return MappedArtifact.open(path, check_weights=False, take=Snapshot.of_own)

    def _artifact_key(self, external_files: Sequence[str]) -> str:
        if not (self._files and external_files):
            return _key(self.key)
        model = self._files.path
        # The data of a model that is a link may lie beside the link's end, and a link can be pointed elsewhere.
        link_end = repr(model.resolve()) if model.is_symlink() else ""
        return _key(self.key, *(self._digest(model.parent / name) for name in external_files), link_end)

    def _digest(self, path: Path) -> str:
        assert self._files
        return self._files.digest(path, self._notes)


def _room_beside(nbytes: int) -> int:
    """What the rest of the cache may take."""
    if nbytes > (limit := settings.cache_limit()):
        raise OSError(errno.EFBIG, f"The model is larger than {settings.CACHE_LIMIT_VARIABLE} ({limit:,} bytes)")
    return limit - nbytes


def _name_beside(model: Path, path: Path) -> str:
    """Joined to the model's folder, it gives that very path."""
    return str(path.relative_to(model.parent) if path.is_relative_to(model.parent) else path)


def _key(*parts: str) -> str:
    return sha256("\0".join(parts).encode())[:32]


def _warn_unusable(folder: CacheFolder, error: Exception) -> None:
    reason = (error.strerror if isinstance(error, OSError) else None) or str(error)
    warnings.warn(
        f"The compiled model cannot be kept in '{folder.path}', so the next start will compile it again. "
        f"{reason.rstrip('.')}. {settings.CACHE_FOLDER_VARIABLE} chooses another folder.",
        RuntimeWarning,
        stacklevel=2,
    )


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
        folder, key = CacheFolder(settings.cache_folder()), _content_key(header := file.read(HEADER_BYTES))
        folder.prepare()
        copy = open_checked(folder.artifact_path(key), Snapshot.of_own)
        if _is_private(copy) and (copy.header, copy.nbytes) == (header, path.stat().st_size):
            folder.mark_used(key)
            return copy
    return None


def _cached(content: memoryview) -> MappedArtifact | None:
    if len(content) > settings.cache_limit():
        return None
    folder, key = CacheFolder(settings.cache_folder()), _content_key(content)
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


def _content_key(content: bytes | memoryview) -> str:
    return sha256(content[:HEADER_BYTES])[:32]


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

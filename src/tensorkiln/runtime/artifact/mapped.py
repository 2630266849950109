"""Opening an artifact: mapping it, checking it, and choosing the variant that this machine runs best."""

from __future__ import annotations

import json
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64

from tensorkiln import targets
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.format import (
    FORMAT_VERSION,
    HEADER_BYTES,
    MAGIC,
    Artifact,
    Header,
    Json,
    Span,
    Variant,
    Weight,
    write_artifact,
)
from tensorkiln.runtime.artifact.program import Manifest, ProgramInfo, upgraded
from tensorkiln.runtime.files.atomic import replacing
from tensorkiln.runtime.files.snapshots import Buffer, Snapshot
from tensorkiln.targets.gpus import is_opencl

if TYPE_CHECKING:
    from tensorkiln.runtime.system.leases import Lease

_CHUNK = 16 << 20
_REMEDY = "Copy it again, or compile the model again."


@dataclass(frozen=True)
class MappedVariant:
    """One target's code and weights. The addresses are good for as long as this object lives."""

    target: str
    objects: list[bytes]
    program: ProgramInfo
    weights: list[Span]
    """Where each weight lies in `image`, in the order in which they were given."""
    image: np.ndarray
    """The whole artifact, as read-only bytes that start on a page boundary."""
    attachments: dict[str, Span]
    lease: Lease | None = None
    """On the file that `image` maps."""

    @property
    def base_address(self) -> int:
        return int(self.image.ctypes.data)

    def weight_addresses(self) -> list[int]:
        base = self.base_address
        return [base + span.offset for span in self.weights]

    def weight(self, index: int) -> np.ndarray:
        """A view of one weight's bytes."""
        offset, nbytes = self.weights[index]
        return self.image[offset : offset + nbytes]

    def attachment(self, name: str) -> bytes:
        """Empty if there is none."""
        offset, nbytes = self.attachments.get(name, (0, 0))
        return self.image[offset : offset + nbytes].tobytes()

    def unmapped(self) -> Variant:
        """For writing again."""
        weights = [Weight.of(self.weight(index)) for index in range(len(self.weights))]
        attachments = {name: self.attachment(name) for name in self.attachments}
        return Variant(self.target, self.objects, self.program, weights, attachments)


class MappedArtifact:
    """An artifact in a mapped file or in memory, which is what a `Model` is made from.

    One for other machines can be opened, described and saved: only `best_variant` refuses it.
    """

    def __init__(self, memory: Buffer, snapshot: Snapshot | None = None) -> None:
        self.path = snapshot.path if snapshot else None
        self.status = snapshot.status if snapshot else None
        """Of the file that was opened, which `path` may no longer name."""
        self.is_mapped = bool(snapshot and snapshot.is_mapped)
        self.is_dated = bool(snapshot and snapshot.is_dated)
        self._memory, self._lease = memory, snapshot.lease if snapshot else None
        self._header = self._checked_header()
        self._view = memoryview(memory).toreadonly()[: self._header.size]
        if self._checksum(self._header.code_offset, self.nbytes) != self._header.code_checksum:
            raise self._damaged("its code or its manifest does not match the checksum")
        index = json.loads(bytes(self._view[self._header.index_offset :]))
        self.manifest: Manifest = index["manifest"]
        self.attachments = {name: Span(*span) for name, span in index.get("attachments", {}).items()}
        self._variants: dict[str, Json] = {variant["target"]: variant for variant in index["variants"]}

    @staticmethod
    def open(
        path: str | os.PathLike[str], *, check_weights: bool = True, take: Callable[[Path], Snapshot] = Snapshot.of
    ) -> MappedArtifact:
        """Opens a file, whose pages are shared with every other process that has it mapped."""
        path = Path(path)
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ArtifactError(f"'{path}' is {'a folder' if path.is_dir() else 'not a regular file'}.")
            snapshot = take(path)
        except OSError as error:
            raise ArtifactError(f"cannot open '{path}': {error.strerror}.") from error
        if not snapshot.content:
            raise ArtifactError(f"'{path}' is empty. {_REMEDY}")
        artifact = MappedArtifact(snapshot.content, snapshot)
        if check_weights:
            artifact.check_weights()
        return artifact

    @staticmethod
    def in_memory(artifact: Artifact) -> MappedArtifact:
        """Writes `artifact` to anonymous memory. The pages that equal weights leave unused cost nothing."""
        memory = mmap.mmap(-1, artifact.size_bound(), access=mmap.ACCESS_COPY)
        write_artifact(artifact, memory)
        return MappedArtifact(memory)

    @staticmethod
    def of_bytes(content: memoryview) -> MappedArtifact:
        """Copies a whole artifact to anonymous memory."""
        memory = mmap.mmap(-1, len(content), access=mmap.ACCESS_COPY)
        memory.write(content)
        artifact = MappedArtifact(memory)
        artifact.check_weights()
        return artifact

    def content(self) -> memoryview:
        """All its bytes, with no copy."""
        check_lease(self._lease)
        return self._view

    def equals(self, content: memoryview) -> bool:
        theirs = (content[first : first + _CHUNK] for first in range(0, len(content), _CHUNK))
        pairs = zip(self._chunks(0, self.nbytes), theirs, strict=True)
        return len(content) == self.nbytes and all(np.array_equal(*pair) for pair in pairs)

    @property
    def nbytes(self) -> int:
        return self._header.size

    @property
    def header(self) -> bytes:
        """It holds the checksums of all the rest."""
        return self._header.pack()

    @property
    def format_version(self) -> int:
        return self._header.version

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(self._variants)

    def variant(self, target: str) -> MappedVariant:
        """The variant for one of `targets`, whether or not this machine can run it."""
        check_lease(self._lease)
        entry = self._variants[target]
        return MappedVariant(
            target=target,
            objects=[self._read(Span(*span)) for span in entry["objects"]],
            program=upgraded(json.loads(self._read(Span(*entry["program"]))), self.format_version),
            weights=[Span(*span) for span in entry["weights"]],
            image=np.frombuffer(self._view, np.uint8),
            attachments={name: Span(*span) for name, span in entry.get("attachments", {}).items()},
            lease=self._lease,
        )

    def attachment(self, name: str) -> bytes:
        check_lease(self._lease)
        offset, nbytes = self.attachments[name]
        return b"".join(map(bytes, self._chunks(offset, offset + nbytes)))

    def best_target(self) -> str | None:
        """The fastest of `targets` that this machine can run, if it can run any."""
        best = targets.best_runnable(targets.named(name) for name in self.targets if name in targets.names())
        return best.name if best else None

    def best_variant(self) -> MappedVariant:
        """The variant to run here."""
        return self.variant(self.check_runnable())

    def check_runnable(self) -> str:
        """Gives the best target. If there is none, the error says what each one needs."""
        if best := self.best_target():
            return best
        needs = "".join(f"\n  {name} needs {_needs(name)}" for name in self.targets)
        here = targets.host().name
        raise ArtifactError(
            f"{self.name} holds code for {', '.join(self.targets)}, and this machine ({here}) cannot run that:{needs}"
            f"\nCompile the model with the target '{here}' as well."
        )

    def check_weights(self) -> None:
        if self._checksum(HEADER_BYTES, self._header.code_offset) != self._header.weights_checksum:
            raise self._damaged("its weights do not match the checksum")

    def save(self, path: str | os.PathLike[str], changed: Variant | None = None) -> None:
        """Writes a copy, all at once or not at all. The file that it replaces may be in use, even by this object.

        `changed` takes the place of the variant for its target.
        """
        try:
            with replacing(Path(path)) as file:
                if changed:
                    variants = [changed if x == changed.target else self.variant(x).unmapped() for x in self.targets]
                    attachments = {name: self.attachment(name) for name in self.attachments}
                    write_artifact(Artifact(self.manifest, variants, attachments), file)
                else:
                    file.writelines(self._chunks(0, self.nbytes))
                check_lease(self._lease)
        except OSError as error:
            raise ArtifactError(f"cannot write '{os.fspath(path)}': {error.strerror}.") from error

    @property
    def name(self) -> str:
        return f"'{self.path}'" if self.path else "the compiled model"

    def _damaged(self, reason: str) -> ArtifactError:
        return ArtifactError(f"{self.name} is damaged: {reason}. {_REMEDY}")

    def _checked_header(self) -> Header:
        start, size = self._memory[:HEADER_BYTES], len(self._memory)
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise ArtifactError(f"{self.name} is not a Tensorkiln artifact: {_what_else(start)}")
        if size < HEADER_BYTES:
            raise self._damaged(f"it is cut short, at {size} bytes")
        header = Header.unpack(start)
        if header.version > FORMAT_VERSION:
            raise ArtifactError(
                f"{self.name} has format {header.version}, which is newer than the format {FORMAT_VERSION} that "
                "this Tensorkiln reads. Upgrade Tensorkiln, or compile the model again with this one."
            )
        if header.pack() != start:
            raise self._damaged("its header does not match the checksum")
        if size < header.size:
            raise self._damaged(f"it is cut short, at {size:,} of {header.size:,} bytes")
        if size > header.size and self.path:
            raise self._damaged(f"it has {size:,} bytes, but was written with {header.size:,}")
        return header

    def _read(self, span: Span) -> bytes:
        return bytes(self._view[span.offset : span.offset + span.nbytes])

    def _checksum(self, start: int, end: int) -> int:
        checksum = xxh3_64()
        for chunk in self._chunks(start, end):
            checksum.update(chunk)
        return checksum.intdigest()

    def _chunks(self, start: int, end: int) -> Iterator[memoryview]:
        """Passes over a range without leaving it resident: a run may need few rows of a large embedding table."""
        for first in range(start - start % _CHUNK, end, _CHUNK):
            last = min(first + _CHUNK, end)
            yield self._view[max(first, start) : last]
            if self.is_mapped and isinstance(self._memory, mmap.mmap):
                system.unload_file_pages(self._memory, first, last - first)


def check_lease(lease: Lease | None) -> None:
    if lease and lease.is_lost:
        raise ArtifactError("the model's .kiln file was written over before it could be copied. Load it again.")


def _needs(name: str) -> str:
    if is_opencl(name):
        return "device='opencl'"
    return ", ".join(targets.missing(targets.named(name))) if name in targets.names() else "a newer Tensorkiln"


def _what_else(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the real file with `git lfs pull`."
    if start.startswith(b"\x08"):
        return "it looks like an ONNX model. Give it to `kiln.compile`."
    return f"it starts with {start[: len(MAGIC)]!r}, and not {MAGIC!r}."

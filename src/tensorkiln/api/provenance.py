"""What a model retains of its source, for the diagnostics and for specialising."""

from __future__ import annotations

import mmap
from contextlib import suppress
from pathlib import Path

from tensorkiln.errors import SourceNeededError
from tensorkiln.frontends.source import Frontend, Source
from tensorkiln.runtime.files.snapshots import spilled

_MAX_COPY = 64 << 20


class Provenance:
    """Keeps no weights in memory: a file is remembered by its path, and large bytes spill to a temporary file."""

    def __init__(self, source: Source | None = None) -> None:
        #: The source, if it is a file.
        self.file: Source | None = None
        #: Whether that file is a temporary one, which goes with this object.
        self.owns_file = False
        #: The source, if it is a model in memory.
        self.frontend: Frontend | None = None
        self._content: bytes | mmap.mmap | None = None
        if source:
            self.remember(source)

    def remember(self, source: Source) -> None:
        self.file = source if source.files else None
        if isinstance(source.content, Frontend):
            self.frontend = source.content.retained()
        elif isinstance(source.content, bytes):
            with suppress(OSError):
                self._content = spilled(source.content)

    def pin(self, source: Source) -> None:
        """For a model that cannot run without its source, whose file may change or go before it is called."""
        if isinstance(source.content, Frontend):
            self.frontend = self.frontend or source.content
        elif isinstance(source.content, bytes):
            self._content = self._content or source.content
        elif (files := source.files) and self.source_bytes <= _MAX_COPY:
            with suppress(OSError):
                self._content = spilled(bytes(files.read(files.path)))

    @property
    def source_bytes(self) -> int:
        """The size of the model's file, without its external data."""
        if self.file and (files := self.file.files):
            version = files.versions.get(files.path)
            return version.identity.size if version else 0
        return len(self._content) if self._content else 0

    @property
    def paths(self) -> list[Path]:
        return self.file.paths if self.file else []

    def has_file(self) -> bool:
        """Whether the file and its external data are still as they were."""
        return self.file is not None and self._changed_file() is None

    def source(self) -> Source:
        """The model as it was. The file is preferred to a copy, since any external data lies beside it."""
        if self.frontend:
            return Source(self.frontend)
        if self.file:
            if (changed := self._changed_file()) is None:
                return self.file
            if self._content is None or len(self.paths) > 1:
                raise SourceNeededError(f"'{changed}' has changed or gone since it was compiled. Compile it again")
        if self._content is None:
            raise SourceNeededError("the model was given in memory, and could not be kept. Compile it from a file")
        return Source(bytes(self._content))

    def _changed_file(self) -> Path | None:
        return self.file.files.changed() if self.file and self.file.files else None

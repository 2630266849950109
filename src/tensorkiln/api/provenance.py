"""What a model remembers of where it came from, for the diagnostics and for compiling it again."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.api.options import Request
from tensorkiln.api.sources import Source
from tensorkiln.errors import SourceNeededError

if TYPE_CHECKING:
    from tensorkiln import pipeline

_LARGEST_IN_MEMORY = 4 << 20
_LARGEST_COPY = 64 << 20


class Stopwatch:
    """The seconds of each phase of a start. A phase lasts until the next begins."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._phase: str | None = None
        self._since = 0.0

    def begin(self, phase: str | None) -> None:
        now = time.perf_counter()
        if self._phase:
            self.seconds[self._phase] = self.seconds.get(self._phase, 0.0) + now - self._since
        self._phase, self._since = phase, now

    def stop(self) -> None:
        self.begin(None)

    def following(self, progress: Callable[[str], None]) -> Callable[[str], None]:
        def step(phase: str) -> None:
            self.begin(phase)
            progress(phase)

        return step


class Provenance:
    """Keeps no weights in memory: a file is remembered by its path, and large bytes wait in a file with no name."""

    def __init__(
        self, source: Source | None = None, request: Request | None = None, *, uses_cache: bool = False
    ) -> None:
        self.startup = Stopwatch()
        self.request = request
        self.uses_cache = uses_cache
        #: Reads the source again, if that is neither a file nor bytes.
        self.remake: Callable[[], pipeline.Source] | None = None
        #: What the cache knows such a source by.
        self.key: bytes | None = None
        #: The source, if it is a file.
        self.file: Source | None = None
        self.is_held = False
        #: Whether the file goes with this object.
        self.owns_file = False
        self._content: bytes | mmap.mmap | Source | None = None
        if source:
            self.remember(source)

    def remember(self, source: Source) -> None:
        self.file = source if source.files else None
        with suppress(OSError):
            if isinstance(source.content, bytes):
                self._content = _set_aside(source.content)
            elif source.is_loose:
                self._content = source

    @property
    def source_bytes(self) -> int:
        """The size of the ONNX model, without its external data."""
        if self.file and (files := self.file.files):
            version = files.versions.get(files.path)
            return version.identity.size if version else 0
        return len(self._content) if isinstance(self._content, bytes | mmap.mmap) else 0

    @property
    def paths(self) -> list[Path]:
        return self.file.paths if self.file else []

    def has_file(self) -> bool:
        """Whether the file and its external data are still as they were."""
        return self.file is not None and self._changed_file() is None

    def hold(self, source: Source) -> None:
        """For a model that cannot run without its source, whose file may change or go before it is called."""
        self.is_held = True
        if self.file is None or (files := self.file.files) is None:
            self._content = self._content or source
        elif self.source_bytes <= _LARGEST_COPY:
            with suppress(OSError):
                self._content = _set_aside(bytes(files.read(files.path)))

    def source(self) -> Source:
        """The ONNX model as it was. The file is preferred to a copy, since any external data lies beside it."""
        if self.file:
            if (changed := self._changed_file()) is None:
                return self.file
            if self._content is None or len(self.paths) > 1:
                raise SourceNeededError(f"'{changed}' has changed or gone since it was compiled. Compile it again")
        if self._content is None:
            raise SourceNeededError("the model was given in memory, and could not be kept. Compile it from a file")
        return self._content if isinstance(self._content, Source) else Source(bytes(self._content))

    def recall(self) -> tuple[pipeline.Source, pipeline.Options]:
        """What the model was compiled from."""
        if self.request is None:
            raise SourceNeededError(SourceNeededError.ARTIFACT)
        return self.remake() if self.remake else self.source().for_compiler(), self.request.for_pipeline()

    def _changed_file(self) -> Path | None:
        return self.file.files.changed() if self.file and self.file.files else None


def _set_aside(content: bytes) -> bytes | mmap.mmap:
    if len(content) <= _LARGEST_IN_MEMORY:
        return content
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

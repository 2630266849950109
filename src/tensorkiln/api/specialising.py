"""A model whose ranks or axes depend on the values of some inputs, and which compiles once for each set of them."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from tensorkiln.api.building import model_for
from tensorkiln.api.feeds import listed
from tensorkiln.api.model import Model
from tensorkiln.api.options import Request
from tensorkiln.api.sources import Source
from tensorkiln.dtypes import Array
from tensorkiln.errors import ArtifactError, ModelError, NeedsValues, UnsupportedError
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.runtime.files import Identity
from tensorkiln.runtime.mapped import MappedArtifact
from tensorkiln.runtime.watching import Watch

_MOST_VARIANTS = 64


class SpecialisingModel(Model):
    def __init__(
        self, source: Source, request: Request, need: NeedsValues, *, threads: int | None, cache: bool
    ) -> None:
        assert need.manifest is not None
        super().__init__(MappedArtifact.in_memory(Artifact(need.manifest, [])), threads=threads)
        self._source, self._request, self._cache = _HeldSource(source), request, cache
        self._deciding = set(need.names)
        self._needs_shapes = not need.names
        self._examples: dict[object, dict[str | int, tuple[int, ...]]] = {}
        self._variants: dict[str, Model] = {}
        self._lock = threading.Lock()

    def run(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None, *, out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        return self._run(feeds, outputs, out)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        feeds = self._by_name(positional, named)
        return self.specialised(feeds)(**feeds)

    def stream(self, state: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> NoReturn:
        raise UnsupportedError(f"the model cannot be streamed: {self._obstacle()}")

    def save(self, path: str | os.PathLike[str]) -> None:
        raise ArtifactError(f"the model cannot be saved: {self._obstacle()}")

    def specialised(self, feeds: Mapping[str, Any]) -> Model:
        """The model that is compiled for these inputs' values."""
        return self._specialised_on(self._arrays(feeds))

    def _prepared(self, feeds: Mapping[str, Any]) -> tuple[Model, Mapping[str, Any]]:
        return self.specialised(feeds)._prepared(feeds)

    def _specialised_on(self, arrays: Mapping[str, Array]) -> Model:
        shapes: dict[str | int, tuple[int, ...]]
        shapes = {port.name: arrays[port.name].shape for port in self.inputs if not port.is_container}
        # Ranks follow from the inputs' ranks and from which of their sizes are 1, so one example serves all alike.
        kind = tuple(tuple(size == 1 for size in shape) for shape in shapes.values())
        with self._lock:
            while True:
                request = replace(self._request, fixed_values={name: arrays[name].copy() for name in self._deciding})
                if self._needs_shapes:
                    request = replace(request, example_shapes=self._examples.get(kind, shapes))
                try:
                    model = self._variant(request)
                except NeedsValues as need:
                    if self._deciding.issuperset(need.names) and (need.names or self._needs_shapes):
                        raise
                    self._deciding.update(need.names)
                    self._needs_shapes |= not need.names
                else:
                    self._examples.setdefault(kind, shapes)
                    return model

    def _run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Array] | None = None,
        watch: Watch | None = None,
    ) -> dict[str, Array]:
        return self.specialised(feeds)._run(feeds, outputs, out, watch)

    def _obstacle(self) -> str:
        if not self._deciding:
            return "a rank in it depends on the shapes of its inputs. Compile it with example_inputs= or shapes=."
        return (
            f"a rank or an axis in it depends on the values of {listed(sorted(self._deciding))}, so it is compiled "
            "anew for each.\nThose values must be fixed: make them constants of the ONNX model."
        )

    def _variant(self, request: Request) -> Model:
        """Keeps the variants in the order of their last use, and lets go of the oldest."""
        key = request.key()
        model = self._variants.pop(key, None)
        if model is None:
            model = model_for(self._source.get(), request, threads=self._threads, cache=self._cache)
        self._variants[key] = model
        if len(self._variants) > _MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return model


class _HeldSource:
    """The source as it was when `compile` was called. Its file may have changed or gone by the time it is needed."""

    _LARGEST_COPY = 64 << 20

    def __init__(self, source: Source) -> None:
        self._source = source
        self._identity: Identity | None = None
        self._copy: bytes | None = None
        if isinstance(source.content, Path):
            self._identity = Identity.of(source.content.stat())
            if self._identity.size <= self._LARGEST_COPY:
                self._copy = source.content.read_bytes()

    def get(self) -> Source:
        """Prefers the file, beside which any external data lies."""
        path = self._source.content
        if not isinstance(path, Path) or (path.exists() and Identity.of(path.stat()) == self._identity):
            return self._source
        if self._copy is None:
            raise ModelError(f"'{path}' has changed or gone, and new input values need it. Compile the model again.")
        return Source(self._copy)

"""As much of a model's source as goes into its pickle."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tensorkiln.api.provenance import Provenance
from tensorkiln.api.sources import Source
from tensorkiln.errors import ModelError, SourceNeededError
from tensorkiln.runtime.files.snapshots import Buffer

#: A source that the model can run without goes along only up to this size, with its external data.
_LARGEST_SPARE = 16 << 20

Wrap = Callable[[Any], Any]


@dataclass
class Luggage:
    #: Where the ONNX file lay. It is used only if it is still that very file.
    file: Source | None = None
    content: Any = None
    #: The contents of the files of external data, by the model's names for them.
    external: dict[str, Any] = field(default_factory=dict)
    #: A module's fingerprint, and its way to be traced again. That is a pickle of its own, which only an overflow
    #: opens, so that a receiver without the module's class can still run the model.
    key: bytes | None = None
    remake: bytes | None = None
    #: Whether the model has no code until it is called.
    is_held: bool = False

    @staticmethod
    def of(provenance: Provenance, wrap: Wrap, *, is_needed: bool) -> Luggage:
        luggage = Luggage(
            None if provenance.owns_file else provenance.file, key=provenance.key, is_held=provenance.is_held
        )
        if provenance.remake:
            # A module may hold anything, and each thing refuses with an error of its own.
            with suppress(Exception):
                luggage.remake = pickle.dumps(provenance.remake) if is_needed else None
        elif is_needed or provenance.source_bytes <= _LARGEST_SPARE:
            try:
                content, external = _contents(provenance)
            except SourceNeededError:
                if provenance.is_held:
                    raise
                return luggage
            if is_needed or len(content) + sum(map(len, external.values())) <= _LARGEST_SPARE:
                luggage.content, luggage.external = wrap(content), {name: wrap(x) for name, x in external.items()}
        return luggage

    def unpack_into(self, provenance: Provenance) -> None:
        provenance.key, provenance.file = self.key, self.file
        if self.key:
            provenance.remake = partial(_remade, self.remake)
        elif self.content is not None and not provenance.has_file():
            provenance.remember(self._written(provenance) if self.external else Source(bytes(self.content)))
        if self.is_held:
            provenance.hold(provenance.source())

    def _written(self, owner: Provenance) -> Source:
        """External data needs a folder, which lasts as long as its owner."""
        folder = Path(tempfile.mkdtemp(prefix="tensorkiln-"))
        weakref.finalize(owner, _remove, folder, os.getpid())
        owner.owns_file, model = True, folder / f"{folder.name}.onnx"
        for name, content in {**self.external, model.name: self.content}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return Source(model)


def _contents(provenance: Provenance) -> tuple[Buffer, dict[str, Buffer]]:
    source = provenance.source().whole()
    if isinstance(source.content, bytes):
        return source.content, {}
    if (files := source.files) is None:
        raise SourceNeededError("a ModelProto of more than 2 GB cannot be pickled. Compile the model from a file")
    from tensorkiln.frontends.onnx.declarations import external_locations
    from tensorkiln.frontends.onnx.file.tensors import external_path

    try:
        content = files.read(files.path)
        locations = external_locations(files) if content.find(b"location") >= 0 else ()
        return content, {location: files.read(external_path(files.path, location)) for location in locations}
    except (OSError, ModelError) as error:
        raise SourceNeededError(f"'{source.content}' cannot be read with all its data: {error}") from None


def _remade(pickled: bytes | None) -> Any:
    if pickled is None:
        raise SourceNeededError("the module did not come with the pickle. Compile it in this process")
    try:
        remake = pickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        raise SourceNeededError(f"the module cannot be unpickled in this process: {error}") from None
    return remake()


def _remove(folder: Path, maker: int) -> None:
    """A child of `fork` must leave it to its parent."""
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)

"""Falling back to fp32 for the tensors that overflow under `precision="fp16"`: finding them, and remembering them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensorkiln import settings
from tensorkiln.api.build import build_artifact
from tensorkiln.api.options import runnable_target
from tensorkiln.dtypes import Array
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions, RuntimeConfig, sha256
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.artifact.program import Manifest
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.failures import RangeError
from tensorkiln.runtime.files.sources import SourceFiles

_MAX_NAMES_SHOWN = 6


class OverflowRecord:
    """The tensors of one model that have overflowed, in this process or, through the cache, in any."""

    def __init__(self, source: Source | None, config: RuntimeConfig, known: Iterable[str] = ()) -> None:
        self._config = config
        self._names = dict.fromkeys(known)
        #: The digests of the example inputs that have been run.
        self._examples: set[str] = set()
        self._notes = CacheFolder(settings.cache_folder()).notes
        self._subject: str | None = None
        identity = source.cache_identity if source and config.uses_cache else None
        with suppress(OSError):
            if isinstance(identity, SourceFiles):
                # Two files may differ in nothing but the external weights that lie beside them.
                self._subject = f"fp16 ranges of {identity.path!r} {identity.digest(identity.path, self._notes)}"
            elif identity is not None:
                self._subject = f"fp16 ranges of {sha256(identity)}"

    def applied_to(self, options: CompileOptions) -> CompileOptions:
        self._recall()
        return replace(options, kept_in_fp32=tuple(self._names))

    def add_from_examples(
        self, source: Source, options: CompileOptions, artifact: MappedArtifact, examples: Sequence[Array]
    ) -> bool:
        """Whether they showed any. Examples are run once, and not again when the model comes from the cache."""
        if (digest := _digest(examples)) in self._examples:
            return False
        large = None
        if artifact.best_target() or self._config.device != "cpu":
            with suppress(RangeError):
                large = self._find_large(artifact, artifact, examples)
        large = self._scan(source, options, artifact, examples) if large is None else large
        self._examples.add(digest)
        self._add(large)
        return bool(large)

    def add_from_failure(
        self, source: Source, options: CompileOptions, artifact: MappedArtifact, inputs: Sequence[Array], first: str
    ) -> None:
        """A run ends at its first overflow, and others may lie behind it."""
        self._add([first, *self._scan(source, options, artifact, inputs)])

    def _scan(
        self, source: Source, options: CompileOptions, artifact: MappedArtifact, inputs: Sequence[Array]
    ) -> list[str]:
        """One run with every activation in fp32 finds them all at once."""
        options = replace(options, targets=(runnable_target(options, self._config.device),), kept_in_fp32=None)
        in_fp32 = build_artifact(source, options, uses_cache=False)
        return self._find_large(artifact, in_fp32, [np.asarray(array, order="C") for array in inputs])

    def _find_large(self, in_fp16: MappedArtifact, to_run: MappedArtifact, inputs: Sequence[Array]) -> list[str]:
        from tensorkiln.diagnostics.ranges import checked_tensors, find_large

        return find_large(Executable(to_run, self._config).runner, inputs, checked_tensors(in_fp16))

    def _add(self, names: Iterable[str]) -> None:
        self._recall()
        self._names |= dict.fromkeys(names)
        if self._subject:
            self._notes.remember(self._subject, {"wide": list(self._names), "examples": sorted(self._examples)})

    def _recall(self) -> None:
        if self._subject and (note := self._notes.recall(self._subject)):
            self._names |= dict.fromkeys(note["wide"])
            self._examples.update(note["examples"])


def tensors_kept_in_fp32(manifest: Manifest | Json) -> list[str]:
    """Each with its node or module unless its name tells that."""
    pairs = manifest.get("kept_wide", {}).items()
    return [f"'{name}'" + (f" of '{node}'" if node and node not in name else "") for name, node in pairs]


def warn_of_fallback(artifact: MappedArtifact) -> None:
    if names := tensors_kept_in_fp32(artifact.manifest):
        hidden = len(names) - _MAX_NAMES_SHOWN
        shown = ", ".join(names[:_MAX_NAMES_SHOWN])
        rest = f", and {hidden} more, which `kiln inspect` lists" if hidden > 0 else ""
        message = f"{artifact.manifest['precision']} has too little range for these tensors, so they are kept in fp32"
        warnings.warn(f"{message}: {shown}{rest}.", RuntimeWarning, stacklevel=2)


def _digest(arrays: Sequence[Array]) -> str:
    return sha256(repr([array.shape for array in arrays]).encode(), *(array.tobytes() for array in arrays))

"""Keeping `precision="fp16"` finite: the tensors that overflow are found, and the model is compiled with those wide."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensorkiln import settings
from tensorkiln.api.options import Request
from tensorkiln.dtypes import Array
from tensorkiln.errors import SourceNeededError
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.failures import RangeError
from tensorkiln.runtime.files.sources import SourceFiles
from tensorkiln.runtime.runner import Runner

_MOST_NAMES_SHOWN = 6

#: Compiles the same source under a request, which is told whether the result becomes the model's own.
Recompile = Callable[[Request, bool], MappedArtifact]


class OverflowRecord:
    """What runs have shown of one model, in this process or, through the cache, in any."""

    def __init__(self, content: SourceFiles | bytes | None) -> None:
        """`content` is what the cache knows the model by. With None, the cache is not used."""
        self.wide: dict[str, None] = {}
        self._examples: set[str] = set()
        self._notes = CacheFolder(settings.cache_folder()).notes
        self._subject: str | None = None
        with suppress(OSError):
            if isinstance(content, SourceFiles):
                # Two files may differ in nothing but the external weights that lie beside them.
                self._subject = f"fp16 ranges of {content.path!r} {content.digest(content.path, self._notes)}"
            elif content is not None:
                self._subject = f"fp16 ranges of {hashlib.sha256(content).hexdigest()}"
        self._recall()

    def applied_to(self, request: Request) -> Request:
        return replace(request, wide=tuple(self.wide))

    def cover(self, examples: Sequence[Array]) -> bool:
        return _digest(examples) in self._examples

    def add(self, names: Iterable[str], examples: Sequence[Array] | None = None) -> None:
        self._recall()
        self.wide |= dict.fromkeys(names)
        if examples is not None:
            self._examples.add(_digest(examples))
        if self._subject:
            self._notes.remember(self._subject, {"wide": list(self.wide), "examples": sorted(self._examples)})

    def _recall(self) -> None:
        if self._subject and (note := self._notes.recall(self._subject)):
            self.wide |= dict.fromkeys(note["wide"])
            self._examples.update(note["examples"])


class Widener:
    """Gives a model the artifact that suits its inputs."""

    def __init__(
        self,
        findings: OverflowRecord,
        request: Request,
        runner_for: Callable[[MappedArtifact], Runner],
        recompile: Recompile,
    ) -> None:
        self._findings, self._request, self._runner_for, self._recompile = findings, request, runner_for, recompile

    def for_examples(self, artifact: MappedArtifact, examples: Sequence[Array]) -> MappedArtifact:
        """Examples are run once, and not again when the model comes from the cache."""
        if self._findings.cover(examples):
            return artifact
        from tensorkiln.diagnostics.ranges import checked_tensors, find_large

        large = None
        if artifact.best_target() or self._request.device != "cpu":
            with suppress(RangeError):
                large = find_large(self._runner_for(artifact), examples, checked_tensors(artifact))
        large = self._survey(artifact, examples) if large is None else large
        self._findings.add(large, examples)
        return self._rebuilt() if large else artifact

    def after(self, overflow: RangeError, artifact: MappedArtifact, inputs: Sequence[Array]) -> MappedArtifact:
        try:
            self._findings.add([overflow.tensor, *self._survey(artifact, inputs)])
            return self._rebuilt()
        except SourceNeededError as error:
            raise RangeError(overflow.tensor, overflow.fault, f"It can be kept wide, and {error}") from None

    def _survey(self, artifact: MappedArtifact, inputs: Sequence[Array]) -> list[str]:
        """A run ends at its first overflow. One with every activation wide finds them all at once."""
        from tensorkiln.diagnostics.ranges import checked_tensors, find_large

        names = checked_tensors(artifact)
        wide = self._recompile(replace(self._request, targets=(self._request.target_here(),), wide=None), False)
        arrays = [np.asarray(array, order="C") for array in inputs]
        return find_large(self._runner_for(wide), arrays, names)

    def _rebuilt(self) -> MappedArtifact:
        return self._recompile(self._findings.applied_to(self._request), True)


def wide_tensors(manifest: Json) -> list[str]:
    """Those that were kept wide, each with its node or module unless its name tells that."""
    pairs = manifest.get("kept_wide", {}).items()
    return [f"'{name}'" + (f" of '{node}'" if node and node not in name else "") for name, node in pairs]


def warn_of_wide(artifact: MappedArtifact) -> None:
    if names := wide_tensors(artifact.manifest):
        hidden = len(names) - _MOST_NAMES_SHOWN
        shown = ", ".join(names[:_MOST_NAMES_SHOWN])
        rest = f", and {hidden} more, which `kiln inspect` lists" if hidden > 0 else ""
        message = f"{artifact.manifest['precision']} has too little range for these tensors, so they are kept in fp32"
        warnings.warn(f"{message}: {shown}{rest}.", RuntimeWarning, stacklevel=2)


def _digest(arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256(repr([array.shape for array in arrays]).encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()

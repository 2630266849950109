"""A model compiled once more from its source, for the rare calls that its own code cannot serve."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorkiln.api.options import Request
from tensorkiln.api.provenance import Provenance
from tensorkiln.errors import InputError, ReshapeError, SourceNeededError
from tensorkiln.runtime.group import RunnerGroup
from tensorkiln.runtime.process.locks import Lock, made_once

if TYPE_CHECKING:
    from tensorkiln.api.model import Model


class Variants:
    def __init__(self, provenance: Provenance, threads: int | None, group: RunnerGroup) -> None:
        self._provenance, self._threads, self._group = provenance, threads, group
        self._models: dict[str, Model] = {}
        self._lock = Lock()

    def overriding(self, names: Set[str]) -> Model | None:
        """The model in which those of the names that are initialisers among the inputs are fed, if any are."""
        request = self._provenance.request
        if not names or request is None:
            return None
        try:
            fed = self._overridable.intersection(names).difference(request.fed)
        except SourceNeededError as error:
            name = min(map(repr, names))
            raise InputError(f"the model has no input {name}. If that is an initialiser, {error}") from None
        if not fed:
            return None
        return self._model(replace(request, fed=tuple(sorted({*request.fed, *fed}))))

    def after(self, error: ReshapeError) -> Model:
        """The model in which the nodes at fault look at every entry of their shapes."""
        request = self._provenance.request
        if request is None or set(error.nodes) <= set(request.exact_reshapes):
            raise error
        return self._model(replace(request, exact_reshapes=tuple(sorted({*request.exact_reshapes, *error.nodes}))))

    @made_once
    def _overridable(self) -> frozenset[str]:
        from tensorkiln.frontends.onnx.file.source import open_model
        from tensorkiln.frontends.onnx.reader import overridable_in

        source = self._provenance.source()
        return overridable_in(open_model(source.files or source.content)[0])

    def _model(self, request: Request) -> Model:
        from tensorkiln.api.compiling import compile_source

        with self._lock:
            if (key := request.key()) not in self._models:
                source, cache = self._provenance.source(), self._provenance.uses_cache
                self._models[key] = compile_source(source, request, threads=self._threads, cache=cache)
                self._models[key]._join(self._group)
            return self._models[key]

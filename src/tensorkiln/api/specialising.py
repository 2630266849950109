"""A model whose ranks or axes depend on the values or sizes of inputs, and which compiles once for each set of them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tensorkiln.api.building import model_for
from tensorkiln.api.feeds import arrays_for, listed
from tensorkiln.api.model import Model
from tensorkiln.api.options import Request
from tensorkiln.api.provenance import Provenance
from tensorkiln.api.sources import Source
from tensorkiln.dtypes import Array
from tensorkiln.errors import ArtifactError, InputError, NeedsValues, UnsupportedError
from tensorkiln.runtime.artifact.format import ANY_RANK, Artifact
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.failures import format_shape
from tensorkiln.runtime.hooks import Watch

_MOST_CASES = 64


class SpecialisingModel(Model):
    def __init__(
        self, source: Source, request: Request, need: NeedsValues, *, threads: int | None, cache: bool
    ) -> None:
        assert need.manifest is not None
        provenance = Provenance(source, request, uses_cache=cache)
        provenance.hold(source)
        super().__init__(MappedArtifact.in_memory(Artifact(need.manifest, [])), threads=threads, provenance=provenance)
        self._unpacked(need=need, needs_shapes=False)

    def _unpacked(self, **extras: Any) -> None:
        assert self._provenance.request
        self._request = self._provenance.request
        self._deciding: set[str] = set()
        self._deciding_axes: set[tuple[str, int]] = set()
        self._needs_shapes: bool = extras["needs_shapes"]
        self._learn(extras["need"])
        self._examples: dict[object, dict[str | int, tuple[int, ...]]] = {}
        self._cases: dict[str, Model] = {}

    def _packed(self) -> dict[str, Any]:
        """Not the cases, which the receiver finds in its cache or compiles."""
        return {"need": NeedsValues(self._deciding, self._deciding_axes), "needs_shapes": self._needs_shapes}

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        keep_on_device: bool = False,
    ) -> dict[str, Any]:
        return self._run(feeds, outputs, out, keep=keep_on_device)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        feeds = self._by_name(positional, named)
        return self.specialised(feeds)(**feeds)

    def stream(self, state: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> NoReturn:
        raise UnsupportedError(f"the model cannot be streamed: {self._obstacle()}")

    def save(self, path: str | os.PathLike[str]) -> None:
        raise ArtifactError(f"the model cannot be saved: {self._obstacle()}")

    def specialised(self, feeds: Mapping[str, Any]) -> Model:
        """The model that is compiled for these inputs' values."""
        if model := self._overriding(feeds):
            return model._prepared(feeds)[0]
        arrays = arrays_for(self.inputs, feeds, self._device)
        return self._specialised_on({port.name: array for port, array in zip(self.inputs, arrays, strict=True)})

    def _prepared(self, feeds: Mapping[str, Any]) -> tuple[Model, Mapping[str, Any]]:
        return self.specialised(feeds)._prepared(feeds)

    def _specialised_on(self, arrays: Mapping[str, Array]) -> Model:
        for port in self.inputs:
            if not port.is_container and port.shape != ANY_RANK and len(port.shape) != arrays[port.name].ndim:
                given, taken = arrays[port.name].shape, format_shape(port.shape)
                raise InputError(f"input '{port.name}' has shape {given}, but the model takes {taken}.")
        shapes: dict[str | int, tuple[int, ...]]
        shapes = {port.name: arrays[port.name].shape for port in self.inputs if not port.is_container}
        # Ranks follow from the inputs' ranks and from which of their sizes are 1, so one example serves all alike.
        kind = tuple(tuple(size == 1 for size in shape) for shape in shapes.values())
        with self._lock:
            while True:
                values = {name: np.array(arrays[name]) for name in self._deciding}
                sizes = {
                    (name, axis): arrays[name].shape[axis]
                    for name, axis in self._deciding_axes
                    if name in arrays and axis < arrays[name].ndim
                }
                request = replace(self._request, fixed_values=values, fixed_sizes=sizes)
                if self._needs_shapes:
                    request = replace(request, example_shapes=self._examples.get(kind, shapes))
                try:
                    model = self._case(request)
                except NeedsValues as need:
                    if not self._learn(need):
                        raise
                else:
                    self._examples.setdefault(kind, shapes)
                    return model

    def _learn(self, need: NeedsValues) -> bool:
        """Whether it is news."""
        before = len(self._deciding), len(self._deciding_axes), self._needs_shapes
        self._deciding.update(need.names)
        self._deciding_axes.update(need.axes)
        self._needs_shapes |= not need.names and not need.axes
        return before != (len(self._deciding), len(self._deciding_axes), self._needs_shapes)

    def _run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        watch: Watch | None = None,
        keep: bool = False,
    ) -> dict[str, Any]:
        return self.specialised(feeds)._run(feeds, outputs, out, watch, keep)

    def _obstacle(self) -> str:
        if self._deciding_axes and not self._deciding:
            names = listed(sorted({name for name, _ in self._deciding_axes}))
            return f"a rank or an axis in it depends on the sizes of {names}. Fix them with shapes=."
        if not self._deciding:
            return "a rank in it depends on the shapes of its inputs. Compile it with example_inputs= or shapes=."
        return (
            f"a rank or an axis in it depends on the values of {listed(sorted(self._deciding))}, so it is compiled "
            "anew for each.\nThose values must be fixed: make them constants of the ONNX model."
        )

    def _case(self, request: Request) -> Model:
        """Keeps the models in the order of their last use, and lets go of the oldest."""
        key, provenance = request.key(), self._provenance
        model = self._cases.pop(key, None)
        if model is None:
            model = model_for(provenance.source(), request, threads=self._threads, cache=provenance.uses_cache)
            model._join(self._group)
        self._cases[key] = model
        if len(self._cases) > _MOST_CASES:
            del self._cases[next(iter(self._cases))]
        return model

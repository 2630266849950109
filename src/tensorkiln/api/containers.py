"""A model that takes or gives sequences, as lists of arrays, or optionals, which are None when they are empty."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np

from tensorkiln.api.feeds import Port, arrays_for, as_input, checked_outputs, listed, unknown_name
from tensorkiln.api.model import Model
from tensorkiln.api.specialising import SpecialisingModel
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.containers import ABSENT, part_name
from tensorkiln.runtime.hooks import Watch


class ContainerModel(SpecialisingModel):
    """It is compiled once for each length of its sequences. `runtime.containers` says what the compiled models take."""

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        results = tuple(self._run(self._by_name(positional, named)).values())
        return results[0] if len(results) == 1 else results

    def specialised(self, feeds: Mapping[str, Any]) -> Model:
        return self._prepared(feeds)[0]

    def _run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        watch: Watch | None = None,
        keep: bool = False,
    ) -> dict[str, Any]:
        wanted = checked_outputs(self.outputs, self._output_names if outputs is None else outputs)
        model, tensors = self._prepared(feeds)
        results = model._run(tensors, None, out, watch)
        outcome = {
            name: _assembled(name, results) if self.outputs[number].is_container else results[name]
            for name, number in wanted
        }
        return {name: self._on_device(value) for name, value in outcome.items()} if keep else outcome

    def _on_device(self, value: Any) -> Any:
        """Containers are put together on the host."""
        if value is None:
            return None
        return list(map(self.to_device, value)) if type(value) is list else self.to_device(value)

    def _obstacle(self) -> str:
        names = listed(port.name for port in (*self.inputs, *self.outputs) if port.is_container)
        return f"that needs inputs and outputs that are only tensors, which {names} are not. Export it with tensors."

    def _prepared(self, feeds: Mapping[str, Any]) -> tuple[Model, Mapping[str, Array]]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"the inputs must be a dict by name, but they are of type {type(feeds).__name__}.")
        if model := self._overriding(feeds):
            return model._prepared(feeds)
        if unknown := feeds.keys() - self._input_names:
            raise InputError(unknown_name(unknown.pop(), "input", self.inputs))
        plain = [port for port in self.inputs if not port.is_container]
        arrays = arrays_for(plain, {port.name: feeds[port.name] for port in plain if port.name in feeds})
        tensors = {port.name: array for port, array in zip(plain, arrays, strict=True)}
        structures = {port.name: np.array(ABSENT) for port in self.outputs if port.is_container}
        for port in self.inputs:
            if port.is_container:
                items = _items(port, feeds.get(port.name))
                structures[port.name] = np.array(ABSENT if items is None else [x.ndim for x in items.values()], int)
                tensors |= items or {}
        return self._specialised_on(tensors | structures), tensors


def _items(port: Port, value: Any) -> dict[str, Array] | None:
    if value is None and port.is_optional:
        return None
    if value is None or (port.is_sequence and not isinstance(value, list | tuple)):
        given = "missing" if value is None else f"of type {type(value).__name__}"
        raise InputError(f"input '{port.name}' is a sequence, which takes a list of arrays, but it is {given}.")
    named = {part_name(port.name, place): item for place, item in enumerate(value if port.is_sequence else [value])}
    return {name: as_input(replace(port, name=name), item) for name, item in named.items()}


def _assembled(name: str, results: Mapping[str, Array]) -> Array | list[Array] | None:
    def part(which: str | int) -> Array | None:
        return results.get(part_name(name, which))

    if not part("present"):
        return None
    if (tensor := part("tensor")) is not None:
        return tensor
    if (joined := part("joined")) is None:
        return [results[item] for item in takewhile(results.__contains__, (part_name(name, n) for n in count()))]
    if (lengths := part("lengths")) is None:
        return [joined[place, ...] for place in range(len(joined))]
    pieces = np.split(joined, np.cumsum(lengths), int(results[part_name(name, "axis")]))
    return [np.ascontiguousarray(piece) for piece in pieces[:-1]]

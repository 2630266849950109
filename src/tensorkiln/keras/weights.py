"""Snapshots of a model's weights, which tell exactly whether any has changed since, however that was done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from xxhash import xxh3_128_digest

from tensorkiln.dtypes import Array
from tensorkiln.frontends.keras.backends import checked_backend


class Reading(NamedTuple):
    #: Equal only if the values are, for as long as `held` lives.
    token: object
    held: Any


class Watcher:
    """Each of the variables is Keras's, or on the TensorFlow back end TensorFlow's."""

    def __init__(self, variables: Sequence[Any]) -> None:
        backend = checked_backend()
        self._read = {"tensorflow": _tensorflow_reader, "jax": _jax_reader, "torch": _torch_reader}[backend](variables)
        self._is_conclusive = backend == "torch"
        self._readings = self._read()

    def changed(self) -> list[int]:
        """The places of those whose values differ from the last time."""
        before, self._readings = self._readings, self._read()
        return [
            place
            for place, (old, new) in enumerate(zip(before, self._readings, strict=True))
            if old.token != new.token and (self._is_conclusive or not _are_equal(old.held, new.held))
        ]

    def value(self, place: int) -> Array:
        """As it was last seen."""
        held = self._readings[place].held
        return held if isinstance(held, np.ndarray) else keras.ops.convert_to_numpy(held)


def _tensorflow_reader(variables: Sequence[Any]) -> Callable[[], list[Reading]]:
    """A variable is copied on write while anything holds its buffer, so an unchanged address proves it unchanged."""
    from tensorflow.python.eager.context import context
    from tensorflow.python.eager.execute import execute

    from tensorkiln.frontends.tensorflow.functions import view_of

    handles = [variable.handle for variable in variables]
    attributes = ("N", len(handles), "dtypes", [variable.dtype.as_datatype_enum for variable in variables])

    def read() -> list[Reading]:
        tensors = execute(b"_ReadVariablesOp", len(handles), handles, attributes, context()) if handles else []
        return [Reading(view.ctypes.data, view) for view in map(view_of, tensors)]

    return read


def _jax_reader(variables: Sequence[Any]) -> Callable[[], list[Reading]]:
    """An array never changes, but training may donate its buffer, so its values are kept apart."""
    known: dict[int, tuple[Any, Array]] = {}

    def reading(place: int, value: Any) -> Reading:
        if place not in known or known[place][0] is not value:
            known[place] = value, np.array(value)
        return Reading(id(known[place][1]), known[place][1])

    return lambda: [reading(place, variable.value) for place, variable in enumerate(variables)]


def _torch_reader(variables: Sequence[Any]) -> Callable[[], list[Reading]]:
    """A write through `.data` leaves no mark on a tensor, so it takes a checksum."""
    from tensorkiln.runtime.torch_tensors import as_array

    def read() -> list[Reading]:
        arrays = [as_array(variable.value.detach().cpu()) for variable in variables]
        return [Reading(xxh3_128_digest(_bytes_of(array).data), array) for array in arrays]

    return read


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _are_equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.array_equal(_bytes_of(a), _bytes_of(b))

"""Writing outputs into memory that the caller gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from tensorkiln.api.feeds import Port, is_plain, unknown_name
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError


class Destinations:
    """Kernels write straight into an array that is row-major and overlaps no input. Any other is filled afterwards."""

    def __init__(self, ports: Sequence[Port], out: Mapping[str, Array], inputs: Sequence[Array]) -> None:
        if type(out) is not dict and not isinstance(out, Mapping):
            raise InputError(f"out must be a dict of arrays by output name, but it is of type {type(out).__name__}.")
        self._ports, self._inputs = ports, inputs
        numbers = {port.name: number for number, port in enumerate(ports)}
        for name, array in out.items():
            if name not in numbers:
                raise InputError(unknown_name(name, "output", ports))
            _check(ports[numbers[name]], array)
        for (name, array), (other_name, other) in combinations(out.items(), 2):
            if np.shares_memory(array, other):
                raise InputError(f"out['{name}'] and out['{other_name}'] share memory. Give each output its own.")
        self._arrays = {numbers[name]: array for name, array in out.items()}

    def provide(self, number: int, shape: tuple[int, ...]) -> Array | None:
        array = self._arrays.get(number)
        if array is None:
            return None
        if array.shape != shape:
            name = self._ports[number].name
            raise InputError(f"out['{name}'] has shape {array.shape}, but for these inputs the output has {shape}.")
        is_direct = is_plain(array) and not any(np.may_share_memory(array, given) for given in self._inputs)
        return array if is_direct else None

    def fill(self, results: list[Array]) -> None:
        """Put the caller's arrays among the results."""
        for number, array in self._arrays.items():
            if results[number] is not array:
                array[...] = results[number]
                results[number] = array


def _check(port: Port, array: object) -> None:
    if not isinstance(array, np.ndarray):
        raise InputError(f"out['{port.name}'] must be a NumPy array, but it is of type {type(array).__name__}.")
    if array.dtype != port.dtype:
        raise InputError(f"out['{port.name}'] has type {array.dtype}, but the output has {port.dtype}.")
    if not array.flags.writeable:
        raise InputError(f"out['{port.name}'] is read-only.")

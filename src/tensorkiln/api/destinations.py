"""Writing outputs into memory that the caller gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.api.feeds import Port, has_masked_elements, is_plain, unknown_name
from tensorkiln.api.residents import HostTensor
from tensorkiln.errors import InputError
from tensorkiln.runtime.opencl.tensors import DeviceTensor, empty, owner

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device


class Destinations:
    """Kernels write straight into an array that is row-major and overlaps no input. Any other is filled afterwards."""

    def __init__(
        self, ports: Sequence[Port], out: Mapping[str, Any], inputs: Sequence[Any], device: Device | None = None
    ) -> None:
        if type(out) is not dict and not isinstance(out, Mapping):
            raise InputError(f"out must be a dict of arrays by output name, but it is of type {type(out).__name__}.")
        self._ports, self._inputs = ports, inputs
        numbers = {port.name: number for number, port in enumerate(ports)}
        memories = {name: given._array if type(given) is HostTensor else given for name, given in out.items()}
        for name, array in memories.items():
            if name not in numbers:
                raise InputError(unknown_name(name, "output", ports))
            _check(ports[numbers[name]], array, device)
        for (name, array), (other_name, other) in combinations(memories.items(), 2):
            if _may_share(array, other) and (type(array) is DeviceTensor or np.shares_memory(array, other)):
                raise InputError(f"out['{name}'] and out['{other_name}'] share memory. Give each output its own.")
        self._arrays = {numbers[name]: array for name, array in memories.items()}
        self._given = {numbers[name]: given for name, given in out.items()}

    def provide(self, number: int, shape: tuple[int, ...]) -> Any:
        array = self._arrays.get(number)
        if array is None:
            return None
        if array.shape != shape:
            name = self._ports[number].name
            raise InputError(f"out['{name}'] has shape {array.shape}, but for these inputs the output has {shape}.")
        overlaps = any(_may_share(array, given) for given in self._inputs)
        if type(array) is DeviceTensor:
            return empty(array._device, shape, array.dtype) if overlaps else array
        return array if is_plain(array) and not overlaps else None

    def fill(self, results: list[Any]) -> None:
        """Put the caller's arrays among the results."""
        for number, array in self._arrays.items():
            result = results[number]._array if type(results[number]) is HostTensor else results[number]
            if result is not array and type(array) is DeviceTensor:
                array._device.queue.copy(array._address, result._address, array.nbytes)
            elif result is not array:
                array[...] = result
            results[number] = self._given[number]


def _may_share(first: Any, second: Any) -> bool:
    if type(first) is DeviceTensor or type(second) is DeviceTensor:
        return type(first) is type(second) and owner(first) is owner(second)
    return bool(np.may_share_memory(first, second))


def _check(port: Port, array: object, device: Device | None) -> None:
    if not isinstance(array, np.ndarray | DeviceTensor):
        raise InputError(f"out['{port.name}'] must be a NumPy array, but it is of type {type(array).__name__}.")
    if array.dtype != port.dtype:
        raise InputError(f"out['{port.name}'] has type {array.dtype}, but the output has {port.dtype}.")
    if isinstance(array, DeviceTensor):
        if array._device is not device:
            raise InputError(f"out['{port.name}'] is on {array._device}, but the model runs on {device or 'cpu'}.")
    elif not array.flags.writeable:
        raise InputError(f"out['{port.name}'] is read-only.")
    elif has_masked_elements(array):
        raise InputError(f"out['{port.name}'] has masked elements, which would hide the output. Give its `.data`.")
    elif not is_plain(array) and any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)):
        raise InputError(f"out['{port.name}'] is broadcast, so its elements share memory. Give each its own.")

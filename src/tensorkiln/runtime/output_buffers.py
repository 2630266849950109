"""The caller's own memory for outputs, as in IO binding, and the donation of an input by giving it as such."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.runtime.addresses import address_of
from tensorkiln.runtime.artifact.program import InputInfo
from tensorkiln.runtime.context import Provider
from tensorkiln.runtime.io import HostTensor, Port, has_masked_elements, is_contiguous, unknown_name
from tensorkiln.runtime.opencl.tensors import DeviceStateBuffer, DeviceTensor, empty, owner
from tensorkiln.runtime.state_buffers import StateBuffer

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device


class OutputBuffers:
    """The caller's `out=`. Kernels write straight into one that is row-major and overlaps no input."""

    def __init__(
        self, ports: Sequence[Port], out: Mapping[str, Any], inputs: Sequence[Any], device: Device | None = None
    ) -> None:
        if type(out) is not dict and not isinstance(out, Mapping):
            raise InputError(f"out must be a dict of arrays by output name, but it is of type {type(out).__name__}.")
        self._ports, self._inputs, self._device = ports, inputs, device
        numbers = {port.name: number for number, port in enumerate(ports)}
        arrays = {name: np.asarray(given) if type(given) is HostTensor else given for name, given in out.items()}
        for name, array in arrays.items():
            if name not in numbers:
                raise InputError(unknown_name(name, "output", ports))
            _check_output_buffer(ports[numbers[name]], array, device)
        self._arrays: dict[int, Any] = {numbers[name]: array for name, array in arrays.items()}
        self._given = {numbers[name]: given for name, given in out.items()}
        self._donated: set[int] = set()
        #: For each output, the inputs that its array may overlap.
        self._overlaps: dict[int, list[int]] = {}
        names = list(arrays)
        for first, second in _overlapping([*arrays.values(), *inputs]):
            if first < len(names) <= second:
                self._overlaps.setdefault(numbers[names[first]], []).append(second - len(names))
            elif second < len(names):
                name, other = names[first], names[second]
                if type(arrays[name]) is DeviceTensor or np.shares_memory(arrays[name], arrays[other]):
                    raise InputError(f"out['{name}'] and out['{other}'] share memory. Give each output its own.")

    def donate(self, described: Sequence[InputInfo]) -> dict[int, Any]:
        """State buffers for the inputs that are given as the very memory of the outputs that update them."""
        state_buffers, kind = {}, DeviceStateBuffer if self._device else StateBuffer
        for number, (source, *others) in self._overlaps.items():
            alias, array, given = described[source].get("room"), self._arrays[number], self._inputs[source]
            if others or not alias or alias["output"] != number or array.shape != given.shape:
                continue
            if given.ndim == len(described[source]["shape"]) and self._is_in_place(array, given):
                state_buffers[source] = kind(array, alias["axis"])
                self._donated.add(number)
        return state_buffers

    def _is_in_place(self, array: Any, given: Any) -> bool:
        if self._device:
            return type(array) is DeviceTensor and array.address == given.address
        return is_contiguous(array) and address_of(array) == address_of(given)

    @property
    def provider(self) -> Provider | None:
        return self._provide if len(self._donated) < len(self._arrays) else None

    def _provide(self, number: int, shape: tuple[int, ...]) -> Any:
        array = self._arrays.get(number)
        if array is None:
            return None
        self._check_shape(number, shape)
        if type(array) is DeviceTensor:
            return empty(array.device, shape, array.dtype) if number in self._overlaps else array
        return array if is_contiguous(array) and number not in self._overlaps else None

    def _check_shape(self, number: int, shape: tuple[int, ...]) -> None:
        if (given := self._arrays[number].shape) != shape:
            name = self._ports[number].name
            raise InputError(f"out['{name}'] has shape {given}, but for these inputs the output has {shape}.")

    def fill(self, results: list[Any]) -> None:
        """Copies into those that were not written directly, and puts them all among the results."""
        for number, array in self._arrays.items():
            result: Any = np.asarray(results[number]) if type(results[number]) is HostTensor else results[number]
            if number in self._donated:
                self._check_shape(number, result.shape)
            elif result is not array and type(array) is DeviceTensor:
                array.device.queue.copy(array.address, result.address, array.nbytes)
            elif result is not array:
                array[...] = result
            results[number] = self._given[number]


def _overlapping(tensors: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The numbers of each two whose spans of memory overlap, the lower first. A decoder has too many to try all."""
    for is_on_device in (False, True):
        spans = [(*_span(x), number) for number, x in enumerate(tensors) if (type(x) is DeviceTensor) is is_on_device]
        open_spans: list[tuple[int, int]] = []
        for start, stop, number in sorted(spans):
            if start < stop:
                open_spans = [each for each in open_spans if each[0] > start]
                yield from ((min(number, other), max(number, other)) for _, other in open_spans)
                open_spans.append((stop, number))


def _span(tensor: Any) -> tuple[int, int]:
    if type(tensor) is DeviceTensor:
        return owner(tensor).address, owner(tensor).address + owner(tensor).nbytes
    if is_contiguous(tensor):
        return (start := address_of(tensor)), start + tensor.nbytes
    return np.lib.array_utils.byte_bounds(tensor)


def _check_output_buffer(port: Port, array: object, device: Device | None) -> None:
    if not isinstance(array, np.ndarray | DeviceTensor):
        raise InputError(f"out['{port.name}'] must be a NumPy array, but it is of type {type(array).__name__}.")
    if array.dtype != port.dtype:
        raise InputError(f"out['{port.name}'] has type {array.dtype}, but the output has {port.dtype}.")
    if isinstance(array, DeviceTensor):
        if array.device is not device:
            raise InputError(f"out['{port.name}'] is on {array.device}, but the model runs on {device or 'cpu'}.")
    elif not array.flags.writeable:
        raise InputError(f"out['{port.name}'] is read-only.")
    elif has_masked_elements(array):
        raise InputError(f"out['{port.name}'] has masked elements, which would hide the output. Give its `.data`.")
    elif not is_contiguous(array) and any(
        n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
    ):
        raise InputError(f"out['{port.name}'] is broadcast, so its elements share memory. Give each its own.")

"""`runtime.guards`, for a call whose inputs and outputs are on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.errors import CompilerError
from tensorkiln.runtime.artifact import Json
from tensorkiln.runtime.context import Shape
from tensorkiln.runtime.guards import GUARD_BYTES, POISON, Fences, Region
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.context import DeviceSlots
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.tensors import DeviceTensor

_BYTE = np.dtype(np.uint8)


class DeviceGuards(Fences):
    """For one call, which works on copies. The inputs in `shelved` have guards of their own."""

    def __init__(
        self,
        program: Json,
        device: Device,
        slots: DeviceSlots,
        given: Sequence[DeviceTensor],
        shelved: Container[int],
        provider: Callable[[int, Shape], DeviceTensor | None],
    ) -> None:
        self._program, self._device, self._slots, self._given, self._provider = program, device, slots, given, provider
        self._destinations: dict[int, DeviceTensor] = {}
        self.inputs = [tensor if number in shelved else self._copy(tensor) for number, tensor in enumerate(given)]

    def provide(self, number: int, shape: Shape) -> DeviceTensor:
        if (destination := self._provider(number, shape)) is not None:
            self._destinations[number] = destination
        tensor = with_margins(self._device, shape, DType.of(self._program["outputs"][number]["dtype"]).numpy)
        self._slots.fill(tensor._address, POISON, tensor.nbytes)
        return tensor

    def deliver(self, outputs: list[DeviceTensor]) -> list[DeviceTensor]:
        for port, given, copy in zip(self._program["inputs"], self._given, self.inputs, strict=True):
            if given is not copy and self._bytes(given) != self._bytes(copy):
                raise CompilerError(f"a kernel wrote to the input '{port['name']}'")
        for number, destination in self._destinations.items():
            self._slots.queue.copy(destination._address, outputs[number]._address, destination.nbytes)
            outputs[number] = destination
        return outputs

    def _copy(self, tensor: DeviceTensor) -> DeviceTensor:
        copy = with_margins(self._device, tensor.shape, tensor.dtype)
        self._slots.queue.copy(copy._address, tensor._address, tensor.nbytes)
        Region("", copy._address, copy.nbytes, is_fresh=False).fence(self._slots)
        return copy

    def _bytes(self, tensor: DeviceTensor) -> bytes:
        return self._slots.read(tensor._address, (tensor.nbytes,), _BYTE).tobytes()


def with_margins(device: Device, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
    """A tensor with room for guards."""
    whole = tensors.empty(device, (math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES,), _BYTE)
    return tensors.view(whole, shape, dtype, GUARD_BYTES)

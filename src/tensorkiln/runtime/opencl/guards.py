"""`runtime.guards`, for a call whose inputs and outputs are on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from tensorkiln.runtime.artifact.program import ProgramInfo
from tensorkiln.runtime.context import Shape
from tensorkiln.runtime.guards import GUARD_BYTES, POISON, Guards, Region
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.context import DeviceSlots
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.tensors import DeviceTensor

_BYTE = np.dtype(np.uint8)


class DeviceGuards(Guards[DeviceTensor]):
    def __init__(
        self,
        program: ProgramInfo,
        device: Device,
        slots: DeviceSlots,
        given: Sequence[DeviceTensor],
        shelved: Container[int],
        provider: Callable[[int, Shape], DeviceTensor | None] | None,
    ) -> None:
        self._device, self._slots = device, slots
        super().__init__(program, given, shelved, provider)

    def _guarded_copy(self, source: DeviceTensor) -> DeviceTensor:
        copy = with_margins(self._device, source.shape, source.dtype)
        self._assign(copy, source)
        Region("", copy._address, copy.nbytes, is_fresh=False).fence(self._slots)
        return copy

    def _poisoned(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
        tensor = with_margins(self._device, shape, dtype)
        self._slots.fill(tensor._address, POISON, tensor.nbytes)
        return tensor

    def _assign(self, destination: DeviceTensor, source: DeviceTensor) -> None:
        self._slots.queue.copy(destination._address, source._address, destination.nbytes)

    def _bytes(self, source: DeviceTensor) -> bytes:
        return self._slots.read(source._address, (source.nbytes,), _BYTE).tobytes()


def with_margins(device: Device, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
    """A tensor with room for guards."""
    whole = tensors.empty(device, (math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES,), _BYTE)
    return tensors.view(whole, shape, dtype, GUARD_BYTES)

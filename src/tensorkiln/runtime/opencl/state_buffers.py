"""`runtime.state_buffers`, on a device."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.dtypes import Array
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.guards import with_margins
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.state_buffers import roomy_shape


@dataclass(frozen=True)
class DeviceStateBuffer:
    memory: DeviceTensor
    axis: int

    @staticmethod
    def of(tensor: DeviceTensor, axis: int) -> DeviceStateBuffer:
        device = tensor._device
        memory = with_margins(device, roomy_shape(tensor.shape, axis), tensor.dtype)
        pitch, row = (math.prod(each.shape[axis:]) * tensor.dtype.itemsize for each in (memory, tensor))
        device.queue.copy_rows(memory._address, pitch, tensor._address, row, math.prod(tensor.shape[:axis]), row)
        return DeviceStateBuffer(memory, axis)

    @property
    def capacity(self) -> int:
        return self.memory.shape[self.axis]

    def first(self, length: int) -> DeviceTensor:
        """Only compiled code that is told the capacity can read this, since its rows lie further apart than it says."""
        shape = self.memory.shape
        return tensors.view(self.memory, (*shape[: self.axis], length, *shape[self.axis + 1 :]))

    def holding(self, output: DeviceTensor) -> DeviceStateBuffer:
        return self if output.shape[self.axis] <= self.capacity else DeviceStateBuffer.of(output, self.axis)

    def copy(self, length: int) -> Array:
        return self.memory.numpy()[(slice(None),) * self.axis + (slice(length),)].copy()

"""Device-resident tensors, and state buffers made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import CompilerError
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.runtime.context import Shape
from tensorkiln.runtime.failures import OutOfMemoryError, amount
from tensorkiln.runtime.guards import GUARD_BYTES
from tensorkiln.runtime.state_buffers import with_spare_capacity

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device

_new = object.__new__


class DeviceTensor:
    """What `Model.to_device` and `keep_on_device` give. It serves as an input to any model on the same device.

    Attributes:
        shape: As in NumPy.
        dtype: NumPy's type.
    """

    __slots__ = ("__weakref__", "_idle", "_owner", "address", "device", "dtype", "shape")

    shape: Shape
    dtype: np.dtype[Any]
    #: For the rest of Tensorkiln; neither is part of the public interface.
    device: Device
    address: int
    #: The list to put the address in afterwards. A view has None, and keeps the tensor that it shows as `_owner`.
    _idle: list[int] | None
    _owner: DeviceTensor

    def numpy(self) -> Array:
        """Waits for the device, and gives a copy in the host's memory."""
        array = np.empty(self.shape, self.dtype)
        self.device.queue.read(self.address, array)
        return array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"a tensor on {self.device} cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __copy__(self) -> DeviceTensor:
        return copy_of(self)

    def __deepcopy__(self, memo: object) -> DeviceTensor:
        return copy_of(self)

    def __reduce__(self) -> str:
        raise TypeError("a tensor on a device cannot be pickled. Its `.numpy()` can.")

    def __repr__(self) -> str:
        return f"<tensorkiln tensor on {self.device.name}: {self.dtype}, {self.shape}>"

    def __del__(self) -> None:
        if (idle := self._idle) is not None:
            idle.append(self.address)


def maker(device: Device, shape: Shape, dtype: np.dtype[Any]) -> Callable[[], DeviceTensor]:
    """A quick way to many tensors of one type, which hold anything."""
    memory, nbytes = device.memory, math.prod(shape) * dtype.itemsize
    if nbytes > memory.page_bytes:
        raise too_large(device, f"a tensor of shape {shape}", nbytes)
    idle, size = memory.free_list(nbytes)

    def make() -> DeviceTensor:
        try:
            address = idle.pop()
        except IndexError:
            try:
                address = memory.lend(size)
            except MemoryError:
                raise out_of_memory(device, f"a tensor of shape {shape} needs {amount(nbytes)}") from None
        tensor = _new(DeviceTensor)
        tensor._idle = idle
        tensor.address = address
        tensor.device = device
        tensor.shape = shape
        tensor.dtype = dtype
        return tensor

    return make


def empty(device: Device, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
    return maker(device, shape, dtype)()


def upload(device: Device, array: Array) -> DeviceTensor:
    tensor = empty(device, array.shape, array.dtype)
    device.queue.write(tensor.address, np.require(array, requirements="C"))
    return tensor


def copy_of(tensor: DeviceTensor) -> DeviceTensor:
    copy = empty(tensor.device, tensor.shape, tensor.dtype)
    tensor.device.queue.copy(copy.address, tensor.address, tensor.nbytes)
    return copy


def view(tensor: DeviceTensor, shape: Shape, dtype: np.dtype[Any] | None = None, offset: int = 0) -> DeviceTensor:
    """The same memory from a byte on, in row-major order. Kernels need that byte to be a multiple of 64."""
    dtype = tensor.dtype if dtype is None else dtype
    if offset % ALIGNMENT or not 0 <= offset <= tensor.nbytes - math.prod(shape) * dtype.itemsize:
        raise CompilerError(f"{tensor} has no view of {dtype}, {shape} at byte {offset}")
    part = _new(DeviceTensor)
    part._idle, part._owner = None, owner(tensor)
    part.address, part.device, part.shape, part.dtype = tensor.address + offset, tensor.device, shape, dtype
    return part


def with_margins(device: Device, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
    """A tensor with guard bytes on each side."""
    whole = empty(device, (math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES,), np.dtype(np.uint8))
    return view(whole, shape, dtype, GUARD_BYTES)


def owner(tensor: DeviceTensor) -> DeviceTensor:
    """The tensor whose memory a view shows."""
    return tensor._owner if tensor._idle is None else tensor


def out_of_memory(device: Device, need: str) -> OutOfMemoryError:
    memory = device.memory
    return OutOfMemoryError(
        f"{need}, and {device} cannot give that. It has {amount(memory.capacity)} of memory, "
        f"of which this process holds {amount(memory.used)}.\n"
        "Give the model less at a time, use precision='fp16', or let go of other models and tensors on the device."
    )


def too_large(device: Device, what: str, nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{what} needs {amount(nbytes)} in one piece, and the largest buffer of {device} has "
        f"{amount(device.memory.page_bytes)}.\nGive the model less at a time, or use precision='fp16' or device='cpu'."
    )


@dataclass(frozen=True)
class DeviceStateBuffer:
    """A `StateBuffer` on a device."""

    memory: DeviceTensor
    axis: int

    @staticmethod
    def of(tensor: DeviceTensor, axis: int, grows: bool = True) -> DeviceStateBuffer:
        device = tensor.device
        memory = with_margins(device, with_spare_capacity(tensor.shape, axis) if grows else tensor.shape, tensor.dtype)
        device.queue.fill(memory.address, b"\0", memory.nbytes)
        pitch, row = (math.prod(each.shape[axis:]) * tensor.dtype.itemsize for each in (memory, tensor))
        device.queue.copy_rows(memory.address, pitch, tensor.address, row, math.prod(tensor.shape[:axis]), row)
        return DeviceStateBuffer(memory, axis)

    @property
    def capacity(self) -> int:
        return self.memory.shape[self.axis]

    def first(self, length: int) -> DeviceTensor:
        """Only compiled code that is told the capacity can read this, since its rows lie further apart than it says."""
        shape = self.memory.shape
        return view(self.memory, (*shape[: self.axis], length, *shape[self.axis + 1 :]))

    def holding(self, output: DeviceTensor) -> DeviceStateBuffer:
        return self if output.shape[self.axis] <= self.capacity else DeviceStateBuffer.of(output, self.axis)

    def copy(self, length: int) -> Array:
        return self.memory.numpy()[(slice(None),) * self.axis + (slice(length),)].copy()

"""What `to_device` and `keep_on_device` give, so that one program serves every device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.api.feeds import Port, from_foreign
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import Error, InputError
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.tensors import DeviceTensor

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device


class HostTensor:
    """A tensor on the device "cpu"."""

    __slots__ = ("_array", "dtype", "nbytes", "ndim", "shape")

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.ndim, self.nbytes = array.ndim, array.nbytes

    def numpy(self) -> Array:
        """A copy, as from any device."""
        return self._array.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<tensorkiln tensor on cpu: {self.dtype}, {self.shape}>"


def to_device(value: Any, device: Device | None) -> DeviceTensor | HostTensor:
    if type(value) is DeviceTensor and value._device is device:
        return value
    if isinstance(value, int | float | list | tuple):
        raise InputError(f"to_device needs an array, whose type is known, but it was given a {type(value).__name__}.")
    array = from_foreign(Port("to_device", np.dtype(object), ()), value)
    native = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    try:
        dtype = DType.of(native).numpy
    except (Error, KeyError):
        raise InputError(f"to_device needs an array of numbers, but this one has type {array.dtype}.") from None
    return tensors.upload(device, np.asarray(array, dtype)) if device else HostTensor(np.array(array, dtype, order="C"))


def kept(result: Any) -> Any:
    """An output of either kind of runner."""
    return HostTensor(result) if type(result) is np.ndarray else result

"""`OrtValue`, and the names and numbers that ONNX gives to element types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.dtypes import Array, DType
from tensorkiln.ort.errors import Fail

# `TensorProto.DataType`, spelt out because `onnx` is slow to import. Gaps are strings and complex numbers.
_ELEMENT_TYPES = {
    1: DType.FLOAT32,
    2: DType.UINT8,
    3: DType.INT8,
    4: DType.UINT16,
    5: DType.INT16,
    6: DType.INT32,
    7: DType.INT64,
    9: DType.BOOL,
    10: DType.FLOAT16,
    11: DType.FLOAT64,
    12: DType.UINT32,
    13: DType.UINT64,
    16: DType.BFLOAT16,
    17: DType.FLOAT8_E4M3FN,
    18: DType.FLOAT8_E4M3FNUZ,
    19: DType.FLOAT8_E5M2,
    20: DType.FLOAT8_E5M2FNUZ,
    21: DType.UINT4,
    22: DType.INT4,
    23: DType.FLOAT4_E2M1FN,
    24: DType.FLOAT8_E8M0FNU,
    25: DType.UINT2,
    26: DType.INT2,
}
_STRING = 8
_RENAMED = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1", "float8_e8m0fnu": "float8e8m0"}


def tensor_type_name(dtype: DTypeLike) -> str:
    """As in "tensor(float)"."""
    name = "string" if np.dtype(dtype).kind in "OSUT" else np.dtype(dtype).name
    return f"tensor({_RENAMED.get(name, name.replace('_', ''))})"


@cache
def type_named(name: str) -> np.dtype[Any]:
    """The inverse of `tensor_type_name`."""
    for dtype in _ELEMENT_TYPES.values():
        if tensor_type_name(dtype.numpy) == name:
            return dtype.numpy
    raise ValueError(f"{name!r} does not name a tensor of numbers.")


def numpy_type(element_type: DTypeLike | int) -> np.dtype[Any]:
    """For a NumPy type, or for one of ONNX's numbers."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if element_type not in _ELEMENT_TYPES:
        raise RuntimeError(f"there is no tensor of numbers with the ONNX element type {element_type}.")
    return _ELEMENT_TYPES[element_type].numpy


def check_device_type(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"values live in the host's memory: the device type must be 'cpu', not {device_type!r}.")


class OrtValue:
    """A tensor, a sequence of tensors, or nothing. It shares the memory of the array that it was made from."""

    def __init__(self, content: Array | list[Array] | None) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_device_type(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, read as another type of the same size."""
        return cls(np.asarray(data, order="C").view(numpy_type(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        check_device_type(device_type)
        return cls(np.zeros(shape, numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise Fail("this OrtValue holds no tensor.")
        return self._content

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def data_type(self) -> str:
        if isinstance(self._content, list) and self._content:
            return f"seq({tensor_type_name(self._content[0].dtype)})"
        return tensor_type_name(self.numpy().dtype)

    def element_type(self) -> int:
        if self.numpy().dtype.kind in "OSUT":
            return _STRING
        dtype = DType.of(self.numpy().dtype)
        return next(number for number, known in _ELEMENT_TYPES.items() if known is dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        own, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise RuntimeError(f"the value holds {own.size} of {own.dtype}, but {new.size} of {new.dtype} came.")
        own[...] = new.reshape(own.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def unwrapped(value: Any) -> Any:
    return value._content if isinstance(value, OrtValue) else value

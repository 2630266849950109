"""Tensors as the Open Inference Protocol sends them: as JSON, or by Triton's binary tensor data extension."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.runtime.io import Port, as_input

_DATATYPES = {
    "bool": "BOOL",
    "object": "BYTES",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_LENGTH = struct.Struct("<I")


def datatype_of(port: Port) -> str:
    if port.key_dtype is not None:
        raise UnsupportedError(
            f"the Open Inference Protocol has no maps, such as {port}. From skl2onnx, export with zipmap=False."
        )
    if port.dtype.name not in _DATATYPES:
        raise UnsupportedError(f"the Open Inference Protocol has no type for {port}.")
    return _DATATYPES[port.dtype.name]


def from_json(port: Port, shape: Sequence[int], data: list[Any]) -> Array:
    """The elements are flat, or nested as the shape says."""
    array = as_input(port, data)
    if array.shape not in ((math.prod(shape),), tuple(shape)):
        raise InputError(f"input '{port.name}' has the shape {list(shape)}, but its data has {list(array.shape)}.")
    if port.dtype.hasobject and not all(type(each) is str for each in array.flat):
        raise InputError(f"input '{port.name}' must hold strings.")
    return array.reshape(shape)


def from_bytes(port: Port, shape: Sequence[int], data: memoryview) -> Array:
    count = math.prod(shape)
    if port.dtype.hasobject:
        return from_json(port, shape, _strings_in(port, data))
    if len(data) != count * port.dtype.itemsize:
        raise InputError(
            f"input '{port.name}' of shape {list(shape)} needs {count * port.dtype.itemsize:,} bytes, "
            f"but it has {len(data):,}."
        )
    if port.dtype == np.bool_:  # Compiled code takes a bool to be 0 or 1.
        return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)
    return as_input(port, np.frombuffer(data, port.dtype).reshape(shape))


def _strings_in(port: Port, data: memoryview) -> list[str]:
    strings, end = [], 0
    try:
        while end < len(data):
            start = end + _LENGTH.size
            if (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
                raise struct.error("a string runs past the end")
            strings.append(str(data[start:end], "utf-8"))
    except (struct.error, UnicodeDecodeError) as error:
        raise InputError(f"input '{port.name}' must hold UTF-8 strings, each behind its length: {error}.") from None
    return strings


def to_json(array: Array) -> object:
    """For orjson, which would write null for NaN. Triton writes NaN and Infinity, and its clients read those."""
    flat = array.reshape(-1)
    if flat.dtype.hasobject:
        return flat.tolist()
    if flat.dtype.kind in "biu":
        return flat
    flat = flat.astype(np.float32) if flat.dtype.itemsize < 4 else flat
    return flat if np.isfinite(flat).all() else orjson.Fragment(json.dumps(flat.tolist()))


def to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype.hasobject:
        return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, array.flat))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

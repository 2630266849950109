"""Element types. Importing this module does not import `ml_dtypes`, which is slow to load."""

from __future__ import annotations

from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Kind = Literal["bool", "signed", "unsigned", "float"]


#: NumPy's limit for an array.
MAX_AXES = 64


class FloatLimits(NamedTuple):
    smallest_normal: float
    largest: float
    #: The distance from 1 to the next number.
    step: float


class DType(Enum):
    """An element type, under its NumPy name. Types of fewer than eight bits take a byte for each element."""

    BOOL = "bool", "bool", 1
    INT2 = "int2", "signed", 2
    INT4 = "int4", "signed", 4
    INT8 = "int8", "signed", 8
    INT16 = "int16", "signed", 16
    INT32 = "int32", "signed", 32
    INT64 = "int64", "signed", 64
    UINT2 = "uint2", "unsigned", 2
    UINT4 = "uint4", "unsigned", 4
    UINT8 = "uint8", "unsigned", 8
    UINT16 = "uint16", "unsigned", 16
    UINT32 = "uint32", "unsigned", 32
    UINT64 = "uint64", "unsigned", 64
    FLOAT4_E2M1FN = "float4_e2m1fn", "float", 4
    FLOAT6_E2M3FN = "float6_e2m3fn", "float", 6
    FLOAT6_E3M2FN = "float6_e3m2fn", "float", 6
    FLOAT8_E4M3FN = "float8_e4m3fn", "float", 8
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz", "float", 8
    FLOAT8_E5M2 = "float8_e5m2", "float", 8
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz", "float", 8
    FLOAT8_E8M0FNU = "float8_e8m0fnu", "float", 8
    BFLOAT16 = "bfloat16", "float", 16
    FLOAT16 = "float16", "float", 16
    FLOAT32 = "float32", "float", 32
    FLOAT64 = "float64", "float", 64

    def __init__(self, label: str, kind: Kind, bits: int) -> None:
        self.label = label
        self.kind = kind
        self.bits = bits
        self.itemsize = (bits + 7) // 8
        self.is_float = kind == "float"
        self.is_integer = kind in ("signed", "unsigned")
        #: Whether it is a storage type, which only memory holds: arithmetic on it happens in `computed`.
        self.is_storage = bits < 32 if self.is_float else self.is_integer and bits < 8

    __hash__ = object.__hash__  # Enum's own hash is a Python function, and the compiler hashes types all the time.

    def __repr__(self) -> str:
        return self.label

    __str__ = __repr__

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        """The type for a NumPy type or its name. Raises `KeyError` if there is none."""
        return _BY_LABEL[dtype if isinstance(dtype, str) else np.dtype(dtype).name]

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.is_storage and self is not DType.FLOAT16:
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, self.label)
            return np.dtype(scalar)
        return np.dtype(self.label)

    @property
    def computed(self) -> DType:
        """The type that holds such an element in a register."""
        if not self.is_storage:
            return self
        return {"float": DType.FLOAT32, "signed": DType.INT8, "unsigned": DType.UINT8}[self.kind]

    @property
    def raw(self) -> DType:
        """The unsigned integer that takes as many bytes in memory."""
        return _BY_LABEL[f"uint{8 * self.itemsize}"]

    @property
    def lowest(self) -> float:
        """The value that no other is below."""
        if self.is_float:
            return -float("inf")
        return -(1 << (self.bits - 1)) if self.kind == "signed" else 0

    @property
    def highest(self) -> float:
        """The value that no other is above."""
        if self.is_float:
            return float("inf")
        return (1 << (self.bits - (self.kind == "signed"))) - 1

    @property
    def limits(self) -> FloatLimits:
        """Of the finite numbers of a float type."""
        import ml_dtypes

        limits = ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]
        return FloatLimits(float(limits.smallest_normal), float(limits.max), float(limits.eps))


_BY_LABEL = {dtype.label: dtype for dtype in DType}

BOOL = DType.BOOL
INT8, INT16, INT32, INT64 = DType.INT8, DType.INT16, DType.INT32, DType.INT64
UINT8, UINT16, UINT32, UINT64 = DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64
BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32, DType.FLOAT64

#: The floats of 16 bits, and the names that `precision=` knows them by.
HALF_TYPES = {FLOAT16: "fp16", BFLOAT16: "bf16"}

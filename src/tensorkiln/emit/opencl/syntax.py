"""How OpenCL C spells types and numbers."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
# Few devices compute with `half`, so its bits travel as an integer.
_OTHERS = {BOOL: "bool", FLOAT16: "ushort", FLOAT32: "float", FLOAT64: "double"}


def type_name(dtype: DType) -> str:
    return _OTHERS.get(dtype) or "u" * (dtype.kind == "unsigned") + _INTEGERS[dtype.bits]


def literal(number: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if dtype.is_float:
        with np.errstate(over="ignore"):
            rounded = float(dtype.numpy.type(number))
        if math.isfinite(rounded):
            return f"({rounded!r}{'f' * (dtype is FLOAT32)})"
        return f"({'NAN' if math.isnan(rounded) else '-' * (rounded < 0) + 'INFINITY'})"
    wrapped = int((number - dtype.lowest) % (1 << dtype.bits) + dtype.lowest)
    suffix = "" if dtype.bits < 32 else "u" * (dtype.kind == "unsigned") + "l" * (dtype.bits == 64)
    # The lowest number is no literal: its magnitude does not fit the type.
    text = f"{wrapped + 1}{suffix} - 1" if wrapped == dtype.lowest < 0 else f"{wrapped}{suffix}"
    return f"({text})" if wrapped < 0 else text


def vector(dtype: DType, lanes: list[str]) -> str:
    return lanes[0] if len(lanes) == 1 else f"({type_name(dtype)}{len(lanes)})({', '.join(lanes)})"

"""How LLVM spells types, constants and names."""

from __future__ import annotations

import ctypes
import struct
from functools import cache

from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import Type, Value

_FLOATS = {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}


@cache
def type_name(type: Type) -> str:
    dtype, lanes, is_address = type
    if lanes == 0:
        return "void"
    if dtype.is_narrow and dtype is not FLOAT16:
        raise CompilerError(f"a value has the type {dtype}, which only memory can hold")
    element = "ptr" if is_address else _FLOATS.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def result_name(type: Type | None) -> str:
    return "void" if type is None else type_name(type)


@cache
def suffix(type: Type) -> str:
    """What the name of an overloaded intrinsic ends in, for this type."""
    element = "p0" if type.is_address else f"{'f' if type.dtype.is_float else 'i'}{type.dtype.bits}"
    return element if type.lanes == 1 else f"v{type.lanes}{element}"


def literal(constant: Value) -> str:
    dtype, lanes, _ = constant.type
    element = type_name(Type(dtype))
    if isinstance(constant.detail, tuple):
        return f"<{', '.join([f'{element} {_number(number, dtype)}' for number in constant.detail])}>"
    number = _number(constant.detail, dtype)
    return number if lanes == 1 else f"splat ({element} {number})"


def _number(number: float, dtype: DType) -> str:
    if dtype.is_float:
        # LLVM spells every float as a double, and refuses one that the narrower type cannot hold exactly.
        return "0x" + struct.pack(">d", number if dtype is FLOAT64 else ctypes.c_float(number).value).hex()
    if dtype is BOOL:
        return "true" if number else "false"
    half = 1 << (dtype.bits - 1)
    return str((number + half) % (2 * half) - half)


def global_name(name: str) -> str:
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in name.encode()
    )
    return f'@"{escaped}"'

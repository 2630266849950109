"""Upcasts and downcasts between storage types, which only memory holds, and the types that compute with them.

They agree with NumPy and `ml_dtypes` bit for bit, except in the payload of a NaN.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT32, DType
from tensorkiln.kernel.ir import Type
from tensorkiln.kernel.values import Value, lesser, pick, shuffle, where

#: Of a float32.
FRACTION_BITS = 23
_BIAS = 127
_INFINITY = 0x7F80_0000
#: The bits of 2**-127, E8M0's least power. It is a denormal, which a device that flushes those would compare as zero.
_LEAST_POWER = 1 << (FRACTION_BITS - 1)


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    #: What is not a number: the top exponent, as in IEEE 754; the code of all ones; that of minus zero; or nothing.
    reserved: Literal["exponent", "ones", "minus zero", "nothing"]

    @property
    def shift(self) -> int:
        return FRACTION_BITS - self.fraction_bits

    @property
    def rebias(self) -> int:
        return (_BIAS - self.bias) << FRACTION_BITS

    @property
    def least_denormal(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)


_FORMATS = {
    DType.FLOAT4_E2M1FN: _Format(1, 1, "nothing"),
    DType.FLOAT6_E2M3FN: _Format(3, 1, "nothing"),
    DType.FLOAT6_E3M2FN: _Format(2, 3, "nothing"),
    DType.FLOAT8_E4M3FN: _Format(3, 7, "ones"),
    DType.FLOAT8_E4M3FNUZ: _Format(3, 8, "minus zero"),
    DType.FLOAT8_E5M2: _Format(2, 15, "exponent"),
    DType.FLOAT8_E5M2FNUZ: _Format(2, 16, "minus zero"),
    DType.FLOAT16: _Format(10, 15, "exponent"),
}


def upcast(bits: Value, dtype: DType) -> Value:
    """From `dtype.raw` to `dtype.computed`."""
    if dtype.is_integer:
        low = bits & ((1 << dtype.bits) - 1)
        return (low.to(INT8) ^ -dtype.lowest) + dtype.lowest if dtype.kind == "signed" else low
    if dtype is FLOAT16 and bits.builder.target.has_f16_conversion:
        return bits.bitcast(FLOAT16).to(FLOAT32)
    code = bits.to(INT32)
    if dtype is BFLOAT16:
        return (code << 16).bitcast(FLOAT32)
    if dtype is DType.FLOAT8_E8M0FNU:
        power = where(code.equals(0), _LEAST_POWER, code << FRACTION_BITS)
        return where(code.equals(0xFF), power | _LEAST_POWER, power).bitcast(FLOAT32)
    return _upcast_float(code, _FORMATS[dtype], 1 << (dtype.bits - 1))


def from_bits(bits: Value, dtype: DType) -> Value:
    """Like `upcast`, for any type."""
    return upcast(bits, dtype) if dtype.is_storage else bits.bitcast(dtype)


def downcast(value: Value, dtype: DType) -> Value:
    """From `dtype.computed` to `dtype.raw`, rounding to the nearest and wrapping integers, as NumPy does."""
    if dtype.is_integer:
        return value.to(dtype.raw) & ((1 << dtype.bits) - 1)
    if dtype is FLOAT16 and value.builder.target.has_f16_conversion:
        return value.to(FLOAT16).bitcast(dtype.raw)
    bits = value.bitcast(UINT32)
    if dtype is BFLOAT16:
        code = where(value.is_nan(), (bits >> 16) | 0x40, _shift_rounding(bits, 16))
    elif dtype is DType.FLOAT8_E8M0FNU:
        # Ties go up.
        nearest = where(bits < _LEAST_POWER * 3 // 2, 0, (bits + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS)
        code = where(bits - 1 < _INFINITY, nearest, 0xFF)
    else:
        code = _downcast_float(value, _FORMATS[dtype], 1 << (dtype.bits - 1))
    return code.to(dtype.raw)


def round_to_bf16(value: Value) -> Value:
    """`downcast` in one instruction where there is one. Like x86's bf16 products, that takes denormals for zero."""
    k, is_whole_vector = value.builder, value.lanes >= 4 and value.lanes.bit_count() == 1
    if is_whole_vector and k.target.has_bf16_conversion:
        return value.to(BFLOAT16).bitcast(BFLOAT16.raw)
    if is_whole_vector and (gpu := k.target.gpu) and gpu.matrix_unit == "mma":
        pairs = (shuffle(value, value, (lane, lane + 1)) for lane in range(0, value.lanes, 2))
        words = [k.call("pack_bfloat16", pair, result=Type(UINT32)) for pair in pairs]
        return pick(words, range(len(words))).bitcast(BFLOAT16.raw)
    return downcast(value, BFLOAT16)


def _upcast_float(code: Value, form: _Format, sign: int) -> Value:
    magnitude = code & (sign - 1)
    denormal = magnitude.to(FLOAT32) * form.least_denormal
    bits = where(magnitude < 1 << form.fraction_bits, denormal.bitcast(INT32), (magnitude << form.shift) + form.rebias)
    if form.reserved == "exponent":
        bits = where(magnitude >= sign - (1 << form.fraction_bits), bits | _INFINITY, bits)
    elif form.reserved != "nothing":
        is_nan = magnitude.equals(sign - 1) if form.reserved == "ones" else code.equals(sign)
        bits = where(is_nan, _INFINITY | 1 << (FRACTION_BITS - 1), bits)
    return (bits | (code & sign) << (32 - sign.bit_length())).bitcast(FLOAT32)


def _downcast_float(value: Value, form: _Format, sign: int) -> Value:
    magnitude = abs(value)
    # Beside this number, a float32's last bit is worth one least denormal.
    rounder = magnitude.builder.value(form.least_denormal * 2**FRACTION_BITS, FLOAT32)
    denormal = (magnitude + rounder).bitcast(INT32) - rounder.bitcast(INT32)
    normal = _shift_rounding(magnitude.bitcast(INT32) - form.rebias, form.shift)
    code = where(magnitude < 2.0 ** (1 - form.bias), denormal, normal)
    signs = (value.bitcast(INT32) >> 31) & sign
    match form.reserved:
        case "exponent":
            infinity = sign - (1 << form.fraction_bits)
            return where(value.is_nan(), infinity | 1 << (form.fraction_bits - 1), lesser(code, infinity)) | signs
        case "ones":
            return where(value.is_nan(), sign - 1, lesser(code, sign - 1)) | signs
        case "minus zero":
            return where(value.is_nan(), sign, where(code.equals(0), 0, lesser(code, sign) | signs))
    # With no code of its own, a NaN becomes the zero of the other sign.
    return where(value.is_nan(), sign, lesser(code, sign - 1)) ^ signs


def _shift_rounding(bits: Value, count: int) -> Value:
    """Shift right, to the nearest and on a tie to the even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count

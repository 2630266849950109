"""Conversions between element types."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32, INT64, UINT8, DType
from tensorkiln.frontends.onnx import fractions
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.kernel.narrow import FRACTION_BITS
from tensorkiln.ops.bits import bitcast
from tensorkiln.ops.layers import widened

_NAN_EXPONENT = 255


@converter("Cast", harmless=["saturate", "round_mode"])
def cast(node: SourceNode, x: Tensor) -> Tensor:
    return _convert(node, x, node.dtype("to"))


@converter("CastLike", harmless=["saturate", "round_mode"])
def cast_like(node: SourceNode, x: Tensor, example: Tensor) -> Tensor:
    return _convert(node, x, example.dtype)


@converter("BitCast")
def reinterpret(node: SourceNode, x: Tensor) -> Tensor:
    return bitcast(x, node.dtype("to"))


def _convert(node: SourceNode, x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    if dtype is DType.FLOAT8_E8M0FNU:
        return _to_power_of_two(
            x, node.choice("round_mode", ["up", "down", "nearest"], "up"), node.flag("saturate", True)
        )
    if dtype.is_float and dtype.bits == 8 and node.flag("saturate", True):
        return saturating_cast(x, dtype)
    if x.dtype.is_float and dtype.is_integer and dtype.is_narrow:
        # The standard leaves a float out of range undefined. NumPy's narrow integers make it 0.
        is_inside = ops.elementwise(
            "and", ops.less(dtype.lowest - 1, widened(x)), ops.less(widened(x), dtype.highest + 1)
        )
        x = ops.select(is_inside, widened(x), 0)
    return (dtype in (INT32, INT64) and fractions.rounded_sizes(x, fractions.truncate, dtype)) or ops.cast(x, dtype)


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """To a narrow float, whose largest number takes the place of all that are larger."""
    largest = dtype.limits.largest
    return ops.cast(ops.minimum(ops.maximum(ops.cast(x, FLOAT32), -largest), largest), dtype)


def _to_power_of_two(x: Tensor, rounding: str, saturates: bool) -> Tensor:
    """The type is the exponent field of a float32. A carry out of the fraction rounds it up."""
    bits = ops.elementwise("and", bitcast(ops.cast(x, FLOAT32), INT32), 2**31 - 1)
    infinity = _NAN_EXPONENT << FRACTION_BITS
    carry = {"down": 0, "nearest": 1 << (FRACTION_BITS - 1), "up": (1 << FRACTION_BITS) - 1}[rounding]
    exponent = ops.elementwise("shift_right", ops.add(ops.minimum(bits, infinity), carry), FRACTION_BITS)
    # The smallest value, 2**-127, is a float32 whose exponent field is 0 and whose fraction is a half.
    smallest = 1 << (FRACTION_BITS - 1)
    exponent = ops.select(ops.less_equal(bits, smallest), 0, exponent)
    if saturates:
        exponent = ops.select(ops.less(infinity, bits), _NAN_EXPONENT, ops.minimum(exponent, _NAN_EXPONENT - 1))
    else:
        exponent = ops.select(ops.less(bits, smallest), _NAN_EXPONENT, exponent)
    return bitcast(ops.cast(exponent, UINT8), DType.FLOAT8_E8M0FNU)

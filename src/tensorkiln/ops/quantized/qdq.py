"""Affine quantisation (QDQ), static and dynamic, where `float = (code - zero) * scale` and `zero` is the zero point."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import FLOAT32, INT8, UINT8, Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.ops.arithmetic import add, cast, divide, elementwise, less, maximum, minimum, multiply, select, subtract
from tensorkiln.ops.constants import apply, scalar
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.reduction import reduce
from tensorkiln.ops.views import broadcast_to

#: The least scale that is made from data. Its reciprocal is finite, so a row or a channel of zeros needs no care.
SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)
#: The quantisation step of a uint8, as a fraction of its range.
UINT8_STEP = 1 / UINT8.highest


@dataclass(frozen=True)
class Quantize(Composite):
    """`x / scale`, rounded to even, plus `zero`, held to the range of the type. NaN becomes the lowest code."""

    dtype: DType

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        self.expect(x == scale and zero == TensorType(self.dtype, x.shape), "equal shapes", x, scale, zero)
        return zero

    def reference(self, x: Array, scale: Array, zero: Array) -> Array:
        return _numpy_codes(x / scale, zero, self.dtype)

    def expand(self, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return to_codes(divide(x, scale), zero)


@dataclass(frozen=True)
class Dequantize(Composite):
    """`(codes - zero) * scale`, in the scale's type. With an int32 scale of 1 it only takes off the zero point."""

    def infer(self, codes: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        self.expect(codes == zero and codes.shape == scale.shape, "equal shapes", codes, scale, zero)
        return scale

    def reference(self, codes: Array, scale: Array, zero: Array) -> Array:
        return np.asarray((codes.astype(scale.dtype) - zero.astype(scale.dtype)) * scale)

    def expand(self, codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        computed = scale.dtype.computed
        return cast(multiply(subtract(cast(codes, computed), cast(zero, computed)), cast(scale, computed)), scale.dtype)


@dataclass(frozen=True)
class RowRanges(Composite):
    """The lowest and the highest of zero and the elements of each row, which runs along the last `rank` axes."""

    rank: int = 1

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        self.expect(x.dtype is FLOAT32 and x.rank >= self.rank > 0, "rows of float32", x)
        return (TensorType(FLOAT32, x.shape[: -self.rank] + (1,) * self.rank),) * 2

    def reference(self, x: Array) -> tuple[Array, Array]:
        axes = tuple(range(-self.rank, 0))
        return x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)

    def expand(self, x: Tensor) -> tuple[Tensor, Tensor]:
        axes = range(-self.rank, 0)
        return minimum(reduce("minimum", x, axes), 0), maximum(reduce("maximum", x, axes), 0)


@dataclass(frozen=True)
class QuantizeRows(Composite):
    """Dynamic per-row quantisation: uint8 codes, and the scale and zero point that map each row onto their range.

    A NaN or an infinity makes its row's scale one too, and so shows in whatever is computed from the row.
    """

    rank: int = 1

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        scale, _ = RowRanges(self.rank).infer(x)
        return TensorType(UINT8, x.shape), scale, TensorType(UINT8, scale.shape)

    def reference(self, x: Array) -> tuple[Array, Array, Array]:
        lowest, highest = RowRanges(self.rank).reference(x)
        scale = np.maximum(highest * UINT8_STEP - lowest * UINT8_STEP, SMALLEST_SCALE)
        zero = _numpy_codes(-lowest * (1 / scale), 0, UINT8)
        return _numpy_codes(x * (1 / scale), zero, UINT8), scale, zero

    def expand(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        lowest, highest = row_ranges(x, self.rank)
        scale = maximum(subtract(multiply(highest, UINT8_STEP), multiply(lowest, UINT8_STEP)), SMALLEST_SCALE)
        zero = to_codes(multiply(elementwise("negate", lowest), divide(1, scale)), scalar(0, UINT8))
        return to_codes(multiply(x, divide(1, scale)), zero), scale, zero


def _numpy_codes(scaled: Array, zero: Array | int, dtype: DType) -> Array:
    codes = np.rint(scaled) + np.asarray(zero, scaled.dtype)
    return np.asarray(np.minimum(np.fmax(codes, dtype.lowest), dtype.highest).astype(dtype.computed.numpy))


def to_codes(scaled: Tensor, zero: Tensor) -> Tensor:
    """What `Quantize` does after it has divided."""
    dtype = zero.dtype
    codes = add(elementwise("round", cast(scaled, FLOAT32)), cast(zero, FLOAT32))
    return cast(saturate(codes, dtype.lowest, dtype.highest), dtype)


def saturate(x: Tensor, lowest: float, highest: float) -> Tensor:
    """NaN becomes the lowest."""
    return minimum(select(less(lowest, x), x, lowest), highest)


def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """The scale and the zero point broadcast to the tensor."""
    return apply(Quantize(zero.dtype), x, broadcast_to(scale, x.shape), broadcast_to(zero, x.shape))


def dequantize(codes: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """The scale and the zero point broadcast to the codes."""
    zero = zero or scalar(0, codes.dtype)
    if not codes.dtype.is_integer or zero.dtype is not codes.dtype:
        raise ModelError(f"needs integers with a zero point of their own type, but got {codes.dtype} and {zero.dtype}")
    return apply(Dequantize(), codes, broadcast_to(scale, codes.shape), broadcast_to(zero, codes.shape))


def row_ranges(x: Tensor, rank: int = 1) -> list[Tensor]:
    return add_node(RowRanges(rank), x).outputs


def quantize_rows(x: Tensor, rank: int = 1) -> list[Tensor]:
    return add_node(QuantizeRows(rank), x).outputs


def with_sign(codes: Tensor, dtype: DType) -> Tensor:
    """Eight-bit codes as int8 or uint8. They move by 128 if the sign changes, and so must their zero point."""
    if codes.dtype.kind == dtype.kind:
        return cast(codes, dtype)
    return cast(elementwise("xor", cast(codes, INT8), INT8.lowest), dtype)

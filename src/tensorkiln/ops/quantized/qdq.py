"""Between floats and integer levels, where `float = (level - zero) * scale`."""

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
#: The distance between two levels of a uint8, as a share of its range.
LEVEL_SHARE = 1 / UINT8.highest


@dataclass(frozen=True)
class Quantize(Composite):
    """`x / scale`, rounded to even, plus `zero`, held to the range of the type. NaN becomes the lowest level."""

    dtype: DType

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        self.expect(x == scale and zero == TensorType(self.dtype, x.shape), "equal shapes", x, scale, zero)
        return zero

    def reference(self, x: Array, scale: Array, zero: Array) -> Array:
        return _numpy_levels(x / scale, zero, self.dtype)

    def expand(self, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return to_levels(divide(x, scale), zero)


@dataclass(frozen=True)
class Dequantize(Composite):
    """`(levels - zero) * scale`, in the scale's type. With an int32 scale of 1 it only takes off the zero point."""

    def infer(self, levels: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        self.expect(levels == zero and levels.shape == scale.shape, "equal shapes", levels, scale, zero)
        return scale

    def reference(self, levels: Array, scale: Array, zero: Array) -> Array:
        return np.asarray((levels.astype(scale.dtype) - zero.astype(scale.dtype)) * scale)

    def expand(self, levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        wide = scale.dtype.computed
        return cast(multiply(subtract(cast(levels, wide), cast(zero, wide)), cast(scale, wide)), scale.dtype)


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
    """Levels of uint8, with the scale and the zero point that spread each row over all of them.

    A NaN or an infinity makes its row's scale one too, and so shows in whatever is computed from the row.
    """

    rank: int = 1

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        scale, _ = RowRanges(self.rank).infer(x)
        return TensorType(UINT8, x.shape), scale, TensorType(UINT8, scale.shape)

    def reference(self, x: Array) -> tuple[Array, Array, Array]:
        lowest, highest = RowRanges(self.rank).reference(x)
        scale = np.maximum(highest * LEVEL_SHARE - lowest * LEVEL_SHARE, SMALLEST_SCALE)
        zero = _numpy_levels(-lowest * (1 / scale), 0, UINT8)
        return _numpy_levels(x * (1 / scale), zero, UINT8), scale, zero

    def expand(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        lowest, highest = row_ranges(x, self.rank)
        scale = maximum(subtract(multiply(highest, LEVEL_SHARE), multiply(lowest, LEVEL_SHARE)), SMALLEST_SCALE)
        zero = to_levels(multiply(elementwise("negate", lowest), divide(1, scale)), scalar(0, UINT8))
        return to_levels(multiply(x, divide(1, scale)), zero), scale, zero


def _numpy_levels(scaled: Array, zero: Array | int, dtype: DType) -> Array:
    levels = np.rint(scaled) + np.asarray(zero, scaled.dtype)
    return np.asarray(np.minimum(np.fmax(levels, dtype.lowest), dtype.highest).astype(dtype.computed.numpy))


def to_levels(scaled: Tensor, zero: Tensor) -> Tensor:
    """What `Quantize` does after it has divided."""
    dtype = zero.dtype
    levels = add(elementwise("round", cast(scaled, FLOAT32)), cast(zero, FLOAT32))
    return cast(saturate(levels, dtype.lowest, dtype.highest), dtype)


def saturate(x: Tensor, lowest: float, highest: float) -> Tensor:
    """NaN becomes the lowest."""
    return minimum(select(less(lowest, x), x, lowest), highest)


def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """The scale and the zero point broadcast to the tensor."""
    return apply(Quantize(zero.dtype), x, broadcast_to(scale, x.shape), broadcast_to(zero, x.shape))


def dequantize(levels: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """The scale and the zero point broadcast to the levels."""
    zero = zero or scalar(0, levels.dtype)
    if not levels.dtype.is_integer or zero.dtype is not levels.dtype:
        raise ModelError(f"needs integers with a zero point of their own type, but got {levels.dtype} and {zero.dtype}")
    return apply(Dequantize(), levels, broadcast_to(scale, levels.shape), broadcast_to(zero, levels.shape))


def row_ranges(x: Tensor, rank: int = 1) -> list[Tensor]:
    return add_node(RowRanges(rank), x).outputs


def quantize_rows(x: Tensor, rank: int = 1) -> list[Tensor]:
    return add_node(QuantizeRows(rank), x).outputs


def with_sign(levels: Tensor, dtype: DType) -> Tensor:
    """Eight-bit levels as int8 or uint8. They move by 128 if the sign changes, and so must their zero point."""
    if levels.dtype.kind == dtype.kind:
        return cast(levels, dtype)
    return cast(elementwise("xor", cast(levels, INT8), INT8.lowest), dtype)

"""Norm-scaled int16: products of 16-bit integers whose 32-bit sums cannot overflow, with no calibration.

Each row and each filter is scaled so that its L2 norm is at most `MAX_NORM`. By Cauchy-Schwarz, their dot product is
then at most its square, which is below 2³¹.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import FLOAT32, INT16, INT32, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.arithmetic import add, cast, divide, elementwise, maximum, multiply, sqrt
from tensorkiln.ops.constants import apply, constant, value_of
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.linalg import MatMul
from tensorkiln.ops.nn.normalization import Normalize
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE
from tensorkiln.ops.reduction import reduce
from tensorkiln.ops.views import narrow, numbers, reshape, with_axis

#: The square root of 2³¹ is 46,340. The rest is for the error of a norm that is summed in fp32.
MAX_NORM = 46_000
#: `pair_products` takes the words of a row, of two elements each, in groups of so many.
PAIRED_WORDS = 3
#: The largest weight of a filter is seldom over this many times their root mean square.
_WEIGHT_CREST = 5
_MIN_WEIGHT_LIMIT = 6000


class Limits(NamedTuple):
    """What the codes of a row or of a filter are scaled to stay within, before they are rounded."""

    norm: float
    peak: float

    @staticmethod
    def of_filters(depth: int) -> Limits:
        usual = _WEIGHT_CREST * MAX_NORM // math.isqrt(depth)
        # Rounding moves each code by half at most.
        return Limits(MAX_NORM - math.sqrt(depth) / 2, min(max(usual, _MIN_WEIGHT_LIMIT), INT16.highest // 2))

    @staticmethod
    def of_rows(depth: int) -> Limits:
        """A code of a row plus one of a filter fits int16, as Winograd's inner product needs."""
        filters = Limits.of_filters(depth)
        return filters._replace(peak=INT16.highest - filters.peak)


def _scales(x: Array, limits: Limits) -> Array:
    """Of each row. A NaN or an infinity makes its row's NaN."""
    peak = np.maximum(x.max(-1), -x.min(-1))
    norm = np.sqrt(np.einsum("...k,...k->...", x, x, dtype=np.float64))
    scale = np.maximum(np.maximum(norm / limits.norm, peak / limits.peak), SMALLEST_SCALE)
    return np.where(np.isfinite(peak), scale, np.nan).astype(np.float32)


def quantize_filters(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of constant `[..., depth, columns]`, and the scale of each column."""
    matrices = cast(matrices, FLOAT32)
    filters = value_of(matrices).swapaxes(-1, -2)
    scales = constant(_scales(filters, Limits.of_filters(filters.shape[-1]))[..., None, :])
    return _codes(matrices, scales), scales


def _codes(x: Tensor, scales: Tensor) -> Tensor:
    return cast(elementwise("round", divide(x, scales)), INT16)


def pair_products(codes: Tensor) -> Tensor:
    """For each row: the dot product of the second word of a group with the third, summed over the whole groups."""
    *rows, depth = codes.shape
    groups = depth // (2 * PAIRED_WORDS)
    grouped = reshape(narrow(codes, -1, 0, groups * 2 * PAIRED_WORDS), (*rows, groups, 2 * PAIRED_WORDS))
    first, second = (cast(narrow(grouped, -1, start, 2), INT32) for start in (2, 4))
    return reshape(reduce("add", multiply(first, second), [-2, -1]), (*rows, 1))


@dataclass(frozen=True)
class QuantizeRowsInt16(Composite):
    """Gives each row's scale, its codes, and their `pair_products`. The rows have an even length.

    With a `norm`, the rows are `norm(x) * gain + bias`, and those follow as a last result if it `keeps_floats`.
    """

    norm: Normalize | None = None
    keeps_floats: bool = False
    #: Whether the rows are the filters of a weight that is an input.
    are_filters: bool = False

    def limits(self, depth: int) -> Limits:
        return Limits.of_filters(depth) if self.are_filters else Limits.of_rows(depth)

    def infer(self, x: TensorType, *affine: TensorType) -> tuple[TensorType, ...]:
        (depth,) = numbers(x.shape[-1:])
        self.expect(x.dtype is FLOAT32 and depth % 2 == 0 and affine == (x, x) * bool(self.norm), "rows", x, *affine)
        column = with_axis(x.shape, -1, 1)
        results = TensorType(FLOAT32, column), x._replace(dtype=INT16), TensorType(INT32, column), x
        return results[: 3 + self.keeps_floats]

    def reference(self, x: Array, *affine: Array) -> tuple[Array, ...]:
        x = self.norm.reference(x) * affine[0] + affine[1] if self.norm else x
        scale = _scales(x, self.limits(x.shape[-1]))[..., None]
        codes = np.nan_to_num(np.rint(x / scale)).astype(np.int16)
        groups, width = x.shape[-1] // (2 * PAIRED_WORDS), 2 * PAIRED_WORDS
        grouped = codes[..., : groups * width].reshape(*x.shape[:-1], groups, width).astype(np.int32)
        products = (grouped[..., 2:4] * grouped[..., 4:]).sum((-2, -1), np.int32)[..., None]
        return (scale.astype(x.dtype), codes, products, x)[: 3 + self.keeps_floats]

    def expand(self, x: Tensor, *affine: Tensor) -> tuple[Tensor, ...]:
        x = add(multiply(apply(self.norm, x), affine[0]), affine[1]) if self.norm else x
        limits = self.limits(*numbers(x.shape[-1:]))
        peak = maximum(reduce("maximum", elementwise("absolute", x), [-1]), SMALLEST_SCALE)
        # The squares of these can neither overflow nor vanish.
        unit = divide(x, peak)
        share = maximum(divide(sqrt(reduce("add", multiply(unit, unit), [-1])), limits.norm), 1 / limits.peak)
        codes = _codes(x, scale := maximum(multiply(peak, share), SMALLEST_SCALE))
        return (scale, codes, pair_products(codes), x)[: 3 + self.keeps_floats]


@dataclass(frozen=True)
class Int16MatMul(Composite):
    """`MatMul` of codes within their `Limits`, summed exactly in int32.

    The `pair_products` of the rows follow, and then as `[1, columns]` those of filters that are no constant.
    """

    #: As in `MatMul`.
    is_memory_bound: bool = False

    def infer(self, a: TensorType, b: TensorType, *pairs: TensorType) -> TensorType:
        expected = (INT32, with_axis(a.shape, -1, 1)), (INT32, with_axis(b.shape, -2, 1))
        self.expect((a.dtype, b.dtype) == (INT16, INT16) and pairs in (expected, expected[:1]), "codes", a, b, *pairs)
        return MatMul().infer(a._replace(dtype=INT32), b._replace(dtype=INT32))

    def reference(self, a: Array, b: Array, *pairs: Array) -> Array:
        return np.asarray(a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32)

    def expand(self, a: Tensor, b: Tensor, *pairs: Tensor) -> Tensor:
        return apply(MatMul(), cast(a, INT32), cast(b, INT32))

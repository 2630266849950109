"""Changing the lengths of axes, by nearest neighbours or by interpolation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.blending import Taps, blend, cubic_weights, linear_weights, taps_around
from tensorkiln.ops.forms import View
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size

Rounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


class Ruler(NamedTuple):
    """An axis of `length` elements, of which number `i` lies at `(i * step + start) / unit` in the source.

    The arithmetic is exact, so no element changes sides through a rounding error.
    """

    length: Size
    step: Size
    start: Size
    unit: Size

    def rounded(self, rounding: Rounding) -> Ruler:
        """The ruler whose points, rounded down, are these points rounded so."""
        length, step, start, unit = self
        shift = {"floor": 0, "ceil": 2 * unit - 1, "round_prefer_floor": unit - 1, "round_prefer_ceil": unit}[rounding]
        step, start, unit = 2 * step, 2 * start + shift, 2 * unit
        common = math.gcd(step, unit) if isinstance(step, int) and isinstance(unit, int) else 2
        return Ruler(length, step // common, start // common, unit // common)

    def points(self, dtype: DType) -> Tensor:
        scaled = ops.add(ops.multiply(ops.iota(self.length), self.step), self.start)
        return ops.divide(ops.cast(scaled, dtype), self.unit)


@dataclass(frozen=True)
class Stretch(View):
    """Along one axis, the source's element at or below each of a ruler's points, or else the nearest there is."""

    axis: int
    ruler: Ruler

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, ops.with_axis(x.shape, self.axis, self.ruler.length))

    def reference(self, x: Array) -> Array:
        length, step, start, unit = numbers(self.ruler)
        return np.take(x, (np.arange(length) * step + start) // unit, self.axis, mode="clip")

    def source_index(self, index: Index, source: Shape) -> Index:
        length, step, start, unit = self.ruler
        position = (index[self.axis] * step + start) // unit
        is_repetition = (step, start, length) == (1, 0, source[self.axis] * unit)
        last = source[self.axis] - 1
        return ops.with_axis(index, self.axis, position if is_repetition else sizes.clamp(position, 0, last))


class Filter(NamedTuple):
    """How to interpolate."""

    #: The slope of a cubic filter, or None for a linear one.
    slope: float | None = None
    #: Whether what lies beyond the edge takes no part. Otherwise the edge repeats.
    excludes_outside: bool = False


def coordinate_type(x: Tensor) -> DType:
    return FLOAT64 if x.dtype is FLOAT64 else FLOAT32


def stretch(x: Tensor, axis: int, ruler: Ruler, rounding: Rounding) -> Tensor:
    """Resize by nearest neighbours. This is a view."""
    _require_source(x, axis, ruler.length)
    ruler = ruler.rounded(rounding)
    return x if ruler == (x.shape[axis], 1, 0, 1) else ops.apply(Stretch(axis, ruler), x)


def take_nearest(x: Tensor, axis: int, points: Tensor, rounding: Rounding) -> Tensor:
    """Resize by nearest neighbours, where no ruler can give the points."""
    _require_source(x, axis, points.count)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    whole = ops.elementwise("ceil" if rounding in ("ceil", "round_prefer_floor") else "floor", ops.add(points, shift))
    return ops.take(x, ops.clip(ops.cast(whole, INT64), 0, x.shape[axis] - 1), axis)


def interpolate(
    x: Tensor, points: Mapping[int, Tensor], filter: Filter, widenings: Mapping[int, tuple[Size, Size]] | None = None
) -> Tensor:
    """The values at a vector of points along each of some axes. Integers are rounded, and saturate.

    Against aliasing, `widenings` gives a numerator and a denominator by which to widen an axis's filter.
    """
    result = ops.cast(x, x.dtype.computed if x.dtype.is_float else FLOAT32)
    axes = sorted(points)
    # The pass along the last axis may need gathers, so it runs when the axis before it is at its shortest.
    if len(axes) > 1 and sizes.guess(points[axes[-2]].count) >= sizes.guess(x.shape[axes[-2]]):
        axes[-2:] = axes[-1], axes[-2]
    for axis in axes:
        _require_source(x, axis, points[axis].count)
        widening = (widenings or {}).get(axis, (1, 1))
        result = blend(result, {axis: _taps(ops.along(points[axis], axis, x.rank), x.shape[axis], filter, *widening)})
    if x.dtype.is_integer:
        result = ops.clip(ops.elementwise("round", result), x.dtype.lowest, x.dtype.highest)
    return ops.cast(result, x.dtype)


def _taps(points: Tensor, length: Size, filter: Filter, wide: Size, narrow: Size) -> Taps:
    wide = sizes.maximum(wide, narrow)
    reach = 1 if filter.slope is None else 2
    is_widened = wide != narrow
    positions, distances = taps_around(points, sizes.ceil_divide(reach * wide, narrow) if is_widened else reach)
    if is_widened:
        distances = ops.divide(ops.multiply(distances, narrow), wide)
    weights = linear_weights(distances) if filter.slope is None else cubic_weights(distances, filter.slope)
    inside = ops.clip(positions, 0, length - 1)
    if filter.excludes_outside:
        weights = ops.select(ops.equal(inside, positions), weights, 0)
    if filter.excludes_outside or is_widened:
        weights = ops.divide(weights, ops.reduce("add", weights, [0]))
    # A tap of no weight is not read, so an infinity stays where it is.
    return Taps(ops.select(ops.equal(weights, 0), -1, inside), weights)


def _require_source(x: Tensor, axis: int, length: Size) -> None:
    has_source = sizes.any_of([x.shape[axis], sizes.equals(length, 0)])
    ops.require(has_source, "cannot resize an empty axis to a size of {0}", length)

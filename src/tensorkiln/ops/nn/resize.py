"""Resize, by nearest neighbours or by separable interpolation; and the weighted gather that all sampling uses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, multiply_add
from tensorkiln.ops.arithmetic import add, cast, elementwise, less, less_equal, multiply, select, subtract
from tensorkiln.ops.checks import require
from tensorkiln.ops.constants import apply, iota
from tensorkiln.ops.forms import Map, Operand, View
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.reduction import identity_of
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import along, broadcast, broadcast_shape, numbers, unsqueeze
from tensorkiln.sizes import Index, Shape, Size

_MAX_UNROLLED = 16


class Taps(NamedTuple):
    """Where to read along one axis, and how much each read counts. Both are `[taps, ...]`, and floats."""

    positions: Tensor
    weights: Tensor


@dataclass(frozen=True)
class WeightedGather(Map):
    """A weighted gather: for each choice of one tap on each of `axes`, the data times the weights; all combined.

    After the data come positions and weights for each of `axes`. They are `[taps, *shape]`, but with the constant 1
    wherever they do not vary. Other axes follow the result's. A position outside the data reads a zero.
    """

    is_heavy = True

    axes: tuple[int, ...]
    shape: Shape
    combiner: Literal["add", "maximum"] = "add"

    def infer(self, data: TensorType, *tables: TensorType) -> TensorType:
        fit = all(size in (1, full) for x in tables for size, full in zip(x.shape[1:], self.shape, strict=True))
        types = [INT32, data.dtype.computed] * len(self.axes)
        self.expect(fit and [x.dtype for x in tables] == types, "positions and weights", data, *tables)
        return TensorType(data.dtype, self.shape)

    def reference(self, data: Array, *tables: Array) -> Array:
        shape = numbers(self.shape)
        result = np.full(shape, identity_of(self.combiner, DType.of(data.dtype)), data.dtype)
        # One more element along each axis is the zero that lies outside.
        padded = np.pad(data, [(0, int(axis in self.axes)) for axis in range(data.ndim)])
        for taps in np.ndindex(*map(len, tables[::2])):
            source, weight = list(np.indices(shape, sparse=True)[: data.ndim]), np.ones((), data.dtype)
            for axis, tap, positions, weights in zip(self.axes, taps, tables[::2], tables[1::2], strict=True):
                source[axis] = np.clip(positions[tap], -1, data.shape[axis])
                weight = weight * weights[tap]
            result = SCALARS[self.combiner].reference(result, padded[tuple(source)] * weight)
        return result

    def element(self, k: KernelBuilder, index: Index, data: Operand, *tables: Operand) -> Value:
        dtype = data.dtype.computed
        result = k.variable(identity_of(self.combiner, dtype), dtype)
        for taps in _visit(k, [table.shape[0] for table in tables[::2]]):
            source, weight, is_inside = list(index[: len(data.shape)]), k.constant(1, dtype), k.constant(True, BOOL)
            for axis, tap, positions, weights in zip(self.axes, taps, tables[::2], tables[1::2], strict=True):
                slot = (tap, *(0 if size == 1 else i for i, size in zip(index, positions.shape[1:], strict=True)))
                position, length = positions[slot], data.shape[axis]
                is_inside &= (position >= 0) & (position < length)
                source[axis] = k.size_near(position, index[axis], below=length)
                weight *= weights[slot]
            seen = k.choose(is_inside, partial(data.__getitem__, tuple(source)), lambda: 0)
            if self.combiner == "add":
                result.set(multiply_add(seen, weight, result.get()))
            else:
                result.set(SCALARS["maximum"].lower(result.get(), seen * weight))
        return result.get()

    def cost(self, data: TensorType, *tables: TensorType) -> Size:
        return 6 * sizes.product(table.shape[0] for table in tables[::2])


def _visit(k: KernelBuilder, counts: Sequence[Size]) -> Iterator[Index]:
    total = sizes.product(counts)
    if isinstance(total, int) and 0 < total <= _MAX_UNROLLED:
        return iter(np.ndindex(numbers(counts)))
    return k.loops(counts)


def weighted_gather(data: Tensor, taps: Mapping[int, Taps], combiner: Literal["add", "maximum"] = "add") -> Tensor:
    """See `WeightedGather`. The tables may have more axes than the data; the result's other axes are the data's own."""
    tables: list[Tensor] = []
    for axis, (positions, weights) in taps.items():
        length = data.shape[axis]
        require(sizes.at_most(length, sizes.LARGEST_AXIS), "cannot interpolate along an axis of size {0}", length)
        tables += broadcast(_as_indices(positions), cast(weights, data.dtype.computed))
    spanned = broadcast_shape(*(table.shape[1:] for table in tables))
    shape = [size if axis in taps or axis >= data.rank else data.shape[axis] for axis, size in enumerate(spanned)]
    return apply(WeightedGather(tuple(taps), tuple(shape), combiner), data, *tables)


def weighted_scatter(gradient: Tensor, taps: Mapping[int, Taps], shape: Sequence[Size]) -> Tensor:
    """The adjoint of `weighted_gather` from data of that shape. Each axis's taps become an axis of the updates."""
    count, indices = len(taps), []
    updates = unsqueeze(gradient, *range(count))
    for number, (_, tables) in enumerate(sorted(taps.items())):
        positions, weights = (unsqueeze(x, *(n for n in range(count) if n != number)) for x in tables)
        indices.append(_as_indices(positions))
        updates = multiply(updates, cast(weights, gradient.dtype))
    # The axes that follow the data's go last, and a scatter takes the very last in vectors.
    followed = [axis for axis in range(len(shape)) if axis not in taps]
    own = [axis + count for axis in range(gradient.rank) if axis not in followed]
    order, stored = [*own, *range(count), *(axis + count for axis in followed)], [*sorted(taps), *followed]
    follows = [None if axis in taps else order.index(axis + count) for axis in stored]
    updates, *indices = (ops.transpose(x, order) for x in broadcast(updates, *indices))
    zeros = ops.full([shape[axis] for axis in stored], 0, gradient.dtype)
    sums = scatter(zeros, follows, indices, updates, "add", drops_outside=True)
    return ops.transpose(sums, [stored.index(axis) for axis in range(len(shape))])


def _as_indices(positions: Tensor) -> Tensor:
    """The comparisons also catch NaN, and what is too large for an integer."""
    is_usable = elementwise("and", less_equal(0, positions), less(positions, 2.0**31))
    return cast(select(is_usable, positions, -1), INT32)


def taps_around(points: Tensor, reach: Size) -> tuple[Tensor, Tensor]:
    """The `reach` whole numbers on either side of each point, along a new first axis, and how far off they are."""
    points = unsqueeze(points, 0)
    steps = along(cast(subtract(iota(2 * reach), reach - 1), points.dtype), 0, points.rank)
    positions = add(elementwise("floor", points), steps)
    return positions, elementwise("absolute", subtract(positions, points))


def linear_weights(distances: Tensor) -> Tensor:
    return elementwise("maximum", subtract(1, distances), 0)


def cubic_weights(distances: Tensor, slope: float) -> Tensor:
    """The cubic convolution kernel (Keys, 1981). `slope` is its coefficient `a`."""

    def polynomial(*coefficients: float) -> Tensor:
        result = add(multiply(distances, coefficients[0]), coefficients[1])
        for coefficient in coefficients[2:]:
            result = add(multiply(result, distances), coefficient)
        return result

    near, far = polynomial(slope + 2, -slope - 3, 0, 1), multiply(polynomial(1, -5, 8, -4), slope)
    return select(less_equal(distances, 1), near, select(less(distances, 2), far, 0))


Rounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


class CoordinateMap(NamedTuple):
    """An exact coordinate transform: output `i` of `length` lies at `(i * step + start) / unit` in the source.

    Integer arithmetic keeps a rounding error from picking the wrong neighbour.
    """

    length: Size
    step: Size
    start: Size
    unit: Size

    def rounded(self, rounding: Rounding) -> CoordinateMap:
        """The transform whose floor is that rounding of this one."""
        length, step, start, unit = self
        shift = {"floor": 0, "ceil": 2 * unit - 1, "round_prefer_floor": unit - 1, "round_prefer_ceil": unit}[rounding]
        step, start, unit = 2 * step, 2 * start + shift, 2 * unit
        common = math.gcd(step, unit) if isinstance(step, int) and isinstance(unit, int) else 2
        return CoordinateMap(length, step // common, start // common, unit // common)

    def points(self, dtype: DType) -> Tensor:
        scaled = ops.add(ops.multiply(ops.iota(self.length), self.step), self.start)
        return ops.divide(ops.cast(scaled, dtype), self.unit)


@dataclass(frozen=True)
class ResizeNearest(View):
    """Nearest-neighbour resize of one axis: the element at the floor of each coordinate, clamped to the source."""

    axis: int
    mapping: CoordinateMap

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, ops.with_axis(x.shape, self.axis, self.mapping.length))

    def reference(self, x: Array) -> Array:
        length, step, start, unit = numbers(self.mapping)
        return np.take(x, (np.arange(length) * step + start) // unit, self.axis, mode="clip")

    def source_index(self, index: Index, source: Shape) -> Index:
        length, step, start, unit = self.mapping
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


def resize_nearest(x: Tensor, axis: int, mapping: CoordinateMap, rounding: Rounding) -> Tensor:
    """Resize by nearest neighbours. This is a view."""
    _require_source(x, axis, mapping.length)
    mapping = mapping.rounded(rounding)
    return x if mapping == (x.shape[axis], 1, 0, 1) else ops.apply(ResizeNearest(axis, mapping), x)


def take_nearest(x: Tensor, axis: int, points: Tensor, rounding: Rounding) -> Tensor:
    """Resize by nearest neighbours, for coordinates that no exact transform gives."""
    _require_source(x, axis, points.count)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    whole = ops.elementwise("ceil" if rounding in ("ceil", "round_prefer_floor") else "floor", ops.add(points, shift))
    return ops.take(x, ops.clip(ops.cast(whole, INT64), 0, x.shape[axis] - 1), axis)


def interpolate(
    x: Tensor,
    points: Mapping[int, Tensor],
    filter: Filter,
    antialias_scales: Mapping[int, tuple[Size, Size]] | None = None,
) -> Tensor:
    """The values at a vector of points along each of some axes. Integers are rounded, and saturate.

    `antialias_scales` gives the fraction by which to enlarge the support of an axis's filter.
    """
    result = ops.cast(x, x.dtype.computed if x.dtype.is_float else FLOAT32)
    axes = sorted(points)
    # A pass along the last axis needs gathers, so it runs when the axis before it is at its shortest.
    if len(axes) > 1 and _is_enlarged(x.shape[axes[-2]], points[axes[-2]].count):
        axes[-2:] = axes[-1], axes[-2]
    # A dynamic batch that is resized to a fixed size most likely has that size, and its pass runs on the least data.
    if len(axes) > 2 and not _is_enlarged(x.shape[max(axes)], points[max(axes)].count):
        axes = axes[-2:] + axes[:-2]
    for axis in axes:
        _require_source(x, axis, points[axis].count)
        down, up = (antialias_scales or {}).get(axis, (1, 1))
        taps = _taps(ops.along(points[axis], axis, x.rank), x.shape[axis], filter, down, up)
        result = weighted_gather(result, {axis: taps})
    if x.dtype.is_integer:
        result = ops.clip(ops.elementwise("round", result), x.dtype.lowest, x.dtype.highest)
    return ops.cast(result, x.dtype)


def interpolation_gradient(
    gradient: Tensor,
    space: Mapping[int, Size],
    points: Mapping[int, Tensor],
    filter: Filter,
    antialias_scales: Mapping[int, tuple[Size, Size]],
) -> Tensor:
    """Of `interpolate`, from data whose axes have the lengths in `space`."""
    result = ops.upcast(gradient)
    for axis, length in space.items():
        taps = _taps(ops.along(points[axis], axis, result.rank), length, filter, *antialias_scales.get(axis, (1, 1)))
        result = weighted_scatter(result, {axis: taps}, ops.with_axis(result.shape, axis, length))
    return result


def _is_enlarged(old: Size, new: Size) -> bool:
    """A dynamic length's guess says nothing of how it compares with a fixed one."""
    return isinstance(old, int) == isinstance(new, int) and sizes.guess(new) >= sizes.guess(old)


def _taps(points: Tensor, length: Size, filter: Filter, down: Size, up: Size) -> Taps:
    down = sizes.maximum(down, up)
    reach = 1 if filter.slope is None else 2
    is_antialiased = down != up
    positions, distances = taps_around(points, sizes.ceil_divide(reach * down, up) if is_antialiased else reach)
    if is_antialiased:
        distances = ops.divide(ops.multiply(distances, up), down)
    weights = linear_weights(distances) if filter.slope is None else cubic_weights(distances, filter.slope)
    inside = ops.clip(positions, 0, length - 1)
    if filter.excludes_outside:
        weights = ops.select(ops.equal(inside, positions), weights, 0)
    if filter.excludes_outside or is_antialiased:
        weights = ops.divide(weights, ops.reduce("add", weights, [0]))
    # A tap of no weight is not read, so an infinity stays where it is.
    return Taps(ops.select(ops.equal(weights, 0), -1, inside), weights)


def _require_source(x: Tensor, axis: int, length: Size) -> None:
    has_source = sizes.any_of([x.shape[axis], sizes.equals(length, 0)])
    ops.require(has_source, "cannot resize an empty axis to a size of {0}", length)


class Scaling(NamedTuple):
    """An axis's new length, and its scale as the fraction `up / down` of two positive numbers."""

    length: Size
    up: Size
    down: Size


def scaling_between(old: Size, new: Size) -> Scaling:
    if old != 0 and isinstance(factor := sizes.divide_exactly(new, old), int) and factor > 0:
        return Scaling(new, factor, 1)
    return Scaling(new, sizes.maximum(new, 1), sizes.maximum(old, 1))


def coordinate_map(transform: str, old: Size, scaling: Scaling) -> CoordinateMap:
    """The transforms are named as in ONNX's `coordinate_transformation_mode`. Any other name means `half_pixel`."""
    new, up, down = scaling
    match transform:
        case "asymmetric":
            return CoordinateMap(new, down, 0, up)
        case "align_corners":
            return CoordinateMap(new, old - 1, 0, sizes.maximum(new - 1, 1))
        case "tf_half_pixel_for_nn":
            start = down
        case "half_pixel_symmetric":
            start = down - up + old * up - new * down
        case "pytorch_half_pixel":
            start = (down - up) * sizes.differs(new, 1)
        case _:
            start = down - up
    return CoordinateMap(new, 2 * down, start, 2 * up)

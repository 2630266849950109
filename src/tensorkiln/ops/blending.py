"""Weighted reads around computed positions, on which resizing and every kind of sampling rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, INT32, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, multiply_add
from tensorkiln.ops.arithmetic import add, cast, elementwise, less, less_equal, multiply, select, subtract
from tensorkiln.ops.checks import require
from tensorkiln.ops.constants import apply, iota
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.ops.reduction import identity_of
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import along, broadcast, broadcast_shape, numbers, unsqueeze
from tensorkiln.sizes import Index, Shape, Size

_MOST_UNROLLED = 16


class Taps(NamedTuple):
    """Where to read along one axis, and how much each read counts. Both are `[taps, ...]`, and floats."""

    positions: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Blend(Map):
    """For every way to choose one tap on each of `axes`, the data there times the taps' weights; all combined.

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
                place = (tap, *(0 if size == 1 else i for i, size in zip(index, positions.shape[1:], strict=True)))
                position, length = positions[place], data.shape[axis]
                is_inside &= (position >= 0) & (position < length)
                source[axis] = k.size_near(position, index[axis], below=length)
                weight *= weights[place]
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
    if isinstance(total, int) and 0 < total <= _MOST_UNROLLED:
        return iter(np.ndindex(numbers(counts)))
    return k.loops(counts)


def blend(data: Tensor, taps: Mapping[int, Taps], combiner: Literal["add", "maximum"] = "add") -> Tensor:
    """See `Blend`. The tables may have more axes than the data; the result's other axes are the data's own."""
    tables: list[Tensor] = []
    for axis, (positions, weights) in taps.items():
        length = data.shape[axis]
        require(sizes.at_most(length, sizes.LARGEST_AXIS), "cannot interpolate along an axis of size {0}", length)
        # The comparisons also catch NaN, and what is too large for an integer.
        is_usable = elementwise("and", less_equal(0, positions), less(positions, 2.0**31))
        tables += broadcast(cast(select(is_usable, positions, -1), INT32), cast(weights, data.dtype.computed))
    spanned = broadcast_shape(*(table.shape[1:] for table in tables))
    shape = [size if axis in taps or axis >= data.rank else data.shape[axis] for axis, size in enumerate(spanned)]
    return apply(Blend(tuple(taps), tuple(shape), combiner), data, *tables)


def taps_around(points: Tensor, reach: Size) -> tuple[Tensor, Tensor]:
    """The `reach` whole numbers on either side of each point, along a new first axis, and how far off they are."""
    points = unsqueeze(points, 0)
    steps = along(cast(subtract(iota(2 * reach), reach - 1), points.dtype), 0, points.rank)
    positions = add(elementwise("floor", points), steps)
    return positions, elementwise("absolute", subtract(positions, points))


def linear_weights(distances: Tensor) -> Tensor:
    return elementwise("maximum", subtract(1, distances), 0)


def cubic_weights(distances: Tensor, slope: float) -> Tensor:
    """Keys's kernel, which has that slope at a distance of one."""

    def polynomial(*coefficients: float) -> Tensor:
        result = add(multiply(distances, coefficients[0]), coefficients[1])
        for coefficient in coefficients[2:]:
            result = add(multiply(result, distances), coefficient)
        return result

    near, far = polynomial(slope + 2, -slope - 3, 0, 1), multiply(polynomial(1, -5, 8, -4), slope)
    return select(less_equal(distances, 1), near, select(less(distances, 2), far, 0))

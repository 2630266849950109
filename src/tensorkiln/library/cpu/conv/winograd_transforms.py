"""The input, filter and output transforms of Winograd's F(4,3): 4 outputs of a 3-tap filter by 6 multiplications.

The interpolation points are 0, ±1/√2, ±√2 and infinity, whose rounding error is a fraction of that of Lavin and Gray's
±1 and ±2. All scale factors sit in the output transform, where they cost least.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce

import numpy as np

from tensorkiln.dtypes import FLOAT32, INT64, Array, DType
from tensorkiln.kernel import ADDRESS, Builder, Function, Pointer, Value, fold_lanes, lesser, multiply_add, where
from tensorkiln.sizes import Size
from tensorkiln.targets import Target

#: The sides of a tile of outputs, of the patch of inputs that it needs, and of the window.
TILE, PATCH, WINDOW = 4, 6, 3
POINTS, TAPS = PATCH * PATCH, WINDOW * WINDOW

_A, _B = math.sqrt(0.5), math.sqrt(2)
#: Sums of squares start from the least normal number, so that they never become denormals, which are slow.
_FLOOR = float(np.finfo(np.float32).tiny)

_Transform = Callable[[Sequence[Value]], list[Value]]


def _input_1d(d: Sequence[Value]) -> list[Value]:
    points = [multiply_add(d[2], -(_A**2 + _B**2), d[0] + d[4])]
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = multiply_add(d[2], -(other**2), d[4]), multiply_add(d[1], -(other**2), d[3])
        points += [multiply_add(odd, point, even), multiply_add(odd, -point, even)]
    return [*points, multiply_add(d[3], -(_A**2 + _B**2), d[1] + d[5])]


def _filter_1d(g: Sequence[Value]) -> list[Value]:
    points = [g[0]]
    for point in (_A, _B):
        even = multiply_add(g[2], point**2, g[0])
        points += [multiply_add(g[1], point, even), multiply_add(g[1], -point, even)]
    return [*points, g[2]]


def _output_1d(m: Sequence[Value]) -> list[Value]:
    return _gather_powers(m, TILE)


def _gather_powers(m: Sequence[Value], count: int) -> list[Value]:
    outputs: list[Value | None] = [m[0], *[None] * (count - 2), m[5]]
    for point, other, plus, minus in ((_A, _B, m[1], m[2]), (_B, _A, m[3], m[4])):
        scale = 1 / (2 * point**2 * (point**2 - other**2))
        for power, so_far in enumerate(outputs):
            term, factor = plus - minus if power % 2 else plus + minus, scale * point**power
            outputs[power] = term * factor if so_far is None else multiply_add(term, factor, so_far)
    return [output for output in outputs if output is not None]


def _output_transposed_1d(d: Sequence[Value]) -> list[Value]:
    """The transpose of `_output_1d`, less its scale factors, which cost less in `_filter_transposed_1d`."""
    points = [d[0]]
    for point in (_A, _B):
        even, odd = multiply_add(d[2], point**2, d[0]), multiply_add(d[3], point**2, d[1])
        points += [multiply_add(odd, point, even), multiply_add(odd, -point, even)]
    return [*points, d[3]]


def _filter_transposed_1d(m: Sequence[Value]) -> list[Value]:
    """The transpose of `_filter_1d`, with those scale factors."""
    return _gather_powers(m, WINDOW)


def filter_matrix() -> Array:
    """The whole filter transform, from 9 taps to 36 points, for filters that are transformed at compile time."""
    transform = np.array([[1, 0, 0], *([1, point, point**2] for point in (_A, -_A, _B, -_B)), [0, 0, 1]])
    return np.kron(transform, transform).astype(np.float32)


def _transform_2d(transform: _Transform, square: Sequence[Callable[[], Value]]) -> Iterator[tuple[int, Value]]:
    """Transform a square down and then across. Values are loaded and given one by one, to spare registers."""
    side = math.isqrt(len(square))
    columns = [transform([load() for load in square[column::side]]) for column in range(side)]
    return enumerate(value for line in zip(*columns, strict=True) for value in transform(line))


@cache
def input_transform(target: Target, dtype: DType, channels: int, stride: int, pitch: int) -> Function:
    """`(pixels, points, bounds)`: from the addresses of a patch's 36 pixels to rows of points that are `stride` apart.

    Neighbouring pixels are likely to be `pitch` apart. `_to_points` describes the bounds.
    """
    return _to_points(Builder(target, f"winograd_input_{channels}"), _input_1d, PATCH, dtype, channels, stride, pitch)


@cache
def output_transform(target: Target, columns: int, stride: int) -> Function:
    """`(points, pixels)`: from rows of points that are `stride` apart to a row for each of a tile's 16 pixels."""
    return _from_points(Builder(target, f"winograd_output_{columns}"), _output_1d, columns, stride)


@cache
def filter_transform(target: Target, dtype: DType, columns: int, stride: int) -> Function:
    """`(row, count, filters, points)`: from `[count, 9, columns]` taps to the six points of one row, `stride` apart."""
    k = Builder(target, f"winograd_filter_{columns}")
    row, count = k.parameter(), k.size(k.parameter())
    filters, points = (k.pointer(k.parameter(ADDRESS), type) for type in (dtype, FLOAT32))

    def transform(down: Callable[[Pointer], Value]) -> None:
        for channel in k.loop(count):
            for column in range(0, columns, k.width):
                taps = filters + (channel * WINDOW * WINDOW * columns + column)
                for number, value in enumerate(_filter_1d([down(taps + x * columns) for x in range(WINDOW)])):
                    points.store(number * stride + channel * columns + column, value)

    def tap(taps: Pointer, y: Size) -> Value:
        return taps.load(y * WINDOW * columns, k.width)

    with k.when(row.equals(0) | row.equals(PATCH - 1)):
        outer = k.size(lesser(row, WINDOW - 1))
        transform(lambda taps: tap(taps, outer))
    with k.otherwise():
        size = where(row <= 2, k.constant(_A, FLOAT32), _B)
        point = where((row & 1).equals(1), size, -size)
        transform(lambda taps: multiply_add(multiply_add(tap(taps, 2), point, tap(taps, 1)), point, tap(taps, 0)))
    return k.function


@cache
def output_gradient_transform(target: Target, filters: int, stride: int, pitch: int) -> Function:
    """Like `input_transform`, for a tile's 16 gradients."""
    k = Builder(target, f"winograd_output_gradient_{filters}")
    return _to_points(k, _output_transposed_1d, TILE, FLOAT32, filters, stride, pitch)


@cache
def filter_gradient_transform(target: Target, columns: int, stride: int) -> Function:
    """`(points, taps)`: from rows of points that are `stride` apart to a row for each of the nine taps."""
    return _from_points(Builder(target, f"winograd_filter_gradient_{columns}"), _filter_transposed_1d, columns, stride)


def _to_points(
    k: Builder, transform: _Transform, side: int, dtype: DType, channels: int, stride: int, pitch: int
) -> Function:
    """Transform a square of pixels, and leave two bounds for `winograd_guard`, both sums of squares.

    The first is no less than that of the whole square, and the second no more than that of any of its four central
    pixels. Every window of a patch holds one of those.
    """
    pixels, points, bounds = (k.pointer(k.parameter(ADDRESS), type) for type in (INT64, FLOAT32, FLOAT32))
    lanes, middle = k.lanes_for(channels), (side // 2 - 1, side // 2)
    center = [down * side + across for down in middle for across in middle]
    # The other pixels share two sums, since one chain of additions would wait on itself.
    energies = [k.variable(_FLOOR, FLOAT32, lanes=lanes) for _ in range(len(center) + 2)]

    def load(pixel: int, channel: Size) -> Value:
        value = k.pointer(pixels[pixel], dtype)[channel]
        energy = energies[center.index(pixel) if pixel in center else len(center) + pixel // side % 2]
        energy.set(multiply_add(value, value, energy.get()))
        return value

    for channel in k.vectors(channels):
        # The next tile most likely lies just to the right, where these columns of it are new.
        for pixel in (pixel for pixel in range(side * side) if pixel % side >= side - TILE):
            k.pointer(pixels[pixel], dtype).prefetch(TILE * pitch + channel, level=1)
        for point, value in _transform_2d(transform, [partial(load, pixel, channel) for pixel in range(side * side)]):
            points[point * stride + channel] = value
    sums = [energy.get() for energy in energies]
    bounds[0] = fold_lanes(reduce(Value.__add__, sums), Value.__add__)
    bounds[1] = reduce(lesser, (fold_lanes(each, Value.__add__) for each in sums[: len(center)])) - lanes * _FLOOR
    return k.function


def _from_points(k: Builder, transform: _Transform, columns: int, stride: int) -> Function:
    points, results = (k.pointer(k.parameter(ADDRESS), FLOAT32) for _ in range(2))
    for column in k.vectors(columns):
        loads = [partial(points.__getitem__, point * stride + column) for point in range(POINTS)]
        for pixel, value in _transform_2d(transform, loads):
            results[pixel * columns + column] = value
    return k.function

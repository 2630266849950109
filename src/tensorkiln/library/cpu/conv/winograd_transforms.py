"""The input, filter and output transforms of Winograd convolution, generated from their matrices.

A nested transform is one pass for each axis, in place. Vectors run along the channels, and a pass is a loop over
lines, so its code is that of a single line.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from typing import TypeAlias

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT64, Array, DType
from tensorkiln.kernel import ADDRESS, Builder, Function, Pointer, Value, fold_lanes, multiply_add, where
from tensorkiln.library.cpu.conv.toom_cook import Algorithm
from tensorkiln.library.cpu.conv.winograd_operand import PixelReader
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE
from tensorkiln.sizes import Index
from tensorkiln.targets import Target

#: One for each axis that is transformed.
Algorithms: TypeAlias = tuple[Algorithm, ...]

#: Sums of squares start from the least normal number, so that they never become denormals, which are slow.
ENERGY_FLOOR = float(np.finfo(np.float32).tiny)
#: One chain of additions would wait on itself.
_ENERGY_CHAINS = 4


def linear_map(matrix: Array, operands: Sequence[Value]) -> list[Value]:
    """`matrix @ operands`. Neighbouring rows or columns that differ only in signs share their even and odd parts."""
    matrix, operands = matrix.copy(), list(operands)
    for column, even, odd in list(_mirrored_pairs(matrix.T)):
        first, second = operands[column : column + 2]
        operands[column : column + 2] = first + second, first - second
        matrix[:, column], matrix[:, column + 1] = even, odd
    results: dict[int, Value] = {}
    for row, even, odd in _mirrored_pairs(matrix):
        scale = odd[odd != 0][-1]
        shared, signed = _dot(even, operands), _dot(odd / scale, operands)
        results[row], results[row + 1] = _add_multiple(shared, scale, signed), _add_multiple(shared, -scale, signed)
    return [results[row] if row in results else _dot(matrix[row], operands) for row in range(len(matrix))]


def _mirrored_pairs(rows: Array) -> Iterator[tuple[int, Array, Array]]:
    """The first row of each pair, with half the pair's sum and half its difference."""
    row = 0
    while row + 1 < len(rows):
        even, odd = (rows[row] + rows[row + 1]) / 2, (rows[row] - rows[row + 1]) / 2
        is_pair = even.any() and odd.any() and not (even * odd).any()
        if is_pair:
            yield row, even, odd
        row += 2 if is_pair else 1


def _dot(factors: Array, operands: Sequence[Value]) -> Value:
    terms: list[int] = np.flatnonzero(factors).tolist()
    first, *others = sorted(terms, key=lambda term: np.float32(factors[term]) != 1)
    total = operands[first] if np.float32(factors[first]) == 1 else operands[first] * float(factors[first])
    for term in others:
        total = _add_multiple(total, factors[term], operands[term])
    return total


def _add_multiple(total: Value, factor: float, term: Value) -> Value:
    if abs(np.float32(factor)) == 1:
        return total + term if factor > 0 else total - term
    return multiply_add(term, float(factor), total)


def skewed(count: int) -> int:
    """Room for so many fp32 in an odd number of cache lines, so that rows so far apart fall into different sets."""
    line = CACHE_LINE // FLOAT32.itemsize
    return (-(-count // line) | 1) * line


def input_slots(algorithms: Algorithms) -> tuple[int, ...]:
    """The shape of the rows that `input_transform` needs, of which the points take the first along each axis."""
    first, *others = algorithms
    return first.points, *(max(each.points, each.patch) for each in others)


@cache
def input_transform(
    target: Target, algorithms: Algorithms, reader: PixelReader, channels: int, stride: int
) -> Function:
    """`(pixels, upcoming, points)`: from the addresses of a patch's pixels to rows of points that are `stride` apart.

    It gives the patch's sum of squares, or a little more, for `winograd_guard`. It prefetches the next tile's pixels,
    which are at the `upcoming` addresses.
    """
    k = Builder(target, _name("input", algorithms, channels))
    return _to_points(k, [each.inputs for each in algorithms], input_slots(algorithms), reader, channels, stride)


@cache
def output_transform(target: Target, algorithms: Algorithms, columns: int, stride: int) -> Function:
    """`(points, pixels)`: from rows of points that are `stride` apart, which it spoils, to a row for each output."""
    k = Builder(target, _name("output", algorithms, columns))
    return _from_points(k, [each.outputs for each in algorithms], columns, stride)


@cache
def output_gradient_transform(target: Target, algorithms: Algorithms, filters: int, stride: int) -> Function:
    """Like `input_transform`, for a tile's gradients."""
    k = Builder(target, _name("output_gradient", algorithms, filters))
    matrices = [each.outputs.T for each in algorithms]
    return _to_points(k, matrices, input_slots(algorithms), PixelReader(FLOAT32), filters, stride)


@cache
def filter_gradient_transform(target: Target, algorithms: Algorithms, columns: int, stride: int) -> Function:
    """Like `output_transform`, to a row for each tap."""
    k = Builder(target, _name("filter_gradient", algorithms, columns))
    return _from_points(k, [each.filters.T for each in algorithms], columns, stride)


def filter_matrix(algorithms: Algorithms) -> Array:
    """The whole filter transform, from taps to distinct points, for filters that are transformed at compile time."""
    return reduce(np.kron, (each.filters[: each.filter_points] for each in algorithms), np.ones((1, 1)))


@cache
def filter_transform(target: Target, algorithms: Algorithms, dtype: DType, columns: int, stride: int) -> Function:
    """`(line, count, filters, points)`: from `[count, taps, columns]` to one line of points, which are `stride` apart.

    A line runs along the last axis. Those that combine equally many lines of taps share their code.
    """
    k = Builder(target, _name("filter", algorithms, columns))
    line, count = k.parameter(), k.size(k.parameter())
    filters, points = (k.pointer(k.parameter(ADDRESS), type) for type in (dtype, FLOAT32))
    down, across = filter_matrix(algorithms[:-1]), filter_matrix(algorithms[-1:])
    line_length = algorithms[-1].taps * columns

    def by_line(choices: dict[int, float], dtype: DType) -> Value:
        first, *others = choices
        chosen = k.constant(choices[first], dtype)
        for other in (other for other in others if choices[other] != choices[first]):
            chosen = where(line.equals(other), k.constant(choices[other], dtype), chosen)
        return chosen

    for terms in sorted(set(np.count_nonzero(down, axis=1).tolist())):
        used = {row: np.flatnonzero(down[row]) for row in range(len(down)) if np.count_nonzero(down[row]) == terms}
        with k.when(reduce(Value.__or__, map(line.equals, used))), k.confined():
            starts = [k.size(by_line({row: used[row][term] for row in used}, INT64)) for term in range(terms)]
            factors = [by_line({row: down[row, used[row][term]] for row in used}, FLOAT32) for term in range(terms)]

            def combine(taps: Pointer) -> Value:
                """The first factor of each line is 1."""
                total, *others = (taps.load(start * line_length, k.width) for start in starts)
                for factor, other in zip(factors[1:], others, strict=True):
                    total = multiply_add(other, factor, total)
                return total

            for channel, vector in k.loops((count, columns // k.width)):
                taps = filters + (channel * down.shape[1] * line_length + vector * k.width)
                combined = [combine(taps + tap * columns) for tap in range(across.shape[1])]
                for point, value in enumerate(linear_map(across, combined)):
                    points.store(point * stride + channel * columns + vector * k.width, value)
    return k.function


def _name(kind: str, algorithms: Algorithms, count: int) -> str:
    return "_".join(["winograd", kind, *(each.name for each in algorithms), str(count)])


def _to_points(
    k: Builder, matrices: Sequence[Array], slots: Sequence[int], reader: PixelReader, channels: int, stride: int
) -> Function:
    pixels, upcoming, points = (k.pointer(k.parameter(ADDRESS), type) for type in (INT64, INT64, FLOAT32))
    patch = [len(matrix.T) for matrix in matrices]
    energies = [k.variable(ENERGY_FLOOR, FLOAT32, lanes=k.lanes_for(channels)) for _ in range(_ENERGY_CHAINS)]

    def addresses(buffer: Pointer, indices: Sequence[Index]) -> list[Value]:
        return [buffer[sizes.flatten(index, patch)] for index in indices]

    def slot(index: Index) -> Pointer:
        return points + sizes.flatten(index, slots) * stride

    for axis, sources, results in _lines(k, matrices):
        own = [] if axis else addresses(pixels, sources)
        # The last pass finds its own rows in the cache, so it has time for the next tile's.
        ahead = addresses(upcoming, sources) if axis == len(matrices) - 1 else []
        for channel in k.vectors(channels):
            for address in ahead:
                k.pointer(address, reader.storage).prefetch(channel, level=1)
            loaded = [reader.load(address, channel) for address in own]
            for energy, value in zip(itertools.cycle(energies), loaded):
                energy.set(multiply_add(value, value, energy.get()))
            line = loaded or [slot(index)[channel] for index in sources]
            for index, value in zip(results, linear_map(matrices[axis], line), strict=True):
                slot(index)[channel] = value
    k.leave(fold_lanes(reduce(Value.__add__, [energy.get() for energy in energies]), Value.__add__))
    return k.function


def _from_points(k: Builder, matrices: Sequence[Array], columns: int, stride: int) -> Function:
    points, outputs = (k.pointer(k.parameter(ADDRESS), FLOAT32) for _ in range(2))

    def slot(index: Index) -> Pointer:
        return points + sizes.flatten(index, [len(matrix.T) for matrix in matrices]) * stride

    def output(index: Index) -> Pointer:
        return outputs + sizes.flatten(index, [len(matrix) for matrix in matrices]) * columns

    for axis, sources, results in _lines(k, matrices):
        for column in k.vectors(columns):
            line = linear_map(matrices[axis], [slot(index)[column] for index in sources])
            for index, value in zip(results, line, strict=True):
                (output if axis == len(matrices) - 1 else slot)(index)[column] = value
    return k.function


def _lines(k: Builder, matrices: Sequence[Array]) -> Iterator[tuple[int, list[Index], list[Index]]]:
    """For one matrix along each axis in turn, loop over the lines: the indices that each reads, and that it writes."""
    shape = [len(matrix.T) for matrix in matrices]
    for axis, matrix in enumerate(matrices):
        for others in k.loops(shape[:axis] + shape[axis + 1 :]):
            line: list[Index] = [(*others[:axis], step, *others[axis:]) for step in range(max(matrix.shape))]
            yield axis, line[: shape[axis]], line[: len(matrix)]
        shape[axis] = len(matrix)

"""FFT: a DFT matrix for short lengths, Stockham's algorithm for powers of two, and Bluestein's for the rest.

A complex tensor is a pair of real ones, and transforms run along the last axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT64, INT64, Array, DType
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.kernel import KernelBuilder, Pointer, Value, shuffle
from tensorkiln.ops.forms import Operand, Procedure, Result, View
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Shape, Size, Symbol

#: Up to this length a matmul with the DFT matrix beats the fewer but slower operations of an FFT.
MAX_MATRIX_DFT = 512
#: Unless the matrix is this many times as large as the signals, and reading it takes longer than their FFT.
_MAX_ENTRIES_PER_INPUT = 32


class Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor

    def times(self, other: Complex) -> Complex:
        (a, b), (c, d) = self, other
        return Complex(
            ops.subtract(ops.multiply(a, c), ops.multiply(b, d)), ops.add(ops.multiply(a, d), ops.multiply(b, c))
        )

    def conjugate(self) -> Complex:
        return Complex(self.real, ops.elementwise("negate", self.imaginary))

    def resized(self, length: Size) -> Complex:
        return Complex(resized(self.real, length), resized(self.imaginary, length))


@dataclass(frozen=True)
class StockhamFFT(Procedure):
    """The radix-2 Stockham FFT of rows whose length is a power of two.

    It takes the real and imaginary parts of the rows, and those of the first half of the roots of unity.
    """

    def infer(self, real: TensorType, imaginary: TensorType, *roots: TensorType) -> Sequence[TensorType]:
        self.expect(real == imaginary, "parts of one type", real, imaginary)
        return real, imaginary

    def reference(self, real: Array, imaginary: Array, *roots: Array) -> Sequence[Array]:
        result = np.fft.fft(real + 1j * imaginary)
        return result.real, result.imag

    def space(self, real: TensorType, *others: TensorType) -> Shape:
        return real.shape[:-1]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        length = operands[0].shape[-1]
        half = length // 2
        # Each part has two rows, between which the passes ping-pong.
        parts = [k.scratch(operands[0].dtype, 2 * length) for _ in range(2)]
        for position in k.vectors(length):
            for part, operand in zip(parts, operands, strict=False):
                part[position] = operand[*index, position]
        run, row = k.variable(1), k.variable(0)

        def butterflies(position: Size, root: Size, source: Size) -> Iterator[tuple[Pointer, Value, Value]]:
            """For each part, the row to write, the sums, and the rotated differences."""
            cosine, sine = (part[k.let(root, below=half),] for part in operands[2:])
            (a, c), (b, d) = ([part[source + position + far] for far in (0, half)] for part in parts)
            yield parts[0] + (length - source), a + c, (a - c) * cosine - (b - d) * sine
            yield parts[1] + (length - source), b + d, (a - c) * sine + (b - d) * cosine

        def advance() -> None:
            run.set(run.get() * 2)
            row.set(length - row.get())

        # While runs are shorter than a vector, a vector takes several and shuffles interleave its results.
        lanes = 1 if k.target.gpu else k.width
        with k.when(sizes.at_most(lanes, half)):
            for short in (1 << power for power in range(lanes.bit_length() - 1)):
                order = [n // (2 * short) * short + n % short + n // short % 2 * lanes for n in range(2 * lanes)]
                source = k.size(row.get())
                for block in k.loop(half // lanes):
                    with k.vector(lanes) as lane:
                        first = block * lanes
                        for target, sums, differences in butterflies(
                            first + lane, first + lane // short * short, source
                        ):
                            target.store(2 * first, shuffle(sums, differences, order))
                advance()
        with k.repeat(lambda: run.get() < length):
            stride, source = k.size(run.get(), lowest=1), k.size(row.get())
            for group in k.loop(half // stride):
                for position in k.vectors(stride):
                    at = 2 * group * stride + position
                    for target, sums, differences in butterflies(group * stride + position, group * stride, source):
                        target[at], target[at + stride] = sums, differences
            advance()
        source = k.size(row.get())
        for position in k.vectors(length):
            for part, result in zip(parts, results, strict=True):
                result[*index, position] = part[source + position]


@dataclass(frozen=True)
class Frames(View):
    """The last axis as `count` frames of one length, which start `step` apart and may overlap."""

    count: Size
    length: Size
    step: Size

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, (*x.shape[:-1], self.count, self.length))

    def reference(self, x: Array) -> Array:
        count, length, step = numbers([self.count, self.length, self.step])
        return x[..., np.arange(count)[:, None] * step + np.arange(length)]

    def source_index(self, index: Index, source: Shape) -> Index:
        return (*index[:-2], index[-2] * self.step + index[-1])


def frames(x: Tensor, length: Size, step: Size) -> Tensor:
    total = x.shape[-1]
    ops.require(sizes.at_most(length, total), "got a signal of {0}, too short for a frame of {1}", total, length)
    return ops.apply(Frames(sizes.maximum(total - length, 0) // step + 1, length, step), x)


def resized(x: Tensor, length: Size) -> Tensor:
    """Crop the last axis to that length, or pad it with zeros."""
    x = ops.narrow(x, -1, 0, sizes.minimum(x.shape[-1], length))
    return ops.pad_axis(x, -1, 0, length - x.shape[-1])


def roots_of_unity(powers: Tensor, order: Size, dtype: DType) -> Complex:
    """Twiddle factors `exp(-2 pi i powers / order)`, exact on the axes. The range is reduced in integers."""
    computed = FLOAT64 if powers.is_constant and isinstance(order, int) else dtype

    def sine(quarters: Tensor) -> Tensor:
        # A triangle wave brings the angle to within π/2 of zero.
        sawtooth = ops.elementwise("remainder", ops.subtract(quarters, order), 4 * order)
        nearest = ops.subtract(ops.elementwise("absolute", ops.subtract(sawtooth, 2 * order)), order)
        angle = ops.multiply(ops.divide(ops.cast(nearest, computed), order), math.pi / 2)
        return ops.cast(ops.elementwise("sin", angle), dtype)

    quarters = ops.multiply(ops.elementwise("remainder", powers, order), -4)
    return Complex(sine(ops.add(quarters, order)), sine(quarters))


def transform(real: Tensor, imaginary: Tensor | None, count: Size, window: Tensor | None = None) -> Complex:
    """The first `count` frequencies of the last axis, once it is multiplied by a window. The axis is not empty."""
    length, dtype = real.shape[-1], real.dtype
    is_power_of_two = isinstance(length, int) and length.bit_count() == 1
    is_matrix_wasted = is_power_of_two and sizes.proves_at_most(real.count * _MAX_ENTRIES_PER_INPUT, length * length)
    if isinstance(length, int) and length <= MAX_MATRIX_DFT and not is_matrix_wasted:
        basis = roots_of_unity(ops.multiply(ops.unsqueeze(ops.iota(length), 1), ops.iota(count)), length, dtype)
        matrix = ops.reshape(ops.stack(basis, 2), [length, 2 * count])
        if imaginary is not None:
            rotated = ops.reshape(ops.stack(basis.conjugate()[::-1], 2), matrix.shape)
            real, matrix = ops.concat([real, imaginary], -1), ops.concat([matrix, rotated], 0)
        if window is not None:
            matrix = ops.multiply(matrix, ops.unsqueeze(ops.concat([window] * (1 + (imaginary is not None)), 0), 1))
        pairs = ops.matmul(real, matrix)
        return Complex(ops.narrow(pairs, -1, 0, count, 2), ops.narrow(pairs, -1, 1, count, 2))

    x = Complex(real, imaginary or ops.full(real.shape, 0, dtype))
    if window is not None:
        x = Complex(ops.multiply(x.real, window), ops.multiply(x.imaginary, window))
    result = (_stockham(x) if is_power_of_two else _bluestein(x)).resized(count)
    return result if imaginary else Complex(result.real, ops.select(_is_own_mirror(count, length), 0, result.imaginary))


def inverse_transform(x: Complex) -> Complex:
    length = x.real.shape[-1]
    imaginary, real = transform(x.imaginary, x.real, length)
    return Complex(ops.divide(real, length), ops.divide(imaginary, length))


def inverse_real_transform(x: Complex, length: Size) -> Tensor:
    """The real signal of that length whose first frequencies these are."""
    x = x.resized(length // 2 + 1)
    doubled = (ops.select(_is_own_mirror(length // 2 + 1, length), part, ops.multiply(part, 2)) for part in x)
    return inverse_transform(Complex(*doubled).resized(length)).real


def _is_own_mirror(count: Size, length: Size) -> Tensor:
    """A real signal's frequencies come in conjugate pairs, except for the lowest and the highest, which are real."""
    doubled = ops.multiply(ops.iota(count), 2)
    return ops.maximum(ops.equal(doubled, 0), ops.equal(doubled, length))


def _stockham(x: Complex) -> Complex:
    length = x.real.shape[-1]
    roots = roots_of_unity(ops.iota(length // 2), length, x.real.dtype)
    return Complex(*add_node(StockhamFFT(), *x, *roots).outputs)


def _bluestein(x: Complex) -> Complex:
    """Bluestein's algorithm for any length: a convolution with a chirp, by FFTs of a power of two."""
    length, dtype = x.real.shape[-1], x.real.dtype
    powers = ops.constant(2 ** np.arange(1, 33), INT64)
    # The chirp of an even length has that period, so a power of two needs no padding.
    is_enough = ops.maximum(ops.less_equal(2 * length - 1, powers), ops.equal(powers, length))
    enough = ops.reduce("minimum", ops.select(is_enough, powers, 2**32), [0])
    padded = ops.read_size(enough, Symbol("transform length", lowest=2, guess=2 * sizes.guess(length)))

    def chirp(positions: Tensor) -> Complex:
        return roots_of_unity(ops.multiply(positions, positions), 2 * length, dtype)

    positions, near = ops.iota(padded), chirp(ops.iota(length))
    response = _stockham(chirp(ops.minimum(positions, ops.subtract(padded, positions))).conjugate())
    convolved = _stockham(_stockham(x.times(near).resized(padded)).times(response).conjugate()).conjugate()
    return convolved.resized(length).times(Complex(*(ops.divide(part, padded) for part in near)))

"""Balancing of fp32 operands for Winograd's inner product (Brent, Numerische Mathematik 16, 1970).

That product adds an input to a weight, so it is as accurate as a plain one only if the two are of a size. Each input
channel and each filter is therefore scaled by a power of two, which is exact, until the weights' root mean square is
about 1; in every run, so is each row. A result's error is then in proportion to the norms of its row
and its filter. That would hide the exact zeros of a sparse or a structured matrix, so such a one is multiplied plainly.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from enum import Enum
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32, Array
from tensorkiln.graph import Tensor
from tensorkiln.kernel import (
    ADDRESS,
    Builder,
    Function,
    Pointer,
    Value,
    fold_lanes,
    greater,
    multiply_add,
    shuffle,
    sqrt,
    where,
)
from tensorkiln.ops.quantized.int16 import PAIRED_WORDS
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE
from tensorkiln.targets import Target

#: For each element of the depth: how large the squares of the pair products may be in all, where 1/3 is usual.
_MAX_PAIR_ENERGY = 16
#: Once balanced, a weight is small below the first of these. The second is the share of a dense filter's that are not.
_SMALL_WEIGHT, _MIN_DENSITY = 2.0**-8, 0.75
#: Odd, so as not to fall in with a pattern.
_SAMPLING_STEPS, _MIN_SAMPLES = (13, 7, 3, 1), 48
_DISTINCT_SAMPLES = 256
#: Trained weights are scaled by no more than this, either way.
_MAX_SCALE = 2.0**30
#: A sum of squares between this and its reciprocal has lost nothing that matters to overflow or underflow.
_MIN_SQUARES = 2.0**-80
#: This brings any other row far enough from the ends of the range for a plain product.
_EXTREME_SCALE = 2.0**64
_EXPONENT_BITS = 0x7F80_0000


class Balanced(NamedTuple):
    """For `[groups, depth, columns]`. Their product with a row is `(row * factors) @ matrices * scales`."""

    matrices: Tensor
    factors: Tensor
    scales: Tensor
    #: Minus each column's pair products.
    compensation: Tensor


@np.errstate(all="ignore")
def balance(matrices: Tensor) -> Balanced | None:
    """None unless the weights are finite, dense, varied and of moderate size."""
    weights = ops.value_of(matrices)
    depth, columns = weights.shape[-2:]
    if _may_be_exact(weights):
        return None
    sizes = _power_of_two(np.sqrt(np.einsum("...kn,...kn->...k", weights, weights) / columns))[..., None]
    if not 1 / _MAX_SCALE < (largest := sizes.max()) < _MAX_SCALE:
        return None
    # With the signs + + - -, the pair products of positive inputs cancel, and do not swell the running sums.
    signs = (1 - (np.arange(depth)[:, None] & 2)).astype(np.float32)
    factors = signs * np.maximum(sizes / largest, 1 / _MAX_SCALE)
    if (scales := _filter_scales(weights, factors, sizes[..., 0] > 0)) is None:
        return None
    inverses = np.where(scales > 0, 1 / scales, 0)

    firsts, seconds = slice(1, depth - 1, PAIRED_WORDS), slice(2, depth, PAIRED_WORDS)
    pairs = weights[..., firsts, :] * (1 / (factors[..., firsts, :] * factors[..., seconds, :]))
    pairs *= inverses * inverses
    pairs *= weights[..., seconds, :]
    if not np.einsum("...kn,...kn->...n", pairs, pairs).max() <= 4 * _MAX_PAIR_ENERGY * depth:
        return None
    compensation = -pairs.sum(-2, keepdims=True)
    balanced = ops.multiply(ops.multiply(matrices, ops.constant(1 / factors)), ops.constant(inverses))
    # A channel that no filter reads must not set the size of a row.
    return Balanced(balanced, *map(ops.constant, ((factors * (sizes > 0))[..., 0], scales, compensation)))


def _may_be_exact(weights: Array) -> bool:
    """Whether they are integers or few distinct numbers, whose plain products often have no rounding error at all."""
    sample = weights.flat[np.linspace(0, weights.size - 1, _DISTINCT_SAMPLES, dtype=np.int64)]
    return len(set(sample.tolist())) < _DISTINCT_SAMPLES // 2 or bool((sample == np.rint(sample)).all())


def _filter_scales(weights: Array, factors: Array, is_read: Array) -> Array | None:
    """From a sample of the channels. None unless each filter is dense or all zeros, as one that selects is not."""
    step = next(step for step in _SAMPLING_STEPS if weights.shape[-2] >= step * _MIN_SAMPLES or step == 1)
    sample, is_read = np.abs(weights[..., ::step, :] / factors[..., ::step, :]), is_read[..., ::step, None]
    scales = _power_of_two(np.sqrt(np.einsum("...kn,...kn->...n", sample, sample) / sample.shape[-2]))[..., None, :]
    large = (sample > _SMALL_WEIGHT * scales).sum(-2, np.int32, keepdims=True)
    is_dense = (large >= _MIN_DENSITY * is_read.sum(-2, keepdims=True)) & (scales > 1 / _MAX_SCALE)
    return None if weights.swapaxes(-1, -2)[~is_dense[..., 0, :]].any() else scales


def _power_of_two(x: Array) -> Array:
    """The nearest, or zero for zero."""
    return np.asarray(np.exp2(np.rint(np.log2(x))), np.float32)


class RowTerm(Enum):
    """What `row_balancer` says of each row, as floats in this order."""

    SCALE = 0
    PAIR_PRODUCTS = 1
    #: Whether it holds an infinity, a NaN, or numbers too large or too small to square. It then needs `plain_product`.
    IS_EXTREME = 2


@cache
def row_balancer(target: Target) -> Function:
    """Scales `count` rows in place, which lie `stride` apart. With its zeros, each is whole vectors of groups."""
    k = Builder(target, "balance_rows")
    count, length, stride = (k.size(k.parameter()) for _ in range(3))
    rows, terms = (k.pointer(k.parameter(ADDRESS), FLOAT32) for _ in range(2))
    width, lanes, elements = k.width, PAIRED_WORDS * k.width, k.value(length, FLOAT32)
    starts = range(0, lanes, width)

    def scale(block: Pointer, factor: Value) -> list[Value]:
        scaled = [block.load(start, width) * factor for start in starts]
        for start, x in zip(starts, scaled, strict=True):
            block.store(start, x)
        return scaled

    for number in k.loop(count):
        row, own = rows + number * stride, terms + number * len(RowTerm)
        squares, bits = [k.variable(0, FLOAT32, lanes=width) for _ in starts], k.variable(0, INT32, lanes=width)
        for block in k.loop(length // lanes):
            for start, square in zip(starts, squares, strict=True):
                x = row.load(block * lanes + start, width)
                square.set(multiply_add(x, x, square.get()))
                bits.set(bits.get() | x.bitcast(INT32))
        # A row of zeros gets the scale zero, and so its sums are exactly that.
        total = fold_lanes(reduce(operator.add, [square.get() for square in squares]), operator.add)
        own[RowTerm.SCALE.value], own[RowTerm.IS_EXTREME.value] = _floor_to_power_of_two(sqrt(2 * total / elements)), 0
        with (
            k.when(~is_moderate(total)),
            k.confined(),
            k.when((fold_lanes(bits.get(), operator.or_) << 1).differs(0)),
        ):
            own[RowTerm.SCALE.value] = where(total < 1, k.value(1 / _EXTREME_SCALE, FLOAT32), _EXTREME_SCALE)
            own[RowTerm.IS_EXTREME.value] = 1

    for number in k.loop(count):
        row, own = rows + number * stride, terms + number * len(RowTerm)
        factor = 1 / greater(own[RowTerm.SCALE.value], SMALLEST_SCALE)
        sums, energies = (k.variable(0, FLOAT32, lanes=k.width) for _ in range(2))
        for block in k.loop(length // lanes):
            products = operator.mul(*split_pairs(scale(row + block * lanes, factor)))
            sums.set(sums.get() + products)
            energies.set(multiply_add(products, products, energies.get()))
        own[RowTerm.PAIR_PRODUCTS.value] = fold_lanes(sums.get(), operator.add)
        # Two large inputs in one pair would swamp the sums. In a smaller row they do so far less.
        energy = fold_lanes(energies.get(), operator.add) / elements
        with k.when((energy > _MAX_PAIR_ENERGY) & own[RowTerm.IS_EXTREME.value].equals(0)), k.confined():
            excess = _floor_to_power_of_two(sqrt(sqrt(energy)) * math.sqrt(2))
            for block in k.loop(length // lanes):
                scale(row + block * lanes, 1 / excess)
            own[RowTerm.SCALE.value] *= excess
            own[RowTerm.PAIR_PRODUCTS.value] /= excess * excess
    return k.function


@cache
def plain_product(target: Target, columns: int) -> Function:
    """`sums = row @ panel`, for a row of that `length`."""
    k = Builder(target, f"plain_product_{columns}")
    length, (row, panel, sums) = k.size(k.parameter()), (k.pointer(k.parameter(ADDRESS), FLOAT32) for _ in range(3))
    total = k.variable(0, FLOAT32, lanes=columns)
    for step in k.loop(length):
        total.set(multiply_add(row[step], panel.load(step * columns, columns), total.get()))
    sums.store(0, total.get())
    return k.function


def split_pairs(vectors: Sequence[Value]) -> tuple[Value, Value]:
    """The second and the third word of each group, from as many neighbouring vectors as a group has words."""
    (a, b, c), both = vectors, range(2 * vectors[0].lanes)
    low, high = shuffle(a, b, both), shuffle(c, c, both)
    first, second = (shuffle(low, high, range(place, PAIRED_WORDS * a.lanes, PAIRED_WORDS)) for place in (1, 2))
    return first, second


def is_moderate(squares: Value) -> Value:
    return (squares > _MIN_SQUARES) & (squares < 1 / _MIN_SQUARES)


def _floor_to_power_of_two(x: Value) -> Value:
    return (x.bitcast(INT32) & _EXPONENT_BITS).bitcast(FLOAT32)

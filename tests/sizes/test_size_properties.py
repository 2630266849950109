import itertools
import math
import random

import numpy as np
import pytest

from tensorkiln import sizes
from tensorkiln.sizes import Symbol
from tests.sizes.generator import Generator

on_many_seeds = pytest.mark.parametrize("seed", range(20))


@on_many_seeds
def test_sizes_evaluate_as_integers_do(seed):
    generator = Generator(seed)
    for _ in range(40):
        size, values = generator.sample(generator.random.randint(1, 4))
        assert generator.evaluate(size) == list(values), size
        assert generator.evaluate(sizes.recombine(size)) == list(values), size
        lowest, highest = sizes.bounds(size)
        assert lowest <= min(values) and max(values) <= highest, size


@on_many_seeds
def test_the_prover_proves_nothing_false(seed):
    generator, proven = Generator(seed), 0
    for _ in range(150):
        a, b = generator.sample(generator.random.randint(1, 3)), generator.sample(generator.random.randint(0, 1))
        for margin, values in ((a.size - b.size, a.values - b.values), (b.size - a.size, b.values - a.values)):
            # The nearest claim that is false.
            assert not sizes.proves_nonnegative(margin - min(values) - 1), margin
            proven += sizes.proves_nonnegative(margin - min(values))
    assert proven > 10


@on_many_seeds
def test_exact_division_is_exact(seed):
    generator = Generator(seed)
    for _ in range(40):
        a, b = generator.sample(2), generator.divisor(1)
        for dividend, values in ((a.size, a.values), (a.size * b.size, a.values * b.values)):
            if (quotient := sizes.divide_exactly(dividend, b.size)) is not None:
                assert list(np.array(generator.evaluate(quotient), object) * b.values) == list(values)


@on_many_seeds
def test_a_symbol_can_be_replaced_by_a_size(seed):
    generator = Generator(seed)
    free = sizes.as_atom(generator.leaves[-2].size)
    for _ in range(20):
        size, replacement = generator.sample(3).size, generator.divisor(0)
        moved = [point | {free: value} for point, value in zip(generator.points, replacement.values, strict=True)]
        replaced = sizes.substitute(size, {free: replacement.size})
        assert generator.evaluate(replaced) == [sizes.evaluate(size, point) for point in moved], size


def test_negative_divisors():
    x = Symbol("x", lowest=-20, below=21)
    for value, divisor in itertools.product(range(-20, 21), (-1, -2, -3, -8)):
        size = 2 * x.size + 1
        got = sizes.evaluate(size // divisor, {x: value}), sizes.evaluate(size % divisor, {x: value})
        assert got == divmod(2 * value + 1, divisor)


def test_broadcast_follows_numpy():
    symbols = [Symbol(name) for name in "abc"]
    a, b, c = (symbol.size for symbol in symbols)
    size = sizes.broadcast(sizes.broadcast(a, 1, b), c, a)
    assert size == sizes.broadcast(c, b, a)
    assert sizes.broadcast(a, 5) == 5
    for extent in (0, 1, 7):
        for values in itertools.product((1, extent), repeat=3):
            expected = np.broadcast_shapes(*[(value,) for value in values])
            assert (sizes.evaluate(size, dict(zip(symbols, values, strict=True))),) == expected


def grouped(generator, factors):
    """A shape whose axes are products of neighbouring factors, with some of size 1 among them."""
    cuts = sorted(generator.choices(range(len(factors) + 1), k=generator.randint(0, 3)))
    return tuple(sizes.product(factors[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(factors)]))


@on_many_seeds
def test_reshaped_indices(seed):
    generator = random.Random(seed)
    extents = {Symbol(name): generator.randint(1, 5) for name in "mn"}
    for _ in range(15):
        factors = generator.choices([2, 3, 4, *(symbol.size for symbol in extents)], k=generator.randint(1, 4))
        is_shuffled = generator.random() < 0.4
        shape = grouped(generator, factors)
        new_shape = grouped(generator, generator.sample(factors, len(factors)) if is_shuffled else factors)
        counters = [Symbol("i", below=extent) for extent in shape]
        index = tuple(0 if each.below == 1 else each.size for each in counters)
        moved = sizes.reshape_index(index, shape, new_shape)
        back = sizes.reshape_index(moved, new_shape, shape)
        assert sizes.flatten(moved, new_shape) == sizes.flatten(index, shape), (shape, new_shape)

        old, new = ([sizes.evaluate(extent, extents) for extent in each] for each in (shape, new_shape))
        for position in generator.choices(range(math.prod(old)), k=6):
            place = [int(each) for each in np.unravel_index(position, old)]
            point = extents | dict(zip(counters, place, strict=True))
            assert tuple(sizes.evaluate(each, point) for each in moved) == np.unravel_index(position, new)
            assert [sizes.evaluate(each, point) for each in back] == place


def test_what_kernels_need_is_simplified():
    n = Symbol("n").size
    row, column = Symbol("row", below=5).size, Symbol("column", below=n).size
    block, lane = Symbol("block", below=n).size, Symbol("lane", below=16).size
    assert (row * n + column) // n == row
    assert (row * n + column) % n == column
    assert (16 * block + lane) // 64 == block // 4
    assert sizes.within(column, n) == sizes.less(16 * block + lane, 16 * n) == 1
    assert sizes.minimum(column, n) == column
    assert sizes.recombine(block // 7 * 7 + block % 7) == block
    assert sizes.guess(2 * n + 1) == 129
    assert repr(2 * n * row - column + 1) == "2*n*row - column + 1"


def test_a_size_is_neither_true_nor_false():
    with pytest.raises(TypeError, match="not known at compile time"):
        bool(Symbol("n").size)

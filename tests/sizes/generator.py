"""Random sizes, each built beside the integers that it must evaluate to."""

import operator
import random
from typing import NamedTuple

import numpy as np

from tensorkiln import sizes
from tensorkiln.sizes import Size, Symbol

POINTS = 24


class Sample(NamedTuple):
    size: Size
    #: Python integers, one for each point.
    values: np.ndarray


def _each(function):
    return np.frompyfunc(lambda a, b: int(function(a, b)), 2, 1)


_OPERATIONS = [
    *[(each, each) for each in (operator.add, operator.add, operator.sub, operator.mul)],
    (sizes.minimum, _each(min)),
    (sizes.maximum, _each(max)),
    (sizes.at_most, _each(operator.le)),
    (sizes.less, _each(operator.lt)),
    (sizes.equals, _each(operator.eq)),
    (sizes.differs, _each(operator.ne)),
    (sizes.within, _each(lambda a, b: 0 <= a < b)),
    (lambda a, b: sizes.all_of([a, b]), _each(lambda a, b: all([a, b]))),
    (lambda a, b: sizes.any_of([a, b]), _each(lambda a, b: any([a, b]))),
]
_DIVISIONS = [
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (sizes.ceil_divide, lambda a, b: -(-a // b)),
    (sizes.round_up, lambda a, b: -(-a // b) * b),
]


class Generator:
    """Extents, indices below them and one signed symbol, with values at and between their bounds."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.points = [{} for _ in range(POINTS)]
        self.extents = [self.symbol(name, 1, self.constant(13), is_told=False) for name in "mn"]
        m, n = self.extents
        limits = [m, n, Sample(m.size * n.size, m.values * n.values), self.constant(self.random.choice([2, 4, 6, 16]))]
        self.leaves = [
            *self.extents,
            *(self.symbol(name, 0, limit) for name, limit in zip("ijkl", limits, strict=True)),
            self.symbol("e", 0, self.constant(20), is_told=False),
            self.symbol("s", -9, self.constant(10)),
        ]

    def constant(self, number):
        return Sample(number, np.full(POINTS, number, object))

    def symbol(self, name, lowest, below, *, is_told=True):
        symbol = Symbol(name, lowest=lowest, below=below.size) if is_told else Symbol(name, lowest=lowest)
        for point, limit in zip(self.points, below.values, strict=True):
            point[symbol] = self.random.choice([lowest, limit - 1, *self.random.choices(range(lowest, limit), k=2)])
        return Sample(symbol.size, np.array([point[symbol] for point in self.points], object))

    def sample(self, depth):
        choice = self.random.random()
        if depth == 0:
            return self.constant(self.random.randint(-3, 8)) if choice < 0.2 else self.random.choice(self.leaves)
        left = self.sample(depth - 1)
        if choice < 0.35:
            return combine(self.random.choice(_DIVISIONS), left, self.divisor(depth - 1))
        if choice < 0.6:
            left = combine((operator.mul, operator.mul), left, self.divisor(0))
        operation = _OPERATIONS[0] if choice < 0.6 else self.random.choice(_OPERATIONS)
        return combine(operation, left, self.sample(self.random.randrange(depth)))

    def divisor(self, depth):
        """Positive at every point."""
        if depth and self.random.random() < 0.2 and min((wild := self.sample(1)).values) > 0:
            return wild
        factors = [*self.extents, *map(self.constant, (1, 1, 2, 3, 4, 16))]
        return combine((operator.mul, operator.mul), *self.random.choices(factors, k=2))

    def evaluate(self, size):
        return [sizes.evaluate(size, point) for point in self.points]


def combine(operation, left, right):
    symbolic, numeric = operation
    return Sample(symbolic(left.size, right.size), numeric(left.values, right.values))

"""Seeded random graphs with dynamic sizes, built from the idioms that exporters write."""

import contextlib
import copy
import math
import random
import re

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64
from tensorkiln.errors import InputError, ModelError
from tensorkiln.graph import Interpreter, current_graph
from tensorkiln.ops.nn.resize import CoordinateMap, resize_nearest
from tensorkiln.ops.special.scan import accumulate
from tests.library.networks import network_of

LABELS = ("a", "b")
LENGTHS = (1, 2, 3, 4, 6, 16, 17, 32)
MAX_ELEMENTS = 20_000


def random_network(seed):
    return network_of(*random_case(seed))


def random_case(seed):
    """A function that builds the same graph each time, and the types of its inputs."""
    rng = random.Random(seed)
    first = tuple(rng.choice([*LABELS, *LABELS, *LENGTHS]) for _ in range(rng.choice([1, 2, 3, 3, 4])))
    while math.prod(8 if size in LABELS else size for size in first) > 3000:
        first = first[1:]
    others = [tuple(rng.choice([size, size, size, 1]) for size in first) for _ in range(rng.randint(0, 2))]
    return lambda *inputs: Builder(copy.copy(rng), inputs).build(), first, *others


def random_runs(seed, network, count=3):
    """Feeds that the graph accepts, each with its results in float64. Sizes that share a label are equal, or 1."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(count):
        lengths = {label: rng.choice([0, 1, 1, 2, 3, 5, 8, 9, 19]) for label in LABELS}
        feeds = {}
        for x in network.inputs:
            shape = [(1 if rng.random() < 0.1 else lengths[size]) if size in LABELS else size for size in x.labels]
            feeds[x.name] = numbers.standard_normal(shape).astype(np.float32)
        with contextlib.suppress(InputError):
            largest = [1.0]
            interpreter = Interpreter(in_fp64=True, hook=lambda _, array, to=largest: to.append(_largest(array)))
            expected = interpreter.run_network(network, feeds)
            yield feeds, expected, max(largest)


def _largest(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind == "f" else 0.0


def assert_agree(results, expected, largest):
    """Errors are measured against the largest number on the way, since a result may be what is left of a difference."""
    for name, wanted in expected.items():
        assert results[name].shape == wanted.shape
        np.testing.assert_allclose(results[name], wanted, rtol=0, atol=3e-5 * largest)


class Builder:
    """Each method whose name starts with `with_` makes a float tensor from another, or gives None if it cannot."""

    def __init__(self, rng, inputs):
        self.rng = rng
        self.pool = list(inputs)

    def build(self):
        rng, steps = self.rng, [getattr(self, name) for name in dir(self) if name.startswith("with_")]
        for _ in range(rng.randint(2, 14)):
            x = self.pool[-1] if rng.random() < 0.75 else rng.choice(self.pool)
            nodes = current_graph().nodes
            start, result = len(nodes), None
            with contextlib.suppress(ModelError):
                result = rng.choice(steps)(x)
            if result is not None and 0 < result.rank <= 5 and self.is_modest(result):
                self.pool.append(result)
            else:
                while len(nodes) > start:
                    nodes.pop().remove()
        return [self.pool[-1], *(rng.choice(self.pool) for _ in range(rng.choice([0, 0, 1, 2])))]

    def is_modest(self, x):
        return sizes.evaluate(x.count, dict.fromkeys(sizes.symbols_of(x.count), 9)) <= MAX_ELEMENTS

    def weights(self, *shape, scale=1.0):
        values = np.random.default_rng(self.rng.getrandbits(32)).standard_normal(shape)
        return ops.constant(values * scale, FLOAT32)

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def per_axis(self, x, axis):
        return self.weights(*(size if i == axis and isinstance(size, int) else 1 for i, size in enumerate(x.shape)))

    def partner(self, x):
        """A tensor of the pool that may well broadcast with this one."""
        fitting = [y for y in self.pool if y.rank == x.rank and all(map(_may_meet, x.shape, y.shape))]
        return self.rng.choice(fitting or [x])

    def with_transpose(self, x):
        return ops.transpose(x, self.rng.sample(range(x.rank), x.rank))

    def with_reshape(self, x):
        shape = list(x.shape)
        for _ in range(self.rng.randint(1, 2)):
            axis, how = self.rng.randrange(len(shape)), self.rng.choice(["join", "split", "insert"])
            if how == "join":
                shape[axis : axis + 2] = [sizes.product(shape[axis : axis + 2])]
            elif how == "split" and (half := sizes.divide_exactly(shape[axis], 2)) is not None:
                shape[axis : axis + 1] = self.rng.choice([(half, 2), (2, half)])
            else:
                shape.insert(axis + self.rng.randint(0, 1), 1)
        return ops.reshape(x, shape)

    def with_broadcast(self, x):
        x = ops.unsqueeze(x, self.axis(x)) if self.rng.random() < 0.5 else x
        return ops.broadcast_to(x, [self.rng.choice([1, 3, *self.pool[0].shape]) if n == 1 else n for n in x.shape])

    def with_slice(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        start, count, step = self.rng.choice(
            [(0, size // 2, 1), (size // 2, size - size // 2, 1), (0, (size + 1) // 2, 2), (size - 1, size, -1),
             (size - 1, 1, 1), (0, 1, 1), (1, size - 1, 1), (0, sizes.minimum(size, 4), 1), (0, 0, 1)]
        )  # fmt: skip
        ops.require(sizes.at_most(0, count) * sizes.at_most(count, size), "needs a longer axis")
        return ops.narrow(x, axis, start, count, step)

    def with_same_shape(self, x):
        return ops.with_shape(x, self.partner(x).shape)

    def with_concat(self, x):
        other = self.partner(x)
        return ops.concat(self.rng.choice([[x, other], [other, x, other]]), self.axis(x))

    def with_pad(self, x):
        before, after = ([self.rng.choice([0, 0, 0, 1, 2, -1]) for _ in x.shape] for _ in range(2))
        for front, size, back in zip(before, x.shape, after, strict=True):
            ops.require(sizes.at_most(0, size + min(front, 0) + min(back, 0)), "needs a longer axis")
        return ops.pad(x, before, after, self.rng.choice([0, 0, -1.5]))

    def with_gather(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        ops.require(sizes.less(0, size), "needs an element")
        indices = self.rng.choice(
            [
                lambda: ops.constant(self.rng.choice([0, -1, [0], [[-1]], [0, 0], [0, -1, 0]]), INT64),
                lambda: ops.scalar(size - 1, INT64),
                lambda: ops.iota(size),
                lambda: ops.subtract(-1, ops.iota(size)),
                lambda: ops.unsqueeze(ops.multiply(ops.iota((size + 1) // 2), 2), self.rng.randint(0, 1)),
                lambda: ops.elementwise("remainder", ops.multiply(ops.iota(5), 3), size),
            ]
        )
        return ops.take(x, indices(), axis)

    def with_stretch(self, x):
        axis, factor = self.axis(x), self.rng.choice([2, 3])
        return resize_nearest(x, axis, CoordinateMap(factor * x.shape[axis], 1, 0, factor), "floor")

    def with_running_sum(self, x):
        return accumulate("add", x, self.axis(x))

    def with_wide_detour(self, x):
        return ops.cast(self.rng.choice([self.with_unary, self.with_transpose])(ops.cast(x, FLOAT64)), FLOAT32)

    def with_unary(self, x):
        return ops.elementwise(self.rng.choice(["negate", "tanh", "sigmoid", "absolute", "gelu"]), x)

    def with_binary(self, x):
        return ops.elementwise(self.rng.choice(["add", "subtract", "multiply", "maximum"]), x, self.partner(x))

    def with_number(self, x):
        choices = [("add", 0), ("add", 0.5), ("multiply", 1), ("multiply", -0.3), ("divide", 3), ("maximum", 0)]
        operation, number = self.rng.choice([*choices, ("power", 2), ("subtract", 2)])
        return ops.elementwise(operation, x, number)

    def with_affine(self, x):
        axis = self.rng.choice([min(1, x.rank - 1), x.rank - 1, self.axis(x)])
        for _ in range(self.rng.randint(1, 3)):
            x = ops.elementwise(self.rng.choice(["add", "subtract", "multiply"]), x, self.per_axis(x, axis))
        return x

    def with_select(self, x):
        condition = ops.less(self.partner(x), 0.37)
        condition = ops.elementwise("not", condition) if self.rng.random() < 0.5 else condition
        return ops.select(condition, x, self.rng.choice([-1.0, x, self.partner(x)]))

    def with_reduction(self, x):
        axes = {self.axis(x), self.axis(x)}
        ops.require(sizes.all_of(x.shape[axis] for axis in axes), "needs an element")
        return (
            ops.mean(x, axes) if self.rng.random() < 0.5 else ops.reduce(self.rng.choice(["add", "maximum"]), x, axes)
        )

    def with_norm(self, x):
        axes = {self.rng.choice([x.rank - 1, self.axis(x)]) for _ in range(2)}
        y = ops.subtract(x, ops.mean(x, axes)) if self.rng.random() < 0.7 else x
        return ops.divide(y, ops.sqrt(ops.add(ops.mean(ops.multiply(y, y), axes), 0.25)))

    def with_softmax(self, x):
        axis = self.axis(x)
        weights = ops.exp(ops.subtract(x, ops.reduce("maximum", x, [axis])))
        return ops.divide(weights, ops.reduce("add", weights, [axis]))

    def with_swish(self, x):
        return ops.multiply(x, self.with_unary(x) if self.rng.random() < 0.3 else ops.elementwise("sigmoid", x))

    def linear(self, x, width):
        product = ops.matmul(x, self.weights(x.shape[-1], width, scale=max(x.shape[-1], 1) ** -0.5))
        return ops.add(product, self.weights(width)) if self.rng.random() < 0.7 else product

    def with_linear(self, x):
        return self.linear(x, self.rng.choice(LENGTHS)) if isinstance(x.shape[-1], int) else None

    def with_product(self, x):
        if x.rank < 2 or (other := self.partner(x)).shape[-2:] != x.shape[-2:]:
            return None
        return ops.matmul(*self.rng.sample([x, ops.move_axis(ops.elementwise("tanh", other), -1, -2)], 2))

    def with_attention(self, x):
        if x.rank < 2:
            return None
        bounded = ops.elementwise("tanh", x)
        is_projected = isinstance(x.shape[-1], int) and self.rng.random() < 0.7
        queries, keys, values = (self.linear(bounded, 16) if is_projected else bounded for _ in range(3))
        scores = ops.matmul(ops.multiply(queries, 0.25), ops.move_axis(keys, -1, -2))
        mask = ops.move_axis(ops.reduce("add", self.partner(x), [-1]), -1, -2)
        scores = self.rng.choice([lambda: scores, lambda: ops.add(scores, mask), lambda: ops.divide(scores, 2)])()
        return ops.matmul(ops.softmax(scores, -1), values)

    def windows(self, x):
        def window():
            size = self.rng.choice([1, 1, 2, 3])
            margins = (self.rng.randrange(size) for _ in range(2))
            return ops.Window(size, self.rng.choice([1, 1, 2]), self.rng.choice([1, 1, 2]), *margins)

        return [ops.Window(1)] * (x.rank - 2) if self.rng.random() < 0.3 else [window() for _ in x.shape[2:]]

    def with_conv(self, x):
        if x.rank < 3 or not isinstance(channels := x.shape[1], int) or not channels:
            return None
        if self.rng.random() < 0.3:
            x = ops.pad(x, [0, 0, *(1 for _ in x.shape[2:])], [0, 0, *(self.rng.randint(0, 1) for _ in x.shape[2:])])
        groups = self.rng.choice([1, 1, channels, math.gcd(channels, 2)])
        filters, windows = groups * self.rng.choice([1, 2] if groups > 2 else [1, 3, 16]), self.windows(x)
        shape = (channels // groups, *(window.size for window in windows))
        results = [
            ops.conv(x, self.weights(filters, *shape, scale=math.prod(shape) ** -0.5), windows, groups)
            for _ in range(self.rng.choice([1, 1, 2]))
        ]
        return ops.concat([self.with_affine(y) for y in results], 1)

    def with_image_block(self, x):
        """Wide enough for the kernels that small convolutions never reach."""
        if x.rank != 4 or not isinstance(channels := x.shape[1], int) or not channels:
            return None
        width, same = self.rng.choice([16, 24, 48]), [ops.Window(3, before=1, after=1)] * 2
        x = ops.conv(x, self.weights(width, channels, 1, 1, scale=channels**-0.5), [ops.Window(1)] * 2)
        groups = self.rng.choice([1, width])
        y = ops.conv(x, self.weights(width, width // groups, 3, 3, scale=0.1), same, groups)
        gate = ops.conv(ops.reduce("add", y, [2, 3]), self.weights(width, width, 1, 1, scale=0.02), [ops.Window(1)] * 2)
        return ops.add(x, ops.multiply(y, ops.elementwise("sigmoid", gate)) if self.rng.random() < 0.5 else y)

    def with_pool(self, x):
        if x.rank < 3:
            return None
        return ops.maximum(ops.pool(self.rng.choice(["add", "maximum"]), x, self.windows(x)), -9)


def _may_meet(size, other):
    if isinstance(size, int) or isinstance(other, int):
        return size == other or 1 in (size, other)
    return set(re.findall(r"\b[ab]\b", repr(size))) == set(re.findall(r"\b[ab]\b", repr(other)))

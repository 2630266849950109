"""Seeded QDQ graphs: scales that pass through other operators keep their meaning, and the products are integer."""

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT64, UINT8
from tensorkiln.host.program import Launch
from tensorkiln.ops import Window
from tensorkiln.ops.quantized.qdq import dequantize, quantize
from tests.library.networks import Compiled, random
from tests.passes.rewritten import Rewritten


class Draw:
    """Builds the same graph for a seed each time. Scales are powers of two, so no rounding is left to chance."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dtype = self.pick(np.uint8, np.int8)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def parameters(self):
        middle = 128 if self.dtype is np.uint8 else 0
        zero = self.pick(middle, middle - 128, middle + 9, middle - 37)
        return ops.constant(2.0 ** self.random.integers(-6, -3), FLOAT32), ops.constant(self.dtype(zero))

    def rounded(self, x, parameters=None):
        parameters = parameters or self.parameters()
        return dequantize(quantize(x, *parameters), *parameters)

    def weights(self, shape, axis):
        dtype, middle = self.pick((np.int8, 0), (np.int8, 0), (np.uint8, 128))
        along = ops.with_axis((1,) * len(shape), axis, self.pick(1, shape[axis]))
        scale = (2.0 ** self.random.integers(-9, -7, along)).astype(np.float32)
        zero = middle + self.pick(0, 0, 1) * self.random.integers(-9, 9, along)
        levels = middle + self.random.integers(-128, 128, shape)
        return dequantize(ops.constant(levels.astype(dtype)), ops.constant(scale), ops.constant(zero.astype(dtype)))

    # Each step takes a dequantised image, and gives one.

    def scale(self, x):
        return self.pick(ops.multiply, ops.divide)(x, self.pick(0.5, -2.0, 4.0))

    def scale_channels(self, x):
        factors = (self.random.choice([-1, 0.5, 2], x.shape[1])).astype(np.float32)
        return self.rounded(ops.multiply(x, ops.along(ops.constant(factors), 1, 4)))

    def transpose(self, x):
        return ops.transpose(x, (0, *map(int, 1 + self.random.permutation(3))))

    def reshape(self, x):
        return ops.reshape(x, (x.shape[0], x.shape[2], x.shape[3], x.shape[1]))

    def slice(self, x):
        return ops.narrow(x, 1, x.shape[1] // 3, x.shape[1] - x.shape[1] // 3)

    def concat(self, x):
        axis = self.pick(1, 2)
        if self.pick(True, False):
            return ops.concat([x, ops.flip(x, 3)], axis)
        return self.rounded(ops.concat([x, self.rounded(ops.maximum(x, 0))], axis))

    def max_pool(self, x):
        return self.rounded(ops.pool("maximum", x, [Window(2, 1, 1, 1, 0)] * 2))

    def average_pool(self, x):
        return self.rounded(ops.multiply(ops.pool("add", x, [Window(2, 1, 1, 0, 1)] * 2), 0.25))

    def convolve(self, x, filters=None):
        groups = self.pick(1, 1, x.shape[1])
        filters = x.shape[1] if groups > 1 else filters or self.pick(3, 8)
        window = self.pick(Window(1), Window(3, 1, 1, 1, 1))
        weights = self.weights((filters, x.shape[1] // groups, window.size, window.size), 0)
        bias = ops.constant(self.random.integers(-8, 8, (filters, 1, 1)) / 16, FLOAT32)
        y = ops.add(ops.conv(x, weights, [window] * 2, groups), bias)
        return self.rounded(self.pick(y, ops.maximum(y, 0), self.scale(y)))

    def multiply(self, x):
        transposed = ops.transpose(self.weights((33, x.shape[-1]), 0), (1, 0))
        return self.rounded(ops.matmul(x, self.pick(self.weights((x.shape[-1], 34), 1), transposed)))

    def residual(self, x):
        return self.rounded(ops.add(self.scale(x), self.convolve(x, x.shape[1])))

    def graph(self, x):
        steps = [self.scale, self.scale_channels, self.transpose, self.reshape, self.slice, self.concat]
        steps += [self.max_pool, self.average_pool, self.convolve, self.multiply, self.residual]
        tensors = [self.rounded(x)]
        for _ in range(5):
            tensors.append(self.pick(*steps)(tensors[-1]))
        # The branch makes some tensor serve two readers.
        return self.pick(self.convolve, self.multiply)(tensors[-1]), self.scale(self.pick(*tensors))


@pytest.mark.parametrize("seed", range(60))
def test_rewriting_keeps_every_level(seed):
    rewritten = Rewritten(lambda x: Draw(seed).graph(x), ("batch", 4, 5, 6), batch=2)
    assert not rewritten.nodes(ops.MatMul | ops.Conv)
    assert {"integerconv", "integermatmul"} & set(rewritten.names)


@pytest.mark.parametrize("seed", range(100, 106))
def test_compiled_graphs_keep_every_level(seed):
    Compiled(lambda x: Draw(seed).graph(x), ("batch", 4, 5, 6)).check(batch=2, tolerance=0)


def test_a_residual_block_stores_nothing_but_bytes():
    def block(x):
        draw = Draw(1)
        scale, zero = ops.constant(0.03, FLOAT32), ops.constant(np.uint8(7))

        def layer(y):
            # Without VNNI, larger weights would need their operand in 16 bits.
            weights = dequantize(ops.constant(draw.random.integers(-63, 64, (16, 16, 1, 1), np.int8)), scale)
            return ops.conv(y, weights, [Window(1)] * 2)

        first = draw.rounded(layer(dequantize(x, scale, zero)), (scale, zero))
        pooled = draw.rounded(ops.pool("maximum", first, [Window(2)] * 2), (scale, zero))
        second = draw.rounded(layer(pooled), (scale, zero))
        return quantize(ops.add(draw.rounded(layer(second), (scale, zero)), second), scale, zero)

    compiled = Compiled(block, (UINT8, ("batch", 16, 6, 6)))
    launches = [step for step in compiled.program.steps if isinstance(step, Launch)]
    assert [kind for kind in compiled.kinds if kind != "copy"] == ["int8 conv", "pool", "int8 conv", "int8 conv"]
    assert {stored.buffer.dtype for launch in launches for stored in launch.writes} == {UINT8}
    assert all(launch.operators == ("pool",) for launch in launches if launch.kind == "pool")


def test_a_negative_scale_turns_a_maximum_round():
    def pooled(x):
        return ops.pool("maximum", ops.multiply(Draw(0).rounded(x), -1), [Window(2)])

    Rewritten(pooled, (1, 2, 9))


def test_a_scale_along_the_sum_keeps_a_product_in_float_and_says_so():
    def layer(x):
        scales = ops.constant(np.abs(random(8)))
        return ops.matmul(
            dequantize(x, scales), dequantize(ops.constant(random(8, 4, dtype=np.int8)), ops.along(scales, 0, 2))
        )

    compiled = Compiled(layer, (UINT8, (3, 8)))
    compiled.check()
    assert any("varies along an axis that it sums over" in remark for remark in compiled.program.steps[-1].remarks)


@pytest.mark.parametrize("scales", [(), (5000, 1), (64,)])
def test_an_embedding_table_stays_in_bytes(scales):
    table, scale = random(5000, 64, dtype=np.uint8), random(*scales) + np.zeros((), np.float32)
    compiled = Compiled(lambda ids: ops.take(dequantize(*map(ops.constant, (table, scale))), ids, 0), (INT64, ("n",)))
    compiled.check(np.array([4999, 0, 17]))
    assert sum(weight().nbytes for weight in compiled.program.weights.values()) < 1.1 * table.nbytes

"""Checks of products by block weights, for PoCL, for Oclgrind and for real matrix units."""

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT64
from tensorkiln.ops.nn.kv_cache import cached_attention
from tensorkiln.ops.quantized.blocks import block_matmul, block_rows
from tensorkiln.ops.quantized.formats import FORMATS, integer_format
from tests.library.cpu.test_blocks import CASES, exact_rows, weight
from tests.library.gpu.direct import Scheduled
from tests.library.networks import random


def launched(scheduled, **lengths):
    """The kinds of the dispatches that have tasks."""
    ports = scheduled.program.inputs
    values = {
        sizes.as_atom(x): lengths.get(label) for p in ports for x, label in zip(p.tensor.shape, p.labels, strict=True)
    }
    return [each.kind for each in scheduled.launches if sizes.evaluate(each.kernel.tasks, values)]


def check_rows(scheduled, *arrays, tolerance):
    """Each row is held to its own magnitude."""
    for got, wanted in zip(scheduled.run(arrays), scheduled.expected(arrays), strict=True):
        assert got.shape == wanted.shape
        assert (np.abs(got - wanted) <= tolerance * np.abs(wanted).max(-1, keepdims=True, initial=0)).all()


def check_format(name, gpu, rows=1):
    """On rows that int8 holds exactly, so that any wrong bit shows."""
    format = CASES[name]
    depth = 3 * max(format.elements, 32)

    def model(x, ids):
        matrix = weight(format, 21, depth)
        return block_matmul(x, matrix), block_rows(matrix, ids)

    scheduled = Scheduled(model, (rows, depth), (INT64, (4,)), gpu=gpu)
    assert {f"rows of {format} weights"} < set(scheduled.kinds)
    check_rows(scheduled, exact_rows(rows, depth), np.array([0, 1, -2, 20]), tolerance=2e-3 if rows > 16 else 3e-5)


def layer(x, residual):
    """Siblings of two formats behind a norm, a GLU, and a product that takes in a residual."""

    def normalized(epsilon):
        return ops.multiply(ops.normalize(x, [2], epsilon, is_centered=False), ops.constant(random(256) / 16))

    def products(x, *shapes):
        return [block_matmul(x, weight(FORMATS[name], rows, x.shape[-1], n)) for n, (name, rows) in enumerate(shapes)]

    gate, up = products(normalized(1e-5), ("q4_0", 96), ("q4_0", 96))
    (down,) = products(ops.multiply(ops.elementwise("tanh", gate), up), ("q8_0", 20))
    return ops.add(down, residual), ops.concat(products(normalized(1e-6), ("q4_k", 48), ("q6_k", 16)), 2)


def check_layer(gpu, *shapes):
    scheduled = Scheduled(layer, ("batch", "length", 256), (20,), gpu=gpu)
    for shape in shapes:
        check_rows(scheduled, random(*shape, 256) * 1e6, random(20), tolerance=4e-2)
    return scheduled


def check_gate(gpu, rows):
    """With rows that fp16 could not hold as they are."""

    def glu(x):
        gate, up = (block_matmul(x, weight(FORMATS["q4_0"], 16, 32, seed)) for seed in range(2))
        return ops.multiply(ops.elementwise("negate", gate), up)

    check_rows(Scheduled(glu, (rows, 32), gpu=gpu), random(rows, 32) * 1e9, tolerance=3e-3)


def check_cache(gpu, layer, *calls):
    """Attention on a cache that is not donated, and that holds NaN past each sequence's end."""
    types = [(x.type.dtype, x.labels) for x in layer.network().inputs]
    scheduled = Scheduled(lambda *x: cached_attention(*x, scale=layer.depth**-0.5)[0], *types, gpu=gpu)
    for starts, length in calls:
        slots = list(range(len(starts)))
        feeds, caches = layer.feeds(slots, starts, length), layer.caches(2, 170, dict(enumerate(starts)))
        queries, keys, values, *places = feeds.values()
        (got,) = scheduled.run([queries, keys, values, *caches.values(), *places])
        np.testing.assert_allclose(got, layer.expected(feeds, caches), atol=3e-3 if length > 1 else 1e-5)
    return scheduled


def check_exact(gpu, *counts, dtype=FLOAT32, format=None, depth=80):
    """With activations that stay floats, as in `MatMulNBits`."""
    format = format or integer_format(4, 16, dtype, None)

    def model(x):
        return block_matmul(ops.cast(x, FLOAT32), weight(format, 12, depth), quantizes=False)

    scheduled = Scheduled(model, (dtype, ("rows", depth)), gpu=gpu)
    for count in counts:
        check_rows(scheduled, random(count, depth, dtype=dtype.numpy), tolerance=2e-3 if dtype is FLOAT16 else 2e-5)
    if gpu.has_fast_tf32 and dtype is FLOAT32:
        x = random(counts[-1], depth)
        x[0, 5] = np.inf
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(scheduled.run([x])[0][0], scheduled.expected([x])[0][0])
    return scheduled

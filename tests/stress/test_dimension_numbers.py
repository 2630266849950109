"""StableHLO's gathers, scatters, contractions and windows agree with XLA's, for random dimension numbers."""

import jax
import numpy as np
from jax import lax

from tests.frontends.stablehlo.agreeing import assert_agrees
from tests.stress.amounts import amounts, check_each, seeds


def draw(rng, lowest, highest, count):
    return tuple(map(int, rng.integers(lowest, highest + 1, count)))


def tensor(rng, shape, dtype="float32"):
    return rng.integers(-4, 5, shape).astype(dtype)


def indexing(rng):
    """Each axis of the data is batched, collapsed or spanned by the window."""
    shape = draw(rng, 1, 4, rng.integers(1, 5))
    roles = rng.choice(["batched", "collapsed", "spanned", "spanned"], len(shape))
    batched, collapsed, spanned = (
        tuple(map(int, np.flatnonzero(roles == x))) for x in ("batched", "collapsed", "spanned")
    )
    indexed = tuple(int(axis) for axis in rng.permutation(collapsed + spanned) if rng.random() < 0.7)
    window = tuple(int(rng.integers(1, size + 1)) if axis in spanned else 1 for axis, size in enumerate(shape))
    places = list(draw(rng, 1, 3, len(batched) + rng.integers(3)))
    batches = tuple(map(int, rng.permutation(len(places))[: len(batched)]))
    for axis, place in zip(batched, batches, strict=True):
        places[place] = shape[axis]
    along = tuple(sorted(map(int, rng.permutation(len(places) + len(spanned))[: len(spanned)])))
    numbers = along, collapsed, indexed, batched, batches
    combine = rng.choice([lax.scatter_add, lax.scatter_max, lax.scatter_mul])

    def function(x, indices):
        taken = lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), window, mode="promise_in_bounds")
        # If an index has no components, XLA applies only one of the updates, against the specification.
        if not indexed:
            return taken
        return taken, combine(x, indices, taken % 3, lax.ScatterDimensionNumbers(*numbers), mode="drop")

    dtype = rng.choice(["int32", "uint8", "int16"])
    return function, tensor(rng, shape), rng.integers(-1, 5, (*places, len(indexed))).astype(dtype)


def contraction(rng):
    batch, inner, rows, columns = (draw(rng, 0 if rng.random() < 0.1 else 1, 3, rng.integers(3)) for _ in range(4))
    operands, numbers, dtype = [], [], rng.choice(["float32", "int32"])
    for free in rows, columns:
        shape = batch + inner + free
        order = list(map(int, rng.permutation(len(shape))))
        operands.append(tensor(rng, [shape[axis] for axis in order], dtype))
        places = [order.index(axis) for axis in range(len(shape))]
        numbers.append((places[len(batch) : len(batch + inner)], places[: len(batch)]))
    return lambda a, b: lax.dot_general(a, b, tuple(zip(*numbers, strict=True))), *operands


def convolution(rng):
    rank, groups, is_batch_grouped = int(rng.integers(1, 3)), int(rng.integers(1, 3)), rng.random() < 0.3
    (depth, filters), strides, spacings, dilations = draw(rng, 1, 3, 2), *(draw(rng, 1, 3, rank) for _ in range(3))
    spacings = spacings if rng.random() < 0.5 else None
    padding = [draw(rng, -1, 4, 2) for _ in range(rank)]
    x = tensor(rng, (2, depth * (1 if is_batch_grouped else groups), *draw(rng, 3, 8, rank)))
    counts = (1, groups) if is_batch_grouped else (groups, 1)
    weights = tensor(rng, (filters * groups, depth, *draw(rng, 1, 3, rank)))
    return lambda x: lax.conv_general_dilated(x, weights, strides, padding, spacings, dilations, None, *counts), x


def windows(rng):
    rank, dtype = int(rng.integers(1, 5)), np.dtype(rng.choice(["float32", "int32", "bool"]))
    is_still = rng.random(rank) < 0.4
    lengths, strides, spacings, dilations = (
        np.where(is_still, 1, draw(rng, 1, n, rank)).tolist() for n in (3, 2, 2, 2)
    )
    padding = [(0, 0) if still else draw(rng, -1, 2, 2) for still in is_still]
    start, combine = (False, lax.bitwise_or) if dtype.kind == "b" else [(0, lax.add), (-9, lax.max)][rng.integers(2)]
    options = lengths, strides, padding, spacings, dilations
    return lambda x: lax.reduce_window(x, dtype.type(start), combine, *options), tensor(
        rng, draw(rng, 3, 6, rank), dtype
    )


@amounts(24, 400)
def test_random_dimension_numbers(count, record_property):
    def check(seed):
        assert_agrees(*(indexing, contraction, convolution, windows)[seed % 4](np.random.default_rng(seed)))

    check_each(check, seeds(count))
    jax.clear_caches()
    record_property("operations", count)

"""Attention with ranges of keys, shared heads, splits and a log-sum-exp, for the kernels of CPUs and GPUs alike."""

from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT32, INT64
from tensorkiln.ops.nn.attention import KeyRange, attention_with_log_sum_exp, length_step, repeat_kv, window_steps
from tests.library.networks import random

SCALE = ("multiply", None, 0.2)
LOWEST = float(np.finfo(np.float32).min)


class Case(NamedTuple):
    function: object
    #: The shapes of the queries, keys and values, and then the other inputs' types.
    shapes: list
    #: For each run, the lengths "q" and "k".
    lengths: list
    #: The dispatches other than elementwise ones.
    kinds: list
    #: From those lengths to the other inputs.
    others: object = lambda q, k: []
    dtype: object = FLOAT32

    @property
    def types(self):
        return [(self.dtype, shape) for shape in self.shapes[:3]] + self.shapes[3:]

    def arrays(self):
        for q, k in self.lengths:
            shapes = [[{"q": q, "k": k}.get(size, size) for size in shape] for shape in self.shapes[:3]]
            heads = [random(*shape, dtype=self.dtype.numpy, seed=seed) for seed, shape in enumerate(shapes)]
            yield [*heads, *self.others(q, k)]


def heads(queries, shared, depth=16, value_depth=16, batch=1):
    return [(batch, queries, "q", depth), (batch, shared, "k", depth), (batch, shared, "k", value_depth)]


def grouped(queries, keys, values, steps, attend=ops.attention, **flags):
    return attend(queries, *(repeat_kv(x, queries.shape[1]) for x in (keys, values)), steps, **flags)


def windowed(queries, keys, values):
    return grouped(queries, keys, values, [SCALE, *window_steps(queries, keys, 0, left=40, right=3)])


def with_log_sum_exp(queries, keys, values):
    """The first query attends to nothing."""
    steps = [SCALE, length_step(ops.multiply(ops.unsqueeze(ops.iota(queries.shape[2]), 1), 600))]
    return grouped(queries, keys, values, steps, attention_with_log_sum_exp, zeroes_masked_rows=True)


def decoding(queries, keys, values, counts):
    steps = [SCALE, length_step(counts), *window_steps(queries, keys, ops.subtract(counts, queries.shape[2]), right=0)]
    return grouped(queries, keys, values, steps, zeroes_masked_rows=True)


def any_ranges(queries, keys, values, starts, stops):
    return grouped(queries, keys, values, [SCALE, KeyRange(starts, stops)])


def drawn_ranges(q, k):
    """Some are empty, and some reach far past the keys."""
    starts, stops = np.random.default_rng(q).integers(-9, k + 9, (2, q, 1))
    starts[:1], stops[:1] = -(2**40), 2**40
    return [starts, stops]


def finitely_masked(queries, keys, values, mask):
    return grouped(queries, keys, values, [SCALE, ("select", mask, None, LOWEST)])


def causal_and_padded(q, k):
    """On the left, so that the first rows attend to nothing; and with a hole in one row."""
    mask = np.tri(q, k, k - q, bool) & (np.arange(k) >= k - q + 2)
    mask[-1, -2] = False
    return [mask]


def counts_of(q, k):
    return [np.array([k, k // 3]).reshape(2, 1, 1, 1)]


SPLIT = ["attention", "split-K combine"]
CASES = {
    "window": Case(windowed, [(1, 1, "q", 8), (1, 1, "k", 8), (1, 1, "k", 8)], [(0, 3), (200, 197)], SPLIT),
    "log-sum-exp": Case(with_log_sum_exp, heads(2, 1, 16, 24), [(2, 0), (1, 5), (3, 1100), (75, 75)], SPLIT),
    "log-sum-exp of few keys": Case(
        with_log_sum_exp, [(1, 2, "q", 8), (1, 1, 70, 8), (1, 1, 70, 8)], [(1, 70), (37, 70)], ["attention"]
    ),
    "decoding": Case(
        decoding,
        [*heads(6, 2, 20, 32, batch=2), (INT64, (2, 1, 1, 1))],
        [(1, 0), (1, 2), (2, 140), (12, 1030), (1, 1100)],
        SPLIT,
        counts_of,
    ),
    "one query": Case(
        decoding,
        [(2, 3, 1, 40), (2, 1, "k", 40), (2, 1, "k", 12), (INT64, (2, 1, 1, 1))],
        [(1, 1), (1, 1100)],
        SPLIT,
        counts_of,
    ),
    "any ranges": Case(any_ranges, [*heads(2, 2), *[(INT64, ("q", 1))] * 2], [(2, 9), (35, 300)], SPLIT, drawn_ranges),
    "finite mask": Case(
        finitely_masked,
        [*heads(2, 1), (BOOL, ("q", "k"))],
        [(4, 5), (70, 270)],
        ["key ranges", *SPLIT],
        causal_and_padded,
    ),
}


def caches_with_spare_capacity(dtype=FLOAT32, lengths=((1, 300), (20, 150))):
    """A function, its types, and pairs of inputs that differ only past the lengths."""
    case = CASES["decoding"]._replace(lengths=lengths, dtype=dtype)
    runs = [(arrays, [x.copy() for x in arrays]) for arrays in case.arrays()]
    for _, (_, keys, values, counts) in runs:
        keys[1, :, counts[1].item() :] = values[1, :, counts[1].item() :] = np.nan
    return case.function, case.types, runs

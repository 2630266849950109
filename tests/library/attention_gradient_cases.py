"""Attention forward and backward in one graph, for the kernels of CPUs and GPUs alike."""

from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT32, INT32, INT64
from tensorkiln.ops.grad.attention import attention_gradients
from tensorkiln.ops.nn.attention import (
    Dropout,
    KeyRange,
    attention_with_log_sum_exp,
    mask_step,
    repeat_kv,
    window_steps,
)
from tests.library.attention_cases import LOWEST, SCALE, causal_and_padded, drawn_ranges
from tests.library.networks import random


class Case(NamedTuple):
    #: From the queries, the keys and the other inputs to the steps after the scale.
    steps: object
    #: The batch, the query heads, the KV heads, the depth and the values' depth.
    sizes: tuple
    rate: float = 0
    other_types: tuple = ()
    #: From the numbers of queries and of keys to the other inputs.
    others: object = lambda q, k: []

    def shapes(self, q, k):
        """Of the queries, the keys, the values, the result's gradient and the seeds."""
        batch, heads, shared, depth, width = self.sizes
        rows, keys = (batch, heads, q), (batch, shared, k)
        return [(*rows, depth), (*keys, depth), (*keys, width), (*rows, width), (*rows, 1)]

    def types(self, dtype=FLOAT32, q="q", k="k"):
        return [*zip([dtype] * 4 + [INT32], self.shapes(q, k), strict=True), *self.other_types]

    def arrays(self, q, k, dtype=FLOAT32):
        *shapes, rows = self.shapes(q, k)
        seeds = np.random.default_rng(q).integers(-(2**31), 2**31, rows, np.int32)
        return [*(random(*x, dtype=dtype.numpy, seed=n) for n, x in enumerate(shapes)), seeds, *self.others(q, k)]

    def function(self, queries, keys, values, gradient, seeds, *others):
        """The result, and the three gradients."""
        values = ops.with_shape(values, (*keys.shape[:3], values.shape[3]))
        gradient, seeds = (ops.with_shape(x, (*queries.shape[:3], x.shape[3])) for x in (gradient, seeds))
        steps, dropout = [SCALE, *self.steps(queries, keys, *others)], Dropout(self.rate, seeds)
        repeated = (repeat_kv(x, queries.shape[1]) for x in (keys, values))
        result, total = attention_with_log_sum_exp(queries, *repeated, steps, zeroes_masked_rows=True, dropout=dropout)
        return [result, *attention_gradients(gradient, queries, keys, values, steps, result, total, dropout)]


def with_holes(q, k):
    return [causal_and_padded(q, k)[0] if min(q, k) > 1 else np.ones((q, k), bool)]


def padding(q, k):
    return [np.where(np.arange(k) < np.array([k, k // 2 + 1]).reshape(2, 1, 1, 1), 0, LOWEST).astype(np.float32)]


CASES = {
    "plain": Case(lambda *_: [], (1, 2, 2, 15, 21)),
    "window": Case(lambda q, k: window_steps(q, k, 0, left=40, right=0), (1, 3, 1, 16, 16), 0.25),
    "any ranges": Case(
        lambda q, k, *ends: [KeyRange(*ends)], (1, 1, 1, 72, 8), 0, [(INT64, ("q", 1))] * 2, drawn_ranges
    ),
    "mask": Case(
        lambda q, k, mask: [("select", mask, None, -np.inf)], (1, 4, 2, 8, 8), 0.5, [(BOOL, ("q", "k"))], with_holes
    ),
    "padding": Case(lambda q, k, bias: [mask_step(bias, q)], (2, 1, 1, 8, 8), 0, [(FLOAT32, (2, 1, 1, "k"))], padding),
}

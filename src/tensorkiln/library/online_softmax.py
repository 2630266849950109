"""Online softmax (Milakov and Gimelshein, "Online normalizer calculation for softmax", 2018).

These are the steps that every attention kernel shares: shifting a score by the running maximum, and normalising by the
running sum.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32
from tensorkiln.kernel import Value, math, where
from tensorkiln.sizes import Size


def shift_for(row_max: Value) -> Value:
    """What to subtract from the scores: their maximum, unless all are minus infinity so far."""
    return where(row_max.equals(FLOAT32.lowest), 0, row_max)


def reciprocal(attention: ops.Attention, total: Value, keys: Size) -> Value:
    """A total is zero only if there are no keys, or all are masked. A plain softmax makes NaN of the latter."""
    gives_zeros = 1 if attention.zeroes_masked_rows else sizes.equals(keys, 0)
    return where(total.equals(0) & total.builder.value(gives_zeros, BOOL), 0, 1 / total)


def log_sum_exp(row_max: Value, total: Value) -> Value:
    return shift_for(row_max) + math.log(total)


def normalize(attention: ops.Attention, weighted: Value, reciprocal: Value) -> Value:
    result = weighted * reciprocal
    return where(reciprocal.is_nan(), 0, result) if attention.zeroes_nan_rows else result

"""The gradients of attention, with the weights made again from their log-sum-exp.

The formulation is that of Dao et al., "FlashAttention", NeurIPS 2022, appendix B.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.ops.checks import divide_evenly
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.matching import rebroadcast, unbroadcast
from tensorkiln.ops.nn.attention import Attention, Dropout, Operands, ScoreStep, Step, attention_of, repeat_kv
from tensorkiln.ops.nn.attention_dropout import dropout_factors, reference_factors
from tensorkiln.sizes import Size

Item = TypeVar("Item")

_SCALE = ScoreStep("multiply", 0, 2)


@dataclass(frozen=True)
class AttentionGradient(Composite):
    """The gradients of the queries, the keys and the values of an `Attention`.

    Its batch is `[batch, KV heads, group]`, and keys and values are broadcast along the group. Its inputs are followed
    by the result's gradient and, as `[*batch, queries, 1]`, by the log-sum-exp and by `delta`: the dot product of each
    query's result with that gradient. The gradients of keys and values are summed over the group, and are
    `[batch, keys, KV heads, depth]`, as the projections that they flow into have them.

    The first step multiplies by one number. The others add biases, or select between a score and minus infinity.
    """

    attention: Attention

    def operands(self, inputs: Sequence[Item]) -> tuple[Operands[Item], Item, Item, Item]:
        *forward, gradient, log_sum_exp, delta = inputs
        return self.attention.operands(forward), gradient, log_sum_exp, delta

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        forward, gradient, *by_query = self.operands(inputs)
        (result,), (scale, *others) = self.attention.infer(*forward.flat), self.attention.steps
        is_linear = scale == _SCALE and all(step.operation in ("add", "select") for step in others)
        self.expect(is_linear, "a scale, and then only biases and masks", *inputs)
        self.expect(len(result.shape) == 5 and gradient.shape == result.shape, "its result's gradient", gradient)
        statistic = TensorType(result.dtype.computed, (*result.shape[:-1], 1))
        self.expect(all(x == statistic for x in by_query), "two numbers for each query", *by_query)
        batch, heads, _, key_count, _ = forward.keys.shape
        summed = (TensorType(x.dtype, (batch, key_count, heads, x.shape[-1])) for x in (forward.keys, forward.values))
        return [forward.queries, *summed]

    def reference(self, *inputs: Array) -> list[Array]:
        forward, gradient, log_sum_exp, delta = self.operands(inputs)
        weights = np.exp(self.attention.reference_scores(forward) - np.where(np.isneginf(log_sum_exp), 0, log_sum_exp))
        rate = self.attention.dropout
        factors = reference_factors(rate, forward.by_query[-1], weights.shape[-1]) if rate else 1
        of_products = weights * (gradient @ forward.values.swapaxes(-1, -2) * factors - delta) * forward.extras[0]
        pairs = (of_products, forward.queries), (weights * factors, gradient)
        return [of_products @ forward.keys, *((a.swapaxes(-1, -2) @ b).sum(2).swapaxes(1, 2) for a, b in pairs)]

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        forward, gradient, log_sum_exp, delta = self.operands(inputs)
        queries, keys, values, gradient = (ops.cast(x, delta.dtype) for x in (*inputs[:3], gradient))
        shift = ops.select(ops.equal(log_sum_exp, -np.inf), 0, log_sum_exp)
        weights = kept = ops.exp(ops.subtract(self.attention.scores(forward), shift))
        of_weights = ops.matmul(gradient, ops.move_axis(values, -1, -2))
        if self.attention.dropout:
            factors = dropout_factors(self.attention.dropout, forward.by_query[-1], weights)
            kept, of_weights = ops.multiply(weights, factors), ops.multiply(of_weights, factors)
        of_products = ops.multiply(ops.multiply(ops.subtract(of_weights, delta), weights), forward.extras[0])

        def summed(left: Tensor, right: Tensor) -> Tensor:
            by_group = ops.matmul(ops.move_axis(left, -1, -2), right)
            return ops.move_axis(ops.squeeze(ops.reduce("add", by_group, [2]), 2), 1, 2)

        results = ops.matmul(of_products, keys), summed(of_products, queries), summed(kept, gradient)
        return [ops.cast(result, x.dtype) for result, x in zip(results, inputs, strict=False)]


def attention_gradients(
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Sequence[Step],
    result: Tensor,
    log_sum_exp: Tensor,
    dropout: Dropout | None = None,
) -> list[Tensor]:
    """For `[batch, heads, length, depth]`, where keys and values may have fewer heads, and are not yet repeated."""
    batch, heads = queries.shape[:2]
    groups = (batch, keys.shape[1], divide_evenly(heads, keys.shape[1]))

    attention, inputs = attention_of(queries, repeat_kv(keys, heads), repeat_kv(values, heads), steps, dropout)
    shapes = [x.shape[2:] for x in inputs[1:3]]
    # Arguments may come with symbols of their own for sizes that have to be equal.
    rows, depth = inputs[0].shape[:-1], inputs[2].shape[-1]
    gradient, result = (ops.with_shape(x, (*rows, depth)) for x in (gradient, result))
    log_sum_exp = ops.with_shape(log_sum_exp, rows)
    inputs = [_regrouped(x, groups) for x in inputs]
    inputs[1:3] = (
        ops.broadcast_to(ops.unsqueeze(ops.with_shape(x, (*groups[:2], *shape)), 2), (*groups, *shape))
        for x, shape in zip((keys, values), shapes, strict=True)
    )
    delta = ops.reduce("add", ops.multiply(ops.upcast(gradient), ops.upcast(result)), [-1])
    others = (_regrouped(x, groups) for x in (gradient, ops.unsqueeze(log_sum_exp, -1), delta))
    of_queries, *summed = add_node(AttentionGradient(attention), *inputs, *others).outputs
    return [ops.reshape(of_queries, queries.shape), *(ops.move_axis(x, 1, 2) for x in summed)]


def _regrouped(x: Tensor, groups: tuple[Size, Size, Size]) -> Tensor:
    """With the axis of heads split before any broadcast, so that it stays plain which axes a mask varies along."""
    own = unbroadcast(x)
    front = (own.shape[0], 1, 1) if own.shape[1] == 1 else (own.shape[0], *groups[1:])
    return rebroadcast(ops.reshape(own, (*front, *own.shape[2:])), (*groups, *x.shape[2:]))

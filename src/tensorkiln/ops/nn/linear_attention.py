"""Linear attention as a recurrence, with a decay and the delta rule (Yang et al., "Gated Delta Networks", ICLR 2025).

    S ← diag(f) S;   S ← S + k ⊗ β (v - kᵀS);   o = qᵀS

Without β the update is `k ⊗ v`. Each column of the state `S` evolves alone, so lanes and work-items take columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.kernel import KernelBuilder, Value, multiply_add
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.sizes import Index, Shape, Size


@dataclass(frozen=True)
class LinearAttention(Procedure):
    """Gives the outputs and the last state. The rates are left out if there is no delta rule.

    state                   [batch, heads, key depth, value depth]
    queries                 [batch, length, heads, group, key depth], with a fixed group
    keys, factors           [batch, length, heads, key depth]
    values                  [batch, length, heads, value depth]
    rates                   [batch, length, heads]
    outputs                 [batch, length, heads, group, value depth]
    """

    def infer(
        self,
        state: TensorType,
        queries: TensorType,
        keys: TensorType,
        factors: TensorType,
        values: TensorType,
        *rates: TensorType,
    ) -> list[TensorType]:
        (batch, length, heads, group, depth), width = queries.shape, values.shape[-1]
        tokens = (batch, length, heads)
        shapes = [(batch, heads, depth, width), (*tokens, depth), (*tokens, depth), (*tokens, width), tokens]
        others = [state, keys, factors, values, *rates]
        self.expect(
            others == [TensorType(queries.dtype, shape) for shape in shapes[: len(others)]], "its shapes", *others
        )
        return [TensorType(queries.dtype, (*tokens, group, width)), state]

    def reference(
        self, state: Array, queries: Array, keys: Array, factors: Array, values: Array, *rates: Array
    ) -> list[Array]:
        outputs = np.empty((*queries.shape[:-1], values.shape[-1]), state.dtype)
        for time in range(queries.shape[1]):
            key, update = keys[:, time, ..., None], values[:, time, :, None]
            state = state * factors[:, time, ..., None]
            for rate in rates:
                update = (update - (key * state).sum(2, keepdims=True)) * rate[:, time, :, None, None]
            state = state + key * update
            outputs[:, time] = queries[:, time] @ state
        return [outputs, state]

    def space(self, state: TensorType, *others: TensorType) -> Shape:
        return state.shape[:2]

    def finest_space(self, state: TensorType, *others: TensorType) -> Shape:
        return (*state.shape[:2], state.shape[3])

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        """One pass over the state for each token, which also takes the next token's `kᵀS`."""
        (first, queries, keys, factors, values, *rates), (outputs, state) = operands, results
        (batch, head, *columns), (_, length, _, group, depth) = index, queries.shape
        assert isinstance(group, int)

        def probe(time: Size, row: Size) -> Value:
            at = batch, sizes.minimum(time, length - 1), head, row
            return keys[at] * factors[at]

        for column in columns or k.peeled_vectors(state.shape[3], 4 * k.width):
            recalled = k.variable(0, state.dtype)
            for row in k.loop(depth):
                state[batch, head, row, column] = cell = first[batch, head, row, column]
                if rates:
                    with k.when(sizes.less(0, length)):
                        recalled.set(multiply_add(probe(0, row), cell, recalled.get()))
            for time in k.loop(length):
                token = batch, time, head
                update = values[(*token, column)]
                update = (update - recalled.get()) * rates[0][token] if rates else update
                recalled.set(0)
                sums = [k.variable(0, state.dtype) for _ in range(group)]
                for row in k.loop(depth):
                    decayed = state[batch, head, row, column] * factors[(*token, row)]
                    state[batch, head, row, column] = cell = multiply_add(keys[(*token, row)], update, decayed)
                    for number, total in enumerate(sums):
                        total.set(multiply_add(queries[(*token, number, row)], cell, total.get()))
                    if rates:
                        recalled.set(multiply_add(probe(time + 1, row), cell, recalled.get()))
                for number, total in enumerate(sums):
                    outputs[(*token, number, column)] = total.get()


def linear_attention(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor | None, rates: Tensor | None
) -> list[Tensor]:
    """See `LinearAttention`. The decays are the logarithms of its factors, and broadcast to the keys."""
    factors = ops.broadcast_to(ops.scalar(1, keys.dtype) if decays is None else ops.exp(decays), keys.shape)
    others = [] if rates is None else [ops.broadcast_to(rates, keys.shape[:3])]
    return add_node(LinearAttention(), state, queries, keys, factors, values, *others).outputs

"""Linear attention as a recurrence, with a decay and the delta rule (Yang et al., "Gated Delta Networks", ICLR 2025).

    S ← exp(g) S;   S ← S + k ⊗ β (v - kᵀS);   o = qᵀS

Without β the update is `k ⊗ v`. The state `S` is `[batch, heads, key depth, value depth]`.
"""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.if_loop import Iteration, loop
from tensorkiln.sizes import Size


def linear_attention(
    queries: Tensor, keys: Tensor, values: Tensor, state: Tensor, decays: Tensor | None, rates: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs, `[batch, length, heads, group, value depth]`, and the last state.

    The queries are `[batch, length, heads, group, key depth]`, and the others `[batch, length, heads, depth]`. A decay
    is a logarithm. It may have a depth of 1, as a rate always has.
    """
    factors = decays and ops.exp(decays)

    def step(time: Size, carried: list[Tensor]) -> Iteration[Tensor]:
        def column(x: Tensor) -> Tensor:
            return ops.unsqueeze(ops.index_axis(x, 1, time), x.rank - 1)

        memory = carried[0] if factors is None else ops.multiply(carried[0], column(factors))
        key, update = column(keys), ops.unsqueeze(ops.index_axis(values, 1, time), 2)
        if rates is not None:
            recalled = ops.reduce("add", ops.multiply(key, memory), [2])
            update = ops.multiply(ops.subtract(update, recalled), column(rates))
        memory = ops.add(memory, ops.multiply(key, update))
        output = ops.reduce("add", ops.multiply(column(queries), ops.unsqueeze(memory, 2)), [3])
        return Iteration([memory], [ops.squeeze(output, 3)])

    (last,), (outputs,) = loop(step, [state], queries.shape[1])
    return ops.move_axis(outputs, 0, 1), last

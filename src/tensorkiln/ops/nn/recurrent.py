"""RNN, GRU and LSTM cells, and the loop over time steps.

A cell maps one step's input projection, `[batch, gates * hidden]`, and the state to the next state. The hidden state
comes first in that. The caller computes the projections of all steps in one matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln import ops
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.if_loop import Iteration, loop
from tensorkiln.sizes import Size

Activation: TypeAlias = Callable[[Tensor], Tensor]


class Cell(NamedTuple):
    """One direction of a layer."""

    #: The recurrent weights, `[hidden, gates * hidden]`.
    weights: Tensor
    activations: Sequence[Activation]
    #: Applied to each gate before its activation.
    clip: Activation

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        size = self.weights.shape[0]
        return ops.narrow(x, -1, first * size, count * size)

    def rnn(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [self.activations[0](self.clip(ops.add(ops.matmul(state[0], self.weights), projected)))]

    def gru(self, projected: Tensor, state: Sequence[Tensor], late_bias: Tensor | None) -> list[Tensor]:
        """The gates are update, reset and candidate. With `late_bias`, reset follows the matmul and that bias."""
        (hidden,), (f, g), gates = state, self.activations, self.gates
        if late_bias is not None:
            recurrent = ops.add(ops.matmul(hidden, self.weights), late_bias)
        else:
            recurrent = ops.matmul(hidden, gates(self.weights, 0, 2))
        update, reset = (f(self.clip(ops.add(gates(recurrent, gate), gates(projected, gate)))) for gate in range(2))
        if late_bias is not None:
            history = ops.multiply(reset, gates(recurrent, 2))
        else:
            history = ops.matmul(ops.multiply(reset, hidden), gates(self.weights, 2))
        candidate = g(self.clip(ops.add(history, gates(projected, 2))))
        return [ops.add(ops.multiply(ops.subtract(1, update), candidate), ops.multiply(update, hidden))]

    def lstm(
        self, projected: Tensor, state: Sequence[Tensor], peepholes: Tensor | None, *, is_coupled: bool
    ) -> list[Tensor]:
        """The gates are input, output, forget and candidate. If `is_coupled`, forget is 1 less the input gate."""
        (hidden, memory), (f, g, h) = state, self.activations
        sums = ops.add(ops.matmul(hidden, self.weights), projected)

        def gate(number: int, memory: Tensor) -> Tensor:
            total = self.gates(sums, number)
            if peepholes is not None:
                total = ops.add(total, ops.multiply(memory, self.gates(peepholes, number)))
            return f(self.clip(total))

        input_gate = gate(0, memory)
        forget_gate = ops.subtract(1, input_gate) if is_coupled else gate(2, memory)
        memory = ops.add(ops.multiply(forget_gate, memory), ops.multiply(input_gate, g(self.clip(self.gates(sums, 3)))))
        return [ops.multiply(gate(1, memory), h(memory)), memory]


def run_over_time(
    advance: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
    projected: Tensor,
    initial: Sequence[Tensor],
    lengths: Tensor | None,
    *,
    is_reversed: bool,
) -> list[Tensor]:
    """The hidden state of every step, and then the last state. Time is the first axis; `lengths` is `[batch, 1]`."""
    steps = projected.shape[0]

    def step(iteration: Size, state: list[Tensor]) -> Iteration[Tensor]:
        time = steps - 1 - iteration if is_reversed else iteration
        following = advance(ops.index_axis(projected, 0, time), state)
        if lengths is None:
            return Iteration(following, following[:1])
        is_live = ops.less(time, lengths)
        kept = [ops.select(is_live, new, old) for new, old in zip(following, state, strict=True)]
        return Iteration(kept, [ops.select(is_live, following[0], 0)])

    finals, (outputs,) = loop(step, initial, steps)
    if lengths is not None:
        # ONNX is silent on an empty sequence. ONNX Runtime gives zeros.
        finals = [ops.select(ops.less(0, lengths), final, 0) for final in finals]
    return [ops.flip(outputs, 0) if is_reversed else outputs, *finals]

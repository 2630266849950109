"""The fused LSTMs and RNNs. The products with the input, for all steps, are one matmul before the loop.

The interpreter keeps their state in variable tensors until it is reset. Here each call starts as after a reset.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from tensorkiln import ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import require_rank
from tensorkiln.frontends.tflite.node import SourceNode, fused_activation
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.normalization import affine
from tensorkiln.ops.nn.recurrent import run_over_time
from tensorkiln.ops.shapes import split

#: What the interpreter adds to the variance in a gate's layer norm.
_EPSILON = 1e-8


class _Lstm(NamedTuple):
    """One direction. Each list has the gates input, forget, candidate and output. Coupled gates have no first one."""

    input_weights: Sequence[Tensor | None]
    recurrent_weights: Sequence[Tensor | None]
    peepholes: Sequence[Tensor | None]
    biases: Sequence[Tensor | None]
    projection: Sequence[Tensor | None]
    state: Sequence[Tensor | None]
    norm_scales: Sequence[Tensor | None] = ()

    @staticmethod
    def of(weights: Sequence[Tensor | None], state: Sequence[Tensor | None], norm_scales: Sequence[Any] = ()) -> _Lstm:
        peepholes = [*weights[8:10], None, weights[10]]
        return _Lstm(weights[:4], weights[4:8], peepholes, weights[11:15], weights[15:17], state, norm_scales)

    def run(self, x: Tensor, options: Any, *, is_reversed: bool = False) -> Tensor:
        """Time is the first axis."""
        gates = [gate for gate, weights in enumerate(self.input_weights) if weights]
        has_norms, activation = any(self.norm_scales), fused_activation(options)
        recurrent = _joined(self.recurrent_weights)
        projected = ops.matmul(x, _joined(self.input_weights))
        projected = projected if has_norms else ops.add(projected, ops.concat(_given(self.biases), 0))
        width = projected.shape[-1] // len(gates)

        def advance(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            hidden, memory = state
            parts = split(ops.add(ops.matmul(hidden, recurrent), step), -1, [width] * len(gates))
            sums = dict(zip(gates, parts, strict=True))

            def total(gate: int, memory: Tensor) -> Tensor:
                peephole = self.peepholes[gate]
                y = ops.add(sums[gate], ops.multiply(memory, peephole)) if peephole else sums[gate]
                if has_norms:
                    return affine(ops.normalize(y, [-1], _EPSILON), self.norm_scales[gate], self.biases[gate])
                return y

            forget = _sigmoid(total(1, memory))
            admit = _sigmoid(total(0, memory)) if 0 in sums else ops.subtract(1, forget)
            memory = ops.add(ops.multiply(forget, memory), ops.multiply(admit, activation(total(2, memory))))
            memory = _clipped(memory, options.cellClip)
            hidden = ops.multiply(_sigmoid(total(3, memory)), activation(memory))
            if self.projection[0]:
                hidden = affine(ops.matmul(hidden, _joined(self.projection[:1])), None, self.projection[1])
                hidden = _clipped(hidden, options.projClip)
            return [hidden, memory]

        return _over_time(advance, projected, self.state, [recurrent.shape[0], width], is_reversed)


def _given(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x]


def _joined(matrices: Sequence[Tensor | None]) -> Tensor:
    """The right operand of one matmul for all the gates."""
    for matrix in _given(matrices):
        require_rank(matrix, "weights", 2)
    return ops.transpose(ops.concat(_given(matrices), 0), (1, 0))


def _sigmoid(x: Tensor) -> Tensor:
    return ops.elementwise("sigmoid", x)


def _clipped(x: Tensor, bound: float) -> Tensor:
    return ops.clip(x, -bound, bound) if bound > 0 else x


def _over_time(
    advance: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
    projected: Tensor,
    state: Sequence[Tensor | None],
    widths: Sequence[Any],
    is_reversed: bool,
) -> Tensor:
    """A state of zeros is made anew, since its declared shape is for one size of batch."""
    shapes = [[projected.shape[1], width] for width in widths]
    initial = [
        ops.with_shape(x, shape) if x and not x.is_constant else ops.full(shape, 0, projected.dtype)
        for x, shape in zip(state, shapes, strict=True)
    ]
    return run_over_time(advance, projected, initial, None, is_reversed=is_reversed)[0]


def _time_first(x: Tensor, options: Any) -> Tensor:
    """Its own inverse."""
    require_rank(x, "a sequence", 3)
    return x if options.timeMajor else ops.transpose(x, (1, 0, 2))


def _both_ways(forward: Tensor, backward: Tensor, options: Any) -> list[Tensor]:
    outputs = [_time_first(y, options) for y in (forward, backward)]
    return [ops.concat(outputs, -1)] if options.mergeOutputs else outputs


@converter("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(node: SourceNode, x: Tensor, *operands: Tensor | None) -> Tensor:
    options = node.options("LSTM" if node.type == "LSTM" else "UnidirectionalSequenceLSTM")
    if getattr(options, "kernelType", 0) == schema.LSTMKernelType.BASIC:
        raise UnsupportedError("is the basic kernel of old converters, which is not supported")
    if getattr(options, "diagonalRecurrentTensors", False):
        raise UnsupportedError("has diagonal recurrent weights, which are not supported")
    if len(operands) not in (19, 23):
        raise ModelError(f"needs 20 or 24 inputs, but got {1 + len(operands)}")
    layer = _Lstm.of(operands[:17], operands[17:19], operands[19:])
    if node.type == "LSTM":
        require_rank(x, "an input", 2)
        return ops.squeeze(layer.run(ops.unsqueeze(x, 0), options), 0)
    return _time_first(layer.run(_time_first(x, options), options), options)


@converter("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(node: SourceNode, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    options = node.options("BidirectionalSequenceLSTM")
    if len(operands) != 47:
        raise ModelError(f"needs 48 inputs, but got {1 + len(operands)}")
    _refuse_auxiliary(operands[38:])
    x = _time_first(x, options)
    forward = _Lstm.of(operands[:17], operands[34:36]).run(x, options)
    return _both_ways(forward, _Lstm.of(operands[17:34], operands[36:38]).run(x, options, is_reversed=True), options)


def _refuse_auxiliary(operands: Sequence[Tensor | None]) -> None:
    if any(x.count != 0 for x in _given(operands)):
        raise UnsupportedError("has an auxiliary input, which is not supported")


def _rnn(x: Tensor, operands: Sequence[Tensor], options: Any, *, is_reversed: bool = False) -> Tensor:
    weights, recurrent, bias, hidden = operands
    matrix, activation = _joined([recurrent]), fused_activation(options)

    def advance(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [activation(ops.add(ops.matmul(state[0], matrix), step))]

    return _over_time(advance, ops.add(ops.matmul(x, _joined([weights])), bias), [hidden], bias.shape, is_reversed)


@converter("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(node: SourceNode, x: Tensor, weights: Tensor, recurrent: Tensor, bias: Tensor, hidden: Tensor) -> Tensor:
    options = node.options("SequenceRNN")
    return _time_first(_rnn(_time_first(x, options), [weights, recurrent, bias, hidden], options), options)


@converter("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(node: SourceNode, x: Tensor, *operands: Tensor) -> list[Tensor]:
    options = node.options("BidirectionalSequenceRNN")
    _refuse_auxiliary(operands[8:])
    x = _time_first(x, options)
    return _both_ways(_rnn(x, operands[:4], options), _rnn(x, operands[4:8], options, is_reversed=True), options)

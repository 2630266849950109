"""RNN, GRU and LSTM. The products with the input, for all steps and directions, are one matmul before the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, fixed_shape, require_rank
from tensorkiln.frontends.onnx.operators.quantization import quantize_dynamically
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.activations import elu, hard_sigmoid, leaky_relu, softsign, thresholded_relu
from tensorkiln.ops.nn.recurrent import Activation, Cell, run_over_time
from tensorkiln.ops.quantized.qdq import dequantize
from tensorkiln.sizes import Size

#: By name in lower case: the function, and the defaults of as many of alpha and beta as it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: ops.maximum(x, 0), ()),
    "tanh": (partial(ops.elementwise, "tanh"), ()),
    "sigmoid": (partial(ops.elementwise, "sigmoid"), ()),
    "softplus": (partial(ops.elementwise, "softplus"), ()),
    "softsign": (softsign, ()),
    "affine": (lambda x, alpha, beta: ops.add(ops.multiply(x, alpha), beta), (1, 0)),
    "leakyrelu": (leaky_relu, (0.01,)),
    "thresholdedrelu": (thresholded_relu, (1,)),
    "scaledtanh": (lambda x, alpha, beta: ops.multiply(ops.elementwise("tanh", ops.multiply(x, beta)), alpha), (1, 1)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "elu": (elu, (1,)),
}


#: The next state, given the cell, the number of its direction, a step's input projection and the state.
_Advance: TypeAlias = Callable[[Cell, int, Tensor, Sequence[Tensor]], Sequence[Tensor]]


@converter("RNN", ignorable=["output_sequence"])
def rnn(
    node: SourceNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
) -> list[Tensor]:
    def advance(cell: Cell, direction: int, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return cell.rnn(projected, state)

    layer = _Layer(node, x, w, r, gates=1)
    return layer.run(advance, ["tanh"], ops.add(*layer.biases(bias)), lengths, [hidden])


@converter("GRU", ignorable=["output_sequence"])
def gru(
    node: SourceNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
) -> list[Tensor]:
    layer, is_reset_late = _Layer(node, x, w, r, gates=3), node.flag("linear_before_reset")
    input_bias, state_bias = layer.biases(bias)

    def advance(cell: Cell, direction: int, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return cell.gru(projected, state, ops.index_axis(state_bias, 0, direction) if is_reset_late else None)

    hoisted = input_bias if is_reset_late else ops.add(input_bias, state_bias)
    return layer.run(advance, ["sigmoid", "tanh"], hoisted, lengths, [hidden])


@converter("LSTM", ignorable=["output_sequence"])
def lstm(
    node: SourceNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> list[Tensor]:
    return _lstm(_Layer(node, x, w, r, gates=4), bias, lengths, hidden, memory, peepholes)


@converter("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(
    node: SourceNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
) -> list[Tensor]:
    """The whole input is quantised once, and the hidden state at each step. The weights are stored transposed."""

    def weights(codes: Tensor, *parameters: Tensor) -> Tensor:
        directions, _, width = fixed_shape(codes, "weights", 3)
        # One for each column, and no broadcast, so that the directions' columns can be joined and stay quantised.
        columns = (
            ops.constant(np.broadcast_to(node.known(each).reshape(directions, -1, 1), (directions, width, 1)).copy())
            for each in parameters
        )
        return dequantize(ops.transpose(codes, [0, 2, 1]), *columns)

    def rounded(x: Tensor) -> Tensor:
        return dequantize(*quantize_dynamically(node, x))

    layer = _Layer(node, rounded(x), weights(w, w_scale, w_zero), weights(r, r_scale, r_zero), gates=4)
    return _lstm(layer, bias, lengths, hidden, memory, peepholes, rounded)


def _lstm(
    layer: _Layer,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    as_operand: Activation = lambda hidden: hidden,
) -> list[Tensor]:
    peepholes = peepholes and layer.checked(peepholes, "peepholes", [layer.directions, 3 * layer.size])
    # Indexed here, since a loop's body takes its own copy of a constant, which would leave the input looking unused.
    by_direction = [peepholes and ops.index_axis(peepholes, 0, direction) for direction in range(layer.directions)]

    def advance(cell: Cell, direction: int, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        state = [as_operand(state[0]), state[1]]
        return cell.lstm(projected, state, by_direction[direction], is_coupled=layer.node.flag("input_forget"))

    return layer.run(advance, ["sigmoid", "tanh", "tanh"], ops.add(*layer.biases(bias)), lengths, [hidden, memory])


class _Layer:
    """What the three have in common. It works with time as the first axis, and keeps the state in the compute type."""

    def __init__(self, node: SourceNode, x: Tensor, w: Tensor, r: Tensor, gates: int) -> None:
        require_rank(x, "an input", 3)
        require_rank(r, "recurrent weights", 3)
        self.node, self.dtype = node, x.dtype
        self.direction_name = node.choice("direction", ["forward", "reverse", "bidirectional"], "forward")
        self.directions = 2 if self.direction_name == "bidirectional" else 1
        self.is_batch_first = node.flag("layout")
        self.size = node.integer("hidden_size") if node.has("hidden_size") else r.shape[2]
        self.width = gates * self.size
        require_rank(w, "weights", 3)
        self.w = self.checked(w, "weights", [self.directions, self.width, w.shape[2]])
        self.r = self.checked(r, "recurrent weights", [self.directions, self.width, self.size])
        self.x = self._swapped(self.checked(x, "an input", [*x.shape[:2], w.shape[2]]))
        self.steps, self.batch = self.x.shape[:2]

    def checked(self, x: Tensor, what: str, shape: Sequence[Size]) -> Tensor:
        require_rank(x, what, len(shape))
        if x.dtype is not self.dtype or not x.dtype.is_float:
            raise ModelError(f"needs floats of one type, but got {what} of {x.dtype} for an input of {self.dtype}")
        return ops.cast(ops.with_shape(x, shape), x.dtype.computed)

    def biases(self, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """For the products with the input, and with the state."""
        shape = [self.directions, 2 * self.width]
        both = self.checked(bias or ops.full(shape, 0, self.dtype), "a bias", shape)
        return ops.narrow(both, 1, 0, self.width), ops.narrow(both, 1, self.width, self.width)

    def run(
        self,
        advance: _Advance,
        defaults: Sequence[str],
        bias: Tensor,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
    ) -> list[Tensor]:
        columns = self.directions * self.width
        weights = ops.transpose(ops.reshape(self.w, [columns, self.w.shape[2]]), [1, 0])
        products = ops.add(ops.matmul(self.x, weights), ops.reshape(bias, [columns]))
        states = [self._initial(state) for state in initial]
        lengths = lengths and self._checked_lengths(lengths)
        runs = []
        for direction, cell in enumerate(self._cells(defaults)):
            projected = ops.narrow(products, 2, direction * self.width, self.width)
            state = [ops.index_axis(x, 0, direction) for x in states]
            step, is_reversed = partial(advance, cell, direction), self.direction_name == "reverse" or direction == 1
            runs.append(run_over_time(step, projected, state, lengths, is_reversed=is_reversed))
        outputs, *finals = zip(*runs, strict=True)
        output = ops.stack(outputs, 1)
        results = [ops.move_axis(output, 2, 0) if self.is_batch_first else output]
        results += (self._swapped(ops.stack(final, 0)) for final in finals)
        return [ops.cast(result, self.dtype) for result in results]

    def _cells(self, defaults: Sequence[str]) -> Iterator[Cell]:
        node = self.node
        names = [name.lower() for name in node.texts("activations", [*defaults] * self.directions)]
        if len(names) < len(defaults) * self.directions or not set(names) <= set(_ACTIVATIONS):
            raise ModelError(f"needs {len(defaults)} known activations for each direction, but has {', '.join(names)}")
        # Each activation takes the next alpha and the next beta, if it has a use for them.
        parameters = [iter(node.numbers(name, [])) for name in ("activation_alpha", "activation_beta")]
        activations = [_activation(name, parameters) for name in names]
        bound = node.number("clip", 0)
        clip: Activation = (lambda x: ops.clip(x, -bound, bound)) if node.has("clip") else (lambda x: x)
        for number in range(self.directions):
            own = activations[number * len(defaults) :][: len(defaults)]
            yield Cell(ops.transpose(ops.index_axis(self.r, 0, number), [1, 0]), own, clip)

    def _initial(self, state: Tensor | None) -> Tensor:
        shape = [self.directions, self.batch, self.size]
        if state is None:
            return ops.full(shape, 0, self.dtype.computed)
        require_rank(state, "an initial state", 3)
        return self.checked(self._swapped(state), "an initial state", shape)

    def _checked_lengths(self, lengths: Tensor) -> Tensor:
        lengths = ops.with_shape(lengths, [self.batch])
        # A negative length counts as one too many.
        excessive = ops.select(ops.less(lengths, 0), self.steps + 1, lengths)
        (longest,) = ops.as_sizes(ops.reduce("maximum", excessive, [0]))
        ops.require(sizes.at_most(longest, self.steps), "needs each sequence's length to be from 0 to {0}", self.steps)
        return ops.unsqueeze(lengths, 1)

    def _swapped(self, x: Tensor) -> Tensor:
        return ops.transpose(x, [1, 0, 2]) if self.is_batch_first else x


def _activation(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    function, defaults = _ACTIVATIONS[name]
    values = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
    return lambda x: function(x, *values)

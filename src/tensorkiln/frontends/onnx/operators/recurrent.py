"""RNN, GRU and LSTM. The products with the input, for all steps and directions, are one matmul before the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.operators.control import reversed_along_first, row
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.builders import Turn, loop
from tensorkiln.sizes import Size

Activation: TypeAlias = Callable[[Tensor], Tensor]

#: By name in lower case: the function, and the defaults of as many of alpha and beta as it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: ops.maximum(x, 0), ()),
    "tanh": (partial(ops.elementwise, "tanh"), ()),
    "sigmoid": (partial(ops.elementwise, "sigmoid"), ()),
    "softplus": (partial(ops.elementwise, "softplus"), ()),
    "softsign": (lambda x: ops.divide(x, ops.add(ops.elementwise("absolute", x), 1)), ()),
    "affine": (lambda x, alpha, beta: ops.add(ops.multiply(x, alpha), beta), (1, 0)),
    "leakyrelu": (lambda x, alpha: ops.select(ops.less(x, 0), ops.multiply(x, alpha), x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.select(ops.less(alpha, x), x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: ops.multiply(ops.elementwise("tanh", ops.multiply(x, beta)), alpha), (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: _clipped(ops.add(ops.multiply(x, alpha), beta), 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: ops.select(ops.less(x, 0), ops.multiply(ops.elementwise("expm1", x), alpha), x), (1,)),
}


class Direction(NamedTuple):
    """What a cell needs for one direction."""

    number: int
    #: `[hidden, gates * hidden]`.
    weights: Tensor
    activations: Sequence[Activation]
    clip: Activation


#: The next state, the hidden one first, given the input's share of the gates and the state.
Cell: TypeAlias = Callable[[Direction, Tensor, Sequence[Tensor]], Sequence[Tensor]]


@converter("RNN", harmless=["output_sequence"])
def rnn(
    node: SourceNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
) -> list[Tensor]:
    def cell(direction: Direction, given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [direction.activations[0](direction.clip(ops.add(ops.matmul(state[0], direction.weights), given)))]

    layer = _Layer(node, x, w, r, gates=1)
    return layer.run(cell, ["tanh"], ops.add(*layer.biases(bias)), lengths, [hidden])


@converter("GRU", harmless=["output_sequence"])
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
    part = layer.part

    def cell(direction: Direction, given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (hidden,), (f, g), weights = state, direction.activations, direction.weights
        if is_reset_late:
            own = ops.add(ops.matmul(hidden, weights), row(state_bias, direction.number))
        else:
            own = ops.matmul(hidden, part(weights, 0, 2))
        update, reset = (f(direction.clip(ops.add(part(own, gate), part(given, gate)))) for gate in range(2))
        if is_reset_late:
            remembered = ops.multiply(reset, part(own, 2))
        else:
            remembered = ops.matmul(ops.multiply(reset, hidden), part(weights, 2))
        new = g(direction.clip(ops.add(remembered, part(given, 2))))
        return [ops.add(ops.multiply(ops.subtract(1, update), new), ops.multiply(update, hidden))]

    hoisted = input_bias if is_reset_late else ops.add(input_bias, state_bias)
    return layer.run(cell, ["sigmoid", "tanh"], hoisted, lengths, [hidden])


@converter("LSTM", harmless=["output_sequence"])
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
    layer = _Layer(node, x, w, r, gates=4)
    peepholes = peepholes and layer.checked(peepholes, "peepholes", [layer.directions, 3 * layer.size])

    def cell(direction: Direction, given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (hidden, memory), (f, g, h) = state, direction.activations
        sums = ops.add(ops.matmul(hidden, direction.weights), given)

        def gate(number: int, seen: Tensor) -> Tensor:
            total = layer.part(sums, number)
            if peepholes is not None:
                total = ops.add(total, ops.multiply(seen, layer.part(row(peepholes, direction.number), number)))
            return f(direction.clip(total))

        # The gates lie in the order input, output, forget, cell.
        admit = gate(0, memory)
        keep = ops.subtract(1, admit) if node.flag("input_forget") else gate(2, memory)
        memory = ops.add(ops.multiply(keep, memory), ops.multiply(admit, g(direction.clip(layer.part(sums, 3)))))
        return [ops.multiply(gate(1, memory), h(memory)), memory]

    return layer.run(cell, ["sigmoid", "tanh", "tanh"], ops.add(*layer.biases(bias)), lengths, [hidden, memory])


class _Layer:
    """What the three have in common. It works with time as the first axis, and keeps the state in a wide type."""

    def __init__(self, node: SourceNode, x: Tensor, w: Tensor, r: Tensor, gates: int) -> None:
        require_rank(x, "an input", 3)
        require_rank(r, "recurrent weights", 3)
        self.node, self.dtype = node, x.dtype
        self.way = node.choice("direction", ["forward", "reverse", "bidirectional"], "forward")
        self.directions = 2 if self.way == "bidirectional" else 1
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

    def part(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return ops.narrow(x, -1, first * self.size, count * self.size)

    def biases(self, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """For the products with the input, and with the state."""
        shape = [self.directions, 2 * self.width]
        both = self.checked(bias or ops.full(shape, 0, self.dtype), "a bias", shape)
        return ops.narrow(both, 1, 0, self.width), ops.narrow(both, 1, self.width, self.width)

    def run(
        self, cell: Cell, usual: Sequence[str], bias: Tensor, lengths: Tensor | None, initial: Sequence[Tensor | None]
    ) -> list[Tensor]:
        columns = self.directions * self.width
        weights = ops.transpose(ops.reshape(self.w, [columns, self.w.shape[2]]), [1, 0])
        products = ops.add(ops.matmul(self.x, weights), ops.reshape(bias, [columns]))
        states = [self._initial(state) for state in initial]
        lengths = lengths and self._checked_lengths(lengths)
        outcomes = []
        for direction in self._each_direction(usual):
            given = ops.narrow(products, 2, direction.number * self.width, self.width)
            outcomes.append(self._sweep(cell, direction, given, [row(x, direction.number) for x in states], lengths))
        outputs, *finals = zip(*outcomes, strict=True)
        output = ops.stack(outputs, 1)
        results = [ops.move_axis(output, 2, 0) if self.is_batch_first else output]
        results += (self._swapped(ops.stack(final, 0)) for final in finals)
        return [ops.cast(result, self.dtype) for result in results]

    def _sweep(
        self, cell: Cell, direction: Direction, given: Tensor, initial: Sequence[Tensor], lengths: Tensor | None
    ) -> list[Tensor]:
        """The hidden state of every step, and the last state."""
        is_reversed = self.way == "reverse" or direction.number == 1

        def step(iteration: Size, state: list[Tensor]) -> Turn:
            time = self.steps - 1 - iteration if is_reversed else iteration
            following = cell(direction, row(given, time), state)
            if lengths is None:
                return Turn(following, following[:1])
            is_live = ops.less(time, lengths)
            kept = [ops.select(is_live, new, old) for new, old in zip(following, state, strict=True)]
            return Turn(kept, [ops.select(is_live, following[0], 0)])

        finals, (outputs,) = loop(step, initial, self.steps)
        if lengths is not None:
            # The standard is silent on an empty sequence. ONNX Runtime gives zeros.
            finals = [ops.select(ops.less(0, lengths), final, 0) for final in finals]
        return [reversed_along_first(outputs) if is_reversed else outputs, *finals]

    def _each_direction(self, usual: Sequence[str]) -> Iterator[Direction]:
        node = self.node
        names = [name.lower() for name in node.texts("activations", [*usual] * self.directions)]
        if len(names) < len(usual) * self.directions or not set(names) <= set(_ACTIVATIONS):
            raise ModelError(f"needs {len(usual)} known activations for each direction, but has {', '.join(names)}")
        # Each activation takes the next alpha and the next beta, if it has a use for them.
        parameters = [iter(node.numbers(name, [])) for name in ("activation_alpha", "activation_beta")]
        activations = [_activation(name, parameters) for name in names]
        bound = node.number("clip", 0)
        clip: Activation = (lambda x: _clipped(x, -bound, bound)) if node.has("clip") else (lambda x: x)
        for number in range(self.directions):
            own = activations[number * len(usual) :][: len(usual)]
            yield Direction(number, ops.transpose(row(self.r, number), [1, 0]), own, clip)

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


def _clipped(x: Tensor, lowest: float, highest: float) -> Tensor:
    return ops.minimum(ops.maximum(x, lowest), highest)

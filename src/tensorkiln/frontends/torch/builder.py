"""Building a network from an FX graph: its inputs, the symbols in their shapes, and its signatures.

`torch.export`, the regions of `torch.compile`, `train_step` and eager operators all import their graphs this way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import constant_of
from tensorkiln.frontends.torch.symbols import example_of, expression_of, guess_of, is_fixed
from tensorkiln.frontends.torch.translation import Translation
from tensorkiln.graph import Graph, Network, Signature, Tensor, TensorType, building
from tensorkiln.ops.special.fft import Complex
from tensorkiln.runtime.torch_tensors import dtype_of
from tensorkiln.sizes import Size, Symbol

#: The last input of a seeded network that draws random numbers.
SEED = "random seed"
#: The suffix of the output that holds the new value of a mutated input.
UPDATED = ".updated"
#: The origins of the nodes that check and arrange the inputs.
INPUT_ORIGINS = ("inputs",)


class NetworkBuilder(Translation):
    """Add the inputs in order and bind the placeholders; `run` the nodes while `building` the graph; then `finish`."""

    def __init__(self, *, is_seeded: bool = False) -> None:
        super().__init__()
        self.graph = Graph()
        self.seed = Tensor(TensorType(INT64, ()), name=SEED) if is_seeded else None

    def add_input(self, name: str, type: TensorType) -> Tensor:
        self.graph.inputs.append(tensor := Tensor(type, name=name))
        return tensor

    def add_placeholders(self, placeholders: Mapping[str, Node]) -> None:
        """Adds and binds a row-major input for each, under its key."""
        types = {name: input_type(name, example_of(x).dtype, example_of(x).shape) for name, x in placeholders.items()}
        self.bind_inputs({node: self.add_input(name, types[name]) for name, node in placeholders.items()})

    def bind_inputs(self, inputs: Mapping[Node, Tensor]) -> None:
        """Binds PyTorch's symbols to the inputs' sizes, and checks those sizes against each other."""
        tensors = {node: x for node, x in inputs.items() if isinstance(example_of(node), torch.Tensor)}
        with building(self.graph, INPUT_ORIGINS):
            pairs: list[tuple[Any, Size]] = []
            for node, x in inputs.items():
                seen = example_of(node)
                pairs += zip(seen.shape, x.shape, strict=True) if node in tensors else [(seen, ops.as_sizes(x)[0])]
            for number, size in sorted(pairs, key=lambda pair: not expression_of(pair[0]).is_Symbol):
                self.symbols.bind(number, size)
            for node, x in inputs.items():
                if isinstance(number := example_of(node), torch.SymInt):
                    message = f"was exported for '{x.name}' to be {{1}}, but got {{0}}"
                    ops.require_equal(ops.as_sizes(x)[0], self.symbols.size(expression_of(number)), message)
            for node, x in tensors.items():
                self.values[node] = ops.with_shape(x, self.symbols.shape(example_of(node).shape))

    def bind_integer(self, number: Any, scalar: Tensor) -> None:
        """Binds a `SymInt` or a `SymBool` to the value of a scalar input."""
        guess = 1 if scalar.dtype is BOOL else guess_of(number)
        with building(self.graph, INPUT_ORIGINS):
            self.symbols.bind(number, ops.read_size(scalar, ops.any_integer(scalar.name, guess)))

    def bind_constant(self, placeholder: Node, weight: torch.Tensor, name: str = "") -> None:
        with building(self.graph, INPUT_ORIGINS):
            self.values[placeholder] = constant = constant_of(weight)
        if isinstance(constant, Tensor):
            constant.name = name

    def finish(self, outputs: Mapping[str, Tensor]) -> Network:
        if any(isinstance(output, Complex) for output in outputs.values()):
            raise UnsupportedError("a complex result is not supported. `torch.view_as_real` makes a real one of it")
        graph = self.graph
        graph.outputs = list(outputs.values())
        graph.tidy()
        if self.seed is not None and self.seed.uses:
            graph.inputs.append(self.seed)
        inputs = [_signature(tensor.name, tensor.type) for tensor in graph.inputs]
        return Network(graph, inputs, [_signature(name, tensor.type) for name, tensor in outputs.items()])


def new_seed() -> int:
    """From PyTorch's generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def input_type(name: str, dtype: torch.dtype, shape: Sequence[int | torch.SymInt]) -> TensorType:
    """Each dynamic size is a symbol of its own."""
    own = (
        int(number) if is_fixed([number]) else Symbol(f"{name}[{axis}]", guess=guess_of(number)).size
        for axis, number in enumerate(shape)
    )
    return TensorType(dtype_of(dtype), tuple(own))


def axis_labels(name: str, type: TensorType) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else f"{name}[{axis}]" for axis, size in enumerate(type.shape))


def _signature(name: str, type: TensorType) -> Signature:
    return Signature(name, type, axis_labels(name, type))

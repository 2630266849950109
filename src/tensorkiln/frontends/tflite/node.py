"""A TFLite operator as converters see it: its options, its fused activation and its operands' sizes and codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ai_edge_litert import schema_py_generated as schema

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import checked_axis, clamped
from tensorkiln.frontends.tflite.file import Declaration, Operation, Subgraph
from tensorkiln.frontends.tflite.tensors import is_quantized
from tensorkiln.graph import Tensor
from tensorkiln.ops.special.fft import Complex
from tensorkiln.sizes import Size

if TYPE_CHECKING:
    from tensorkiln.frontends.tflite.scopes import Scope


class Variable(NamedTuple):
    """The handle of a resource variable."""

    name: str


Value: TypeAlias = Tensor | Complex | Variable

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "RELU": lambda x: ops.maximum(x, 0),
    "RELU_N1_TO_1": lambda x: ops.clip(x, -1, 1),
    "RELU6": lambda x: ops.clip(x, 0, 6),
    "TANH": partial(ops.elementwise, "tanh"),
}
_FUSED = {getattr(schema.ActivationFunctionType, name): function for name, function in ACTIVATIONS.items()}


class SourceNode:
    def __init__(self, operation: Operation, name: str, scope: Scope) -> None:
        self.operation, self.type, self.name, self.scope = operation, operation.type, name, scope

    @property
    def output_count(self) -> int:
        return len(self.operation.outputs)

    @property
    def output_type(self) -> DType:
        return self.operation.outputs[0].dtype

    def options(self, family: str) -> Any:
        """The schema's `<family>OptionsT`. As in the interpreter, options of another family count as left out."""
        kind = getattr(schema, f"{family}OptionsT")
        return self.operation.options if isinstance(self.operation.options, kind) else kind()

    def quantized_input(self, index: int) -> Declaration | None:
        declared = self.operation.inputs[index]
        return declared if declared and is_quantized(declared) else None

    def known_integers(self, x: Tensor) -> list[int]:
        """The elements of an input that decides the graph's structure."""
        if not x.dtype.is_integer:
            raise ModelError(f"needs integers, but got {x.type}")
        if (known := ops.sizes_in(x)) is None or not all(isinstance(size, int) for size in known.flat):
            raise UnsupportedError("takes its axes from a tensor that is not a small constant")
        return list(known.flat)

    def known_axis(self, x: Tensor, rank: int) -> int:
        if x.count != 1:
            raise ModelError(f"needs one axis, but got {x.type}")
        return checked_axis(self.known_integers(x)[0], rank)

    def subgraph(self, index: int) -> Subgraph:
        return self.scope.context.file.subgraph(index)

    def call(self, index: int, inputs: Sequence[Value], *, is_inlined: bool = False) -> list[Value]:
        """Translate a subgraph into the graph that is being built. An inlined one's operators take this one's name."""
        return self.scope.nested(self.subgraph(index), self.name if is_inlined else None).run(inputs)


def fused_activation(options: Any) -> Callable[[Tensor], Tensor]:
    if (activation := _FUSED.get(options.fusedActivationFunction)) is None:
        raise UnsupportedError(f"has the fused activation {options.fusedActivationFunction}, which is not supported")
    return activation


def sizes_from(x: Tensor, what: str, count: int | None = None) -> list[Size]:
    if not x.dtype.is_integer or (count is not None and x.count != count):
        raise ModelError(f"needs {f'{count} ' if count else ''}integers for {what}, but got {x.type}")
    return [clamped(size) for size in ops.as_sizes(x)]


def integers_in(vector: Any) -> list[int]:
    """A vector among the options, which is None if it is left out."""
    return [] if vector is None else list(vector[: 2 * ops.constants.SMALL].tolist())

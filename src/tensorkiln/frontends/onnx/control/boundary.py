"""Sequences and optionals among a model's inputs and outputs. `part_name` says how they become tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, Array, DType
from tensorkiln.errors import NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import DynamicSequence, OptionalValue, StaticSequence, Value
from tensorkiln.frontends.onnx.file.protos import TypeProto, ValueInfoProto
from tensorkiln.frontends.onnx.file.tensors import dtype_of
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.graph import Tensor
from tensorkiln.runtime.artifact.program import ABSENT, part_name


@dataclass(frozen=True)
class Container:
    name: str
    is_optional: bool
    is_sequence: bool
    #: The type of its tensors.
    element: TypeProto

    @staticmethod
    def of(declared: ValueInfoProto) -> Container | None:
        name, type = as_text(declared.name), declared.type
        if is_optional := type.HasField("optional_type"):
            type = type.optional_type.elem_type
        if is_sequence := type.HasField("sequence_type"):
            type = type.sequence_type.elem_type
        if not is_optional and (not is_sequence or type.HasField("map_type")):
            return None
        if not type.HasField("tensor_type"):
            raise UnsupportedError(f"the model's '{name}' is a sequence or an optional of other things than tensors.")
        return Container(name, is_optional, is_sequence, type)

    @property
    def dtype(self) -> DType:
        try:
            return dtype_of(self.element.tensor_type.elem_type)
        except UnsupportedError as error:
            raise UnsupportedError(f"the model's '{self.name}' {error}.") from None

    def declare_item(self, index: int, rank: int) -> ValueInfoProto:
        from onnx import helper

        tensor_type = self.element.tensor_type
        item = helper.make_tensor_value_info(part_name(self.name, index), tensor_type.elem_type, [None] * rank)
        # Exporters often give the tensors of a sequence an empty shape, and mean any.
        if tensor_type.HasField("shape") and (len(tensor_type.shape.dim) == rank or not self.is_sequence):
            item.type.CopyFrom(self.element)
        return item


class Boundary:
    """`fixed_values` must hold the structure of each container among the inputs, and name each among the outputs."""

    def __init__(
        self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto], fixed_values: Mapping[str, Array]
    ) -> None:
        self._inputs = [(declared, Container.of(declared)) for declared in inputs]
        self._outputs = [(declared, Container.of(declared)) for declared in outputs]
        names = dict.fromkeys(container.name for _, container in (*self._inputs, *self._outputs) if container)
        if not names.keys() <= fixed_values.keys():
            raise NeedsValues(names)
        self._ranks = {name: tuple(fixed_values[name].tolist()) for name in names}
        #: Those of tensors.
        self.fixed_values = {name: value for name, value in fixed_values.items() if name not in names}

    def tensor_inputs(self) -> Iterator[ValueInfoProto]:
        for declared, container in self._inputs:
            if container is None:
                yield declared
            elif (ranks := self._ranks[container.name]) != ABSENT:
                yield from (container.declare_item(index, rank) for index, rank in enumerate(ranks))

    def assemble(self, tensors: Sequence[Tensor]) -> list[Value]:
        """The declared inputs, given a tensor for each of `tensor_inputs`."""
        remaining = iter(tensors)

        def value(container: Container | None) -> Value:
            if container and self._ranks[container.name] == ABSENT:
                return OptionalValue()
            if container and container.is_sequence:
                return StaticSequence(container.dtype, tuple(next(remaining) for _ in self._ranks[container.name]))
            return next(remaining)

        return [value(container) for _, container in self._inputs]

    def tensor_outputs(self, results: Sequence[Value]) -> Iterator[tuple[ValueInfoProto, Value]]:
        for (declared, container), result in zip(self._outputs, results, strict=True):
            if container is None:
                yield declared, result
            else:
                yield from ((ValueInfoProto(name=part_name(container.name, part)), x) for part, x in _parts(result))


def _parts(value: Value) -> Iterator[tuple[str | int, Tensor]]:
    is_present, content = (value.is_present, value.content) if isinstance(value, OptionalValue) else (1, value)
    yield "present", ops.from_sizes([is_present], (), BOOL)
    if isinstance(content, Tensor):
        yield "tensor", content
    elif isinstance(content, StaticSequence):
        yield from enumerate(content.items)
    elif isinstance(content, DynamicSequence):
        yield "joined", content.data
        if content.lengths is not None:
            yield from (("axis", ops.constant(content.axis)), ("lengths", content.lengths))

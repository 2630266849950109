"""Strings and maps among a model's inputs and outputs: the tensors that stand for them, and the users' ports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln import ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.strings import EdgeBuilder, MapSequence, MapValue, Text, is_edge_value
from tensorkiln.frontends.onnx.file.protos import TensorProto, TypeProto, ValueInfoProto
from tensorkiln.frontends.onnx.file.tensors import dtype_of
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.graph import Signature, Tensor
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import STRING, EdgeInfo, PortInfo, part_name


class EdgePorts:
    """The declared inputs. One of strings becomes a tensor of int32, and a map a vector of keys and one of values."""

    def __init__(self, inputs: Sequence[ValueInfoProto]) -> None:
        self._declared = inputs
        self._strings: set[str] = set()
        self.tensor_inputs = [self._as_numbers(part) for declared in inputs for part in _parts(declared)]
        #: The names of those that are the caller's own tensors.
        self.unchanged = {as_text(each.name) for each in inputs if not _is_map(each)} - self._strings
        self._maps = [place for place, declared in enumerate(inputs) if _is_map(declared)]

    def adapted(self, options: CompileOptions) -> CompileOptions:
        """An example of a map has no shape, and one by position is for the declared input."""
        if not self._maps:
            return options
        names = {place: declared.name for place, declared in enumerate(self._declared)}
        examples = {
            names.get(key, key) if isinstance(key, int) else key: x for key, x in options.example_shapes.items()
        }
        maps = {names[place] for place in self._maps}
        return replace(options, example_shapes={name: x for name, x in examples.items() if name not in maps})

    def assemble(self, tensors: Sequence[Tensor], edges: EdgeBuilder) -> list[Any]:
        """The declared inputs, given a tensor for each of `tensor_inputs`."""
        parts = (edges.input(x) if x.name in self._strings else x for x in tensors)
        return [_as_map(next(parts), next(parts)) if _is_map(each) else next(parts) for each in self._declared]

    def describe_inputs(self, signatures: Sequence[Signature]) -> list[PortInfo]:
        ports = {each.name: _port(each, is_text=each.name in self._strings) for each in signatures}
        named = ((as_text(declared.name), declared) for declared in self._declared)
        return [map_port(name, each.type) if _is_map(each) else ports[name] for name, each in named]

    def describe(
        self, edges: EdgeBuilder, inputs: Sequence[Signature], outputs: Sequence[Signature], values: Sequence[object]
    ) -> EdgeInfo | None:
        """None if all ports are tensors of numbers."""
        if not (self._strings or self._maps or any(map(is_edge_value, values))):
            return None
        return edges.describe(self.describe_inputs(inputs), list(map(_output_port, outputs, values)), values)

    def _as_numbers(self, declared: ValueInfoProto) -> ValueInfoProto:
        if declared.type.tensor_type.elem_type != TensorProto.STRING:
            return declared
        self._strings.add(as_text(declared.name))
        numbers = ValueInfoProto()
        numbers.CopyFrom(declared)
        numbers.type.tensor_type.elem_type = TensorProto.INT32
        return numbers


def _is_map(declared: ValueInfoProto) -> bool:
    return bool(declared.type.HasField("map_type"))


def _parts(declared: ValueInfoProto) -> Iterator[ValueInfoProto]:
    if not _is_map(declared):
        yield declared
        return
    name, type = as_text(declared.name), declared.type.map_type
    if not type.value_type.HasField("tensor_type"):
        raise UnsupportedError(f"the model's input '{name}' is a map of other things than numbers or strings.")
    for part, element_type in ("keys", type.key_type), ("values", type.value_type.tensor_type.elem_type):
        vector = ValueInfoProto(name=part_name(name, part))
        vector.type.tensor_type.elem_type = element_type
        vector.type.tensor_type.shape.dim.add()
        yield vector


def _as_map(keys: Tensor | Text, values: Tensor | Text) -> MapValue:
    length = tensor_of(keys).shape
    if isinstance(values, Text):
        return MapValue(keys, Text(ops.with_shape(values.places, length), values.pools))
    return MapValue(keys, ops.with_shape(values, length))


def tensor_of(value: Any) -> Any:
    """What stands for an output in the graph."""
    if isinstance(value, MapValue):
        raise UnsupportedError("the model gives a map as an output, which is not supported.")
    return value.places if isinstance(value, Text) else value.rows if isinstance(value, MapSequence) else value


def type_name(element_type: int) -> str:
    try:
        return STRING if element_type == TensorProto.STRING else dtype_of(element_type).label
    except (ModelError, UnsupportedError) as error:
        raise error.__class__(f"an input or an output of the model {error}.") from None


def map_port(name: str, type: TypeProto) -> PortInfo:
    keys, values = type.map_type.key_type, type.map_type.value_type.tensor_type.elem_type
    return {"name": name, "dtype": type_name(values), "shape": [], "key_dtype": type_name(keys)}


def _port(signature: Signature, *, is_text: bool) -> PortInfo:
    dtype = STRING if is_text else signature.type.dtype.label
    return {"name": signature.name, "dtype": dtype, "shape": list(signature.labels)}


def _output_port(signature: Signature, value: object) -> PortInfo:
    port = _port(signature, is_text=isinstance(value, Text))
    if isinstance(value, MapSequence):
        keys = STRING if any(isinstance(key, str) for key in value.keys) else "int64"
        port.update({"shape": [], "is_sequence": True, "key_dtype": keys})
    return port

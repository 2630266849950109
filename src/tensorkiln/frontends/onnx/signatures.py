"""Signatures: the types of a model's inputs and outputs, from its declarations and the options."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends import ports
from tensorkiln.frontends.onnx.file.protos import TypeProto, ValueInfoProto
from tensorkiln.frontends.onnx.file.tensors import dtype_of
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.frontends.ports import DeclaredInput, Labels, own_label
from tensorkiln.graph import Signature, Tensor
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import ANY_RANK

#: What exporters write for "any size". It names nothing.
_ANY = ("", "?", "-1", "None", *ANY_RANK)


def input_signatures(inputs: Sequence[ValueInfoProto], options: CompileOptions) -> list[Signature]:
    return ports.input_signatures([_declared(as_text(each.name), each.type) for each in inputs], options)


def _declared(name: str, type: TypeProto) -> DeclaredInput:
    if (kind := type.WhichOneof("value")) is None:
        raise ModelError(f"the model's input '{name}' has no type.")
    if kind != "tensor_type":
        raise UnsupportedError(f"the model's input '{name}' is of {kind.replace('_', ' ')}, which is not supported.")
    try:
        dtype = dtype_of(type.tensor_type.elem_type)
    except (ModelError, UnsupportedError) as error:
        raise error.__class__(f"the model's input '{name}' {error}.") from None
    return DeclaredInput(name, dtype, labels_of(name, type))


def output_signature(declared: ValueInfoProto, value: object) -> Signature:
    """The type is what the graph computes. Of the declaration, only names for dynamic sizes are kept."""
    name = as_text(declared.name)
    if not isinstance(value, Tensor):
        raise UnsupportedError(f"the model's output '{name}' is a sequence or an optional, but is not declared so.")
    return ports.output_signature(name, value, labels_of(name, declared.type))


def labels_of(name: str, type: TypeProto) -> Labels | None:
    """None if even the rank is not declared."""
    if not type.tensor_type.HasField("shape"):
        return None
    labels: list[int | str] = []
    for axis, dimension in enumerate(type.tensor_type.shape.dim):
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            labels.append(dimension.dim_value)
        else:
            labels.append(own_label(name, axis) if dimension.dim_param in _ANY else as_text(dimension.dim_param))
    return tuple(labels)

"""What a model's file says of its inputs and outputs, for when its graph cannot be built."""

from __future__ import annotations

from pathlib import Path

from onnx import ModelProto, TensorProto, ValueInfoProto

from tensorkiln.frontends.onnx.files import open_model
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.frontends.onnx.reading import declared_inputs, metadata_of
from tensorkiln.frontends.onnx.signatures import Wishes, input_signatures, labels_of
from tensorkiln.frontends.onnx.tensors import dtype_of
from tensorkiln.runtime.artifact import Json


def declared_manifest(source: Path | bytes | ModelProto, wishes: Wishes) -> Json:
    """In the form of an artifact's manifest. The outputs' types are hints, which a compiled graph may overrule."""
    proto, _ = open_model(source)
    inputs = [
        {"name": signature.name, "dtype": signature.type.dtype.label, "shape": list(signature.labels)}
        for signature in input_signatures(declared_inputs(proto), wishes)
    ]
    return {"inputs": inputs, "outputs": list(map(_output, proto.graph.output)), "metadata": metadata_of(proto)}


def _output(declared: ValueInfoProto) -> Json:
    name, dtype = as_text(declared.name), dtype_of(declared.type.tensor_type.elem_type or TensorProto.FLOAT)
    return {"name": name, "dtype": dtype.label, "shape": list(labels_of(name, declared.type) or ())}

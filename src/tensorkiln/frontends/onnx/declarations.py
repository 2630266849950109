"""What a model's file says of its inputs and outputs, for when its graph cannot be built."""

from __future__ import annotations

from collections.abc import Collection

from tensorkiln.frontends.onnx.control.boundary import Container
from tensorkiln.frontends.onnx.file.protos import TensorProto, ValueInfoProto
from tensorkiln.frontends.onnx.file.source import OnnxSource, locations_in, open_model
from tensorkiln.frontends.onnx.file.tensors import dtype_of
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.frontends.onnx.reader import declared_inputs, metadata_of
from tensorkiln.frontends.onnx.signatures import ShapeOptions, input_signatures, labels_of
from tensorkiln.runtime.artifact.format import Json


def declared_manifest(source: OnnxSource, shape_options: ShapeOptions, fed: Collection[str] = ()) -> Json:
    """In the form of an artifact's manifest. The outputs' types are hints, which a compiled graph may overrule."""
    proto, _ = open_model(source)
    declared = declared_inputs(proto, fed)
    tensors = (
        {"name": signature.name, "dtype": signature.type.dtype.label, "shape": list(signature.labels)}
        for signature in input_signatures([each for each in declared if not Container.of(each)], shape_options)
    )
    inputs = [_container(each) or next(tensors) for each in declared]
    return {"inputs": inputs, "outputs": list(map(_output, proto.graph.output)), "metadata": metadata_of(proto)}


def external_locations(source: OnnxSource) -> set[str]:
    """The files that hold a model's weights, as the model names them."""
    return locations_in(open_model(source)[0])


def _container(declared: ValueInfoProto) -> Json | None:
    if (container := Container.of(declared)) is None:
        return None
    return {
        "name": container.name,
        "dtype": container.dtype.label,
        "shape": list(labels_of(container.name, container.element) or ()),
        "is_sequence": container.is_sequence,
        "is_optional": container.is_optional,
    }


def _output(declared: ValueInfoProto) -> Json:
    if described := _container(declared):
        return described
    name, dtype = as_text(declared.name), dtype_of(declared.type.tensor_type.elem_type or TensorProto.FLOAT)
    return {"name": name, "dtype": dtype.label, "shape": list(labels_of(name, declared.type) or ())}

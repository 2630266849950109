"""The ONNX importer's entry point: from a model to a network, or to its declared ports alone."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.boundary import Boundary, Container
from tensorkiln.frontends.onnx.control.edge_ports import EdgePorts, map_port, tensor_of, type_name
from tensorkiln.frontends.onnx.control.strings import EdgeBuilder
from tensorkiln.frontends.onnx.disputes import Readings, settled
from tensorkiln.frontends.onnx.file.protos import ModelProto, TensorProto, ValueInfoProto
from tensorkiln.frontends.onnx.file.source import OnnxSource, locations_in, open_model
from tensorkiln.frontends.onnx.functions import Functions, opsets_of
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.frontends.onnx.scopes import ImportState, Scope
from tensorkiln.frontends.onnx.signatures import input_signatures, labels_of, output_signature
from tensorkiln.frontends.operands import NODE_PREFIX
from tensorkiln.frontends.source import Imported
from tensorkiln.graph import Graph, Network, Tensor, building
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import ANY_RANK, Manifest, PortInfo
from tensorkiln.runtime.files.sources import SourceFiles
from tensorkiln.sizes import symbols_of

_DEFAULTS = CompileOptions()


def read(source: OnnxSource, options: CompileOptions = _DEFAULTS) -> Imported:
    return settled(source, partial(_read, source, options), prefers_onnxruntime=options.follows_onnxruntime)


def _read(source: OnnxSource, options: CompileOptions, readings: Readings) -> Imported:
    fixed_values, fed = options.fixed_values, options.fed_initializers
    proto, storage = open_model(source)
    if isinstance(source, SourceFiles):
        storage.pin_external_data(locations_in(proto))
    opsets, functions = opsets_of(proto), Functions(proto)
    functions.check_supported(proto, opsets)

    boundary = Boundary(declared_inputs(proto, fed), proto.graph.output, fixed_values)
    # A dict that would do for a call will do as an example.
    unfed = overridable_in(proto).difference(fed)
    examples = {key: shape for key, shape in options.example_shapes.items() if key not in unfed}
    options = replace(options, example_shapes=examples, fixed_values=boundary.fixed_values)
    ports = EdgePorts(list(boundary.tensor_inputs()))
    inputs = input_signatures(ports.tensor_inputs, ports.adapted(options))
    if any(signature.labels == ANY_RANK for signature in inputs):
        raise NeedsValues(())
    graph = Graph(Tensor(signature.type, name=signature.name) for signature in inputs)
    edges, names = EdgeBuilder(graph), {x: x.name for x in graph.inputs if x.name in ports.unchanged}
    model = ImportState(storage, functions, edges, names, options.exact_reshapes)
    model.readings, model.metadata = readings, metadata_of(proto)
    for place, x in enumerate(graph.inputs):
        model.has_example |= dict.fromkeys(symbols_of(*x.shape), place in examples or x.name in examples)
    with building(graph):
        values = [
            ops.constant(np.array(fixed_values[x.name]), x.dtype) if x.name in fixed_values else x for x in graph.inputs
        ]
        try:
            results = Scope(model, opsets).run_graph(proto.graph, boundary.assemble(ports.assemble(values, edges)), fed)
        except (ModelError, UnsupportedError) as error:
            if isinstance(error, NeedsValues) or str(error).startswith(NODE_PREFIX):
                raise
            raise type(error)(f"the model {error}.") from None
        given = list(boundary.tensor_outputs(results))
    outputs = [output_signature(declared, tensor_of(result)) for declared, result in given]
    graph.outputs = [tensor for _, result in given if isinstance(tensor := tensor_of(result), Tensor)]
    graph.tidy()
    described = ports.describe(edges, inputs, outputs, [result for _, result in given])
    return Imported(Network(graph, inputs + edges.tables, outputs, model.metadata, described), model.tensors)


def declared_manifest(proto: ModelProto, options: CompileOptions) -> Manifest:
    """The outputs' types are hints, which a compiled graph may overrule."""
    declared = declared_inputs(proto, options.fed_initializers)
    ports = EdgePorts([each for each in declared if not Container.of(each)])
    unfixed = ports.adapted(replace(options, fixed_values={}, fixed_sizes={}))
    tensors = iter(ports.describe_inputs(input_signatures(ports.tensor_inputs, unfixed)))
    inputs = [_container_port(each) or next(tensors) for each in declared]
    return {"inputs": inputs, "outputs": list(map(_output_port, proto.graph.output)), "metadata": metadata_of(proto)}


def declared_inputs(proto: ModelProto, fed: Collection[str] = ()) -> list[ValueInfoProto]:
    """Older files list their weights among the inputs."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    weights.update(tensor.values.name for tensor in proto.graph.sparse_initializer)
    # Those that are fed come last, so that the other inputs keep their positions.
    plain = [declaration for declaration in proto.graph.input if declaration.name not in weights]
    return plain + [declaration for declaration in proto.graph.input if declaration.name in fed]


def overridable_in(proto: ModelProto) -> frozenset[str]:
    """The names of the initialisers that are listed as inputs too."""
    return frozenset(each.name for each in proto.graph.input) - {each.name for each in declared_inputs(proto)}


def metadata_of(proto: ModelProto) -> dict[str, str]:
    return {as_text(entry.key): as_text(entry.value) for entry in proto.metadata_props}


def _container_port(declared: ValueInfoProto) -> PortInfo | None:
    if (container := Container.of(declared)) is None:
        return None
    return {
        "name": container.name,
        "dtype": container.dtype.label,
        "shape": list(labels_of(container.name, container.element) or ()),
        "is_sequence": container.is_sequence,
        "is_optional": container.is_optional,
    }


def _output_port(declared: ValueInfoProto) -> PortInfo:
    if described := _container_port(declared):
        return described
    name, type = as_text(declared.name), declared.type
    if type.HasField("sequence_type"):
        return {**map_port(name, type.sequence_type.elem_type), "is_sequence": True}
    dtype = type_name(type.tensor_type.elem_type or TensorProto.FLOAT)
    return {"name": name, "dtype": dtype, "shape": list(labels_of(name, type) or ())}

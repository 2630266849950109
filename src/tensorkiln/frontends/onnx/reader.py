"""From a model's file to a network."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.blame import PREFIX
from tensorkiln.frontends.onnx.control.boundary import Boundary
from tensorkiln.frontends.onnx.file.protos import ModelProto, ValueInfoProto
from tensorkiln.frontends.onnx.file.source import OnnxSource, locations_in, open_model
from tensorkiln.frontends.onnx.functions import Functions, opsets_of
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.frontends.onnx.scopes import Model, Scope
from tensorkiln.frontends.onnx.signatures import ShapeOptions, input_signatures, output_signature
from tensorkiln.graph import Graph, Network, Tensor, building
from tensorkiln.runtime.artifact.format import ANY_RANK
from tensorkiln.runtime.files.sources import SourceFiles
from tensorkiln.sizes import symbols_of

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Imported:
    network: Network
    #: Each tensor by every name that the file has for it.
    tensors: Mapping[str, Tensor]


def read(
    source: OnnxSource,
    *,
    shapes: Mapping[str, int | Sequence[int]] = _NOTHING,
    example_shapes: Mapping[str | int, Sequence[int]] = _NOTHING,
    fixed_values: Mapping[str, Array] = _NOTHING,
    fixed_sizes: Mapping[tuple[str, int], int] = _NOTHING,
    fed: Collection[str] = (),
    exact_reshapes: Collection[str] = (),
) -> Imported:
    """`shapes` fixes sizes, by input or by dimension; `example_shapes`, by name or position, only guides tuning.

    An input in `fixed_values` stays an input, but the graph holds that value in its place. An initialiser in
    `fed` gives way to the input of its name.
    """
    proto, storage = open_model(source)
    if isinstance(source, SourceFiles):
        storage.pin_external_data(locations_in(proto))
    opsets, functions = opsets_of(proto), Functions(proto)
    functions.check_supported(proto, opsets)

    boundary = Boundary(declared_inputs(proto, fed), proto.graph.output, fixed_values)
    # A dict that would do for a call will do as an example.
    unfed = overridable_in(proto).difference(fed)
    examples = {key: shape for key, shape in example_shapes.items() if key not in unfed}
    shape_options = ShapeOptions(shapes, examples, boundary.fixed_values, fixed_sizes)
    inputs = input_signatures(list(boundary.tensor_inputs()), shape_options)
    if any(signature.labels == ANY_RANK for signature in inputs):
        raise NeedsValues(())
    graph = Graph(Tensor(signature.type, name=signature.name) for signature in inputs)
    model = Model(storage, functions, {tensor: tensor.name for tensor in graph.inputs}, exact_reshapes)
    for place, x in enumerate(graph.inputs):
        model.has_example |= dict.fromkeys(symbols_of(*x.shape), shape_options.has_example(place, x.name))
    with building(graph):
        values = [
            ops.constant(np.array(fixed_values[x.name]), x.dtype) if x.name in fixed_values else x for x in graph.inputs
        ]
        try:
            results = Scope(model, opsets).run_graph(proto.graph, boundary.assemble(values), fed)
        except (ModelError, UnsupportedError) as error:
            if isinstance(error, NeedsValues) or str(error).startswith(PREFIX):
                raise
            raise type(error)(f"the model {error}.") from None
        given = list(boundary.tensor_outputs(results))
    outputs = [output_signature(*pair) for pair in given]
    graph.outputs = [result for _, result in given if isinstance(result, Tensor)]
    graph.tidy()
    return Imported(Network(graph, inputs, outputs, metadata_of(proto)), model.tensors)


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

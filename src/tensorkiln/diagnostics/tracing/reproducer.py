"""Reproducers: a few nodes cut out of an ONNX model, with the values that they were given in a traced run."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tensorkiln import ops
from tensorkiln.diagnostics.tracing.tracer import Tracer
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.frontends.onnx.file.source import open_model
from tensorkiln.frontends.onnx.file.tensors import Storage
from tensorkiln.frontends.onnx.frontend import OnnxFrontend
from tensorkiln.frontends.onnx.graph_utils import bodies_of, name_of, names_read_by

#: From this version on, a weight need not be listed among the inputs.
_OLDEST_FORMAT = 4


def extract(tracer: Tracer, origins: Collection[str]) -> tuple[ModelProto, dict[str, Array]]:
    """A model of these source nodes, and its inputs. A node inside a loop, a branch or a function brings all of it."""
    source = tracer.source
    frontend = source.source.frontend.as_onnx(source.options)
    if not isinstance(frontend, OnnxFrontend):
        raise InputError("nodes are dumped as ONNX, which this format has no converter to. --keep NAME dumps tensors.")
    whole, storage = open_model(frontend.model)
    functions = {(function.domain, function.name) for function in whole.functions}
    nodes = [node for node in whole.graph.node if _holds(node, origins, functions)]
    if not nodes:
        raise InputError("the dispatch only moves data for the compiler's own needs, so it has no nodes to dump.")

    made = [name for node in nodes for name in node.output if name]
    read = dict.fromkeys(name for node in nodes for name in names_read_by(node))
    values = tracer.values([name for name in read if name not in made])
    fixed = {name for name in values if ops.sizes_in(source.tensors[name]) is not None}
    fixed.update(name for name in values if source.tensors[name].is_constant)
    feeds = {name: array for name, array in values.items() if name not in fixed}
    results = [(name, source.tensors[name]) for name in made if name not in read and name in source.tensors]

    graph = helper.make_graph(
        nodes,
        "extract",
        [helper.make_tensor_value_info(name, _type_of(x.dtype), x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info(name, _type_of(x.dtype.numpy), [None] * x.rank) for name, x in results],
        [numpy_helper.from_array(array, name) for name, array in values.items() if name in fixed],
    )
    model = helper.make_model(
        graph,
        opset_imports=whole.opset_import,
        functions=whole.functions,
        ir_version=max(whole.ir_version, _OLDEST_FORMAT),
        producer_name="tensorkiln",
    )
    embed_weights([*model.graph.node, *(node for function in model.functions for node in function.node)], storage)
    return model, feeds


_type_of = helper.np_dtype_to_tensor_dtype


def _holds(node: NodeProto, origins: Collection[str], functions: Collection[tuple[str, str]]) -> bool:
    name = name_of(node)
    if (node.domain, node.op_type) in functions and any(origin.startswith(f"{name}/") for origin in origins):
        return True
    return name in origins or any(_holds(inner, origins, functions) for body in bodies_of(node) for inner in body.node)


def embed_weights(nodes: Iterable[NodeProto], storage: Storage) -> None:
    """Large tensors in attributes and bodies still refer to their places in the whole model's files."""
    for node in nodes:
        bodies: list[GraphProto] = list(bodies_of(node))
        own = [attribute.t for attribute in node.attribute if attribute.type == AttributeProto.TENSOR]
        for tensor in (*own, *(weight for body in bodies for weight in body.initializer)):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(storage.array(tensor), tensor.name))
        embed_weights((inner for body in bodies for inner in body.node), storage)

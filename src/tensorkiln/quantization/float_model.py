"""The float ONNX model as nodes and weights, from which calibration, trial and quantised models are assembled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner, numpy_helper, version_converter

from tensorkiln import ops
from tensorkiln.diagnostics.tracing.reproducer import embed_weights
from tensorkiln.dtypes import FLOAT32, Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.onnx.file.source import LooseModel, OnnxSource, open_model
from tensorkiln.frontends.onnx.functions import opsets_of
from tensorkiln.frontends.onnx.graph_utils import bodies_of, domain_of, names_read_by, sorted_nodes
from tensorkiln.frontends.onnx.operators.tensorflow import replace_erfc
from tensorkiln.frontends.onnx.reader import declared_inputs, read
from tensorkiln.options import CompileOptions
from tensorkiln.quantization.transposes import sink_transposes

#: The first to have a scale for each channel, and the version of the format that came with it.
_MIN_OPSET, _MIN_IR_VERSION = 13, 7
#: Converting between opsets reads axes and shapes, but never a tensor with more elements than this.
_MAX_INLINE_ELEMENTS = 64


class FloatModel:
    """Functions are inlined, the opset can express quantisation, and the weights are still where the file has them."""

    def __init__(self, source: OnnxSource, example_shapes: Mapping[str | int, Sequence[int]]) -> None:
        self._header, self.weights = _split_weights(source)
        graph = self._header.graph
        self.inputs = [port.name for port in graph.input]
        self.outputs = [output.name for output in graph.output]
        self._analyze(graph.node, example_shapes)
        if sunk := sink_transposes(self.nodes, self.constant):
            self.weights |= sunk[1]
            self._analyze(sunk[0], example_shapes)

    def _analyze(self, nodes: Sequence[NodeProto], example_shapes: Mapping[str | int, Sequence[int]]) -> None:
        self.nodes = sorted_nodes(nodes, self.outputs)
        self.names = {*self.weights, *self.inputs, *_names_in(self.nodes)}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in names_read_by(node):
                self.readers[name].append(node)
        whole = self.assemble(self.nodes, {})
        #: The compiler's view of each tensor: its type, its sizes, and whether it is a constant.
        self.tensors = read(whole, CompileOptions(example_shapes=example_shapes)).tensors

    def only_reader(self, name: str) -> NodeProto | None:
        readers = self.readers[name]
        is_alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if is_alone and not domain_of(readers[0]) else None

    def constant(self, name: str) -> Array | None:
        if name in self.weights:
            return self.weights[name]
        tensor = self.tensors.get(name)
        return ops.value_of(tensor) if tensor is not None and tensor.is_constant else None

    def is_activation(self, name: str) -> bool:
        tensor = self.tensors.get(name)
        return tensor is not None and tensor.dtype is FLOAT32 and not tensor.is_constant

    def assemble(
        self,
        nodes: Sequence[NodeProto],
        weights: Mapping[str, Array],
        inputs: Iterable[ValueInfoProto] = (),
        outputs: Iterable[str] = (),
    ) -> LooseModel:
        """A model of these nodes, with these weights, inputs and float outputs beside its own, and nothing unused."""
        model = ModelProto()
        model.CopyFrom(self._header)
        graph = model.graph
        graph.input.extend(inputs)
        added = (name for name in outputs if name not in self.outputs)
        graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in added)
        del graph.node[:]
        graph.node.extend(sorted_nodes(nodes, [output.name for output in graph.output]))
        needed = {name for node in graph.node for name in names_read_by(node)}.union(self.outputs)
        return LooseModel(model, {name: x for name, x in {**self.weights, **weights}.items() if name in needed})


class OnnxBuilder:
    """New nodes and weights for a float model, under names that it does not use."""

    def __init__(self, float_model: FloatModel) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Array] = {}
        self._taken = set(float_model.names)

    def fresh(self, hint: str) -> str:
        while hint in self._taken:
            hint += "_"
        self._taken.add(hint)
        return hint

    def weight(self, hint: str, array: Any) -> str:
        self.weights[name := self.fresh(hint)] = np.asarray(array)
        return name

    def add(self, op_type: str, inputs: Sequence[str], hint: str, **attributes: Any) -> str:
        """Returns the name of the node's result, which is the node's name too."""
        name = self.fresh(hint)
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes inside the branches and loops of these."""
    for body in (body for node in nodes for body in bodies_of(node)):
        yield from body.node
        yield from nested(body.node)


def _names_in(nodes: Sequence[NodeProto]) -> Iterator[str]:
    return (name for node in (*nodes, *nested(nodes)) for name in (node.name, *node.input, *node.output))


def _split_weights(source: OnnxSource) -> tuple[ModelProto, dict[str, Array]]:
    opened, storage = open_model(source)
    model = ModelProto()
    model.CopyFrom(opened)
    graph, weights, inputs = model.graph, storage.weights_of(opened.graph), declared_inputs(opened)
    embed_weights([*graph.node, *(node for function in model.functions for node in function.node)], storage)
    for field in ("initializer", "sparse_initializer", "value_info", "input"):
        graph.ClearField(field)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    graph.input.extend(inputs)
    replace_erfc(graph)
    if not model.functions and opsets_of(model).get("", _MIN_OPSET) >= _MIN_OPSET:
        return model, weights

    # ONNX's tools copy a model several times, so they get its weights as inputs.
    for name, array in weights.items():
        if array.size <= _MAX_INLINE_ELEMENTS:
            graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    ordered = sorted_nodes(graph.node, [output.name for output in graph.output])
    converted = ModelProto()
    converted.CopyFrom(model)
    del converted.graph.node[:]
    converted.graph.node.extend(ordered)
    converted = _upgraded(inliner.inline_local_functions(converted))
    weights |= {tensor.name: numpy_helper.to_array(tensor) for tensor in converted.graph.initializer}

    del model.functions[:], model.opset_import[:], graph.node[:], graph.initializer[:], graph.input[len(inputs) :]
    model.functions.extend(converted.functions)
    model.opset_import.extend(converted.opset_import)
    graph.node.extend(converted.graph.node)
    return model, weights


def _upgraded(model: ModelProto) -> ModelProto:
    if (opset := opsets_of(model).get("", _MIN_OPSET)) >= _MIN_OPSET:
        return model
    try:
        return version_converter.convert_version(model, _MIN_OPSET)
    except Exception as error:  # Its C++ raises several kinds, with no narrower base.
        raise UnsupportedError(
            f"quantised files need opset {_MIN_OPSET}, and ONNX cannot convert this one from opset {opset}: "
            f"{str(error).strip()}\nExport the model with opset {_MIN_OPSET} or later."
        ) from None

"""From a TensorFlow function to ONNX: tf2onnx converts the flat graph's operators, and the bodies are nested again."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from threading import RLock
from types import SimpleNamespace
from typing import Any, NamedTuple

import tensorflow as tf
import tf2onnx.onnx_opset
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper
from tf2onnx import tf_utils
from tf2onnx.graph import Graph
from tf2onnx.handler import tf_op

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.frontends.onnx.graph_utils import names_read_by
from tensorkiln.frontends.onnx.operators.tensorflow import LEFT_BY_TF2ONNX
from tensorkiln.frontends.operands import NODE_PREFIX
from tensorkiln.frontends.tensorflow.corrections import CORRECTIONS
from tensorkiln.frontends.tensorflow.flat_graph import Body, DirectNode, FlatGraph, Value, Variable, placeholder
from tensorkiln.frontends.tensorflow.graph_def import Function, Library
from tensorkiln.frontends.tensorflow.inlining import Inliner
from tensorkiln.frontends.tensorflow.names import name_after_layers, name_after_owners

#: The newest that tf2onnx writes, and the first version of the format whose nodes have metadata.
_OPSETS, _IR_VERSION = {"": 18, "ai.onnx.ml": 3}, 10
#: tf2onnx numbers its names with a global counter.
_lock = RLock()


class Input(NamedTuple):
    name: str
    dtype: tf.DType
    #: A name for each size that varies. None if even the rank is unknown.
    shape: Sequence[int | str] | None


@dataclass(frozen=True)
class Program:
    """A function whose first parameters are the inputs, and whose others are the captures."""

    function: Function
    library: Library
    inputs: Sequence[Input]
    outputs: Sequence[str]
    captures: Sequence[Value] = ()
    #: What stands for each of its nodes that makes a variable or a table.
    resources: Mapping[str, Value] = field(default_factory=dict)
    #: From a node's name to the one that the user knows.
    rename: Callable[[str], str] = str


class Converted(NamedTuple):
    model: LooseModel
    #: The name of the weight for each variable that has become one.
    variables: Mapping[Variable, str]


def convert(program: Program) -> Converted:
    flat = FlatGraph()
    with flat.graph.as_default():
        inputs = [_placeholder_for(each) for each in program.inputs]
        pure_ops = {op for op in (*_handlers(), *LEFT_BY_TF2ONNX, "ListDiff") if _is_pure(op)}
        inliner = Inliner(flat, program.library, pure_ops, program.resources, program.rename)
        values = inliner.inline(program.function, [*inputs, *program.captures])
        results = []
        for name, value in zip(program.outputs, values, strict=True):
            try:
                results.append(flat.tensor(value))
            except UnsupportedError:
                raise UnsupportedError(f"the model's output '{name}' is not a tensor.") from None
    live = flat.upstream(results)
    with _lock, _quiet():
        nodes, constants = _convert_operators(flat, live, results)

    nesting = _Nesting(flat, nodes)
    main = [
        helper.make_node("Identity", [x.name], [y.name], x.name) for x, y in zip(program.inputs, inputs, strict=True)
    ]
    defined = {*constants, *flat.weights, *(x.name for x in inputs)}
    main += nesting.needed_for([x.name for x in results], defined)
    for name, result in zip(program.outputs, results, strict=True):
        main.append(helper.make_node("Identity", [result.name], [name], name))
    name_after_layers(main, {x.name for x in program.inputs})
    declared = [helper.make_tensor_value_info(x.name, _type_of(x.dtype), x.shape) for x in program.inputs]
    given = [_declared(x, name) for name, x in zip(program.outputs, results, strict=True)]
    read = {name for node in main for name in names_read_by(node)}
    graph = helper.make_graph(main, "tensorflow", declared, given, [x for x in constants.values() if x.name in read])
    opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="tf2onnx")
    weights = {name: array for name, array in flat.weights.items() if name in read}
    return Converted(LooseModel(model, weights), {x: name for x, name in flat.variables.items() if name in weights})


def _placeholder_for(declared: Input) -> tf.Tensor:
    if not (declared.dtype.is_floating or declared.dtype.is_integer or declared.dtype.is_bool):
        raise UnsupportedError(
            f"the model's input '{declared.name}' is of {declared.dtype.name}, which is not supported."
        )
    shape = None if declared.shape is None else [size if isinstance(size, int) else None for size in declared.shape]
    return placeholder(declared.dtype, shape, "input")


@cache
def _handlers() -> Mapping[str, tuple[Callable[..., None], Mapping[str, Any]]]:
    assert tf2onnx.onnx_opset  # Importing it has registered them.
    return dict(tf_op.create_mapping(_OPSETS[""], []))


def _is_pure(op: str) -> bool:
    schema = tf.compat.v1.get_default_graph().op_def_for_type(op) if hasattr(tf.raw_ops, op) else None
    return schema is not None and not schema.is_stateful


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _convert_operators(
    flat: FlatGraph, live: Mapping[str, tf.Tensor], results: Sequence[tf.Tensor]
) -> tuple[list[NodeProto], dict[str, TensorProto]]:
    """The nodes in no particular order, and the small constants by name."""
    needed = {tensor.op.name for tensor in live.values()}
    operations = [each for each in flat.graph.get_operations() if each.name in needed]
    _check_supported(operations)
    ends = [*results, *(x for name in live if name in flat.direct_nodes for x in flat.sources(live[name]))]
    protos, _, _, shapes, dtypes, _ = tf_utils.tflist_to_onnx(SimpleNamespace(get_operations=lambda: operations), {})
    graph = Graph(protos, shapes, dtypes, opset=_OPSETS[""], output_names=list(dict.fromkeys(x.name for x in ends)))

    graph.reset_nodes(graph.get_nodes())  # Its index of readers is stale.

    # tf2onnx has put an identity before each output, but for a placeholder.
    identities = (node for node in map(graph.get_node_by_output, graph.outputs) if not node.is_graph_input())
    owners = {node.name: node.inputs[0].name for node in identities}
    with _noting_new_nodes(graph) as added:
        for operation in operations:
            if (node := graph.get_node_by_name(operation.name)) and operation.type in _handlers():
                _convert_node(graph, node, operation)
                owners |= {name: operation.name for name in added if name not in needed}
                added.clear()

    graph.update_proto()
    nodes = [node.op for node in graph.get_nodes() if not node.is_graph_input()]
    name_after_owners(nodes, owners, set(graph.outputs))
    constants = {}
    for node in nodes:
        if node.op_type == "Const":
            constants[node.output[0]] = tensor = next(each.t for each in node.attribute if each.name == "value")
            tensor.name = node.output[0]
        elif node.op_type in LEFT_BY_TF2ONNX:
            kept = [each for each in node.attribute if each.name in LEFT_BY_TF2ONNX[node.op_type]]
            node.ClearField("attribute")
            node.attribute.extend(kept)
    return [node for node in nodes if node.op_type != "Const"], constants


@contextmanager
def _noting_new_nodes(graph: Graph) -> Iterator[list[str]]:
    added, make_node = list[str](), graph.make_node

    def noting(*arguments: Any, **keywords: Any) -> Any:
        added.append((node := make_node(*arguments, **keywords)).name)
        return node

    graph.make_node = noting
    yield added
    del graph.make_node


def _check_supported(operations: Iterable[tf.Operation]) -> None:
    uses, first_users = Counter[str](), dict[str, str]()
    for operation in operations:
        if operation.type not in _handlers() and operation.type not in LEFT_BY_TF2ONNX:
            uses[operation.type] += 1
            first_users.setdefault(operation.type, operation.name)
    if uses:
        listed = "".join(
            f"\n  {op}, in node '{first_users[op]}'" + (f" and {times - 1} more" if times > 1 else "")
            for op, times in sorted(uses.items())
        )
        raise UnsupportedError(f"the model uses TensorFlow operators that Tensorkiln does not support:{listed}")
    for operation in operations:
        for output in operation.outputs:
            if output.dtype.as_datatype_enum not in tf_utils.TF_TO_ONNX_DTYPE or output.dtype in (
                tf.string,
                tf.variant,
            ):
                place = f"{NODE_PREFIX}{operation.name}' ({operation.type})"
                raise UnsupportedError(f"{place} gives a tensor of {output.dtype.name}, which is not supported.")


def _convert_node(graph: Graph, node: Any, operation: tf.Operation) -> None:
    """tf2onnx's own driver would not say which node has failed."""
    function, keywords = _handlers()[operation.type]
    try:
        if operation.type in CORRECTIONS:
            return CORRECTIONS[operation.type](graph, node)
        if keywords and keywords.get("onnx_op"):
            node.type, keywords = keywords["onnx_op"], {**keywords, "tf_op": operation.type}
        return function(graph, node, **keywords, initialized_tables={}, dequantize=False)
    except Exception as error:  # Its handlers check little, and fail in any way.
        shapes = ", ".join(str(x.shape) for x in operation.inputs)
        raise UnsupportedError(
            f"{NODE_PREFIX}{operation.name}' ({operation.type}) has a form that tf2onnx cannot convert, with inputs of "
            f"the shapes {shapes}: {error}"
        ) from error


class _Nesting:
    """A node goes into the outermost graph that needs it. A body's captures are needed by the graph around it."""

    def __init__(self, flat: FlatGraph, nodes: Iterable[NodeProto]) -> None:
        self._direct = flat.direct_nodes
        self._producers = {name: node for node in nodes for name in node.output}

    def needed_for(self, results: Sequence[str], defined: set[str]) -> list[NodeProto]:
        """In an order in which they can run. Their outputs are added to `defined`."""
        nodes, waiting = [], [(name, False) for name in reversed(results)]
        while waiting:
            name, is_ready = waiting.pop()
            if name in defined:
                continue
            direct = self._direct.get(name)
            if direct is None and name not in self._producers:
                raise ModelError(f"tf2onnx has lost the tensor '{name}'.")
            if is_ready:
                nodes.append(self._written(direct, defined) if direct else self._producers[name])
                defined.update(nodes[-1].output)
            elif direct:
                sources = [x.name for x in (*direct.inputs, *direct.captures) if x is not None]
                waiting += [(name, True), *((source, False) for source in reversed(sources))]
            else:
                sources = list(filter(None, names_read_by(self._producers[name])))
                waiting += [(name, True), *((source, False) for source in reversed(sources))]
        return nodes

    def _written(self, node: DirectNode, defined: set[str]) -> NodeProto:
        attributes = {
            key: self._body(f"{node.name}/{key}", value, defined) if isinstance(value, Body) else value
            for key, value in node.attributes.items()
        }
        domain, _, op_type = node.op_type.rpartition(".")
        inputs, outputs = (["" if x is None else x.name for x in side] for side in (node.inputs, node.outputs))
        return helper.make_node(op_type, inputs, outputs, node.name, domain=domain, **attributes)

    def _body(self, name: str, body: Body, outside: set[str]) -> GraphProto:
        nodes = self.needed_for([x.name for x in body.results], outside | {x.name for x in body.parameters})
        # A body's outputs must be its own nodes', and differ.
        ends = [f"{name}:{index}" for index in range(len(body.results))]
        nodes += (helper.make_node("Identity", [x.name], [end], end) for x, end in zip(body.results, ends, strict=True))
        parameters = [_declared(x, x.name) for x in body.parameters]
        return helper.make_graph(nodes, name, parameters, list(map(_declared, body.results, ends)))


def _declared(tensor: tf.Tensor, name: str) -> ValueInfoProto:
    shape = None if tensor.shape.rank is None else tensor.shape.as_list()
    return helper.make_tensor_value_info(name, _type_of(tensor.dtype), shape)


def _type_of(dtype: tf.DType) -> int:
    return int(tf_utils.map_tf_dtype((tf.float32 if dtype == tf.bfloat16 else dtype).as_datatype_enum))

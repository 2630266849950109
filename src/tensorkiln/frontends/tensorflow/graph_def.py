"""Reading `GraphDef` and `FunctionDef` messages, whose nodes name their inputs in two different ways."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import check_made_constant

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
#: These give their first input.
IDENTITIES = ("Identity", "Snapshot", "StopGradient", "PreventGradient", "GuaranteeConst", "DeepCopy", "CheckNumerics")


class Reference(NamedTuple):
    #: The name of a node, or of a parameter.
    source: str
    output: int = 0


@dataclass(frozen=True)
class Function:
    """A function of the library, or a part of the main graph."""

    nodes: Mapping[str, Any]
    #: A parameter hides a node of its name.
    parameters: Sequence[str]
    results: Sequence[str]
    #: The nodes that must run, whether or not a result needs them.
    effects: Sequence[str] = ()

    @staticmethod
    def of(definition: Any) -> Function:
        signature = definition.signature
        return Function(
            {node.name: node for node in definition.node_def},
            [argument.name for argument in signature.input_arg],
            [definition.ret[argument.name] for argument in signature.output_arg],
            list(definition.control_ret.values()),
        )

    def reference(self, text: str) -> Reference:
        """From "node", "node:1" or "node:output_name:1"."""
        source, *place = text.split(":")
        if source not in self.nodes and source not in self.parameters:
            raise ModelError(f"the graph reads {text!r}, which nothing gives.")
        index = int(place[-1]) if place and place[-1].isdecimal() else 0
        if len(place) == 2 and source in self.nodes:
            node = self.nodes[source]
            for output in schema_of(node).output_arg:
                if output.name == place[0]:
                    break
                index += _length(node, output)
        return Reference(source, index)

    def inputs_of(self, node: Any) -> list[Reference]:
        return [self.reference(text) for text in node.input if not text.startswith("^")]

    def origin(self, reference: Reference) -> Reference:
        """Looks through identities."""
        for _ in self.nodes:
            node = None if reference.source in self.parameters else self.nodes[reference.source]
            if node is None or node.op not in IDENTITIES or not node.input:
                break
            reference = self.reference(node.input[0])
        return reference


class Library:
    def __init__(self, graph_def: Any) -> None:
        self._definitions = {definition.signature.name: definition for definition in graph_def.library.function}
        self._functions: dict[str, Function] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def __getitem__(self, name: str) -> Function:
        if name not in self._definitions:
            raise ModelError(f"the graph calls the function {name!r}, which it does not define.")
        if name not in self._functions:
            self._functions[name] = Function.of(self._definitions[name])
        return self._functions[name]

    def callee(self, node: Any) -> str | None:
        """The function, if the node is a plain call."""
        return node.attr["f"].func.name if node.op in CALLS else node.op if node.op in self else None

    def nested(self, node: Any) -> Iterator[Any]:
        """The node, and those of all the functions that it may run."""
        waiting, seen = [node], set[str]()
        while waiting:
            yield (node := waiting.pop())
            named = (function.name for value in node.attr.values() for function in (value.func, *value.list.func))
            for name in {node.op, *named} - seen:
                if name in self:
                    seen.add(name)
                    waiting += self[name].nodes.values()


def schema_of(node: Any) -> Any:
    """A node may call a function by using its name as the operator."""
    if (schema := op_def_registry.get(node.op)) is None and not node.op.startswith("__inference"):
        raise UnsupportedError(f"Node '{node.name}' ({node.op}) is a custom operator, which TensorFlow does not know.")
    return schema or op_def_registry.get(CALLS[0])


def array_of(proto: Any) -> Array:
    dtype = tf.as_dtype(proto.dtype)
    check_made_constant(math.prod(axis.size for axis in proto.tensor_shape.dim) * max(dtype.size, 1))
    return np.asarray(tf.make_ndarray(proto))


def _length(node: Any, output: Any) -> int:
    if output.number_attr:
        return int(node.attr[output.number_attr].i)
    return len(node.attr[output.type_list_attr].list.type) if output.type_list_attr else 1

"""The flat graph: all of a model's operators, those in bodies too, in one TensorFlow graph of plain tensors.

Whatever tf2onnx must not see is a placeholder there: the weights, a body's parameters, and the results of the ONNX
nodes that are written directly, such as `Loop`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError

#: A `tf.Tensor`, an array for a constant, a `Variable`, a `Table` or a `TensorList`.
Value: TypeAlias = Any

#: tf2onnx reads axes, shapes, bounds and fill values, but never a constant with more elements than these.
_MAX_INLINE_INTEGERS, _MAX_INLINE_FLOATS = 64, 4


@dataclass(eq=False)
class Variable:
    """What a resource handle stands for."""

    name: str
    read: Callable[[], Array]
    #: Whether it has to stay a weight that a call can feed, however small it is.
    is_live: bool = False


class Table(NamedTuple):
    keys: Array
    values: Array


class Body(NamedTuple):
    parameters: Sequence[tf.Tensor]
    results: Sequence[tf.Tensor]


class DirectNode(NamedTuple):
    """An ONNX node that tf2onnx has no part in."""

    name: str
    op_type: str
    inputs: Sequence[tf.Tensor | None]
    outputs: Sequence[tf.Tensor]
    #: Some may be of type `Body`.
    attributes: Mapping[str, Any]
    #: What its bodies read from around them.
    captures: Sequence[tf.Tensor]


class FlatGraph:
    """Its methods, like TensorFlow's own builders, need `graph` to be the default graph."""

    def __init__(self) -> None:
        self.graph = tf.Graph()
        #: By the names of their placeholders, as are the direct nodes.
        self.weights: dict[str, Array] = {}
        self.direct_nodes: dict[str, DirectNode] = {}
        #: The name of the weight for each variable that has become one.
        self.variables: dict[Variable, str] = {}
        #: By the identity of an array or a variable, which the entry keeps alive.
        self._known: dict[int, tuple[object, Value]] = {}

    def tensor(self, value: Value) -> tf.Tensor:
        """Each reader gets its own copy of a small constant, since tf2onnx changes some in place."""
        if isinstance(value, np.ndarray):
            if is_inline(value):
                return tf.constant(value)
            return self._once(value, lambda: self._weight("constant", value))
        if not isinstance(value, tf.Tensor):
            raise UnsupportedError(f"takes a {type(value).__name__} where only a tensor is supported")
        return value

    def read(self, variable: Variable) -> Value:
        def load() -> Value:
            array = without_bfloat16(variable.read())
            if is_inline(array) and not variable.is_live:
                return array
            weight = self._weight(variable.name, array)
            self.variables[variable] = weight.name
            return weight

        return self._once(variable, load)

    def direct(
        self,
        op_type: str,
        inputs: Sequence[tf.Tensor | None],
        outputs: Sequence[tf.Tensor],
        captures: Iterable[tf.Tensor] = (),
        **attributes: Any,
    ) -> None:
        """Has an ONNX node give the values of these placeholders."""
        node = DirectNode(self.graph.unique_name(op_type), op_type, inputs, outputs, attributes, list(captures))
        self.direct_nodes |= {output.name: node for output in outputs}

    def sources(self, tensor: tf.Tensor) -> Sequence[tf.Tensor]:
        """What it is computed from."""
        if (node := self.direct_nodes.get(tensor.name)) is None:
            return list(tensor.op.inputs)
        bodies = [body for body in node.attributes.values() if isinstance(body, Body)]
        return [*(x for x in node.inputs if x is not None), *node.captures, *(x for b in bodies for x in b.results)]

    def upstream(self, tensors: Iterable[tf.Tensor]) -> dict[str, tf.Tensor]:
        """These, and all that they depend on."""
        found, waiting = {}, list(tensors)
        while waiting:
            if (tensor := waiting.pop()).name not in found:
                found[tensor.name] = tensor
                waiting += self.sources(tensor)
        return found

    def _weight(self, name: str, array: Array) -> tf.Tensor:
        with self.graph.name_scope(None):
            weight = placeholder(array.dtype, array.shape, valid_name(name))
        self.weights[weight.name] = array
        return weight

    def _once(self, owner: object, make: Callable[[], Value]) -> Value:
        if id(owner) not in self._known:
            self._known[id(owner)] = owner, make()
        return self._known[id(owner)][1]


class Call(Protocol):
    def __call__(self, function: str, arguments: Sequence[Value]) -> list[Value]: ...


@dataclass(frozen=True)
class TfNode:
    """One node of the source, as its handler sees it."""

    op: str
    #: With the defaults that a SavedModel leaves out, and with float32 for bfloat16.
    attributes: Mapping[str, Any]
    flat: FlatGraph
    #: Inlines a function of the library, by name.
    call: Call
    #: The places of a function's results that are just its arguments at those places.
    passed_through: Callable[[str], set[int]] = field(repr=False)

    def function(self, attribute: str) -> str:
        return str(self.attributes[attribute].func.name)


Handler = TypeVar("Handler", bound=Callable[..., Any])

#: A handler gets the node and its inputs, and gives a value or a list. If it gives None, the node is copied as it is.
HANDLERS: dict[str, Callable[..., Any]] = {}


def handler(*ops: str) -> Callable[[Handler], Handler]:
    def register(function: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, function))
        return function

    return register


def placeholder(dtype: Any, shape: Any, name: str = "value") -> tf.Tensor:
    dtype = tf.as_dtype(dtype)
    return tf.raw_ops.Placeholder(dtype=tf.float32 if dtype == tf.bfloat16 else dtype, shape=shape, name=name)


def is_inline(array: Array) -> bool:
    return (
        array.dtype.kind in "OS" or array.size <= (_MAX_INLINE_FLOATS, _MAX_INLINE_INTEGERS)[array.dtype.kind in "iub"]
    )


def without_bfloat16(array: Array) -> Array:
    """tf2onnx would take bfloat16 for float16, which has far less range."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def valid_name(name: str) -> str:
    """TensorFlow's names are ASCII, and start with a letter or a digit."""
    kept = "".join(c if c.isascii() and (c.isalnum() or c in "_./-") else "_" for c in name)
    return kept.lstrip("_./-").rstrip("/") or "unnamed"

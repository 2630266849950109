"""An ONNX node as converters see it: attributes, axes and sizes, and errors that name the node.

Many operators take their sizes and axes from an attribute in old opsets, and from an input in new ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import DynamicSizeError, ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.strings import EdgeBuilder, is_edge_value
from tensorkiln.frontends.onnx.file.protos import AttributeProto, GraphProto, NodeProto
from tensorkiln.frontends.onnx.file.tensors import dtype_of
from tensorkiln.frontends.operands import as_scalar as as_scalar
from tensorkiln.frontends.operands import checked_axes as checked_axes
from tensorkiln.frontends.operands import checked_axis as checked_axis
from tensorkiln.frontends.operands import clamped, naming_errors
from tensorkiln.frontends.operands import require_rank as require_rank
from tensorkiln.graph import Tensor
from tensorkiln.sizes import Size

if TYPE_CHECKING:
    from tensorkiln.frontends.onnx.scopes import Scope

_REQUIRED: Any = object()
#: For each type of attribute, the field that holds its value.
_FIELDS: dict[int, str] = {kind: name.lower() for name, kind in AttributeProto.AttributeType.items()} | {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.TYPE_PROTO: "tp",
}


class SourceNode:
    """An attribute that is asked for without a default must be there."""

    def __init__(self, proto: NodeProto, name: str, opset: int, scope: Scope) -> None:
        self.proto = proto
        self.op_type: str = proto.op_type
        self.name = name
        #: The version of the node's own domain.
        self.opset = opset
        self.scope = scope
        self.attributes = scope.attributes_of(proto)
        #: The names of those whose values have been asked for.
        self.read_attributes: set[str] = set()

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    @property
    def edges(self) -> EdgeBuilder:
        return self.scope.context.edges

    def wants(self, output: int) -> bool:
        """Whether the node asks for this optional output."""
        return output < self.output_count and bool(self.proto.output[output])

    def has(self, name: str) -> bool:
        return name in self.attributes

    def attribute(self, name: str, kind: int, default: Any = _REQUIRED) -> Any:
        """The value of an attribute of that `AttributeProto` type."""
        if (found := self.attributes.get(name)) is None:
            if default is _REQUIRED:
                raise ModelError(f"lacks the attribute '{name}'")
            return default
        self.read_attributes.add(name)
        if found.type != kind:
            wanted, given = (AttributeProto.AttributeType.Name(number).lower() for number in (kind, found.type))
            raise ModelError(f"needs its attribute '{name}' to be of type {wanted}, but it is of type {given}")
        return getattr(found, _FIELDS[kind])

    def integer(self, name: str, default: int = _REQUIRED) -> int:
        return int(self.attribute(name, AttributeProto.INT, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def number(self, name: str, default: float = _REQUIRED) -> float:
        return float(self.attribute(name, AttributeProto.FLOAT, default))

    def integers(self, name: str, default: Sequence[int] = _REQUIRED) -> list[int]:
        return list(self.attribute(name, AttributeProto.INTS, default))

    def numbers(self, name: str, default: Sequence[float] = _REQUIRED) -> list[float]:
        return list(self.attribute(name, AttributeProto.FLOATS, default))

    def text(self, name: str, default: str = _REQUIRED) -> str:
        return as_text(self.attribute(name, AttributeProto.STRING, default))

    def texts(self, name: str, default: Sequence[str] = _REQUIRED) -> list[str]:
        return [as_text(text) for text in self.attribute(name, AttributeProto.STRINGS, default)]

    def choice(self, name: str, choices: Iterable[str], default: str = _REQUIRED) -> str:
        if (chosen := self.text(name, default)) not in (listed := list(choices)):
            raise ModelError(f"needs '{name}' to be one of {', '.join(listed)}, but it is '{chosen}'")
        return chosen

    def dtype(self, name: str, default: DType = _REQUIRED) -> DType:
        return dtype_of(self.integer(name)) if self.has(name) or default is _REQUIRED else default

    def array(self, name: str) -> Array:
        return self.scope.context.storage.array(self.attribute(name, AttributeProto.TENSOR))

    def integer_array(self, name: str, default: Sequence[int] = _REQUIRED) -> Array:
        """Like `integers`, for a list that may have millions."""
        return np.array(self.attribute(name, AttributeProto.INTS, default), np.int64)

    def float_array(self, name: str, default: Sequence[float] = _REQUIRED) -> Array:
        return np.array(self.attribute(name, AttributeProto.FLOATS, default), np.float32)

    def string_array(self, name: str) -> Array:
        return np.array(self.texts(name), object)

    def graph(self, name: str) -> GraphProto:
        graph: GraphProto = self.attribute(name, AttributeProto.GRAPH)
        return graph

    def axis(self, rank: int, name: str = "axis", *, default: int = _REQUIRED) -> int:
        """An attribute that names an axis, checked and counted from the front."""
        return checked_axis(self.integer(name, default), rank)

    def known(self, x: Tensor) -> Array:
        """The value of an input that decides the graph's structure. Raises `NeedsValues` if it comes from the user."""
        if not x.is_constant:
            self.scope.context.specialize_on_value(x)
        return ops.value_of(x)

    def known_integers(self, x: Tensor) -> list[int]:
        if not x.dtype.is_integer:
            raise ModelError(f"needs integers, but got {x.type}")
        return [] if x.count == 0 else [int(number) for number in self.known(x).flat]

    def run_graph(self, graph: GraphProto, inputs: Sequence[Any]) -> list[Any]:
        """Translate one of the node's bodies into the graph that is being built, any number of times."""
        self.scope.context.control.count_body()
        results = self.scope.nested().run_graph(graph, inputs)
        if any(map(is_edge_value, results)):
            raise UnsupportedError("has a body that gives strings or maps, which is not supported")
        return results


def as_text(text: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text


def fixed_shape(x: Tensor, what: str, rank: int) -> list[int]:
    require_rank(x, what, rank)
    if len(fixed := [size for size in x.shape if isinstance(size, int)]) < rank:
        raise DynamicSizeError(f"needs {what} of a fixed shape, but got {x.type}", *x.shape)
    return fixed


def sizes_from(node: SourceNode, name: str, given: Tensor | None) -> list[Size] | None:
    """The elements of the input if there is one, or else those of the attribute of that name."""
    if given is None:
        return list(node.integers(name)) if node.has(name) else None
    if not given.dtype.is_integer and ops.sizes_in(given) is None:
        raise ModelError(f"needs integers for '{name}', but got {given.type}")
    return [clamped(size) for size in ops.as_sizes(given)]


def required_sizes(node: SourceNode, name: str, given: Tensor | None) -> list[Size]:
    if (found := sizes_from(node, name, given)) is None:
        raise ModelError(f"lacks '{name}'")
    return found


def one_size(node: SourceNode, name: str, given: Tensor) -> Size:
    return required_sizes(node, name, as_scalar(given, name))[0]


def axes_from(node: SourceNode, given: Tensor | None, rank: int) -> list[int] | None:
    if given is None and not node.has("axes"):
        return None
    return checked_axes(node.integers("axes") if given is None else node.known_integers(given), rank)


@contextmanager
def naming_node(node: SourceNode, inputs: Sequence[Any]) -> Iterator[None]:
    """Whatever goes wrong in a converter becomes an error that names the node."""
    named = naming_errors(node.name, as_text(node.op_type), inputs, map(as_text, node.attributes))
    with nullcontext() if node.scope.is_builtin else named:
        try:
            yield
        except DynamicSizeError as error:
            if axes := node.scope.context.axes_behind(*error.sizes):
                raise NeedsValues(axes=axes) from None
            raise

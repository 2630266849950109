"""Constants, lazy constant folding, and symbolic shape tensors.

Arithmetic on constants stays in the graph, marked as constant, and runs when a value is asked for: for weights, one at
a time as the artifact is written. Shape arithmetic (Shape, Gather, Concat) is folded at once into symbolic sizes, and
so never costs a dispatch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from tensorkiln.dtypes import BOOL, INT64, Array, DType
from tensorkiln.graph import Interpreter, Node, Operator, Tensor, TensorType, add_node, in_order
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.forms import Map, View
from tensorkiln.sizes import Expression, Index, Shape, Size, flatten

#: Constants of up to this many elements are compared by content, remembered, and take part in size arithmetic.
SMALL = 1024


@dataclass(frozen=True, eq=False)
class Constant(Operator):
    array: Array = field(repr=False)

    def infer(self) -> TensorType:
        return TensorType(DType.of(self.array.dtype), self.array.shape)

    def reference(self) -> Array:
        return self.array

    @property
    def name(self) -> str:
        return f"constant {self.array.tolist()}" if self.array.size <= 8 else "constant"

    @cached_property
    def _key(self) -> object:
        array = self.array
        return (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else id(array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True)
class Sizes(Map):
    """A shape tensor: a few integers that are symbolic sizes."""

    values: tuple[Size, ...]
    shape: tuple[int, ...]
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self) -> Array:
        return np.array(self.values, np.int64).reshape(self.shape)

    def at(self, position: Size) -> Size | None:
        """The element at a position in row-major order, if the position is known or the values are evenly spaced."""
        if isinstance(position, int):
            return self.values[position]
        gaps = {after - before for before, after in pairwise(self.values)} or {0}
        return self.values[0] + gaps.pop() * position if len(gaps) == 1 else None

    def element(self, k: KernelBuilder, index: Index) -> Value:
        position = flatten(index, self.shape)
        if (known := self.at(position)) is not None:
            return k.value(known).to(self.dtype.computed)
        chosen = k.value(self.values[0])
        for slot, size in enumerate(self.values[1:], 1):
            chosen = where(k.value(position).equals(slot), k.value(size), chosen)
        return chosen.to(self.dtype.computed)


@dataclass(frozen=True)
class Iota(Map):
    """0, 1, 2... as int64."""

    length: Size

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.length,))

    def reference(self) -> Array:
        assert isinstance(self.length, int)
        return np.arange(self.length)

    def element(self, k: KernelBuilder, index: Index) -> Value:
        return k.value(index[0])


def apply(operator: Operator, *inputs: Tensor) -> Tensor:
    """Add a node with one result, unless it is arithmetic on sizes that can be done now."""
    if isinstance(operator, Map) and any(isinstance(tensor.operator, Sizes) for tensor in inputs):
        type = operator.infer(*(tensor.type for tensor in inputs))
        assert isinstance(type, TensorType)
        arrays = [sizes_in(tensor) for tensor in inputs]
        if is_small(type) and all(array is not None for array in arrays):
            result = operator.on_sizes(*arrays)  # type: ignore[arg-type]
            if result is not None:
                return from_sizes(np.asarray(result, object).flat, type.shape, type.dtype)
    return add_node(operator, *inputs).output


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    """An array is not copied, and must not change afterwards."""
    with np.errstate(over="ignore"):
        return apply(Constant(np.asarray(value, dtype.numpy if dtype else None)))


def from_sizes(values: Iterable[Size], shape: Shape | None = None, dtype: DType = INT64) -> Tensor:
    """A tensor of these sizes, in row-major order. It is a vector unless a constant shape is given."""
    sizes = tuple(size if isinstance(size, Expression) else int(size) for size in values)
    numbers = (len(sizes),) if shape is None else tuple(size for size in shape if isinstance(size, int))
    if all(isinstance(size, int) for size in sizes):
        wrapped = [(size + 2**63) % 2**64 - 2**63 for size in sizes]
        return constant(np.array(wrapped, np.int64).reshape(numbers).astype(dtype.numpy))
    return apply(Sizes(sizes, numbers, dtype))


def scalar(value: float | Size, dtype: DType) -> Tensor:
    return from_sizes([value], (), dtype) if isinstance(value, Expression) else constant(value, dtype)


def iota(length: Size) -> Tensor:
    return apply(Iota(length))


def value_of(tensor: Tensor) -> Array:
    """Compute a tensor that `is_constant`. The array may be a view of a weight: never write to it."""
    if tensor.known is not None:
        return np.asarray(tensor.known)
    assert tensor.node is not None
    if isinstance(tensor.node.operator, Constant):
        return tensor.node.operator.array

    def needs(node: Node) -> Sequence[Node]:
        return [source.node for source in node.inputs if source.node and source.known is None]

    nodes = list(in_order([tensor.node], needs))
    given = {source: source.known for node in nodes for source in node.inputs if source.known is not None}
    (array,) = Interpreter().run_nodes(nodes, given, [tensor])
    if array.size <= SMALL:
        tensor.known = array
    return array


def number_in(tensor: Tensor) -> float | None:
    """The value of a splat constant, if it is known without computing anything large."""
    while tensor.node and isinstance(tensor.node.operator, View):
        tensor = tensor.node.inputs[0]
    if not tensor.is_constant or 0 in tensor.shape or not is_small(tensor.type) or not _is_cheap(tensor, 6):
        return None
    array = value_of(tensor)
    if array.size > 1 and (content := array.tobytes()) != content[: array.itemsize] * array.size:
        return None
    number: float = (array.astype(tensor.dtype.computed.numpy) if tensor.dtype.is_storage else array).item(0)
    return number


def _is_cheap(tensor: Tensor, depth: int) -> bool:
    """Whether a small constant is not computed from a nearby weight, as a folded bias is."""
    if tensor.known is not None or not tensor.node or not depth:
        return True
    return all(is_small(source.type) and _is_cheap(source, depth - 1) for source in tensor.node.inputs)


def sizes_in(tensor: Tensor) -> Array | None:
    """An object array of the tensor's elements as sizes, if it is small and they are known to be such."""
    if isinstance(operator := tensor.operator, Sizes):
        return object_array(operator.values, operator.shape)
    if not tensor.is_constant or not is_small(tensor.type):
        return None
    array = value_of(tensor).astype(INT64.numpy if tensor.dtype is BOOL else tensor.dtype.computed.numpy)
    if tensor.dtype.is_float and not np.all((np.abs(array) <= 2**31) & (array == np.floor(array))):
        return None
    return object_array([int(number) for number in array.flat], array.shape)


def object_array(values: Sequence[Size], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(values), object)
    array[:] = values
    return array.reshape(shape)


def is_small(type: TensorType) -> bool:
    count = type.count
    return all(isinstance(size, int) for size in type.shape) and isinstance(count, int) and count <= SMALL

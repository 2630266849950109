"""Producer fusion inside one kernel: a stored tensor is loaded, and any other is computed where it is read."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from tensorkiln import ops
from tensorkiln.dtypes import INT64, DType
from tensorkiln.graph import Node, Operator, Tensor
from tensorkiln.host.program import Stored
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.kernel.values import Operand
from tensorkiln.library.plan import Order
from tensorkiln.ops.quantized.table import LookUp
from tensorkiln.schedule.layout import Footprint, any_index, offset_in
from tensorkiln.sizes import Expression, Index, Size, Symbol

#: A tensor that has this many slices holds the results of merged products, as of every layer's keys.
_MANY_SLICES = 6
_MAX_OPEN_STARTS = 4
#: In elements. No access needs to know of more.
_ALIGNMENT = 16


class Locator(Protocol):
    """The buffer assignment, as a kernel sees it."""

    def find(self, tensor: Tensor) -> Stored | None:
        """Where a tensor is, or None if it is to be computed where it is needed."""


class FusedKernel:
    """Builds the elements of tensors in one kernel, and notes the nodes that it inlines and what it reads."""

    def __init__(self, k: KernelBuilder, memory: Locator) -> None:
        self.k = k
        self.memory = memory
        self.nodes: dict[Node, None] = {}
        self.reads: dict[Stored, None] = {}
        #: The values of the symbols that `operator_of` has brought in.
        self.starts: dict[Symbol, int] = {}
        self._operators: dict[Node, Operator] = {}
        self._known: dict[Hashable, Value] = {}

    def operator_of(self, node: Node) -> Operator:
        """On a GPU, where one of many slices starts is an argument, so that their readers can share a kernel."""
        operator = node.operator
        if not (self.k.target.gpu and isinstance(operator, ops.Slice)):
            return operator
        if node not in self._operators:
            (source,) = node.inputs
            siblings = sum(isinstance(reader.operator, ops.Slice) for reader in source.uses)
            if siblings >= _MANY_SLICES and len(self.starts) < _MAX_OPEN_STARTS and self.memory.find(source):
                operator = replace(operator, starts=tuple(map(self._open, operator.starts, source.shape)))
            self._operators[node] = operator
        return self._operators[node]

    def _open(self, start: Size, length: Size) -> Size:
        if not (isinstance(start, int) and isinstance(length, int) and start):
            return start
        unit = math.gcd(start, _ALIGNMENT)
        self.starts[symbol := Symbol("start", below=-(-length // unit))] = start // unit
        return symbol.size * unit

    def element(self, tensor: Tensor, index: Index) -> Value:
        key = self._key(tensor, index)
        if key not in self._known:
            if (number := ops.number_in(tensor)) is not None:
                self._known[key] = self.k.constant(number, tensor.dtype.computed)
            elif stored := self.memory.find(tensor):
                self._known[key] = self.load(stored, index)
            else:
                self._known[key] = self.compute(tensor, index)
        return self._known[key]

    def compute(self, tensor: Tensor, index: Index) -> Value:
        node = tensor.node
        assert node
        operator = self.operator_of(node)
        assert isinstance(operator, ops.Map)
        self.nodes[node] = None
        outer, self.k.origins = self.k.origins, node.origins
        value = operator.element(self.k, index, *(FusedAccessor(self, operand) for operand in node.inputs))
        self.k.origins = outer
        return value

    def remember(self, tensor: Tensor, index: Index, value: Value) -> None:
        self._known[self._key(tensor, index)] = value

    def load(self, stored: Stored, index: Index) -> Value:
        return self.pointer(stored, index)[0]

    def pointer(self, stored: Stored, index: Index) -> Pointer:
        self.reads[stored] = None
        return self.k.buffer(stored.buffer) + offset_in(stored, index)

    def locate(self, tensor: Tensor, index: Index) -> tuple[Stored, Index] | None:
        """Where an element lies, if the tensor is in memory or is a view of one that is."""
        while (stored := self.memory.find(tensor)) is None:
            if not tensor.node or not isinstance(view := self.operator_of(tensor.node), ops.View):
                return None
            self.nodes[tensor.node] = None
            tensor = tensor.node.inputs[0]
            index = view.source_index(index, tensor.shape)
        return stored, index

    def _key(self, tensor: Tensor, index: Index) -> Hashable:
        return tensor, index, self.k.block, self.k.mask


class FusedAccessor:
    """Reads one tensor in a kernel: from `copy` if there is one, and by computing it in any case if `is_made_here`."""

    def __init__(
        self, fused: FusedKernel, tensor: Tensor, copy: Stored | None = None, *, is_made_here: bool = False
    ) -> None:
        self._fused, self.tensor, self.copy, self.is_made_here = fused, tensor, copy, is_made_here
        self.dtype, self.shape = tensor.type

    def __getitem__(self, index: Index) -> Value:
        if self.copy:
            return self._fused.load(self.copy, index)
        return (self._fused.compute if self.is_made_here else self._fused.element)(self.tensor, index)

    def pointer(self, index: Index) -> Pointer:
        location = (self.copy, index) if self.copy else self._fused.locate(self.tensor, index)
        assert location is not None
        return self._fused.pointer(*location)

    def prefetch(self, index: Index) -> None:
        """Start to fetch an element, if it lies in memory."""
        if location := (self.copy, index) if self.copy else self._fused.locate(self.tensor, index):
            self._fused.pointer(*location).prefetch(0, level=2)

    @property
    def storage(self) -> DType:
        return self.pointer((0,) * len(self.shape)).dtype

    @property
    def footprint(self) -> Footprint:
        return self._probe.footprint

    @property
    def nodes(self) -> Iterable[Node]:
        """What is computed for each element."""
        return self._probe.nodes

    @cached_property
    def _probe(self) -> _Probe:
        footprint = Footprint(self.shape, any_index(self.shape))
        probe = _Probe(_ProbeBuilder(self._fused.k, footprint), self._fused.memory, footprint)
        FusedAccessor(probe, self.tensor, self.copy, is_made_here=self.is_made_here)[footprint.index]
        return probe

    @cached_property
    def order(self) -> Order:
        return self.footprint.order()

    def depends_on(self, axis: int) -> bool:
        return self.footprint.depends_on(axis)

    def can_coalesce(self, outer: int, inner: int) -> bool:
        return self.footprint.can_coalesce(outer, inner)


class ResultAccessor:
    """A tensor that the kernel writes, and may read back."""

    def __init__(self, fused: FusedKernel, stored: Stored) -> None:
        self._k, self._stored = fused.k, stored
        self.dtype, self.shape = stored.buffer.dtype, stored.shape

    def __getitem__(self, index: Index) -> Value:
        return self._k.buffer(self._stored.buffer)[offset_in(self._stored, index)]

    def __setitem__(self, index: Index, value: Value) -> None:
        self._k.buffer(self._stored.buffer)[offset_in(self._stored, index)] = value

    def pointer(self, index: Index) -> Pointer:
        return self._k.buffer(self._stored.buffer) + offset_in(self._stored, index)


class _ProbeBuilder(KernelBuilder):
    """A kernel that is thrown away, built only to see what an element does with its index."""

    def __init__(self, real: KernelBuilder, footprint: Footprint) -> None:
        super().__init__(real.target, "probe")
        self._footprint = footprint

    def size(self, value: Value, *, lowest: int = 0, below: Size = 1 << 62) -> Size:
        self._footprint.private.append(size := super().size(value, lowest=lowest, below=below))
        return size

    def size_near(self, value: Value, neighbour: Size, *, below: Size) -> Size:
        return neighbour

    def let(self, index: Size, *, below: Size) -> Size:
        return index

    def value(self, operand: Operand, dtype: DType = INT64) -> Value:
        if isinstance(operand, Expression):
            self._footprint.consulted.append(operand)
        return super().value(operand, dtype)


class _Probe(FusedKernel):
    def __init__(self, k: KernelBuilder, memory: Locator, footprint: Footprint) -> None:
        super().__init__(k, memory)
        self.footprint = footprint

    def load(self, stored: Stored, index: Index) -> Value:
        self.footprint.offsets.append(offset_in(stored, index))
        return self.k.constant(0, stored.buffer.dtype.computed)

    def compute(self, tensor: Tensor, index: Index) -> Value:
        assert tensor.node
        if not isinstance(tensor.node.operator, ops.Elementwise | ops.Cast | LookUp):
            return super().compute(tensor, index)
        self.nodes[tensor.node] = None
        for operand in tensor.node.inputs:
            self.element(operand, index)
        return self.k.constant(0, tensor.dtype.computed)

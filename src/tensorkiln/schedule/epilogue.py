"""Epilogue fusion: the elementwise work that a kernel applies to each element of its result, before it stores any."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from tensorkiln import ops
from tensorkiln.graph import Tensor
from tensorkiln.host.program import Stored
from tensorkiln.kernel import Value
from tensorkiln.library.plan import Order, innermost
from tensorkiln.schedule.fusion import Fusion, Group
from tensorkiln.schedule.half_storage import Storage, store
from tensorkiln.schedule.layout import new_stored, offset_in, order_following
from tensorkiln.schedule.operands import FusedKernel
from tensorkiln.sizes import Index, guess

#: An output in another order is written in place if a vector holds only this many elements, and else is copied.
_MAX_SCATTERED = 4


class FusedEpilogue:
    def __init__(
        self, fused: FusedKernel, group: Group, fusion: Fusion, outputs: Mapping[Tensor, object], storage: Storage
    ) -> None:
        self._storage = storage
        self._fused, self._group, self._fusion, self._outputs = fused, group, fusion, outputs
        needed = {tensor for tensor in group.members if tensor in fusion.stored} | {group.anchor.outputs[0]}
        for tensor in reversed(group.members):
            if tensor in needed and tensor.node:
                needed.update(tensor.node.inputs)
        self.members = [tensor for tensor in group.members if tensor in needed]
        self.writes: dict[Tensor, Stored] = {}

    def placement(self, tensor: Tensor) -> Hashable:
        """All that `arrange` knows of a member from outside the group."""
        if tensor not in self._fusion.stored:
            return None
        return self._fusion.preferred_layouts.get(tensor), tensor in self._outputs, self._storage.get(tensor)

    def arrange(self, order: Order) -> FusedEpilogue:
        """Choose the layouts of what is stored, for a kernel whose loops run in this order."""
        loops = tuple(self._group.index[axis] for axis in order)
        shape = self.members[0].shape
        is_thin = (inner := innermost(order, shape)) is None or guess(shape[inner]) <= _MAX_SCATTERED
        for tensor in self.members:
            if tensor in self._fusion.stored:
                natural = order_following(self._group.members[tensor], loops)
                preferred = self._fusion.preferred_layouts.get(tensor, natural)
                is_free = innermost(preferred, tensor.shape) == innermost(natural, tensor.shape)
                is_scattered = is_thin and tensor in self._outputs
                self.writes[tensor] = new_stored(
                    tensor, preferred if is_free or is_scattered else natural, self._storage.get(tensor)
                )
        return self

    def __call__(self, index: Index, value: Value) -> None:
        fused, indices = self._fused, self._indices(index)
        values = {self.members[0]: value}
        for tensor, position in indices.items():
            assert tensor.node
            fused.nodes[tensor.node] = None
            if tensor not in values:
                is_view = isinstance(tensor.node.operator, ops.View)
                values[tensor] = values[tensor.node.inputs[0]] if is_view else fused.compute(tensor, position)
            fused.remember(tensor, position, values[tensor])
        # All loads come first, since a store might overlap them as far as the code generator knows.
        for tensor, stored in self.writes.items():
            store(fused.k, tensor, stored, indices[tensor], values[tensor])

    def preload(self, index: Index) -> Callable[[Value], None]:
        loaded = [(*each, self._fused.element(*each)) for each in self._operands(index)]

        def finish(value: Value) -> None:
            for each in loaded:
                self._fused.remember(*each)
            self(index, value)

        return finish

    def prefetch_operands(self, index: Index) -> None:
        for operand, position in self._operands(index):
            if ops.number_in(operand) is None and (location := self._fused.locate(operand, position)):
                self._fused.pointer(*location).prefetch(0, level=2)

    def _operands(self, index: Index) -> list[tuple[Tensor, Index]]:
        """What the members read from outside the group."""
        indices = self._indices(index)
        nodes = ((x.node, position) for x, position in indices.items() if x.node and x is not self.members[0])
        return [(operand, position) for node, position in nodes for operand in node.inputs if operand not in indices]

    def prefetch(self, index: Index) -> None:
        """Start to fetch what is written for this element, and what is read for it alone, such as a residual."""
        fused = self._fused
        for tensor, position in self._indices(index).items():
            assert tensor.node
            if tensor in self.writes:
                stored = self.writes[tensor]
                fused.k.buffer(stored.buffer).prefetch(offset_in(stored, position), level=2)
            if tensor is not self.members[0] and isinstance(tensor.operator, ops.Elementwise):
                for operand in (x for x in tensor.node.inputs if x not in self._group.members):
                    location = fused.locate(operand, position)
                    if location and guess(location[0].buffer.count) >= guess(tensor.count):
                        fused.pointer(*location).prefetch(0, level=2)

    def _indices(self, index: Index) -> dict[Tensor, Index]:
        indices = {self.members[0]: index}
        for tensor in self.members[1:]:
            assert tensor.node
            source = next(operand for operand in tensor.node.inputs if operand in indices)
            view = tensor.node.operator
            moved = view.result_index(indices[source], source.shape) if isinstance(view, ops.View) else indices[source]
            assert moved is not None
            indices[tensor] = moved
        return indices

"""Where each tensor lies, and the dispatches that put it there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Tensor, merge_origins
from tensorkiln.host.program import Launch, Step, Stored
from tensorkiln.kernel import Buffer, KernelBuilder
from tensorkiln.library.plan import Order, Read, row_major
from tensorkiln.runtime.hooks import VANISHING_FACTOR
from tensorkiln.schedule.constants import has_vanishing_factor, repeats_elements
from tensorkiln.schedule.context import Context
from tensorkiln.schedule.layout import any_index, is_dense, new_stored, offset_in
from tensorkiln.schedule.operands import Fused, Source
from tensorkiln.schedule.storage import store
from tensorkiln.schedule.walks import Walk
from tensorkiln.sizes import Size, guess


class Places:
    def __init__(
        self, context: Context, inputs: dict[Tensor, Stored], folded: set[Tensor], positions: Mapping[Node, int]
    ) -> None:
        self.context = context
        self.steps: list[Step] = []
        self._places = inputs
        self._folded = folded
        self._positions = positions
        self._copies: dict[tuple[Tensor, Order], Stored] = {}
        self._checked: set[Size] = set()

    def find(self, tensor: Tensor) -> Stored | None:
        if tensor in self._folded and not repeats_elements(tensor):
            return self._weight(tensor, row_major(tensor.rank))
        return None if isinstance(tensor.operator, ops.View) else self._places.get(tensor)

    def provide(self, tensor: Tensor, stored: Stored) -> None:
        self._places[tensor] = stored
        self.context.tensors[stored] = tensor

    def dense(self, tensor: Tensor, order: Order | None = None) -> Stored:
        """The tensor at the start of a buffer, in this order or in row-major. It is copied only if it must be."""
        order = row_major(tensor.rank) if order is None else order
        if tensor in self._folded:
            return self._weight(tensor, order)
        index = any_index(tensor.shape)
        wanted = Stored(tensor.name, Buffer("", tensor.dtype, 0), tensor.shape, order)
        own = self._places.get(tensor)
        place = (own, index) if own else self._fused("probe").locate(tensor, index)
        if place and place[0].buffer.dtype is tensor.dtype and offset_in(*place) == offset_in(wanted, index):
            return replace(wanted, buffer=place[0].buffer)
        return self._shared_copy(tensor, order, "it is needed whole and in order")

    def copy(self, tensor: Tensor, order: Order, reason: str) -> Stored:
        """Add a dispatch that writes the tensor into a new buffer."""
        fused = self._fused("copy")
        source = Source(fused, tensor, self._places.get(tensor))
        return self._store_elements(fused, source, tensor, order, reason)

    def _shared_copy(self, tensor: Tensor, order: Order, reason: str) -> Stored:
        if (tensor, order) not in self._copies:
            self._copies[tensor, order] = self.copy(tensor, order, reason)
        return self._copies[tensor, order]

    def _weight(self, tensor: Tensor, order: Order) -> Stored:
        if (tensor, order) not in self._copies:
            self._copies[tensor, order] = stored = new_stored(tensor, order)
            self.context.tensors[stored] = tensor
            self.context.weights[stored.buffer] = partial(_compute_weight, tensor, order)
        return self._copies[tensor, order]

    def _source(self, fused: Fused, read: Read) -> Source:
        tensor, order = read.tensor, read.order
        if order is None:
            return Source(fused, tensor)
        if tensor in self._folded:
            return Source(fused, tensor, self._weight(tensor, order))
        index = any_index(tensor.shape)
        place = fused.locate(tensor, index)
        has_right_type = place and (read.widens or place[0].buffer.dtype is tensor.dtype)
        if (
            place
            and has_right_type
            and is_dense(offset_in(*place), index, tensor.shape, order[len(order) - read.dense_axes :])
        ):
            return Source(fused, tensor)
        return Source(fused, tensor, self._shared_copy(tensor, order, "the next kernel needs another layout"))

    def _store_elements(
        self, fused: Fused, source: Source, tensor: Tensor, order: Order, reason: str, dtype: DType | None = None
    ) -> Stored:
        stored = new_stored(tensor, order, dtype)
        self.context.tensors[stored] = tensor
        cost = sum(guess(cost_of(node)) for node in source.nodes)
        walk = Walk.of(source, order, joins=True)
        self.context.processor.map_elements(fused.k, walk, partial(store, fused.k, tensor, stored), cost)
        moves_only = all(isinstance(node.operator, ops.View | ops.Concat | ops.Pad) for node in fused.nodes)
        kind = "copy" if moves_only else "elementwise"
        self._launch(
            fused, kind, [stored], 0 if moves_only else cost * tensor.count, (f"stored because {reason}",), tensor
        )
        return stored

    def _fused(self, name: str, node: Node | None = None) -> Fused:
        fused = Fused(KernelBuilder(self.context.target, name.replace(" ", "_")), self)
        if node:
            fused.nodes[node], fused.k.origins = None, node.origins
        return fused

    def _launch(
        self,
        fused: Fused,
        kind: str,
        writes: list[Stored],
        flops: Size,
        remarks: tuple[str, ...],
        of: Tensor | None = None,
    ) -> None:
        nodes = sorted((node for node in fused.nodes if node in self._positions), key=self._positions.__getitem__)
        # A plain number is shared by all who use it, and has all of their origins.
        own = (node for node in nodes if not isinstance(node.operator, ops.View) or ops.number_in(node.output) is None)
        origins = merge_origins(*(node.origins for node in own)) or (of.node.origins if of and of.node else ())
        operators = tuple(node.operator.name for node in nodes)
        remarks += (VANISHING_FACTOR,) if any(map(has_vanishing_factor, nodes)) else ()
        launch = Launch(fused.k.finish(), kind, origins, operators, list(fused.reads), writes, flops, remarks)
        launch.anchors = tuple(origin for origin in fused.k.origins if origin in origins)
        self.context.nodes[launch] = nodes
        for check in self.context.processor.checks_for(nodes, [*fused.reads, *writes]):
            if check.condition not in self._checked:
                self._checked.add(check.condition)
                self.steps.append(check)
        self.steps.append(launch)


def cost_of(node: Node) -> Size:
    assert isinstance(node.operator, ops.Map)
    return node.operator.cost(*(tensor.type for tensor in node.inputs))


def _compute_weight(tensor: Tensor, order: Order) -> Array:
    return np.ascontiguousarray(ops.value_of(tensor).transpose(order))

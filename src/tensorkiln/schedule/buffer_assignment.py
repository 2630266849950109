"""Buffer assignment: where each tensor is stored, which constants become weights, and copies that change layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import Code, Coded, code_of
from tensorkiln.graph import Node, Operator, Tensor, merge_origins
from tensorkiln.host.program import Launch, Step, Stored
from tensorkiln.kernel import Buffer, KernelBuilder
from tensorkiln.library.plan import Order, Read, row_major
from tensorkiln.ops.forms import Folded
from tensorkiln.schedule.half_storage import HalfStorage, store
from tensorkiln.schedule.kernel_cache import Built, KernelCache, Writes
from tensorkiln.schedule.layout import any_index, is_dense, new_stored, offset_in
from tensorkiln.schedule.operands import FusedAccessor, FusedKernel
from tensorkiln.schedule.processor import LoopNest, Processor
from tensorkiln.sizes import Size, guess
from tensorkiln.targets import Target

if TYPE_CHECKING:
    from tensorkiln.schedule.scheduler import Scheduler

VANISHING_FACTOR = Coded("it multiplies by zero, or by next to nothing", Code.VANISHING_FACTOR)


class BufferAssignment:
    """Knows where each tensor is stored, and adds the dispatches that put it there."""

    def __init__(
        self, context: ScheduleContext, inputs: dict[Tensor, Stored], folded: set[Tensor], positions: Mapping[Node, int]
    ) -> None:
        self.context = context
        self.steps: list[Step] = []
        self._stored = inputs
        self._folded = folded
        self._positions = positions
        self._copies: dict[tuple[Tensor, Order, DType | None], Stored] = {}
        self._checked: set[Size] = set()

    def find(self, tensor: Tensor) -> Stored | None:
        if tensor in self._folded and not repeats_elements(tensor):
            return self._weight(tensor, row_major(tensor.rank))
        return None if isinstance(tensor.operator, ops.View) else self._stored.get(tensor)

    def provide(self, tensor: Tensor, stored: Stored) -> None:
        self._stored[tensor] = stored
        self.context.tensors[stored] = tensor

    def dense(self, tensor: Tensor, order: Order | None = None) -> Stored:
        """The tensor at the start of a buffer, in this order or in row-major. It is copied only if it must be."""
        order = row_major(tensor.rank) if order is None else order
        if tensor in self._folded:
            return self._weight(tensor, order)
        index = any_index(tensor.shape)
        wanted = Stored(tensor.name, Buffer("", tensor.dtype, 0), tensor.shape, order)
        own = self._stored.get(tensor)
        location = (own, index) if own else self._fused("probe").locate(tensor, index)
        if location and location[0].buffer.dtype is tensor.dtype and offset_in(*location) == offset_in(wanted, index):
            return replace(wanted, buffer=location[0].buffer)
        return self._shared_copy(tensor, order, Coded("it is needed whole and in order", Code.STORED_WHOLE))

    def copy(self, tensor: Tensor, order: Order, reason: str, dtype: DType | None = None) -> Stored:
        """Add a dispatch that writes the tensor into a new buffer."""
        fused = self._fused("copy")
        source = FusedAccessor(fused, tensor, self._stored.get(tensor))
        return self._store_elements(fused, source, order, reason, dtype)

    def _shared_copy(self, tensor: Tensor, order: Order, reason: str, dtype: DType | None = None) -> Stored:
        if (tensor, order, dtype) not in self._copies:
            self._copies[tensor, order, dtype] = self.copy(tensor, order, reason, dtype)
        return self._copies[tensor, order, dtype]

    def _weight(self, tensor: Tensor, order: Order) -> Stored:
        if (tensor, order, None) not in self._copies:
            self._copies[tensor, order, None] = stored = new_stored(tensor, order)
            self.context.tensors[stored] = tensor
            self.context.weights[stored.buffer] = partial(_compute_weight, tensor, order)
        return self._copies[tensor, order, None]

    def _source(self, fused: FusedKernel, read: Read) -> FusedAccessor:
        tensor, order, storage = read.tensor, read.order, self.context.half_storage
        half = storage.of_copy(tensor) if storage and read.prefers_half and tensor not in self._folded else None
        if half and FusedAccessor(self._fused("probe"), tensor).storage is not half:
            reason = Coded("a matrix unit needs it in 16 bits", Code.STORED_FOR_LAYOUT)
            return FusedAccessor(
                fused, tensor, self._shared_copy(tensor, order or row_major(tensor.rank), reason, half)
            )
        if order is None:
            return FusedAccessor(fused, tensor)
        if tensor in self._folded:
            return FusedAccessor(fused, tensor, self._weight(tensor, order))
        index = any_index(tensor.shape)
        location = fused.locate(tensor, index)
        has_right_type = location and (read.upcasts or location[0].buffer.dtype is tensor.dtype)
        if (
            location
            and has_right_type
            and is_dense(offset_in(*location), index, tensor.shape, order[len(order) - read.dense_axes :])
        ):
            return FusedAccessor(fused, tensor)
        reason = Coded("the next kernel needs another layout", Code.STORED_FOR_LAYOUT)
        return FusedAccessor(fused, tensor, self._shared_copy(tensor, order, reason, half))

    def _store_elements(
        self, fused: FusedKernel, source: FusedAccessor, order: Order | None, reason: str, dtype: DType | None = None
    ) -> Stored:
        """With no order, it is stored as it is read."""
        tensor, built = source.tensor, self._build(fused, _build_elements, self.context.processor, source, order, dtype)
        self.context.tensors[stored := built.writes[tensor]] = tensor
        moves_only = all(isinstance(node.operator, ops.View | ops.Concat | ops.Pad) for node in built.nodes)
        kind, flops = ("copy", 0) if moves_only else ("elementwise", guessed_cost(built.nodes) * tensor.count)
        remark = Coded(f"stored because {reason}", code_of(reason) or Code.STORED)
        self._launch(built, kind, [stored], flops, (remark,), of=tensor)
        return stored

    def _build(self, fused: FusedKernel, function: Callable[..., Writes], *arguments: object) -> Built:
        return self.context.kernels.build(fused, function, *arguments)

    def _fused(self, name: str, node: Node | None = None) -> FusedKernel:
        fused = FusedKernel(KernelBuilder(self.context.target, name.replace(" ", "_")), self)
        if node:
            fused.nodes[node], fused.k.origins = None, node.origins
        return fused

    def _launch(
        self,
        built: Built,
        kind: str,
        writes: list[Stored],
        flops: Size,
        remarks: tuple[str, ...],
        *,
        anchor: Node | None = None,
        of: Tensor | None = None,
        touched: Size | None = None,
    ) -> None:
        nodes = sorted((node for node in built.nodes if node in self._positions), key=self._positions.__getitem__)
        # A plain number is shared by all who use it, and has all of their origins.
        own = (node for node in nodes if not isinstance(node.operator, ops.View) or ops.number_in(node.output) is None)
        origins = merge_origins(*(node.origins for node in own)) or (of.node.origins if of and of.node else ())
        operators = tuple(node.operator.name for node in nodes)
        remarks += (VANISHING_FACTOR,) if any(map(has_vanishing_factor, nodes)) else ()
        launch = Launch(built.kernel, kind, origins, operators, built.reads, writes, flops, remarks, touched=touched)
        launch.anchors = tuple(filter(set(origins).__contains__, anchor.origins)) if anchor else ()
        self.context.nodes[launch] = nodes
        for check in self.context.processor.checks_for(nodes, [*built.reads, *writes]):
            if check.condition not in self._checked:
                self._checked.add(check.condition)
                self.steps.append(check)
        self.steps.append(launch)
        self.context.on_launch(launch)


def _build_elements(
    fused: FusedKernel, processor: Processor, source: FusedAccessor, order: Order | None, dtype: DType | None
) -> Writes:
    stored = new_stored(source.tensor, order or source.order, dtype)
    nest = LoopNest.of(source, stored.order, coalesces=True)
    processor.map_elements(fused.k, nest, partial(store, fused.k, source.tensor, stored), guessed_cost(source.nodes))
    return {source.tensor: stored}


def guessed_cost(nodes: Iterable[Node]) -> int:
    return sum(guess(cost_of(node)) for node in nodes)


def cost_of(node: Node) -> Size:
    assert isinstance(node.operator, ops.Map)
    return node.operator.cost(*(tensor.type for tensor in node.inputs))


def _compute_weight(tensor: Tensor, order: Order) -> Array:
    return np.ascontiguousarray(ops.value_of(tensor).transpose(order))


Handler = Callable[["Scheduler", Node], None]


@dataclass
class ScheduleContext:
    """What the schedules of a graph and of its bodies share."""

    target: Target
    processor: Processor
    #: How to schedule each operator that is no kernel. A handler adds steps, and `provide`s the node's results.
    handlers: Mapping[type[Operator], Handler]
    weights: dict[Buffer, Callable[[], Array]] = field(default_factory=dict)
    #: What the passes have to say of a node, such as why it stayed in float.
    remarks: Mapping[Node, str] = field(default_factory=dict)
    half_storage: HalfStorage | None = None
    kernels: KernelCache = field(default_factory=KernelCache)
    #: Is shown each dispatch as soon as it is built, so that code generation need not wait for the last.
    on_launch: Callable[[Launch], object] = lambda launch: None
    #: For the diagnostics: the nodes inside each dispatch, and the tensor in each buffer.
    nodes: dict[Launch, list[Node]] = field(default_factory=dict)
    tensors: dict[Stored, Tensor] = field(default_factory=dict)


#: A constant may outgrow what it is made from by this many elements and this factor. Past that it is computed in
#: each run, so a broadcast of one number never fills the artifact.
_FREE_ELEMENTS = 1 << 20
_MAX_GROWTH = 8


def find_folded(nodes: Iterable[Node]) -> set[Tensor]:
    """Constant folding: the tensors that are computed at compile time, and stored as weights."""
    made_from: dict[Tensor, int] = {}
    folded = set()
    for node in nodes:
        if not all(tensor.is_constant for tensor in node.outputs) or not all(x in made_from for x in node.inputs):
            continue
        for tensor in node.outputs:
            count = guess(tensor.count)
            is_own_source = isinstance(node.operator, ops.Constant | ops.Pad | Folded)
            source = count if is_own_source else sum(made_from[x] for x in node.inputs)
            if count <= _FREE_ELEMENTS + _MAX_GROWTH * source:
                folded.add(tensor)
            # A broadcast that is too large to store can still be an operand of something that is not.
            if tensor in folded or isinstance(node.operator, ops.View):
                made_from[tensor] = min(source, count)
    return folded


def repeats_elements(tensor: Tensor) -> bool:
    """Whether a chain of views that ends here holds a broadcast, which is better indexed than stored."""
    while tensor.node and isinstance(tensor.node.operator, ops.View):
        if guess(tensor.count) > guess(tensor.node.inputs[0].count):
            return True
        tensor = tensor.node.inputs[0]
    return False


def has_vanishing_factor(node: Node) -> bool:
    """Whether it multiplies by a number so small that fp32 cannot hold its square."""
    factors = map(ops.number_in, node.inputs) if node.operator.kind == "multiply" else ()
    return any(factor is not None and abs(factor) < 1e-19 for factor in factors)

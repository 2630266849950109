"""Operator fusion: which tensors are stored. All the others are computed inside the dispatches that need them.

Every heavy node anchors a dispatch. In epilogue fusion, the elementwise work behind it joins that dispatch, through any
reshapes and transposes, as long as the other operands are ready by then. In producer fusion, the remaining light nodes
are inlined into their readers' loads, unless that would repeat work or a reader needs memory; then they are stored by a
dispatch of their own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkiln import ops
from tensorkiln.errors import Code, Coded
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.library.plan import Order, Plan, Read
from tensorkiln.ops.indexing import Scatter
from tensorkiln.ops.quantized.table import LookUp
from tensorkiln.schedule.layout import any_index, look_through_views, order_following
from tensorkiln.sizes import Index, Symbol, guess

#: What a tensor may cost, counting a load as 1, and still be rematerialised by each of its readers.
_CHEAP = 2
#: Fused loads are built by recursion.
_MAX_DEPTH, _MAX_VIEW_DEPTH = 40, 48
#: Dequantising takes a cast and then this many operations.
_DEQUANTIZING = 2


@dataclass(eq=False)
class Group:
    """An anchor and its epilogue."""

    anchor: Node
    #: Any element of the anchor's result, and the element of each member that is made from it, in order.
    index: Index
    members: dict[Tensor, Index]


@dataclass
class _Demand:
    """What the readers of a tensor ask of it."""

    #: One entry for each distinct way in which a dispatch indexes it.
    paths: set[Hashable] = field(default_factory=set)
    is_repeated: bool = False
    needs_memory: bool = False
    depth: int = 0
    #: The position of the first dispatch that reads it.
    first_use: float = float("inf")

    def add(self, other: _Demand) -> None:
        self.paths |= other.paths
        self.is_repeated |= other.is_repeated
        self.needs_memory |= other.needs_memory
        self.depth, self.first_use = max(self.depth, other.depth), min(self.first_use, other.first_use)


class Fusion:
    def __init__(
        self,
        nodes: Sequence[Node],
        plans: Mapping[Node, Plan],
        folded: set[Tensor],
        outputs: Mapping[Tensor, Order],
        limit: FusionLimit,
    ) -> None:
        self._nodes = [node for node in nodes if not node.outputs or node.outputs[0] not in folded]
        self._plans = plans
        self._outputs = outputs
        self._limit = limit
        self.positions = {node: position for position, node in enumerate(self._nodes)}
        self.groups: dict[Node, Group] = {}
        self.stored: set[Tensor] = set()
        #: The views that readers load from memory, and do not look through.
        self.opaque: set[Tensor] = set()
        #: The layout that a reader would like a stored tensor to have.
        self.preferred_layouts: dict[Tensor, Order] = {}
        #: Why a light node got a dispatch of its own.
        self.reasons: dict[Tensor, str] = {}
        self._group_of: dict[Tensor, Group] = {}
        self._costs: dict[Tensor, int] = {}
        self._grow_epilogues()
        #: The nodes that each begin a step of the host program, in the order in which they run.
        self.sequence = self._choose_stored()

    def reads(self, node: Node) -> Sequence[Read]:
        if node in self._plans:
            return self._plans[node].reads
        return [Read(tensor, is_once=self._is_light(node) or is_sole_update(node)) for tensor in node.inputs]

    def _is_light(self, node: Node) -> bool:
        return isinstance(node.operator, ops.Map) and not node.operator.is_heavy and node not in self._plans

    def _grow_epilogues(self) -> None:
        # For each tensor and symbol, the position of the last dispatch that it waits for.
        ready: dict[Tensor | Symbol, int] = {}
        defined = {symbol for node in self.positions for symbol in node.operator.defines}
        for node, position in self.positions.items():
            operator = node.operator
            if not self._is_light(node):
                ready |= dict.fromkeys((*node.outputs, *operator.defines), position)
                self._limit.read([read.tensor for read in self.reads(node) if read.is_once])
                if node in self._plans or isinstance(operator, ops.Map):
                    result, index = node.outputs[0], any_index(node.outputs[0].shape)
                    self.groups[node] = self._group_of[result] = Group(node, index, {result: index})
                continue
            assert isinstance(operator, ops.Map)
            needs: list[Tensor | Symbol] = [*node.inputs, *(operator.symbols & defined)]
            ready[node.output] = latest = max((ready.get(need, -1) for need in needs), default=-1)
            last = [need for need in needs if ready.get(need, -1) == latest]
            if not self._fuse_into_epilogue(node, last):
                self._limit.read(node.inputs, node.output)
                costs = [self._costs.get(x, int(ops.number_in(x) is None)) for x in node.inputs]
                loads = max(costs) if isinstance(operator, ops.Concat) else sum(costs)
                self._costs[node.output] = loads + guess(operator.cost(*(x.type for x in node.inputs))) * bool(loads)

    def _fuse_into_epilogue(self, node: Node, last: Sequence[Tensor | Symbol]) -> bool:
        """Add the node to an epilogue, if all the operands that come last are that epilogue's current element."""
        if not last or not all(isinstance(need, Tensor) and need in self._group_of for need in last):
            return False
        operands = [need for need in last if isinstance(need, Tensor)]
        group = self._group_of[operands[0]]
        index: Index | None = group.members[operands[0]]
        if any(group.members[operand] != index for operand in operands):
            return False
        if isinstance(node.operator, ops.View):
            index = node.operator.result_index(group.members[operands[0]], operands[0].shape)
        elif not isinstance(node.operator, ops.Elementwise | ops.Cast | LookUp):
            return False
        shared = [x for x in operands if len(x.uses) > 1 or x in self._outputs]
        if not self._limit.admits(group, (x for x in node.inputs if x not in operands), shared):
            return False
        if index is not None:
            group.members[node.output], self._group_of[node.output] = index, group
        return index is not None

    def _choose_stored(self) -> list[Node]:
        demands: dict[Tensor, _Demand] = defaultdict(_Demand)
        times: dict[Node, tuple[float, int]] = {}
        needed = set(self._outputs)
        for node, position in reversed(self.positions.items()):
            if needed.isdisjoint(node.outputs) and not node.operator.has_effect and not node.operator.defines:
                continue
            needed.update(read.tensor for read in self.reads(node))
            if not self._is_light(node):
                self.stored.update(x for x in node.outputs if x in demands or x in self._outputs)
                times[node] = position, len(self._nodes)
                for number, read in enumerate(self.reads(node)):
                    demands[read.tensor].add(
                        _Demand({(node, number)}, needs_memory=not read.is_once, first_use=position)
                    )
                    self._prefer_layout(read)
                continue

            tensor, group = node.output, self._group_of.get(node.output)
            demand, is_view = demands.get(tensor), isinstance(node.operator, ops.View)
            # Rematerialisation: a later reader had better load the int8 behind such a tensor, and dequantise it.
            is_redone = bool(
                group and demand and not demand.needs_memory and self._is_dequantized(tensor, _DEQUANTIZING)
            )
            is_wanted = demand and not is_view and not is_redone and (group or self._must_store(tensor, demand))
            if demand and is_view and not group and self._ends_a_chain(node, demand):
                is_wanted, demand = True, replace(demand, depth=0)
            if tensor in self._outputs or is_wanted:
                self.stored.add(tensor)
                if not group:
                    times[node] = min(position, demand.first_use if demand else position), position
                    self._propagate(node, _Demand({node}, first_use=times[node][0]), demands)
            if group and not is_view:
                own = _Demand({(group, group.members[tensor])}, first_use=self.positions[group.anchor])
                for operand in node.inputs:
                    if self._group_of.get(operand) is not group:
                        demands[operand].add(own)
            if demand and (is_view or tensor not in self.stored):
                self._propagate(node, demand, demands)
        self.preferred_layouts |= self._outputs
        return sorted(times, key=times.__getitem__)

    def _ends_a_chain(self, view: Node, demand: _Demand) -> bool:
        """A view is stored only where a very long chain has nothing else to store, and never if it is the larger."""
        if demand.depth <= _MAX_VIEW_DEPTH or guess(view.output.count) > guess(view.inputs[0].count):
            return False
        self.reasons[view.output] = "the chain of views behind it is very long"
        self.opaque.add(view.output)
        return True

    def _is_dequantized(self, tensor: Tensor, steps: int) -> bool:
        """Whether a member of an epilogue is another's eight-bit codes, cast, shifted and scaled."""
        assert tensor.node
        members = [x for x in tensor.node.inputs if self._group_of.get(x) is self._group_of[tensor]]
        if isinstance(tensor.operator, ops.Cast):
            return members[0].dtype.is_integer and members[0].dtype.itemsize == 1 < tensor.dtype.itemsize
        is_affine = tensor.node.operator.kind in ("add", "subtract", "multiply", "multiply_add") and len(members) == 1
        has_constant = any(look_through_views(x, any_index(x.shape))[0].is_constant for x in tensor.node.inputs)
        return is_affine and steps > 0 and has_constant and self._is_dequantized(members[0], steps - 1)

    def _must_store(self, tensor: Tensor, demand: _Demand) -> bool:
        is_costly = self._costs[tensor] > _CHEAP
        for holds, reason in (
            (demand.needs_memory, "a kernel reads each of its elements many times"),
            (is_costly and len(demand.paths) > 1, Coded("it has several readers", Code.STORED_FOR_READERS)),
            (is_costly and demand.is_repeated, "it is broadcast, so a reader would compute it many times"),
            (demand.depth > _MAX_DEPTH, "the chain of operations behind it is very long"),
            (_is_run_of_pieces(tensor), "it is a part of a concatenation of very many pieces"),
            (tensor in self._limit.must_store, "a kernel for this device can take no more buffers"),
        ):
            if holds:
                self.reasons[tensor] = reason
                return True
        return False

    def _propagate(self, node: Node, demand: _Demand, demands: dict[Tensor, _Demand]) -> None:
        """Propagate a tensor's demand to the operands that it is computed from."""
        operator = node.operator
        keeps_index = isinstance(operator, ops.Elementwise | ops.Cast | LookUp)
        for number, operand in enumerate(node.inputs):
            paths: set[Hashable] = demand.paths if keeps_index else {(path, node, number) for path in demand.paths}
            grows = not keeps_index and guess(node.output.count) > guess(operand.count)
            is_repeated = demand.is_repeated or (grows and not isinstance(operator, ops.Concat | ops.Pad))
            demands[operand].add(_Demand(paths, is_repeated, demand.needs_memory, demand.depth + 1, demand.first_use))

    def _prefer_layout(self, read: Read) -> None:
        if read.order is not None and not read.tensor.is_constant:
            index = any_index(read.tensor.shape)
            source, source_index = look_through_views(read.tensor, index)
            self.preferred_layouts[source] = order_following(source_index, tuple(index[axis] for axis in read.order))


def is_sole_update(node: Node) -> bool:
    """Whether it is a scatter that suits fusion: as parallel as any loop, and into a tensor that nothing else reads."""
    return isinstance(node.operator, Scatter) and node.operator.is_unique and len(node.inputs[0].uses) == 1


#: A kernel finds each element's piece by a binary search, and LLVM's time for that grows faster than the pieces do.
_MAX_PIECES, _RUN = 64, 16
#: So many concatenations that start alike had better share what they have in common.
_MIN_SHARING = 4


@rule(ops.Concat)
def concatenate_in_runs(node: Node) -> Replacement:
    """Runs of pieces are joined first. CSE then shares them between the ever longer concatenations of a DenseNet."""
    pieces, first = node.inputs, node.inputs[0]
    if len(pieces) <= _RUN or node.output.is_constant:
        return None
    alike = {x for x in first.uses if x.operator == node.operator and x.inputs[:_RUN] == pieces[:_RUN]}
    is_shared = len(alike) >= _MIN_SHARING or any(len(x.inputs) == _RUN for x in alike)
    if len(pieces) <= _MAX_PIECES and (not is_shared or first.operator == node.operator):
        return None
    end = len(pieces) // _RUN * _RUN
    runs = (ops.apply(node.operator, *pieces[start : start + _RUN]) for start in range(0, end, _RUN))
    return ops.apply(node.operator, *runs, *pieces[end:])


def _is_run_of_pieces(tensor: Tensor) -> bool:
    node = tensor.node
    if not node or not isinstance(node.operator, ops.Concat) or len(node.inputs) != _RUN:
        return False
    return any(reader.operator == node.operator for reader in tensor.uses)


#: For the operands of a node, and for what an epilogue adds to them. The other arguments are for sizes.
_MAX_LOADED, _MAX_IN_EPILOGUE = 20, 28


class FusionLimit:
    """What bounds fusion on a target. This one has no limit."""

    def __init__(self) -> None:
        #: The light tensors that must be stored, for their readers' sake.
        self.must_store: set[Tensor] = set()

    def read(self, operands: Sequence[Tensor], made: Tensor | None = None) -> None:
        """Note that one dispatch reads these operands, or that a light tensor is `made` from them."""

    def admits(self, group: Hashable, others: Iterable[Tensor], shared: Collection[Tensor]) -> bool:
        """Whether a node may join an epilogue. It reads `others`, and members of which the `shared` may be stored."""
        return True


class ArgumentLimit(FusionLimit):
    """Counts the buffers that fusion gathers in one kernel, since OpenCL promises arguments for only 64 of them."""

    def __init__(self) -> None:
        super().__init__()
        self._loads: dict[Tensor, set[Tensor]] = {}
        self._spent: dict[Hashable, set[Hashable]] = defaultdict(set)

    def read(self, operands: Sequence[Tensor], made: Tensor | None = None) -> None:
        while len(loads := self._loaded(operands)) > _MAX_LOADED:
            largest = max(map(_behind_views, operands), key=lambda x: len(self._loaded([x])))
            if self._loads.pop(largest, None) is None:
                break
            self.must_store.add(largest)
        if made and not isinstance(made.operator, ops.View):
            self._loads[made] = loads

    def admits(self, group: Hashable, others: Iterable[Tensor], shared: Collection[Tensor]) -> bool:
        spent = self._spent[group] | self._loaded(others) | {object() for _ in shared}
        if len(spent) <= _MAX_IN_EPILOGUE:
            self._spent[group] = spent
        return len(spent) <= _MAX_IN_EPILOGUE

    def _loaded(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        sources = (x for x in map(_behind_views, tensors) if ops.number_in(x) is None)
        return {loaded for x in sources for loaded in self._loads.get(x, (x,))}


@rule(ops.Concat)
def concatenate_in_rounds(node: Node) -> Replacement:
    """One kernel cannot take so many pieces."""
    pieces = node.inputs
    if len(pieces) <= _MAX_LOADED:
        return None
    runs = (pieces[start : start + _MAX_LOADED] for start in range(0, len(pieces), _MAX_LOADED))
    return ops.apply(node.operator, *(ops.apply(node.operator, *run) for run in runs))


def _behind_views(tensor: Tensor) -> Tensor:
    while tensor.node and isinstance(tensor.operator, ops.View):
        tensor = tensor.node.inputs[0]
    return tensor

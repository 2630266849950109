"""Keeping count of the buffers that fusion gathers in one kernel, since OpenCL promises room for only 64 of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, Tensor, rule

#: For the operands of a node, and for what an epilogue adds to them. The rest of the room is for sizes.
_MOST_LOADED, _MOST_IN_EPILOGUE = 20, 28


class Budget:
    """Has no limit."""

    def __init__(self) -> None:
        #: The light tensors that must be stored, for their readers' sake.
        self.cut: set[Tensor] = set()

    def read(self, operands: Sequence[Tensor], made: Tensor | None = None) -> None:
        """Note that one dispatch reads these operands, or that a light tensor is `made` from them."""

    def admits(self, group: Hashable, others: Iterable[Tensor], shared: Collection[Tensor]) -> bool:
        """Whether a node may join an epilogue. It reads `others`, and members of which the `shared` may be stored."""
        return True


class KernelBudget(Budget):
    def __init__(self) -> None:
        super().__init__()
        self._loads: dict[Tensor, set[Tensor]] = {}
        self._spent: dict[Hashable, set[Hashable]] = defaultdict(set)

    def read(self, operands: Sequence[Tensor], made: Tensor | None = None) -> None:
        while len(loads := self._loaded(operands)) > _MOST_LOADED:
            greediest = max(map(_behind_views, operands), key=lambda x: len(self._loaded([x])))
            if self._loads.pop(greediest, None) is None:
                break
            self.cut.add(greediest)
        if made and not isinstance(made.operator, ops.View):
            self._loads[made] = loads

    def admits(self, group: Hashable, others: Iterable[Tensor], shared: Collection[Tensor]) -> bool:
        spent = self._spent[group] | self._loaded(others) | {object() for _ in shared}
        if len(spent) <= _MOST_IN_EPILOGUE:
            self._spent[group] = spent
        return len(spent) <= _MOST_IN_EPILOGUE

    def _loaded(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        sources = (x for x in map(_behind_views, tensors) if ops.number_in(x) is None)
        return {loaded for x in sources for loaded in self._loads.get(x, (x,))}


@rule(ops.Concat)
def concatenate_in_rounds(node: Node) -> Replacement:
    """One kernel cannot take so many pieces."""
    pieces = node.inputs
    if len(pieces) <= _MOST_LOADED:
        return None
    runs = (pieces[start : start + _MOST_LOADED] for start in range(0, len(pieces), _MOST_LOADED))
    return ops.apply(node.operator, *(ops.apply(node.operator, *run) for run in runs))


def _behind_views(tensor: Tensor) -> Tensor:
    while tensor.node and isinstance(tensor.operator, ops.View):
        tensor = tensor.node.inputs[0]
    return tensor

"""Loops over values of any kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln import ops
from tensorkiln.errors import NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import Layout, Value, assemble, shared_layout, take_apart
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.graph import Graph, Tensor
from tensorkiln.ops.control.bodies import defined_in, discard, drafting, splice
from tensorkiln.ops.control.builders import Changes, Turn, loop
from tensorkiln.sizes import Size, Symbol

#: The most turns that are written out one by one.
MOST_UNROLLED = 256
#: Once this many bodies have been translated, a loop is written out only if it must be.
_FEW_BODIES = 1024
#: An input of more integers than this is data, and no setting.
_LARGEST_SETTING = 8


Step: TypeAlias = Callable[[Size, Sequence[Value]], Turn[Value]]


def repeat(
    node: SourceNode, turn: Step, initial: Sequence[Value], limit: Size | None, condition: Size = 1, *, role: str = ""
) -> list[Value]:
    """The carried values after the last turn, and then the stacked tensors. `role` tells a node's loops apart.

    Written out turn by turn, a loop may do anything to sequences and ranks. So one that carries a sequence is written
    out if it can be, and any other if it must be.
    """
    paths = node.scope.model.paths

    def step(iteration: Size, state: Sequence[Value]) -> Turn[Value]:
        with paths.in_turn(iteration):
            return turn(iteration, state)

    is_plain = all(isinstance(value, Tensor) for value in initial)
    prefers_unrolling = not is_plain and paths.bodies < _FEW_BODIES
    if prefers_unrolling and (results := _unrolled(step, initial, limit, condition)) is not None:
        return results
    try:
        layouts = [shared_layout([x], set()) for x in initial] if is_plain else _probed_layouts(step, initial)

        def flat_step(iteration: Size, state: list[Tensor]) -> Turn[Tensor]:
            following, elements, goes_on = step(iteration, assemble(layouts, state))
            return Turn(take_apart(layouts, following), elements, goes_on)

        changes = node.scope.model.loop_changes.setdefault((node.name, role), Changes())
        finals, stacks = loop(flat_step, take_apart(layouts, initial), limit, condition, changes)
    except UnsupportedError as error:
        if isinstance(error, NeedsValues) or (results := _unrolled(step, initial, limit, condition)) is None:
            raise
        return results
    return [*assemble(layouts, finals), *stacks]


def _unrolled(step: Step, state: Sequence[Value], limit: Size | None, condition: Size) -> list[Value] | None:
    if not isinstance(limit, int) or not 0 < limit <= MOST_UNROLLED or condition != 1:
        return None
    rows: list[Sequence[Tensor]] = []
    with drafting(Graph()) as body:
        while len(rows) < limit and condition == 1:
            state, elements, condition = step(len(rows), state)
            rows.append(elements)
    if len(rows) < limit and condition != 0:
        discard(body)
        return None
    splice(body)
    return [*state, *(ops.stack(column, 0) for column in zip(*rows, strict=True))]


def _probed_layouts(step: Step, initial: Sequence[Value]) -> list[Layout]:
    """Build a turn only to see what it does to each value."""
    iteration = Symbol("iteration")
    with drafting(Graph()) as body:
        following = step(iteration.size, initial).following
    inner = defined_in(body) | {iteration}
    discard(body)
    return [shared_layout(pair, inner, is_repeated=True) for pair in zip(initial, following, strict=True)]


def demand_settings(node: SourceNode, *tensors: Tensor) -> None:
    """If the tensors follow from a few integer inputs alone, have the model compiled for each value of those."""
    inputs = node.scope.model.inputs
    waiting, seen = list(tensors), set(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.is_constant:
            continue
        if tensor.node is None:
            is_small = isinstance(tensor.count, int) and tensor.count <= _LARGEST_SETTING
            if tensor not in inputs or tensor.dtype.is_float or not is_small:
                return
        elif tensor.node.operator.symbols or tensor.node.operator.graphs:
            return
        else:
            waiting += (source for source in tensor.node.inputs if source not in seen)
            seen.update(tensor.node.inputs)
    if names := [name for tensor, name in inputs.items() if tensor in seen]:
        raise NeedsValues(names)

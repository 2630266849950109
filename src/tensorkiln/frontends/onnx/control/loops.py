"""Translation of loops that carry tensors, sequences or optionals, with unrolling where that is needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln import ops
from tensorkiln.errors import NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import Value, ValueSpec, common_spec, flatten, unflatten
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.graph import Graph, Tensor
from tensorkiln.ops.control.bodies import defined_in, discard, open_body, splice
from tensorkiln.ops.control.if_loop import Iteration, LoopVariance, loop
from tensorkiln.sizes import Size, Symbol

#: The largest trip count that is unrolled.
MAX_UNROLLED = 256
#: Once this many bodies have been translated, a loop is unrolled only if it must be.
_UNROLL_BUDGET = 1024
#: An input of more integers than this is data, and is not specialised on.
_MAX_SPECIALIZED_ELEMENTS = 8


Step: TypeAlias = Callable[[Size, Sequence[Value]], Iteration[Value]]


def repeat(
    node: SourceNode,
    translate: Step,
    initial: Sequence[Value],
    limit: Size | None,
    condition: Size = 1,
    *,
    role: str = "",
) -> list[Value]:
    """The carried values after the last iteration, and then the scan outputs. `role` tells a node's loops apart.

    An unrolled loop may do anything to sequences and ranks. So one that carries a sequence is unrolled if it can be,
    and any other if it must be.
    """
    control = node.scope.context.control

    def step(iteration: Size, state: Sequence[Value]) -> Iteration[Value]:
        with control.in_iteration(iteration):
            return translate(iteration, state)

    is_plain = all(isinstance(value, Tensor) for value in initial)
    prefers_unrolling = not is_plain and control.bodies < _UNROLL_BUDGET
    if prefers_unrolling and (results := _unrolled(step, initial, limit, condition)) is not None:
        return results
    try:
        specs = [common_spec([x], set()) for x in initial] if is_plain else _probed_specs(step, initial)

        def flat_step(iteration: Size, state: list[Tensor]) -> Iteration[Tensor]:
            following, elements, keep_going = step(iteration, unflatten(specs, state))
            return Iteration(flatten(specs, following), elements, keep_going)

        variance = node.scope.context.loop_variance.setdefault((node.name, role), LoopVariance())
        finals, stacks = loop(flat_step, flatten(specs, initial), limit, condition, variance)
    except UnsupportedError as error:
        if isinstance(error, NeedsValues) or (results := _unrolled(step, initial, limit, condition)) is None:
            raise
        return results
    return [*unflatten(specs, finals), *stacks]


def _unrolled(step: Step, state: Sequence[Value], limit: Size | None, condition: Size) -> list[Value] | None:
    if not isinstance(limit, int) or not 0 < limit <= MAX_UNROLLED or condition != 1:
        return None
    rows: list[Sequence[Tensor]] = []
    with open_body(Graph()) as body:
        while len(rows) < limit and condition == 1:
            state, elements, condition = step(len(rows), state)
            rows.append(elements)
    if len(rows) < limit and condition != 0:
        discard(body)
        return None
    splice(body)
    return [*state, *(ops.stack(column, 0) for column in zip(*rows, strict=True))]


def _probed_specs(step: Step, initial: Sequence[Value]) -> list[ValueSpec]:
    """Build an iteration only to see what it does to each value."""
    iteration = Symbol("iteration")
    with open_body(Graph()) as body:
        following = step(iteration.size, initial).following
    inner = defined_in(body) | {iteration}
    discard(body)
    return [common_spec(pair, inner, is_repeated=True) for pair in zip(initial, following, strict=True)]


def specialize_on_inputs(node: SourceNode, *tensors: Tensor) -> None:
    """If the tensors follow from a few integer inputs alone, have the model specialised for each value of those."""
    inputs = node.scope.context.inputs
    waiting, seen = list(tensors), set(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.is_constant:
            continue
        if tensor.node is None:
            is_small = isinstance(tensor.count, int) and tensor.count <= _MAX_SPECIALIZED_ELEMENTS
            if tensor not in inputs or tensor.dtype.is_float or not is_small:
                return
        elif tensor.node.operator.symbols or tensor.node.operator.graphs:
            return
        else:
            waiting += (source for source in tensor.node.inputs if source not in seen)
            seen.update(tensor.node.inputs)
    if names := [name for tensor, name in inputs.items() if tensor in seen]:
        raise NeedsValues(names)

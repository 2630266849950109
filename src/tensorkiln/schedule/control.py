"""`If` and `Loop` as steps of the host program. Their bodies are scheduled like any other graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.host import program
from tensorkiln.host.program import Carried, Merged, Stacked, Stored
from tensorkiln.library.plan import row_major
from tensorkiln.ops.control.operators import If, Loop
from tensorkiln.schedule.layout import new_stored
from tensorkiln.schedule.scheduler import Scheduler


def schedule_if(outer: Scheduler, node: Node) -> None:
    operator = node.operator
    assert isinstance(operator, If)
    captures = _captures(outer, node.inputs)
    then, otherwise = (_inner(outer, body, captures) for body in operator.graphs)
    merged = [
        Merged(first.buffer, second.buffer, result.buffer)
        for first, second, result in zip(then.run(), otherwise.run(), _results(outer, node), strict=True)
    ]
    merged += map(Merged, operator.then.exports, operator.otherwise.exports, operator.merged)
    outer.steps.append(program.If(operator.condition, then.steps, otherwise.steps, merged, node.origins))


def schedule_loop(outer: Scheduler, node: Node) -> None:
    loop = node.operator
    assert isinstance(loop, Loop)
    body, count = loop.body, loop.carried
    initial = [outer.dense(tensor) for tensor in node.inputs[:count]]
    current = [new_stored(tensor, row_major(tensor.rank)) for tensor in body.inputs[:count]]
    inner = _inner(outer, body, [*current, *_captures(outer, node.inputs[count:])])
    given, results = inner.run(), _results(outer, node)

    stages = zip(initial, current, given[:count], results[:count], strict=True)
    carried = [Carried(*(stored.buffer for stored in stage)) for stage in stages]
    for size, following in zip(loop.carried_sizes, body.exports, strict=False):
        carried.append(Carried(size.initial, size.current, following, size.final))

    measured = tuple(zip(body.exports[len(loop.carried_sizes) :], loop.measured, strict=True))
    stacked: list[Stacked] = []
    for tensor, element, result in zip(body.outputs[count:], given[count:], results[count:], strict=True):
        if element.buffer.count != tensor.count:
            element = inner.copy(tensor, element.order, "a loop stacks whole buffers")
        stacked.append(Stacked(element.buffer, result.buffer, () if stacked else measured))
    outer.steps.append(
        program.Loop(
            loop.limit, loop.condition, loop.iteration, loop.turns, inner.steps, carried, stacked, node.origins
        )
    )


def _captures(outer: Scheduler, tensors: Sequence[Tensor]) -> list[Stored]:
    """A body reads a tensor in whatever layout it already has."""
    return [outer.find(tensor) or outer.dense(tensor) for tensor in tensors]


def _inner(outer: Scheduler, body: Graph, places: Sequence[Stored]) -> Scheduler:
    respelled = [replace(stored, shape=tensor.shape) for stored, tensor in zip(places, body.inputs, strict=True)]
    return Scheduler(outer.context, body, respelled)


def _results(outer: Scheduler, node: Node) -> list[Stored]:
    places = [new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs]
    for tensor, stored in zip(node.outputs, places, strict=True):
        outer.provide(tensor, stored)
    return places

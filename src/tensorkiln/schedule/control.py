"""Scheduling control flow: the bodies of `If` and `Loop` get schedulers of their own, on the buffers around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.errors import Code, Coded
from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.host import program
from tensorkiln.host.program import Carried, Merged, Stacked, Stored
from tensorkiln.library.plan import row_major
from tensorkiln.ops.control.if_loop import If, Loop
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
    current = [new_stored(tensor, row_major(tensor.rank)) for tensor in body.inputs[:count]]
    inner = _inner(outer, body, [*current, *_captures(outer, node.inputs[count:])], count)
    is_mutable = [tensor in inner.updated for tensor in body.inputs[:count]]
    reason = Coded("the loop changes it in place", Code.STORED_FOR_UPDATE)
    initial = [
        outer.copy(tensor, row_major(tensor.rank), reason) if is_own else outer.dense(tensor)
        for tensor, is_own in zip(node.inputs, is_mutable, strict=False)
    ]
    given, results = inner.run(), _results(outer, node)

    stages = zip(initial, current, given[:count], results[:count], is_mutable, strict=True)
    carried = [Carried(a.buffer, b.buffer, c.buffer, d.buffer, is_own) for a, b, c, d, is_own in stages]
    for size, following in zip(loop.carried_sizes, body.exports, strict=False):
        carried.append(Carried(size.initial, size.current, following, size.final))

    measured = tuple(zip(body.exports[len(loop.carried_sizes) :], loop.measured, strict=True))
    stacked: list[Stacked] = []
    for tensor, element, result in zip(body.outputs[count:], given[count:], results[count:], strict=True):
        if element.buffer.count != tensor.count:
            element = inner.copy(tensor, element.order, Coded("a loop stacks whole buffers", Code.STORED_WHOLE))
        stacked.append(Stacked(element.buffer, result.buffer, () if stacked else measured))
    outer.steps.append(
        program.Loop(
            loop.limit, loop.condition, loop.iteration, loop.trip_count, inner.steps, carried, stacked, node.origins
        )
    )


def _captures(outer: Scheduler, tensors: Sequence[Tensor]) -> list[Stored]:
    """A body reads a tensor in whatever layout it already has."""
    return [outer.find(tensor) or outer.dense(tensor) for tensor in tensors]


def _inner(outer: Scheduler, body: Graph, buffers: Sequence[Stored], carried: int = 0) -> Scheduler:
    respelled = [replace(stored, shape=tensor.shape) for stored, tensor in zip(buffers, body.inputs, strict=True)]
    return Scheduler(outer.context, body, respelled, zip(body.inputs[:carried], body.outputs, strict=False))


def _results(outer: Scheduler, node: Node) -> list[Stored]:
    buffers = [new_stored(tensor, row_major(tensor.rank)) for tensor in node.outputs]
    for tensor, stored in zip(node.outputs, buffers, strict=True):
        outer.provide(tensor, stored)
    return buffers

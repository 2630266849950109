"""Outputs that are an input with new elements behind it, as key-value caches are. A stream appends to them in place."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.host.program import Alias, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.ops.views import Slice
from tensorkiln.sizes import Index, Symbol, at_most, product


def find_rooms(graph: Graph) -> dict[Tensor, Alias]:
    """The same room for each such output and its input."""
    rooms: dict[Tensor, Alias] = {}
    for output in graph.outputs:
        if output.node and isinstance(concat := output.node.operator, ops.Concat):
            old = output.node.inputs[0]
            if old in graph.inputs and old not in rooms and not isinstance(old.shape[concat.axis], int):
                rooms[old] = rooms[output] = Alias(concat.axis, Symbol("room", guess=0))
    return rooms


def with_room(stored: Stored, room: Alias | None) -> Stored:
    if room is None:
        return stored
    roomy = replace(stored, room=room)
    return replace(roomy, buffer=Buffer(stored.buffer.name, stored.buffer.dtype, product(roomy.extents)))


def missing_part(output: Tensor, room: Alias) -> tuple[Tensor, Index]:
    """What must be written of the output, and where that starts: all of it, unless it lies in its input's place."""
    assert output.node
    old, length = output.node.inputs[0].shape[room.axis], output.shape[room.axis]
    kept = old * at_most(length, room.capacity.size)
    starts = tuple(kept if axis == room.axis else 0 for axis in range(output.rank))
    shape = tuple(size - start for size, start in zip(output.shape, starts, strict=True))
    return Node(Slice(starts, (1,) * output.rank, shape), [output], output.node.origins).output, starts

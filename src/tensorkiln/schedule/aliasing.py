"""Input/output aliasing, for KV caches: an output that extends an input shares its buffer, and grows in place."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.host.program import Alias, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.ops.views import Slice
from tensorkiln.sizes import Index, Symbol, at_most, product


def find_aliases(graph: Graph) -> dict[Tensor, Alias]:
    """One alias for each output that concatenates new elements to an input, shared with that input."""
    aliases: dict[Tensor, Alias] = {}
    for output in graph.outputs:
        if output.node and isinstance(concat := output.node.operator, ops.Concat):
            old = output.node.inputs[0]
            if old in graph.inputs and old not in aliases and not isinstance(old.shape[concat.axis], int):
                aliases[old] = aliases[output] = Alias(concat.axis, Symbol("capacity", guess=0))
    return aliases


def with_alias(stored: Stored, alias: Alias | None) -> Stored:
    if alias is None:
        return stored
    aliased = replace(stored, alias=alias)
    return replace(aliased, buffer=Buffer(stored.buffer.name, stored.buffer.dtype, product(aliased.extents)))


def unwritten_slice(output: Tensor, alias: Alias) -> tuple[Tensor, Index]:
    """What must be written of the output, and where that starts: all of it, unless it aliases its input at run time."""
    assert output.node
    old, length = output.node.inputs[0].shape[alias.axis], output.shape[alias.axis]
    kept = old * at_most(length, alias.capacity.size)
    starts = tuple(kept if axis == alias.axis else 0 for axis in range(output.rank))
    shape = tuple(size - start for size, start in zip(output.shape, starts, strict=True))
    return Node(Slice(starts, (1,) * output.rank, shape), [output], output.node.origins).output, starts

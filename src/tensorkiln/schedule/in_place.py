"""In-place updates, as by XLA's buffer donation: a result takes over its operand's buffer, and only what changes is
written. The graph stays pure. Three kinds of input give their buffers up:

    a loop-carried tensor    always. The loop copies it once, before it starts
    a donated input          always. `Network.donated` declares it, and its new value is no output
    any other input          if the caller says so at run time, through an `Alias`. Otherwise a dispatch copies it first

An update is a scatter, a concatenation that replaces a block, or for an alias one that appends.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.host.program import Alias
from tensorkiln.ops.control.if_loop import Control
from tensorkiln.ops.matching import inputs_of, only_reader, source_of
from tensorkiln.ops.nn.kv_cache import Extend
from tensorkiln.sizes import Index, Size, Symbol, at_most


class Update(NamedTuple):
    #: The tensor whose buffer the result takes over.
    target: Tensor
    #: What a concatenation puts between slices of the target, and where. A scatter has neither.
    block: Tensor | None = None
    starts: Index = ()


class Chain(NamedTuple):
    """The updates that make an input's new value."""

    updates: dict[Node, Update]
    #: For each update, the other nodes that read its target.
    readers: dict[Node, list[Node]]


class Aliasing(NamedTuple):
    """How an output comes to lie in an input's memory, if the caller gives that up."""

    alias: Alias
    input: Tensor
    #: What the output's buffer holds before the updates: the input, or that grown along the alias's axis.
    base: Tensor
    updates: dict[Node, Update]

    def unwritten(self) -> tuple[Tensor, Index]:
        """What must be written of the base, and where that starts: all of it, unless the input is there already."""
        base, (axis, capacity, _) = self.base, self.alias
        is_appended = isinstance(base.operator, ops.Concat)
        kept: Size = (self.input if is_appended else base).shape[axis] * at_most(base.shape[axis], capacity.size)
        starts = ops.with_axis((0,) * base.rank, axis, kept)
        shape = tuple(size - start for size, start in zip(base.shape, starts, strict=True))
        rest = Node(ops.Slice(starts, (1,) * base.rank, shape), [base], base.node.origins if base.node else ())
        rest.remove()  # It is no part of the graph, which may be scheduled again.
        return rest.output, starts


def find_updates(pairs: Iterable[tuple[Tensor, Tensor]], sequence: Sequence[Node]) -> dict[Tensor, Chain]:
    """For each input that can become its new value in place, how. `sequence` has the nodes that begin a step."""
    pairs, positions = list(pairs), {node: position for position, node in enumerate(sequence)}
    results, chains = [new for _, new in pairs], {}
    for old, new in pairs:
        if (
            (chain := _chain(old, new))
            and all(x in positions and _end_before(chain.readers[x], positions, positions[x]) for x in chain.updates)
            and _is_unshared(new, results)
        ):
            chains[old] = chain
    return chains


def find_aliases(graph: Graph, inputs: Iterable[Tensor]) -> dict[Tensor, Aliasing]:
    """By output, for these inputs.

    A call that has failed may be run again, so none may depend on what it overwrites: every update only replaces
    elements, and nothing else reads its target. Appending overwrites nothing.
    """
    found: dict[Tensor, Aliasing] = {}
    free = {x for x in inputs if x.rank}
    for output in graph.outputs:
        base, old = _origin(output)
        if old not in free or old is output:
            continue
        chain = Chain({}, {}) if base is output else _chain(base, output)
        if not chain or any(chain.readers.values()) or not all(map(_is_idempotent, chain.updates)):
            continue
        # A concatenation that is no output may be fused into its reader.
        if any(isinstance(x.operator, ops.Concat) and x is not output.node for x in chain.updates):
            continue
        if isinstance(grower := base.operator, ops.Concat | Extend):
            is_overwritten = bool(chain.updates) and not only_reader(old)
            if is_overwritten or (isinstance(grower, ops.Concat) and isinstance(old.shape[grower.axis], int)):
                continue
            alias = Alias(grower.axis, Symbol("capacity", guess=0), grows=old.shape != base.shape)
        else:
            alias = Alias(0, Symbol("capacity", guess=0), grows=False)
        found[output] = Aliasing(alias, old, base, chain.updates)
        free.remove(old)
    return found


def _origin(output: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor that updates of this one would start from, and the one that it has grown from, if it has."""
    base = output
    while _is_scattered(base):
        base = source_of(base)
    if isinstance(base.operator, Extend) and base is not output:
        return base, source_of(base)
    if not isinstance(base.operator, ops.Concat):
        return base, base
    slices = (piece for piece in inputs_of(base) if isinstance(piece.operator, ops.Slice))
    whole = next((x for x in map(source_of, slices) if x.shape == base.shape), None)
    return (whole, whole) if whole else (base, source_of(base) if base is output else base)


def _is_scattered(x: Tensor) -> bool:
    return isinstance(x.operator, ops.Procedure) and x.operator.updates_first


def _is_idempotent(update: Node) -> bool:
    return not isinstance(update.operator, ops.Procedure) or update.operator.is_idempotent


def _chain(old: Tensor, new: Tensor) -> Chain | None:
    updates, readers = {}, {}
    while new is not old:
        if not (node := new.node) or new.shape != old.shape:
            return None
        kept: list[Node] = []
        if _is_scattered(new) and node.inputs.count(source_of(new)) == 1:
            update, kept = Update(source_of(new)), [node]
        else:
            update = _replaced_block(new, old, (0,) * old.rank, kept)
        if not kept:
            return None
        updates[node], readers[node] = update, [reader for reader in update.target.uses if reader not in kept]
        new = update.target
    return Chain(updates, readers) if updates else None


def _replaced_block(x: Tensor, whole: Tensor, starts: Index, kept: list[Node]) -> Update:
    """The smallest block outside which `x`, which lies at `starts`, is `whole`. The slices around it go to `kept`."""
    if not isinstance(concat := x.operator, ops.Concat):
        return Update(whole, x, starts)
    pieces, axis = inputs_of(x), concat.axis
    offsets = accumulate((piece.shape[axis] for piece in pieces), initial=starts[axis])
    placed = [(piece, ops.with_axis(starts, axis, offset)) for piece, offset in zip(pieces, offsets, strict=False)]
    new = [(piece, at) for piece, at in placed if not _lies_in(piece, whole, at)]
    if len(new) != 1:
        return Update(whole, x, starts)
    kept += (piece.node for piece in pieces if piece is not new[0][0] and piece.node)
    return _replaced_block(new[0][0], whole, new[0][1], kept) if only_reader(new[0][0]) else Update(whole, *new[0])


def _lies_in(piece: Tensor, whole: Tensor, starts: Index) -> bool:
    is_slice = piece.operator == ops.Slice(starts, (1,) * whole.rank, piece.shape)
    return is_slice and source_of(piece) is whole and only_reader(piece) is not None


def _end_before(readers: Sequence[Node], positions: Mapping[Node, int], position: int) -> bool:
    """Whether they have all run by then. One that begins no step runs no later than those that read it."""
    pending, seen = list(readers), set(readers)
    while pending:
        node = pending.pop()
        # The results of a branch or a loop, like the body's own, may be the very buffer that it was given.
        if isinstance(node.operator, Control) or (not node.outputs and node not in positions):
            return False
        if node not in positions:
            later = {reader for x in node.outputs for reader in x.uses} - seen
            pending += later
            seen |= later
        elif positions[node] >= position:
            return False
    return True


def _is_unshared(new: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether no other input's new value may have its buffer, which the next iteration or call will change."""
    views = list(_views_of(new))
    is_passed_on = any(isinstance(reader.operator, Control) for x in views for reader in x.uses)
    return not is_passed_on and sum(x in views for x in results) == 1


def _views_of(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    for reader in tensor.uses:
        if isinstance(reader.operator, ops.View):
            yield from _views_of(reader.output)

"""In-place updates of loop-carried tensors, such as a KV cache of a fixed length or a buffer of results.

The loop copies such a tensor once, before it starts. Each iteration then writes only the elements that change.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Tensor
from tensorkiln.ops.control.if_loop import Control
from tensorkiln.ops.matching import inputs_of, only_reader, source_of
from tensorkiln.sizes import Index


class Update(NamedTuple):
    #: The body's input whose buffer the result takes over.
    target: Tensor
    #: What a concatenation puts between slices of the target, and where. A scatter has neither.
    block: Tensor | None = None
    starts: Index = ()


def find_updates(body: Graph, carried: int, sequence: Sequence[Node]) -> dict[Node, Update]:
    """The nodes that may write into a carried tensor. `sequence` has those that begin a step, in order."""
    positions, updates = {node: position for position, node in enumerate(sequence)}, {}
    for current, following in zip(body.inputs[:carried], body.outputs, strict=False):
        if (node := following.node) not in positions or node is None or following.shape != current.shape:
            continue
        kept: list[Node] = []
        if isinstance(node.operator, ops.Procedure) and node.operator.updates_first:
            update, is_update = Update(current), node.inputs[0] is current and node.inputs.count(current) == 1
            kept.append(node)
        else:
            update = _replaced_block(following, current, (0,) * current.rank, kept)
            is_update = bool(kept)
        readers = [reader for reader in current.uses if reader not in kept]
        if is_update and _end_before(readers, positions, positions[node]) and _is_unshared(following, body, carried):
            updates[node] = update
    return updates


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


def _is_unshared(following: Tensor, body: Graph, carried: int) -> bool:
    """Whether no other carried tensor may have its buffer, which the next iteration will change."""
    views = list(_views_of(following))
    is_passed_on = any(isinstance(reader.operator, Control) for x in views for reader in x.uses)
    return not is_passed_on and sum(x in views for x in body.outputs[:carried]) == 1


def _views_of(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    for reader in tensor.uses:
        if isinstance(reader.operator, ops.View):
            yield from _views_of(reader.output)

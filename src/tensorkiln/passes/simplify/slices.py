"""Slices, which move towards the source of their elements, and the concatenations and pads that they meet."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.passes.matching import inputs_of, only_reader, operator_of, source_of, spread
from tensorkiln.sizes import Size

_WIDEST_MARGIN = 32


class Cut(NamedTuple):
    """What a slice takes of one axis."""

    start: Size
    step: Size
    length: Size

    @staticmethod
    def whole(size: Size) -> Cut:
        return Cut(0, 1, size)


def cuts_of(node: Node) -> list[Cut]:
    view = operator_of(node, ops.Slice)
    return [Cut(*cut) for cut in zip(view.starts, view.steps, view.shape, strict=True)]


def take_cuts(x: Tensor, cuts: list[Cut]) -> Tensor:
    return ops.strided_slice(x, [cut.start for cut in cuts], [cut.step for cut in cuts], [cut.length for cut in cuts])


def is_crop(tensor: Tensor) -> bool:
    """Whether the tensor is a slice that takes off no more than thin margins."""
    if not isinstance(view := tensor.operator, ops.Slice):
        return False
    for step, length, size in zip(view.steps, view.shape, source_of(tensor).shape, strict=True):
        widest = size // 8 if isinstance(size, int) else _WIDEST_MARGIN
        if step != 1 or not isinstance(margin := size - length, int) or margin > widest:
            return False
    return True


@rule(ops.Slice)
def drop_whole_slice(node: Node) -> Replacement:
    (x,) = node.inputs
    pairs = zip(cuts_of(node), x.shape, strict=True)
    return x if all(cut == Cut.whole(size) or cut.length == size == 1 for cut, size in pairs) else None


@rule(ops.Slice)
def merge_slices(node: Node) -> Replacement:
    (x,) = node.inputs
    if not x.node or not isinstance(x.operator, ops.Slice):
        return None
    pairs = zip(cuts_of(x.node), cuts_of(node), strict=True)
    return take_cuts(source_of(x), [Cut(a.start + a.step * b.start, a.step * b.step, b.length) for a, b in pairs])


@rule(ops.Slice)
def slice_before_transpose(node: Node) -> Replacement:
    (x,), cuts = node.inputs, cuts_of(node)
    if not isinstance(transpose := x.operator, ops.Transpose):
        return None
    return ops.apply(transpose, take_cuts(source_of(x), [cuts[transpose.axes.index(axis)] for axis in range(x.rank)]))


@rule(ops.Slice)
def slice_before_broadcast(node: Node) -> Replacement:
    (x,) = node.inputs
    if not isinstance(x.operator, ops.Broadcast):
        return None
    cuts = []
    for cut, size, full in zip(cuts_of(node), source_of(x).shape, x.shape, strict=True):
        if size != 1 and size != full and cut != Cut.whole(full):
            return None
        cuts.append(cut if size == full != 1 else Cut.whole(size))
    return spread(take_cuts(source_of(x), cuts), node.output.shape)


@rule(ops.Slice)
def slice_before_reshape(node: Node) -> Replacement:
    """This is possible if the reshape leaves alone the axes that are cut."""
    (x,), cuts = node.inputs, cuts_of(node)
    if not isinstance(x.operator, ops.Reshape):
        return None
    source = source_of(x)
    moved: list[Cut] = []
    for old, new in sizes.reshape_groups(source.shape, x.shape):
        if source.shape[old] == x.shape[new]:
            moved += cuts[new]
        elif cuts[new] == list(map(Cut.whole, x.shape[new])):
            moved += map(Cut.whole, source.shape[old])
        else:
            return None
    return ops.reshape(take_cuts(source, moved), node.output.shape)


@rule(ops.Slice)
def skip_pieces_outside_slice(node: Node) -> Replacement:
    (x,), cuts = node.inputs, cuts_of(node)
    if not isinstance(concat := x.operator, ops.Concat):
        return None
    cut, pieces = cuts[concat.axis], list(inputs_of(x))
    ends = cut.start, cut.start + cut.step * (cut.length - 1)
    lowest, highest = ends if sizes.proves_nonnegative(cut.step) else (sizes.minimum(*ends), sizes.maximum(*ends))
    start: Size = 0
    end = x.shape[concat.axis]
    while len(pieces) > 1 and sizes.proves_at_most(start + pieces[0].shape[concat.axis], lowest):
        start += pieces.pop(0).shape[concat.axis]
    while len(pieces) > 1 and sizes.proves_at_most(highest + 1, end - pieces[-1].shape[concat.axis]):
        end -= pieces.pop().shape[concat.axis]
    # A second concatenation beside the first would be more work, not less.
    if len(pieces) == len(inputs_of(x)) or (len(pieces) > 1 and not only_reader(x)):
        return None
    cuts[concat.axis] = cut._replace(start=cut.start - start)
    return take_cuts(ops.concat(pieces, concat.axis), cuts)


@rule(ops.Concat)
def flatten_concat(node: Node) -> Replacement:
    """Take in the pieces of concatenations along the same axis, and leave out empty ones."""
    axis = operator_of(node, ops.Concat).axis
    pieces: list[Tensor] = []
    for piece in node.inputs:
        if piece.operator == node.operator and only_reader(piece) and not piece.is_constant:
            pieces += inputs_of(piece)
        elif piece.shape[axis] != 0:
            pieces.append(piece)
    return ops.concat(pieces, axis) if pieces and (pieces != node.inputs or len(pieces) == 1) else None


@rule(ops.Pad)
def slice_for_pad_that_adds_nothing(node: Node) -> Replacement:
    pad, x = operator_of(node, ops.Pad), node.inputs[0]
    if not all(sizes.proves_at_most(amount, 0) for amount in (*pad.before, *pad.after)):
        return None
    return ops.strided_slice(x, [-amount for amount in pad.before], (1,) * x.rank, node.output.shape)


RULES = (
    drop_whole_slice,
    merge_slices,
    slice_before_transpose,
    slice_before_broadcast,
    slice_before_reshape,
    skip_pieces_outside_slice,
    flatten_concat,
    slice_for_pad_that_adds_nothing,
)

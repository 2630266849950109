"""Computes only what a slice keeps, such as the last position of a sequence or a transformer's class token."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.passes.matching import inputs_of, only_reader
from tensorkiln.passes.simplify.slices import Cut, cuts_of, is_crop, take_cuts
from tensorkiln.sizes import symbols_of

_FURTHEST_WORK = 8


@rule(ops.Slice)
def compute_only_what_is_kept(node: Node) -> Replacement:
    (x,), cuts = node.inputs, cuts_of(node)
    if is_crop(node.output) or not _saves_work(x, cuts, _FURTHEST_WORK):
        return None
    operand_cuts = _operand_cuts(x, cuts)
    assert x.operator and operand_cuts
    return ops.apply(x.operator, *map(take_cuts, inputs_of(x), operand_cuts))


def _saves_work(tensor: Tensor, cuts: list[Cut], depth: int) -> bool:
    """Elementwise work alone is not worth it: behind a slice, it could not join the kernel in front of it."""
    if not depth or tensor.is_constant or not only_reader(tensor) or not _operand_cuts(tensor, cuts):
        return False
    if isinstance(tensor.operator, ops.Elementwise | ops.Cast):
        return any(_saves_work(x, cuts, depth - 1) for x in inputs_of(tensor))
    return True


def _operand_cuts(tensor: Tensor, cuts: list[Cut]) -> list[list[Cut]] | None:
    """What the node that makes the tensor needs of each input, to make only that part."""
    operator, inputs = tensor.operator, inputs_of(tensor)
    wholes = [list(map(Cut.whole, x.shape)) for x in inputs]

    def keeps(*axes: int) -> bool:
        return all(cuts[axis] == Cut.whole(tensor.shape[axis]) for axis in axes)

    match operator:
        case ops.Elementwise() | ops.Cast():
            return [cuts] * len(inputs)
        case ops.Normalize(axes=axes) if keeps(*axes):
            return [cuts]
        case ops.Softmax(axis=axis) if keeps(axis):
            return [cuts]
        # Weights that are cut at run time could not be packed in advance.
        case ops.MatMul() if not (inputs[1].is_constant and symbols_of(*cuts[-1])):
            batch = cuts[:-2] if inputs[1].rank > 2 else []
            return [[*cuts[:-1], wholes[0][-1]], [*batch, wholes[1][-2], cuts[-1]]]
        case ops.Attention() if keeps(-1):
            queries, scores = [*cuts[:-1], wholes[0][-1]], [*cuts[:-1], wholes[1][-2]]
            return [queries, cuts[:-2] + wholes[1][-2:], cuts[:-2] + wholes[2][-2:], *[scores] * (len(inputs) - 3)]
    return None


RULES = (compute_only_what_is_kept,)

"""Slice pushdown: computes only what a slice keeps, such as a sequence's last position or a class token."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import inputs_of, only_reader
from tensorkiln.passes.simplify.slices import AxisRange, is_crop, ranges_of, take_ranges
from tensorkiln.sizes import symbols_of

_MAX_DEPTH = 8


@rule(ops.Slice)
def push_slice_into_operands(node: Node) -> Replacement:
    (x,), ranges = node.inputs, ranges_of(node)
    if is_crop(node.output) or not _saves_work(x, ranges, _MAX_DEPTH):
        return None
    operand_ranges = _operand_ranges(x, ranges)
    assert x.operator and operand_ranges
    return ops.apply(x.operator, *map(take_ranges, inputs_of(x), operand_ranges))


def _saves_work(tensor: Tensor, ranges: list[AxisRange], depth: int) -> bool:
    """Elementwise work alone is not worth it: after a slice, it could not fuse into its producer's epilogue."""
    if not depth or tensor.is_constant or not only_reader(tensor) or not _operand_ranges(tensor, ranges):
        return False
    if isinstance(tensor.operator, ops.Elementwise | ops.Cast):
        return any(_saves_work(x, ranges, depth - 1) for x in inputs_of(tensor))
    return True


def _operand_ranges(tensor: Tensor, ranges: list[AxisRange]) -> list[list[AxisRange]] | None:
    """What the node that makes the tensor needs of each input, to make only that part."""
    operator, inputs = tensor.operator, inputs_of(tensor)
    wholes = [list(map(AxisRange.whole, x.shape)) for x in inputs]

    def keeps(*axes: int) -> bool:
        return all(ranges[axis] == AxisRange.whole(tensor.shape[axis]) for axis in axes)

    match operator:
        case ops.Elementwise() | ops.Cast():
            return [ranges] * len(inputs)
        case ops.Normalize(axes=axes) if keeps(*axes):
            return [ranges]
        case ops.Softmax(axis=axis) if keeps(axis):
            return [ranges]
        # Weights that are sliced at run time could not be packed in advance.
        case ops.MatMul() if not (inputs[1].is_constant and symbols_of(*ranges[-1])):
            batch = ranges[:-2] if inputs[1].rank > 2 else []
            return [[*ranges[:-1], wholes[0][-1]], [*batch, wholes[1][-2], ranges[-1]]]
        case ops.Attention(gives_log_sum_exp=False, has_slots=False) if keeps(-1):
            queries, keys, values, *others = ([*ranges[:-1], whole[-1]] for whole in wholes)
            keys[-2] = values[-2] = wholes[1][-2]
            return [queries, keys, values, *others]
    return None


RULES = (push_slice_into_operands,)

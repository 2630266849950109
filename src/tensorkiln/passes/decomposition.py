"""Decomposition of operators whose pieces fuse into their neighbours where the whole would not."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, add_node, rule
from tensorkiln.ops.matching import inputs_of, is_compute_float, operator_of, source_of
from tensorkiln.ops.nn.moments import GroupStatistics, Moments
from tensorkiln.ops.quantized.qdq import dequantize
from tensorkiln.passes.precision.qdq_propagation import quantized
from tensorkiln.passes.scale_folding import channel_axis, has_own_weights, layer_from
from tensorkiln.passes.simplify.linear import is_pointwise

#: A product over fewer channels than this spends too much of its time outside the register tile.
_MIN_CHANNELS = 64


@rule(ops.Normalize)
def split_group_norm(node: Node) -> Replacement:
    """A group is not contiguous once channels are last. Its statistics are gathered first, and the rest is a map."""
    norm, (grouped,) = operator_of(node, ops.Normalize), node.inputs
    if not norm.is_centered or grouped.rank < 3:
        return None
    if _spans_all_but(norm, grouped, 1) and (x := _before_reshape(grouped)):
        normalized = _normalize_groups(x, grouped.shape[0], grouped.shape[1], norm.epsilon)
    elif _spans_all_but(norm, grouped, grouped.rank - 2) and sizes.product(grouped.shape[1:-2]) != 1:
        *front, groups, members = grouped.shape
        x = ops.move_axis(ops.reshape(grouped, [*front, groups * members]), -1, 1)
        normalized = _normalize_groups(x, front[0], groups, norm.epsilon)
        normalized = normalized and ops.move_axis(normalized, 1, -1)
    else:
        return None
    return normalized and ops.reshape(normalized, grouped.shape)


def _spans_all_but(norm: ops.Normalize, grouped: Tensor, group_axis: int) -> bool:
    others = (axis for axis in range(1, grouped.rank) if axis != group_axis)
    return norm.axes == tuple(axis for axis in others if axis in norm.axes or grouped.shape[axis] != 1)


def _normalize_groups(x: Tensor, batch: sizes.Size, groups: sizes.Size, epsilon: float) -> Tensor | None:
    """Of `[batch, channels, *space]`, if each group is several whole channels."""
    if x.rank < 3 or x.shape[0] != batch or not isinstance(groups, int) or not isinstance(x.shape[1], int):
        return None
    if not 0 < groups < x.shape[1] or x.shape[1] % groups:
        return None
    statistics = add_node(GroupStatistics(groups, epsilon), ops.apply(Moments(), x)).outputs
    mean, scale = (ops.unsqueeze(statistic, *range(2, x.rank)) for statistic in statistics)
    return ops.cast(ops.multiply(ops.subtract(ops.cast(x, mean.dtype), mean), scale), x.dtype)


def _before_reshape(tensor: Tensor) -> Tensor | None:
    """A quantised tensor has had its reshape moved to its codes."""
    if (parts := quantized(tensor)) and parts.is_uniform() and (codes := _before_reshape(parts.codes)):
        return dequantize(codes, ops.reshape(parts.scale, ()), ops.reshape(parts.zero, ()))
    return source_of(tensor) if isinstance(tensor.operator, ops.Reshape) else None


@rule(ops.MatMul, ops.Conv)
def split_gated_layer(node: Node) -> Replacement:
    """The halves of a GLU become two layers, which meet in the second one's epilogue, so the whole is never stored."""
    if not has_own_weights(node) or (isinstance(node.operator, ops.Conv) and node.operator.groups > 1):
        return None
    layer, axis = layer_from(node), channel_axis(node)
    whole, parts = layer.result, [reader for reader in layer.result.uses if isinstance(reader.operator, ops.Slice)]
    width = whole.shape[axis] // 2
    if len(parts) != 2 or len(whole.uses) != 2 or not sizes.proves_at_most(_MIN_CHANNELS, width):
        return None
    halves: dict[Tensor, Tensor] = {}
    for part in parts:
        piece = operator_of(part, ops.Slice)
        start = piece.starts[axis]
        is_half = piece.shape == ops.with_axis(whole.shape, axis, width) and set(piece.steps) == {1}
        is_fusable = all(isinstance(reader.operator, ops.Elementwise) for reader in part.output.uses)
        if not is_half or not is_fusable or not isinstance(start, int):
            return None
        weights = ops.narrow(layer.weights, 1 if isinstance(node.operator, ops.MatMul) else 0, start, width)
        half = ops.apply(node.operator, node.inputs[0], weights)
        if layer.bias:
            half = ops.add(half, ops.narrow(ops.broadcast_to(layer.bias, _channels(whole, axis)), axis, start, width))
        halves[part.output] = half
    return halves


def _channels(tensor: Tensor, axis: int) -> sizes.Shape:
    return ops.with_axis((1,) * tensor.rank, axis, tensor.shape[axis])


@rule(ops.Conv)
def split_conv_of_concat(node: Node) -> Replacement:
    """A pointwise convolution of a skip connection is a sum of two, and then nothing needs the joined tensor stored."""
    conv, (x, weights) = operator_of(node, ops.Conv), node.inputs
    if x.operator != ops.Concat(1) or not is_pointwise(conv) or conv.groups > 1 or not weights.is_constant:
        return None
    pieces = inputs_of(x)
    is_cheaper = sizes.proves_at_most(weights.shape[0] * (len(pieces) - 1), x.shape[1])
    are_deep = all(sizes.proves_at_most(_MIN_CHANNELS, piece.shape[1]) for piece in pieces)
    if x.dtype.is_storage or not is_cheaper or not are_deep:
        return None
    start: sizes.Size = 0
    total = None
    for piece in pieces:
        part = ops.apply(conv, piece, ops.narrow(weights, 1, start, piece.shape[1]))
        total, start = part if total is None else ops.add(total, part), start + piece.shape[1]
    return total


@rule(ops.MatMul)
def single_column_matmul_to_reduce(node: Node) -> Replacement:
    """A register tile would leave all its lanes but one idle."""
    a, b = node.inputs
    if b.shape[-1] != 1 or not is_compute_float(a) or not sizes.proves_at_most(_MIN_CHANNELS, b.shape[-2]):
        return None
    return ops.reduce("add", ops.multiply(a, ops.move_axis(b, -1, -2)), [-1])


RULES = (single_column_matmul_to_reduce, split_group_norm, split_gated_layer, split_conv_of_concat)

"""Constant folding, for tiny constants, shape arithmetic and empty tensors."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import InputError
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import operator_of, unbroadcast
from tensorkiln.ops.reduction import identity_of

#: Larger constants are left to be computed as the artifact is written.
_MAX_FOLDED = 32


def _is_tiny(tensor: Tensor) -> bool:
    return tensor.is_constant and isinstance(count := tensor.count, int) and 0 < count <= _MAX_FOLDED


@rule(ops.Map)
def fold_tiny_constant(node: Node) -> Replacement:
    """Equal values then merge, however they were computed. Broadcasts stay, since they tell what is repeated."""
    if not _is_tiny(node.output) or isinstance(node.operator, ops.Broadcast):
        return None
    if not all(isinstance(unbroadcast(tensor).operator, ops.Constant) and _is_tiny(tensor) for tensor in node.inputs):
        return None
    try:
        return ops.constant(ops.value_of(node.output))
    except InputError:
        return None


@rule(ops.Map)
def fold_size_arithmetic(node: Node) -> Replacement:
    if node.output.is_constant or not any(isinstance(tensor.operator, ops.Sizes) for tensor in node.inputs):
        return None
    result = ops.apply(node.operator, *node.inputs)
    return None if result.operator is node.operator else result


@rule(ops.Map)
def fold_empty_result(node: Node) -> Replacement:
    result = node.output
    if 0 not in result.shape or (isinstance(node.operator, ops.Broadcast) and node.inputs[0].is_constant):
        return None
    return ops.full(result.shape, 0, result.dtype)


@rule(ops.MatMul, ops.Conv, ops.Reduce)
def fold_empty_reduction(node: Node) -> Replacement:
    if 0 not in node.inputs[0].shape:
        return None
    combiner = node.operator.combiner if isinstance(node.operator, ops.Reduce) else "add"
    return ops.full(node.output.shape, identity_of(combiner, node.output.dtype), node.output.dtype)


@rule(ops.Constant)
def broadcast_splat_constant(node: Node) -> Replacement:
    """A tensor of ones or zeros is then seen to be one number, whatever its size."""
    array = operator_of(node, ops.Constant).array
    if array.size < 2 or array.flat[0] != array.flat[-1] or array.flat[0] != array.flat[array.size // 2]:
        return None
    bits = array.view(node.output.dtype.raw.numpy)
    if not np.all(bits == bits.flat[0]):
        return None
    return ops.broadcast_to(ops.constant(array.flat[0]), array.shape)


RULES = (
    fold_empty_result,
    fold_empty_reduction,
    fold_tiny_constant,
    fold_size_arithmetic,
    broadcast_splat_constant,
)

"""Batch-norm folding: constant per-channel scales and shifts go into the weights and bias of a conv or a matmul.

New weights are only described here. They are computed when the artifact is written.
"""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.constants import is_small
from tensorkiln.ops.matching import (
    both_orders,
    inputs_of,
    is_compute_float,
    is_rounding_sensitive,
    only_reader,
    operands,
    rebroadcast,
    split_scale,
    unbroadcast,
    unscaled,
)

#: A larger scale could make a weight overflow where the result does not.
_MAX_SCALE = 2.0**32
#: Adding a larger number and taking it away again is a way to round.
_MAX_SHIFT = 2.0**16
#: Moved after a sum, a larger shift could cancel digits that it left intact before it.
_MAX_MOVED_SHIFT = 16


class Layer(NamedTuple):
    """A convolution or a product with constant weights, and the bias that is added to it."""

    product: Node
    #: It broadcasts to the result, and varies along the channels alone.
    bias: Tensor | None
    result: Tensor

    @property
    def weights(self) -> Tensor:
        return self.product.inputs[1]


def channel_axis(product: Node) -> int:
    """It is the same for the operand and the result."""
    return 1 if isinstance(product.operator, ops.Conv) else product.output.rank - 1


def has_own_weights(node: Node) -> bool:
    """Whether the node is a product whose weights can be changed without being stored twice."""
    if not isinstance(node.operator, ops.MatMul | ops.Conv) or node.output.is_constant:
        return False
    weights = node.inputs[1]
    if not weights.is_constant or (isinstance(node.operator, ops.MatMul) and weights.rank != 2):
        return False
    while _has_one_reader(weights) and isinstance(weights.operator, ops.Reshape | ops.Transpose):
        weights = inputs_of(weights)[0]
    # Small constants merge when they happen to be equal.
    return _has_one_reader(weights) or is_small(weights.type)


def _has_one_reader(weights: Tensor) -> bool:
    """At run time. A product of constants leaves only a bias behind."""
    readers = (x for x in weights.uses if not (isinstance(x.operator, ops.MatMul | ops.Conv) and x.output.is_constant))
    return len(list(islice(readers, 2))) == 1


def per_channel(tensor: Tensor, axis: int) -> Tensor | None:
    """The constant that the tensor broadcasts, if it varies along that axis at most."""
    source = unbroadcast(tensor)
    is_vector = all(size == 1 or (i == axis and size == tensor.shape[axis]) for i, size in enumerate(source.shape))
    return source if source.is_constant and is_vector else None


def layer_from(product: Node) -> Layer:
    result = product.output
    if (reader := only_reader(result)) and reader.operator.kind == "add":
        for x, other in both_orders(reader.inputs):
            if x is result and (bias := per_channel(other, channel_axis(product))):
                return Layer(product, bias, reader.output)
    return Layer(product, None, result)


def _layer_ending_in(tensor: Tensor) -> Layer | None:
    """The layer that gives the tensor, if nothing else reads any part of it."""
    if only_reader(tensor) and is_compute_float(tensor):
        for x in (tensor, *operands(tensor, "add")):
            if x.node and has_own_weights(x.node):
                layer = Layer(x.node, None, x) if x is tensor else layer_from(x.node)
                if layer.result is tensor:
                    return layer
    return None


def _is_within(vector: Tensor, limit: float) -> bool:
    return bool(np.all(np.abs(ops.value_of(vector)) <= limit))


@rule("subtract")
def add_negated_constant(node: Node) -> Replacement:
    x, constant = node.inputs[0], unbroadcast(node.inputs[1])
    is_vector = sum(size != 1 for size in constant.shape) <= 1
    if not is_compute_float(x) or x.is_constant or not constant.is_constant or not is_vector:
        return None
    return ops.add(x, ops.broadcast_to(ops.elementwise("negate", constant), x.shape))


@rule("multiply", "divide")
def fold_scale_into_producer(node: Node) -> Replacement:
    is_division = node.operator.kind == "divide"
    for x, other in [node.inputs] if is_division else both_orders(node.inputs):
        if not unbroadcast(other).is_constant or not (layer := _layer_ending_in(x)):
            continue
        if scale := per_channel(other, channel_axis(layer.product)):
            scale = ops.divide(1, scale) if is_division else scale
            if not _is_within(scale, _MAX_SCALE):
                return None
            axis = 1 if isinstance(layer.product.operator, ops.MatMul) else 0
            weights = ops.multiply(layer.weights, ops.along(scale, axis, layer.weights.rank))
            result = ops.apply(layer.product.operator, layer.product.inputs[0], weights)
            return ops.add(result, ops.multiply(layer.bias, scale)) if layer.bias else result
    return None


@rule("add")
def fold_shift_into_bias(node: Node) -> Replacement:
    for x, other in both_orders(node.inputs):
        if unbroadcast(other).is_constant and (layer := _layer_ending_in(x)) and layer.bias:
            shift = per_channel(other, channel_axis(layer.product))
            if shift and _is_within(shift, _MAX_SHIFT):
                return ops.add(layer.product.output, ops.add(layer.bias, shift))
    return None


@rule("multiply")
def merge_scales(node: Node) -> Replacement:
    outer = split_scale(result := node.output)
    if not outer or not only_reader(outer[0]) or not is_compute_float(result) or not (inner := split_scale(outer[0])):
        return None
    is_moderate = all(2**-16 < abs(scale) < 2**16 for scale in (inner[1], outer[1]))
    return ops.multiply(inner[0], inner[1] * outer[1]) if is_moderate and not is_rounding_sensitive(result) else None


@rule(ops.MatMul, ops.Conv)
def fold_scale_into_consumer(node: Node) -> Replacement:
    x, weights = node.inputs
    if not _gains_from_folding(node):
        return None
    source, number = unscaled(x)
    if source is not x and 1 / _MAX_SCALE <= abs(number) <= _MAX_SCALE:
        return ops.apply(node.operator, source, ops.multiply(weights, number))
    for source, other in both_orders(operands(x, "multiply")):
        if (scale := per_channel(other, channel_axis(node))) and _is_within(scale, _MAX_SCALE):
            return ops.apply(node.operator, source, ops.multiply(weights, _for_each_weight(node, scale)))
    return None


@rule(ops.MatMul, ops.Conv)
def fold_shift_into_consumer(node: Node) -> Replacement:
    """The layer must have no padding, whose zeros would be shifted too."""
    (x, weights), axis = node.inputs, channel_axis(node)
    windows = node.operator.windows if isinstance(node.operator, ops.Conv) else ()
    if not operands(x, "add") or any((w.before, w.after) != (0, 0) for w in windows) or not _gains_from_folding(node):
        return None
    for source, other in both_orders(operands(x, "add")):
        if (shift := per_channel(other, axis)) and _is_within(shift, _MAX_MOVED_SHIFT):
            patch = (1, x.shape[1], *(w.span for w in windows)) if windows else (*shift.shape[:-1], x.shape[-1])
            bias = ops.apply(node.operator, rebroadcast(shift, patch), weights)
            return ops.add(ops.apply(node.operator, source, weights), bias)
    return None


def _gains_from_folding(node: Node) -> bool:
    """A norm or a layer applies its own scale and shift for nothing. New weights would only slow compiling."""
    x = node.inputs[0]
    if not only_reader(x) or not is_compute_float(x) or not has_own_weights(node) or 0 in node.inputs[1].shape:
        return False
    sources = (y for z in operands(x, "add") or [x] for y in (z, *operands(z, "multiply")))
    return not any(isinstance(y.operator, ops.Normalize | ops.MatMul | ops.Conv) and not y.is_constant for y in sources)


def _for_each_weight(product: Node, vector: Tensor) -> Tensor:
    """A vector over the operand's channels, arranged to broadcast to the weights."""
    shape = product.inputs[1].shape
    if not isinstance(conv := product.operator, ops.Conv):
        return ops.along(vector, 0, 2)
    if conv.groups == 1 or vector.count == 1:
        return ops.along(vector, 1, len(shape))
    grouped = ops.reshape(vector, (conv.groups, 1, shape[1]))
    repeated = ops.broadcast_to(grouped, (conv.groups, shape[0] // conv.groups, shape[1]))
    return ops.reshape(repeated, shape[:2] + (1,) * len(conv.windows))


RULES = (
    add_negated_constant,
    fold_scale_into_producer,
    fold_shift_into_bias,
    merge_scales,
    fold_scale_into_consumer,
    fold_shift_into_consumer,
)

"""QDQ propagation: sinks `Dequantize` and hoists `Quantize`, so that the tensors between them stay integers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT8, INT32, UINT8
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import (
    both_orders,
    inputs_of,
    is_compute_float,
    only_reader,
    operands,
    operator_of,
    source_of,
    unbroadcast,
)
from tensorkiln.ops.nn.resize import ResizeNearest
from tensorkiln.ops.quantized.qdq import Dequantize, Quantize, dequantize, quantize, with_sign
from tensorkiln.passes.simplify.views import unbroadcast_shape


class Quantized(NamedTuple):
    """What a `Dequantize` reads. The scale and the zero point have the codes' rank, and size 1 where they repeat."""

    codes: Tensor
    scale: Tensor
    zero: Tensor

    def is_uniform(self, *axes: int) -> bool:
        """Whether the scale and the zero point repeat along these axes, or along all if none is given."""
        return all(self.scale.shape[axis] == self.zero.shape[axis] == 1 for axis in axes or range(self.codes.rank))


def quantized(tensor: Tensor) -> Quantized | None:
    """The parts of a tensor that is made from codes of at most eight bits."""
    if not isinstance(tensor.operator, Dequantize) or source_of(tensor).dtype.bits > 8:
        return None
    codes, scale, zero = inputs_of(tensor)
    return Quantized(codes, unbroadcast(scale), unbroadcast(zero))


def is_positive(scale: Tensor) -> bool:
    """Whether a scale is known to be neither zero, nor negative, nor infinite."""
    scale = unbroadcast(scale)
    return scale.is_constant and bool(np.all(((values := ops.value_of(scale)) > 0) & (values < np.inf)))


@rule(ops.Reshape, ops.Transpose, ops.Slice)
def sink_dequantize_past_view(node: Node) -> Replacement:
    (x,), view = node.inputs, node.operator
    if not quantized(x):
        return None
    repeated = [parameter for parameter in inputs_of(x)[1:] if isinstance(parameter.operator, ops.Broadcast)]
    if isinstance(view, ops.Reshape) and any(unbroadcast_shape(each, view.shape) is None for each in repeated):
        return None
    return dequantize(*(ops.apply(view, part) for part in inputs_of(x)))


@rule("multiply", "divide")
def fold_factor_into_scale(node: Node) -> Replacement:
    operation = operator_of(node, ops.Elementwise).operation
    for x, other in [node.inputs] if operation == "divide" else both_orders(node.inputs):
        factor = unbroadcast(other)
        if not factor.is_constant or not is_compute_float(x) or not (parts := quantized(x)):
            continue
        # Activations need one scale for all that a product sums, and weights one for each filter.
        follows_scale = factor.count == 1 or factor.shape == parts.scale.shape
        is_for_filters = x.is_constant and parts.scale.count == 1 and factor.count in factor.shape
        if parts.scale.is_constant and (follows_scale or is_for_filters):
            scale = ops.elementwise(operation, parts.scale, factor)
            return dequantize(parts.codes, scale, parts.zero) if np.isfinite(ops.value_of(scale)).all() else None
    return None


@rule(ops.Gather)
def sink_dequantize_past_gather(node: Node) -> Replacement:
    """An embedding table then stays as small as the file has it."""
    data, *indices = node.inputs
    if not (parts := quantized(data)):
        return None
    if parts.is_uniform():
        scale, zero = ops.reshape(parts.scale, ()), ops.reshape(parts.zero, ())
    else:
        scale, zero = (ops.apply(node.operator, parameter, *indices) for parameter in inputs_of(data)[1:])
    return dequantize(ops.apply(node.operator, parts.codes, *indices), scale, zero)


@rule(ops.Pool)
def sink_dequantize_past_max_pool(node: Node) -> Replacement:
    """A window that sees nothing but padding gives minus infinity, which no code stands for."""
    pool, parts = operator_of(node, ops.Pool), quantized(node.inputs[0])
    if pool.combiner != "maximum" or not parts or not parts.is_uniform(*range(2, parts.codes.rank)):
        return None
    pads = ((pad, window) for window in pool.windows for pad in (window.before, window.after))
    if not all(sizes.proves_at_most(pad, window.size - 1 if window.dilation == 1 else 0) for pad, window in pads):
        return None
    return dequantize(ops.apply(pool, parts.codes), parts.scale, parts.zero) if is_positive(parts.scale) else None


@rule(ops.Concat)
def sink_dequantize_past_concat(node: Node) -> Replacement:
    """Activations must share their scale. Weights may each bring their own, if they are joined along their filters."""
    axis, pieces = operator_of(node, ops.Concat).axis, [parts for x in node.inputs if (parts := quantized(x))]
    if len(pieces) != len(node.inputs) or len({piece.codes.dtype for piece in pieces}) > 1:
        return None
    codes = ops.apply(node.operator, *(piece.codes for piece in pieces))
    if len({piece[1:] for piece in pieces}) == 1 and pieces[0].is_uniform(axis):
        return dequantize(codes, *pieces[0][1:])
    others = [other for other in range(codes.rank) if other != axis]
    if not codes.is_constant or not others or not all(piece.is_uniform(*others) for piece in pieces):
        return None
    shapes = [ops.with_axis((1,) * codes.rank, axis, piece.codes.shape[axis]) for piece in pieces]
    _, scales, zeros = zip(*pieces, strict=True)
    return dequantize(codes, *(ops.concat(list(map(ops.broadcast_to, xs, shapes)), axis) for xs in (scales, zeros)))


@rule(ops.Pad, ResizeNearest)
def sink_dequantize_past_pad_or_resize(node: Node) -> Replacement:
    """This waits until convolutions have taken the pads in front of them. A zero is the zero point's code."""
    x, *fill = node.inputs
    if not (parts := quantized(x)) or not parts.is_uniform() or any(ops.number_in(each) != 0 for each in fill):
        return None
    codes = ops.apply(node.operator, parts.codes, *(ops.reshape(parts.zero, ()) for _ in fill))
    return dequantize(codes, parts.scale, parts.zero)


@rule(Quantize)
def hoist_quantize_above_concat(node: Node) -> Replacement:
    x, scale, zero = node.inputs[0], *map(unbroadcast, node.inputs[1:])
    if not isinstance(concat := x.operator, ops.Concat) or not only_reader(x) or not scale.count == zero.count == 1:
        return None
    return ops.apply(concat, *(quantize(piece, scale, zero) for piece in inputs_of(x)))


@rule(Quantize)
def hoist_quantize_above_view(node: Node) -> Replacement:
    """It then meets the product whose scale it folds into, and the view meets its inverse."""
    x, scale, zero = node.inputs[0], *map(unbroadcast, node.inputs[1:])
    is_rearranged = isinstance(x.operator, ops.Transpose | ops.Reshape) and only_reader(x) and not x.is_constant
    if not is_rearranged or not scale.count == zero.count == 1 or not x.operator:
        return None
    codes = quantize(source_of(x), ops.reshape(scale, ()), ops.reshape(zero, ()))
    return ops.apply(x.operator, codes)


@rule(Quantize)
def cancel_dequantize_quantize(node: Node) -> Replacement:
    x, scale, zero = node.inputs
    if not (parts := quantized(x)) or parts.scale is not unbroadcast(scale):
        return None
    if not is_compute_float(x) or not is_positive(scale):
        return None
    if parts.zero is unbroadcast(zero):
        return parts.codes
    # The codes that a model gives out keep the sign which those inside it have lost.
    ours, theirs = ops.number_in(parts.zero), ops.number_in(zero)
    is_shifted = (
        (parts.codes.dtype, zero.dtype) == (UINT8, INT8) and theirs is not None and ours == theirs - INT8.lowest
    )
    return with_sign(parts.codes, INT8) if is_shifted else None


@rule(Quantize)
def drop_relu_before_quantizing(node: Node) -> Replacement:
    x, scale, zero = node.inputs
    for source, other in both_orders(operands(x, "maximum")):
        if ops.number_in(other) == 0 and ops.number_in(zero) == zero.dtype.lowest and is_positive(scale):
            return quantize(source, scale, zero)
    return None


@rule(Quantize)
def make_activations_unsigned(node: Node) -> Replacement:
    """The integer kernels take uint8, and the change is invisible as long as the codes are only dequantised."""
    (x, scale, zero), codes = node.inputs, node.output
    if codes.dtype is not INT8 or codes.is_constant or not codes.uses:
        return None
    if not all(isinstance(reader.operator, Dequantize) and reader.inputs[2] is not codes for reader in codes.uses):
        return None
    unsigned = quantize(x, scale, with_sign(zero, UINT8))
    return {
        reader.output: dequantize(unsigned, reader.inputs[1], with_sign(reader.inputs[2], UINT8))
        for reader in codes.uses
    }


@rule("multiply")
def scale_operands_of_integer_product(node: Node) -> Replacement:
    """Gives ONNX Runtime's dynamic quantisation the form of QDQ, in which its layers fold and merge like any others."""
    for x, other in both_orders(node.inputs):
        if x.dtype is not FLOAT32 or not isinstance(x.operator, ops.Cast) or not only_reader(x):
            continue
        sums, factors = source_of(x), unbroadcast(other)
        if not isinstance(sums.operator, ops.MatMul) or sums.dtype is not INT32 or not only_reader(sums):
            continue
        a, b = map(quantized, inputs_of(sums))
        if not a or not b or not b.codes.is_constant or any(size != 1 for size in factors.shape[:-1]):
            continue
        while isinstance(factors.operator, ops.Reshape):
            factors = source_of(factors)
        for a_scale, b_scale in both_orders(list(map(unbroadcast, operands(factors, "multiply")))):
            if a_scale.count == 1 and b_scale.is_constant:
                left = dequantize(a.codes, ops.reshape(a_scale, ()), a.zero)
                return ops.apply(sums.operator, left, dequantize(b.codes, ops.along(b_scale, 0, 1), b.zero))
    return None


RULES = (
    sink_dequantize_past_view,
    fold_factor_into_scale,
    sink_dequantize_past_gather,
    sink_dequantize_past_max_pool,
    sink_dequantize_past_concat,
    cancel_dequantize_quantize,
    hoist_quantize_above_concat,
    drop_relu_before_quantizing,
    make_activations_unsigned,
    hoist_quantize_above_view,
    scale_operands_of_integer_product,
)

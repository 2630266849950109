"""Requantisation: from a layer's sums to its result's codes, in one multiply-add for each term and one clamp."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import (
    both_orders,
    inputs_of,
    only_reader,
    operands,
    source_of,
    split_number,
    unbroadcast,
)
from tensorkiln.ops.quantized.matmul import MAX_EXACT_PRODUCTS, IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import Dequantize, Quantize, dequantize, saturate, to_codes
from tensorkiln.passes.precision.qdq_propagation import (
    is_positive,
    quantized,
)

_MAX_DEPTH = 12
#: Scales between this and its reciprocal can be combined with no fear of leaving the range of a float.
_SMALLEST_MODERATE_SCALE = 2.0**-40


@rule(Quantize)
def fold_requantization(node: Node) -> Replacement:
    """Nothing can rely on the last bit of a sum, so the division may fold into the scales that precede it."""
    x, scale, zero = node.inputs[0], *map(unbroadcast, node.inputs[1:])
    if x.dtype is not FLOAT32 or x.is_constant or scale.count != 1 or not is_positive(scale):
        return None
    size = ops.value_of(scale).item()
    if not _SMALLEST_MODERATE_SCALE < size < 1 / _SMALLEST_MODERATE_SCALE or not _follows_sum(x, _MAX_DEPTH):
        return None
    scaled, restored = _scaled(x, 1 / size), _round_trip(node.output)
    if (middle := ops.number_in(zero)) is None:
        return to_codes(scaled, zero)
    lowest, highest = zero.dtype.lowest - middle, zero.dtype.highest - middle
    if restored and _stays_in_epilogue(restored):
        return {restored: ops.multiply(_rounded(scaled, lowest, highest, 0), size)}
    # Ties go to even, so only an even number may be added before rounding.
    steps = _rounded(scaled, lowest, highest, middle - middle % 2)
    return ops.cast(ops.add(steps, 1) if middle % 2 else steps, zero.dtype)


def _rounded(x: Tensor, lowest: float, highest: float, shift: float) -> Tensor:
    """`x`, held between the bounds and rounded, plus the shift. An activation's own bounds join those."""
    inner, bounds = x, (lowest, highest)
    while len(inner.uses) <= 1 and (clamp := split_number(inner, "minimum") or split_number(inner, "maximum")):
        limit, is_upper = min(max(clamp[1], bounds[0]), bounds[1]), bool(operands(inner, "minimum"))
        inner, bounds = clamp[0], (bounds[0], limit) if is_upper else (limit, bounds[1])
    form = _linear_form(inner, _MAX_DEPTH)
    # A NaN must become the lowest code, and not the activation's lowest. Integers make none.
    if bounds[0] != lowest and not all(_is_from_integers(term) for term, _ in form.terms):
        form, bounds = _linear_form(x, _MAX_DEPTH), (lowest, highest)
    total = ops.add(form.offset, shift)
    for term, factor in form.terms:
        total = ops.elementwise("multiply_add", term, factor, total)
    total = ops.broadcast_to(total, x.shape)
    return ops.elementwise("round", saturate(total, bounds[0] + shift, bounds[1] + shift))


class _LinearForm(NamedTuple):
    """A sum of tensors with constant factors, and of a constant offset."""

    terms: list[tuple[Tensor, Tensor]]
    offset: Tensor

    def times(self, factor: Tensor) -> _LinearForm:
        terms = [(term, ops.multiply(own, factor)) for term, own in self.terms]
        return _LinearForm(terms, ops.multiply(self.offset, factor))


def _linear_form(x: Tensor, depth: int) -> _LinearForm:
    def centered(integers: Tensor, center: Tensor) -> _LinearForm:
        offset = ops.elementwise("negate", ops.cast(unbroadcast(center), FLOAT32))
        return _LinearForm([(ops.cast(integers, FLOAT32), ops.scalar(1, FLOAT32))], offset)

    if unbroadcast(x).is_constant:
        return _LinearForm([], unbroadcast(x))
    if (parts := quantized(x)) and parts.scale.is_constant and parts.zero.is_constant:
        return centered(parts.codes, parts.zero).times(parts.scale)
    if depth and len(x.uses) <= 1:
        if addends := operands(x, "add"):
            first, second = (_linear_form(addend, depth - 1) for addend in addends)
            return _LinearForm(first.terms + second.terms, ops.add(first.offset, second.offset))
        for source, other in both_orders(operands(x, "multiply")):
            if _is_finite(unbroadcast(other)):
                return _linear_form(source, depth - 1).times(unbroadcast(other))
    pair = operands(source_of(x), "subtract") if isinstance(x.operator, ops.Cast) else ()
    if pair and _is_exact_as_float(pair[0]) and unbroadcast(pair[1]).is_constant:
        return centered(*pair)
    return _LinearForm([(x, ops.scalar(1, FLOAT32))], ops.scalar(0, FLOAT32))


def _is_finite(factor: Tensor) -> bool:
    return factor.is_constant and bool(np.isfinite(ops.value_of(factor)).all())


def _is_from_integers(x: Tensor) -> bool:
    return isinstance(x.operator, ops.Cast) and source_of(x).dtype.is_integer


def _is_exact_as_float(sums: Tensor) -> bool:
    """Then the zero point's compensation can wait until they are floats, and join the bias."""
    if not isinstance(sums.operator, IntegerConv | IntegerMatMul):
        return False
    weights = inputs_of(sums)[1]
    depth = sizes.product(weights.shape[1:]) if isinstance(sums.operator, IntegerConv) else weights.shape[-2]
    return sizes.proves_at_most(depth, MAX_EXACT_PRODUCTS)


def _round_trip(codes: Tensor) -> Tensor | None:
    """The result of dequantising the codes with their own scale and zero point, if nothing else reads them."""
    reader = only_reader(codes)
    if not reader or not isinstance(reader.operator, Dequantize) or not isinstance(codes.operator, Quantize):
        return None
    is_inverse = list(map(unbroadcast, reader.inputs[1:])) == list(map(unbroadcast, inputs_of(codes)[1:]))
    return reader.output if is_inverse else None


def _stays_in_epilogue(restored: Tensor) -> bool:
    """Whether it goes on in the same epilogue, and so need never be an integer. Of two that meet, one must wait."""
    if not (reader := only_reader(restored)) or not isinstance(reader.operator, ops.Elementwise):
        return False
    others = [parts.codes for x in reader.inputs if x is not restored and (parts := quantized(x))]
    return not any(only_reader(codes) and only_reader(codes.uses[0].output) for codes in others)


def _follows_sum(x: Tensor, depth: int) -> bool:
    operator = x.operator
    if isinstance(operator, IntegerConv | IntegerMatMul | ops.MatMul | ops.Conv | ops.Normalize | ops.Attention):
        return True
    if (terms := operands(x, "add") or operands(x, "multiply")) and all(map(quantized, terms)):
        return True
    passes_on = isinstance(operator, ops.Elementwise | ops.Cast | ops.View) and not x.is_constant
    return passes_on and depth > 0 and any(_follows_sum(source, depth - 1) for source in inputs_of(x))


def _scaled(x: Tensor, factor: float) -> Tensor:
    """Multiply by a positive factor, folding it into constants where possible."""
    return _absorbing(x, factor, _MAX_DEPTH) or ops.multiply(x, factor)


def _absorbing(x: Tensor, factor: float, depth: int) -> Tensor | None:
    if unbroadcast(x).is_constant:
        return ops.broadcast_to(ops.multiply(unbroadcast(x), factor), x.shape)
    if (parts := quantized(x)) and parts.scale.is_constant:
        return dequantize(parts.codes, ops.multiply(parts.scale, factor), parts.zero)
    if not only_reader(x) or not depth or not isinstance(operator := x.operator, ops.Elementwise):
        return None
    for source, other in both_orders(operands(x, "multiply")):
        if unbroadcast(other).is_constant:
            return ops.multiply(source, _scaled(other, factor))
    for source, other in both_orders(operands(x, "multiply")):
        if (parts := quantized(other)) and parts.scale.is_constant:
            return ops.multiply(source, _scaled(other, factor))
    if operator.operation not in ("add", "subtract", "maximum", "minimum"):
        return None
    first, second = (_absorbing(source, factor, depth - 1) for source in inputs_of(x))
    return first and second and ops.apply(operator, first, second)

"""Recognises decomposed layer norm, RMS norm, group norm and softmax, as each framework spells them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import only_reader, operands, operator_of, split_number, split_scale
from tensorkiln.passes.recognize.viewed import Part, Rows, Viewed, combine, splits

#: Enough for `y * (scale * (1 / deviation))`.
_MAX_DEPTH = 3


def _averaged(mean: Viewed) -> tuple[Viewed, Rows] | None:
    """What the tensor is the mean of."""
    scaled, quotient = split_scale(mean.tensor), operands(mean.tensor, "divide")
    if not (scaled or quotient) or not (found := mean.operand((scaled or quotient)[0]).reduced("add")):
        return None
    count = sizes.product(found[1].shape[axis] for axis in found[1].axes)
    if isinstance(count, int):
        return found if scaled and math.isclose(scaled[1] * count, 1, rel_tol=2e-7) else None
    divisor = mean.operand(quotient[1]).tensor.operator if quotient else None
    return found if isinstance(divisor, ops.Sizes) and set(divisor.values) == {count} else None


def _is_mean(mean: Viewed, x: Viewed, rows: Rows) -> bool:
    return (found := _averaged(mean)) is not None and found[1] == rows and found[0].is_same(x)


def _squared(square: Viewed) -> Viewed | None:
    pair = square.operands("multiply")
    return pair[0] if pair and pair[0].is_same(pair[1]) else None


class _Norm(NamedTuple):
    x: Viewed
    rows: Rows
    epsilon: float
    is_centered: bool

    def is_numerator(self, y: Viewed) -> bool:
        if not self.is_centered:
            return y.is_same(self.x)
        pair = y.operands("subtract")
        return bool(pair) and pair[0].is_same(self.x) and _is_mean(pair[1], self.x, self.rows)

    def build(self) -> Tensor:
        grouped = ops.reshape(self.x.build(), self.rows.shape)
        normalized = ops.normalize(grouped, self.rows.axes, self.epsilon, is_centered=self.is_centered)
        return ops.reshape(normalized, self.x.shape)


def _norm_dividing_by(deviation: Viewed) -> _Norm | None:
    if not (root := deviation.operands("sqrt")):
        return None
    total, epsilon = split_number(root[0].tensor, "add") or (root[0].tensor, 0.0)
    variance = root[0].operand(total)
    if (clamped := split_number(variance.tensor, "maximum")) and clamped[1] == 0:
        variance = variance.operand(clamped[0])
    # The one-pass form is `mean(x * x) - mean(x) * mean(x)`.
    second_moment, *correction = variance.operands("subtract") or [variance]
    if not (found := _averaged(second_moment)) or not (y := _squared(found[0])):
        return None
    rows = found[1]
    if correction and not ((mean := _squared(correction[0])) and _is_mean(mean, y, rows)):
        return None
    # TensorFlow corrects the two-pass form in that way too.
    pair = y.operands("subtract")
    for x, mean in [pair, pair[::-1]] if pair else []:
        if _is_mean(mean, x, rows):
            return _Norm(x, rows, epsilon, True)
    return _Norm(y, rows, epsilon, bool(correction))


def _norms_in(product: Viewed) -> Iterator[tuple[_Norm, list[Part]]]:
    """Each norm whose deviation the product is divided by, and the other factors."""
    for (deviation, is_divisor), others in splits(Part(product), "multiply", _MAX_DEPTH):
        if is_divisor and (norm := _norm_dividing_by(deviation)):
            yield norm, others


@rule("divide", "multiply")
def recognize_norm(node: Node) -> Replacement:
    """The scale may have been multiplied into either side already."""
    for norm, factors in _norms_in(Viewed.root(node.output)):
        for index, factor in enumerate(factors):
            for (y, is_divisor), rest in splits(factor, "multiply", 1):
                if not is_divisor and norm.is_numerator(y):
                    return combine(norm.build(), [*rest, *factors[:index], *factors[index + 1 :]], "multiply")
    return None


@rule("add", "subtract")
def center_before_scaling(node: Node) -> Replacement:
    """TensorFlow's `x * scale + (shift - mean * scale)` becomes `(x - mean) * scale + shift`."""
    if not any(operands(x, "multiply") and not x.is_constant for x in node.inputs):
        return None
    for (scaled, is_negated), others in splits(Part(Viewed.root(node.output)), "add", 1):
        pair = scaled.operands("multiply")
        for x, scale in [pair, pair[::-1]] if pair and others and not is_negated else []:
            for norm, _ in _norms_in(scale):
                if not norm.is_centered or not norm.x.is_same(x):
                    continue
                for offset, shifts in splits(others[0], "add", 2):
                    if mean := _mean_taken_away(offset, scale, norm):
                        centered = ops.subtract(x.build(), mean.build())
                        return combine(ops.multiply(centered, scale.build()), shifts, "add")
    return None


def _mean_taken_away(term: Part, scale: Viewed, norm: _Norm) -> Viewed | None:
    """The norm's mean, if the term is `-mean * scale`."""
    pair = term.value.operands("multiply")
    for signed, other in [pair, pair[::-1]] if pair else []:
        negated = signed.operands("negate")
        mean = negated[0] if negated else signed
        if bool(negated) != term.is_inverse and other.is_same(scale) and _is_mean(mean, norm.x, norm.rows):
            return mean
    return None


def _softmax_of(shifted: Viewed, rows: Rows, *, is_log: bool = False) -> Tensor | None:
    """That of `x`, if the tensor is `x - max(x)`. Without that shift exponentials may overflow, unlike a softmax's."""
    pair = shifted.operands("subtract")
    if not pair or len(rows.axes) != 1 or not (found := pair[1].reduced("maximum")):
        return None
    if found[1] != rows or not found[0].is_same(pair[0]):
        return None
    return ops.reshape(
        ops.softmax(ops.reshape(pair[0].build(), rows.shape), rows.axes[0], is_log=is_log), shifted.shape
    )


def _unmasked(terms: Viewed, shifted: Viewed) -> Viewed:
    """JAX's `where=` leaves out of the sum what it has made minus infinity, whose exponential is zero already."""
    outer, pair = terms.operands("select"), shifted.operands("subtract")
    inner = pair[0].operands("select") if outer and pair else []
    is_masked = inner and inner[0].is_same(outer[0]) and (inner[2].number, outer[2].number) == (-math.inf, 0)
    return outer[1] if is_masked else terms


@rule("divide", "multiply")
def recognize_softmax(node: Node) -> Replacement:
    for (total, is_divisor), others in splits(Part(Viewed.root(node.output)), "multiply", 2):
        if is_divisor and len(others) == 1 and not others[0].is_inverse and (found := total.reduced("add")):
            weights = others[0].value
            if (exponent := weights.operands("exp")) and _unmasked(found[0], exponent[0]).is_same(weights):
                return _softmax_of(exponent[0], found[1])
    return None


@rule("subtract")
def recognize_log_softmax(node: Node) -> Replacement:
    shifted, logarithm = Viewed.root(node.output).operands("subtract")
    if not (total := logarithm.operands("log")) or not (found := total[0].reduced("add")):
        return None
    exponent = found[0].operands("exp")
    return _softmax_of(shifted, found[1], is_log=True) if exponent and exponent[0].is_same(shifted) else None


@rule(ops.Softmax)
def drop_shift_before_softmax(node: Node) -> Replacement:
    """A softmax subtracts the maximum itself."""
    softmax, (shifted,) = operator_of(node, ops.Softmax), node.inputs
    rows = Rows(shifted.shape, (softmax.axis,))
    return _softmax_of(Viewed.root(shifted), rows, is_log=softmax.is_log) if only_reader(shifted) else None


RULES = (
    recognize_norm,
    center_before_scaling,
    recognize_softmax,
    recognize_log_softmax,
    drop_shift_before_softmax,
)

"""Recognises decomposed layer norm, RMS norm and softmax.

A statistic counts only if it is broadcast straight back along the axes that it was taken over. Any other view in
between, as after `keepdims=0`, pairs it with other elements.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import (
    both_orders,
    only_reader,
    operands,
    operator_of,
    source_of,
    split_number,
    split_scale,
    unbroadcast,
)

Axes = tuple[int, ...]


def _reduced(tensor: Tensor, combiner: str) -> tuple[Tensor, Axes] | None:
    operator = tensor.operator
    if isinstance(operator, ops.Reduce) and operator.combiner == combiner:
        return source_of(tensor), operator.axes
    return None


def _averaged(tensor: Tensor) -> tuple[Tensor, Axes] | None:
    """What the tensor is the mean of, and over which axes."""
    scaled, quotient = split_scale(tensor), operands(tensor, "divide")
    if not (scaled or quotient) or not (found := _reduced((scaled or quotient)[0], "add")):
        return None
    count = sizes.product(found[0].shape[axis] for axis in found[1])
    if isinstance(count, int):
        return found if scaled and math.isclose(scaled[1] * count, 1, rel_tol=2e-7) else None
    divisor = unbroadcast(quotient[1]).operator if quotient else None
    return found if isinstance(divisor, ops.Sizes) and set(divisor.values) == {count} else None


def _quotients(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """The ways to see the node as a tensor over a divisor, the latter before its broadcast."""
    if node.operator.kind == "divide":
        yield node.inputs[0], unbroadcast(node.inputs[1])
        return
    for x, other in both_orders(node.inputs):
        if (pair := operands(unbroadcast(other), "divide")) and ops.number_in(pair[0]) == 1:
            yield x, pair[1]


def _centered(tensor: Tensor, axes: Axes) -> Tensor | None:
    """`x`, if the tensor is `x - mean(x)`."""
    pair = operands(tensor, "subtract")
    return pair[0] if pair and _averaged(unbroadcast(pair[1])) == (pair[0], axes) else None


@rule("divide", "multiply")
def recognize_norm(node: Node) -> Replacement:
    for y, deviation in _quotients(node):
        if not (root := operands(deviation, "sqrt")):
            continue
        variance, epsilon = split_number(root[0], "add") or (root[0], 0.0)
        if not (mean := _averaged(variance)) or list(operands(mean[0], "multiply")) != [y, y]:
            continue
        x = _centered(y, mean[1])
        return ops.normalize(x or y, mean[1], epsilon, is_centered=x is not None)
    return None


def _unshifted(tensor: Tensor, axes: Axes) -> Tensor | None:
    """`x`, if the tensor is `x - max(x)`. Without that shift exponentials may overflow, unlike a softmax's."""
    pair = operands(tensor, "subtract")
    is_shifted = pair and len(axes) == 1 and _reduced(unbroadcast(pair[1]), "maximum") == (pair[0], axes)
    return pair[0] if is_shifted else None


@rule("divide", "multiply")
def recognize_softmax(node: Node) -> Replacement:
    for weights, total in _quotients(node):
        exponent, found = operands(weights, "exp"), _reduced(total, "add")
        if exponent and found and found[0] is weights and (x := _unshifted(exponent[0], found[1])):
            return ops.softmax(x, found[1][0])
    return None


@rule("subtract")
def recognize_log_softmax(node: Node) -> Replacement:
    shifted, total = node.inputs[0], operands(unbroadcast(node.inputs[1]), "log")
    if not total or not (found := _reduced(total[0], "add")) or list(operands(found[0], "exp")) != [shifted]:
        return None
    x = _unshifted(shifted, found[1])
    return ops.softmax(x, found[1][0], is_log=True) if x else None


@rule(ops.Softmax)
def drop_shift_before_softmax(node: Node) -> Replacement:
    """A softmax subtracts the maximum itself."""
    x = _unshifted(node.inputs[0], (operator_of(node, ops.Softmax).axis,))
    return ops.apply(node.operator, x) if x and only_reader(node.inputs[0]) else None


RULES = (recognize_norm, recognize_softmax, recognize_log_softmax, drop_shift_before_softmax)

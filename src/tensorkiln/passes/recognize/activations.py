"""Recognises GELU, SiLU, the sigmoid and erfc.

Gated activations are compared as polynomials, so the order of their operations is free.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import inputs_of, only_reader, operands, split_number

#: The coefficient for each pair of powers: that of an activation's operand, and that of its gate.
Polynomial: TypeAlias = dict[tuple[int, int], float]

_RING = ("add", "subtract", "multiply", "divide", "negate")
_MAX_DEPTH = 7


class Activation(NamedTuple):
    """`operation(x) = result(x, gate(argument(x)))`."""

    operation: str
    argument: Polynomial
    result: Polynomial


_ROOT = math.sqrt(2 / math.pi)
_BY_GATE: dict[object, Sequence[Activation]] = {
    "sigmoid": [Activation("silu", {(1, 0): 1}, {(1, 1): 1})],
    "tanh": [Activation("gelu_tanh", {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}, {(1, 0): 0.5, (1, 1): 0.5})],
    "erf": [
        Activation("gelu", {(1, 0): math.sqrt(0.5)}, {(1, 0): 0.5, (1, 1): 0.5}),
        Activation("gelu", {(1, 0): -math.sqrt(0.5)}, {(1, 0): 0.5, (1, 1): -0.5}),
    ],
    "erfc": [Activation("gelu", {(1, 0): -math.sqrt(0.5)}, {(1, 1): 0.5})],
}


@rule("sigmoid", "tanh", "erf", "erfc")
def recognize_gated_activation(node: Node) -> Replacement:
    (argument,), gate = node.inputs, node.output
    # Constants match if they are the nearest that their type has, or were written with six digits.
    tolerance = 2.0**-7 if gate.dtype.label == "bfloat16" else 2.0**-10 if gate.dtype.is_storage else 2e-6
    for x, activation in itertools.product(_terms_of(argument), _BY_GATE[node.operator.kind]):
        scale = _ratio(_expand(argument, x, gate), activation.argument, tolerance)
        if scale is None or not math.isclose(scale, 1, rel_tol=tolerance):
            continue
        for result in reversed(list(_sole_readers(gate))):
            if (scale := _ratio(_expand(result, x, gate), activation.result, tolerance)) is not None:
                return {result: ops.multiply(ops.elementwise(activation.operation, x), scale)}
    return None


def _is_ring_operation(tensor: Tensor) -> bool:
    return tensor.operator is not None and tensor.operator.kind in _RING


def _terms_of(tensor: Tensor) -> list[Tensor]:
    """The tensor and those that it might be a polynomial of, nearest first."""
    found = layer = [tensor]
    for _ in range(_MAX_DEPTH):
        layer = list(dict.fromkeys(x for y in layer if _is_ring_operation(y) for x in inputs_of(y)))
        found = found + layer
    return [x for x in dict.fromkeys(found) if ops.number_in(x) is None]


def _sole_readers(tensor: Tensor) -> Iterator[Tensor]:
    """A gate that something else reads must be computed anyway, and is then better used than computed twice."""
    for _ in range(_MAX_DEPTH):
        if not (reader := only_reader(tensor)) or reader.operator.kind not in _RING:
            return
        tensor = reader.output
        yield tensor


def _expand(tensor: Tensor, x: Tensor, gate: Tensor, depth: int = _MAX_DEPTH) -> Polynomial | None:
    if tensor is x or tensor is gate:
        return {(int(tensor is x), int(tensor is gate)): 1}
    if (number := ops.number_in(tensor)) is not None:
        return {(0, 0): number}
    if not depth or not tensor.operator or not _is_ring_operation(tensor):
        return None
    parts = []
    for operand in inputs_of(tensor):
        if (part := _expand(operand, x, gate, depth - 1)) is None:
            return None
        parts.append(part)
    match tensor.operator.kind, parts:
        case "add", [a, b]:
            return _add(a, b)
        case "subtract", [a, b]:
            return _add(a, _multiply(b, {(0, 0): -1}))
        case "multiply", [a, b]:
            return _multiply(a, b)
        case "negate", [a]:
            return _multiply(a, {(0, 0): -1})
        case "divide", [a, b] if b.keys() == {(0, 0)} and b[0, 0]:
            return _multiply(a, {(0, 0): 1 / b[0, 0]})
    return None


def _add(a: Polynomial, b: Polynomial) -> Polynomial:
    return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (left, p), (right, q) in itertools.product(a.items(), b.items()):
        result[left[0] + right[0], left[1] + right[1]] += p * q
    return result


def _ratio(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> float | None:
    """The number by which one polynomial is a multiple of the other, if it is one."""
    if found is None or found.keys() != wanted.keys():
        return None
    first, *others = (found[powers] / coefficient for powers, coefficient in wanted.items())
    is_multiple = all(math.isclose(first, other, rel_tol=tolerance) for other in others)
    return first if is_multiple and first != 0 and math.isfinite(first) else None


@rule("divide")
def recognize_sigmoid(node: Node) -> Replacement:
    """`1 / (1 + exp(-x))`, or `x` over the same."""
    numerator, total = node.inputs
    if not only_reader(total) or not (added := split_number(total, "add")) or added[1] != 1:
        return None
    if not only_reader(added[0]) or not (exponent := operands(added[0], "exp")):
        return None
    if ops.number_in(numerator) == 1:
        return ops.elementwise("sigmoid", ops.elementwise("negate", exponent[0]))
    return ops.elementwise("silu", numerator) if list(operands(exponent[0], "negate")) == [numerator] else None


#: More operations than XLA's expansion of erfc has in fp64.
_MAX_EXPANSION = 192


@rule("select")
def recognize_erfc(node: Node) -> Replacement:
    """XLA expands erfc as it exports, into polynomials that meet where `abs(x)` is 1.

    Their coefficients differ between types and releases, so the expression is known by its values.
    """
    test, near = operands(node.inputs[0], "less"), operands(node.inputs[1], "subtract")
    if not test or not near or not (magnitude := operands(test[0], "absolute")) or not node.output.dtype.is_float:
        return None
    if ops.number_in(test[1]) != 1 or ops.number_in(near[0]) != 1 or magnitude[0].dtype is not node.output.dtype:
        return None
    samples = np.linspace(-9, 9, 577)
    with np.errstate(all="ignore"):
        values = _evaluate(node.output, {magnitude[0]: samples}, _MAX_EXPANSION)
    is_erfc = values is not None and np.allclose(values, ops.SCALARS["erfc"].reference(samples), rtol=1e-5, atol=0)
    return ops.elementwise("erfc", magnitude[0]) if is_erfc else None


def _evaluate(tensor: Tensor, known: dict[Tensor, Array], depth: int) -> Array | None:
    """In fp64, if the tensor is a short elementwise function of those that are known."""
    if tensor in known:
        return known[tensor]
    if (number := ops.number_in(tensor)) is not None:
        return np.array(number)
    if not isinstance(operator := tensor.operator, ops.Elementwise) or not depth:
        return None
    arguments = []
    for operand in inputs_of(tensor):
        if (argument := _evaluate(operand, known, depth - 1)) is None:
            return None
        arguments.append(argument)
    known[tensor] = operator.reference(*arguments)
    return known[tensor]


RULES = (recognize_gated_activation, recognize_sigmoid, recognize_erfc)

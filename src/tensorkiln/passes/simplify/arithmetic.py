"""Algebraic simplification. No rule makes or loses a NaN or an infinity: `x * 0` and `x - x` stay."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16, BOOL, FLOAT16, DType
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import (
    both_orders,
    inputs_of,
    is_compute_float,
    is_rounding_sensitive,
    operands,
    operator_of,
    rebroadcast,
    source_of,
    unbroadcast,
)

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _identity_operand(operation: str, dtype: DType) -> float:
    if operation in ("maximum", "minimum"):
        return dtype.lowest if operation == "maximum" else dtype.highest
    if operation == "and":
        return -1 if dtype.kind == "signed" else dtype.highest
    return 1 if operation in ("multiply", "divide", "quotient", "power") else 0


@rule(*_COMMUTATIVE, "subtract", "divide", "quotient", "power")
def drop_identity_operand(node: Node) -> Replacement:
    operation, result = operator_of(node, ops.Elementwise).operation, node.output
    neutral = _identity_operand(operation, result.dtype)
    for x, other in both_orders(node.inputs) if operation in _COMMUTATIVE else [node.inputs]:
        if ops.number_in(other) == neutral:
            # Adding zero clears the sign of a zero, which decides the sign of the infinity that dividing by it gives.
            is_divisor = any(reader.operator.kind == "divide" and reader.inputs[1] is result for reader in result.uses)
            return None if neutral == 0 and is_divisor else x
    return None


@rule("and", "or")
def fold_logic(node: Node) -> Replacement:
    for x, other in both_orders(node.inputs):
        if x is other or (x.dtype is BOOL and ops.number_in(other) == (node.operator.kind == "or")):
            return other
    return None


@rule("negate", "not", "invert")
def drop_double_negation(node: Node) -> Replacement:
    (x,) = node.inputs
    return source_of(x) if x.operator == node.operator else None


@rule("select")
def fold_select(node: Node) -> Replacement:
    condition, if_true, if_false = node.inputs
    if (known := ops.number_in(condition)) is not None:
        return if_true if known else if_false
    if opposite := operands(unbroadcast(condition), "not"):
        return ops.apply(node.operator, rebroadcast(opposite[0], condition.shape), if_false, if_true)
    return if_true if if_true is if_false else None


@rule("divide")
def multiply_by_reciprocal(node: Node) -> Replacement:
    """This is exact for a power of two, and otherwise may differ in the last bit."""
    x, divisor = node.inputs
    if not is_compute_float(x) or x.is_constant or not (number := ops.number_in(divisor)):
        return None
    smallest = float(np.finfo(x.dtype.numpy).smallest_normal)
    if not smallest <= abs(number) <= 1 / smallest:
        return None
    is_exact = abs(math.frexp(number)[0]) == 0.5
    return ops.multiply(x, 1 / number) if is_exact or not is_rounding_sensitive(node.output) else None


@rule("power")
def expand_power(node: Node) -> Replacement:
    x, exponent = node.inputs[0], ops.number_in(node.inputs[1])
    if exponent == 0:
        return ops.full(x.shape, 1, x.dtype)
    if exponent == 2:
        return ops.multiply(x, x)
    if exponent in (3, 4):
        square = ops.multiply(x, x)
        return ops.multiply(square, x if exponent == 3 else square)
    if not x.dtype.is_float or exponent not in (-1, 0.5, -0.5):
        return None
    if exponent == -1:
        return ops.divide(1, x)
    root = ops.sqrt(x)
    if not _is_never_negative(x):
        # The power of minus infinity is infinity and that of minus zero is zero, unlike their square roots.
        root = ops.select(ops.equal(x, -math.inf), math.inf, ops.elementwise("absolute", root))
    return root if exponent == 0.5 else ops.divide(1, root)


def _is_never_negative(tensor: Tensor, depth: int = 8) -> bool:
    operator, inputs = tensor.operator, inputs_of(tensor)
    if (number := ops.number_in(tensor)) is not None:
        return math.copysign(1, number) > 0
    if operator is None or not tensor.dtype.is_float or not depth:
        return False
    if operator.kind in ("absolute", "exp") or (operator.kind == "multiply" and inputs[0] is inputs[1]):
        return True
    if isinstance(operator, ops.Sizes):
        return all(map(sizes.proves_nonnegative, operator.values))
    is_sum = isinstance(operator, ops.Reduce) and operator.combiner == "add"
    keeps_sign = is_sum or operator.kind in ("add", "multiply", "divide") or isinstance(operator, ops.View | ops.Cast)
    return keeps_sign and all(_is_never_negative(x, depth - 1) for x in inputs)


@rule(ops.Cast)
def skip_lossless_cast(node: Node) -> Replacement:
    (x,), dtype = node.inputs, node.output.dtype
    if x.dtype is dtype:
        return x
    if not isinstance(x.operator, ops.Cast) or not _represents(x.dtype, (source := source_of(x)).dtype):
        return None
    # An integer out of range wraps, but a float that holds the same number does not.
    if x.dtype.is_float and source.dtype.is_integer and dtype.is_integer and not _represents(dtype, source.dtype):
        return None
    return ops.cast(source, dtype)


def _represents(target: DType, source: DType) -> bool:
    """Whether every value of one type is a value of the other."""
    if not target.is_float:
        return not source.is_float and target.lowest <= source.lowest and source.highest <= target.highest
    if target.label not in _SIGNIFICANT_BITS:
        return False
    if source.is_float:
        return target is source or (target not in (FLOAT16, BFLOAT16) and target.bits > source.bits)
    return source.bits <= _SIGNIFICANT_BITS[target.label]


RULES = (
    drop_identity_operand,
    fold_logic,
    drop_double_negation,
    fold_select,
    multiply_by_reciprocal,
    expand_power,
    skip_lossless_cast,
)

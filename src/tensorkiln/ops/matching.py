"""Pattern-matching helpers, for rewrite rules and planners."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tensorkiln import ops
from tensorkiln.graph import Node, Operator, Tensor
from tensorkiln.sizes import Size

Kind = TypeVar("Kind", bound=Operator)

#: Operations in which the last bit of an operand can decide the whole result.
_STEPS = frozenset({"floor", "ceil", "round", "sign", "equal", "less", "less_equal", "remainder", "fmod"})
_MAX_VISITED = 32


def operator_of(node: Node, kind: type[Kind]) -> Kind:
    """The node's operator, which the rule has asked to be of this kind."""
    assert isinstance(node.operator, kind)
    return node.operator


def inputs_of(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.node.inputs if tensor.node else ()


def source_of(tensor: Tensor) -> Tensor:
    """The first input of the node that makes the tensor."""
    return inputs_of(tensor)[0]


def operands(tensor: Tensor, operation: str) -> Sequence[Tensor]:
    """The operands if this scalar operation makes the tensor, and otherwise none."""
    node = tensor.node
    return node.inputs if node and node.operator.kind == operation else ()


def both_orders(pair: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Both orders of a commutative operation's operands, if there are any."""
    if pair:
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def only_reader(tensor: Tensor) -> Node | None:
    return tensor.uses[0] if len(tensor.uses) == 1 else None


def unbroadcast(tensor: Tensor) -> Tensor:
    """The tensor before it was broadcast. It has the same rank."""
    while isinstance(tensor.operator, ops.Broadcast):
        tensor = source_of(tensor)
    return tensor


def rebroadcast(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    """Broadcast to a shape of the same rank, which the graph has already checked."""
    return tensor if tensor.shape == tuple(shape) else ops.apply(ops.Broadcast(tuple(shape)), tensor)


def split_number(tensor: Tensor, operation: str) -> tuple[Tensor, float] | None:
    """The two operands of a commutative operation, if one is a known number."""
    for x, other in both_orders(operands(tensor, operation)):
        if (number := ops.number_in(other)) is not None:
            return x, number
    return None


def split_scale(tensor: Tensor) -> tuple[Tensor, float] | None:
    """`(x, scale)` if the tensor is `x` times or over a number, which is finite and not zero."""
    if (pair := operands(tensor, "divide")) and (divisor := ops.number_in(pair[1])):
        found: tuple[Tensor, float] | None = pair[0], 1 / divisor
    else:
        found = split_number(tensor, "multiply")
    return found if found and found[1] != 0 and math.isfinite(found[1]) else None


def unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """The tensor without the numbers that it was multiplied by, and their product."""
    if not only_reader(tensor):
        return tensor, 1
    if isinstance(view := tensor.operator, ops.View):
        source, scale = unscaled(source_of(tensor))
        return (tensor if source is source_of(tensor) else ops.apply(view, source)), scale
    if scaled := split_scale(tensor):
        source, scale = unscaled(scaled[0])
        return source, scale * scaled[1]
    return tensor, 1


def is_compute_float(tensor: Tensor) -> bool:
    """Whether it is fp32 or fp64, so that constants of its type are precise enough to be combined."""
    return tensor.dtype.is_float and not tensor.dtype.is_storage


def is_rounding_sensitive(tensor: Tensor) -> bool:
    """Whether the tensor may be rounded or compared further on, where 49 * (1 / 49) would not pass for 1.

    The search ends at a sum, whose order is free and whose last bit nothing can rely on.
    """
    pending, seen = [tensor], set[Node]()
    while pending:
        for reader in pending.pop().uses:
            operator = reader.operator
            if reader in seen or _sums(operator) or _is_leaky_relu_test(reader):
                continue
            seen.add(reader)
            is_rounding = isinstance(operator, ops.Cast) and not (operator.dtype.is_float and operator.dtype.bits >= 16)
            if is_rounding or operator.kind in _STEPS or operator.graphs or len(seen) > _MAX_VISITED:
                return True
            pending += reader.outputs
    return False


def _is_leaky_relu_test(node: Node) -> bool:
    """Whether it is the test of a leaky ReLU or its like, whose two sides meet where the test changes."""
    if node.operator.kind != "less" or not (choice := only_reader(node.output)) or choice.operator.kind != "select":
        return False
    return any(x in choice.inputs and ops.number_in(other) == 0 for x, other in both_orders(node.inputs))


def _sums(operator: Operator) -> bool:
    if isinstance(operator, ops.Reduce | ops.Pool):
        return operator.combiner == "add"
    return isinstance(operator, ops.MatMul | ops.Conv | ops.Attention | ops.Softmax | ops.Normalize)

"""Which constants become weights."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln import ops
from tensorkiln.graph import Node, Tensor
from tensorkiln.sizes import guess

#: A constant may outgrow what it is made from by this many elements and this factor. Past that it is computed in
#: each run, so a broadcast of one number never fills the artifact.
_FREE_ELEMENTS = 1 << 20
_MOST_GROWTH = 8


def find_folded(nodes: Iterable[Node]) -> set[Tensor]:
    """The tensors that are computed at compile time."""
    made_from: dict[Tensor, int] = {}
    folded = set()
    for node in nodes:
        if not all(tensor.is_constant for tensor in node.outputs) or not all(x in made_from for x in node.inputs):
            continue
        for tensor in node.outputs:
            count = guess(tensor.count)
            is_own_source = isinstance(node.operator, ops.Constant | ops.Pad)
            source = count if is_own_source else sum(made_from[x] for x in node.inputs)
            if count <= _FREE_ELEMENTS + _MOST_GROWTH * source:
                folded.add(tensor)
            # A broadcast that is too large to store can still be an operand of something that is not.
            if tensor in folded or isinstance(node.operator, ops.View):
                made_from[tensor] = min(source, count)
    return folded


def repeats_elements(tensor: Tensor) -> bool:
    """Whether a chain of views that ends here holds a broadcast, which is better indexed than stored."""
    while tensor.node and isinstance(tensor.node.operator, ops.View):
        if guess(tensor.count) > guess(tensor.node.inputs[0].count):
            return True
        tensor = tensor.node.inputs[0]
    return False


def has_vanishing_factor(node: Node) -> bool:
    """Whether it multiplies by a number so small that fp32 cannot hold its square."""
    factors = map(ops.number_in, node.inputs) if node.operator.kind == "multiply" else ()
    return any(factor is not None and abs(factor) < 1e-19 for factor in factors)

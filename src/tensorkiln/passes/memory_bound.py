"""Marks the matmuls that are likely to have few rows, and so to wait for their weights and not for arithmetic."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Replacement, Rule, rule
from tensorkiln.ops.matching import operator_of, source_of
from tensorkiln.sizes import guess, product, symbols_of

#: From about twice as many rows, arithmetic hides the memory.
_FEW_ROWS = 4
#: A decoder's length is guessed like any other, although it is 1 in all its calls but the first.
_FEW_ROWS_IN_A_DECODER = 512
#: A smaller weight stays in the caches.
_MIN_WEIGHTS = 1 << 16


def marking_rule(graph: Graph) -> Rule:
    max_rows = _FEW_ROWS_IN_A_DECODER if any(map(_has_kv_cache, graph.walk())) else _FEW_ROWS

    @rule(ops.MatMul)
    def mark_memory_bound(node: Node) -> Replacement:
        matmul, (left, weights) = operator_of(node, ops.MatMul), node.inputs
        if matmul.is_memory_bound or left.is_constant or not weights.is_constant or guess(weights.count) < _MIN_WEIGHTS:
            return None
        # A sound's guessed length makes few frames, but a real one's does not.
        rows = product(left.shape[:-1])
        if max(guess(rows), *(symbol.guess for symbol in symbols_of(rows)), 0) > max_rows:
            return None
        return ops.apply(replace(matmul, is_memory_bound=True), left, weights)

    return mark_memory_bound


def _has_kv_cache(graph: Graph) -> bool:
    """In a branch, an input is first sliced to the sizes that the branch's own checks prove it to have."""
    pasts = (source_of(x) for x in graph.outputs if isinstance(x.operator, ops.Concat))
    return any((source_of(x) if isinstance(x.operator, ops.Slice) else x) in graph.inputs for x in pasts)

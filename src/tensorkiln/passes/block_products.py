"""Fusion around matmuls by weights in blocks: siblings become one dispatch, which takes in the RMS norm before them.

A decoder's layer is then four products, and each dispatch that is saved is a pause less in the stream of its weights.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import both_orders, inputs_of, only_reader, operands, operator_of, source_of, unbroadcast
from tensorkiln.ops.quantized.blocks import BlockMatMul
from tensorkiln.ops.quantized.formats import BlockFormat

#: Each part of the merged result then starts where a vector does, on any target.
_ALIGNMENT = 16
_MAX_SIBLINGS = 4


@rule(BlockMatMul)
def fold_rms_norm(node: Node) -> Replacement:
    product, (x, *matrices) = operator_of(node, BlockMatMul), node.inputs
    if product.norm or not product.quantizes:
        return None
    for normalized, gain in (*both_orders(operands(x, "multiply")), (x, None)):
        norm = normalized.operator
        if not isinstance(norm, ops.Normalize) or norm.is_centered or norm.axes != (x.rank - 1,):
            continue
        gain = unbroadcast(gain) if gain else ops.full(x.shape[-1:], 1, x.dtype)
        if gain.is_constant and gain.count == gain.shape[-1] == x.shape[-1]:
            return ops.apply(
                replace(product, norm=norm), source_of(normalized), *matrices, ops.reshape(gain, [gain.count])
            )
    return None


@rule("multiply")
def fuse_glu(node: Node) -> Replacement:
    """The two products then meet in registers, and neither is stored."""
    for activated, values in both_orders(node.inputs):
        if not isinstance(activation := activated.operator, ops.Elementwise) or len(inputs_of(activated)) != 1:
            continue
        gates = source_of(activated)
        if not (_is_mergeable(gates) and _is_mergeable(values) and all(map(only_reader, (gates, activated, values)))):
            continue
        (x, first), (other, second) = inputs_of(gates), inputs_of(values)
        if x is other and gates.operator == values.operator and isinstance(gates.operator, BlockMatMul):
            return ops.apply(replace(gates.operator, gate=activation.operation), x, ops.concat([first, second], 0))
    return None


@rule(BlockMatMul)
def merge_siblings(node: Node) -> Replacement:
    """Matrices of one format are joined too, so that the rows are quantised once for them."""
    x = node.inputs[0]
    siblings = [reader for reader in x.uses if any(map(_is_mergeable, reader.outputs))]
    if node not in siblings or not 2 <= len(siblings) <= _MAX_SIBLINGS:
        return None
    by_format: dict[BlockFormat, list[Node]] = defaultdict(list)
    for each in siblings:
        by_format[operator_of(each, BlockMatMul).formats[0]].append(each)
    matrices = (ops.concat([each.inputs[1] for each in alike], 0) for alike in by_format.values())
    merged = ops.apply(BlockMatMul(tuple(by_format), quantizes=True), x, *matrices)
    results = [each.output for alike in by_format.values() for each in alike]
    starts = accumulate((y.shape[-1] for y in results), initial=0)
    return {y: ops.narrow(merged, -1, start, y.shape[-1]) for y, start in zip(results, starts, strict=False)}


def _is_mergeable(result: Tensor) -> bool:
    """Whether it is a plain product by one matrix, which nothing else reads."""
    product = result.operator
    if not isinstance(product, BlockMatMul) or product != BlockMatMul(product.formats[:1], quantizes=True):
        return False
    data = inputs_of(result)[1]
    return data.is_constant and len(data.uses) == 1 and data.shape[0] % _ALIGNMENT == 0


#: Each of these runs to its end before the next starts, since what one has made takes no part in an earlier one.
PHASES = {"fuse GLUs": (fuse_glu,), "merge blocks": (merge_siblings,), "fold norms": (fold_rms_norm,)}

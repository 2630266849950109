"""Fusion around matmuls by weights in blocks: siblings become one dispatch, which takes in the RMS norm before them.

A decoder's layer is then four products, and each dispatch that is saved is a pause less in the stream of its weights.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, groupby

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, rule
from tensorkiln.ops.matching import both_orders, operands, operator_of, source_of, unbroadcast
from tensorkiln.ops.quantized.blocks import BlockMatMul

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


@rule(BlockMatMul)
def merge_siblings(node: Node) -> Replacement:
    """Matrices of one format are joined too. The rows of each are quantised once."""

    def is_sibling(other: Node) -> bool:
        operator = other.operator
        if not isinstance(operator, BlockMatMul) or not operator.quantizes or len(operator.formats) > 1:
            return False
        data = other.inputs[1]
        return operator.norm is None and data.is_constant and len(data.uses) == 1 and data.shape[0] % _ALIGNMENT == 0

    x = node.inputs[0]
    siblings = [reader for reader in x.uses if is_sibling(reader)]
    if node not in siblings or not 2 <= len(siblings) <= _MAX_SIBLINGS:
        return None
    format_of = {each: operator_of(each, BlockMatMul).formats[0] for each in siblings}
    siblings.sort(key=lambda each: list(format_of.values()).index(format_of[each]))
    matrices = {
        format: ops.concat([x.inputs[1] for x in run], 0) for format, run in groupby(siblings, format_of.__getitem__)
    }
    merged = ops.apply(BlockMatMul(tuple(matrices), quantizes=True), x, *matrices.values())
    starts = accumulate((each.output.shape[-1] for each in siblings), initial=0)
    return {
        each.output: ops.narrow(merged, -1, start, each.output.shape[-1])
        for each, start in zip(siblings, starts, strict=False)
    }

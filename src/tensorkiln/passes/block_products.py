"""Matmuls by weights in blocks: finding them, and fusing siblings, a GLU and the RMS norm before them into one.

A decoder's layer is then four products, and each dispatch that is saved is a pause less in the stream of its weights.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, HALF_TYPES
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import both_orders, inputs_of, only_reader, operands, operator_of, source_of, unbroadcast
from tensorkiln.ops.quantized.blocks import BlockMatMul, BlockRows, DecodeBlocks
from tensorkiln.ops.quantized.formats import BlockFormat
from tensorkiln.passes.horizontal_fusion import split_among
from tensorkiln.passes.scale_folding import layer_from

#: Each part of the merged result then starts where a vector does, on any target.
_ALIGNMENT = 16
_MAX_SIBLINGS = 4


@rule(ops.MatMul)
def keep_blocks_in_product(node: Node) -> Replacement:
    """A file that decodes a matrix and then multiplies by it has asked for float arithmetic."""
    x, weights = node.inputs
    if weights.operator != ops.Transpose((1, 0)) or not (found := _decoded(source_of(weights))):
        return None
    format, data = found
    return ops.cast(ops.apply(BlockMatMul((format,)), ops.cast(x, FLOAT32), data), x.dtype)


@rule(ops.Gather)
def keep_blocks_in_embedding(node: Node) -> Replacement:
    (table, *indices), y = node.inputs, node.output
    if node.operator != ops.Gather((None, y.rank - 1)) or not (found := _decoded(table)):
        return None
    (format, data), ids = found, unbroadcast(indices[0])
    if ids.shape != (*y.shape[:-1], 1) or y.shape[-1] != table.shape[1]:
        return None
    return ops.cast(ops.reshape(ops.apply(BlockRows(format), data, ops.reshape(ids, [ids.count])), y.shape), y.dtype)


def _decoded(matrix: Tensor) -> tuple[BlockFormat, Tensor] | None:
    if isinstance(matrix.operator, ops.Cast) and matrix.dtype in HALF_TYPES:
        matrix = source_of(matrix)
    if not isinstance(matrix.operator, DecodeBlocks) or not matrix.is_constant or not matrix.count:
        return None
    return matrix.operator.format, source_of(matrix)


@rule(BlockMatMul)
def expand_plain_floats(node: Node) -> Replacement:
    """Under a `precision` of 16 bits, the passes for an ordinary matmul decide on its arithmetic."""
    product = operator_of(node, BlockMatMul)
    return None if any(format.codes for format in product.formats) else product.expand(*node.inputs)


@rule(BlockMatMul)
def expand_fp32(node: Node) -> Replacement:
    """The same for a GPU, whose kernels for 16-bit weights heed the `precision` themselves."""
    is_fp32 = all(format.size == FLOAT32.itemsize for format in operator_of(node, BlockMatMul).formats)
    return expand_plain_floats.rewrite(node) if is_fp32 else None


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
        if (
            x is other
            and (product := gates.operator) == values.operator
            and isinstance(product, BlockMatMul)
            and product.quantizes
        ):
            return ops.apply(replace(product, gate=activation.operation), x, ops.concat([first, second], 0))
    return None


@rule(BlockMatMul)
def merge_siblings(node: Node) -> Replacement:
    """Matrices of one format are joined too, so that the rows are quantised once for them."""
    x, product = node.inputs[0], operator_of(node, BlockMatMul)
    products = (reader for reader in x.uses if any(map(_is_mergeable, reader.outputs)))
    if product.quantizes:
        siblings = [each for each in products if operator_of(each, BlockMatMul).quantizes]
    else:
        siblings = [
            each for each in products if each.operator == product and not _has_epilogue(layer_from(each).result)
        ]
    if node not in siblings or not 2 <= len(siblings) <= _MAX_SIBLINGS:
        return None
    by_format: dict[BlockFormat, list[Node]] = defaultdict(list)
    for each in siblings:
        by_format[operator_of(each, BlockMatMul).formats[0]].append(each)
    matrices = (ops.concat([each.inputs[1] for each in alike], 0) for alike in by_format.values())
    merged = ops.apply(BlockMatMul(tuple(by_format), product.quantizes), x, *matrices)
    return split_among([layer_from(each) for alike in by_format.values() for each in alike], merged, x.rank - 1)


def _is_mergeable(result: Tensor) -> bool:
    """Whether it is a plain product by one matrix, which nothing else reads."""
    product = result.operator
    if not isinstance(product, BlockMatMul) or product != BlockMatMul(product.formats[:1], product.quantizes):
        return False
    data = inputs_of(result)[1]
    return data.is_constant and len(data.uses) == 1 and data.shape[0] % _ALIGNMENT == 0


def _has_epilogue(result: Tensor) -> bool:
    """A slice of a merged result would have none."""
    return any(isinstance(reader.operator, ops.Elementwise) for reader in result.uses)


KEEPING_RULES = (keep_blocks_in_product, keep_blocks_in_embedding)
#: Each of these runs to its end before the next starts, since what one has made takes no part in an earlier one.
PHASES = {"fuse GLUs": (fuse_glu,), "merge blocks": (merge_siblings,), "fold norms": (fold_rms_norm,)}

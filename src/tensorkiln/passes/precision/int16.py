"""Norm-scaled int16 products, for `precision="int16"`. `ops.quantized.int16` has the scaling.

A matmul's rows are quantised once, by the norm that makes them if one does. A convolution's rows are its windows, which
its kernel quantises as it packs them, so they are never stored.
"""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT16
from tensorkiln.graph import Node, Replacement, Tensor, add_node, rule
from tensorkiln.library.cpu.gemm.gemv import MAX_ROWS, contiguous_axis
from tensorkiln.library.cpu.gemm.packing import pad_axis
from tensorkiln.ops.matching import both_orders, only_reader, operands, operator_of, source_of, unbroadcast
from tensorkiln.ops.quantized.int16 import Int16MatMul, QuantizeRowsInt16, quantize_filters
from tensorkiln.passes.precision.arithmetic import ReducedArithmetic, has_one_weight
from tensorkiln.passes.precision.qdq_propagation import quantized
from tensorkiln.sizes import guess

#: With fewer keys or queries than this, or shorter heads, scaling them costs what the products gain.
_MIN_ATTENTION_SIZES = 64, 64, 32


class Int16(ReducedArithmetic):
    def reason_for_float(self, product: Node) -> str | None:
        if isinstance(product.operator, ops.Attention):
            queries, keys = product.inputs[:2]
            given = zip((queries.shape[-2], *keys.shape[-2:]), _MIN_ATTENTION_SIZES, strict=True)
            if not isinstance(keys.shape[-1], int) or any(isinstance(n, int) and n < least for n, least in given):
                return "it is too small to gain"
        elif not has_one_weight(product):
            if not _has_live_filters(product):
                return "its second operand is neither a constant matrix nor a linear layer's weight"
            if guess(sizes.product(product.output.shape[:-1])) <= MAX_ROWS:
                return "it has too few rows to pay for quantising a weight in every run"
        elif quantized(product.inputs[1]):
            return "its weights are quantised already"
        return super().reason_for_float(product)

    def rewrite(self, product: Node) -> Replacement:
        if isinstance(operator := product.operator, ops.Conv | ops.Attention):
            return add_node(replace(operator, arithmetic=INT16), *product.inputs).outputs
        x, weights = product.inputs
        row_scales, rows, pairs = add_node(QuantizeRowsInt16(), pad_axis(ops.cast(x, FLOAT32), -1, 2)).outputs
        weights, filter_pairs = pad_axis(ops.cast(weights, FLOAT32), 0, 2), list[Tensor]()
        if weights.is_constant:
            codes, scales = quantize_filters(weights)
        else:
            filters = add_node(QuantizeRowsInt16(are_filters=True), ops.move_axis(weights, 0, 1)).outputs
            scales, codes, *filter_pairs = (ops.move_axis(each, 0, 1) for each in filters)
        sums = ops.cast(
            ops.apply(Int16MatMul(operator_of(product, ops.MatMul).is_memory_bound), rows, codes, pairs, *filter_pairs),
            FLOAT32,
        )
        return ops.cast(ops.multiply(ops.multiply(sums, scales), row_scales), x.dtype)


def _has_live_filters(product: Node) -> bool:
    """Whether its weight is an input that lies filter by filter, as PyTorch's do unless they are frozen."""
    weights = product.inputs[1]
    is_matrix = isinstance(product.operator, ops.MatMul) and weights.rank == 2 and isinstance(weights.count, int)
    return is_matrix and contiguous_axis(weights) == 0


@rule(ops.Normalize, "add", "multiply")
def quantize_in_norm(node: Node) -> Replacement:
    """The rule stands at what makes the rows, since their other readers may come before the quantiser."""
    rows = node.output
    if not (quantizers := [reader for reader in rows.uses if reader.operator == QuantizeRowsInt16()]):
        return None
    scaled, bias = _split_affine(rows, "add", 0)
    normalized, gain = _split_affine(scaled, "multiply", 1)
    if not isinstance(norm := normalized.operator, ops.Normalize) or norm.axes != (rows.rank - 1,):
        return None
    keeps_floats = len(rows.uses) > len(quantizers)
    results = add_node(QuantizeRowsInt16(norm, keeps_floats), source_of(normalized), gain, bias).outputs
    replaced = {old: new for reader in quantizers for old, new in zip(reader.outputs, results, strict=False)}
    if keeps_floats:
        replaced[rows], results[-1].name = results[-1], rows.name
    return replaced


def _split_affine(x: Tensor, operation: str, identity: float) -> tuple[Tensor, Tensor]:
    """The operands, if the second is a parameter and nothing else reads the first. Otherwise `x` and the identity."""
    for source, other in both_orders(operands(x, operation)):
        parameter = unbroadcast(other)
        if (parameter.is_constant or parameter.count == x.shape[-1] != x.count) and only_reader(source):
            return source, other
    return x, ops.full(x.shape, identity, x.dtype)

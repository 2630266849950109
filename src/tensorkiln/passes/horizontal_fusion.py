"""Horizontal fusion: matmuls or convolutions of one input, such as the QKV projections, become one dispatch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from tensorkiln import ops
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.graph.structure import Return
from tensorkiln.ops.quantized.qdq import Quantize
from tensorkiln.passes.scale_folding import Layer, channel_axis, has_own_weights, layer_from
from tensorkiln.sizes import Size, guess

#: Each part of the merged result then starts where a vector does, on any target.
_ALIGNMENT = 16
#: More siblings than this serve as many blocks of a network. Their result would leave the cache before it is
#: read, which matters unless it is one row for each sample, or this many times smaller than their weights.
_MAX_NEAR_SIBLINGS, _FEW_ROWS = 4, 4


@rule(ops.MatMul, ops.Conv)
def fuse_sibling_layers(node: Node) -> Replacement:
    x = node.inputs[0]
    if len(x.uses) < 2 or (isinstance(node.operator, ops.Conv) and node.operator.groups > 1):
        return None
    if not has_own_weights(node) or not _has_no_epilogue(layer_from(node)):
        return None
    axis = channel_axis(node)
    depth = guess(x.shape[axis])
    has_few_rows = x.count == x.shape[0] * x.shape[axis] or guess(x.count) * _FEW_ROWS <= depth * depth
    most = len(x.uses) if has_few_rows else _MAX_NEAR_SIBLINGS
    products = (reader for reader in x.uses if reader.operator == node.operator and reader.inputs[0] is x)
    layers = list(islice(filter(_has_no_epilogue, map(layer_from, filter(has_own_weights, products))), most + 1))
    if not 2 <= len(layers) <= most:
        return None

    weights = ops.concat([layer.weights for layer in layers], 1 if isinstance(node.operator, ops.MatMul) else 0)
    return split_among(layers, ops.apply(node.operator, x, weights), axis)


def split_among(layers: Sequence[Layer], merged: Tensor, axis: int) -> dict[Tensor, Tensor]:
    """Each layer's result as a slice of their merged product. Their biases become its epilogue."""
    if any(layer.bias for layer in layers):
        merged = ops.add(merged, ops.concat([_full_bias(layer, axis) for layer in layers], axis))
    parts: dict[Tensor, Tensor] = {}
    start: Size = 0
    for layer in layers:
        parts[layer.result] = ops.narrow(merged, axis, start, layer.result.shape[axis])
        start += layer.result.shape[axis]
    return parts


def _has_no_epilogue(layer: Layer) -> bool:
    """Alone, a layer could take elementwise work into its epilogue, or write an output in place. A slice cannot."""
    pending = [layer.result]
    while pending:
        for reader in pending.pop().uses:
            if isinstance(reader.operator, ops.Elementwise | ops.Cast | Quantize | Return):
                return False
            if isinstance(reader.operator, ops.Reshape | ops.Transpose):
                pending.append(reader.output)
    return layer.result.shape[channel_axis(layer.product)] % _ALIGNMENT == 0


def _full_bias(layer: Layer, axis: int) -> Tensor:
    shape = ops.with_axis((1,) * layer.result.rank, axis, layer.result.shape[axis])
    return ops.broadcast_to(layer.bias or ops.scalar(-0.0, layer.result.dtype), shape)


RULES = (fuse_sibling_layers,)

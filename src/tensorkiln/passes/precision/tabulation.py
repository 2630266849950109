"""Lookup tables for quantised activation functions, however many operations and roundings they are spelled with."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Replacement, Tensor, rule
from tensorkiln.ops.matching import inputs_of
from tensorkiln.ops.quantized.qdq import Dequantize, Quantize
from tensorkiln.ops.quantized.table import LookUp

_MAX_NODES = 24


@rule(Quantize)
def tabulate(node: Node) -> Replacement:
    """Codes that follow from one other tensor of codes, element by element."""
    if node.output.dtype.bits != 8 or node.output.is_constant or not (found := _function_behind(node)):
        return None
    codes, nodes = found
    # A change of scale alone, or a clamp, is no more work than looking it up.
    if all(each.operator.kind in (Quantize, Dequantize, "maximum", "minimum") for each in nodes):
        return None
    values: dict[Tensor, Array] = {codes: np.arange(256, dtype=np.uint8).view(codes.dtype.numpy)}

    def evaluate(x: Tensor) -> Array:
        if x not in values and x.node in nodes:
            values[x] = np.asarray(x.node.operator.reference(*map(evaluate, inputs_of(x))), x.dtype.numpy)
        return values[x] if x in values else np.array(ops.number_in(x), x.dtype.numpy)

    with np.errstate(all="ignore"):
        return ops.apply(LookUp(evaluate(node.output).tobytes(), node.output.dtype), codes)


def _function_behind(last: Node) -> tuple[Tensor, set[Node]] | None:
    """The only tensor that is no number among those which the node's result comes from, and the nodes on the way."""
    nodes, waiting, sources = {last}, [last], set()
    while waiting and len(nodes) <= _MAX_NODES:
        for x in waiting.pop().inputs:
            if x.node in nodes or ops.number_in(x) is not None:
                continue
            # A table that is already made is taken in. Other codes are where the function starts.
            is_inner = isinstance(x.operator, LookUp | Dequantize | ops.Elementwise) and not x.dtype.is_storage
            if x.node and is_inner and not x.is_constant:
                nodes.add(x.node)
                waiting.append(x.node)
            else:
                sources.add(x)
    if waiting or len(sources) != 1 or not (codes := sources.pop()).dtype.is_integer or codes.dtype.bits != 8:
        return None
    return codes, nodes

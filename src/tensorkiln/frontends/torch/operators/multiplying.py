"""Matrix products and attention."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT64
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.operators.arithmetic import scaled
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.layers import widened


@converter("mm", "bmm", "mv", "dot", "matmul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@converter("addmm", "baddbmm")
def add_product(call: Call, addend: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    product = scaled(ops.matmul(a, b), alpha)
    return product if beta == 0 else ops.add(product, scaled(addend, beta))


@converter("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = ops.matmul(x, ops.move_axis(weight, 0, -1))
    return product if bias is None else ops.add(product, ops.cast(bias, product.dtype))


@converter("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: Operand | None,
    enable_gqa: bool = True,
) -> Tensor | list[Tensor]:
    if dropout_p:
        raise UnsupportedError("with dropout is not supported")
    if enable_gqa and queries.rank > 2:
        keys, values = (_shared_heads(x, queries) for x in (keys, values))
    wide = queries.dtype.computed
    scale = ops.divide(1, ops.sqrt(ops.scalar(queries.shape[-1], FLOAT64))) if scale is None else scale
    steps: list[tuple[str, *tuple[Operand | None, ...]]] = [("multiply", None, typed(scale, wide))]
    if is_causal:
        is_seen = ops.less_equal(ops.iota(keys.shape[-2]), ops.unsqueeze(ops.iota(queries.shape[-2]), 1))
        steps.append(("select", is_seen, None, -math.inf))
    if attn_mask is not None:
        is_choice = attn_mask.dtype is BOOL
        steps.append(("select", attn_mask, None, -math.inf) if is_choice else ("add", None, ops.cast(attn_mask, wide)))
    result = ops.attention(queries, keys, values, steps, zeroes_masked_rows=attn_mask is not None)
    if call.name == "scaled_dot_product_attention" or not call.wants(1):
        return result
    scores = ops.matmul(widened(queries), ops.move_axis(widened(keys), -1, -2))
    for operation, *operands in steps:
        scores = ops.elementwise(operation, *(scores if x is None else x for x in operands))
    return [result, _log_total(scores)]


def _shared_heads(x: Tensor, queries: Tensor) -> Tensor:
    """Each head of keys or values, once for every head of queries that uses it."""
    heads, wanted = x.shape[-3], queries.shape[-3]
    if heads in (1, wanted):
        return x
    spread = ops.broadcast_to(ops.unsqueeze(x, -3), [*x.shape[:-2], wanted // heads, *x.shape[-2:]])
    return ops.reshape(spread, ops.with_axis(x.shape, -3, wanted // heads * heads))


def _log_total(scores: Tensor) -> Tensor:
    """The logarithm of each row's sum of exponentials, which the backward pass reads. It is 0 for a masked row."""
    top = ops.reduce("maximum", scores, [-1])
    total = ops.add(ops.log(ops.reduce("add", ops.exp(ops.subtract(scores, top)), [-1])), top)
    return ops.squeeze(ops.select(ops.equal(top, -math.inf), 0, total), -1)

"""Losses whose decompositions in PyTorch drop the checks of their arguments."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.operators.random import as_probability
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor

#: How ATen spells `reduction=`.
NONE, MEAN, SUM = range(3)
_LOWEST_LOGARITHM = -100


@converter("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    x, target = as_probability(call.computed(x), "input"), as_probability(call.computed(target), "target")
    of_true = ops.maximum(ops.log(x), _LOWEST_LOGARITHM)
    of_false = ops.maximum(ops.elementwise("log1p", ops.elementwise("negate", x)), _LOWEST_LOGARITHM)
    loss = ops.subtract(ops.multiply(ops.subtract(target, 1), of_false), ops.multiply(target, of_true))
    loss = loss if weight is None else ops.multiply(loss, call.computed(weight))
    if reduction == NONE:
        return loss
    return ops.mean(loss, range(loss.rank)) if reduction == MEAN else ops.reduce("add", loss, range(loss.rank))

"""Random numbers and dropout. Under `torch.compile` PyTorch draws them, and nothing here is used."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import asserted
from tensorkiln.ops.special.random import random
from tensorkiln.ops.special.sort import sort
from tensorkiln.sizes import Size


def as_probability(x: Tensor, name: str) -> Tensor:
    holds = ops.elementwise("and", ops.less_equal(0, x), ops.less_equal(x, 1))
    return asserted(x, holds, f"needs all elements of {name} to be between 0 and 1")


@converter("rand", "rand_like", "randn", "randn_like")
def draw(call: Call) -> Tensor:
    return random(call.new_key(), call.shape, call.dtype, is_normal=call.name.startswith("randn"))


@converter("randperm")
def permutation(call: Call, count: Size) -> Tensor:
    return sort(random(call.new_key(), [count], FLOAT64), 0)[1]


@converter("bernoulli.p", "bernoulli.Tensor")
def toss(call: Call, like: Tensor, chance: Operand) -> Tensor:
    return ops.less(random(call.new_key(), call.shape, FLOAT32), as_probability(typed(chance, FLOAT32), "p"))


@converter("bernoulli")
def toss_each(call: Call, chances: Tensor) -> Tensor:
    return toss(call, chances, chances)


@converter("native_dropout")
def dropout(call: Call, x: Tensor, share: float, is_training: bool | None) -> list[Tensor]:
    return [x, ops.full(x.shape, 1, BOOL)] if is_training is False else dropped(call, ops.upcast(x), share)


def dropped(call: Call, x: Tensor, share: float) -> list[Tensor]:
    """The result of dropout, and whether each element was kept."""
    ops.require(int(0 <= share <= 1), f"needs a dropout probability between 0 and 1, but got {share}")
    is_kept = ops.less_equal(share, random(call.new_key(), x.shape, FLOAT32))
    factors = ops.multiply(ops.cast(is_kept, x.dtype), 1 / (1 - share) if share < 1 else 0)
    return [ops.multiply(x, factors), is_kept]

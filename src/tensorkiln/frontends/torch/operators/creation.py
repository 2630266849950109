"""Factory functions, random numbers, dropout, `item` and assertions.

Under `torch.compile` PyTorch draws the random numbers itself.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from tensorkiln.frontends.torch.call import Call, Operand, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import asserted
from tensorkiln.ops.special.random import random
from tensorkiln.ops.special.sort import sort
from tensorkiln.sizes import Size


@converter("full", "full_like", "fill.Scalar", "fill.Tensor")
def full(call: Call, like: object, value: Operand) -> Tensor:
    return ops.broadcast_to(typed(value, call.dtype), call.shape)


@converter("_efficientzerotensor")
@converter("empty.memory_format", "empty_strided", "empty_like", "empty_permuted", "new_empty", "new_empty_strided")
def empty(call: Call) -> Tensor:
    return ops.full(call.shape, 0, call.dtype)


@converter("scalar_tensor")
def scalar(call: Call, value: Operand) -> Tensor:
    return typed(value, call.dtype)


@converter("arange.start_step")
def arange(call: Call, start: Operand, end: Operand, step: Operand) -> Tensor:
    is_whole = not call.dtype.is_float or not any(isinstance(x, float | Tensor) for x in (start, step))
    dtype = INT64 if is_whole else FLOAT64
    return ops.add(ops.multiply(ops.cast(ops.iota(call.shape[0]), dtype), typed(step, dtype)), typed(start, dtype))


@converter("linspace", "linspace.Tensor_Tensor", "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def linspace(call: Call, start: Operand, end: Operand, count: Size) -> Tensor:
    """Each half counts from its own end. The ends take the result's type first, which cuts them for integers."""
    dtype = call.dtype.computed if call.dtype.is_float else FLOAT64
    first, last = (ops.cast(typed(x, call.dtype), dtype) for x in (start, end))
    step, numbers = ops.divide(ops.subtract(last, first), sizes.maximum(count - 1, 1)), ops.iota(count)
    rising = ops.add(first, ops.multiply(step, ops.cast(numbers, dtype)))
    falling = ops.subtract(last, ops.multiply(step, ops.cast(ops.subtract(count - 1, numbers), dtype)))
    return ops.select(ops.less(numbers, sizes.maximum(count // 2, 1)), rising, falling)


@converter("prims::iota")
def iota(call: Call, length: Size, *, start: Size, step: Size) -> Tensor:
    return ops.add(ops.multiply(ops.iota(length), step), start)


@converter("_local_scalar_dense")
def item(call: Call, x: Tensor) -> Size | Tensor:
    if x.dtype.is_float:
        return ops.cast(ops.reshape(x, ()), FLOAT64)
    return ops.as_sizes(ops.cast(x, INT64))[0]


@converter("_assert_scalar")
def assert_scalar(call: Call, condition: Size, message: str) -> None:
    _require(condition if not isinstance(condition, bool) else int(condition), message)


@converter("_assert_async", "_assert_async.msg")
def assert_tensor(call: Call, x: Tensor, message: str = "the tensor is zero") -> None:
    _require(ops.read_size(ops.cast(x, BOOL), sizes.Symbol("assertion", below=2)), message)


def _require(condition: Size, message: str) -> None:
    ops.require(condition, "fails an assertion: " + message.replace("{", "{{").replace("}", "}}"))


@converter("sym_constrain_range", "sym_constrain_range_for_size")
def constrain_range(call: Call, number: Size, *, min: int | None, max: int | None) -> None:
    if (lowest := 0 if min is None and call.name.endswith("size") else min) is not None:
        ops.require(sizes.at_most(lowest, number), f"needs a number from {lowest}, but got {{0}}", number)
    if max is not None:
        ops.require(sizes.at_most(number, max), f"needs a number up to {max}, but got {{0}}", number)


@converter("_assert_tensor_metadata")
def assert_tensor_metadata(call: Call) -> None:
    return None


def as_probability(x: Tensor, name: str) -> Tensor:
    holds = ops.elementwise("and", ops.less_equal(0, x), ops.less_equal(x, 1))
    return asserted(x, holds, f"needs all elements of {name} to be between 0 and 1")


@converter("rand", "rand_like", "randn", "randn_like")
def draw(call: Call) -> Tensor:
    return random(call.new_key(), call.shape, call.dtype, is_normal=call.name.startswith("randn"))


@converter("randperm")
def randperm(call: Call, count: Size) -> Tensor:
    return sort(random(call.new_key(), [count], FLOAT64), 0)[1]


@converter("bernoulli.p", "bernoulli.Tensor")
def bernoulli_like(call: Call, like: Tensor, probability: Operand) -> Tensor:
    return ops.less(random(call.new_key(), call.shape, FLOAT32), as_probability(typed(probability, FLOAT32), "p"))


@converter("bernoulli")
def bernoulli(call: Call, probabilities: Tensor) -> Tensor:
    return bernoulli_like(call, probabilities, probabilities)


@converter("native_dropout")
def dropout(call: Call, x: Tensor, rate: float, is_training: bool | None) -> list[Tensor]:
    return [x, ops.full(x.shape, 1, BOOL)] if is_training is False else apply_dropout(call, ops.upcast(x), rate)


def apply_dropout(call: Call, x: Tensor, rate: float) -> list[Tensor]:
    """The result of dropout, and whether each element was kept."""
    ops.require(int(0 <= rate <= 1), f"needs a dropout probability between 0 and 1, but got {rate}")
    is_kept = ops.less_equal(rate, random(call.new_key(), x.shape, FLOAT32))
    factors = ops.multiply(ops.cast(is_kept, x.dtype), 1 / (1 - rate) if rate < 1 else 0)
    return [ops.multiply(x, factors), is_kept]

"""Scaled dot-product attention, with its masks, GQA, KV-cache append and RoPE.

Attention is from Vaswani et al., "Attention Is All You Need", 2017; RoPE from Su et al., "RoFormer", 2021. The tuned
kernels run `Attention` as flash attention. Builders take `[batch, heads, length, depth]` unless they say otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.arithmetic import (
    TensorLike,
    add,
    cast,
    divide,
    elementwise,
    equal,
    less_equal,
    multiply,
    select,
    sqrt,
    subtract,
    upcast,
)
from tensorkiln.ops.checks import divide_evenly, require
from tensorkiln.ops.concatenation import concat
from tensorkiln.ops.constants import apply, constant, iota, scalar
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.linalg import matmul
from tensorkiln.ops.nn.normalization import Softmax, softmax
from tensorkiln.ops.reduction import reduce
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import (
    along,
    broadcast_shape,
    broadcast_to,
    move_axis,
    narrow,
    reshape,
    transpose,
    unsqueeze,
    with_axis,
    with_shape,
)
from tensorkiln.sizes import Size

Score = TypeVar("Score")

#: A score step as builders write it: an operation and its operands, with None for the scores.
Step: TypeAlias = tuple[str, *tuple[TensorLike | None, ...]]


class ScoreStep(NamedTuple):
    """A row of `SCALARS` applied to the scores, which are its operand number `position` out of `arity`."""

    operation: str
    position: int
    arity: int


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(steps(queries @ keys.T)) @ values`, each `[*batch, length, depth]` with the same batch.

    Scales, masks, biases and caps are all steps. The other operands of the steps follow the values as inputs, in
    order, and have the shape of the scores. Floats among them have the queries' `computed` type or their own.
    """

    steps: tuple[ScoreStep, ...]
    #: Whether a query whose scores are all minus infinity gives zeros, where a plain softmax gives NaN.
    zeroes_masked_rows: bool = False
    #: Whether a query gives zeros whenever its softmax is NaN, as it also is after a NaN or an infinite score.
    zeroes_nan_rows: bool = False
    #: As in `MatMul`.
    arithmetic: DType | None = None

    def infer(self, queries: TensorType, keys: TensorType, values: TensorType, *extras: TensorType) -> TensorType:
        scores = (*queries.shape[:-1], keys.shape[-2])
        are_matched = keys.shape == with_axis(queries.shape, -2, scores[-1]) and values.shape[:-1] == keys.shape[:-1]
        self.expect(are_matched, "matching sizes", queries, keys, values)
        self.expect(len(extras) == sum(step.arity - 1 for step in self.steps), "the operands of its steps", *extras)
        self.expect(all(extra.shape == scores for extra in extras), f"operands of shape {scores}", *extras)
        return TensorType(queries.dtype, (*queries.shape[:-1], values.shape[-1]))

    def modify(self, scores: Score, extras: Sequence[Score], apply_step: Callable[..., Score]) -> Score:
        """Take the scores through the steps, each by `apply_step(operation, *operands)`."""
        remaining = iter(extras)
        for operation, index, arity in self.steps:
            scores = apply_step(operation, *(scores if i == index else next(remaining) for i in range(arity)))
        return scores

    def reference(self, queries: Array, keys: Array, values: Array, *extras: Array) -> Array:
        products = queries @ keys.swapaxes(-1, -2)
        scores = self.modify(products, extras, lambda name, *operands: SCALARS[name].reference(*operands))
        weights = Softmax(-1).reference(scores)
        if self.zeroes_masked_rows:
            weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights)
        if self.zeroes_nan_rows:
            weights = np.where(np.isnan(weights), 0, weights)
        return np.asarray(weights @ values)

    def scores(self, queries: Tensor, keys: Tensor, extras: Sequence[Tensor]) -> Tensor:
        return self.modify(matmul(queries, move_axis(keys, -1, -2)), extras, elementwise)

    def expand(self, *inputs: Tensor) -> Tensor:
        queries, keys, values, *extras = map(upcast, inputs)
        scores = self.scores(queries, keys, extras)
        weights = masked_softmax(scores) if self.zeroes_masked_rows else softmax(scores, -1)
        if self.zeroes_nan_rows:
            weights = select(equal(weights, weights), weights, 0)
        return cast(matmul(weights, values), inputs[0].dtype)


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, steps: Sequence[Step], *, zeroes_masked_rows: bool = False
) -> Tensor:
    score_steps, extras = _split_steps(steps, queries)
    batch = broadcast_shape(*(x.shape[:-2] for x in (queries, keys, values, *extras)))
    keys = with_shape(keys, with_axis(keys.shape, -1, queries.shape[-1]))
    values = with_shape(values, with_axis(values.shape, -2, keys.shape[-2]))
    return apply(
        Attention(score_steps, zeroes_masked_rows),
        *(broadcast_to(x, batch + x.shape[-2:]) for x in (queries, keys, values)),
        *(broadcast_to(extra, (*batch, queries.shape[-2], keys.shape[-2])) for extra in extras),
    )


def attention_scores(queries: Tensor, keys: Tensor, steps: Sequence[Step]) -> Tensor:
    """The materialised score matrix after the steps, in the compute type."""
    score_steps, extras = _split_steps(steps, queries)
    return Attention(score_steps).scores(upcast(queries), upcast(keys), extras)


def _split_steps(steps: Sequence[Step], queries: Tensor) -> tuple[tuple[ScoreStep, ...], list[Tensor]]:
    dtype = queries.dtype.computed
    extras = [x if isinstance(x, Tensor) else scalar(x, dtype) for _, *rest in steps for x in rest if x is not None]
    return tuple(ScoreStep(operation, rest.index(None), len(rest)) for operation, *rest in steps), extras


def masked_softmax(scores: Tensor) -> Tensor:
    """Along the last axis. A fully masked row gives zeros."""
    weights = softmax(scores, -1)
    return select(equal(reduce("maximum", scores, [-1]), -np.inf), 0, weights)


def default_scale(queries: Tensor, dtype: DType) -> Tensor:
    """`1 / sqrt(head size)`, computed in that type."""
    return divide(1, sqrt(scalar(queries.shape[-1], dtype)))


def scale_step(queries: Tensor, scale: TensorLike | None) -> Step:
    return "multiply", None, default_scale(queries, queries.dtype.computed) if scale is None else scale


def softcap_steps(cap: float) -> list[Step]:
    return [("divide", None, cap), ("tanh", None), ("multiply", None, cap)] if cap > 0 else []


def mask_step(mask: Tensor, queries: Tensor) -> Step:
    """A bool mask is true for the keys that a query attends to. Any other is an additive bias."""
    return ("select", mask, None, -np.inf) if mask.dtype is BOOL else ("add", None, cast(mask, queries.dtype.computed))


def window_steps(queries: Tensor, keys: Tensor, offset: TensorLike, *, left: int = -1, right: int = -1) -> list[Step]:
    """A sliding-window mask, which is the causal mask if `right` is 0.

    Query `i` is at position `offset + i`, and attends to that many keys on each side; -1 means all.
    """
    own, other = add(unsqueeze(iota(queries.shape[-2]), 1), offset), iota(keys.shape[-2])
    tests = [less_equal(other, add(own, right))] if right >= 0 else []
    tests += [less_equal(subtract(own, left), other)] if left >= 0 else []
    return [mask_step(tests[0] if len(tests) == 1 else elementwise("and", *tests), queries)] if tests else []


def repeat_kv(x: Tensor, heads: Size) -> Tensor:
    """GQA: keys or values, with each head repeated for its group of query heads. A single head just broadcasts."""
    kv_heads = x.shape[-3]
    if kv_heads in (1, heads):
        return x
    repeated = broadcast_to(unsqueeze(x, -3), [*x.shape[:-2], divide_evenly(heads, kv_heads), *x.shape[-2:]])
    return reshape(repeated, with_axis(x.shape, -3, heads))


def append_kv(past: Tensor | None, new: Tensor) -> Tensor:
    """A KV cache with new keys or values at its end."""
    return new if past is None else concat([past, new], 2)


def split_heads(x: Tensor, heads: Size) -> Tensor:
    """From `[batch, length, heads * depth]` to `[batch, heads, length, depth]`."""
    if x.rank != 3:
        raise ModelError(f"needs an input of rank 3, but got {x.type}")
    return transpose(reshape(x, [*x.shape[:2], heads, divide_evenly(x.shape[2], heads)]), (0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), [batch, length, heads * depth])


def rope(x: Tensor, cosines: Tensor, sines: Tensor, *, is_interleaved: bool) -> Tensor:
    """Rotary position embedding of each head's first elements, in pairs. The tables are `[batch, length, pairs]`."""
    *front, depth = x.shape
    pairs = cosines.shape[-1]
    require(sizes.at_most(2 * pairs, depth), "cannot rope {0} pairs in heads of size {1}", pairs, depth)
    axis = -1 if is_interleaved else -2
    paired = reshape(upcast(narrow(x, -1, 0, 2 * pairs)), [*front, *((pairs, 2) if is_interleaved else (2, pairs))])
    cosines, sines = (
        broadcast_to(unsqueeze(cast(table, paired.dtype), 1, axis), paired.shape) for table in (cosines, sines)
    )
    signs = along(constant([-1, 1], paired.dtype), axis, paired.rank)
    partners = multiply(narrow(paired, axis, 1, 2, -1), signs)
    rotated = cast(add(multiply(paired, cosines), multiply(partners, sines)), x.dtype)
    return concat([reshape(rotated, [*front, 2 * pairs]), narrow(x, -1, 2 * pairs, depth - 2 * pairs)], -1)

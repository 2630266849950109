"""Attention, with whatever a model does to its scores before the softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.arithmetic import TensorLike, cast, elementwise, equal, select
from tensorkiln.ops.constants import apply, scalar
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.linalg import matmul
from tensorkiln.ops.nn.normalization import Softmax, softmax
from tensorkiln.ops.reduction import reduce
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import broadcast_shape, broadcast_to, move_axis, with_axis, with_shape

Score = TypeVar("Score")


class ScoreStep(NamedTuple):
    """A row of `SCALARS` applied to the scores, which are its operand number `place` out of `arity`."""

    operation: str
    place: int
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
        for operation, place, arity in self.steps:
            scores = apply_step(operation, *(scores if i == place else next(remaining) for i in range(arity)))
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

    def expand(self, *inputs: Tensor) -> Tensor:
        queries, keys, values, *extras = (cast(x, x.dtype.computed) for x in inputs)
        scores = self.modify(matmul(queries, move_axis(keys, -1, -2)), extras, elementwise)
        weights = softmax(scores, -1)
        if self.zeroes_masked_rows:
            weights = select(equal(reduce("maximum", scores, [-1]), -np.inf), 0, weights)
        if self.zeroes_nan_rows:
            weights = select(equal(weights, weights), weights, 0)
        return cast(matmul(weights, values), inputs[0].dtype)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Sequence[tuple[str, *tuple[TensorLike | None, ...]]],
    *,
    zeroes_masked_rows: bool = False,
) -> Tensor:
    """Each step is an operation and its operands, with None for the scores: `("select", mask, None, -inf)`."""
    wide = queries.dtype.computed
    extras = [x if isinstance(x, Tensor) else scalar(x, wide) for _, *rest in steps for x in rest if x is not None]
    batch = broadcast_shape(*(x.shape[:-2] for x in (queries, keys, values, *extras)))
    keys = with_shape(keys, with_axis(keys.shape, -1, queries.shape[-1]))
    values = with_shape(values, with_axis(values.shape, -2, keys.shape[-2]))
    score_steps = tuple(ScoreStep(operation, rest.index(None), len(rest)) for operation, *rest in steps)
    return apply(
        Attention(score_steps, zeroes_masked_rows),
        *(broadcast_to(x, batch + x.shape[-2:]) for x in (queries, keys, values)),
        *(broadcast_to(extra, (*batch, queries.shape[-2], keys.shape[-2])) for extra in extras),
    )

"""Scaled dot-product attention, with its masks, GQA, KV-cache append and RoPE.

Attention is from Vaswani et al., "Attention Is All You Need", 2017; RoPE from Su et al., "RoFormer", 2021. The tuned
kernels run `Attention` as flash attention. Builders take `[batch, heads, length, depth]` unless they say otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, INT64, Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.ops.arithmetic import (
    TensorLike,
    add,
    cast,
    divide,
    elementwise,
    equal,
    less,
    less_equal,
    maximum,
    minimum,
    multiply,
    select,
    sqrt,
    subtract,
    upcast,
)
from tensorkiln.ops.checks import divide_evenly, require
from tensorkiln.ops.concatenation import concat
from tensorkiln.ops.constants import constant, iota, scalar
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.indexing import take
from tensorkiln.ops.linalg import matmul
from tensorkiln.ops.nn.attention_dropout import dropout_factors, reference_factors
from tensorkiln.ops.nn.normalization import Softmax, softmax
from tensorkiln.ops.reduction import log_sum_exp, reduce
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import (
    along,
    broadcast_shape,
    broadcast_to,
    move_axis,
    narrow,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    with_axis,
    with_shape,
)
from tensorkiln.sizes import Size

Item = TypeVar("Item")


class KeyRange(NamedTuple):
    """A query attends to the keys from `start` up to, but not including, `stop`. Either may lie outside the keys.

    Each is int64, and broadcasts to `[*batch, queries, 1]`. The kernels skip the blocks of keys outside it.
    """

    start: Tensor
    stop: Tensor

    def __and__(self, other: KeyRange) -> KeyRange:
        return KeyRange(maximum(self.start, other.start), minimum(self.stop, other.stop))


#: As builders write it: an operation and its operands, with None for the scores; or a range, which acts after them all.
Step: TypeAlias = tuple[str, *tuple[TensorLike | None, ...]] | KeyRange


class Dropout(NamedTuple):
    """Of the weights. The seeds are random int32, one for each query, as `[*batch, queries, 1]`."""

    rate: float
    seeds: Tensor


class ScoreStep(NamedTuple):
    """A row of `SCALARS` applied to the scores, which are its operand number `position` out of `arity`."""

    operation: str
    position: int
    arity: int
    #: Whether kernels may leave it out for the queries that `needs_masks` is false of.
    is_mask: bool = False


class Operands(NamedTuple, Generic[Item]):
    """The inputs of `Attention`."""

    queries: Item
    keys: Item
    values: Item
    #: Of shape `[*batch, queries, 1]`: `start` and `stop`, if it has ranges; then `needs_masks`, if a step is a mask.
    #: Where that is false, it is a promise that the masks change no score inside the query's range.
    #: Then come the slots, if it has any, and last the seeds, if it has dropout.
    by_query: Sequence[Item]
    #: The other operands of the steps, in order. They have the shape of the scores.
    extras: Sequence[Item]

    @property
    def flat(self) -> list[Item]:
        return [self.queries, self.keys, self.values, *self.by_query, *self.extras]


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(steps(queries @ keys.T)) @ values`, each `[*batch, length, depth]` with the same batch.

    Scales, masks, biases and caps are all steps. Floats among their operands have the queries' `computed` type or their
    own. Keys and values may be stored in another type than the queries, and in GQA they are broadcast along the last
    axes of the batch. Whether a NaN or an infinity in a key or a value that is masked reaches the result is left open.
    """

    steps: tuple[ScoreStep, ...]
    #: Whether a query whose scores are all minus infinity gives zeros, where a plain softmax gives NaN.
    zeroes_masked_rows: bool = False
    #: Whether a query gives zeros whenever its softmax is NaN, as it also is after a NaN or an infinite score.
    zeroes_nan_rows: bool = False
    #: As in `MatMul`.
    arithmetic: DType | None = None
    #: Whether each query has a `KeyRange`, outside which its scores end as minus infinity.
    has_ranges: bool = False
    #: Whether a second result holds the log-sum-exp of each query's scores, as `[*batch, queries]`.
    gives_log_sum_exp: bool = False
    #: The share of the weights that are zeroed after the softmax. The others grow to make up for them.
    dropout: float = 0
    #: Whether the first axis of the keys and values is one of slots, as a KV cache's is. Each sequence, which is one
    #: position along the batch's first axis, names the same slot for all its queries.
    has_slots: bool = False

    @property
    def has_masks(self) -> bool:
        return any(step.is_mask for step in self.steps)

    @property
    def slots_number(self) -> int:
        """Where they are in `Operands.by_query`."""
        return 2 * self.has_ranges + self.has_masks

    def operands(self, inputs: Sequence[Item]) -> Operands[Item]:
        queries, keys, values, *others = inputs
        count = self.slots_number + self.has_slots + bool(self.dropout)
        return Operands(queries, keys, values, others[:count], others[count:])

    def operands_by_step(self, extras: Sequence[Item]) -> list[list[Item]]:
        remaining = iter(extras)
        return [[next(remaining) for _ in range(step.arity - 1)] for step in self.steps]

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        queries, keys, values, by_query, extras = self.operands(inputs)
        rows = queries.shape[:-1]
        scores = (*rows, keys.shape[-2])
        own = (queries.shape[0], *keys.shape[1:]) if self.has_slots else keys.shape
        are_matched = own == with_axis(queries.shape, -2, scores[-1]) and values.shape[:-1] == keys.shape[:-1]
        self.expect(are_matched, "matching sizes", queries, keys, values)
        self.expect(self.has_ranges or not (self.has_masks or self.has_slots), "ranges of keys", *inputs)
        self.expect(all(x.shape == (*rows, 1) for x in by_query), "a range or a seed for each query", *by_query)
        self.expect(len(extras) == sum(step.arity - 1 for step in self.steps), "the operands of its steps", *extras)
        self.expect(all(extra.shape == scores for extra in extras), f"operands of shape {scores}", *extras)
        result = TensorType(queries.dtype, (*rows, values.shape[-1]))
        return [result, TensorType(queries.dtype.computed, rows)] if self.gives_log_sum_exp else [result]

    def modify(self, scores: Item, extras: Sequence[Item], apply_step: Callable[..., Item]) -> Item:
        """Take the scores through the steps, each by `apply_step(operation, *operands)`."""
        for step, others in zip(self.steps, self.operands_by_step(extras), strict=True):
            scores = apply_step(step.operation, *others[: step.position], scores, *others[step.position :])
        return scores

    def reference_scores(self, operands: Operands[Array]) -> Array:
        queries, keys, _, by_query, extras = operands
        products = queries @ keys.swapaxes(-1, -2)
        scores = self.modify(products, extras, lambda name, *operands: SCALARS[name].reference(*operands))
        if self.has_ranges:
            positions = np.arange(scores.shape[-1])
            scores = np.where((by_query[0] <= positions) & (positions < by_query[1]), scores, -np.inf)
        return scores

    def reference(self, *inputs: Array) -> list[Array]:
        operands = self.operands(inputs)
        if self.has_slots:
            operands = self._reference_in_slots(operands)
        scores = self.reference_scores(operands)
        weights = Softmax(-1).reference(scores)
        if self.zeroes_masked_rows:
            weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights)
        if self.zeroes_nan_rows:
            weights = np.where(np.isnan(weights), 0, weights)
        if self.dropout:
            weights = weights * reference_factors(self.dropout, operands.by_query[-1], scores.shape[-1])
        result = np.asarray(weights @ operands.values)
        return [result, np.logaddexp.reduce(scores, -1, initial=-np.inf)] if self.gives_log_sum_exp else [result]

    def _reference_in_slots(self, operands: Operands[Array]) -> Operands[Array]:
        """Each sequence's own keys and values. Past the last that it attends to, a slot may hold anything."""
        slots, stops = (operands.by_query[n] for n in (self.slots_number, 1))
        slots = slots.max(tuple(range(1, slots.ndim)), initial=0)
        is_held = np.arange(operands.keys.shape[-2])[:, None] < stops.max(-2, keepdims=True, initial=0)
        keys, values = (np.where(is_held, x[slots], 0) for x in (operands.keys, operands.values))
        return operands._replace(keys=keys, values=values)

    def _in_slots(self, operands: Operands[Tensor]) -> Operands[Tensor]:
        slots, stops = (operands.by_query[n] for n in (self.slots_number, 1))
        slots = reshape(reduce("maximum", slots, range(1, slots.rank)), slots.shape[:1])
        is_held = less(unsqueeze(iota(operands.keys.shape[-2]), 1), reduce("maximum", stops, [-2]))
        keys, values = (select(is_held, take(x, slots, 0), 0) for x in (operands.keys, operands.values))
        return operands._replace(keys=keys, values=values)

    def scores(self, operands: Operands[Tensor]) -> Tensor:
        """Materialised, in the compute type."""
        queries = upcast(operands.queries)
        products = matmul(queries, move_axis(cast(operands.keys, queries.dtype), -1, -2))
        scores = self.modify(products, list(map(upcast, operands.extras)), elementwise)
        if not self.has_ranges:
            return scores
        start, stop = (cast(x, INT64) for x in operands.by_query[:2])
        positions = iota(scores.shape[-1])
        return select(elementwise("and", less_equal(start, positions), less(positions, stop)), scores, -np.inf)

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        operands = self._in_slots(self.operands(inputs)) if self.has_slots else self.operands(inputs)
        scores = self.scores(operands)
        weights = masked_softmax(scores) if self.zeroes_masked_rows else softmax(scores, -1)
        if self.zeroes_nan_rows:
            weights = select(equal(weights, weights), weights, 0)
        if self.dropout:
            weights = multiply(weights, dropout_factors(self.dropout, operands.by_query[-1], weights))
        result = cast(matmul(weights, cast(operands.values, weights.dtype)), operands.queries.dtype)
        return [result, squeeze(log_sum_exp(scores, [-1]), -1)] if self.gives_log_sum_exp else [result]


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, steps: Sequence[Step], *, zeroes_masked_rows: bool = False
) -> Tensor:
    return _attend(queries, keys, values, steps, None, zeroes_masked_rows=zeroes_masked_rows)[0]


def attention_with_log_sum_exp(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Sequence[Step],
    *,
    zeroes_masked_rows: bool = False,
    dropout: Dropout | None = None,
) -> list[Tensor]:
    """The log-sum-exp is minus infinity for a query whose keys are all masked."""
    return _attend(queries, keys, values, steps, dropout, zeroes_masked_rows=zeroes_masked_rows, gives_log_sum_exp=True)


def attention_scores(queries: Tensor, keys: Tensor, steps: Sequence[Step]) -> Tensor:
    """The materialised score matrix after the steps, in the compute type."""
    score_steps, ends, extras = _split_steps(steps, queries)
    return Attention(score_steps, has_ranges=bool(ends)).scores(Operands(queries, keys, keys, ends, extras))


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, steps: Sequence[Step], dropout: Dropout | None, **flags: Any
) -> list[Tensor]:
    operator, inputs = attention_of(queries, keys, values, steps, dropout)
    return add_node(replace(operator, **flags), *inputs).outputs


def attention_of(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Sequence[Step],
    dropout: Dropout | None,
    slots: Tensor | None = None,
) -> tuple[Attention, list[Tensor]]:
    """The operator, and its inputs broadcast to one batch. With `slots`, the keys and values keep their shape."""
    score_steps, ends, extras = _split_steps(steps, queries)
    by_query = [*ends, slots] if slots else ends
    rate, by_query = (dropout.rate, [*by_query, dropout.seeds]) if dropout and dropout.rate else (0, by_query)
    require(int(0 <= rate <= 1), f"needs a dropout probability between 0 and 1, but got {rate}")
    batch = broadcast_shape(*(x.shape[:-2] for x in (queries, *([] if slots else [keys, values]), *by_query, *extras)))
    keys = with_shape(keys, with_axis(keys.shape, -1, queries.shape[-1]))
    values = with_shape(values, with_axis(values.shape, -2, keys.shape[-2]))
    return Attention(score_steps, has_ranges=bool(ends), dropout=rate, has_slots=bool(slots)), [
        broadcast_to(queries, batch + queries.shape[-2:]),
        *(x if slots else broadcast_to(x, batch + x.shape[-2:]) for x in (keys, values)),
        *(broadcast_to(x, (*batch, queries.shape[-2], 1)) for x in by_query),
        *(broadcast_to(extra, (*batch, queries.shape[-2], keys.shape[-2])) for extra in extras),
    ]


def _split_steps(steps: Sequence[Step], queries: Tensor) -> tuple[tuple[ScoreStep, ...], list[Tensor], list[Tensor]]:
    """The operations, the ends of the range that all the ranges have in common, and the operations' operands."""
    ranges = [step for step in steps if isinstance(step, KeyRange)]
    operations = [(step[0], step[1:]) for step in steps if not isinstance(step, KeyRange)]
    dtype = queries.dtype.computed
    return (
        tuple(ScoreStep(operation, rest.index(None), len(rest)) for operation, rest in operations),
        list(fold(KeyRange.__and__, ranges)) if ranges else [],
        [x if isinstance(x, Tensor) else scalar(x, dtype) for _, rest in operations for x in rest if x is not None],
    )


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
    if left < 0 and right < 0:
        return []
    own = add(unsqueeze(iota(queries.shape[-2]), 1), offset)
    start = subtract(own, left) if left >= 0 else scalar(0, INT64)
    # No axis is as long as the limit, and with it the sum cannot overflow.
    stop = add(own, min(right, sizes.LARGEST_AXIS) + 1) if right >= 0 else scalar(keys.shape[-2], INT64)
    return [KeyRange(start, stop)]


def length_step(counts: Tensor) -> Step:
    """A query attends to only so many keys, as when sequences are padded or a KV cache has spare capacity."""
    return KeyRange(scalar(0, INT64), counts)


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

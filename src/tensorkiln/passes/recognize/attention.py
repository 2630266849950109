"""Attention fusion: a matmul, steps on its scores, a softmax and a second matmul, with no other readers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, Tensor, add_node, rule
from tensorkiln.ops.matching import (
    inputs_of,
    only_reader,
    operands,
    operator_of,
    rebroadcast,
    source_of,
    split_number,
    split_scale,
    unbroadcast,
    unscaled,
)
from tensorkiln.ops.nn.attention import ScoreStep
from tensorkiln.passes.recognize import row_views
from tensorkiln.passes.recognize.masks import HUGE_PENALTY
from tensorkiln.sizes import Shape

_MAX_STEPS = 12


class Scores(NamedTuple):
    """A tensor as `steps(scale * queries @ keys.T)`. All the parts have its batch."""

    queries: Tensor
    keys: Tensor
    scale: float = 1
    steps: tuple[ScoreStep, ...] = ()
    extras: tuple[Tensor, ...] = ()

    def viewed(self, view: Callable[[Tensor, Shape], Tensor], shape: Shape) -> Scores:
        """The same view of the scores, taken of their parts."""
        *batch, rows, columns = shape
        depth = self.queries.shape[-1]
        queries, keys = view(self.queries, (*batch, rows, depth)), view(self.keys, (*batch, columns, depth))
        return self._replace(queries=queries, keys=keys, extras=tuple(view(extra, shape) for extra in self.extras))


@rule(ops.MatMul)
def recognize_attention(node: Node) -> Replacement:
    weights, values = node.inputs
    between = []
    while only_reader(weights) and (_preserves_matrices(weights) or row_views.is_row_view(weights)):
        between.append(weights)
        weights = source_of(weights)
    if not only_reader(weights) or not (softmax := _match_softmax(weights)):
        return None
    if not (scores := _scores(softmax.scores, softmax.readers, _MAX_STEPS)):
        return None
    # Rows that are regrouped for the second product are attended where the softmax has them, and regrouped after.
    after = [] if all(map(_preserves_matrices, between)) else between
    restored = row_views.view_matrices(values, node.output.shape[:-1], row_views.inverses(after))
    if not restored or any(isinstance(x.operator, ops.Broadcast) for x in after):
        return None
    values = restored
    for tensor in reversed(between[len(after) :]):
        scores = _forwarded(scores, tensor)
    if scores.queries.dtype is not values.dtype:
        return None

    queries, keys, scale, steps, extras = scores
    if scale != 1:
        steps = (ScoreStep("multiply", 0, 2), *steps)
        extras = (ops.full((*queries.shape[:-1], keys.shape[-2]), scale, queries.dtype.computed), *extras)
    values = ops.broadcast_to(values, keys.shape[:-1] + values.shape[-1:])
    attention = ops.Attention(steps, softmax.zeroes_masked_rows, softmax.zeroes_nan_rows)
    if softmax.fill is None:
        result: Tensor | None = ops.apply(attention, queries, keys, values, *extras)
    else:
        result = _mask_twice(attention, [queries, keys, values, *extras], softmax.fill)
    return result and row_views.view_rows(result, row_views.views_of(after))


def _mask_twice(attention: ops.Attention, inputs: list[Tensor], fill: float) -> Tensor | None:
    """The last step replaces the masked scores by `fill`, and their weights are then zeroed too, as Keras and WeNet do.

    That is a mask of minus infinity, but for the share of the softmax that the masked keys take before they lose it.
    """
    *others, mask, filler = inputs
    inputs = [*others, mask, ops.full(filler.shape, -math.inf, filler.dtype)]
    attention = replace(attention, zeroes_masked_rows=True)
    if fill <= -HUGE_PENALTY and all(unbroadcast(extra).count == 1 for extra in others[3:]):
        return ops.apply(attention, *inputs)
    if not math.isfinite(fill):
        return None
    result, log_sum = add_node(replace(attention, gives_log_sum_exp=True), *inputs).outputs
    own = rebroadcast(unbroadcast(mask), (*unbroadcast(mask).shape[:-1], mask.shape[-1]))
    is_masked = ops.elementwise("not", own) if attention.steps[-1].position == 1 else own
    count = ops.add(ops.reduce("add", ops.cast(is_masked, log_sum.dtype), [-1]), sizes.equals(mask.shape[-1], 0))
    log_sum = ops.unsqueeze(log_sum, -1)
    lead = ops.subtract(ops.subtract(log_sum, fill), rebroadcast(ops.log(count), log_sum.shape))
    return ops.cast(ops.multiply(ops.upcast(result), ops.elementwise("sigmoid", lead)), result.dtype)


def _preserves_matrices(tensor: Tensor) -> bool:
    """Whether the tensor holds its source's matrices: in another batch, repeated, or as floats of another width."""
    operator = tensor.operator
    if isinstance(operator, ops.Cast):
        dtypes = tensor.dtype, source_of(tensor).dtype
        return all(dtype.is_float and dtype.bits in (16, 32) for dtype in dtypes)
    if isinstance(operator, ops.Reshape | ops.Broadcast):
        return tensor.rank >= 2 and tensor.shape[-2:] == source_of(tensor).shape[-2:]
    return False


def _forwarded(scores: Scores, tensor: Tensor) -> Scores:
    if isinstance(tensor.operator, ops.Cast):
        return scores
    return scores.viewed(rebroadcast if isinstance(tensor.operator, ops.Broadcast) else ops.reshape, tensor.shape)


class _Softmax(NamedTuple):
    scores: Tensor
    #: How often the softmax and its guard read the scores.
    readers: int
    zeroes_masked_rows: bool
    zeroes_nan_rows: bool = False
    #: If the weights are zeroed where a mask has just replaced the scores by a number: that number.
    fill: float | None = None


def _match_softmax(weights: Tensor) -> _Softmax | None:
    last = ops.Softmax(weights.rank - 1)
    if weights.operator == last:
        return _Softmax(source_of(weights), 1, False)
    if not (choice := operands(weights, "select")):
        return None
    condition, if_true, if_false = choice
    if if_true.operator == last and ops.number_in(if_false) == 0:
        if list(operands(condition, "equal")) == [if_true, if_true] and only_reader(condition):
            return _Softmax(source_of(if_true), 1, True, True) if len(if_true.uses) == 3 else None
        softmax, is_masked = if_true, False
    elif if_false.operator == last and ops.number_in(if_true) == 0:
        softmax, is_masked = if_false, True
    else:
        return None
    masked = operands(source_of(softmax), "select")
    if only_reader(softmax) and masked and masked[0] is condition:
        fill = ops.number_in(masked[1 if is_masked else 2])
        return None if fill is None else _Softmax(source_of(softmax), 1, False, fill=fill)
    is_guard = only_reader(softmax) and _tests_rows(unbroadcast(condition), source_of(softmax), is_masked)
    return _Softmax(source_of(softmax), 2, True) if is_guard else None


def _tests_rows(condition: Tensor, scores: Tensor, is_masked: bool) -> bool:
    """Whether the condition is `is_masked` for just those rows whose scores are all minus infinity."""
    rows = (scores.rank - 1,)
    if is_masked and (found := split_number(condition, "equal")):
        largest, number = found
        return number == -math.inf and largest.operator == ops.Reduce("maximum", rows) and source_of(largest) is scores
    if condition.operator != ops.Reduce("minimum" if is_masked else "maximum", rows):
        return False
    tests = [source_of(condition)] if is_masked else operands(source_of(condition), "not")
    return any(split_number(test, "equal") == (scores, -math.inf) for test in tests)


def _regrouped(tensor: Tensor, depth: int) -> Scores | None:
    """An einsum moves the axes of heads and of queries about, and may give the keys first."""
    run = [tensor]
    while not row_views.swaps_matrices(run[-1]) and only_reader(x := source_of(run[-1])) and _moves_rows(x):
        run.append(x)
    if not (scores := _scores(source_of(run[-1]), 1, depth - 1)):
        return None
    queries, keys, views = scores.queries, scores.keys, row_views.views_of(run)
    extras = tuple(reduce(lambda y, view: ops.apply(view, y), views, extra) for extra in scores.extras)
    if row_views.swaps_matrices(run[-1]):
        queries, keys, views[0] = keys, queries, row_views.without_swap(views[0])
    moved = row_views.view_matrices(keys, queries.shape[:-1], views)
    return scores._replace(queries=row_views.view_rows(queries, views), keys=moved, extras=extras) if moved else None


def _moves_rows(tensor: Tensor) -> bool:
    return row_views.is_row_view(tensor) or row_views.swaps_matrices(tensor)


def _scores(tensor: Tensor, readers: int, depth: int) -> Scores | None:
    operator, inputs = tensor.operator, inputs_of(tensor)
    if len(tensor.uses) != readers or not tensor.dtype.is_float or not depth:
        return None
    if isinstance(operator, ops.MatMul):
        if inputs[1].is_constant:
            return None
        (queries, query_scale), (keys, key_scale) = map(unscaled, inputs)
        keys = ops.broadcast_to(keys, queries.shape[:-2] + keys.shape[-2:])
        return Scores(queries, ops.move_axis(keys, -1, -2), query_scale * key_scale)
    if isinstance(operator, ops.Broadcast) or _preserves_matrices(tensor):
        scores = _scores(inputs[0], 1, depth - 1)
        return scores and _forwarded(scores, tensor)
    if _moves_rows(tensor):
        return _regrouped(tensor, depth)
    if not isinstance(operator, ops.Elementwise):
        return None
    for index, operand in enumerate(inputs):
        if scores := _scores(operand, 1, depth - 1):
            if not scores.steps and (scaled := split_scale(tensor)) and scaled[0] is operand:
                return scores._replace(scale=scores.scale * scaled[1])
            step = ScoreStep(operator.operation, index, len(inputs))
            others = (*inputs[:index], *inputs[index + 1 :])
            return scores._replace(steps=(*scores.steps, step), extras=scores.extras + others)
    return None


@rule(ops.Attention)
def unflatten_attention_batch(node: Node) -> Replacement:
    """A flattened batch and head axis would take a division to address."""
    if operator_of(node, ops.Attention).has_slots:
        return None
    for x in node.inputs:
        if isinstance(x.operator, ops.Reshape) and _preserves_matrices(x) and source_of(x).rank > x.rank:
            batch = source_of(x).shape[:-2]
            inputs = (ops.reshape(y, batch + y.shape[-2:]) for y in node.inputs)
            results = add_node(node.operator, *inputs).outputs
            return [ops.reshape(new, old.shape) for new, old in zip(results, node.outputs, strict=True)]
    return None


RULES = (recognize_attention, unflatten_attention_batch)

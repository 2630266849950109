"""Attention masks become ranges of keys, so that the kernels skip masked blocks and read no mask inside a range.

No spelling is matched. A step that can mask is known by its penalty: minus infinity, or a very low number. `KeyRanges`
then reads the ranges off the mask's values: when compiling if it is constant, and else once for all heads and layers.

A key may be skipped only if its weight would be zero. With a finite penalty that takes another key that is attended
to, and scores that are small beside the penalty.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, INT64
from tensorkiln.graph import Node, Replacement, Tensor, add_node, rule
from tensorkiln.ops.grad.attention import AttentionGradient
from tensorkiln.ops.matching import inputs_of, operator_of, rebroadcast, unbroadcast
from tensorkiln.ops.nn.attention import KeyRange, Operands, ScoreStep
from tensorkiln.ops.nn.key_ranges import ATTENDED, MASKED, KeyRanges
from tensorkiln.sizes import Shape

#: BERT's 10,000, which bf16 rounds down, is the least in use.
_MIN_PENALTY = 9000.0
#: A score that could undo this one is on the verge of overflowing. Against a lesser penalty, the scores are bounded.
HUGE_PENALTY = 1e30
#: The share of a penalty that no score may pass. The rest of the gap lets every masked key's weight underflow.
_MAX_SCORE = (MASKED - ATTENDED) / 2 - 0.05
#: With fewer keys there is too little to skip: for a constant mask, and for one that is scanned in each run.
_MIN_KEYS, _MIN_SCANNED_KEYS = 32, 129
#: Fewer queries would not repay bounding their scores.
_MIN_BOUNDED_QUERIES = 512
#: A larger constant mask is scanned in each run, and not in the compiler's memory.
_MAX_FOLDED = 1 << 25
_MAX_VISITED = 64


class _Step(NamedTuple):
    number: int
    step: ScoreStep
    #: Its other operands, before they are broadcast.
    operands: list[Tensor]

    @property
    def constant(self) -> float:
        """Its last other operand, or NaN if that is no known number."""
        number = ops.number_in(self.operands[-1]) if self.operands else None
        return math.nan if number is None else number

    @property
    def is_scale(self) -> bool:
        is_product = self.step.operation == "multiply" or (self.step.operation, self.step.position) == ("divide", 0)
        return is_product and self.operands[0].count == 1

    @property
    def is_additive(self) -> bool:
        """Whether it keeps a score within the score's own size of what it makes of zero."""
        if self.step.operation in ("select", "maximum"):
            return self.constant <= -_MIN_PENALTY
        if self.step.operation == "multiply":
            return 0 < self.constant <= 1
        return self.step.operation == "add" or (self.step.operation, self.step.position) == ("subtract", 0)

    def apply(self, scores: Tensor) -> Tensor:
        others = [
            rebroadcast(ops.unsqueeze(ops.upcast(x), *range(scores.rank - x.rank)), scores.shape) for x in self.operands
        ]
        return ops.elementwise(
            self.step.operation, *others[: self.step.position], scores, *others[self.step.position :]
        )

    def leaves_alone(self, shape: Shape) -> Tensor:
        """Where it changes no score."""
        operand = rebroadcast(self.operands[0], shape)
        if self.step.operation == "select":
            return operand if self.step.position == 1 else ops.elementwise("not", operand)
        return ops.equal(operand, 0)


def _attention_in(node: Node) -> tuple[ops.Attention, Operands[Tensor]]:
    """The node's own, or the one that it is the gradient of."""
    if isinstance(node.operator, AttentionGradient):
        return node.operator.attention, node.operator.operands(node.inputs)[0]
    attention = operator_of(node, ops.Attention)
    return attention, attention.operands(node.inputs)


def _with_attention(node: Node, attention: ops.Attention, operands: Operands[Tensor]) -> Replacement:
    if isinstance(node.operator, AttentionGradient):
        return add_node(AttentionGradient(attention), *operands.flat, *node.operator.operands(node.inputs)[1:]).outputs
    return add_node(attention, *operands.flat).outputs


@rule(ops.Attention, AttentionGradient)
def find_key_ranges(node: Node) -> Replacement:
    attention, operands = _attention_in(node)
    queries, keys, _, by_query, extras = operands
    if attention.has_masks or queries.dtype.computed is not FLOAT32 or node.outputs[0].is_constant:
        return None
    by_step = attention.operands_by_step(list(map(unbroadcast, extras)))
    steps = [_Step(number, step, by_step[number]) for number, step in enumerate(attention.steps)]
    scores = (*queries.shape[:-1], keys.shape[-2])
    if not (masking := _Masking.of(steps, scores)) or not masking.masks:
        return None

    found, needs_masks = masking.scan(scores)
    is_exact = [_are_scores_small(queries, keys, masking)] if masking.penalty < HUGE_PENALTY else []
    given = KeyRange(*by_query[:2]) if attention.has_ranges else None
    if given:
        found &= given
        if math.isfinite(masking.penalty):
            # Only then is a key that the masks attend to known to lie in the given range.
            is_exact += [ops.elementwise("not", needs_masks), ops.less(found.start, found.stop)]
    if is_exact:
        holds = functools.reduce(functools.partial(ops.elementwise, "and"), is_exact)
        whole = given or KeyRange(ops.scalar(0, INT64), ops.scalar(scores[-1], INT64))
        found = KeyRange(*(ops.select(holds, end, other) for end, other in zip(found, whole, strict=True)))
        needs_masks = ops.elementwise("or", needs_masks, ops.elementwise("not", holds))
    masks = {each.number for each in masking.masks}
    marked = tuple(each.step._replace(is_mask=each.number in masks) for each in steps)
    operands = operands._replace(by_query=[*found, needs_masks, *by_query[2 * attention.has_ranges :]])
    return _with_attention(node, replace(attention, steps=marked, has_ranges=True), operands)


class _Masking(NamedTuple):
    #: The scales and caps that come first; and the last steps, less any that add activations.
    leading: list[_Step]
    scanned: list[_Step]
    #: Of those steps together.
    shape: Shape
    penalty: float

    @staticmethod
    def of(steps: Sequence[_Step], scores: Shape) -> _Masking | None:
        start = next((x.number for x in steps if not x.is_scale and x.step.operation != "tanh"), len(steps))
        last = steps[max([start, *(x.number + 1 for x in steps if not x.is_additive)]) :]
        found = {x.number: _penalties(x.operands[-1], scores) for x in last}
        scanned = [x for x in last if found[x.number] is not None]
        penalties = {penalty for each in found.values() for penalty in each or ()}
        tensors = [x for each in scanned for x in each.operands]
        shape = _joint_shape(tensors, scores)
        least = _MIN_KEYS if all(x.is_constant for x in tensors) else _MIN_SCANNED_KEYS
        if not penalties or shape[-1] == 1 or sizes.proves_at_most(scores[-1], least - 1):
            return None

        # Another step might lower the attended keys as much as a finite penalty does the masked ones.
        lowest = math.inf if start + len(scanned) < len(steps) else HUGE_PENALTY
        is_long = sizes.at_most(_MIN_BOUNDED_QUERIES, scores[-2]) != 0
        if lowest == HUGE_PENALTY and is_long and shape[-2] != 1 and all(x.is_scale for x in steps[:start]):
            lowest = _MIN_PENALTY
        if not (usable := [penalty for penalty in penalties if penalty >= lowest]):
            return None
        penalty = min(usable) if math.isinf(min(usable)) else min(*usable, HUGE_PENALTY)
        return _Masking(list(steps[:start]), scanned, shape, penalty)

    @property
    def masks(self) -> list[_Step]:
        """A lower limit or a scale among them acts on every score."""
        return [each for each in self.scanned if each.step.operation not in ("maximum", "multiply")]

    def scan(self, scores: Shape) -> tuple[KeyRange, Tensor]:
        """At the masks' own shape, since each layer of a decoder has a symbol of its own for its number of keys."""
        bias = functools.reduce(lambda x, each: each.apply(x), self.scanned, ops.full(self.shape, 0, FLOAT32))
        is_untouched = ops.full(self.shape, True, BOOL)
        for each in self.masks:
            is_untouched = ops.elementwise("and", is_untouched, each.leaves_alone(self.shape))
        stacked = ops.apply(KeyRanges(self.penalty), bias, is_untouched)
        start, stop, needs_masks = (ops.index_axis(stacked, 0, number) for number in range(3))
        # A mask whose length turns out to be 1 is broadcast to all the keys.
        repeats = 1 if self.shape[-1] == scores[-1] else sizes.select(sizes.equals(self.shape[-1], 1), scores[-1], 1)
        rows = (*scores[:-1], 1)
        ends = (ops.multiply(rebroadcast(ops.cast(end, INT64), rows), repeats) for end in (start, stop))
        return KeyRange(*ends), rebroadcast(ops.cast(needs_masks, BOOL), rows)


def _joint_shape(tensors: Sequence[Tensor], scores: Shape) -> Shape:
    lengths = [{x.shape[axis] for x in tensors} - {1} for axis in range(len(scores))]
    return tuple(full if len(own) > 1 else next(iter(own), 1) for own, full in zip(lengths, scores, strict=True))


def _penalties(operand: Tensor, scores: Shape) -> set[float] | None:
    """The large numbers that it is made from, or None if it is an activation. Only speed depends on these."""
    is_shared = operand.shape[:-1] != scores[:-1] or sizes.product(scores[:-2]) == 1
    found: set[float] = set()
    pending, seen = [operand], {operand}
    while pending:
        x = pending.pop()
        if isinstance(x.operator, ops.Constant):
            large = np.unique(np.abs((values := x.operator.array)[np.abs(values) >= _MIN_PENALTY]).astype(float))
            found.update(large.tolist())
        elif x.node is None and is_shared:
            found.update([math.inf, FLOAT16.limits.largest if x.dtype is FLOAT16 else HUGE_PENALTY])
        elif (
            x.node is None or isinstance(x.operator, ops.MatMul | ops.Conv | ops.Attention) or len(seen) > _MAX_VISITED
        ):
            return None
        sources = {source for source in inputs_of(x) if source.dtype.is_float} - seen
        pending += sources
        seen |= sources
    return found


def _are_scores_small(queries: Tensor, keys: Tensor, masking: _Masking) -> Tensor:
    """For each query, by Hölder's inequality. A NaN makes it false, and so do few queries, at no cost."""
    count = sizes.at_most(_MIN_BOUNDED_QUERIES, queries.shape[-2])

    def magnitudes(x: Tensor) -> Tensor:
        return ops.elementwise("absolute", ops.cast(ops.narrow(ops.unsqueeze(x, 0), 0, 0, count), FLOAT32))

    own = unbroadcast(keys) if unbroadcast(keys).shape[-2:] == keys.shape[-2:] else keys
    peaks, norms = ops.reduce("maximum", magnitudes(own), [-2, -1]), ops.reduce("add", magnitudes(queries), [-1])
    bound = ops.multiply(norms, rebroadcast(peaks, norms.shape))
    bound = functools.reduce(lambda x, each: each.apply(x), masking.leading, bound)
    is_small = ops.less_equal(ops.elementwise("absolute", bound), _MAX_SCORE * masking.penalty)
    return ops.reshape(ops.pad_axis(is_small, 0, 0, 1 - count), bound.shape[1:])


@rule(KeyRanges)
def fold_key_ranges(node: Node) -> Replacement:
    count = node.inputs[0].count
    is_foldable = node.output.is_constant and isinstance(count, int) and count <= _MAX_FOLDED
    return ops.constant(ops.value_of(node.output)) if is_foldable else None


@rule(ops.Attention, AttentionGradient)
def drop_masks_that_are_ranges(node: Node) -> Replacement:
    attention, (queries, keys, values, by_query, extras) = _attention_in(node)
    if not attention.has_masks or not _is_folded(by_query[2]) or ops.value_of(by_query[2]).any():
        return None
    kept = [
        each for each in zip(attention.steps, attention.operands_by_step(extras), strict=True) if not each[0].is_mask
    ]
    operands = Operands(queries, keys, values, [*by_query[:2], *by_query[3:]], [x for _, own in kept for x in own])
    return _with_attention(node, replace(attention, steps=tuple(step for step, _ in kept)), operands)


def _is_folded(tensor: Tensor) -> bool:
    return tensor.is_constant and not isinstance(tensor.operator, KeyRanges) and all(map(_is_folded, inputs_of(tensor)))


RULES = (find_key_ranges,)
#: For a later phase, by when the layers' equal scans have merged.
FOLDING_RULES = (fold_key_ranges, drop_masks_that_are_ranges)

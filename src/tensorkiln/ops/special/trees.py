"""Tree ensembles: random forests and boosted trees, checked and brought into one form.

A forest may have millions of nodes, so nothing here visits one in Python: NumPy takes a whole level at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT32, Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.ops.special.tree_nodes import NodeTable, Splits

_MAX_DEPTH, _MAX_TARGETS = 1 << 15, 1 << 20
#: The leaves' scores are a dense table. It may have this many entries, and this many more for each vote.
_FREE_SCORES, _SCORES_PER_VOTE = 1 << 24, 16


class Test(IntEnum):
    """What holds of a feature and a threshold where a row takes the true branch."""

    AT_MOST = 0
    BELOW = 1
    AT_LEAST = 2
    ABOVE = 3
    EQUAL = 4
    UNEQUAL = 5


class Decisions(NamedTuple):
    """The inner nodes of all trees, as columns. A branch is the number of a decision, or `~n` for leaf `n`."""

    features: Array
    tests: Array
    thresholds: Array
    #: Whether a NaN takes the true branch. It always does under `UNEQUAL`.
    passes_missing: Array
    if_true: Array
    if_false: Array


class Votes(NamedTuple):
    """What the leaves add to the targets, as columns. A leaf may have any number of votes."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees in groups of equal size, each with targets of its own: a booster has a group for each class."""

    splits: Splits
    #: `[groups, trees]`. Each is a decision.
    roots: Array
    #: `[leaves, width]`: each leaf's score for each target of its group.
    scores: Array
    combiner: Combiner
    #: The decisions, each in a later level than all that lead to it.
    levels: Sequence[Array]

    @property
    def identity(self) -> float:
        """The score that changes no total."""
        return identity_of(self.combiner, FLOAT64)

    @cached_property
    def table(self) -> NodeTable:
        return NodeTable.of(self.splits, self.roots)

    @cached_property
    def paths(self) -> Array:
        """For each branch, how many ways lead from it to a leaf. Shared subtrees can make that vast, hence floats."""
        return _folded(np.add, np.ones(len(self.scores)), self.splits.children, self.levels)


@dataclass(frozen=True)
class TreeEnsemble(ops.Composite):
    """For each row of `[rows, features]`, the combined scores of the leaves that it ends in, group after group."""

    forest: Forest = field(repr=False)

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.rank == 2 and x.dtype.numpy == self.forest.scores.dtype, "rows of its scores' type", x)
        return TensorType(x.dtype, (x.shape[0], len(self.forest.roots) * self.forest.scores.shape[1]))

    def reference(self, x: Array) -> Array:
        splits, scores = self.forest.splits, self.forest.scores
        branches = np.tile(self.forest.roots, (len(x), 1, 1))
        while (is_going := branches >= 0).any():
            at = branches[is_going]
            seen, threshold = x[np.nonzero(is_going)[0], splits.features[at]], splits.thresholds[at]
            goes_right = np.where(splits.is_equality[at], seen != threshold, seen > threshold)
            goes_right = np.where(np.isnan(seen), splits.missing_goes_right[at], goes_right)
            branches[is_going] = splits.children[at, goes_right.astype(int)]
        combined = getattr(np, self.forest.combiner).reduce(scores[~branches], 2, np.float64)
        return np.asarray(combined.reshape(len(x), len(self.forest.roots) * scores.shape[1]), x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        scores = ops.take(ops.constant(self.forest.scores), self.forest.table.leaves_of(x), 0)
        return ops.reshape(ops.reduce(self.forest.combiner, scores, [2]), self.infer(x.type).shape)


def tree_ensemble(
    x: Tensor, decisions: Decisions, roots: Array, votes: Votes, targets: int, combiner: Combiner = "add"
) -> Tensor:
    """`[rows, targets]`, in float64 for rows of float64 and else in float32. A target with no vote gets 0."""
    x = x if x.dtype is FLOAT64 else ops.cast(x, FLOAT32)
    _check(decisions, roots, votes, targets)
    last = int(decisions.features.max(initial=-1))
    ops.require(sizes.less(last, x.shape[1]), "reads feature {0}, but got only {1}", last, x.shape[1])
    if last < 0:  # The trees are mere leaves, and `_grouped` gives them decisions that read this.
        x = ops.full([x.shape[0], 1], 0, x.dtype)
    with np.errstate(all="ignore"):
        forest = _grouped(_as_splits(decisions, x.dtype.numpy.type), roots, votes, targets, combiner)
    scores = ops.apply(TreeEnsemble(forest), x)
    return scores if combiner == "add" else ops.select(ops.equal(scores, forest.identity), 0, scores)


def _check(decisions: Decisions, roots: Array, votes: Votes, targets: int) -> None:
    def require_below(numbers: Array, count: int, what: str) -> None:
        if (bad := numbers[(numbers < 0) | (numbers >= count)]).size:
            raise ModelError(f"names {what} {bad[0]}, which does not exist")

    if not 0 < targets <= _MAX_TARGETS:
        raise ModelError(f"needs from 1 to {_MAX_TARGETS:,} targets, but has {targets:,}")
    require_below(decisions.features, int(INT32.highest), "the feature")
    require_below(decisions.tests, len(Test), "the kind of test")
    require_below(votes.targets, targets, "the target or class")
    for branches in (roots, decisions.if_true, decisions.if_false):
        require_below(branches[branches >= 0], len(decisions.tests), "the node")


def _as_splits(decisions: Decisions, dtype: type[np.floating]) -> Splits:
    """The same outcome for every number of that type, from just two kinds of test."""
    tests, thresholds = decisions.tests, decisions.thresholds.astype(np.float64)
    passes_missing = decisions.passes_missing.astype(bool) | (tests == Test.UNEQUAL)
    # What no number passes, or every one, becomes a comparison with NaN for equality.
    is_open = (tests == Test.BELOW) | (tests == Test.AT_LEAST)
    is_trivial = np.isnan(thresholds) | (is_open & (thresholds == -np.inf))
    always = (tests == Test.UNEQUAL) | ((tests == Test.AT_LEAST) & (thresholds == -np.inf))
    tests = np.where(is_trivial, np.where(always, Test.UNEQUAL, Test.EQUAL), tests)
    is_equality = tests >= Test.EQUAL

    np.nextafter(thresholds, -np.inf, out=thresholds, where=is_open)
    rounded = thresholds.astype(dtype)
    np.nextafter(rounded, dtype(-np.inf), out=rounded, where=rounded > thresholds)
    rounded[is_trivial | (is_equality & (rounded != thresholds))] = np.nan

    true_is_right = (tests == Test.AT_LEAST) | (tests == Test.ABOVE) | (tests == Test.UNEQUAL)
    children = np.stack([decisions.if_true, decisions.if_false], 1)
    children[true_is_right] = children[true_is_right, ::-1]
    return Splits(decisions.features, rounded, is_equality, passes_missing == true_is_right, children)


def _grouped(splits: Splits, roots: Array, votes: Votes, targets: int, combiner: Combiner) -> Forest:
    """One group for each target if no tree votes for two, and else one for all."""
    # The last leaf has no vote. Trees that are only that leaf fill up the groups.
    leaves = max(~splits.children.min(initial=0), ~roots.min(initial=0), votes.leaves.max(initial=0)) + 2
    splits, roots = _with_decisions_as_roots(splits, np.append(roots, ~(leaves - 1)))
    levels, roots, filler = _levels(splits.children), roots[:-1], roots[-1]

    def of_trees(extreme: np.ufunc, start: int) -> Array:
        of_leaves = np.full(leaves, start)
        extreme.at(of_leaves, votes.leaves, votes.targets)
        return np.asarray(_folded(extreme, of_leaves, splits.children, levels)[roots])

    own = of_trees(np.maximum, 0)
    counts = np.bincount(own, minlength=targets)
    is_separable = (of_trees(np.minimum, targets) >= own).all() and 0 < counts.max() * targets <= 2 * len(roots)
    if is_separable:
        grouped = np.full((targets, counts.max()), filler)
        grouped[np.arange(counts.max()) < counts[:, None]] = roots[np.argsort(own, kind="stable")]
    else:
        grouped = roots[None] if len(roots) else np.array([[filler]])

    width = 1 if is_separable else targets
    if leaves * width > _FREE_SCORES + _SCORES_PER_VOTE * len(votes.leaves):
        raise UnsupportedError(
            f"has {leaves - 1:,} leaves that each vote for few of {width:,} targets: too many to store"
        )
    scores = np.full(leaves * width, identity_of(combiner, FLOAT64), splits.thresholds.dtype)
    getattr(np, combiner).at(scores, votes.leaves * width + votes.targets % width, votes.weights.astype(scores.dtype))
    scores, numbers = _distinct_rows(scores.reshape(leaves, width))
    children = np.where(splits.children < 0, ~numbers[np.maximum(~splits.children, 0)], splits.children)
    return Forest(splits._replace(children=children), grouped, scores, combiner, levels)


def _with_decisions_as_roots(splits: Splits, roots: Array) -> tuple[Splits, Array]:
    """A tree that is one leaf gets a decision that leads there either way."""
    leaves = roots[roots < 0]
    roots[roots < 0] = len(splits.children) + np.arange(len(leaves))
    columns = (np.append(column, np.zeros(len(leaves), column.dtype)) for column in splits[:-1])
    return Splits._make([*columns, np.concatenate([splits.children, np.stack([leaves, leaves], 1)])]), roots


def _levels(children: Array) -> list[Array]:
    """Kahn's topological sort."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    levels, level = [], np.flatnonzero(parents == 0)
    while len(level):
        levels.append(level)
        if len(levels) > _MAX_DEPTH:
            raise UnsupportedError(f"has a tree that is deeper than the limit of {_MAX_DEPTH:,}")
        below = children[level]
        below, times = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= times
        level = below[parents[below] == 0]
    if parents.any():
        raise ModelError("has a tree that leads back into itself")
    return levels


def _folded(combine: np.ufunc, of_leaves: Array, children: Array, levels: Sequence[Array]) -> Array:
    """A value for each branch, from the leaves up. The leaves' lie at the end, where `~n` finds them."""
    values = np.concatenate([np.zeros(len(children), of_leaves.dtype), of_leaves[::-1]])
    with np.errstate(over="ignore"):
        for level in reversed(levels):
            values[level] = combine(*values[children[level]].T)
    return values


def _distinct_rows(scores: Array) -> tuple[Array, Array]:
    """A table without repeats if that halves it, as for a forest of pure leaves, and where each row went."""
    bits = scores.view(f"u{scores.itemsize}")
    hashes = np.zeros(len(bits), np.uint64)
    multipliers = np.random.default_rng(0).integers(0, 1 << 64, bits.shape[1], np.uint64) | np.uint64(1)
    np.einsum("ij,j->i", bits, multipliers, out=hashes)
    _, firsts, numbers = np.unique(hashes, return_index=True, return_inverse=True)
    if 2 * len(firsts) <= len(scores) and np.array_equal(bits[firsts[numbers]], bits):
        return scores[firsts], numbers
    return scores, np.arange(len(scores))

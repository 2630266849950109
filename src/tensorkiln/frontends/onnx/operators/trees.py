"""The tree ensembles of `ai.onnx.ml`: `TreeEnsemble`, and the older classifier and regressor that converters write."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32, Array
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.control.strings import Text
from tensorkiln.frontends.onnx.file.protos import AttributeProto
from tensorkiln.frontends.onnx.node import SourceNode, as_text
from tensorkiln.frontends.onnx.operators.predictors import (
    TRANSFORMS,
    best_class,
    both_classes,
    labelled,
    transform_of,
    transformed,
)
from tensorkiln.frontends.onnx.operators.tabular import as_rows, ml_converter, one_column_of
from tensorkiln.graph import Tensor
from tensorkiln.ops.reduction import Combiner
from tensorkiln.ops.special.trees import Decisions, Test, Votes, tree_ensemble

#: In the order of `Test`, and then the mode that each operator has beside those.
_MODES = (b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GTE", b"BRANCH_GT", b"BRANCH_EQ", b"BRANCH_NEQ", b"LEAF")
_LEAF = _MEMBER = len(Test)
_AGGREGATES: dict[str, Combiner] = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}
_HINTS = ["nodes_hitrates", "nodes_hitrates_as_tensor"]


def _columns(node: SourceNode, length: int, *names: str) -> list[Array]:
    return [_of_length(node.integer_array(name), length, name) for name in names]


def _of_length(column: Array, length: int, name: str) -> Array:
    if len(column) != length:
        raise ModelError(f"needs {length:,} entries in '{name}', as in its like, but has {len(column):,}")
    return column


def _floats(node: SourceNode, name: str) -> Array:
    """Opset 3 has a second attribute for each list of floats, which may hold float64."""
    return one_column_of(node, floats=name, tensor=f"{name}_as_tensor")


def _passes_missing(node: SourceNode, length: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _of_length(given, length, name) if len(given := node.integer_array(name, [])) else np.zeros(length)


def _aggregated(x: Tensor, decisions: Decisions, roots: Array, votes: Votes, targets: int, function: str) -> Tensor:
    scores = tree_ensemble(as_rows(x), decisions, roots, votes, targets, _AGGREGATES[function])
    return ops.divide(scores, len(roots)) if function == "AVERAGE" else scores


@ml_converter("TreeEnsemble", ignorable=_HINTS)
def ensemble(node: SourceNode, x: Tensor) -> Tensor:
    modes, targets = node.array("nodes_modes").ravel(), node.integer_array("leaf_targetids")
    (features,) = _columns(node, len(modes), "nodes_featureids")
    thresholds = _of_length(node.array("nodes_splits").ravel(), len(modes), "nodes_splits")

    def branches(side: str) -> Array:
        numbers, are_leaves = _columns(node, len(modes), f"nodes_{side}nodeids", f"nodes_{side}leafs")
        if ((numbers < 0) | (numbers >= np.where(are_leaves, len(targets), len(modes)))).any():
            raise ModelError("has a branch that leads nowhere")
        return np.where(are_leaves, ~numbers, numbers)

    def chosen(name: str, choices: list[str], default: int) -> str:
        if not 0 <= (number := node.integer(name, default)) < len(choices):
            raise ModelError(f"needs '{name}' to be from 0 to {len(choices) - 1}, but it is {number}")
        return choices[number]

    missing, roots = _passes_missing(node, len(modes)), node.integer_array("tree_roots")
    if roots.min(initial=0) < 0:
        raise ModelError(f"names the node {roots.min()}, which does not exist")
    decisions = Decisions(features, modes, thresholds, missing, branches("true"), branches("false"))
    if node.has("membership_values") or _MEMBER in modes:
        decisions = _without_sets(decisions, node.array("membership_values").ravel())
    weights = _of_length(node.array("leaf_weights").ravel(), len(targets), "leaf_weights")
    votes = Votes(np.arange(len(targets)), targets, weights)
    count = node.integer("n_targets", targets.max(initial=0) + 1)
    scores = _aggregated(x, decisions, roots, votes, count, chosen("aggregate_function", [*_AGGREGATES], 1))
    return ops.cast(transformed(scores, chosen("post_transform", [*TRANSFORMS], 0)), x.dtype)


def _without_sets(decisions: Decisions, members: Array) -> Decisions:
    """A test for membership becomes a chain of tests for equality. A NaN ends each set, and stands for its test."""
    (owners,) = np.nonzero(decisions.tests == _MEMBER)
    members = members if np.isnan(members[-1:]).all() else np.append(members, np.nan)
    if (is_end := np.isnan(members)).sum() != len(owners):
        raise ModelError(f"has {is_end.sum():,} sets in 'membership_values' for {len(owners):,} tests of membership")
    own = owners[np.cumsum(is_end) - is_end]
    is_first = np.diff(own, prepend=-1) != 0
    # The first of each chain takes its test's place, and the others are added. An empty set leaves a test for NaN.
    own, members, is_first = (column[is_first | ~is_end] for column in (own, members, is_first))
    places = np.where(is_first, own, len(decisions.tests) + np.cumsum(~is_first) - 1)
    result = Decisions._make(np.append(column, column[own[~is_first]]) for column in decisions)
    result.tests[places], result.thresholds[places] = Test.EQUAL, members
    result.if_false[places[:-1][~is_first[1:]]] = places[~is_first]
    return result


def _old_trees(node: SourceNode, role: str) -> tuple[Decisions, Array, Votes]:
    """Nodes and leaves share one list, each known by its tree's number and its own. A tree's first is its root."""
    spelt, numbers = node.attribute("nodes_modes", AttributeProto.STRINGS), {x: n for n, x in enumerate(_MODES)}
    try:
        modes = np.fromiter(map(numbers.__getitem__, spelt), np.int8, len(spelt))
    except KeyError as error:
        raise ModelError(f"has the unknown mode {as_text(error.args[0])[:40]!r}") from None
    names = (f"nodes_{name}" for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"))
    trees, own, features, if_true, if_false = _columns(node, len(modes), *names)
    thresholds = _of_length(_floats(node, "nodes_values"), len(modes), "nodes_values")

    is_leaf = modes == _LEAF
    branches = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    keys = _keys(trees, own)
    order = np.argsort(keys, kind="stable")
    if not np.diff(keys := keys[order]).all():
        raise ModelError("has two nodes of one number in a tree")

    def branch_to(trees: Array, numbers: Array) -> Array:
        wanted = _keys(trees, numbers)
        places = np.searchsorted(keys, wanted)
        if (is_absent := np.append(keys, -1)[places] != wanted).any():
            raise ModelError(f"names node {numbers[is_absent][0]} of tree {trees[is_absent][0]}, which does not exist")
        return np.asarray(branches[order[places]])

    (inner,), missing = np.nonzero(~is_leaf), _passes_missing(node, len(modes))
    sides = (branch_to(trees[inner], side[inner]) for side in (if_true, if_false))
    decisions = Decisions(features[inner], modes[inner], thresholds[inner], missing[inner], *sides)
    weights = _floats(node, f"{role}_weights")
    *voters, targets = _columns(node, len(weights), f"{role}_treeids", f"{role}_nodeids", f"{role}_ids")
    # Old converters gave weights to inner nodes too, which count for nothing.
    counts = (leaves := ~branch_to(*voters)) >= 0
    roots = branches[np.sort(np.unique(trees, return_index=True)[1])]
    return decisions, roots, Votes(leaves[counts], targets[counts], weights[counts])


def _keys(trees: Array, nodes: Array) -> Array:
    for numbers in (trees, nodes):
        if (bad := numbers[(numbers < 0) | (numbers > INT32.highest)]).size:
            raise ModelError(f"numbers a tree or a node {bad[0]}, which is not from 0 to {INT32.highest:,}")
    return np.asarray(trees << 32 | nodes)


def _base_values(node: SourceNode) -> Array:
    is_given = node.has("base_values") or node.has("base_values_as_tensor")
    return _floats(node, "base_values") if is_given else np.zeros(0)


def _from_base(scores: Tensor, base: Array) -> Tensor:
    if len(base) not in (0, 1, scores.shape[1]):
        raise ModelError(f"has {len(base):,} base values for {scores.shape[1]} targets")
    return ops.add(scores, ops.constant(base, scores.dtype)) if len(base) else scores


@ml_converter("TreeEnsembleRegressor", ignorable=_HINTS)
def regressor(node: SourceNode, x: Tensor) -> Tensor:
    decisions, roots, votes = _old_trees(node, "target")
    targets = node.integer("n_targets", votes.targets.max(initial=0) + 1)
    scores = _aggregated(x, decisions, roots, votes, targets, node.choice("aggregate_function", _AGGREGATES, "SUM"))
    return ops.cast(transformed(_from_base(scores, _base_values(node)), transform_of(node)), FLOAT32)


@ml_converter("TreeEnsembleClassifier", ignorable=_HINTS)
def classifier(node: SourceNode, x: Tensor) -> tuple[Tensor | Text, Tensor]:
    labels, transform = (
        one_column_of(node, ints="classlabels_int64s", strings="classlabels_strings"),
        transform_of(node),
    )
    (decisions, roots, votes), base = _old_trees(node, "class"), _base_values(node)
    # Two classes are written as one score, under the first's number: a forest's is the second's probability.
    has_one_score = len(labels) == 2 and not votes.targets.any()
    scores = _aggregated(x, decisions, roots, votes, 1 if has_one_score else len(labels), "SUM")
    scores = _from_base(scores, base[:1] if has_one_score else base)
    if has_one_score:
        is_probability = transform == "NONE" and bool((votes.weights >= 0).all())
        classes, scores = ops.less(is_probability / 2, scores), both_classes(scores, is_probability)
    else:
        classes = best_class(scores)
    return labelled(node, labels, classes), ops.cast(transformed(scores, transform), FLOAT32)

"""The `ai.onnx.ml` operators on numbers (preprocessing, linear models and tree ensembles), and TF-IDF."""

from __future__ import annotations

from functools import partial
from graphlib import CycleError, TopologicalSorter

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32, INT64, Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.reduction import Combiner, vector_norm
from tensorkiln.ops.special.lookup import lookup
from tensorkiln.ops.special.sort import equal_or_both_nan
from tensorkiln.ops.special.trees import Comparison, TreeTraversal

ml_converter = partial(converter, domain="ai.onnx.ml")

_NUMBERS_ONLY = "Numbers only, not strings."
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_COMMON_TRANSFORMS = "`post_transform` must be NONE, SOFTMAX or LOGISTIC."
#: What passes each of the standard's tests. The last is membership of a set.
_TESTS = (
    Comparison.BELOW | Comparison.EQUAL,
    Comparison.BELOW,
    Comparison.ABOVE | Comparison.EQUAL,
    Comparison.ABOVE,
    Comparison.EQUAL,
    ~Comparison.EQUAL,
    Comparison.EQUAL,
)


@ml_converter("ArrayFeatureExtractor")
def extract_features(node: SourceNode, x: Tensor, features: Tensor) -> Tensor:
    x = x if x.rank > 1 else ops.reshape(x, [1, x.count])
    return ops.take(x, in_range(ops.reshape(features, [features.count]), "features", 0, x.shape[-1] - 1), -1)


@ml_converter("Binarizer")
def binarize(node: SourceNode, x: Tensor) -> Tensor:
    return ops.cast(ops.less(node.number("threshold", 0), x if x.dtype.is_float else ops.cast(x, FLOAT32)), x.dtype)


@ml_converter("Scaler")
def scale(node: SourceNode, x: Tensor) -> Tensor:
    centered = ops.subtract(ops.cast(x, FLOAT32), ops.constant(node.numbers("offset", [0]), FLOAT32))
    return ops.multiply(centered, ops.constant(node.numbers("scale", [1]), FLOAT32))


@ml_converter("Normalizer")
def normalize_rows(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "features", 1, 2)
    x, norm = ops.cast(x, FLOAT32), node.choice("norm", ("MAX", "L1", "L2"), "MAX")
    size = ops.reduce("maximum", x, [-1]) if norm == "MAX" else vector_norm(x, 1 if norm == "L1" else 2, [-1])
    return ops.divide(x, ops.select(ops.equal(size, 0), 1, size))


@ml_converter(
    "Imputer",
    ignorable=["replaced_value_float", "replaced_value_int64", "imputed_value_floats", "imputed_value_int64s"],
)
def impute(node: SourceNode, x: Tensor) -> Tensor:
    gap = node.number("replaced_value_float", 0) if x.dtype.is_float else node.integer("replaced_value_int64", 0)
    fillers = node.numbers("imputed_value_floats") if x.dtype.is_float else node.integers("imputed_value_int64s")
    return ops.select(equal_or_both_nan(x, ops.scalar(gap, x.dtype)), ops.constant(fillers, x.dtype), x)


@ml_converter("LabelEncoder", limits=_NUMBERS_ONLY, ignorable=["default_float", "default_int64", "default_string"])
def encode_labels(node: SourceNode, x: Tensor) -> Tensor:
    def column(name: str) -> Array:
        if node.has(f"{name}_tensor"):
            return node.array(f"{name}_tensor").ravel()
        if node.has(f"{name}_floats"):
            return np.array(node.numbers(f"{name}_floats"), np.float32)
        if node.has(f"{name}_int64s"):
            return np.array(node.integers(f"{name}_int64s"), np.int64)
        raise UnsupportedError("encodes strings, which are not supported")

    keys, values = column("keys"), column("values")
    if len(keys) != len(values):
        raise ModelError(f"has {len(keys)} keys for {len(values)} values")
    default = node.number("default_float", -0.0) if values.dtype.kind == "f" else node.integer("default_int64", -1)
    return lookup(keys, values, x, node.array("default_tensor").item() if node.has("default_tensor") else default)


def _transformed(scores: Tensor, transform: str) -> Tensor:
    if transform not in _TRANSFORMS[:3]:
        raise UnsupportedError(f"transforms its scores by {transform}, which is not supported")
    if transform == "LOGISTIC":
        return ops.elementwise("sigmoid", scores)
    return ops.softmax(scores, 1) if transform == "SOFTMAX" else scores


@ml_converter("LinearRegressor", limits=_COMMON_TRANSFORMS)
def regress(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "features", 1, 2)
    targets, coefficients = node.integer("targets", 1), np.array(node.numbers("coefficients"), np.float32)
    if targets < 1 or len(coefficients) % targets:
        raise ModelError(f"has {len(coefficients)} coefficients for {targets} targets")
    rows = ops.cast(x if x.rank == 2 else ops.unsqueeze(x, 0), FLOAT32)
    scores = ops.matmul(rows, ops.constant(coefficients.reshape(targets, -1).T))
    scores = ops.add(scores, ops.constant(node.numbers("intercepts", []) or [0], FLOAT32))
    return _transformed(scores, node.choice("post_transform", _TRANSFORMS, "NONE"))


@ml_converter("TreeEnsemble", limits=_COMMON_TRANSFORMS, ignorable=["nodes_hitrates"])
def tree_ensemble(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "features", 2)
    thresholds, decisions = _decisions(node)
    roots, targets = node.integers("tree_roots"), node.integers("leaf_targetids")
    if not all(0 <= root < len(decisions) for root in roots) or decisions[:, 0].min(initial=0) < 0:
        raise ModelError("names a root or a feature that does not exist")
    last = int(decisions[:, 0].max(initial=-1))
    ops.require(sizes.less(last, x.shape[1]), "reads feature {0}, but got only {1}", last, x.shape[1])
    tables = ops.constant(roots, INT32), ops.constant(thresholds, x.dtype), ops.constant(decisions, INT32)
    leaves = ops.apply(TreeTraversal(), x, *tables)
    votes = ops.take(ops.constant(node.array("leaf_weights").ravel(), x.dtype.computed), leaves, 0)
    voted_for = ops.take(ops.constant(targets, INT64), leaves, 0)
    shape = x.shape[0], as_length(node.integer("n_targets", max(targets, default=0) + 1), "a number of targets")

    def tally(combiner: Combiner | None, start: float, values: Tensor) -> Tensor:
        return scatter(ops.full(shape, start, votes.dtype), [0, None], [voted_for], values, combiner)

    match node.integer("aggregate_function", 1):
        case 0 | 1 as function:
            scores = ops.divide(tally("add", 0, votes), 1 if function else len(roots))
        case 2 | 3 as function:
            # Any one vote is a fair start, and leaves 0 where there is none.
            extreme: Combiner = "minimum" if function == 2 else "maximum"
            scores = scatter(tally(None, 0, votes), [0, None], [voted_for], votes, extreme)
        case function:
            raise ModelError(f"names the unknown aggregate function {function}")
    transform = node.integer("post_transform", 0)
    return ops.cast(_transformed(scores, dict(enumerate(_TRANSFORMS)).get(transform, str(transform))), x.dtype)


def _decisions(node: SourceNode) -> tuple[list[float], Array]:
    """The tables of `TreeTraversal`. A test for membership becomes a chain of tests for equality."""
    thresholds, modes = node.array("nodes_splits").ravel().tolist(), node.array("nodes_modes").ravel().tolist()
    names = ("featureids", "falsenodeids", "falseleafs", "truenodeids", "trueleafs")
    columns = [node.integers(f"nodes_{name}") for name in names]
    columns.append(node.integers("nodes_missing_value_tracks_true", [0] * len(modes)))
    if any(len(column) != len(modes) for column in (thresholds, *columns)) or not set(modes) <= set(range(len(_TESTS))):
        raise ModelError("needs a known mode, a split, a feature and two branches for each node")
    decisions = []
    rows = zip(modes, *columns, strict=True)
    for mode, feature, failed, fails_to_leaf, passed, passes_to_leaf, passes_missing in rows:
        branches = ((failed, fails_to_leaf), (passed, passes_to_leaf))
        if not all(0 <= index < (INT32.highest if is_leaf else len(modes)) for index, is_leaf in branches):
            raise ModelError("has a branch that leads nowhere")
        test = _TESTS[mode] | Comparison.MISSING if passes_missing else _TESTS[mode]
        decisions.append([feature, int(test), *(~index if is_leaf else index for index, is_leaf in branches)])

    members = iter(node.array("membership_values").ravel().tolist() if node.has("membership_values") else ())
    for index in (index for index, mode in enumerate(modes) if mode == len(_TESTS) - 1):
        passing, decisions[index][1] = int(Comparison.EQUAL), decisions[index][1] & Comparison.MISSING
        thresholds[index] = 0
        while not np.isnan(member := next(members, np.nan)):
            decisions.append([decisions[index][0], passing, *decisions[index][2:]])
            thresholds.append(member)
            decisions[index][2] = len(decisions) - 1
    try:
        TopologicalSorter({index: decision[2:] for index, decision in enumerate(decisions)}).prepare()
    except CycleError:
        raise ModelError("has a tree that leads back into itself") from None
    return thresholds, np.array(decisions, np.int64).reshape(-1, 4)


@converter("TfIdfVectorizer", limits=_NUMBERS_ONLY, ignorable=["weights"])
def count_ngrams(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "tokens", 1, 2)
    pool, columns = node.integers("pool_int64s"), node.integers("ngram_indexes")
    shortest, longest = node.integer("min_gram_length"), node.integer("max_gram_length")
    words = sorted(set(pool))
    prefixes, ends = _index_ngrams(pool, node.integers("ngram_counts"), columns, words)
    spare = max(columns, default=-1) + 1
    as_length(spare, "a number of columns")
    rows = ops.cast(x if x.rank == 2 else ops.unsqueeze(x, 0), INT64)
    tokens = lookup(np.array(words, np.int64), np.arange(len(words)), rows, len(words))

    # One more axis holds the distances between the tokens of an n-gram. What matches nothing goes to a spare column.
    length, counts = rows.shape[1], ops.full([rows.shape[0], spare + 1], 0, FLOAT32)
    distances = ops.add(ops.iota(sizes.clamp(node.integer("max_skip_count") + 1, 1, sizes.maximum(length, 1))), 1)
    tokens = ops.pad(tokens, [0, 0], [0, 1], len(words))
    keys, states = np.array(list(prefixes), np.int64), ops.scalar(0, INT64)
    for step in range(min(longest, len(node.integers("ngram_counts")))):
        starts = ops.unsqueeze(ops.iota(length), 1)
        positions = ops.minimum(ops.add(starts, ops.multiply(distances, step)), length) if step else starts
        wanted = ops.add(ops.multiply(states, len(words) + 1), ops.take(tokens, positions, 1))
        states = lookup(keys, np.array(list(prefixes.values()), np.int64), wanted, -1)
        if step + 1 >= shortest:
            found = lookup(np.array(list(ends), np.int64), np.array(list(ends.values()), np.int64), states, spare)
            counts = scatter(counts, [0, None], [found], ops.full(found.shape, 1, FLOAT32), "add")
    counts = ops.narrow(counts, 1, 0, spare)

    mode = node.choice("mode", ("TF", "IDF", "TFIDF"))
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    if mode != "TF" and (weights := node.numbers("weights", [])):
        counts = ops.multiply(counts, ops.with_shape(ops.constant(weights, FLOAT32), [spare]))
    return counts if x.rank == 2 else ops.squeeze(counts, 0)


def _index_ngrams(
    pool: list[int], starts: list[int], columns: list[int], words: list[int]
) -> tuple[dict[int, int], dict[int, int]]:
    """A trie: the state that a state and a word lead to, from state 0; and the column of each n-gram's state."""
    numbers = {word: number for number, word in enumerate(words)}
    ngrams = [
        pool[first : first + length]
        for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1)
        for first in range(max(start, 0), min(end, len(pool)), length)
    ]
    if len(ngrams) != len(columns) or min(columns, default=0) < 0:
        raise ModelError(f"has {len(ngrams)} n-grams, but {len(columns)} columns for them, or a negative one")
    prefixes: dict[int, int] = {}
    ends = {}
    for ngram, column in zip(ngrams, columns, strict=True):
        state = 0
        for word in ngram:
            state = prefixes.setdefault(state * (len(words) + 1) + numbers[word], len(prefixes) + 1)
        ends[state] = column
    return prefixes, ends

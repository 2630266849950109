"""Linear models and support vector machines of `ai.onnx.ml`, and the labels and transforms of all its predictors.

The standard does not say what two classes with one score give. That follows ONNX Runtime, which converters write for.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT64, Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.strings import Text
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.operators.tabular import as_rows, ml_converter, one_column_of
from tensorkiln.graph import Tensor
from tensorkiln.ops.special.sort import arg_extreme
from tensorkiln.ops.special.svm import coupled_probabilities, radial_basis

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

#: What `SOFTMAX_ZERO` takes for zero, and how near to 0 and 1 a class's chance against another may come.
_TINY = 1e-7
#: The constant of Winitzki's approximate inverse of erf, by which ONNX's reference defines `PROBIT`.
_WINITZKI = 0.147
_MAX_PAIR_COEFFICIENTS = 1 << 27
#: A GEMM's vectors run along the scores, so a few long dot products are faster as reductions.
_FEW_SCORES, _MANY_FEATURES = 4, 256


def transform_of(node: SourceNode) -> str:
    return node.choice("post_transform", TRANSFORMS, "NONE")


def transformed(scores: Tensor, transform: str) -> Tensor:
    match transform:
        case "LOGISTIC":
            return ops.elementwise("sigmoid", scores)
        case "SOFTMAX":
            return ops.softmax(scores, 1)
        case "SOFTMAX_ZERO":
            is_zero = ops.less_equal(ops.elementwise("absolute", scores), _TINY)
            terms = ops.exp(ops.subtract(scores, ops.reduce("maximum", scores, [1])))
            terms = ops.select(is_zero, ops.multiply(terms, scores), terms)
            return ops.divide(terms, ops.reduce("add", terms, [1]))
        case "PROBIT":
            x = ops.subtract(ops.multiply(scores, 2), 1)
            logarithm = ops.log(ops.multiply(ops.subtract(1, x), ops.add(1, x)))
            middle = ops.add(ops.multiply(logarithm, 0.5), 2 / (math.pi * _WINITZKI))
            root = ops.sqrt(ops.subtract(ops.multiply(middle, middle), ops.divide(logarithm, _WINITZKI)))
            # The root less the middle, with no cancellation.
            difference = ops.divide(ops.divide(logarithm, -_WINITZKI), ops.add(root, middle))
            difference = ops.select(ops.less(middle, 0), ops.subtract(root, middle), difference)
            return ops.multiply(ops.elementwise("sign", x), ops.sqrt(ops.multiply(difference, 2)))
    return scores


def both_classes(score: Tensor, whole: int) -> Tensor:
    """`[rows, 2]` from the second class's score, and what the two add up to."""
    return ops.concat([ops.subtract(whole, score), score], 1)


def best_class(scores: Tensor) -> Tensor:
    return arg_extreme(scores, 1, is_largest=True)


def labelled(node: SourceNode, labels: Array, classes: Tensor) -> Tensor | Text:
    """From `[rows, 1]` of the classes' numbers."""
    classes = ops.squeeze(ops.cast(classes, INT64), 1)
    if labels.dtype.hasobject:
        return Text(classes, node.edges.constant(labels).pools)
    return classes if np.array_equal(labels, np.arange(len(labels))) else ops.take(ops.constant(labels), classes, 0)


def _matrix(node: SourceNode, name: str, rows: int, what: str) -> Array:
    numbers = node.float_array(name)
    if rows < 1 or not len(numbers) or len(numbers) % rows:
        raise ModelError(f"has {len(numbers):,} numbers in '{name}', which make no row for each of {rows:,} {what}")
    return numbers.reshape(rows, -1)


def _vector(node: SourceNode, name: str, length: int) -> Array:
    if len(numbers := node.float_array(name)) != length:
        raise ModelError(f"needs {length:,} numbers in '{name}', but has {len(numbers):,}")
    return numbers


def _features(x: Tensor, count: int) -> Tensor:
    rows = as_rows(x)
    ops.require_equal(rows.shape[1], count, "got {0} features, but takes {1}")
    return ops.cast(rows, FLOAT32)


def _linear(x: Tensor, weights: Array, intercepts: Array) -> Tensor:
    rows = _features(x, weights.shape[1])
    if len(weights) <= _FEW_SCORES and weights.shape[1] >= _MANY_FEATURES:
        products = ops.multiply(ops.unsqueeze(rows, 1), ops.constant(weights))
        return ops.add(ops.squeeze(ops.reduce("add", products, [2]), 2), ops.constant(intercepts))
    return ops.add(ops.matmul(rows, ops.constant(weights.T)), ops.constant(intercepts))


def _intercepts(node: SourceNode, count: int) -> Array:
    return _vector(node, "intercepts", count) if node.numbers("intercepts", []) else np.zeros(count, np.float32)


@ml_converter("LinearRegressor")
def linear_regressor(node: SourceNode, x: Tensor) -> Tensor:
    weights = _matrix(node, "coefficients", node.integer("targets", 1), "targets")
    return transformed(_linear(x, weights, _intercepts(node, len(weights))), transform_of(node))


@ml_converter("LinearClassifier", ignorable=["multi_class"])
def linear_classifier(node: SourceNode, x: Tensor) -> tuple[Tensor | Text, Tensor]:
    labels, transform = one_column_of(node, ints="classlabels_ints", strings="classlabels_strings"), transform_of(node)
    has_one_score = len(labels) == 2 and len(node.numbers("intercepts", [])) == 1
    weights = _matrix(node, "coefficients", 1 if has_one_score else len(labels), "classes")
    scores = _linear(x, weights, _intercepts(node, len(weights)))
    if not has_one_score:
        return labelled(node, labels, best_class(scores)), transformed(scores, transform)
    return labelled(node, labels, ops.less(0, scores)), transformed(
        both_classes(scores, transform == "NONE"), transform
    )


def _kernel_values(node: SourceNode, x: Tensor, count: int) -> Tensor:
    """`[rows, support vectors]`."""
    vectors = _matrix(node, "support_vectors", count, "support vectors")
    rows = _features(x, vectors.shape[1])
    gamma, offset, degree = _vector(node, "kernel_params", 3).tolist() if node.has("kernel_params") else (0, 0, 0)

    def products(scale: float, shift: float) -> Tensor:
        return ops.add(ops.multiply(ops.matmul(rows, ops.constant(vectors.T)), scale), shift)

    kernels: dict[str, Callable[[], Tensor]] = {
        "LINEAR": lambda: products(1, 0),
        "POLY": lambda: ops.elementwise("power", products(gamma, offset), degree),
        "RBF": lambda: radial_basis(rows, vectors, gamma),
        "SIGMOID": lambda: ops.elementwise("tanh", products(gamma, offset)),
    }
    return kernels[node.choice("kernel_type", kernels, "LINEAR")]()


_OF_SUPPORT_VECTORS = ["kernel_params", "kernel_type", "support_vectors", "prob_a", "prob_b"]


@ml_converter("SVMRegressor", ignorable=_OF_SUPPORT_VECTORS)
def svm_regressor(node: SourceNode, x: Tensor) -> Tensor:
    if count := node.integer("n_supports", 0):
        x = _kernel_values(node, x, count)
    weights = _vector(node, "coefficients", count)[None] if count else _matrix(node, "coefficients", 1, "targets")
    scores = _linear(x, weights, _vector(node, "rho", 1))
    if node.flag("one_class"):
        scores = ops.select(ops.less(0, scores), ops.scalar(1, FLOAT32), -1)
    return transformed(scores, transform_of(node))


@ml_converter("SVMClassifier", ignorable=_OF_SUPPORT_VECTORS)
def svm_classifier(node: SourceNode, x: Tensor) -> tuple[Tensor | Text, Tensor]:
    """One against one: each pair of classes has a score, which is above 0 where the first wins."""
    labels, transform = one_column_of(node, ints="classlabels_ints", strings="classlabels_strings"), transform_of(node)
    classes, counts = len(labels), node.integers("vectors_per_class", [])
    if not any(counts):
        scores = _linear(x, _matrix(node, "coefficients", classes, "classes"), _vector(node, "rho", 1))
        return labelled(node, labels, best_class(scores)), transformed(scores, transform)
    if len(counts) != classes or classes < 2 or min(counts) < 0:
        raise ModelError(f"needs a count of support vectors for each of two or more classes, but has {counts[:20]}")
    biases = _vector(node, "rho", classes * (classes - 1) // 2)
    scores = _linear(_kernel_values(node, x, sum(counts)), _pair_weights(node, counts), biases)

    def against_each(first_wins: Tensor) -> Tensor:
        """`[rows, classes, classes]`, with 0 on the diagonal."""
        pairs, order = np.zeros((classes, classes), np.int32), np.subtract.outer(range(classes), range(classes))
        pairs[np.triu_indices(classes, 1)] = np.arange(len(biases))
        wins = ops.take(first_wins, ops.constant(pairs + pairs.T), 1)
        return ops.select(ops.constant(order < 0), wins, ops.select(ops.constant(order > 0), ops.subtract(1, wins), 0))

    votes = ops.reduce("add", against_each(ops.cast(ops.less(0, scores), FLOAT32)), [2])
    label = labelled(node, labels, best_class(ops.squeeze(votes, 2)))
    if node.numbers("prob_a", []):
        slopes, offsets = (ops.constant(-_vector(node, name, len(biases))) for name in ("prob_a", "prob_b"))
        chances = ops.elementwise("sigmoid", ops.add(ops.multiply(scores, slopes), offsets))
        scores = coupled_probabilities(against_each(ops.clip(chances, _TINY, 1 - _TINY)))
    elif classes == 2:
        scores = both_classes(scores, 0)
    return label, transformed(scores, transform)


def _pair_weights(node: SourceNode, counts: list[int]) -> Array:
    """`[pairs, support vectors]`, from LIBSVM's layout: a vector has a coefficient against each other class."""
    classes, total = len(counts), sum(counts)
    coefficients = _vector(node, "coefficients", (classes - 1) * total).reshape(-1, total)
    firsts, seconds = np.triu_indices(classes, 1)
    if len(firsts) * total > _MAX_PAIR_COEFFICIENTS:
        raise UnsupportedError(f"has {len(firsts):,} pairs of classes and {total:,} support vectors, which is too many")
    owners = np.repeat(np.arange(classes), counts)
    of_second = np.where(owners == seconds[:, None], coefficients[firsts], 0)
    return np.where(owners == firsts[:, None], coefficients[seconds - 1], of_second)

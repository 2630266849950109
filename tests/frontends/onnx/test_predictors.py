"""Linear models, support vector machines and distances, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.graph import Interpreter
from tests.frontends.onnx.classical import agreeing, assert_same, model_of, node
from tests.frontends.onnx.spelling import build, normal, peer

FEEDS = {"x": normal(21, 4)}
ONE_ROW = {"x": normal(1, 4)}


def numbers(*shape):
    return normal(*shape).ravel().tolist()


def predictor(op_type, feeds=FEEDS, **attributes):
    outputs = "label y" if op_type.endswith("Classifier") else "y"
    return model_of([node(f"ml.{op_type}", "x", outputs, **attributes)], feeds, outputs)


def svc(counts, **changes):
    classes, total = len(counts), sum(counts)
    attributes = {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": counts,
        "support_vectors": numbers(total, 4),
        "coefficients": numbers(classes - 1, total),
        "rho": numbers(classes * (classes - 1) // 2),
        "kernel_type": "RBF",
        "kernel_params": [0.3, 0.5, 3],
    }
    return predictor("SVMClassifier", **attributes | changes)


@pytest.mark.parametrize(("scores", "labels", "transform"), [(3, 3, "SOFTMAX"), (2, 2, "LOGISTIC"), (1, 2, "NONE")])
def test_linear_classifiers(scores, labels, transform):
    attributes = {"coefficients": numbers(scores, 4), "intercepts": numbers(scores), "post_transform": transform}
    agreeing(predictor("LinearClassifier", classlabels_strings=list("abc"[:labels]), **attributes), FEEDS, ONE_ROW)


def test_few_scores_of_many_features():
    feeds = {"x": normal(5, 301)}
    agreeing(predictor("LinearRegressor", feeds, targets=3, coefficients=numbers(3, 301), intercepts=numbers(3)), feeds)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_kernels(kernel):
    agreeing(svc([3, 1, 4, 2], kernel_type=kernel), FEEDS, ONE_ROW)


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("counts", [[3, 2], [3, 0, 4, 2, 1]])
def test_probabilities(counts):
    pairs = len(counts) * (len(counts) - 1) // 2
    model = svc(counts, prob_a=numbers(pairs, 1), prob_b=numbers(1, pairs))
    assert agreeing(model, FEEDS, ONE_ROW)(normal(0, 4))[1].shape == (0, len(counts))
    assert_same([*Interpreter().run_network(read(model).network, FEEDS).values()], peer(model, FEEDS))


def test_two_classes_and_no_support_vectors():
    agreeing(svc([2, 3]), FEEDS)
    linear = {"rho": [0.5], "kernel_params": [0.0] * 3}
    agreeing(predictor("SVMClassifier", classlabels_ints=[4, 5, 6], coefficients=numbers(3, 4), **linear), FEEDS)
    agreeing(predictor("SVMRegressor", coefficients=numbers(4), n_supports=0, one_class=1, **linear), FEEDS)


@pytest.mark.parametrize("spread", [1, 300])
def test_a_radial_basis_is_accurate_far_from_the_origin_and_at_infinity(spread):
    vectors = normal(9, 4) * spread + 1000
    x = np.concatenate([vectors + normal(9, 4) / 3, np.float32([[np.inf, 0, 0, 0], [np.nan, 0, 0, 0]])])
    attributes = {"support_vectors": vectors.ravel().tolist(), "coefficients": numbers(9), "kernel_params": [0.5, 0, 0]}
    agreeing(predictor("SVMRegressor", n_supports=9, rho=[0.5], kernel_type="RBF", **attributes), {"x": x})


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances(metric, dtype):
    feeds = {"x": normal(5, 19).astype(dtype)}
    agreeing(model_of([node("ms.CDist", "x w", "y", metric=metric)], feeds, "y", w=normal(37, 19).astype(dtype)), feeds)


DAMAGED = {
    "7 numbers in 'coefficients', which make no row for each of 3 classes": lambda: predictor(
        "LinearClassifier", classlabels_ints=[1, 2, 3], coefficients=numbers(7)
    ),
    "needs exactly one of the attributes 'classlabels_ints'": lambda: predictor("LinearClassifier", coefficients=[1.0]),
    "needs 2 numbers in 'intercepts'": lambda: predictor(
        "LinearRegressor", targets=2, coefficients=numbers(8), intercepts=numbers(3)
    ),
    "got 4 features, but takes 3": lambda: predictor("LinearRegressor", coefficients=numbers(3)),
    "needs 3 numbers in 'rho'": lambda: svc([1, 1, 1], rho=[1.0]),
    "needs 1 numbers in 'prob_a'": lambda: svc([1, 1], prob_a=[1.0, 2], prob_b=[1.0]),
    "a count of support vectors for each": lambda: svc([1, 1], vectors_per_class=[3, -1]),
    "no row for each of 1,099,511,627,777 support vectors": lambda: svc([1, 1], vectors_per_class=[1, 1 << 40]),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_predictors(message):
    with pytest.raises(kiln.ModelError, match=f"^Node '.*{message}"):
        build(DAMAGED[message]())

from functools import partial

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from tensorkiln import InputError, ModelError
from tests.ops.single_node import Fed, Single, floats, integers, normal, random

classical = partial(Single, domain="ai.onnx.ml", opset=5)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Scaler", {"offset": [1.0, 2, 3], "scale": [4.0, 5, 6]}),
        ("Normalizer", {"norm": "MAX"}),
        ("Normalizer", {"norm": "L1"}),
        ("Normalizer", {"norm": "L2"}),
        ("Imputer", {"imputed_value_floats": [7.0, 8, 9]}),
        ("LinearRegressor", {"coefficients": [1.0, 2, 3, 4, 5, 6], "intercepts": [1.0, -1], "targets": 2}),
    ],
)
def test_features(op_type, attributes):
    classical(op_type, Fed(floats([1, -2, 3], [0, 0, 0], [5, 0, -1])), **attributes).check()


def test_labels():
    keys = random.permutation(3000)[:1000].tolist()
    classical(
        "LabelEncoder", Fed(integers(-9, 3009, 7, 90)), keys_int64s=keys, values_floats=normal(1000).tolist()
    ).check()
    encode = classical("LabelEncoder", Fed(floats(np.nan, 1, 2)), keys_floats=[1, np.nan, 1], values_int64s=[4, 5, 6])
    encode.check(expected=[np.array([5, 6, -1])])


def forest(x, **changes):
    """Three full trees of seven forks."""
    places = np.arange(21)
    are_last = places % 7 >= 3
    first = np.where(are_last, places // 7 * 8 + (places % 7 - 3) * 2, places + places % 7 + 1)
    attributes = {
        "tree_roots": [0, 7, 14],
        "nodes_modes": from_array((places % 6).astype(np.uint8)),
        "nodes_splits": from_array(integers(-1, 2, 21, dtype=np.float32)),
        "nodes_featureids": (places % 4).tolist(),
        "nodes_missing_value_tracks_true": (places % 2).tolist(),
        "nodes_truenodeids": first.tolist(),
        "nodes_falsenodeids": (first + 1).tolist(),
        "nodes_trueleafs": are_last.astype(int).tolist(),
        "nodes_falseleafs": are_last.astype(int).tolist(),
        "leaf_targetids": integers(0, 2, 24).tolist(),
        "leaf_weights": from_array(normal(24)),
        "n_targets": 2,
    }
    return classical("TreeEnsemble", Fed(x), **attributes | changes)


@pytest.mark.parametrize("function", range(4))
def test_trees(function):
    x = random.choice(floats(-1, 0, 1, np.nan), (50, 4))
    trees = forest(x, aggregate_function=function).check()
    with pytest.raises(InputError, match="reads feature 3"):
        trees(x[:, :3])


def test_scores_become_probabilities():
    x, leaves = normal(5, 4), {"leaf_targetids": [0, 1] * 12, "leaf_weights": from_array(normal(24))}
    splits = from_array(normal(21))
    (scores,) = forest(x, nodes_splits=splits, **leaves).by_onnxruntime()
    expected = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    forest(x, nodes_splits=splits, post_transform=1, **leaves).check(expected=[expected])


def test_a_tree_with_a_cycle_is_refused():
    with pytest.raises(ModelError, match="back into itself"):
        forest(normal(1, 4), nodes_truenodeids=[0] * 21)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams(mode):
    attributes = {
        "pool_int64s": [1, 3, 1, 2, 2, 1, 3, 3, 1, 2, 3],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": list(range(6)),
        "weights": normal(6).tolist(),
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    Single("TfIdfVectorizer", Fed(integers(0, 5, 3, 60)), mode=mode, **attributes, **lengths).check()

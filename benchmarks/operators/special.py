"""Signal processing, detection, random numbers and tabular models."""

import sys
from typing import Any

import numpy as np
from onnx import numpy_helper

from benchmarks.operators.form import Form, drawn, integers, normal, uniform, weight

#: Two generators agree in nothing but their shapes.
_ANY_VALUES = sys.float_info.max
_WORDS = range(10000)
_COUNTING = {"mode": "TF", "max_skip_count": 0, "min_gram_length": 1}
_BOXES = drawn("1 3000? 4", lambda generator, shape: np.sort(generator.uniform(0, 640, shape)))


def _forest(trees: int, depth: int, features: int) -> dict[str, Any]:
    """The attributes of complete trees, each of which is numbered like a heap."""
    generator, inner = np.random.default_rng(0), 2**depth - 1
    tree, node = np.divmod(np.arange(trees * inner), inner)
    attributes: dict[str, Any] = {"tree_roots": range(0, trees * inner, inner), "n_targets": 1}
    for side, child in ("true", 2 * node + 1), ("false", 2 * node + 2):
        is_leaf = child >= inner
        numbers = np.where(is_leaf, tree * (inner + 1) + child - inner, tree * inner + child)
        attributes |= {f"nodes_{side}nodeids": numbers.tolist(), f"nodes_{side}leafs": is_leaf.astype(int).tolist()}
    return attributes | {
        "nodes_featureids": generator.integers(0, features, len(node)).tolist(),
        "nodes_splits": numpy_helper.from_array(generator.standard_normal(len(node), np.float32)),
        "nodes_modes": numpy_helper.from_array(np.zeros(len(node), np.uint8)),
        "leaf_targetids": [0] * (trees << depth),
        "leaf_weights": numpy_helper.from_array(generator.standard_normal(trees << depth, np.float32)),
    }


SIGNALS = (
    Form("DFT", normal("1? 65536? 2")),
    Form("DFT", normal("1 65536 2")),
    Form("DFT", normal("200? 1024 1"), onesided=1),
    Form("DFT", normal("16 1000 2"), inverse=1, tolerance=1e-3),
    Form("DFT", normal("1000? 64? 2")),
    Form("STFT", normal("1? 16000? 1"), 160, weight("400"), tolerance=1e-3),
    Form("STFT", normal("1 88200 1"), 512, weight("2048")),
    Form("HannWindow", integers("", 4097, low=4096)),
)

DETECTION = (
    Form("NonMaxSuppression", _BOXES, uniform("1 1 3000?", 0, 1), [300], [0.5], [0.05]),
    Form("NonMaxSuppression", _BOXES, uniform("1 80 3000?", 0, 1), [100], [0.5], [0.99]),
)

RANDOM = (
    Form("RandomUniformLike", normal("512 512"), tolerance=_ANY_VALUES),
    Form("RandomNormalLike", normal("1? 192 500?"), tolerance=_ANY_VALUES),
    Form("Bernoulli", uniform("512? 512?"), tolerance=_ANY_VALUES),
    Form("Multinomial", normal("1 50000"), sample_size=1000, tolerance=_ANY_VALUES),
    Form("Multinomial", normal("8? 32000"), tolerance=_ANY_VALUES),
    Form("Range", 0, integers("", 100001, low=100000), 1),
    Form("ConstantOfShape", integers("2", 1001, low=1000)),
)

TABULAR = (
    Form("ml.LabelEncoder", integers("20000", 140000), keys_int64s=range(0, 140000, 7), values_int64s=range(20000)),
    Form("ml.LabelEncoder", integers("50000?", 12), keys_int64s=range(10), values_floats=[*map(float, range(10))]),
    Form("ml.ArrayFeatureExtractor", normal("10000? 50"), [3, 7, 8, 20, 41]),
    Form("ml.Binarizer", normal("10000? 50"), threshold=0.5),
    Form("ml.Imputer", normal("10000? 30"), imputed_value_floats=[0.5] * 30, replaced_value_float=np.nan),
    Form("ml.Scaler", normal("10000? 13"), offset=[0.5] * 13, scale=[2.0] * 13),
    Form("ml.Normalizer", normal("10000? 20"), norm="L2"),
    Form("ml.LinearRegressor", normal("10000? 30"), coefficients=[0.5] * 30, intercepts=[1.0]),
    Form("ml.TreeEnsemble", normal("1000? 30"), **_forest(100, 6, 30)),
    Form("ml.TreeEnsemble", normal("1? 30"), **_forest(200, 6, 30)),
    Form(
        "TfIdfVectorizer",
        integers("10000", 10000),
        max_gram_length=1,
        ngram_counts=[0],
        ngram_indexes=_WORDS,
        pool_int64s=_WORDS,
        **_COUNTING,
    ),
    Form(
        "TfIdfVectorizer",
        integers("32? 200?", 100),
        max_gram_length=2,
        ngram_counts=[0, 100],
        ngram_indexes=range(600),
        pool_int64s=[*range(100), *(word for pair in range(500) for word in divmod(17 * pair, 100))],
        **_COUNTING,
    ),
)

FORMS = (*SIGNALS, *DETECTION, *RANDOM, *TABULAR)

"""A small model of each kind, with inputs and the results that NumPy gives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tensorkiln as kiln
from tests.frontends.onnx.spelling import normal, parse

WEIGHTS = normal(64, 64)
X = normal(5, 64)
#: Twice through the weights, it overflows fp16.
LOUD = X * 4000

_DENSE = "(float[n, 64] x) => (float[n, 64] y) { inner = MatMul(x, w)  y = MatMul(inner, w) }"
_SUMMING = "(float[n, 64] x, int64[1] axes) => (float[?] y) { p = MatMul(x, w)  y = ReduceSum<keepdims = 0>(p, axes) }"
_JOINING = "(seq(float[n, 64]) xs) => (float[?, 64] y) { x = ConcatFromSequence<axis = 0>(xs)  y = MatMul(x, w) }"
_OVERRIDABLE = "(float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { y = MatMul(x, w) }"


@dataclass
class Case:
    model: Any
    feeds: dict
    expected: np.ndarray
    tolerance: float = 1e-5

    def check(self, model=None):
        (result,) = (model or self.model).run(self.feeds).values()
        assert_close(result, self.expected, self.tolerance)
        return result


def assert_close(result, expected, tolerance=1e-5):
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def dense(x):
    return x.astype(float) @ WEIGHTS @ WEIGHTS


def written(folder: Path, graph=_DENSE, *, is_external=False, weights=WEIGHTS):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "data" / "weights.bin").unlink(missing_ok=True)
    path = folder / "model.onnx"
    onnx.save(parse(graph, w=weights), path, save_as_external_data=is_external, location="data/weights.bin")
    return path


def loaded(folder):
    kiln.compile(written(folder)).save(folder / "model.kiln")
    return kiln.load(folder / "model.kiln")


def summing(folder, **how):
    feeds = {"x": X, "axes": np.array([1])}
    return Case(kiln.compile(written(folder, _SUMMING, **how)), feeds, (X @ WEIGHTS).sum(1))


def overflowing(folder, **how):
    return Case(kiln.compile(written(folder, **how), precision="fp16"), {"x": LOUD}, dense(LOUD), 2e-3)


KINDS = {
    "file": lambda folder: Case(kiln.compile(written(folder)), {"x": X}, dense(X)),
    "bytes": lambda folder: Case(kiln.compile(written(folder).read_bytes()), {"x": X}, dense(X)),
    "uncached": lambda folder: Case(kiln.compile(written(folder), cache=False), {"x": X}, dense(X)),
    "loaded": lambda folder: Case(loaded(folder), {"x": X}, dense(X)),
    "specialising": summing,
    "specialising, external": lambda folder: summing(folder, is_external=True),
    "container": lambda folder: Case(kiln.compile(written(folder, _JOINING)), {"xs": [X[:2], X[2:]]}, X @ WEIGHTS),
    "overridden": lambda folder: Case(
        kiln.compile(written(folder, _OVERRIDABLE)), {"x": X, "w": 2 * WEIGHTS}, 2 * X @ WEIGHTS
    ),
    "fp16": overflowing,
    "fp16, external": lambda folder: overflowing(folder, is_external=True),
}

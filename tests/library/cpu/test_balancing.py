"""Winograd's inner product in fp32 is about as accurate as a plain one, whatever the sizes of rows and weights."""

from dataclasses import replace

import numpy as np
import pytest

from tensorkiln import ops, targets
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.graph import Graph, building
from tensorkiln.library.cpu.gemm.balancing import balance
from tensorkiln.library.cpu.gemm.microkernels import selection, x86
from tensorkiln.ops import Window
from tests.library.networks import Compiled, random

DEPTH, COLUMNS = 1030, 200


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    """The microkernel is plain arithmetic, so only its speed needs a particular CPU."""
    host = targets.host()
    monkeypatch.setattr(selection, "MICROKERNELS", ((host.features[0][1:], x86.WINOGRAD_FMA),))
    monkeypatch.setattr(targets, "host", lambda: replace(host, has_spare_adders=True))


def is_balanced(weights):
    with building(Graph()):
        return balance(ops.constant(weights)) is not None


def product(weights, threads=None):
    compiled = Compiled(lambda x: ops.matmul(x, ops.constant(weights)), ("rows", len(weights)), threads=threads)
    assert len(compiled.program.weights) > 1, "it has no compensation"
    return compiled.model


def assert_accurate(result, x, weights, tolerance=2e-6):
    """Each row and each column by its own size."""
    expected = x.astype(float) @ weights.astype(float)
    sizes = np.sqrt(np.square(weights.astype(float)).sum(0))
    for row, wanted in zip(result / sizes, expected / sizes, strict=True):
        assert relative_error(row, wanted) < tolerance


def test_rows_of_any_size_and_sign():
    weights = random(DEPTH, COLUMNS) / 50
    x = random(9, DEPTH) * np.float32([[1], [1e-9], [1e9], [1e-30], [1e37], [1], [1], [1], [1]])
    x[5], x[6], x[7, 500] = np.abs(x[5]), 1, 1e5
    x[8, 1:] = 0
    assert is_balanced(weights)
    assert_accurate(product(weights)(x), x, weights)


def test_two_outliers_in_one_pair():
    weights, x = random(DEPTH, COLUMNS), random(3, DEPTH)
    x[:, 1:3] = [[1e2], [1e4], [1e8]]
    assert_accurate(product(weights)(x), x, weights, 5e-6)


def test_channels_and_filters_of_any_size():
    """As with features that nobody has normalised, and with batch norms folded in."""
    units = np.float32(10.0 ** np.random.default_rng(0).uniform(-4, 4, DEPTH))
    weights = random(DEPTH, COLUMNS) / units[:, None] * np.float32(10.0 ** np.linspace(-6, 1, COLUMNS))
    x = random(5, DEPTH) * units
    assert is_balanced(weights)
    assert_accurate(product(weights)(x), x, weights)


def test_zeros_stay_exact():
    weights, x = random(DEPTH, COLUMNS), random(3, DEPTH)
    weights[:, 7], weights[11], x[1] = 0, 0, -0.0
    model = product(weights)
    plain = model(x)
    assert is_balanced(weights)
    assert not plain[:, 7].any()
    assert not plain[1].any()
    x[:, 11] = 1e30
    np.testing.assert_array_equal(model(x), plain)


def test_infinities_and_nan_are_those_of_a_plain_product():
    weights, x = random(DEPTH, COLUMNS), random(11, DEPTH)
    weights[:, 7], weights[11], weights[3, 5] = 0, 0, 0
    model, finite = product(weights), x.copy()
    x[0, 3], x[2, DEPTH - 1], x[4, 11], x[9, 8], x[10, :2] = np.inf, -np.inf, np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * weights).sum(1)
    spoiled = ~np.isfinite(expected)
    np.testing.assert_array_equal(model(x), np.where(spoiled, expected, model(finite)))


@pytest.mark.parametrize(
    "weights",
    [
        np.eye(512, dtype=np.float32)[::-1],
        np.triu(random(512, 512)),
        np.kron(np.eye(2, dtype=np.float32), random(256, 256)),
        random(512, 512) * (random(512, 512, seed=1) > 0),
        np.where(np.eye(512), np.inf, random(512, 512)).astype(np.float32),
        np.hstack([random(512, 509), np.eye(512, 3, dtype=np.float32)]),
        np.hstack([random(512, 511), np.triu(random(512, 512))[:, 300:301]]),
        np.full((512, 512), 1 / 512, np.float32),
        np.rint(1000 * random(512, 512)),
    ],
    ids=[
        "permutation",
        "triangle",
        "blocks",
        "pruned",
        "infinite",
        "a few selections",
        "one half-empty filter",
        "constant",
        "integers",
    ],
)
def test_a_structured_matrix_is_multiplied_plainly(weights):
    assert not is_balanced(weights)


def test_a_result_depends_on_neither_its_batch_nor_the_threads():
    weights, x = random(3100, COLUMNS), random(150, 3100)
    whole = product(weights, threads=5)(x)
    model = product(weights, threads=1)
    np.testing.assert_array_equal(model(x), whole)
    np.testing.assert_array_equal(model(x[3:4]), whole[3:4])


def test_a_grouped_convolution_with_padding():
    filters, windows = ops.constant, [Window(3, 2, 1, 1, 2), Window(2, 3, 1, 1, 0)]
    conv = Compiled(lambda x: ops.conv(x, filters(random(512, 50, 3, 2)), windows, 2), (2, 100, "h", 11))
    assert len(conv.program.weights) > 2
    conv.check(h=9, tolerance=2e-6)

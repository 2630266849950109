"""A result's error is bounded by the terms of its own sum, whatever lies next to them."""

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT16
from tensorkiln.graph import Interpreter
from tensorkiln.ops import Window
from tensorkiln.ops.grad.conv import conv_input_gradient, conv_weight_gradient
from tensorkiln.ops.nn.conv_transpose import conv_transpose, transposed_length
from tests.library.cpu.winograd_cases import CASES, compiled_case
from tests.library.networks import Compiled, network_of, random

SAME = [Window(3, before=1, after=1)] * 2
OUTLIERS = [-9999, 1e9, 3e37, np.inf, -np.inf, np.nan]


def assert_bounded(compiled, x, other, *, is_filter=True, tolerance=1e-5):
    """Each error is small beside the sum of its own terms' magnitudes, so a sum of zeros is exactly zero.

    The magnitude of each of a filter's taps is taken to be the largest.
    """

    def exactly(*arrays):
        return Interpreter(in_fp64=True).run_network(compiled.reference, {"x0": arrays[0], "x1": arrays[1]})["y0"]

    result = compiled.model(x, other).astype(float)
    with np.errstate(all="ignore"):
        expected = exactly(x, other)
        scale = exactly(abs(x), np.full_like(other, abs(other).max()) if is_filter else abs(other))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~is_finite], expected[~is_finite])
    errors = np.abs(result[is_finite] - expected[is_finite])
    assert np.max(errors / (scale[is_finite] + 1e-300), initial=0) <= tolerance


def with_outliers(x, value, places=((0, 0), (5, 6), (8, 3), (-1, -2))):
    spoilt = x.copy()
    for channel, place in enumerate(places):
        spoilt[-1, channel % x.shape[1], *place] = value
    return spoilt


def masked(x):
    """Zeros around a rectangle and around one lone element."""
    kept = np.zeros_like(x)
    kept[:, :, 3:10, 2:8], kept[:, 1, 12, 9] = x[:, :, 3:10, 2:8], 1
    return kept


def hard_cases(x):
    yield from (with_outliers(x, value) for value in OUTLIERS)
    yield from (masked(x), masked(x) * np.float32(1e-30), x * np.float32(2e36), np.zeros_like(x))
    yield x * np.logspace(-15, 15, x.shape[-1], dtype=np.float32)


@pytest.mark.parametrize("is_constant", [True, False])
def test_winograd(target, is_constant):
    x, weights = random(2, 37, 18, 23), random(70, 37, 3, 3) / 8
    types = ("n", 37, "h", "w"), weights.shape
    compiled = Compiled(
        lambda x, w: ops.conv(x, ops.constant(weights) if is_constant else w, SAME), *types, target=target
    )
    compiled.reference = network_of(lambda x, w: ops.conv(x, w, SAME), *types)
    assert "winograd conv" in compiled.kinds
    for case in hard_cases(x):
        assert_bounded(compiled, case, weights)


@pytest.mark.parametrize("name", CASES)
def test_each_winograd_algorithm(name, monkeypatch):
    compiled, x, weights = compiled_case(name, monkeypatch)
    image = x.reshape(*x.shape[:2], -1, x.shape[-1]) if x.ndim > 3 else x.reshape(*x.shape[:2], 13, -1)
    for case in hard_cases(image):
        assert_bounded(compiled, case.reshape(x.shape), weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT16, 1e-3), (BFLOAT16, 8e-3)])
def test_winograd_of_narrow_floats(dtype, tolerance):
    x, weights = random(1, 64, 30, 32), (random(64, 64, 3, 3) / 8).astype(dtype.numpy)
    compiled = Compiled(lambda x, w: ops.conv(x, w, SAME), (dtype, x.shape), (dtype, weights.shape))
    assert "winograd conv" in compiled.kinds
    for case in masked(x), *(with_outliers(x, value) for value in (6e4, np.inf, np.nan)):
        assert_bounded(compiled, case.astype(dtype.numpy), weights, tolerance=tolerance)


def test_winograd_data_gradient():
    gradient, weights = random(2, 64, 22, 23), random(64, 48, 3, 3) / 8
    compiled = Compiled(lambda y, w: conv_input_gradient(y, w, SAME, 1, y.shape[2:]), gradient.shape, weights.shape)
    assert "winograd conv" in compiled.kinds
    for case in hard_cases(gradient):
        assert_bounded(compiled, case, weights)


def test_winograd_weight_gradient(target):
    x, gradient = (np.maximum(random(1, channels, 43, 39), 0) / 64 for channels in (70, 72))
    types = (("n", *each.shape[1:]) for each in (x, gradient))
    compiled = Compiled(lambda x, y: conv_weight_gradient(x, y, SAME), *types, target=target)
    assert "winograd weight gradient" in compiled.kinds
    for value in OUTLIERS:
        assert_bounded(compiled, with_outliers(x, value), gradient, is_filter=False)
        assert_bounded(compiled, x, with_outliers(gradient, value), is_filter=False)
    # A loss that leaves out a region of no data, and one that only one column of taps links to any data.
    hole, left, right = np.zeros((43, 39), bool), np.arange(39) < 9, np.arange(39) >= 9
    hole[4:15, 4:15] = True
    x[..., 5:14, 5:14] = 1e9
    assert_bounded(compiled, x, gradient * ~hole, is_filter=False)
    assert_bounded(compiled, x * left, gradient * right, is_filter=False)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, weights: ops.conv(x, weights, SAME), [(3, 64, 29, 30), (130, 64, 3, 3)]),
        (lambda x, gradient: conv_weight_gradient(x, gradient, SAME), [(7, 32, 29, 30), (7, 64, 29, 30)]),
    ],
)
def test_the_direct_path_does_not_depend_on_the_threads(function, shapes):
    arrays = with_outliers(random(*shapes[0]), 1e9), random(*shapes[1])
    alone, together = (Compiled(function, *shapes, threads=threads).model(*arrays) for threads in (1, 3))
    np.testing.assert_array_equal(alone, together)


def scattered(x, weights, window):
    """A transposed convolution along one axis, tap by tap."""
    places, margin = x.shape[-1], 8
    result = np.zeros((len(x), weights.shape[1], places * window.stride + window.span + 2 * margin))
    for tap in range(window.size):
        seen = result[..., margin + tap * window.dilation :: window.stride][..., :places]
        seen += np.einsum("ncp,cf->nfp", x, weights[..., tap])
    return result[..., margin + window.before :][..., : transposed_length(window, places)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    "window", [Window(3, 2, 1, 1, 0), Window(2, 3, 1, 0, -2), Window(5, 4, 2, 3, 1), Window(4, 2, 3, -1, 2)], ids=str
)
def test_a_transposed_convolution_spreads_an_infinity_over_its_own_taps_alone(window, is_dynamic):
    x, weights, bias = random(2, 3, 9), random(3, 4, window.size), random(4)
    x[0, 1, 4] = np.inf

    def spread(x, weights):
        size = weights.shape[2]
        return conv_transpose(
            x, weights, [window._replace(size=size, before=size + window.before - window.size)], 1, ops.constant(bias)
        )

    compiled = Compiled(spread, (2, 3, "places"), (3, 4, "taps") if is_dynamic else weights.shape)
    np.testing.assert_allclose(compiled.model(x, weights), scattered(x, weights, window) + bias[:, None], atol=1e-5)

import dataclasses

import numpy as np
import pytest

from tensorkiln import ops, targets
from tensorkiln.library.cpu.conv.toom_cook import for_doubled_input, toom_cook
from tensorkiln.library.cpu.conv.winograd_cost import gain
from tensorkiln.ops import Window
from tensorkiln.ops.nn.activations import leaky_relu
from tensorkiln.ops.nn.resize import CoordinateMap, ResizeNearest
from tests.library.cpu.winograd_cases import CASES, HALVING, SAME, compiled_case
from tests.library.networks import Compiled, random


def filtered(algorithm, patch, taps):
    return algorithm.outputs @ ((algorithm.filters @ taps) * (algorithm.inputs @ patch))


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_every_algorithm_is_a_correlation(stride):
    for tile, count in np.ndindex(8, 8):
        algorithm = toom_cook(tile + 1, count + 1, stride)
        patch, taps = random(algorithm.patch, dtype=float), random(count + 1, dtype=float, seed=1)
        np.testing.assert_allclose(filtered(algorithm, patch, taps), np.correlate(patch, taps)[::stride], atol=1e-9)


def test_a_doubled_input_saves_a_point():
    algorithm, patch, taps = for_doubled_input(toom_cook(6, 3), 1), np.repeat(random(5), 2)[1:9], random(3)
    assert algorithm.points == 7
    np.testing.assert_allclose(filtered(algorithm, patch, taps), np.correlate(patch, taps), atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_each_algorithm_at_every_size(target, name, monkeypatch):
    if name in ("6x6", "4x7") and not target.has_fma:
        pytest.skip("such tiles are never chosen without fused multiply-adds")
    compiled, x, weights = compiled_case(name, monkeypatch, target=target)
    least = [max(window.span - window.before - window.after, 1) for window in CASES[name].windows]
    for batch, extra in (0, 2), (1, 0), (1, 6), (2, 99 if x.ndim == 3 else 12):
        compiled.check(random(batch, x.shape[1], *(size + extra for size in least)), weights)


@pytest.mark.parametrize("name", ["5x5", "stride 2", "1-D, long and grouped"])
def test_results_do_not_depend_on_the_threads(name, monkeypatch):
    cases = [compiled_case(name, monkeypatch, threads=threads) for threads in (1, 2, 16)]
    alone, *others = (compiled.model(x, weights) for compiled, x, weights in cases)
    for together in others:
        np.testing.assert_array_equal(alone, together)


@pytest.mark.parametrize(
    ("weights", "windows", "groups", "shape"),
    [
        ((64, 64, 3, 3), [HALVING] * 2, 1, (64, 56, 56)),
        ((256, 256, 3, 3), [SAME] * 2, 1, (256, 14, 14)),
        ((128, 128, 3, 3), [SAME] * 2, 1, (128, 7, 7)),
        ((64, 3, 7, 7), [Window(7, 2, 1, 3, 3)] * 2, 1, (3, 56, 60)),
        ((32, 32, 7), [Window(7, 1, 3, 9, 9)], 1, (32, 999)),
        ((96, 48, 64), [Window(64, 1, 1, 32, 32)], 2, (96, 150)),
    ],
)
def test_the_cost_model_s_own_choices(weights, windows, groups, shape):
    def layer(x):
        return ops.conv(x, ops.constant(random(*weights)), windows, groups)

    compiled = Compiled(layer, (1, *shape), target=dataclasses.replace(targets.host(), has_spare_adders=False))
    compiled.check()
    assert "winograd conv" in compiled.kinds


@pytest.mark.parametrize(("factor", "before"), [(2, 1), (2, 2), (2, 0), (3, 1), (4, 1)])
def test_only_the_points_that_upsampling_clears_are_left_out(factor, before):
    def layer(x):
        for axis in 2, 3:
            x = ops.apply(ResizeNearest(axis, CoordinateMap(factor * x.shape[axis], 1, 0, factor)), x)
        return ops.conv(x, ops.constant(random(48, 40, 3, 3)), [Window(3, 1, 1, before, 1)] * 2)

    Compiled(layer, (1, 40, "h", "w")).check(h=7, w=10)


def test_a_residual_block_applies_its_leaky_relu_as_it_loads(target):
    def blocks(x):
        x = ops.move_axis(x, 2, 1)
        for dilation in 1, 3:
            window = Window(5, 1, dilation, 2 * dilation, 2 * dilation)
            x = ops.add(x, ops.conv(leaky_relu(x, 0.1), ops.constant(random(40, 40, 5) / 16), [window]))
        return ops.move_axis(x, 1, 2)

    compiled, x = Compiled(blocks, (2, "length", 40), target=target), random(2, 300, 40)
    assert compiled.kinds == ["winograd conv"] * 2
    compiled.check(x)
    # These tiles are convolved directly.
    x[0, 100:140] *= 1e-6
    x[1, 7, 3] = np.nan
    compiled.check(x)


def test_the_gain_is_1_where_no_algorithm_pays():
    assert gain((1, 128, 96, 96), (128, 128, 3, 3), [SAME] * 2) > 3
    assert gain((1, 128, 96, 96), (128, 128, 1, 1), [Window(1)] * 2) == 1
    assert gain((1, 128, 48, 48), (128, 128, 2, 2), [Window(2, 2)] * 2) == 1
    assert gain((1, 128, 96, 96), (128, 1, 3, 3), [SAME] * 2, 128) == 1

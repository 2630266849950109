import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.library.cpu.conv import winograd
from tensorkiln.ops import Window
from tests.library.networks import Compiled, random

SAME = Window(3, before=1, after=1)

CONVOLUTIONS = {
    "pointwise": (24, 40, 1, [Window(1), Window(1)]),
    "pointwise, strided": (16, 7, 1, [Window(1, 2), Window(1, 2)]),
    "padded": (17, 65, 1, [SAME, Window(4, before=1, after=2)]),
    "deep": (600, 20, 1, [SAME, Window(2)]),
    "few channels": (3, 32, 1, [Window(7, 2, 1, 3, 3), Window(7, 2, 1, 3, 2)]),
    "one channel": (1, 9, 1, [Window(10, 5, 1, 4, 4)]),
    "a stem": (3, 80, 1, [Window(3, 2, 1, 1, 1), Window(3, 2, 1, 0, 1)]),
    "a head": (37, 3, 1, [SAME, Window(3, 2, 2, 2, 1)]),
    "a head, 1-D": (32, 1, 1, [Window(7, 1, 1, 3, 3)]),
    "dilated": (5, 8, 1, [Window(3, 1, 2, 2, 2), Window(2, 2, 3, 0, 3)]),
    "grouped": (12, 30, 3, [SAME, SAME]),
    "groups of 2": (6, 6, 3, [SAME, SAME]),
    "groups of 4": (84, 84, 21, [SAME, Window(3, 2, 1, 1, 1)]),
    "groups of 8": (24, 24, 3, [Window(2, 1, 2, 2, 0)]),
    "a stencil": (1, 1, 1, [Window(5, 1, 1, 2, 2), Window(3, 1, 2, 3, 1)]),
    "a stencil, in groups": (4, 2, 2, [SAME, Window(3, 2, 1, 1, 0)]),
    "a multiplier": (4, 8, 4, [SAME]),
    "1-D": (32, 16, 1, [Window(5, 1, 3, 6, 6)]),
    "3-D": (16, 5, 1, [SAME, Window(2), SAME]),
    "depthwise": (37, 37, 37, [SAME, SAME]),
    "depthwise, strided": (16, 16, 16, [Window(5, 2, 1, 2, 2), Window(5, 2, 1, 1, 2)]),
    "depthwise, in blocks": (150, 150, 150, [Window(5, 1, 1, 2, 2), Window(5, 1, 1, 2, 2)]),
    "depthwise, 3-D": (80, 80, 80, [Window(2), Window(4, 1, 1, 2, 1), SAME]),
    "depthwise, 1-D": (8, 8, 8, [Window(15, 1, 2, 28, 0)]),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(target, case, monkeypatch):
    monkeypatch.setattr(winograd, "choose", lambda problem: None)
    channels, filters, groups, windows = CONVOLUTIONS[case]
    weights = random(filters, channels // groups, *(window.size for window in windows))
    bias = random(filters, *[1] * len(windows))
    space = ("d", "h", "w")[-len(windows) :]
    compiled = Compiled(
        lambda x: ops.add(ops.conv(x, ops.constant(weights), windows, groups), ops.constant(bias)),
        ("batch", channels, *space),
        target=target,
    )
    for batch, d, h, w in [(0, 2, 3, 4), (1, 1, 2, 2), (2, 3, 7, 5), (1, 2, 13, 41)]:
        compiled.check(batch=batch, d=d, h=h, w=w)
    assert ("depthwise conv" if case.startswith("depthwise") else "conv") in compiled.kinds


@pytest.mark.parametrize("width", [1, 7, 14, 33])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(72, 72, 72), (3, 24, 1), (24, 2, 1)])
def test_thin_layers_of_known_width(target, channels, filters, groups, width):
    weights, windows = random(filters, channels // groups, 5, 3), [Window(5, before=2, after=2), SAME]
    shape = 2, channels, 11, width
    Compiled(lambda x: ops.conv(x, ops.constant(weights), windows, groups), shape, target=target).check()


@pytest.mark.parametrize("width", [16, 83, 2200, "w"])
def test_a_stencil_along_long_lines(target, width):
    def filtered(x, weights):
        return ops.maximum(ops.conv(x, weights, [Window(9, before=4, after=4)]), 0)

    Compiled(filtered, (2, 2, width), (3, 2, 9), target=target).check(w=2125)


@pytest.mark.parametrize("group", [2, 4, 8])
def test_a_nan_stays_in_its_group(target, group):
    x, weights = random(1, 40, 5, 12), random(40, group, 3, 3)
    x[0, 9, 2, 3], x[0, 39, 0, 11] = np.nan, np.inf
    Compiled(lambda x, w: ops.conv(x, w, [SAME, SAME], 40 // group), x.shape, weights.shape, target=target).check(
        x, weights
    )


def test_a_stem_reads_its_image_in_place():
    weights = random(16, 3, 3, 3)
    compiled = Compiled(lambda x: ops.move_axis(ops.conv(x, ops.constant(weights), [SAME] * 2), 1, 3), (1, 3, "h", "w"))
    assert compiled.kinds == ["conv"]


@pytest.mark.parametrize("groups", [1, 6])
def test_filters_that_arrive_at_run_time(target, groups):
    types = (2, 6, 9, 11), (6, 6 // groups, 3, 3)
    Compiled(lambda x, weights: ops.conv(x, weights, [SAME, SAME], groups), *types, target=target).check()


@pytest.mark.parametrize("groups", [1, 16])
def test_padding_is_zeros_even_beside_infinity(target, groups):
    x, weights = random(1, 16, 6, 6), np.abs(random(16, 16 // groups, 5, 3))
    x[0, :, 0, 0], windows = np.inf, [Window(5, before=2, after=2), SAME]
    Compiled(lambda x: ops.conv(x, ops.constant(weights), windows, groups), x.shape, target=target).check(x)


@pytest.mark.parametrize("groups", [1, 16])
def test_an_empty_axis_with_padding(target, groups):
    weights, window = random(16, 16 // groups, 3), Window(3, before=2, after=2)
    Compiled(lambda x: ops.conv(x, ops.constant(weights), [window], groups), (1, 16, "w"), target=target).check(w=0)


@pytest.mark.parametrize("combiner", ["maximum", "add"])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_pooling(target, combiner, is_channels_last):
    def pooled(x):
        image = ops.move_axis(x, 3, 1) if is_channels_last else x
        return ops.pool(combiner, image, [Window(3, 2, 1, 1, 1), Window(2, 1, 2, 1, 0)])

    compiled = Compiled(pooled, (2, "h", "w", 19) if is_channels_last else (2, 19, "h", "w"), target=target)
    for h, w in [(1, 2), (8, 8), (7, 37)]:
        compiled.check(h=h, w=w)


@pytest.mark.parametrize(("channels", "filters", "is_constant"), [(33, 70, True), (150, 260, True), (64, 24, False)])
def test_winograd(target, channels, filters, is_constant):
    weights, windows = random(filters, channels, 3, 3), [SAME, Window(3, after=2)]
    compiled = Compiled(
        lambda x, live: ops.maximum(ops.conv(x, ops.constant(weights) if is_constant else live, windows), 0),
        ("batch", channels, "h", "w"),
        weights.shape,
        target=target,
    )
    for batch, h, w in [(0, 4, 4), (1, 1, 1), (2, 7, 9), (1, 29, 32)]:
        compiled.check(batch=batch, h=h, w=w)
    assert "winograd conv" in compiled.kinds


def test_a_map_too_small_for_winograd_is_convolved_directly():
    weights = random(256, 256, 3, 3)
    assert "conv" in Compiled(lambda x: ops.conv(x, ops.constant(weights), [SAME, SAME]), (1, 256, 2, 2)).kinds

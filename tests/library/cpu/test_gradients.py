"""The kernels of backward passes against their references, with sizes that vary and on any number of threads."""

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT64, INT64
from tensorkiln.ops import Window
from tensorkiln.ops.grad.barrier import barrier
from tensorkiln.ops.grad.conv import conv_input_gradient, conv_weight_gradient
from tensorkiln.ops.grad.cross_entropy import NllGradient, log_softmax_gradient
from tensorkiln.ops.grad.embedding import SegmentSum
from tensorkiln.ops.grad.normalization import layer_norm_gradients
from tensorkiln.ops.grad.pool import max_pool_indices, pool_gradient
from tensorkiln.ops.nn.moments import channel_moments, channel_weighted_sums
from tensorkiln.ops.nn.normalization import norm_statistics
from tests.library.networks import Compiled, random

SAME = [Window(3, before=1, after=1)] * 2


def weight_gradient(windows, groups=1):
    return lambda x, gradient: conv_weight_gradient(x, gradient, windows, groups)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "kind"),
    [
        (70, 72, 1, "winograd weight gradient"),
        (3, 20, 1, "conv weight gradient"),
        (9, 9, 9, "depthwise weight gradient"),
    ],
)
def test_weight_gradient_of_any_batch(target, channels, filters, groups, kind):
    compiled = Compiled(weight_gradient(SAME, groups), ("n", channels, 43, 39), ("n", filters, 43, 39), target=target)
    assert kind in compiled.kinds
    for count in 0, 1, 3:
        compiled.check(n=count)


def test_weight_gradient_of_any_image(target):
    windows = [Window(3, 2, 2, 1, 0), Window(2, 1, 1, 0, 3)]
    compiled = Compiled(weight_gradient(windows, 2), (2, 34, "h", "w"), (2, 6, "rows", "columns"), target=target)
    compiled.check(h=4, w=1, rows=1, columns=3)
    compiled.check(h=21, w=40, rows=9, columns=42)


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT16, 1e-3), (FLOAT64, 1e-12)])
def test_weight_gradient_of_other_floats(dtype, tolerance):
    Compiled(weight_gradient(SAME), (dtype, (3, 4, 30, 30)), (dtype, (3, 5, 30, 30))).check(tolerance=tolerance)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (weight_gradient(SAME), [(7, 32, 29, 30), (7, 64, 29, 30)]),
        (weight_gradient(SAME), [(7, 2, 29, 30), (7, 8, 29, 30)]),
        (weight_gradient(SAME, 8), [(7, 8, 29, 30), (7, 8, 29, 30)]),
        (lambda a, b: ops.matmul(ops.transpose(a, [1, 0]), b), [(5001, 13), (5001, 20)]),
    ],
)
def test_sums_in_parts_do_not_depend_on_the_threads(function, shapes):
    alone, together = (Compiled(function, *shapes, threads=threads) for threads in (1, 3))
    assert "split-K combine" in alone.kinds
    np.testing.assert_array_equal(alone.check(), together.check())


def test_transposed_left_operand_is_read_in_place(target):
    compiled = Compiled(lambda a, b: ops.matmul(ops.move_axis(a, 1, 2), b), (2, "k", "m"), (2, "k", 70), target=target)
    assert compiled.kinds == ["matmul"]
    for depth, rows in (0, 3), (1, 1), (300, 131), (5, 0):
        compiled.check(k=depth, m=rows)


def test_strided_input_gradient_multiplies_no_zeros():
    windows = [Window(3, 2, 1, 1, 1)] * 2
    compiled = Compiled(lambda y, w: conv_input_gradient(y, w, windows, 1, (8, 8)), (2, 16, 4, 4), (16, 5, 3, 3))
    compiled.check()
    flops = sum(step.flops for step in compiled.program.steps if getattr(step, "kind", "") == "conv")
    assert flops == 2 * (2 * 16 * 4 * 4) * (5 * 3 * 3)


@pytest.mark.parametrize("channels", [1, 33])
def test_pool_gradients_with_ties_and_special_values(target, channels):
    windows = [Window(3, 2, 1, 1, 1), Window(2, 1, 1, 0, 1)]

    def both(x):
        gradient, maxima = ops.pool("add", ops.cast(ops.less(x, 1), x.dtype), windows), max_pool_indices(x, windows)
        return maxima, *(pool_gradient(gradient, windows, x.shape[2:], each) for each in (maxima, None))

    x = np.round(random(2, channels, 9, 6))
    x[0, 0, :4], x[1, 0, 2:4, 1] = -np.inf, np.nan
    Compiled(both, (2, channels, "h", "w"), target=target).check(x)


def test_batch_statistics_far_from_zero(target):
    x, gradient = random(5, 20, 30, 31) + np.float32(1000), random(5, 20, 30, 31, seed=1)

    def statistics(x, gradient):
        return *channel_moments(x), *channel_weighted_sums(gradient, x, ops.full([20], 1000, x.dtype))

    Compiled(statistics, ("n", 20, "h", "w"), ("n", 20, "h", "w"), target=target).check(x, gradient, tolerance=1e-4)


@pytest.mark.parametrize("way", [lambda *x: ops.apply(SegmentSum(7), *x), SegmentSum(7).expand, SegmentSum(40).expand])
def test_sum_rows_skips_labels_out_of_range(target, way):
    compiled = Compiled(
        lambda x, labels: way(x, ops.with_shape(labels, x.shape[:1])), ("n", 19), (INT64, ("n",)), target=target
    )
    rows, labels = random(9, 19), np.array([3, -1, 3, 0, 7, 6, 1 << 40, 3, 0])
    (sums,) = compiled.check(rows, labels)
    np.testing.assert_array_equal(sums[3], rows[0] + rows[2] + rows[7])
    compiled.check(rows[:0], labels[:0])


def test_layer_norm_gradients_of_any_batch(target):
    def gradients(gradient, x, scale):
        return layer_norm_gradients(
            gradient, x, [1, 2], *norm_statistics(x, [1, 2], 1e-5, x.dtype, is_centered=True), scale
        )

    compiled = Compiled(gradients, ("n", 3, 19), ("n", 3, 19), (3, 19), target=target)
    assert "norm gradient" in compiled.kinds
    for rows in (0, 1, 70):
        compiled.check(random(rows, 3, 19), random(rows, 3, 19) + 5, random(3, 19), tolerance=1e-4)


def test_cross_entropy_gradient_is_one_dispatch(target):
    def gradient(labels, terms, log_probabilities):
        of_result = ops.apply(NllGradient(1, 37), labels, ops.with_shape(terms, labels.shape))
        return log_softmax_gradient(of_result, log_probabilities, 1)

    compiled = Compiled(gradient, (INT64, ("n", 1)), ("n", 1), ("n", 37), target=target)
    assert compiled.kinds == ["nllgradient"]
    compiled.check(np.array([[36], [0], [-100]]), random(3, 1), -np.abs(random(3, 37)))


def test_all_that_follows_from_a_barrier_is_one_dispatch(target):
    def results(x, other):
        behind = barrier(x)
        return [ops.add(behind, other), ops.multiply(ops.exp(behind), other)]

    compiled = Compiled(results, (37,), (37,), target=target)
    assert compiled.kinds == ["barrier"]
    compiled.check(random(37), random(37))

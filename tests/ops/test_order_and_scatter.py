import numpy as np
import pytest

from tensorkiln import InputError
from tests.ops.single_node import Fed, Single, floats, integers, normal, random, whole

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("axis", "last"), [(0, 0), (1, 0), (1, 1)])
def test_extremes_with_ties(op_type, axis, last):
    x = Fed(integers(0, 5, 37, 70, dtype=np.float32))
    find = Single(op_type, x, axis=axis, select_last_index=last).check()
    with pytest.raises(InputError, match="empty axis"):
        find(normal(0, 0))


def test_nan_is_the_extreme():
    for op_type in ("ArgMax", "ArgMin"):
        Single(op_type, Fed(floats(1, INF, NAN, -INF, NAN))).check(expected=[np.array([2])])


@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax(opset):
    Single("Hardmax", Fed(normal(3, 5, 7)), axis=1, opset=opset).check()


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("is_odd", [0, 1])
def test_running_sums(axis, is_odd):
    total = Single("CumSum", Fed(normal(3, 5, 37)), np.array(axis), exclusive=is_odd, reverse=is_odd).check()
    total.check(normal(2, 0, 3), expected=[normal(2, 0, 3)])


def test_running_sums_of_halves_are_kept_in_full_precision():
    (total,) = Single("CumSum", Fed(np.ones(4096, np.float16)), np.array(0))()
    assert total[-1] == 4096


def test_log_cumulative_sum_exp_at_the_infinities():
    x = floats([-INF, -INF, 1000, 1000, INF, INF, NAN, 0]).T
    expected = floats([-INF, -INF, 1000, 1000 + np.log(2), INF, INF, NAN, NAN]).T
    Single("LogCumSumExp", Fed(x), opset=29).check(expected=[expected], tolerance=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_is_stable(dtype, largest):
    x = integers(-40, 40, 300, 3, dtype=dtype)
    top = Single("TopK", Fed(x), whole([1]), outputs=2, axis=0, largest=largest)
    order = np.argsort(np.unique(x, return_inverse=True)[1] * (-1 if largest else 1), 0, kind="stable")
    for count in (0, 1, 7, 300):
        top.check(x, [count], expected=[np.take_along_axis(x, order[:count], 0), order[:count]])
    for count in (-1, 301):
        with pytest.raises(InputError, match=str(count)):
            top(x, [count])


def test_top_k_puts_nan_first_and_both_zeros_together():
    x = floats(-0.0, INF, -NAN, 0, -INF, NAN)
    order = np.array([2, 5, 1, 0, 3, 4])
    Single("TopK", Fed(x), np.array([6]), outputs=2).check(expected=[x[order], order])


def test_a_long_sort():
    x = normal(200_000)
    np.testing.assert_array_equal(Single("TopK", Fed(x), whole([len(x)]), outputs=2, largest=0)()[0], np.sort(x))


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [None, 1])
def test_unique(is_sorted, axis):
    attributes = {} if axis is None else {"axis": axis}
    unique = Single("Unique", Fed(integers(-1, 2, 3, 90)), outputs=4, sorted=is_sorted, **attributes).check()
    assert [result.size for result in unique(np.zeros((3, 0), int))] == [0] * 4


def test_all_nans_are_one_value():
    expected = [floats(-INF, 0, NAN), np.array([3, 1, 0]), np.array([2, 1, 2, 0, 1]), np.array([1, 2, 2])]
    Single("Unique", Fed(floats(NAN, 0, -NAN, -INF, -0.0)), outputs=4).check(expected=expected)


def test_non_zero_and_compress():
    non_zero = Single("NonZero", Fed(integers(0, 2, 3, 1, 41, dtype=np.float32))).check()
    non_zero.check(np.zeros((2, 3, 4), np.float32)).check(normal(2, 0, 4))
    compress = Single("Compress", Fed(normal(40, 19)), Fed(random.random(33) < 0.5), axis=0).check()
    compress.check(normal(3, 2), np.zeros(3, bool))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min", "mean"])
@pytest.mark.parametrize(("axis", "dtype"), [(0, np.float32), (1, np.int32)])
def test_scatter_elements_with_repeated_indices(reduction, axis, dtype):
    data, updates = integers(-3, 4, 5, 40, dtype=dtype), integers(-3, 4, 4, 35, dtype=dtype)
    inputs = Fed(data), Fed(integers(-5, 5, 4, 35)), Fed(updates)
    Single("ScatterElements", *inputs, axis=axis, reduction=reduction, opset=29).check(oracle=Single.by_standard)


def test_scatter_nd():
    data, indices, updates = normal(4, 5, 37), np.array([[3, -1], [0, 2], [3, 4]]), normal(3, 37)
    scatter = Single("ScatterND", Fed(data), Fed(indices), Fed(updates), reduction="add").check()
    scatter.check(data, indices[:0], updates[:0], expected=[data])
    for bad in (4, -5, 2**62):
        with pytest.raises(InputError, match=f"index {bad} for an axis of size 4"):
            scatter(data, [[bad, 0]], updates[:1])
    with pytest.raises(InputError, match="agree"):
        scatter(data, indices, updates[:2])


def test_a_scatter_leaves_its_input_alone():
    data = np.zeros(3, np.float32)
    Single("ScatterND", Fed(data), np.array([1]), np.float32(5)).check(expected=[floats(0, 5, 0)])
    assert not data.any()


def test_a_linear_cache_refuses_to_overflow():
    cache, update = normal(2, 6, 20), normal(2, 3, 20)
    write = Single("TensorScatter", Fed(cache), Fed(update), Fed([0, 3]), opset=24).check(oracle=Single.by_standard)
    with pytest.raises(InputError, match="write_indices from 0 to 3, but got 4"):
        write(cache, update, [0, 4])


def test_reverse_sequence():
    reverse = Single("ReverseSequence", Fed(normal(5, 3, 18)), Fed([5, 0, 2])).check()
    with pytest.raises(InputError, match="sequence_lens from 0 to 5, but got 6"):
        reverse(normal(5, 3, 18), [6, 1, 1])


@pytest.mark.parametrize("is_centred", [0, 1])
def test_non_max_suppression(is_centred):
    boxes, scores = np.abs(normal(2, 150, 4)), normal(2, 3, 150)
    settings = [whole([40]), whole(floats(0.3)), whole(floats(-1))]
    suppress = Single("NonMaxSuppression", Fed(boxes), Fed(scores), *settings, center_point_box=is_centred).check()
    suppress.check(boxes, scores, [2**63 - 1], floats(0.9), floats(-9))
    for count, limit, threshold in ((0, 5, 0), (150, 0, 0), (150, 5, 99)):
        assert suppress(boxes[:, :count], scores[..., :count], [limit], floats(0.5), floats(threshold))[0].shape == (
            0,
            3,
        )


def test_determinant():
    determinant = Single("Det", Fed(normal(3, 19, 19))).check()
    determinant.check(floats([[0, 1], [1, 0]], [[1, 2], [2, 4]], [[0, 0], [0, 0]]), expected=[floats(-1, 0, 0)])
    determinant.check(normal(1, 0, 0), expected=[floats(1)])

import numpy as np
import pytest

from tensorkiln import InputError, ModelError, ops
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.sizes import Symbol
from tests.ops.single_node import Fed, Single, floats, integers, normal, whole

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_to_sizes_that_come_at_run_time(mode, transform):
    x = Fed(normal(2, 3, 7, 19))
    attributes = {"mode": mode, "coordinate_transformation_mode": transform, "axes": [2, 3]}
    resize = Single("Resize", x, None, None, whole([16, 38]), **attributes).check(oracle=Single.by_standard)
    resize.check(normal(1, 1, 9, 41), [1, 17], oracle=Single.by_standard)
    assert resize(normal(0, 3, 4, 4), [2, 0])[0].shape == (0, 3, 2, 0)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_by_constant_scales(rounding):
    Single("Resize", Fed(normal(1, 3, 10, 21)), None, floats(1, 1, 0.5, 4), nearest_mode=rounding).check()


@pytest.mark.parametrize(("transform", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")])
def test_nearest_by_a_whole_factor_is_one_division(transform, rounding):
    attributes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    graph = read(Single("Resize", Fed(normal(1, 5)), None, floats(1, 3), **attributes).proto).network.graph
    (node,), (x,) = graph.nodes, graph.inputs
    column = Symbol("column").size
    assert isinstance(node.operator, ops.View)
    assert node.output.shape == (x.shape[0], 3 * x.shape[1])
    assert node.operator.source_index((0, column), x.shape) == (0, column // 3)


def test_a_scale_means_the_fraction_that_it_stands_for():
    assert Single("Resize", Fed(normal(10)), None, floats(0.7))()[0].shape == (7,)
    assert Single("Resize", Fed(normal(10)), None, whole(floats(0.7)))()[0].shape == (7,)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing(mode):
    x = Fed(normal(1, 2, 37, 50))
    Single("Resize", x, None, None, whole([5, 77]), mode=mode, antialias=1, axes=[2, 3]).check(
        oracle=Single.by_standard
    )


def test_halves_are_interpolated_in_full_precision():
    x, scales = normal(1, 2, 5, 19, dtype=np.float16), floats(1, 1, 2, 3)
    (wide,) = Single("Resize", Fed(x.astype(np.float32)), None, scales, mode="linear").by_onnxruntime()
    Single("Resize", Fed(x), None, scales, mode="linear").check(expected=[wide.astype(np.float16)], tolerance=2**-11)


def test_integers_round_and_saturate():
    x = Fed(np.array([0, 255, 255, 0, 0, 200], np.uint8))
    Single("Resize", x, None, floats(4), mode="cubic").check(oracle=Single.by_standard)


def test_an_infinity_does_not_spread_along_an_axis_that_stays():
    x = np.array([[1, 3], [np.inf, np.inf]], np.float32)
    resize = Single("Resize", Fed(x), None, None, whole([2, 1]), mode="linear")
    resize.check(expected=[np.array([[2], [np.inf]], np.float32)])


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(op_type, opset, mode):
    scales = floats(1, 1, 2.5, 1.5 if opset == 9 else 0.75)
    Single(op_type, Fed(normal(1, 2, 6, 20)), whole(scales), opset=opset, mode=mode).check()


def test_bad_scales_and_sizes():
    x = normal(2, 4)
    with pytest.raises(ModelError, match="positive scales"):
        Single("Resize", Fed(x), None, floats(1, -2))
    resize = Single("Resize", Fed(x), None, whole(floats(1, 2)))
    for scale in (0, -1, np.nan, np.inf):
        with pytest.raises(InputError, match="positive scales"):
            resize(x, floats(1, scale))
    resize = Single("Resize", Fed(x), None, None, whole([2, 2]))
    with pytest.raises(InputError, match="but got -3"):
        resize(x, [2, -3])
    with pytest.raises(InputError, match="empty axis"):
        resize(normal(2, 0), [2, 3])


@pytest.mark.parametrize(
    ("space", "weights", "attributes"),
    [
        ((21,), (20, 18, 16), {"strides": [8], "pads": [4, 4]}),
        ((5, 19), (6, 1, 2, 2), {"strides": [2, 2]}),
        ((5, 4), (4, 3, 3, 3), {"strides": [2, 3], "pads": [1, 0, 1, 2], "output_padding": [1, 2], "group": 2}),
        ((5, 4), (4, 1, 4, 2), {"strides": [2, 1], "dilations": [3, 2], "pads": [5, 1, 0, 0], "group": 4}),
        ((6,), (2, 2, 1), {"strides": [3], "pads": [4, 2]}),
        ((6,), (2, 2, 3), {"pads": [3, 2]}),
        ((4, 5), (2, 3, 3, 5), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((4, 5), (2, 3, 3, 5), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((4, 5), (2, 3, 3, 5), {"strides": [2, 2], "output_shape": [8, 10]}),
        ((2, 3, 4), (3, 2, 2, 3, 2), {"strides": [2, 2, 1]}),
    ],
)
def test_transposed_convolution(space, weights, attributes):
    bias = normal(weights[1] * attributes.get("group", 1))
    Single("ConvTranspose", Fed(normal(2, weights[0], *space)), normal(*weights), bias, **attributes).check()


def test_transposed_convolution_with_weights_that_are_inputs():
    Single("ConvTranspose", Fed(normal(1, 3, 9)), whole(normal(3, 2, 5)), strides=[2]).check()


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "aligns"), [("nearest", 0), ("linear", 0), ("linear", 1), ("cubic", 1)])
def test_grid_sample(mode, aligns, padding):
    x, grid = normal(2, 3, 5, 7), 1.5 * normal(2, 3, 19, 2)
    if (mode, padding) == ("cubic", "border"):
        grid = grid.clip(-1, 1)  # Beyond the border, engines differ in whether they clamp the point or its taps.
    sample = Single("GridSample", Fed(x), Fed(grid), mode=mode, padding_mode=padding, align_corners=aligns).check()
    grid[0, 0, :4, 0] = np.nan, np.inf, -np.inf, 1e30
    np.testing.assert_array_equal(sample(x, grid)[0][1], sample(x[1:], grid[1:])[0][0])


def test_grid_sample_in_three_dimensions():
    Single("GridSample", Fed(normal(1, 2, 3, 4, 5)), Fed(normal(1, 2, 3, 17, 3))).check()


@pytest.mark.parametrize("aligns", [0, 1])
def test_affine_grid(aligns):
    Single("AffineGrid", Fed(normal(2, 2, 3)), whole([2, 3, 5, 18]), align_corners=aligns).check()


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(mode, samples):
    x, regions = normal(2, 18, 12, 14), floats([0, 0, 27, 23], [3, 5, 4, 5.5], [-9, -9, 40, 11], [8, 8, 8, 8])
    attributes = {"mode": mode, "sampling_ratio": samples, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    align = Single("RoiAlign", Fed(x), Fed(regions), Fed([1, 0, 1, 0]), opset=16, **attributes).check()
    assert align(x, regions[:0], np.zeros(0, int))[0].shape == (0, 18, 2, 3)
    with pytest.raises(InputError, match="batch_indices from 0 to 1, but got 2"):
        align(x, regions, [0, 0, 2, 0])


def test_max_roi_pool():
    regions = floats([1, 0, 0, 27, 23], [0, 3, 5, 4, 5], [1, -9, -9, 40, 11], [0, 50, 50, 60, 60])
    Single(
        "MaxRoiPool", Fed(normal(2, 3, 12, 14)), Fed(regions), pooled_shape=[2, 3], spatial_scale=0.5, opset=13
    ).check()


def test_deformable_convolution():
    inputs = Fed(normal(2, 4, 6, 7)), normal(6, 2, 2, 3), Fed(normal(2, 24, 7, 3)), normal(6), Fed(normal(2, 12, 7, 3))
    Single("DeformConv", *inputs, group=2, offset_group=2, pads=[1, 0, 1, 0], strides=[1, 2]).check()


def test_col2im():
    Single(
        "Col2Im", Fed(normal(2, 18, 76)), whole([7, 20]), np.array([2, 3]), strides=[2, 1], pads=[1, 0, 1, 1]
    ).check()


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_gives_the_first_of_equal_maxima(order):
    x = Fed(integers(-3, 0, 2, 3, 9, 40, dtype=np.float32))
    attributes = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "dilations": [1, 2]}
    Single("MaxPool", x, outputs=2, storage_order=order, **attributes).check()


def test_max_unpool_refuses_a_position_outside():
    unpool = Single("MaxUnpool", Fed(normal(1, 1, 2)), Fed([[[1, 2]]]), kernel_shape=[2], strides=[2]).check()
    with pytest.raises(InputError, match="indices from 0 to 3, but got 4"):
        unpool(normal(1, 1, 2), [[[1, 4]]])


def test_center_crop_pad():
    Single("CenterCropPad", Fed(normal(7, 20, 3)), whole([4, 23, 3])).check().check(normal(2, 5, 8), [5, 2, 1])

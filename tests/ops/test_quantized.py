import ml_dtypes
import numpy as np
import pytest

from tensorkiln import InputError, UnsupportedError
from tensorkiln.ops.quantized.formats import FORMATS
from tests.ops.single_node import Fed, Single, floats, integers, normal


def test_quantising_rounds_to_even_and_saturates():
    x = floats(0.5, 1.5, -2.5, 1e30, -1e30, np.inf, np.nan)
    expected = np.array([1, 3, -1, 127, -128, 127, -128], np.int8)
    Single("QuantizeLinear", Fed(x), np.float32(1), np.int8(1)).check(expected=[expected])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, ml_dtypes.int4])
@pytest.mark.parametrize(("shape", "block"), [((37,), 0), ((3, 5), 8)])
def test_scales_along_an_axis_and_in_blocks(dtype, shape, block):
    parameters = np.abs(normal(*shape)) / 20, integers(0, 5, *shape, dtype=dtype)
    quantize = Single("QuantizeLinear", Fed(normal(3, 37)), *parameters, block_size=block)
    (levels,) = quantize.check(oracle=Single.by_standard)()
    Single("DequantizeLinear", Fed(levels), *parameters, block_size=block).check(oracle=Single.by_standard, tolerance=0)
    with pytest.raises(InputError, match="agree"):
        quantize(normal(3, 41))


def test_dynamic_quantisation():
    Single("DynamicQuantizeLinear", Fed(normal(7, 37)), outputs=3).check().check(np.zeros((2, 2), np.float32))


def test_integer_products_do_not_saturate():
    a, b = np.full((1, 2), 255, np.uint8), np.full((2, 1), 127, np.int8)
    Single("MatMulInteger", Fed(a), b).check(expected=[np.array([[64770]], np.int32)])


def test_zero_points_for_rows_and_columns():
    a, b, a_zero, b_zero = (integers(0, 256, *shape, dtype=np.uint8) for shape in ((5, 70), (70, 19), (5,), (19,)))
    expected = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    Single("MatMulInteger", Fed(a), b, a_zero, b_zero).check(expected=[expected])


def test_quantised_convolution():
    x, weights = integers(0, 256, 2, 4, 6, 19, dtype=np.uint8), integers(0, 256, 6, 2, 3, 3, dtype=np.uint8)
    inputs = Fed(x), np.float32(0.02), np.uint8(120), weights, np.abs(normal(6)) / 100, np.full(6, 130, np.uint8)
    bias = integers(-999, 999, 6, dtype=np.int32)
    Single("QLinearConv", *inputs, np.float32(0.05), np.uint8(128), bias, group=2, pads=[1, 1, 1, 1]).check()


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].codes])
def test_packed_formats(name):
    data = Fed(integers(0, 256, 6 * FORMATS[name].size, dtype=np.uint8))
    shape = [2, 3 * FORMATS[name].elements]
    with np.errstate(all="ignore"):
        unpack = Single("DequantizePacked", data, format=f"gguf:{name}", shape=shape, opset=29)
        unpack.check(oracle=Single.by_standard, tolerance=1e-7)


def test_a_format_with_a_codebook_is_refused():
    with pytest.raises(UnsupportedError, match="iq1_s"):
        Single("DequantizePacked", np.zeros(50, np.uint8), format="gguf:iq1_s", shape=[256], opset=29)

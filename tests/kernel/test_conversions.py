import numpy as np
import pytest

from tensorkiln.dtypes import DType
from tests.kernel.harness import apply, on_every_target

NARROW = [dtype for dtype in DType if dtype.is_storage]
on_every_type = pytest.mark.parametrize("dtype", NARROW, ids=str)


def every_code(dtype):
    return np.arange(1 << dtype.bits, dtype=dtype.raw.numpy).view(dtype.numpy)


def assert_same_bits(got, expected):
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected.astype(np.float32))
        np.testing.assert_array_equal(np.isnan(got.astype(np.float32)), is_nan)
    raw = f"uint{8 * got.itemsize}"
    np.testing.assert_array_equal(got.view(raw)[~is_nan], expected.view(raw)[~is_nan])


@on_every_target
@on_every_type
def test_every_code_widens(target, dtype):
    codes, wide = every_code(dtype), dtype.computed.numpy
    with np.errstate(invalid="ignore"):
        expected = codes.astype(wide)
    assert_same_bits(apply(target, lambda x: x, codes, result=wide), expected)


@on_every_target
@on_every_type
def test_packing_on_and_beside_every_tie(target, dtype):
    if dtype.is_float:
        # No narrow float looks at more than the top 20 bits, and at whether any below them is set.
        step = 12 if dtype is DType.FLOAT16 else 15
        tops = np.arange(1 << (32 - step), dtype=np.uint32) << step
        values = np.concatenate([tops - 1, tops, tops + 1]).view(np.float32)
    else:
        values = np.arange(256, dtype=np.uint8).view(dtype.computed.numpy)
    with np.errstate(all="ignore"):
        expected = values.astype(dtype.numpy)
    assert_same_bits(apply(target, lambda x: x, values, result=dtype.numpy), expected)


@on_every_target
@pytest.mark.parametrize("lanes", [1, 2])
def test_float16_in_few_lanes(target, lanes):
    values = np.array([0.1, -65504, 1e-7, np.inf, 3], np.float16)
    with np.errstate(over="ignore"):
        assert_same_bits(apply(target, lambda x: x * 3, values, lanes=lanes), values * 3)

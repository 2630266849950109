"""On a device that flushes fp32's denormals, they count as zero, and nothing else changes."""

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.api.devices import target_of
from tensorkiln.dtypes import FLOAT32, DType
from tensorkiln.ops.scalars import SCALARS
from tests.kernel.test_math import samples
from tests.library.gpu.direct import Scheduled
from tests.library.networks import Compiled
from tests.runtime.opencl.devices import start_afresh

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LEAST = np.finfo(np.float32).smallest_normal
BINARY = ["add", "subtract", "multiply", "divide", "remainder", "fmod", "power", "maximum", "minimum"]
OF_FLOATS = [name for name, each in SCALARS.items() if each.kinds == ("float",)]
UNARY = [name for name in OF_FLOATS if name not in (*BINARY, "multiply_add")] + ["sign"]
NARROW = [dtype for dtype in DType if dtype.is_float and dtype.is_storage]


@pytest.fixture(scope="module")
def flushing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_OPENCL_LIMITS", "denormals=0,matrix=none")
        start_afresh(patch)
        target = target_of("opencl")
        if Compiled(ops.multiply, (1,), (1,), target=target).model([LEAST], [0.5]):
            pytest.skip("this driver keeps denormals, although it is told that it need not")
        yield target


def flushed(x):
    return np.where(abs(x) < LEAST, np.copysign(0, x), x).astype(x.dtype)


def assert_unchanged(function, target, *xs):
    """Each result is the usual one, for the operands as they are or as flushed. A tiny one may become zero."""
    shapes = [x.shape for x in xs]
    usual, got = Scheduled(function, *shapes, gpu=target.gpu), Compiled(function, *shapes, target=target).model(*xs)
    allowed = [*usual.run(xs), *usual.run(list(map(flushed, xs)))]
    is_right = np.any([np.isclose(got, each, rtol=2e-7, atol=100 * LEAST, equal_nan=True) for each in allowed], axis=0)
    assert is_right.all(), [array[~is_right][:4] for array in (*xs, got, *allowed)]


@pytest.mark.parametrize(
    "name", [name if name in ("exp", "log") else pytest.param(name, marks=pytest.mark.extended) for name in UNARY]
)
def test_a_function(name, flushing):
    assert_unchanged(lambda x: ops.elementwise(name, x), flushing, samples(np.float32))


@pytest.mark.extended
@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_operands(name, flushing):
    x = samples(np.float32)[:5000:12]
    if name == "remainder":  # It jumps from the divisor to zero where a denormal rest is flushed.
        x = x[~(abs(x) < LEAST * 2**24)]
    assert_unchanged(lambda *xs: ops.elementwise(name, *xs), flushing, np.repeat(x, len(x)), np.tile(x, len(x)))


def test_softmax_over_a_range_that_underflows(flushing):
    assert_unchanged(lambda x: ops.softmax(x, 1), flushing, np.linspace(0, -110, 440, dtype=np.float32)[None])


def test_every_number_of_each_narrow_type_is_widened_and_rounded_back(flushing):
    """Their own denormals are normal in fp32, except bf16's and E8M0's least power, whose bits pass unchanged."""
    codes = [np.arange(1 << dtype.bits).astype(dtype.raw.numpy).view(dtype.numpy) for dtype in NARROW]
    numbers = [each[~np.isnan(each.astype(np.float32))] for each in codes]
    narrow = [(dtype, x.shape) for dtype, x in zip(NARROW, numbers, strict=True)]
    wide = Compiled(lambda *xs: [ops.cast(x, FLOAT32) for x in xs], *narrow, target=flushing).model(*numbers)
    rounding = Compiled(lambda *xs: list(map(ops.cast, xs, NARROW)), *(x.shape for x in wide), target=flushing)
    for x, widened, rounded in zip(numbers, wide, rounding.model(*wide), strict=True):
        assert widened.tobytes() == x.astype(np.float32).tobytes(), x.dtype
        assert rounded.tobytes() == x.tobytes(), x.dtype

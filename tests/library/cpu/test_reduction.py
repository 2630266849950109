import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT64, INT8, INT64
from tests.library.networks import Compiled, random

SIZES = [(0, 2, 3), (2, 0, 3), (2, 3, 0), (1, 1, 1), (3, 5, 17), (2, 49, 131)]


@pytest.mark.parametrize("axes", [(2,), (1,), (0, 2), (0, 1, 2)])
def test_reductions_and_norms(target, axes):
    def sweeps(x):
        sums = [ops.reduce(combiner, ops.multiply(x, x), axes) for combiner in ("add", "maximum", "minimum")]
        return *sums, ops.normalize(x, axes, 1e-5), ops.normalize(x, axes, 1e-5, is_centered=False)

    compiled = Compiled(sweeps, ("a", "b", "c"), target=target)
    for a, b, c in SIZES:
        compiled.check(a=a, b=b, c=c)
    for shape in [(2, 3, 384), (3, 7, 5), (4, 1, 32)]:
        Compiled(sweeps, shape, target=target).check()


@pytest.mark.parametrize("axis", [0, 2])
def test_softmax(target, axis):
    compiled = Compiled(
        lambda x: (ops.softmax(x, axis), ops.softmax(x, axis, is_log=True)), ("a", "b", "c"), target=target
    )
    for a, b, c in SIZES:
        compiled.check(a=a, b=b, c=c)
    x = 1000 * random(4, 3, 21)
    x[0, 0], x[1, 1, 3], x[2, 2, 20], x[:, 1, 7] = -np.inf, np.nan, np.inf, -np.inf
    compiled.check(x)


@pytest.mark.parametrize("dtype", [BOOL, INT8, INT64, FLOAT64])
def test_reductions_of_other_types(target, dtype):
    def extremes(x):
        return [ops.reduce(combiner, x, [axis]) for combiner in ("maximum", "minimum") for axis in (0, 1)]

    Compiled(extremes, (dtype, ("a", "b")), target=target).check(a=5, b=37, tolerance=0)


def test_a_maximum_keeps_nan(target):
    x = random(3, 40)
    x[0, 0] = x[1, 39] = np.nan
    compiled = Compiled(lambda x: [ops.reduce("maximum", x, [axis]) for axis in (0, 1)], x.shape, target=target)
    assert np.isnan(compiled.check(x)[1][:2]).all()


@pytest.mark.parametrize("shape", [(5_000_003,), (1_000_003, 3), (2003, 2003)])
def test_long_sums_stay_accurate(shape):
    compiled = Compiled(lambda x: (ops.mean(x, [0]), ops.mean(x, range(x.rank))), tuple("ab"[: len(shape)]))
    compiled.check(np.full(shape, 0.1, np.float32), tolerance=2e-5)

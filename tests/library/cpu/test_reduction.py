import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT64, INT8, INT64
from tensorkiln.ops.nn.moments import Moments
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


@pytest.mark.parametrize(
    ("shape", "axes"), [((150_001,), (0,)), ((2, 70_000), (1,)), ((30_001, 5), (0,)), ((40, 3, 1000), (0, 2))]
)
def test_few_long_rows_are_split(target, shape, axes):
    def sweeps(x):
        return ops.reduce("add", ops.multiply(x, x), axes), ops.reduce("maximum", x, axes), ops.normalize(x, axes, 1e-5)

    compiled = Compiled(sweeps, shape, target=target)
    assert compiled.kinds.count("split-K combine") == 4
    compiled.check()


def test_dynamic_rows_are_split_by_their_sizes_alone():
    x = random(700, 1001)
    models = [Compiled(lambda x: ops.mean(x, [0, 1]), ("a", "b"), threads=threads) for threads in (1, 3)]
    assert "split-K combine" in models[0].kinds
    assert models[0].check(x + 1) == models[1].check(x + 1)
    for a, b in (1, 1), (3, 21), (129, 257):
        models[0].check(1 + random(a, b))


def test_a_long_softmax_is_split(target):
    compiled = Compiled(lambda x: (ops.softmax(x, 1), ops.softmax(x, 1, is_log=True)), (3, 100_000), target=target)
    assert "split-K combine" in compiled.kinds
    x = random(3, 100_000)
    x[0, :60_000], x[1, 77_777] = -np.inf, np.nan
    compiled.check(x)


@pytest.mark.parametrize("shape", [(3, 5000), (3, 264), (70, 2, 77), (5, 3, 3)])
def test_runs_of_several_registers_leave_no_element_out(target, shape):
    for declared in shape, tuple("abc"[: len(shape)]):
        compiled = Compiled(
            lambda x: [ops.reduce("add", x, [axis]) for axis in (0, -1)], (INT64, declared), target=target
        )
        compiled.check(random(*shape, dtype=np.int64), tolerance=0)


def test_moments_of_few_long_rows(target):
    compiled = Compiled(lambda x: ops.apply(Moments(), x), (2, 100_003), target=target)
    assert compiled.kinds == ["moments", "split-K combine"]
    compiled.check(random(2, 100_003) + 5)

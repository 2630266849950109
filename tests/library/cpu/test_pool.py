import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32, FLOAT64, UINT8
from tensorkiln.ops import Window
from tensorkiln.ops.nn.sampling import sample_grid
from tests.library.networks import Compiled, random

WINDOWS = {
    "halving": [Window(2, 2), Window(2, 2)],
    "padded": [Window(3, 2, 1, 1, 1), Window(3, 2, 1, 1, 2)],
    "dilated": [Window(3, 1, 2, 3, 2), Window(3, 3, 2, 2, 0)],
    "cropped": [Window(2, 1, 1, -1, 2), Window(2, 1, 1, 5, -1)],
    "in blocks": [Window(1), Window(29, 2, 2, 30, 30)],
    "far apart": [Window(2), Window(19, 7, 1, 9, 9)],
}


@pytest.mark.parametrize("name", WINDOWS)
def test_pools_along_lines(target, name):
    compiled = Compiled(
        lambda x: [ops.pool(combiner, x, WINDOWS[name]) for combiner in ("add", "maximum")],
        tuple("nchw"),
        target=target,
    )
    for n, c, h, w in (0, 2, 4, 4), (1, 1, 2, 3), (2, 3, 70, 37), (1, 1, 3, 4500):
        compiled.check(n=n, c=c, h=h, w=w)
    x = random(1, 2, 9, 150)
    x[0, 0, 4, 70], x[0, 1, 2, 2], x[0, 1, 8, 149] = np.nan, np.inf, -np.inf
    compiled.check(x)


@pytest.mark.parametrize("dtype", [UINT8, FLOAT16, FLOAT64])
@pytest.mark.parametrize("shape", [(2, 3, 41), (1, 2, 5, 6, 7), (1, 4, 9, 1)])
def test_pools_of_other_ranks_and_types(target, dtype, shape):
    windows = [Window(3, 2, 1, 1, 1)] * (len(shape) - 2)
    Compiled(lambda x: ops.pool("maximum", x, windows), (dtype, shape), target=target).check(tolerance=0)


@pytest.mark.parametrize("channels", [3, 40, "c"])
def test_pools_with_channels_last(target, channels):
    def pooled(x):
        return ops.pool("maximum", ops.move_axis(x, -1, 1), WINDOWS["padded"])

    Compiled(pooled, ("n", "h", "w", channels), target=target).check(n=2, h=9, w=35, c=21, tolerance=0)


def test_a_window_that_spans_its_axis_is_a_reduction(target):
    compiled = Compiled(lambda x: ops.pool("add", x, [Window(7, 7), Window(1)]), (2, 3, 7, "w"), target=target)
    assert compiled.kinds == ["reduce"]
    compiled.check(w=5)


@pytest.mark.parametrize("channels", [24, "c"])
def test_sampling_runs_along_the_channels(target, channels):
    def sampled(x, grid):
        return sample_grid(x, grid, "linear", "zeros", aligns_corners=False)

    compiled = Compiled(sampled, (FLOAT32, (2, channels, "h", "w")), (2, "a", "b", 2), target=target)
    assert "sampling" in compiled.kinds
    compiled.check(c=3, h=5, w=9, a=4, b=7)

"""Each way in which a CPU runs generated loops, at sizes on both sides of a vector and of a task."""

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT16, UINT8
from tensorkiln.ops.shapes import pad_from_edges
from tests.library.networks import TARGETS, Compiled

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


@pytest.mark.parametrize("dtype", [BOOL, UINT8, INT16, FLOAT16, FLOAT32, FLOAT64])
def test_transposes_of_every_width_and_of_short_sides(target, dtype):
    compiled = Compiled(lambda x: ops.transpose(x, (0, 2, 1)), (dtype, ("a", "b", "c")), target=target)
    for short in (*range(9), 33):
        compiled.check(a=2, b=short, c=1501, tolerance=0)
        compiled.check(a=2, b=1501, c=short, tolerance=0)


@pytest.mark.parametrize(("dtype", "width"), [(UINT8, 3), (FLOAT32, 2), (FLOAT32, 7), (FLOAT64, 3)])
def test_short_rows_are_interleaved(target, dtype, width):
    def moves(rows, planes):
        columns = [ops.narrow(rows, 1, column, 1) for column in reversed(range(width))]
        scaled = ops.multiply(rows, ops.constant(np.arange(width), dtype))
        return ops.transpose(rows, (1, 0)), ops.transpose(planes, (1, 0)), ops.concat(columns, 1), scaled

    compiled = Compiled(moves, (dtype, ("n", width)), (dtype, (width, "n")), target=target)
    for n in (0, 1, 15, 16, 67, 9001):
        compiled.check(n=n)


@pytest.mark.parametrize("dtype", [UINT8, FLOAT32])
def test_copies_whose_rows_turn_out_to_be_tiny(target, dtype):
    def moves(x):
        return ops.narrow(x, 1, 0, x.shape[1] // 2), ops.concat([x, x], 0), ops.take(x, ops.constant([0, -1, 0]), 0)

    compiled = Compiled(moves, (dtype, ("rows", "width")), target=target)
    for rows, width in [(3, 0), (1, 1), (40_001, 1), (9001, 2), (77, 4), (77, 6)]:
        compiled.check(rows=rows, width=width, tolerance=0)


@pytest.mark.parametrize("dtype", [UINT8, FLOAT32])
def test_strided_loads_stay_inside_their_buffer(target, dtype):
    def slices(x):
        every = [ops.narrow(x, 0, 0, (x.count + step - 1) // step, step) for step in (2, 3, 8, 9)]
        return *every, ops.flip(x, 0), ops.pad_axis(every[0], 0, 3, 2)

    compiled = Compiled(slices, (dtype, ("n",)), target=target)
    for n in (0, 1, 2, 31, 32, 33, 129, 1000):
        compiled.check(n=n, tolerance=0)


@pytest.mark.parametrize(("dtype", "depth"), [(UINT8, 3), (FLOAT32, "c"), (FLOAT32, 1)])
def test_loops_are_split_at_borders(target, dtype, depth):
    def joins(x):
        edges = [pad_from_edges(x, 1, 2, 19, mode) for mode in ("edge", "reflect", "wrap")]
        cropped = ops.pad(x, (1, x.shape[0] - 2, 0), (0, 3 - x.shape[0], 0), 7)
        return *edges, cropped, ops.concat([x, ops.narrow(x, 1, 0, 1), ops.flip(x, 0)], 1)

    compiled = Compiled(joins, (dtype, ("a", "b", depth)), target=target)
    for a, b, c in (0, 4, 2), (1, 1, 1), (2, 16, 3), (5, 37, 17), (1, 30_001, 3):
        compiled.check(a=a, b=b, c=c, tolerance=0)


def test_loops_coalesce_in_the_runs_that_broadcast_nothing(target):
    compiled = Compiled(ops.subtract, ("a", "b", "c"), ("a", "b", "c"), target=target)
    for shape in (3, 5, 2), (1, 9001, 3), (4, 0, 2), (0, 3, 2):
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        for kept in np.ndindex(2, 2, 2):
            y = np.square(
                x[tuple(slice(None if whole or not size else 1) for whole, size in zip(kept, shape, strict=True))]
            )
            compiled.check(x, y.copy())
            compiled.check(y.copy(), x)

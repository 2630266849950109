import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16
from tests.library.networks import Compiled


def linear(x, weights):
    return ops.maximum(ops.matmul(x, ops.transpose(weights, [1, 0])), 0)


def rows_of(x):
    """A size that is guessed to be small, and can be anything."""
    return ops.narrow(x, 0, 0, x.shape[0] // 4)


@pytest.mark.parametrize(("depth", "columns"), [(16, 2), (49, 19), (415, 130)])
def test_a_matrix_whose_columns_are_runs(target, depth, columns):
    compiled = Compiled(lambda x, w: linear(rows_of(x), w), ("rows", depth), (columns, depth), target=target)
    for rows in (0, 1, 2, 3, 5, 32, 71):
        compiled.check(rows=4 * rows)
    assert compiled.kinds == ["gemv"]


@pytest.mark.parametrize(("depth", "columns"), [(1, 16), (37, 192), (64, 1344)])
def test_a_matrix_whose_rows_are_runs(target, depth, columns):
    compiled = Compiled(lambda x, w: ops.matmul(rows_of(x), w), ("rows", depth), (depth, columns), target=target)
    for rows in (0, 1, 2, 7, 32, 71):
        compiled.check(rows=4 * rows)
    assert compiled.kinds == ["gemv"]


def test_parts_of_a_narrow_matrix(target):
    def products(x, weights):
        return ops.add(linear(x, ops.narrow(weights, 0, 5, 32)), ops.matmul(x, ops.narrow(weights, 0, 1, 32)))

    compiled = Compiled(products, (FLOAT16, (2, 3, 32)), (FLOAT16, (40, 32)), target=target)
    compiled.check(tolerance=2e-3)
    assert compiled.kinds.count("gemv") == 2

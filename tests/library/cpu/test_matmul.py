import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.api.model import Model
from tensorkiln.api.specialize import Specializer
from tensorkiln.dtypes import FLOAT16, FLOAT64, INT32
from tensorkiln.options import RuntimeConfig
from tests.library.networks import Compiled, random


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 17), (64, 64), (49, 96), (601, 131)])
def test_weights_with_any_number_of_rows(target, depth, columns):
    weights, bias = random(depth, columns), random(columns)
    compiled = Compiled(
        lambda x: ops.maximum(ops.add(ops.matmul(x, ops.constant(weights)), ops.constant(bias)), 0),
        ("batch", "rows", depth),
        target=target,
    )
    for batch, rows in [(0, 3), (2, 0), *((1, rows) for rows in range(1, 10)), (3, 7), (2, 211)]:
        compiled.check(batch=batch, rows=rows)
    assert len(compiled.kinds) == 1


@pytest.mark.parametrize(("depth", "columns"), [(2, 2), (3, 3), (4, 1), (5, 8)])
def test_many_rows_by_a_tiny_matrix(target, depth, columns):
    def products(x, matrix, bias):
        return ops.add(ops.matmul(x, matrix), bias), ops.move_axis(ops.matmul(x, ops.multiply(matrix, 2)), 2, 0)

    compiled = Compiled(products, ("batch", "rows", depth), (depth, columns), (columns,), target=target)
    for batch, rows in [(0, 3), (2, 0), (3, 1), (2, 16), (2, 531)]:
        compiled.check(batch=batch, rows=rows)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_two_run_time_operands(target, is_transposed):
    def product(a, b):
        return ops.matmul(a, ops.move_axis(b, 1, 2) if is_transposed else b)

    right = ("b", "n", "k") if is_transposed else ("b", "k", "n")
    compiled = Compiled(product, ("a", "m", "k"), right, target=target)
    for a, b, m, k, n in [(1, 1, 4, 0, 4), (2, 2, 1, 1, 1), (3, 1, 13, 37, 67), (1, 2, 9, 1100, 5), (2, 2, 64, 64, 64)]:
        compiled.check(a=a, b=b, m=m, k=k, n=n)
    assert compiled.kinds == ["matmul"]


def test_a_transposed_left_operand_of_weights_is_copied_once(target):
    weights = random(37, 20)
    compiled = Compiled(lambda a: ops.matmul(ops.move_axis(a, 0, 1), ops.constant(weights)), (37, "m"), target=target)
    compiled.check(m=45)
    assert compiled.kinds == ["copy", "matmul"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT64, 1e-13), (FLOAT16, 1e-3), (INT32, 0)])
def test_other_types(target, dtype, tolerance):
    weights = random(33, 41, dtype=dtype.numpy)

    def products(a, b):
        return ops.matmul(a, ops.constant(weights)), ops.matmul(a, b)

    Compiled(products, (dtype, ("m", 33)), (dtype, (33, 19)), target=target).check(m=11, tolerance=tolerance)


def test_results_do_not_depend_on_the_number_of_threads():
    weights, x = random(700, 200), random(301, 700)
    compiled = Compiled(lambda x: ops.softmax(ops.matmul(x, ops.constant(weights)), 1), ("m", 700))
    first, *others = (Model(Specializer(compiled.artifact, RuntimeConfig(threads=threads)))(x) for threads in (1, 2, 7))
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_a_matrix_times_a_vector_is_a_reduction(target):
    compiled = Compiled(ops.matmul, (2, "m", 131), (131,), target=target)
    compiled.check(m=7)
    assert compiled.kinds == ["reduce"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("depth", "columns"), [(5, 700), (130, 333), (1000, 70)])
def test_wide_results_are_cut_into_bands_for_any_number_of_threads(target, dtype, depth, columns):
    weights = random(depth, columns, dtype=dtype)
    compiled = Compiled(lambda x: ops.matmul(x, ops.cast(ops.constant(weights), x.dtype)), ("m", depth), target=target)
    for rows in (47, 48, 401):
        compiled.check(m=rows)
        first, *others = (
            Model(Specializer(compiled.artifact, RuntimeConfig(threads=threads)))(random(rows, depth))
            for threads in (1, 2, 16)
        )
        assert all(np.array_equal(other, first) for other in others)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("depth", [1026, 1027, 1028, 4099])
def test_one_row_reads_all_of_a_long_panel(target, dtype, depth):
    weights = random(depth, 40, dtype=dtype)
    compiled = Compiled(lambda x: ops.matmul(x, ops.cast(ops.constant(weights), x.dtype)), ("m", depth), target=target)
    for rows in (1, 2):
        compiled.check(m=rows)

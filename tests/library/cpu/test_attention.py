import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT64
from tests.library.networks import Compiled, random

LENGTHS = [(0, 4), (3, 0), (1, 1), (2, 300), (5, 7), (16, 16), (33, 9), (49, 131), (70, 257)]


def types(depth, value_depth):
    return ("batch", 2, "q", depth), ("batch", 2, "k", depth), ("batch", 2, "k", value_depth)


@pytest.mark.parametrize(("depth", "value_depth"), [(32, 32), (15, 21)])
def test_a_bias_for_each_key(target, depth, value_depth):
    compiled = Compiled(
        lambda q, k, v, bias: ops.attention(q, k, v, [("multiply", None, 0.2), ("add", None, bias)]),
        *types(depth, value_depth),
        ("batch", 1, 1, "k"),
        target=target,
    )
    for q, k in LENGTHS:
        compiled.check(batch=2, q=q, k=k)
    assert compiled.kinds == ["attention"]


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_full_mask_with_rows_that_see_nothing(target, zeroes):
    def masked(q, k, v, mask):
        return ops.attention(q, k, v, [("select", mask, None, -np.inf)], zeroes_masked_rows=zeroes)

    compiled = Compiled(masked, *types(8, 8), (BOOL, ("q", "k")), target=target)
    for q, k in LENGTHS[2:]:
        mask = random(q, k) > 0
        mask[0], mask[-1, : k - 1] = False, False
        (result,) = compiled.check(random(1, 2, q, 8), random(1, 2, k, 8, seed=1), random(1, 2, k, 8, seed=2), mask)
        assert (result[:, :, 0] == 0).all() if zeroes else np.isnan(result[:, :, 0]).all()


def test_fp16_scores_past_its_range_that_rise_from_block_to_block(target):
    queries = np.full((1, 20, 16), 60, np.float16)
    keys = np.broadcast_to(np.linspace(1, 200, 400)[:, None], (1, 400, 16)).astype(np.float16)
    arrays = queries, keys, random(1, 400, 16, dtype=np.float16)
    compiled = Compiled(lambda *x: ops.attention(*x, []), *((FLOAT16, x.shape) for x in arrays), target=target)
    assert np.isfinite(compiled.check(*arrays, tolerance=1e-3)).all()


def test_float64_takes_the_expansion():
    compiled = Compiled(lambda *x: ops.attention(*x, []), *[(FLOAT64, (2, 9, 5))] * 3)
    compiled.check(tolerance=1e-13)
    assert compiled.kinds == ["matmul", "softmax", "matmul"]


@pytest.mark.parametrize("queries", [2, 20])
def test_a_guard_against_nan_is_kept_for_every_cause(target, queries):
    def guarded(q, k, v, bias):
        weights = ops.softmax(ops.add(ops.matmul(q, ops.move_axis(k, 0, 1)), bias), 1)
        return ops.matmul(ops.select(ops.equal(weights, weights), weights, 0), v)

    compiled = Compiled(guarded, (queries, 8), (9, 8), (9, 8), (queries, 9), target=target)
    for bad in (np.nan, np.inf):
        bias = random(queries, 9)
        bias[0, 3], bias[1] = bad, -np.inf
        (result,) = compiled.check(random(queries, 8), random(9, 8, seed=1), random(9, 8, seed=2), bias)
        assert not result[:2].any()
    assert compiled.kinds == ["attention"]

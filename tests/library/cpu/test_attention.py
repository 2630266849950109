import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT64
from tests.library.attention_cases import CASES, caches_with_spare_capacity, grouped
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
    assert compiled.kinds == ["key ranges", "attention", "split-K combine"]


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


@pytest.mark.parametrize(("heads", "queries", "keys"), [(0, 3, 9), (2, 0, 9), (2, 3, 0)])
def test_sizes_that_are_known_to_be_zero(heads, queries, keys):
    Compiled(lambda *x: ops.attention(*x, []), (heads, queries, 8), *[(heads, keys, 8)] * 2).check()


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


@pytest.mark.parametrize("name", CASES)
def test_attention_with_structure(target, name):
    case = CASES[name]
    compiled = Compiled(case.function, *case.types, target=target)
    for arrays in case.arrays():
        compiled.check(*arrays)
    assert [kind for kind in compiled.kinds if kind != "elementwise"] == case.kinds


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_a_16_bit_cache_is_read_as_it_is_stored(target, dtype):
    def attend(queries, keys, values):
        return grouped(queries, ops.upcast(keys), ops.upcast(values), [("multiply", None, 0.2)])

    compiled = Compiled(attend, (1, 6, "q", 24), *[(dtype, (1, 2, "k", 24))] * 2, target=target)
    for q, k in (1, 1100), (3, 131), (30, 200):
        compiled.check(q=q, k=k)
    assert compiled.kinds == ["attention", "split-K combine"]


def test_the_spare_capacity_of_a_cache_is_never_read(target):
    function, types, runs = caches_with_spare_capacity()
    compiled = Compiled(function, *types, target=target)
    for clean, poisoned in runs:
        (result,) = compiled.model.run({f"x{n}": x for n, x in enumerate(poisoned)}).values()
        np.testing.assert_array_equal(result, *compiled.check(*clean))


def test_a_split_over_keys_does_not_depend_on_the_threads():
    case = CASES["decoding"]
    *_, arrays = case.arrays()
    results = [Compiled(case.function, *case.types, threads=threads).check(*arrays) for threads in (1, 3)]
    np.testing.assert_array_equal(*results)

"""Attention with ranges of keys, shared heads, splits and a log-sum-exp, on GPUs."""

from dataclasses import replace

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32
from tensorkiln.ops.nn.attention import window_steps
from tests.library.attention_cases import CASES
from tests.library.gpu.attention_checks import check_structure, check_tf32
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import FAST_TF32, ONE_CORE, UNITS, attend, check_masked_rows

SOME_CORES = replace(ONE_CORE, lanes=1024)


@pytest.mark.parametrize("name", ["one query", "log-sum-exp of few keys"])
def test_attention_with_structure(name):
    """Oclgrind runs the other cases too, and builds them far sooner."""
    check_structure(name, SOME_CORES, FLOAT32)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("lanes", [1024, 16384])
@pytest.mark.parametrize("name", CASES)
def test_attention_with_structure_on_real_tensor_cores(name, lanes):
    check_structure(name, replace(UNITS["mma"], lanes=lanes), FLOAT16)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("depth", [20, 64, 128])
def test_tf32_on_real_tensor_cores(depth):
    check_tf32(FAST_TF32, 300, depth)


@pytest.mark.extended
def test_bands_of_heads_cover_every_block():
    def causal(queries, keys, values):
        return ops.attention(queries, keys, values, window_steps(queries, keys, 0, right=0))

    Scheduled(causal, *[("n", 130, 4)] * 3, gpu=ONE_CORE).check(n=7)


def test_few_rows_of_which_some_are_masked():
    check_masked_rows(ONE_CORE, FLOAT32, zeroes=True, rows=3)


def test_tiny_attention_does_not_round_its_weights():
    """On a matrix unit, results over so few keys are up to 2 ulp off."""
    arrays = list(np.random.default_rng(0).random((3, 6, 12, 8)).astype(np.float16))
    scheduled = Scheduled(attend, *[(FLOAT16, (6, 12, 8))] * 3, gpu=UNITS["mma"])
    queries, keys, values = (x.astype(float) for x in arrays)
    weights = np.exp(0.2 * queries @ keys.swapaxes(1, 2))
    wanted = (weights / weights.sum(-1, keepdims=True)) @ values
    assert (np.abs(scheduled.run(arrays)[0] - wanted) <= 0.501 * np.spacing(wanted.astype(np.float16))).all()


@pytest.mark.extended
@pytest.mark.parametrize(("unit", "dtype"), [(None, "FLOAT32"), ("mma", "FLOAT16")])
def test_oclgrind_finds_no_race_and_no_stray_access(unit, dtype, oclgrind):
    statements = [
        "from tests.library.gpu.attention_checks import *",
        f"gpu = replace(ONE_CORE, lanes=1024, matrix_unit={unit!r})",
        f"for name, lengths in SHORT.items(): check_structure(name, gpu, {dtype}, lengths)",
        f"check_spare_capacity(gpu, {dtype})",
    ]
    assert oclgrind("\n".join(statements)) is None


@pytest.mark.extended
def test_tf32_under_oclgrind(oclgrind):
    assert oclgrind("from tests.library.gpu.attention_checks import *; check_tf32(FAST_TF32, 21, 40)") is None

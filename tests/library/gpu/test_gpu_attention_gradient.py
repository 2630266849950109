"""Attention's backward pass, and its dropout, on GPUs."""

import pytest

from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.library.attention_gradient_cases import CASES
from tests.library.gpu.attention_checks import check_gradient
from tests.library.gpu.kernel_cases import ONE_CORE, UNITS


@pytest.mark.extended
def test_with_dropout_a_window_and_shared_heads():
    check_gradient("window", ONE_CORE, FLOAT32, [(0, 3), (3, 0), (150, 131)])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "gpu"), [("plain", "SMALL"), ("any ranges", "SMALL"), ("any ranges", "ONE_CORE"), ("mask", "SMALL")]
)
def test_other_cases_under_oclgrind(name, gpu, oclgrind):
    """It builds them far sooner."""
    check = f"check_gradient({name!r}, {gpu}, FLOAT32, [(5, 35)])"
    assert oclgrind(f"from tests.library.gpu.attention_checks import *; {check}") is None


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
@pytest.mark.parametrize("name", CASES)
def test_on_real_tensor_cores(name, dtype):
    check_gradient(name, UNITS["mma"], dtype, [(150, 131)])


@pytest.mark.extended
@pytest.mark.parametrize("unit", [None, *UNITS])
def test_oclgrind_finds_no_race_and_no_stray_access(unit, oclgrind):
    gpu, dtype = (f"UNITS[{unit!r}]", "FLOAT16") if unit else ("ONE_CORE", "FLOAT32")
    check = f"check_gradient('window', {gpu}, {dtype}, [(6, 19)])"
    assert oclgrind(f"from tests.library.gpu.attention_checks import *; {check}") is None

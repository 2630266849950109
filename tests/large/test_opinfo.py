"""PyTorch's own samples for its operators, through `torch.compile` and on "ocl".

Each mode takes about ten minutes over all operators, so by default one shard runs. `OPINFO_SHARD=1/1` runs all, and
`OPINFO_SAMPLES=0` takes every sample of each.
"""

import os
from functools import cache

import pytest

from tests.large import opinfo

pytestmark = pytest.mark.large

SHARD = os.environ.get("OPINFO_SHARD", "4/12")
OPERATORS = opinfo.operators(shard=SHARD)


@cache
def outcome_of(mode, name):
    return opinfo.check(OPERATORS[name], opinfo.MODES[mode], int(os.environ.get("OPINFO_SAMPLES", "2")))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("mode", ["compile", "ocl"])
def test_an_operator(mode, name):
    outcome = outcome_of(mode, name)
    assert outcome.status not in opinfo.FAILURES, outcome.detail


@pytest.mark.skipif(SHARD != "1/1", reason="the share is of all operators")
def test_nine_in_ten_run_wholly_on_our_kernels():
    others = [name for name in OPERATORS if outcome_of("compile", name).status != "right"]
    assert len(others) <= len(OPERATORS) / 10, others

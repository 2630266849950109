"""Checks of attention's structure that run on any device, or under Oclgrind."""

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32
from tensorkiln.ops.nn.attention import window_steps
from tests.library import attention_gradient_cases
from tests.library.attention_cases import CASES, caches_with_spare_capacity, heads
from tests.library.gpu.direct import Scheduled
from tests.library.networks import random

#: Emulation is slow, so each case has the fewest keys that reach its paths.
SHORT = {
    "window": [(135, 140)],
    "log-sum-exp": [(2, 0), (2, 257)],
    "log-sum-exp of few keys": [(19, 70)],
    "decoding": [(1, 0), (2, 70)],
    "one query": [(1, 640)],
    "any ranges": [(2, 9), (3, 70)],
    "finite mask": [(4, 5), (5, 140)],
}


def check_structure(name, gpu, dtype, lengths=None):
    case = CASES[name]._replace(dtype=dtype, lengths=lengths or CASES[name].lengths)
    if lengths and name == "decoding":
        case = case._replace(shapes=[*heads(3, 1, 20, 16, batch=2), *case.shapes[3:]])
    scheduled = Scheduled(case.function, *case.types, gpu=gpu)
    for arrays in case.arrays():
        scheduled.check(*arrays)
    assert [kind for kind in scheduled.kinds if kind != "elementwise"] == case.kinds
    takes_unit = dtype is FLOAT16 and name != "one query"
    assert not takes_unit or gpu.matrix_unit in [source.matrix_unit for source in scheduled.sources]


def check_spare_capacity(gpu, dtype):
    function, types, runs = caches_with_spare_capacity(dtype, [(1, 70)])
    scheduled = Scheduled(function, *types, gpu=gpu)
    for clean, poisoned in runs:
        np.testing.assert_array_equal(scheduled.run(poisoned), scheduled.run(clean), strict=True)


@np.errstate(invalid="ignore")
def check_tf32(gpu, length, depth):
    """It has the accuracy of fp32, and its infinities."""

    def causal(queries, keys, values):
        return ops.attention(queries, keys, values, [("multiply", None, 0.3), *window_steps(queries, keys, 0, right=0)])

    queries, keys, values = (random(length, depth, seed=seed) for seed in range(3))
    scheduled = Scheduled(causal, *[(FLOAT32, queries.shape)] * 3, gpu=gpu)
    assert scheduled.sources[-1].matrix_unit
    scheduled.check(queries, keys, values)
    queries[:, 0], keys[3, 0], values[0, 1], queries[-1, 2] = 1, -np.inf, np.inf, np.nan
    scheduled.check(queries, keys, values)


def check_gradient(name, gpu, dtype, lengths):
    case = attention_gradient_cases.CASES[name]
    scheduled = Scheduled(case.function, *case.types(dtype), gpu=gpu)
    for q, k in lengths:
        scheduled.check(*case.arrays(q, k, dtype))
    assert scheduled.sources[scheduled.kinds.index("attention gradient")].matrix_unit == gpu.matrix_unit

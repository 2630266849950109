"""Checks of attention's structure that run on any device, or under Oclgrind."""

import numpy as np

from tensorkiln.dtypes import FLOAT16
from tests.library.attention_cases import CASES, caches_with_spare_capacity, heads
from tests.library.gpu.direct import Scheduled

#: Emulation is slow, so each case has the fewest keys that reach its paths.
SHORT = {
    "window": [(135, 140)],
    "log-sum-exp": [(2, 0), (35, 35)],
    "decoding": [(1, 0), (2, 260)],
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
    assert dtype is not FLOAT16 or gpu.matrix_unit in [source.matrix_unit for source in scheduled.sources]


def check_spare_capacity(gpu, dtype):
    function, types, runs = caches_with_spare_capacity(dtype, [(1, 70)])
    scheduled = Scheduled(function, *types, gpu=gpu)
    for clean, poisoned in runs:
        np.testing.assert_array_equal(scheduled.run(poisoned), scheduled.run(clean), strict=True)

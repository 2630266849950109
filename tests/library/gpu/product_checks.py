"""Checks of products on tensor cores, for the real ones and for Oclgrind."""

from dataclasses import replace
from unittest import mock

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32, HALF_TYPES
from tensorkiln.library.gpu.gemm import tiling
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import FAST_TF32, SAME, STRIDED, weights
from tests.library.networks import random

ROOMY = replace(FAST_TF32, local_bytes=113 << 10)
TILES = list(tiling._NVIDIA_TILES)


def check_tile(tile, dtype=FLOAT16, depth=328):
    """Two tiles each way, of which the second is nearly empty, with a bias and a residual."""
    rows, columns = tile.rows + 3, tile.columns + 8

    def layer(x, residual):
        y = ops.cast(ops.matmul(x, weights(depth, columns, dtype=dtype.numpy)), FLOAT32)
        return ops.cast(ops.elementwise("gelu", ops.add(ops.add(y, weights(columns)), residual)), dtype)

    with mock.patch.object(tiling, "choose_tile", return_value=tile):
        scheduled = Scheduled(layer, (dtype, ("n", depth)), (rows, columns), gpu=ROOMY)
    scheduled.check(n=rows)


def check_rounded_input(precision):
    """An image of three channels and fp32 features both reach the unit, through one copy each."""

    def model(image, features):
        shared = (ops.maximum(ops.matmul(features, weights(48, width)), 0) for width in (64, 72))
        return ops.conv(image, weights(80, 3, 3, 3), (SAME, STRIDED), 1), *shared

    scheduled = Scheduled(model, (1, 3, 5, 6), (9, 48), gpu=ROOMY, precision=precision)
    pairs = zip(scheduled.kinds, scheduled.sources, strict=True)
    (half,) = (dtype for dtype, name in HALF_TYPES.items() if name == precision)
    assert [f"mma_{half}(" in source.text for kind, source in pairs if kind != "copy"] == [True] * 3
    assert sum(stored.buffer.dtype is half for launch in scheduled.launches for stored in launch.writes) == 2
    arrays = random(1, 3, 5, 6), random(9, 48)
    for got, wanted in zip(scheduled.run(arrays), scheduled.expected(arrays), strict=True):
        assert np.linalg.norm(got - wanted) < 2 * half.limits.step * np.linalg.norm(wanted)

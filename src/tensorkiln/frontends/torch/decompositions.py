"""Which operators PyTorch takes apart for us: those that it can, and that we have no function for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tensorkiln.frontends.torch.registry import converters

#: Beyond core ATen's own table. Each comes apart into operators that we have.
_EXTRAS = """
    _adaptive_avg_pool2d_backward _batch_norm_no_update _batch_norm_with_update_functional _euclidean_dist
    _native_batch_norm_legit_functional addmv bucketize diag dist glu logical_xor max_unpool2d max_unpool3d
    native_batch_norm_backward
"""

Table = dict[Any, Callable[..., Any]]


@cache
def decompositions() -> Table:
    extras = get_decompositions([getattr(torch.ops.aten, name) for name in _EXTRAS.split()])
    table: Table = {**core_aten_decompositions(), **extras}
    return {overload: function for overload, function in table.items() if overload not in converters()}

"""How far a result lies from its reference, and how far it may."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.diagnostics.statistics import is_float
from tensorkiln.dtypes import HALF_TYPES, Array, DType
from tensorkiln.graph import Network

_FP32_TOLERANCE, _INT8_TOLERANCE = 1e-4, 0.1
#: For less precise types, so many times their own step.
_STEPS_TOLERATED = 10


def distance(actual: Array, reference: Array, dtype: DTypeLike | None = None) -> float:
    """Where both hold a mask, hugely negative for their type, they agree, and it does not drown the other values."""
    if is_float(actual) and actual.shape == reference.shape:
        lowest = -DType.of(actual.dtype if dtype is None else dtype).limits.largest
        actual, reference = actual.astype(np.float64), reference.astype(np.float64, copy=False)
        if lowest < -1e4 and (is_masked := (actual < lowest / 4) & (reference < lowest / 4)).any():
            actual, reference = np.where(is_masked, 0, actual), np.where(is_masked, 0, reference)
    with np.errstate(all="ignore"):
        return relative_error(actual, reference)


def default_tolerance(network: Network, precision: str | None) -> float:
    """What suits the least precise type that the model computes with."""
    if precision == "int8":
        return _INT8_TOLERANCE
    dtypes = {
        tensor.dtype
        for graph in network.graph.walk()
        for node in graph.nodes
        for tensor in node.outputs
        if tensor.dtype.is_float and not tensor.is_constant
    }
    dtypes.update(dtype for dtype, name in HALF_TYPES.items() if name == precision)
    steps = (dtype.limits.step for dtype in dtypes)
    return float(f"{max(_FP32_TOLERANCE, _STEPS_TOLERATED * max(steps, default=0)):.0e}")

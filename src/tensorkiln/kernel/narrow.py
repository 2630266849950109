"""Conversions between narrow types, which only memory holds, and the types that compute with them."""

from __future__ import annotations

from tensorkiln.dtypes import DType
from tensorkiln.kernel.values import Value


def widen(bits: Value, dtype: DType) -> Value:
    """From `dtype.raw` to `dtype.computed`."""
    raise NotImplementedError


def pack(value: Value, dtype: DType) -> Value:
    """From `dtype.computed` to `dtype.raw`, rounding to the nearest and wrapping integers, as NumPy does."""
    raise NotImplementedError

"""Evenly spaced numbers, whose count is a symbolic size wherever their bounds are."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT64, INT64
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.sizes import LARGEST_AXIS, Size


def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """As `numpy.arange`, of three scalars."""
    first, last, step = map(ops.upcast, (start, limit, delta))
    if start.dtype.is_integer or all(ops.sizes_in(x) is not None for x in (first, last, step)):
        count = _count_steps(*(ops.as_sizes(x)[0] for x in (first, last, step)))
    else:
        ratio = ops.divide(ops.cast(ops.subtract(last, first), FLOAT64), ops.cast(step, FLOAT64))
        # What is not a number, or is too large for an axis, becomes a length that is refused below.
        capped = ops.select(ops.less(ratio, LARGEST_AXIS), ops.maximum(ratio, 0), LARGEST_AXIS + 1)
        (count,) = ops.as_sizes(ops.cast(ops.elementwise("ceil", capped), INT64))
    values = ops.cast(ops.iota(as_length(count, "a length")), first.dtype)
    values = values if ops.number_in(step) == 1 else ops.multiply(values, step)
    return ops.cast(values if ops.number_in(first) == 0 else ops.add(values, first), start.dtype)


def _count_steps(start: Size, limit: Size, delta: Size) -> Size:
    ops.require(sizes.differs(delta, 0), "needs a step other than 0")
    distance = sizes.select(sizes.less(delta, 0), start - limit, limit - start)
    return sizes.maximum(sizes.ceil_divide(distance, sizes.maximum(delta, -delta, 1)), 0)

"""StableHLO's integer scalars as symbolic sizes, which the host program computes with no dispatch."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT32, INT64, UINT64, DType
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.matching import inputs_of
from tensorkiln.sizes import Shape, Size, Symbol

#: What JAX does to an index before it slices: negative ones count from the end.
_ON_THE_HOST = ("add", "subtract", "less", "less_equal", "select", "maximum", "minimum")
_MAX_DEPTH = 6


def wrapped(size: Size, dtype: DType) -> Size:
    """As an integer of that type would hold it."""
    lowest, highest = int(dtype.lowest), int(dtype.highest)
    if sizes.proves_at_most(lowest, size) and sizes.proves_at_most(size, highest):
        return size
    return (size - lowest) % (highest - lowest + 1) + lowest


def as_index(x: Tensor, depth: int = _MAX_DEPTH) -> Size:
    """The one element of a tensor. Short arithmetic is left to the host, so many indices share one read."""
    if (known := ops.sizes_in(x)) is not None:
        size: Size = known.flat[0]
        return size
    operator, inputs = x.operator, inputs_of(x)
    if depth and x.read_as is None and all(y.dtype in (INT32, BOOL) and y.count == 1 for y in (x, *inputs)):
        if isinstance(operator, ops.Reshape):
            return as_index(inputs[0], depth)
        if isinstance(operator, ops.Elementwise) and operator.operation in _ON_THE_HOST:
            on_sizes = ops.SCALARS[operator.operation].on_sizes
            if on_sizes and (result := on_sizes(*(as_index(y, depth - 1) for y in inputs))) is not None:
                return result if x.dtype is BOOL else wrapped(result, INT32)
    if x.read_as is None:
        read = ops.minimum(x, int(INT64.highest)) if x.dtype is UINT64 else x
        lowest, highest = int(x.dtype.lowest), int(min(x.dtype.highest, INT64.highest))
        symbol = Symbol(x.name or "index", lowest=lowest, below=highest + 1, guess=0)
        x.read_as = (ops.read_size(ops.reshape(read, ()), symbol),)
    return x.read_as[0]


def as_shape(x: Tensor) -> Shape:
    return tuple(as_length(size, "sizes") for size in ops.as_sizes(x))


def agreeing(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Checks that the tensors have one shape, and gives them one expression for each size. Scalars are left alone."""
    shapes = [x.shape for x in tensors if x.rank]
    if len(set(shapes)) <= 1:
        return list(tensors)
    shape = [min(axes, key=lambda size: not isinstance(size, int)) for axes in zip(*shapes, strict=True)]
    return [ops.with_shape(x, shape) if x.rank else x for x in tensors]

"""From tensors to sizes."""

from __future__ import annotations

from tensorkiln.dtypes import INT64, UINT64
from tensorkiln.errors import DynamicSizeError
from tensorkiln.graph import Tensor, add_node
from tensorkiln.ops.arithmetic import cast
from tensorkiln.ops.checks import ReadSize, any_integer
from tensorkiln.ops.constants import SMALL, sizes_in, value_of
from tensorkiln.ops.views import narrow, reshape
from tensorkiln.sizes import Size, Symbol


def read_size(x: Tensor, symbol: Symbol) -> Size:
    """The one element of a tensor, read at run time. The caller vouches for the symbol's bounds."""
    if x.is_constant:
        return int(value_of(cast(x, INT64)).item())
    is_readable = not (x.dtype.is_float or x.dtype.is_narrow or x.dtype is UINT64)
    add_node(ReadSize(symbol), x if is_readable else cast(x, INT64))
    return symbol.size


def as_sizes(x: Tensor) -> tuple[Size, ...]:
    """The elements in row-major order: as expressions where they are known, and read at run time otherwise."""
    if (known := sizes_in(x)) is not None:
        return tuple(known.flat)
    if not isinstance(count := x.count, int) or count > SMALL:
        raise DynamicSizeError(f"takes sizes from a tensor whose own length, {count}, is not fixed and small", count)
    # Reading a tensor once keeps the sizes that come from it provably equal.
    if x.read_as is None:
        flat, name = reshape(x, [count]), x.name or "value"
        x.read_as = tuple(read_size(narrow(flat, 0, i, 1), any_integer(f"{name}[{i}]")) for i in range(count))
    return x.read_as

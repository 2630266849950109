"""Data-dependent sizes, and run-time checks on the elements of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, INT64, UINT64, Array
from tensorkiln.errors import DynamicSizeError, InputError, ModelError
from tensorkiln.graph import Tensor, TensorType, add_node
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.arithmetic import cast
from tensorkiln.ops.checks import ReadSize, any_integer, require
from tensorkiln.ops.constants import SMALL, apply, sizes_in, value_of
from tensorkiln.ops.forms import Map, Operand, Procedure, Result
from tensorkiln.ops.indexing import range_message, require_in_range, take
from tensorkiln.ops.views import broadcast_to, narrow, reshape
from tensorkiln.sizes import Index, Shape, Size, Symbol


def read_size(x: Tensor, symbol: Symbol) -> Size:
    """The one element of a tensor, read at run time. The caller guarantees for the symbol's bounds."""
    if x.is_constant:
        return int(value_of(cast(x, INT64)).item())
    is_readable = not (x.dtype.is_float or x.dtype.is_storage or x.dtype is UINT64)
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


@dataclass(frozen=True)
class Asserted(Map):
    """Its first operand. Reading an element where the second is false ends the run with an error."""

    #: Continues "Node 'name' ", as in "divides by zero".
    message: str

    def infer(self, x: TensorType, holds: TensorType) -> TensorType:
        self.expect(holds.dtype is BOOL and holds.shape == x.shape, "a bool for each element", x, holds)
        return x

    def reference(self, x: Array, holds: Array) -> Array:
        if not holds.all():
            raise InputError(self.message)
        return x

    def element(self, k: KernelBuilder, index: Index, x: Operand, holds: Operand) -> Value:
        k.report(~holds[index], k.value(0), self.message)
        return x[index]


def asserted(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """`holds` is broadcast to `x`. No kernel checks one that is true when compiling, or that sizes alone decide."""
    if holds.is_constant and value_of(holds).all():
        return x
    if not holds.is_constant and (known := sizes_in(holds)) is not None:
        require(sizes.any_of([sizes.all_of(known.flat), sizes.equals(x.count, 0)]), message)
        return x
    return apply(Asserted(message), x, broadcast_to(holds, x.shape))


@dataclass(frozen=True)
class InRange(Procedure):
    """Its input, as int64. An element outside the range ends the run before anything reads the result."""

    what: str
    lowest: Size
    highest: Size

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.dtype.is_integer, "integers", x)
        return TensorType(INT64, x.shape)

    def reference(self, x: Array) -> Array:
        x = x.astype(np.int64)
        require_in_range(x, self.what, self.lowest, self.highest)
        return x

    def space(self, x: TensorType) -> Shape:
        return x.shape[:-1]

    def finest_space(self, x: TensorType) -> Shape:
        return x.shape

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (x,), (result,) = operands, results
        for at in [index] if len(index) == len(x.shape) else ((*index, last) for last in k.vectors(x.shape[-1])):
            result[at] = given = x[at].to(INT64)
            is_outside = (given < self.lowest) | (given > self.highest)
            k.report(is_outside, given, range_message(self.what), self.lowest, self.highest)


def in_range(x: Tensor, what: str, lowest: Size, highest: Size) -> Tensor:
    """See `InRange`. Both ends belong to the range."""
    if not x.dtype.is_integer:
        raise ModelError(f"needs integers for {what}, but got {x.type}")
    return apply(InRange(what, lowest, highest), x)


def embedding_lookup(table: Tensor, rows: Tensor, what: str) -> Tensor:
    """Rows of a table. A negative index is an error."""
    return take(table, in_range(rows, what, 0, table.shape[0] - 1), 0)

"""Range checks on integers from data, such as lengths and positions, which never count from the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import INT64, Array
from tensorkiln.errors import InputError, ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.sizes import Index, Shape, Size


@dataclass(frozen=True)
class InRange(Procedure):
    """Its input, as int64. An element outside the range ends the run before anything reads the result."""

    what: str
    lowest: Size
    highest: Size

    @property
    def _message(self) -> str:
        return f"needs {self.what} from {{1}} to {{2}}, but got {{0}}"

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.dtype.is_integer, "integers", x)
        return TensorType(INT64, x.shape)

    def reference(self, x: Array) -> Array:
        x = x.astype(np.int64)
        if (bad := x[(x < self.lowest) | (x > self.highest)]).size:
            raise InputError(self._message.format(bad[0], self.lowest, self.highest))
        return x

    def space(self, x: TensorType) -> Shape:
        return x.shape

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        results[0][index] = given = operands[0][index].to(INT64)
        k.report((given < self.lowest) | (given > self.highest), given, self._message, self.lowest, self.highest)


def in_range(x: Tensor, what: str, lowest: Size, highest: Size) -> Tensor:
    """See `InRange`. Both ends belong to the range."""
    if not x.dtype.is_integer:
        raise ModelError(f"needs integers for {what}, but got {x.type}")
    return ops.apply(InRange(what, lowest, highest), x)


def take_rows(table: Tensor, rows: Tensor, what: str) -> Tensor:
    """An embedding lookup, in which a negative row is an error."""
    return ops.take(table, in_range(rows, what, 0, table.shape[0] - 1), 0)

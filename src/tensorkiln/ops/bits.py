"""The bits of one type, read as another."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.dtypes import BOOL, UINT8, Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, narrow
from tensorkiln.ops.arithmetic import cast
from tensorkiln.ops.constants import apply
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index


@dataclass(frozen=True)
class Bitcast(Map):
    source: DType
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        self.expect(x.dtype is self.source and x.dtype.bits == self.dtype.bits, "a type of that width", x)
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.astype(self.source.numpy).view(self.dtype.numpy)

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        bits = narrow.pack(x[index], self.source) if self.source.is_narrow else x[index].bitcast(self.source.raw)
        return narrow.widen(bits, self.dtype) if self.dtype.is_narrow else bits.bitcast(self.dtype)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """A bool counts as a byte."""
    if BOOL in (x.dtype, dtype):
        return cast(bitcast(cast(x, UINT8) if x.dtype is BOOL else x, UINT8 if dtype is BOOL else dtype), dtype)
    if x.dtype.bits != dtype.bits:
        raise ModelError(f"cannot read {x.dtype} as {dtype}, which has another width")
    return x if x.dtype is dtype else apply(Bitcast(x.dtype, dtype), x)

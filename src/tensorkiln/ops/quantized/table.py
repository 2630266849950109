"""An elementwise function of eight-bit codes as a lookup table, which AVX-512 holds in four registers."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tensorkiln.dtypes import INT32, UINT8, Array, DType
from tensorkiln.graph import TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.kernel.math import avx512
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size


@dataclass(frozen=True)
class LookUp(Map):
    """The table's byte at each code's byte, as `dtype`. Only for targets with AVX-512."""

    table: bytes = field(repr=False)
    dtype: DType

    def infer(self, codes: TensorType) -> TensorType:
        self.expect(codes.dtype.is_integer and codes.dtype.bits == 8 and len(self.table) == 256, "bytes", codes)
        return TensorType(self.dtype, codes.shape)

    def reference(self, codes: Array) -> Array:
        return np.asarray(np.frombuffer(self.table, self.dtype.numpy)[codes.astype(np.uint8)])

    def element(self, k: KernelBuilder, index: Index, codes: Operand) -> Value:
        return avx512.look_up_byte(self.table, codes[index].bitcast(UINT8).to(INT32)).to(self.dtype)

    def cost(self, codes: TensorType) -> Size:
        return 8

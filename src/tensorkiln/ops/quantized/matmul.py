"""Integer matmul and convolution. Scales and zero points fuse as an epilogue."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import INT8, INT32, UINT8, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.arithmetic import cast
from tensorkiln.ops.concatenation import Pad, pad
from tensorkiln.ops.constants import apply
from tensorkiln.ops.forms import Composite
from tensorkiln.ops.linalg import MatMul
from tensorkiln.ops.nn.conv_pool import Conv, Window, margins, unpadded

#: If no two neighbouring weights add up to more, x86's `pmaddubsw` cannot saturate its int16 sums.
LARGEST_SAFE_PAIR = 128
#: A float32 holds a sum of this many products of eight-bit integers exactly.
MAX_EXACT_PRODUCTS = 512


@dataclass(frozen=True)
class IntegerMatMul(Composite):
    """`MatMul` of uint8 by int8, summed exactly in int32."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        self.expect((a.dtype, b.dtype) == (UINT8, INT8), "uint8 and int8", a, b)
        return MatMul().infer(a._replace(dtype=INT32), b._replace(dtype=INT32))

    def reference(self, a: Array, b: Array) -> Array:
        return _wrapped(a.astype(np.float64) @ b.astype(np.float64))

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        return apply(MatMul(), cast(a, INT32), cast(b, INT32))


@dataclass(frozen=True)
class IntegerConv(Composite):
    """`Conv` of uint8 with int8, summed exactly in int32. The padding holds a scalar, the image's zero point."""

    windows: tuple[Window, ...]
    groups: int = 1

    def infer(self, x: TensorType, weights: TensorType, fill: TensorType) -> TensorType:
        self.expect((x.dtype, weights.dtype, fill) == (UINT8, INT8, (UINT8, ())), "uint8 and int8", x, weights, fill)
        return Conv(self.windows, self.groups).infer(x._replace(dtype=INT32), weights._replace(dtype=INT32))

    def reference(self, x: Array, weights: Array, fill: Array) -> Array:
        padded = Pad(*margins(self.windows)).reference(x, fill)
        conv = Conv(unpadded(self.windows), self.groups)
        return _wrapped(conv.reference(padded.astype(np.float64), weights.astype(np.float64)))

    def expand(self, x: Tensor, weights: Tensor, fill: Tensor) -> Tensor:
        padded = pad(x, *margins(self.windows), fill)
        return apply(Conv(unpadded(self.windows), self.groups), cast(padded, INT32), cast(weights, INT32))


def _wrapped(sums: Array) -> Array:
    """A float64 holds such sums exactly, and NumPy multiplies floats far faster than integers."""
    return sums.astype(np.int64).astype(np.int32)

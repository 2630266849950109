"""Block-quantised weights as the kernels of every target keep them: unsigned, with two 4-bit codes to a byte."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import UINT8
from tensorkiln.graph import Tensor


def codes_per_byte(codes: Tensor) -> int:
    """No byte is shared between two blocks."""
    return 2 if codes.dtype.bits <= 4 and codes.shape[1] % 2 == 0 else 1


def pack_codes(codes: Tensor, per_byte: int) -> Tensor:
    """The codes, made unsigned, as a matrix that packs `per_byte` neighbouring rows into a byte, the first lowest."""
    blocks, block, columns = codes.shape
    rows = blocks * block // per_byte
    unsigned = ops.reshape(ops.add(ops.cast(codes, UINT8), -codes.dtype.lowest), (rows, per_byte, columns))
    if per_byte == 2:
        unsigned = ops.add(ops.narrow(unsigned, 1, 0, 1), ops.multiply(ops.narrow(unsigned, 1, 1, 1), 16))
    return ops.reshape(unsigned, (rows, columns))

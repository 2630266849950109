"""Weight-only quantisation as ONNX spells it, with codes, scales and zero points apart, joined into a block format."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, UINT8, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.forms import Folded
from tensorkiln.ops.quantized.blocks import BlockWeight, block_matmul
from tensorkiln.ops.quantized.formats import BlockFormat, integer_format
from tensorkiln.ops.views import numbers

#: A format's block is a power of two between these. A longer run of one scale is cut, and the scale repeated.
_MIN_ELEMENTS, _MAX_ELEMENTS = 16, 256
#: A long run is padded to a multiple of this, so that the repeats stay few.
_LONG_ELEMENTS = 64


def weight_only_matmul(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, bits: int, run: int, *, quantizes: bool = False
) -> Tensor:
    """`[..., runs * run]` times the transpose of `(codes - zeros) * scales`, which are all constants.

    `packed` is `[rows, runs, bytes]` of unsigned codes, with each byte filled from its lowest bit. The scales and the
    zero points are `[rows, runs]`. Where a run is padded, zeros in `x` meet the padding.
    """
    _, runs = numbers(scales.shape)
    padded = run + -run % (_MIN_ELEMENTS if run <= _MAX_ELEMENTS else _LONG_ELEMENTS)
    weight = integer_weight(ops.pad_axis(packed, 2, 0, padded * bits // 8 - packed.shape[2]), scales, zeros, bits)
    floats = ops.pad_axis(ops.reshape(ops.cast(x, FLOAT32), (*x.shape[:-1], runs, run)), -1, 0, padded - run)
    y = block_matmul(ops.reshape(floats, (*x.shape[:-1], weight.columns)), weight, quantizes=quantizes)
    return ops.cast(y, x.dtype)


def integer_weight(packed: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> BlockWeight:
    """From the operands of `weight_only_matmul`, if its runs need no padding."""
    rows, runs, run_bytes = numbers(packed.shape)
    points, run = ops.value_of(zeros := ops.cast(zeros, UINT8)), run_bytes * 8 // bits
    zero = int(points[0, 0]) if points.min() == points.max() else None
    format = integer_format(bits, math.gcd(run, _MAX_ELEMENTS), scales.dtype, zero)
    return BlockWeight(ops.apply(JoinBlocks(format), packed, scales, zeros), format, rows, runs * run)


def pack_codes(codes: Tensor) -> tuple[Tensor, int]:
    """Codes of any type of up to eight bits, made unsigned and packed along the last axis, and the bits of each."""
    bits, unsigned = codes.dtype.bits, ops.add(ops.cast(codes, UINT8), -codes.dtype.lowest)
    per_byte = 8 // bits
    unsigned = ops.pad_axis(unsigned, -1, 0, -codes.shape[-1] % per_byte)
    places = ops.reshape(unsigned, (*codes.shape[:-1], unsigned.shape[-1] // per_byte, per_byte))
    packed = ops.index_axis(places, codes.rank, 0)
    for place in range(1, per_byte):
        packed = ops.add(packed, ops.multiply(ops.index_axis(places, codes.rank, place), 1 << place * bits))
    return packed, bits


@dataclass(frozen=True)
class JoinBlocks(Folded):
    """From the packed codes, the scales and the zero points of whole blocks to the rows of an `integer_format`."""

    format: BlockFormat

    def infer(self, packed: TensorType, scales: TensorType, zeros: TensorType) -> TensorType:
        assert self.format.codes
        rows, runs, run_bytes = numbers(packed.shape)
        self.expect(scales.shape == zeros.shape == (rows, runs), "one of each for a run", packed, scales, zeros)
        return TensorType(UINT8, (rows, self.format.row_bytes(runs * run_bytes * 8 // self.format.codes.bits)))

    def reference(self, packed: Array, scales: Array, zeros: Array) -> Array:
        format = self.format
        assert format.codes
        codes = packed.reshape(*scales.shape, -1, format.elements * format.codes.bits // 8)
        blocks, start = np.empty((*codes.shape[:-1], format.size), np.uint8), format.scale.dtype.itemsize
        blocks[..., :start] = scales.astype(format.scale.dtype.numpy)[..., None, None].view(np.uint8)
        blocks[..., start : start + codes.shape[-1]] = codes
        if format.minimum:
            blocks[..., -1] = zeros[..., None]
        return blocks.reshape(len(blocks), -1)

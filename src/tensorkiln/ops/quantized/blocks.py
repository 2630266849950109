"""Weights in block formats: the matmul by one, the embedding from one, and decoding one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32, INT64, UINT8, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, conversions
from tensorkiln.ops.forms import Composite, Folded, Map, Operand
from tensorkiln.ops.quantized.formats import BlockFormat, Factor, Field
from tensorkiln.sizes import Index


@dataclass(frozen=True)
class BlockWeight:
    """A matrix with a row for each output. `data` is a uint8 constant, `[rows, bytes of a row]`."""

    data: Tensor
    format: BlockFormat
    rows: int
    columns: int

    def take_rows(self, rows: Sequence[int] | Array) -> BlockWeight:
        return replace(self, data=ops.apply(TakeRows(), self.data, ops.constant(rows, INT64)), rows=len(rows))

    def narrow(self, start: int, rows: int) -> BlockWeight:
        return replace(self, data=ops.narrow(self.data, 0, start, rows), rows=rows)

    def decode(self) -> Tensor:
        """All of it, in fp32."""
        return decode_blocks(self.data, self.format)


def block_matmul(x: Tensor, weight: BlockWeight, *, quantizes: bool = True) -> Tensor:
    """From fp32 `[..., columns]` to `[..., rows]`. See `BlockMatMul`. Plain floats are multiplied in fp32."""
    return ops.apply(BlockMatMul((weight.format,), quantizes and bool(weight.format.codes)), x, weight.data)


def block_rows(weight: BlockWeight, ids: Tensor) -> Tensor:
    """An embedding: from integers `[...]` to fp32 `[..., columns]`."""
    rows = ops.apply(BlockRows(weight.format), weight.data, ops.reshape(ids, [ids.count]))
    return ops.reshape(rows, (*ids.shape, weight.columns))


def decode_blocks(data: Tensor, format: BlockFormat) -> Tensor:
    """From `[rows, bytes]` to `[rows, columns]` in fp32."""
    if not format.codes:
        return ops.cast(ops.apply(JoinBytes(format.scale.dtype), data), FLOAT32)
    return ops.apply(DecodeBlocks(format), data)


def transposed_blocks(data: Tensor, format: BlockFormat) -> Tensor:
    """`[columns, rows]`. Plain floats keep their type, since a GEMM upcasts them as it loads."""
    return ops.transpose(
        ops.apply(DecodeBlocks(format) if format.codes else JoinBytes(format.scale.dtype), data), (1, 0)
    )


@dataclass(frozen=True)
class BlockMatMul(Composite):
    """fp32 `[..., columns]` times the transposes of matrices that stay in blocks. The results lie side by side.

    The inputs are the rows and each matrix's bytes. With a `norm`, a gain for each column follows, and the rows are
    `norm(x) * gain`.
    """

    formats: tuple[BlockFormat, ...]
    #: Whether a kernel may round the rows to int8, with a scale for each 32 elements.
    quantizes: bool = False
    #: An RMS norm along the last axis.
    norm: ops.Normalize | None = None
    #: For a GLU: the activation of the first half of one matrix's results, which then multiplies the second half.
    gate: str | None = None

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        shapes = [DecodeBlocks(format).infer(data).shape for format, data in zip(self.formats, others, strict=False)]
        has_gain = others[len(shapes) :] == ((FLOAT32, x.shape[-1:]),) * bool(self.norm)
        fits = x.dtype is FLOAT32 and has_gain and {columns for _, columns in shapes} == {x.shape[-1]}
        self.expect(fits, "fp32 rows as long as the matrices'", x, *others)
        return TensorType(FLOAT32, (*x.shape[:-1], sum(rows for rows, _ in shapes) // (2 if self.gate else 1)))

    def reference(self, x: Array, *others: Array) -> Array:
        x = self.norm.reference(x) * others[-1] if self.norm else x
        y = np.concatenate([x @ each.decode(data).T for each, data in zip(self.formats, others, strict=False)], -1)
        half = y.shape[-1] // 2
        return ops.Elementwise(self.gate).reference(y[..., :half]) * y[..., half:] if self.gate else y

    def expand(self, x: Tensor, *others: Tensor) -> Tensor:
        x = ops.multiply(ops.apply(self.norm, x), others[-1]) if self.norm else x
        y = ops.matmul(x, ops.cast(ops.concat(list(map(transposed_blocks, others, self.formats)), 1), FLOAT32))
        if not self.gate:
            return y
        gates, values = (ops.narrow(y, -1, start, y.shape[-1] // 2) for start in (0, y.shape[-1] // 2))
        return ops.multiply(ops.elementwise(self.gate, gates), values)


@dataclass(frozen=True)
class BlockRows(Composite):
    """The rows of a matrix in blocks at a vector of indices, in fp32. The indices are as for `Gather`."""

    format: BlockFormat

    def infer(self, data: TensorType, ids: TensorType) -> TensorType:
        self.expect(ids.dtype.is_integer and ids.rank == 1, "a vector of integers", ids)
        return TensorType(FLOAT32, (*ids.shape, DecodeBlocks(self.format).infer(data).shape[1]))

    def reference(self, data: Array, ids: Array) -> Array:
        rows = np.broadcast_to(ids[:, None], (len(ids), data.shape[1]))
        return self.format.decode(ops.Gather((None, 1)).reference(data, rows))

    def expand(self, data: Tensor, ids: Tensor) -> Tensor:
        return decode_blocks(ops.take(data, ids, 0), self.format)


@dataclass(frozen=True)
class DecodeBlocks(Composite):
    format: BlockFormat

    def infer(self, data: TensorType) -> TensorType:
        size, elements = self.format.size, self.format.elements
        self.expect(data.dtype is UINT8 and data.rank == 2 and data.shape[1] % size == 0, "rows of whole blocks", data)
        return TensorType(FLOAT32, (data.shape[0], data.shape[1] // size * elements))

    def reference(self, data: Array) -> Array:
        return self.format.decode(data)

    def expand(self, data: Tensor) -> Tensor:
        format, shape = self.format, self.infer(data.type).shape
        assert format.codes
        count = data.shape[0] * (data.shape[1] // format.size)
        blocks = ops.reshape(data, (count, format.size))
        codes = ops.reshape(_integers(blocks, format.codes), (count, format.elements // format.group, format.group))
        codes = ops.take(ops.constant(format.table, FLOAT32), codes, 0) if format.table else ops.cast(codes, FLOAT32)
        weights = ops.multiply(_factors(blocks, format.scale), codes)
        return ops.reshape(ops.add(weights, _factors(blocks, format.minimum)) if format.minimum else weights, shape)


def _integers(blocks: Tensor, field: Field) -> Tensor:
    numbers = ops.scalar(0, INT32)
    for plane in reversed(field.planes):
        places, shifts = (ops.constant(each, INT32) for each in np.divmod(plane.offsets, 8))
        shifted = ops.elementwise("shift_right", ops.take(blocks, places, 1), ops.cast(shifts, UINT8))
        bits = ops.cast(ops.elementwise("and", shifted, (1 << plane.bits) - 1), INT32)
        numbers = ops.add(ops.multiply(numbers, 1 << plane.bits), bits)
    return ops.subtract(ops.elementwise("xor", numbers, field.zero) if field.is_signed else numbers, field.zero)


def _factors(blocks: Tensor, factor: Factor) -> Tensor:
    stored = ops.apply(JoinBytes(factor.dtype), ops.narrow(blocks, 1, factor.start, factor.dtype.itemsize))
    floats = ops.multiply(ops.cast(stored, FLOAT32), factor.times)
    if factor.multipliers:
        floats = ops.multiply(floats, ops.cast(_integers(blocks, factor.multipliers), FLOAT32))
    return ops.unsqueeze(floats, 2)


@dataclass(frozen=True)
class TakeRows(Folded):
    """It copies a row at a time, where the reference of `Gather` would index each byte."""

    def infer(self, data: TensorType, rows: TensorType) -> TensorType:
        return data._replace(shape=(*rows.shape, *data.shape[1:]))

    def reference(self, data: Array, rows: Array) -> Array:
        return np.asarray(data[rows])


@dataclass(frozen=True)
class JoinBytes(Map):
    """Reads the bytes along the last axis as little-endian floats."""

    dtype: DType

    def infer(self, data: TensorType) -> TensorType:
        self.expect(data.dtype is UINT8 and data.shape[-1] % self.dtype.itemsize == 0, "whole elements", data)
        return TensorType(self.dtype, (*data.shape[:-1], data.shape[-1] // self.dtype.itemsize))

    def reference(self, data: Array) -> Array:
        return np.ascontiguousarray(data).view(self.dtype.numpy)

    def element(self, k: KernelBuilder, index: Index, data: Operand) -> Value:
        dtype, first = self.dtype, index[-1] * self.dtype.itemsize
        bits = reduce(or_, (data[*index[:-1], first + n].to(dtype.raw) << 8 * n for n in range(dtype.itemsize)))
        return conversions.upcast(bits, dtype) if dtype.is_storage else bits.bitcast(dtype)

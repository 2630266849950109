"""What a declared tensor holds: its weights, dense, packed or sparse, and the real numbers that its codes stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT32, Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.tflite.file import Declaration, tensor_at
from tensorkiln.graph import Tensor
from tensorkiln.ops.quantized.qdq import dequantize, quantize

#: A sparse tensor may stand for this many times its stored elements, or for `_ALWAYS_DENSIFIED`.
_MAX_SPARSITY = 1024
_ALWAYS_DENSIFIED = 1 << 22


def constant(declared: Declaration, tensors: Sequence[Declaration]) -> Tensor:
    """In real numbers. One with no data is zeros."""
    if declared.data is None and is_quantized(declared):
        return ops.cast(stored(declared), FLOAT32)
    return to_real(stored(declared), declared, tensors)


def stored(declared: Declaration) -> Tensor:
    """A constant's elements as the file has them, which is as codes if it is quantised."""
    dtype, shape = declared.dtype, tuple(size or 0 for size in declared.shape)
    if declared.data is None:
        return ops.full(shape, 0, dtype)
    data, count = declared.data, math.prod(shape)
    if declared.sparsity:
        return ops.constant(_densified(_elements(data, dtype, len(data) // dtype.itemsize), shape, declared))
    if len(data) < (needed := -(-count * (8 if dtype is BOOL else dtype.bits) // 8)):
        raise ModelError(f"has {len(data):,} bytes for '{declared.name}', but {dtype}{list(shape)} takes {needed:,}")
    return ops.constant(_elements(data[:needed], dtype, count).reshape(shape))


def _elements(data: Array, dtype: DType, count: int) -> Array:
    if dtype is BOOL:
        return np.asarray(data != 0)
    if dtype.bits >= 8:
        return data[: count * dtype.itemsize].view(dtype.numpy)
    # The first element is in a byte's lowest bits.
    fields = data[:, None] >> np.arange(0, 8, dtype.bits, dtype=np.uint8)
    fields &= (1 << dtype.bits) - 1
    return np.asarray(fields.reshape(-1)[:count].view(dtype.numpy))


def _densified(values: Array, shape: tuple[int, ...], declared: Declaration) -> Array:
    """TACO's format (Kjolstad et al., OOPSLA 2017): a tree with a dense or a compressed level for each axis.

    The axes of a block come last, and `blockMap` names the axis that each of them divides.
    """
    sparsity, count = declared.sparsity, math.prod(shape)
    if count > max(_ALWAYS_DENSIFIED, _MAX_SPARSITY * len(values)):
        raise UnsupportedError(f"has '{declared.name}' with {count:,} elements, of which it stores {len(values):,}")
    try:
        levels = dict(zip(sparsity.traversalOrder.tolist(), sparsity.dimMetadata, strict=True))
        coordinates = dict(zip(levels, _coordinates(list(levels.values()), count), strict=True))
        for inner, axis in enumerate([] if sparsity.blockMap is None else sparsity.blockMap.tolist(), len(shape)):
            coordinates[axis] = coordinates[axis] * levels[inner].denseSize + coordinates[inner]
        dense = np.zeros(shape, values.dtype)
        dense[tuple(coordinates[axis] for axis in range(len(shape)))] = values
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"has sparse indices that do not fit '{declared.name}': {error}") from None
    return dense


def _coordinates(levels: Sequence[Any], limit: int) -> list[Array]:
    """Of each stored element, at each level."""
    columns: list[Array] = []
    for level in levels:
        parents, is_dense = len(columns[0]) if columns else 1, level.format == schema.DimensionType.DENSE
        children = np.full(parents, level.denseSize) if is_dense else np.diff(level.arraySegments.values.astype(int))
        if children.sum() > limit or level.denseSize > limit:
            raise ValueError(f"they list over {limit:,} elements")
        own = np.tile(np.arange(level.denseSize), parents) if is_dense else level.arrayIndices.values.astype(int)
        columns = [*(np.repeat(column, children) for column in columns), own]
    return columns


def is_quantized(declared: Declaration) -> bool:
    """Old converters record a range, or a scale of zero, for tensors that are plain integers or floats."""
    parameters = declared.quantization
    if parameters is None or not declared.type_name.startswith(("int", "uint")):
        return False
    return bool(parameters.detailsType) or (parameters.scale is not None and bool(parameters.scale.any()))


def are_alike(a: Declaration, b: Declaration) -> bool:
    """Whether both have one scale and one zero point, and the same codes stand for the same numbers."""
    if not is_quantized(a) or not is_quantized(b) or a.type_name != b.type_name:
        return False
    p, q = a.quantization, b.quantization
    is_uniform = not p.detailsType and len(p.scale) == 1
    return is_uniform and np.array_equal(p.scale, q.scale) and np.array_equal(p.zeroPoint, q.zeroPoint)


def scale_and_zero(declared: Declaration, rank: int) -> tuple[Tensor, Tensor]:
    """They broadcast to a tensor of that rank."""
    parameters, dtype = declared.quantization, declared.dtype
    if parameters.detailsType:
        raise UnsupportedError(f"has '{declared.name}' in a kind of quantisation that is not supported")
    zeros = np.zeros(1, int) if parameters.zeroPoint is None or not len(parameters.zeroPoint) else parameters.zeroPoint
    if not dtype.lowest <= zeros.min() <= zeros.max() <= dtype.highest or not np.isfinite(parameters.scale).all():
        raise ModelError(f"has '{declared.name}' with a scale that is not finite, or a zero point outside {dtype}")
    # Some converters give a bias the axis of its layer's weights.
    axis = parameters.quantizedDimension if rank > 1 else 0

    def broadcastable(values: Array, dtype: DType) -> Tensor:
        if (values == values[0]).all():
            return ops.constant(values[0].item(), dtype)
        if not 0 <= axis < min(rank, len(declared.shape)) or declared.shape[axis] != len(values):
            raise ModelError(f"has {len(values)} scales or zero points for axis {axis} of '{declared.name}'")
        return ops.along(ops.constant(values.astype(dtype.numpy, copy=False)), axis, rank)

    return broadcastable(parameters.scale, FLOAT32), broadcastable(zeros, dtype)


def to_real(codes: Tensor, declared: Declaration, tensors: Sequence[Declaration]) -> Tensor:
    """`tensors` are the subgraph's, among which block-wise quantisation keeps its scales."""
    if not is_quantized(declared):
        return codes
    if not isinstance(blocks := declared.quantization.details, schema.BlockwiseQuantizationT):
        return dequantize(codes, *scale_and_zero(declared, codes.rank))
    *rows, depth = codes.shape
    if blocks.blockSize < 1 or depth % blocks.blockSize != 0:
        raise ModelError(f"cannot split the rows of '{declared.name}' into blocks of {blocks.blockSize}")
    coarse = [*rows, depth // blocks.blockSize]

    def per_block(index: int, dtype: DType) -> Tensor:
        values = stored(tensor_at(tensors, index))
        ops.require_equal(values.count, codes.count // blocks.blockSize, "has {0} scales or zero points for {1} blocks")
        return ops.cast(ops.reshape(values, [*coarse, 1]), dtype)

    zeros = None if blocks.zeroPoints < 0 else per_block(blocks.zeroPoints, codes.dtype)
    real = dequantize(ops.reshape(codes, [*coarse, blocks.blockSize]), per_block(blocks.scales, FLOAT32), zeros)
    return ops.reshape(real, codes.shape)


def to_codes(real: Tensor, declared: Declaration) -> Tensor:
    if not is_quantized(declared):
        return real
    return quantize(ops.cast(real, FLOAT32), *scale_and_zero(declared, real.rank))

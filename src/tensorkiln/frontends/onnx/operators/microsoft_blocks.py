"""ONNX Runtime's operators on block-quantised weights, whose codes are packed several to a byte."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64, UINT8, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.resize import CoordinateMap, resize_nearest
from tensorkiln.ops.quantized.qdq import dequantize
from tensorkiln.ops.quantized.weight_only import pack_codes, weight_only_matmul
from tensorkiln.sizes import Size

_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
#: What bitsandbytes's codes stand for: FP4, and NormalFloat (Dettmers et al., "QLoRA", NeurIPS 2023).
_CODEBOOKS = (
    (*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES),
    (
        *(-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.079580300, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1),
    ),
)


def _shaped(x: Tensor, shape: sizes.Shape, what: str) -> Tensor:
    ops.require_equal(x.count, sizes.product(shape), f"got {{0}} elements of {what}, but needs {{1}}")
    return ops.reshape(x, shape)


def fields(packed: Tensor, bits: int) -> Tensor:
    """The codes along the last axis. Each byte is filled from its lowest bit."""
    if bits == 8:
        return packed
    shifted = ops.elementwise("shift_right", ops.unsqueeze(packed, packed.rank), ops.constant(range(0, 8, bits), UINT8))
    codes = ops.cast(ops.elementwise("and", shifted, (1 << bits) - 1), DType.of(f"uint{bits}"))
    return ops.reshape(codes, ops.with_axis(packed.shape, -1, packed.shape[-1] * (8 // bits)))


def unpacked(packed: Tensor, bits: int, rows: int, length: int, what: str) -> Tensor:
    """`[rows, length]` codes. Each row starts a new byte."""
    if packed.dtype is not UINT8:
        raise ModelError(f"needs {what} of type uint8, but got {packed.dtype}")
    return ops.narrow(fields(_shaped(packed, (rows, -(-length * bits // 8)), what), bits), 1, 0, length)


def block_quantized_matrix(codes: Tensor, scales: Tensor, zeros: Tensor | None, block: int) -> Tensor:
    """The floats for rows of whole blocks, spelt so that a product keeps the codes. Zero points may be floats."""
    rows, length = codes.shape
    codes = ops.reshape(codes, (rows, length // block, block))
    scales = _shaped(scales, (rows, length // block, 1), "scales")
    zeros = _shaped(zeros, scales.shape, "zero points") if zeros else ops.scalar(1 << codes.dtype.bits - 1, codes.dtype)
    if zeros.dtype is codes.dtype:
        return ops.reshape(dequantize(codes, scales, zeros), (rows, length))
    return ops.reshape(ops.multiply(ops.subtract(ops.cast(codes, zeros.dtype), zeros), scales), (rows, length))


def _matrix_sizes(node: SourceNode) -> tuple[int, int, int]:
    depth, columns, block = map(node.integer, ("K", "N", "block_size"))
    if min(depth, columns, block) < 1 or block % 8:
        raise ModelError(f"needs a positive K and N and blocks of whole bytes, but got {depth}, {columns} and {block}")
    return depth, columns, block


@converter("MatMulNBits", domain=MICROSOFT, limits="2, 4 or 8 bits, and no `weight_prepacked`.")
def matmul_n_bits(
    node: SourceNode,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if (bits := node.integer("bits", 4)) not in (2, 4, 8) or node.flag("weight_prepacked"):
        raise UnsupportedError("is supported with 2, 4 or 8 bits, and without weight_prepacked")
    depth, columns, block = _matrix_sizes(node)
    ops.require_equal(x.shape[-1] if x.rank else 0, depth, "got rows of {0} elements, but its weights are for {1}")
    # Only level 4 lets the activations be int8. The others ask for floats, of which fp32 is the most exact.
    blocks, quantizes = -(-depth // block), node.integer("accuracy_level", 0) == 4
    codes = unpacked(packed, bits, columns, blocks * block, "weights")
    if zeros is not None and zeros.dtype is UINT8:
        zeros = unpacked(zeros, bits, columns, blocks, "zero points")
    if groups is not None:
        x, codes, owners = _regrouped(node, x, codes, groups)
        scales = ops.take(_shaped(scales, (columns, blocks), "scales"), owners, 1)
        zeros = zeros and ops.take(_shaped(zeros, (columns, blocks), "zero points"), owners, 1)
    elif blocks * block > depth:
        # What fills the last block is arbitrary, and meets zeros.
        x = ops.pad_axis(x, -1, 0, blocks * block - depth)
    matrix = block_quantized_matrix(codes, scales, zeros, block)
    if matrix.is_constant and x.dtype.computed is FLOAT32 and (zeros is None or zeros.dtype is codes.dtype):
        shape = columns, codes.shape[1] // block
        packed = packed if groups is None else pack_codes(codes)[0]
        zeros = ops.reshape(zeros, shape) if zeros else ops.full(shape, 1 << bits - 1, UINT8)
        parts = ops.reshape(packed, (*shape, block * bits // 8)), ops.reshape(scales, shape), zeros
        y = weight_only_matmul(x, *parts, bits, block, quantizes=quantizes)
    else:
        y = ops.matmul(x, ops.transpose(matrix, (1, 0)))
    return y if bias is None else ops.add(y, bias)


def _regrouped(node: SourceNode, x: Tensor, codes: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """GPTQ's activation order gives each position along the depth any group's scale.

    Both operands are reordered so that each block lies in one group, whose number comes third. Zeros fill up `x`.
    """
    depth, _, block = _matrix_sizes(node)
    count = -(-depth // block)
    numbers = node.known(ops.reshape(groups, [groups.count]))[:depth]
    if len(numbers) < depth or not ((numbers >= 0) & (numbers < count)).all():
        raise ModelError(f"needs g_idx to give each of {depth} positions a group from 0 to {count - 1}")
    members = [np.flatnonzero(numbers == group) for group in range(count)]
    order = np.concatenate([np.pad(each, (0, -len(each) % block), constant_values=depth) for each in members])
    x = ops.take(ops.pad_axis(x, -1, 0, 1) if len(order) > depth else x, ops.constant(order, INT64), x.rank - 1)
    codes = ops.take(codes, ops.constant(np.minimum(order, depth - 1), INT64), 1)
    return x, codes, ops.constant(numbers[order[::block]], INT64)


@converter(
    "MatMulBnb4",
    domain=MICROSOFT,
    limits="Its weights are expanded to floats when the model is compiled.",
    ignorable=["training_mode"],
)
def codebook_matmul(node: SourceNode, x: Tensor, packed: Tensor, maxima: Tensor) -> Tensor:
    """Blocks run through the whole `[N, K]` matrix, and a byte's first code is its high half."""
    (depth, columns, block), kind = _matrix_sizes(node), node.integer("quant_type")
    if kind not in (0, 1):
        raise ModelError(f"needs quant_type to be 0 (FP4) or 1 (NF4), but it is {kind}")
    count = depth * columns
    pairs = ops.flip(unpacked(packed, 4, -(-count // 2), 2, "weights"), 1)
    codes = ops.narrow(ops.reshape(ops.cast(pairs, UINT8), [pairs.count]), 0, 0, count)
    values = ops.take(ops.constant(_CODEBOOKS[kind], maxima.dtype), ops.cast(codes, INT64), 0)
    scales = _repeated(_shaped(maxima, (-(-count // block),), "absmax"), 0, block, count)
    weights = ops.reshape(ops.multiply(values, scales), (columns, depth))
    return ops.matmul(x, ops.transpose(weights, (1, 0)) if node.flag("transB", True) else weights)


def _repeated(parameter: Tensor, axis: int, block: Size, length: Size) -> Tensor:
    """From one for each block along the axis to one for each element."""
    return resize_nearest(parameter, axis, CoordinateMap(length, 1, 0, block), "floor")


@converter("GatherBlockQuantized", domain=MICROSOFT, ignorable=["bits"])
def gather_blocks(
    node: SourceNode, table: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    """Only what is gathered is unpacked. An index out of range gives zeros."""
    require_rank(scales, "scales", table.rank)
    axis, blocked = node.axis(table.rank, "gather_axis", default=0), node.axis(table.rank, "quantize_axis", default=1)
    bits = node.integer("bits", 4) if table.dtype is UINT8 else 8
    if bits not in (2, 4, 8) or (bits < 8 and axis == table.rank - 1):
        raise ModelError(f"needs 2, 4 or 8 bits, packed along an axis that it does not gather, but has {bits}")
    shape = ops.with_axis(table.shape, -1, table.shape[-1] * (8 // bits))
    if (block := node.integer("block_size", 128)) < 0:
        raise ModelError(f"needs a block_size that is not negative, but it is {block}")
    span: Size = block or shape[blocked]
    coarse = ops.with_axis(shape, blocked, sizes.ceil_divide(shape[blocked], span))

    length, wanted = shape[axis], ops.reshape(ops.cast(indices, INT64), [indices.count])
    is_inside = ops.elementwise("and", ops.less_equal(-length, wanted), ops.less(wanted, length))
    rows = ops.select(is_inside, ops.select(ops.less(wanted, 0), ops.add(wanted, length), wanted), 0)

    def gathered(parameter: Tensor) -> Tensor:
        return ops.take(_repeated(ops.broadcast_to(parameter, coarse), blocked, span, shape[blocked]), rows, axis)

    codes = fields(ops.take(table, rows, axis), bits)
    if not codes.dtype.is_integer:
        y = ops.cast(ops.multiply(ops.cast(codes, FLOAT32), ops.upcast(gathered(scales))), scales.dtype)
    elif zeros is not None:
        zeros = fields(zeros, bits)
        ops.require(sizes.at_most(coarse[-1], zeros.shape[-1]), "has too few zero points for its blocks")
        y = dequantize(codes, gathered(scales), gathered(ops.narrow(zeros, -1, 0, coarse[-1])))
    else:
        y = dequantize(codes, gathered(scales), ops.scalar(1 << bits - 1 if table.dtype is UINT8 else 0, codes.dtype))
    y = ops.select(ops.along(is_inside, axis, y.rank), y, 0)
    return ops.reshape(y, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))

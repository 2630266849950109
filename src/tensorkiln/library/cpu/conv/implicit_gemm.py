"""Convolution of any rank as an implicit GEMM, on channels-last tensors: rows are pixels, and columns are filters.

An indirection buffer holds the address that each tap of each pixel reads, and points at a row of the fill value for the
padding (Dukhan, "The Indirect Convolution Algorithm", 2019).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16, BOOL, UINT8
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value, where
from tensorkiln.library.cpu.gemm.blocking import Gemm
from tensorkiln.library.cpu.gemm.loops import build_gemm
from tensorkiln.library.cpu.gemm.microkernels import MULTIPLY_ADD, choose_tile, microkernel_of
from tensorkiln.library.cpu.gemm.operands import RightOperand, label, left_operand
from tensorkiln.library.cpu.gemm.packing import pack_panels, pad_axis
from tensorkiln.library.cpu.partition import Chunk
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Prefetching, Read, as_stored, channels_last
from tensorkiln.ops.nn.conv_pool import margins, unpadded, window_sources
from tensorkiln.ops.quantized.matmul import IntegerConv
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Size, unflatten
from tensorkiln.targets import Target

#: With fewer channels than this, a tap is too short to pay for looking up its address.
_FEW_CHANNELS = 16
#: A layer that widens its input, and sums no more than this, waits for the memory of its results and their residuals.
_MAX_PREFETCHING_DEPTH = 256


def plan_16_bit_conv(node: Node, target: Target) -> Plan | None:
    """One for which the passes have chosen 16-bit products, and so no faster algorithm in float."""
    assert isinstance(node.operator, ops.Conv)
    is_chosen = node.operator.arithmetic and microkernel_of(node, target) is not MULTIPLY_ADD
    return plan_conv(node, target) if is_chosen else None


def plan_conv(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    (image, weights), windows, groups = node.inputs[:2], node.operator.windows, node.operator.groups
    dtype, rank, microkernel = node.output.dtype.computed, image.rank, microkernel_of(node, target)
    if dtype.bits < 32 or not all(isinstance(size, int) and size for size in weights.shape):
        return None
    flops = 2 * sizes.product(weights.shape[1:]) * node.output.count
    if image.dtype is UINT8:
        image, weights = _pad_groups(image, groups, microkernel.word), pad_axis(weights, 1, microkernel.word)
    image, fill = left_operand(image, microkernel), left_operand(fill_of(node), microkernel)
    # Even weights that are inputs are packed by the graph here, so no task would round them.
    weights = ops.cast(weights, BFLOAT16) if microkernel.right is BFLOAT16 else as_stored(weights)
    filters, depth, *window_shape = numbers(weights.shape)

    # Once the padding is really there, the taps along the last axis are one run of memory.
    merges_taps = depth < _FEW_CHANNELS and groups == 1 and windows[-1].dilation == 1 and window_shape[-1] > 1
    if merges_taps:
        image, windows = ops.pad(image, *margins(windows), fill), unpadded(windows)
        depth, window_shape[-1] = depth * window_shape[-1], 1

    pixels = (node.output.shape[0], *node.output.shape[2:])
    columns, taps = filters // groups, math.prod(window_shape)
    by_tap = ops.reshape(ops.transpose(weights, channels_last(rank)), (groups, columns, taps, depth))
    by_tap = pad_axis(by_tap, -1, microkernel.word)
    matrices = ops.move_axis(ops.reshape(by_tap, (groups, columns, taps * by_tap.shape[-1])), 1, 2)
    right = RightOperand.of(node, matrices, microkernel, target)
    tile = choose_tile(target, dtype, columns, right.microkernel)
    gemm = Gemm(tile, (groups,), sizes.product(pixels), columns, depth, taps)

    waits_for_results = taps * depth <= min(columns, _MAX_PREFETCHING_DEPTH)

    def build(
        k: KernelBuilder, epilogue: Epilogue, x: Accessor, panels: Accessor, padding: Accessor, *terms: Accessor
    ) -> None:
        store = epilogue(channels_last(rank))

        def locate_row(group: Index, row: Size) -> Iterator[tuple[Size, Value]]:
            batch, *position = unflatten(row, pixels)
            for tap in k.loops(window_shape):
                address = tap_address(k, x, windows, (batch, group[0] * depth, *position), tap, padding)
                yield sizes.flatten(tap, window_shape), address

        def index_of(group: Index, row: Size, column: Size) -> Index:
            batch, *position = unflatten(row, pixels)
            return batch, group[0] * columns + column, *position

        def finish(group: Index, row: Size, column: Size, total: Value) -> None:
            store(index_of(group, row, column), total)

        def prefetch(group: Index, row: Size, column: Size) -> None:
            if isinstance(store, Prefetching):
                store.prefetch(index_of(group, row, column))

        def find_k_block(group: Index, panel: Size, steps: Chunk) -> Pointer:
            return panels.pointer((*group, panel, steps.start, 0))

        build_gemm(
            k,
            gemm,
            locate_row,
            find_k_block,
            finish,
            left=x.storage,
            terms=right.bind(terms),
            prefetch=prefetch if waits_for_results else None,
        )

    reads = [
        Read(image, order=channels_last(rank), dense_axes=2 if merges_taps else 1, upcasts=True),
        Read.dense(pack_panels(right.matrices, tile)),
        Read.dense(ops.broadcast_to(fill, [depth])),
        *right.reads,
    ]
    return Plan(label(microkernel, "conv"), reads, build, flops)


def tap_address(
    k: KernelBuilder, x: Accessor, windows: Sequence[ops.Window], output: Index, tap: Index, padding: Accessor
) -> Value:
    """An entry of the indirection buffer: where a tap reads for an output pixel, which may be in the padding."""
    image, channel, *position = output
    address = x.pointer((image, channel, *window_sources(windows, tuple(position), tap))).integer
    is_inside = sizes.product(map(ops.Window.is_inside, windows, position, tap, x.shape[2:]))
    return address if is_inside == 1 else where(k.value(is_inside, BOOL), address, padding.pointer((0,)).integer)


def fill_of(conv: Node) -> Tensor:
    """The scalar that a convolution's padding holds."""
    return conv.inputs[2] if isinstance(conv.operator, IntegerConv) else ops.scalar(0, conv.inputs[0].dtype)


def _pad_groups(image: Tensor, groups: int, multiple: int) -> Tensor:
    """With channels of zeros at the end of each group, up to a multiple."""
    batch, channels, *space = image.shape
    if channels // groups % multiple == 0:
        return image
    padded = pad_axis(ops.reshape(image, (batch, groups, channels // groups, *space)), 2, multiple)
    return ops.reshape(padded, (batch, groups * padded.shape[2], *space))

"""Direct convolution of any rank on channels-last tensors, as a product whose rows are pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.library.cpu.product import Product, multiply, pack_panels
from tensorkiln.library.cpu.tiles import choose_tile
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, channels_last
from tensorkiln.ops.views import numbers
from tensorkiln.ops.windows import window_sources
from tensorkiln.sizes import Index, Size, unflatten
from tensorkiln.targets import Target

#: With fewer channels than this, a tap is too short to pay for looking up its address.
_FEW_CHANNELS = 16


def plan_conv(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv)
    (image, weights), windows, groups = node.inputs, node.operator.windows, node.operator.groups
    dtype, rank = image.dtype.computed, image.rank
    if dtype.bits < 32 or not all(isinstance(size, int) and size for size in weights.shape):
        return None
    filters, depth, *window_shape = numbers(weights.shape)
    image = ops.cast(image, dtype)

    # Once the padding is really there, the taps along the last axis are one run of memory.
    joins_taps = depth < _FEW_CHANNELS and groups == 1 and windows[-1].dilation == 1 and window_shape[-1] > 1
    if joins_taps:
        image = ops.pad(image, (0, 0, *(w.before for w in windows)), (0, 0, *(w.after for w in windows)))
        windows = tuple(window._replace(before=0, after=0) for window in windows)
        depth, window_shape[-1] = depth * window_shape[-1], 1

    pixels = (node.output.shape[0], *node.output.shape[2:])
    columns, taps = filters // groups, math.prod(window_shape)
    tile = choose_tile(target, dtype, columns)
    product = Product(tile, (groups,), sizes.product(pixels), columns, depth, taps)
    matrices = ops.reshape(ops.transpose(weights, channels_last(rank)), (groups, columns, taps * depth))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, panels: Source, zeros: Source) -> None:
        store = epilogue(channels_last(rank))

        def locate_row(group: Index, row: Size) -> Iterator[tuple[Size, Value]]:
            batch, *places = unflatten(row, pixels)
            for tap in k.loops(window_shape):
                address = x.pointer((batch, group[0] * depth, *window_sources(windows, tuple(places), tap))).integer
                is_inside = sizes.product(map(ops.Window.is_inside, windows, places, tap, x.shape[2:]))
                if is_inside != 1:
                    address = where(k.value(is_inside, BOOL), address, zeros.pointer((0,)).integer)
                yield sizes.flatten(tap, window_shape), address

        def finish(group: Index, row: Size, column: Size, total: Value) -> None:
            batch, *places = unflatten(row, pixels)
            store((batch, group[0] * columns + column, *places), total)

        multiply(
            k,
            product,
            locate_row,
            lambda group, panel, steps: panels.pointer((*group, panel, steps.start, 0)),
            finish,
        )

    reads = [
        Read(image, order=channels_last(rank), dense_axes=2 if joins_taps else 1),
        Read.dense(pack_panels(ops.move_axis(matrices, 1, 2), tile)),
        Read.dense(ops.constant(np.zeros(depth, dtype.numpy))),
    ]
    return Plan("conv", reads, build, 2 * taps * depth * node.output.count)

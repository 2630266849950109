"""Depthwise convolution and its weights' gradient. Vectors and neighbouring work-items run along the channels."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.library.depthwise import add_line, is_unrollable
from tensorkiln.library.gpu.conv import read_image
from tensorkiln.library.gpu.partition import is_filled_by, lanes_dividing, spread, with_lane
from tensorkiln.library.gpu.reduction import Sums
from tensorkiln.library.plan import Epilogue, Order, Plan, Read, Source, channels_last
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.nn.conv_pool import window_sources
from tensorkiln.ops.quantized.matmul import IntegerConv
from tensorkiln.sizes import Index
from tensorkiln.targets import Target

#: Neighbouring pixels that share their loads, if enough work-items remain.
_RUN = 4


def plan_depthwise(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    (image, weights, *fill), (*outer_windows, window) = node.inputs, node.operator.windows
    batches, channels, *outer_space, width = node.output.shape
    is_depthwise, dtype = node.operator.groups == channels == image.shape[1] != 1, node.output.dtype.computed
    if not is_depthwise or not is_unrollable(window):
        return None
    lanes = lanes_dividing(channels)
    run = _RUN if is_filled_by(target, node.output.count // (4 * lanes * _RUN)) else 1

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, filters: Source, *padding: Source) -> None:
        store = epilogue(channels_last(image.rank))
        outside = padding[0][()].to(dtype) if padding else k.value(0, dtype)
        for batch, *places, block, vector in spread(
            k, (batches, *outer_space, sizes.ceil_divide(width, run), channels // lanes)
        ):
            with k.vector(lanes):
                (channel,) = with_lane(k, (vector,), (channels,))
                sums = [k.variable(0, dtype) for _ in range(run)]
                for tap in k.loops([each.size for each in outer_windows]):
                    line = window_sources(outer_windows, tuple(places), tap)

                    def load(offset: int) -> Value:
                        place = (*line, window.source(block * run, 0) + offset)
                        return k.inside(place, x.shape[2:], lambda at: x[batch, channel, *at].to(dtype), outside)

                    add_line(window, sums, load, lambda last: filters[channel, 0, *tap, last].to(dtype))
                for pixel, total in enumerate(sums):
                    with k.when(sizes.less(block * run + pixel, width)):
                        store((batch, channel, *places, k.let(block * run + pixel, below=width)), total.get())

    reads = [read_image(image), Read(weights, order=(*range(1, image.rank), 0), dense_axes=1), *map(Read, fill)]
    return Plan("depthwise conv", reads, build, 2 * sizes.product(weights.shape[2:]) * node.output.count)


def plan_depthwise_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows = node.inputs, node.operator.windows
    if not node.operator.groups == image.shape[1] == gradient.shape[1] != 1 or image.dtype.computed is not FLOAT32:
        return None
    rank = len(windows)
    space = (*node.output.shape[2:], gradient.shape[0], *gradient.shape[2:], gradient.shape[1])

    def terms(at: Index, x: Source, y: Source) -> list[Value]:
        tap, batch, places, channel = at[:rank], at[rank], at[rank + 1 : -1], at[-1]
        slope = y[batch, channel, *places]
        k, sources = slope.builder, window_sources(windows, places, tap)
        return [slope * k.inside(sources, x.shape[2:], lambda place: x[batch, channel, *place], k.value(0, FLOAT32))]

    def orders(x: Source, y: Source) -> tuple[Order, Order]:
        return tuple(range(len(space))), (*range(1, image.rank), 0)

    sums = Sums(space, range(rank, len(space) - 1), terms, lambda row: [(row[-1], 0, *row[:rank])], orders)
    return sums.plan("depthwise weight gradient", node.output, [read_image(image), read_image(gradient)], target, 2)

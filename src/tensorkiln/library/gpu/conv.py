"""Convolutions and their weight gradients on GPUs, with channels last.

Dense ones are implicit GEMMs, whose loads compute each tap's pixel (Chetlur et al., "cuDNN", 2014). In depthwise ones,
vectors and neighbouring work-items run along the channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.depthwise import accumulate_row, is_unrollable
from tensorkiln.library.gpu.gemm.loops import Gemm
from tensorkiln.library.gpu.gemm.matmul import gains_from_half, wants_depth_innermost
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.gpu.partition import gpu_of, is_filled_by, lanes_dividing, parallel_for, with_lane
from tensorkiln.library.gpu.reduction import GpuRowReduction
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Read, as_stored, channels_last, innermost
from tensorkiln.library.reduction import Reduction
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.nn.conv_pool import Window, window_sources
from tensorkiln.ops.quantized.matmul import IntegerConv
from tensorkiln.sizes import Index, Size
from tensorkiln.targets import Target

#: An image with fewer channels than this is read as it lies, since a copy would not make its loads much wider.
_FEW_CHANNELS = 8
#: The fewest 16-bit channels that are worth a matrix unit's load.
_MIN_LANES = 4


def plan_conv(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    (image, weights, *fill), windows, groups = node.inputs, node.operator.windows, node.operator.groups
    if node.output.dtype.computed.bits != 32:
        return None
    weights = as_stored(weights)
    prefers_half = gains_from_half(weights, sizes.product(weights.shape[1:]), target)
    # Channels of zeros make each pixel a whole vector.
    if pads := prefers_half and groups == 1 and weights.shape[1] % _MIN_LANES != 0:
        image, weights = (ops.pad_axis(x, 1, 0, -x.shape[1] % _MIN_LANES) for x in (image, weights))
    filters, channels = weights.shape[0] // groups, weights.shape[1]
    target = _for_channels(target, channels)
    pixels, depth = (node.output.shape[0], *node.output.shape[2:]), (*weights.shape[2:], channels)

    def operands(group: Index, x: Accessor, w: Accessor, *padding: Accessor) -> tuple[Matrix, Matrix]:
        def input_element(pixel: Index, step: Index) -> tuple[Pointer, Size]:
            return locate_tap(x, windows, pixel, step[:-1], group[0] * channels + step[-1])

        def weight(column: Index, step: Index) -> tuple[Pointer, Size]:
            return w.pointer((group[0] * filters + column[0], step[-1], *step[:-1])), 1

        return (
            Matrix(pixels, depth, input_element, x.storage, True, padding[0][()] if padding else 0),
            Matrix((filters,), depth, weight, w.storage, innermost(w.order, w.shape) != 0),
        )

    def result_index(group: Index, pixel: Index, column: Index) -> Index:
        return (pixel[0], group[0] * filters + column[0], *pixel[1:])

    gemm = Gemm((groups,), pixels, (filters,), depth, operands, result_index, channels_last(image.rank))
    order = channels_last(image.rank)
    order = order if wants_depth_innermost(weights.dtype, target) else (*order[1:], 0)
    # Weights that change are read in place if that is along their filters or their channels.
    is_pointwise = sizes.product(weights.shape[2:]) == 1
    weights_read = Read(weights) if is_pointwise and not weights.is_constant else Read(weights, False, order, 1, True)
    image_read = read_image(image)._replace(prefers_half=prefers_half)
    image_read = image_read._replace(dense_axes=1) if pads else image_read
    return gemm.plan("conv", node.output, [image_read, weights_read, *map(Read, fill)], target)


def plan_weight_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows, groups = node.inputs, node.operator.windows, node.operator.groups
    if node.output.dtype.computed.bits != 32:
        return None
    filters, channels = node.output.shape[0] // groups, node.output.shape[1]
    pixels, columns = (gradient.shape[0], *gradient.shape[2:]), (*node.output.shape[2:], channels)

    def operands(group: Index, x: Accessor, y: Accessor) -> tuple[Matrix, Matrix]:
        def gradient_element(row: Index, pixel: Index) -> tuple[Pointer, Size]:
            return y.pointer((pixel[0], group[0] * filters + row[0], *pixel[1:])), 1

        def input_element(column: Index, pixel: Index) -> tuple[Pointer, Size]:
            return locate_tap(x, windows, pixel, column[:-1], group[0] * channels + column[-1])

        left = Matrix((filters,), pixels, gradient_element, y.storage, False)
        return left, Matrix(columns, pixels, input_element, x.storage, False)

    def result_index(group: Index, row: Index, column: Index) -> Index:
        return (group[0] * filters + row[0], column[-1], *column[:-1])

    gemm = Gemm((groups,), (filters,), columns, pixels, operands, result_index, channels_last(image.rank))
    reads = [read_image(image), read_image(gradient)]
    return gemm.plan("conv weight gradient", node.output, reads, _for_channels(target, channels))


def _for_channels(target: Target, channels: Size) -> Target:
    """Few channels are gathered one element at a time, and 3xTF32 has no registers left for so many addresses."""
    is_thin = sizes.proves_at_most(channels, _FEW_CHANNELS - 1)
    return replace(target, gpu=replace(gpu_of(target), has_fast_tf32=False)) if is_thin else target


def read_image(image: Tensor) -> Read:
    is_thin = sizes.proves_at_most(image.shape[1], _FEW_CHANNELS - 1)
    return Read(image, order=channels_last(image.rank), dense_axes=int(not is_thin), upcasts=True)


def locate_tap(x: Accessor, windows: Sequence[Window], pixel: Index, tap: Index, channel: Size) -> tuple[Pointer, Size]:
    """Where a tap falls for a pixel of the result, and whether that is inside the image."""
    batch, position = pixel[0], pixel[1:]
    is_inside = sizes.product(map(Window.is_inside, windows, position, tap, x.shape[2:]))
    return x.pointer((batch, channel, *window_sources(windows, position, tap))), is_inside


#: Neighbouring pixels that share their loads, if enough work-items remain.
_RUNS = (4, 7, 8)


def plan_depthwise(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    (image, weights, *fill), (*outer_windows, window) = node.inputs, node.operator.windows
    batches, channels, *outer_space, width = node.output.shape
    is_depthwise, dtype = node.operator.groups == channels == image.shape[1] != 1, node.output.dtype.computed
    if not is_depthwise or not is_unrollable(window):
        return None
    lanes = lanes_dividing(channels)
    runs = (run for run in _RUNS if is_filled_by(target, node.output.count // (4 * lanes * run)))
    # A run of pixels loads its own inputs, those of the window's overhang, and the weights.
    loads = {run: sizes.ceil_divide(width, run) * (run * window.stride + 2 * window.size) for run in runs}
    run = min(loads, key=lambda run: sizes.guess(loads[run]), default=1)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, filters: Accessor, *padding: Accessor) -> None:
        store = epilogue(channels_last(image.rank))
        outside = padding[0][()].to(dtype) if padding else k.value(0, dtype)
        units = (batches, *outer_space, sizes.ceil_divide(width, run), channels // lanes)
        for batch, *position, block, vector in parallel_for(k, units):
            with k.vector(lanes):
                (channel,) = with_lane(k, (vector,), (channels,))
                sums = [k.variable(0, dtype) for _ in range(run)]
                for tap in k.loops([each.size for each in outer_windows]):
                    line = window_sources(outer_windows, tuple(position), tap)

                    def load(offset: int) -> Value:
                        source = (*line, window.source(block * run, 0) + offset)
                        return k.inside(source, x.shape[2:], lambda at: x[batch, channel, *at].to(dtype), outside)

                    accumulate_row(window, sums, load, lambda last: filters[channel, 0, *tap, last].to(dtype))
                for pixel, total in enumerate(sums):
                    with k.when(sizes.less(block * run + pixel, width)):
                        store((batch, channel, *position, k.let(block * run + pixel, below=width)), total.get())

    reads = [read_image(image), Read(weights, order=(*range(1, image.rank), 0), dense_axes=1), *map(Read, fill)]
    return Plan("depthwise conv", reads, build, 2 * sizes.product(weights.shape[2:]) * node.output.count)


def plan_depthwise_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows = node.inputs, node.operator.windows
    if not node.operator.groups == image.shape[1] == gradient.shape[1] != 1 or image.dtype.computed is not FLOAT32:
        return None
    rank = len(windows)
    space = (*node.output.shape[2:], gradient.shape[0], *gradient.shape[2:], gradient.shape[1])

    def terms(at: Index, x: Accessor, y: Accessor) -> list[Value]:
        tap, batch, position, channel = at[:rank], at[rank], at[rank + 1 : -1], at[-1]
        output_gradient = y[batch, channel, *position]
        k, sources = output_gradient.builder, window_sources(windows, position, tap)
        element = k.inside(sources, x.shape[2:], lambda source: x[batch, channel, *source], k.value(0, FLOAT32))
        return [output_gradient * element]

    def orders(x: Accessor, y: Accessor) -> tuple[Order, Order]:
        return tuple(range(len(space))), (*range(1, image.rank), 0)

    reduction = Reduction(
        GpuRowReduction, space, range(rank, len(space) - 1), terms, lambda row: [(row[-1], 0, *row[:rank])], orders
    )
    reads = [read_image(image), read_image(gradient)]
    return reduction.plan("depthwise weight gradient", node.output, reads, target, 2)

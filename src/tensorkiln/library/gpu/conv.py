"""Convolution and its weights' gradient, as products whose loads find each tap's pixel. Channels are last."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import Pointer
from tensorkiln.library.gpu.gemm.loops import Gemm
from tensorkiln.library.gpu.gemm.matmul import wants_depth_innermost
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.plan import Plan, Read, Source, as_stored, channels_last, innermost
from tensorkiln.ops.grad.conv import ConvWeightGradient
from tensorkiln.ops.nn.conv_pool import Window, window_sources
from tensorkiln.ops.quantized.matmul import IntegerConv
from tensorkiln.sizes import Index, Size
from tensorkiln.targets import Target

#: An image with fewer channels than this is read as it lies, since a copy would not make its loads much wider.
_FEW_CHANNELS = 8


def plan_conv(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    (image, weights, *fill), windows, groups = node.inputs, node.operator.windows, node.operator.groups
    if node.output.dtype.computed.bits != 32:
        return None
    weights = as_stored(weights)
    filters, channels = weights.shape[0] // groups, weights.shape[1]
    pixels, depth = (node.output.shape[0], *node.output.shape[2:]), (*weights.shape[2:], channels)

    def operands(group: Index, x: Source, w: Source, *padding: Source) -> tuple[Matrix, Matrix]:
        def seen(pixel: Index, step: Index) -> tuple[Pointer, Size]:
            return locate_tap(x, windows, pixel, step[:-1], group[0] * channels + step[-1])

        def weight(column: Index, step: Index) -> tuple[Pointer, Size]:
            return w.pointer((group[0] * filters + column[0], step[-1], *step[:-1])), 1

        return (
            Matrix(pixels, depth, seen, x.storage, True, padding[0][()] if padding else 0),
            Matrix((filters,), depth, weight, w.storage, innermost(w.order, w.shape) != 0),
        )

    def result_index(group: Index, pixel: Index, column: Index) -> Index:
        return (pixel[0], group[0] * filters + column[0], *pixel[1:])

    product = Gemm((groups,), pixels, (filters,), depth, operands, result_index, channels_last(image.rank))
    order = channels_last(image.rank)
    order = order if wants_depth_innermost(weights.dtype, target) else (*order[1:], 0)
    # Weights that change are read in place if that is along their filters or their channels.
    is_pointwise = sizes.product(weights.shape[2:]) == 1
    weights_read = Read(weights) if is_pointwise and not weights.is_constant else Read(weights, False, order, 1, True)
    return product.plan("conv", node.output, [read_image(image), weights_read, *map(Read, fill)], target)


def plan_weight_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), windows, groups = node.inputs, node.operator.windows, node.operator.groups
    if node.output.dtype.computed.bits != 32:
        return None
    filters, channels = node.output.shape[0] // groups, node.output.shape[1]
    pixels, columns = (gradient.shape[0], *gradient.shape[2:]), (*node.output.shape[2:], channels)

    def operands(group: Index, x: Source, y: Source) -> tuple[Matrix, Matrix]:
        def slope(row: Index, pixel: Index) -> tuple[Pointer, Size]:
            return y.pointer((pixel[0], group[0] * filters + row[0], *pixel[1:])), 1

        def seen(column: Index, pixel: Index) -> tuple[Pointer, Size]:
            return locate_tap(x, windows, pixel, column[:-1], group[0] * channels + column[-1])

        return Matrix((filters,), pixels, slope, y.storage, False), Matrix(columns, pixels, seen, x.storage, False)

    def result_index(group: Index, row: Index, column: Index) -> Index:
        return (group[0] * filters + row[0], column[-1], *column[:-1])

    product = Gemm((groups,), (filters,), columns, pixels, operands, result_index, channels_last(image.rank))
    return product.plan("conv weight gradient", node.output, [read_image(image), read_image(gradient)], target)


def read_image(image: Tensor) -> Read:
    is_thin = sizes.proves_at_most(image.shape[1], _FEW_CHANNELS - 1)
    return Read(image, order=channels_last(image.rank), dense_axes=int(not is_thin), widens=True)


def locate_tap(x: Source, windows: Sequence[Window], pixel: Index, tap: Index, channel: Size) -> tuple[Pointer, Size]:
    """Where a tap falls for a pixel of the result, and whether that is inside the image."""
    batch, places = pixel[0], pixel[1:]
    is_inside = sizes.product(map(Window.is_inside, windows, places, tap, x.shape[2:]))
    return x.pointer((batch, channel, *window_sources(windows, places, tap))), is_inside

"""Sub-pixel convolution: a 3×3 window after nearest upsampling by 2 sees only 2×2 pixels of the smaller image.

So each parity of the result's rows and columns is a convolution of that image, with sums of the weights. That takes 4/9
of the products. Colbert et al., "An Energy-Efficient Edge Computing Paradigm for Convolution-based Image Upsampling",
2021.
"""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT16, FLOAT32
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import Pointer
from tensorkiln.library.gpu.conv import read_image
from tensorkiln.library.gpu.gemm.loops import Gemm
from tensorkiln.library.gpu.gemm.matmul import gains_from_half, wants_depth_innermost
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.plan import Accessor, Plan, Read, as_stored, channels_last
from tensorkiln.ops.matching import source_of
from tensorkiln.ops.nn.resize import ResizeNearest
from tensorkiln.sizes import Index, Size
from tensorkiln.targets import Target

_SAME = ops.Window(3, before=1, after=1)
#: So many channels make a whole vector of any type.
_CHANNELS = 8


def plan_subpixel_conv(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv)
    image, weights, rank = _before_doubling(node.inputs[0]), as_stored(node.inputs[1]), len(node.operator.windows)
    filters, channels = weights.shape[:2]
    is_plain = node.operator.groups == 1 and set(node.operator.windows) == {_SAME} and channels % _CHANNELS == 0
    if not (image and is_plain and weights.is_constant and weights.dtype.computed is FLOAT32):
        return None
    # Sums are rounded once, from the weights as they were before any downcast.
    is_downcast = isinstance(weights.operator, ops.Cast) and source_of(weights).dtype is FLOAT32
    exact = source_of(weights) if is_downcast else ops.cast(weights, FLOAT32)
    if weights.dtype is FLOAT16 and _largest(exact) * 2**rank > FLOAT16.limits.largest:
        return None
    pixels, depth = (image.shape[0], *image.shape[2:]), (*[2] * rank, channels)
    is_along_depth = wants_depth_innermost(weights.dtype, target)

    def operands(phase: Index, x: Accessor, w: Accessor) -> tuple[Matrix, Matrix]:
        def input_element(pixel: Index, step: Index) -> tuple[Pointer, Size]:
            source = [sum(parts) - 1 for parts in zip(pixel[1:], step[:-1], phase, strict=True)]
            return x.pointer((pixel[0], step[-1], *source)), sizes.product(map(sizes.within, source, x.shape[2:]))

        def weight(column: Index, step: Index) -> tuple[Pointer, Size]:
            return w.pointer((*phase, column[0], step[-1], *step[:-1])), 1

        right = Matrix((filters,), depth, weight, w.storage, is_along_depth)
        return Matrix(pixels, depth, input_element, x.storage, True), right

    def result_index(phase: Index, pixel: Index, column: Index) -> Index:
        return (pixel[0], column[0], *(2 * at + parity for at, parity in zip(pixel[1:], phase, strict=True)))

    gemm = Gemm((2,) * rank, pixels, (filters,), depth, operands, result_index, channels_last(image.rank))
    steps = (*range(rank + 2, 2 * rank + 2), rank + 1)
    order = (*range(rank), *((rank, *steps) if is_along_depth else (*steps, rank)))
    reads = [
        read_image(image)._replace(prefers_half=gains_from_half(weights, sizes.product(depth), target)),
        Read(ops.cast(_by_phase(exact), weights.dtype), order=order, dense_axes=1, upcasts=True),
    ]
    return gemm.plan("sub-pixel conv", node.output, reads, target)


def _before_doubling(image: Tensor) -> Tensor | None:
    """The smaller image, if this one repeats each of its pixels once along every axis."""
    axes = set(range(2, image.rank))
    while axes and image.node and isinstance(resize := image.operator, ResizeNearest):
        (image,) = image.node.inputs
        if resize.axis not in axes or tuple(resize.mapping) != (2 * image.shape[resize.axis], 1, 0, 2):
            return None
        axes.remove(resize.axis)
    return None if axes else image


def _by_phase(weights: Tensor) -> Tensor:
    """With an axis in front for each parity. Taps that fall on one pixel are added up."""
    summed = weights
    for axis in range(-1, 1 - weights.rank, -1):
        first, middle, last = (ops.narrow(summed, summed.rank + axis, tap, 1) for tap in range(3))
        phases = [first, ops.add(middle, last)], [ops.add(first, middle), last]
        summed = ops.stack([ops.concat(taps, summed.rank + axis) for taps in phases], 0)
    return summed


def _largest(weights: Tensor) -> float:
    array = ops.value_of(weights)
    return float(max(array.max(initial=0), -array.min(initial=0)))

"""Direct convolution of layers too thin for a GEMM: small groups, stems of few channels and heads of few filters.

All three slide a window along runs of pixels. They differ in what a vector holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Value, Variable, shuffle
from tensorkiln.library.cpu.conv.implicit_gemm import fill_of
from tensorkiln.library.cpu.conv.sliding_window import Run, each_run, run_length
from tensorkiln.library.cpu.gemm.microkernels import CACHE_LINE
from tensorkiln.library.cpu.partition import Chunk
from tensorkiln.library.depthwise import is_unrollable
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Prefetching, Read, channels_last, row_major
from tensorkiln.ops.quantized.matmul import MAX_EXACT_PRODUCTS, IntegerConv
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Size, ceil_divide, guess, minimum, round_up
from tensorkiln.targets import Target

#: The channels of a group that lies within one vector. A larger one is better off as a GEMM.
_GROUP_SIZES = (1, 2, 4, 8)
#: The filters that a task takes at a time, so that their taps and a run's inputs fit into L1.
_MAX_BLOCK = 64
#: How far ahead the results are prefetched.
_PREFETCH_ELEMENTS = 1024
#: Beyond these, a GEMM is as fast: a stem's channels and products for each output, and a head's filters.
_MAX_STEM_CHANNELS, _MAX_STEM_DEPTH, _MAX_HEAD_FILTERS = 4, 100, 4


def plan_depthwise(node: Node, target: Target) -> Plan | None:
    """Each lane is a channel. In a small group the filters' sums go round its lanes, and so meet each of its channels.

    A block-diagonal GEMM would multiply by zeros, and thereby carry a NaN or an infinity into other groups.
    """
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    (image, weights), channels = node.inputs[:2], node.output.shape[1]
    group, *_ = depth = weights.shape[1:]
    if not isinstance(group, int) or group not in _GROUP_SIZES or group * FLOAT32.itemsize > target.vector_bytes:
        return None
    is_depthwise = node.operator.groups > 1 and node.operator.groups * group == channels == image.shape[1]
    is_exact = image.dtype.computed is FLOAT32
    if isinstance(node.operator, IntegerConv):
        # Eight-bit integers are multiplied as floats.
        is_exact = sizes.proves_at_most(sizes.product(depth), MAX_EXACT_PRODUCTS)
    if not is_depthwise or not is_exact or not is_unrollable(node.operator.windows[-1]):
        return None
    if not isinstance(channels, int) or not channels:
        return None
    read = Read(image, order=channels_last(image.rank), dense_axes=1, upcasts=True)
    kind = "int8 " * isinstance(node.operator, IntegerConv) + ("depthwise conv" if group == 1 else "conv")

    def rotate(k: KernelBuilder, channel: Size, sums: Sequence[Variable]) -> Iterator[tuple[Size, Size]]:
        for step in k.loop(group):
            yield channel, step
            for total in sums if group > 1 else ():
                held = total.get()
                total.set(shuffle(held, held, [lane - lane % group + (lane + 1) % group for lane in range(k.lanes)]))

    return _plan_along_filters(node, target, kind, read, _diagonals(weights, group), rotate)


def _diagonals(weights: Tensor, group: int) -> Tensor:
    """At `[channel, step]`, the weights on that channel of the filter which lies so many steps further in its group."""
    if group == 1:
        return weights
    channel, step = np.indices((group, group)).reshape(2, -1)
    squares = ops.reshape(weights, (weights.shape[0] // group, group * group, *weights.shape[2:]))
    return ops.reshape(ops.take(squares, ops.constant((channel + step) % group * group + channel), 1), weights.shape)


def plan_stem(node: Node, target: Target) -> Plan | None:
    """Each lane is a filter, and inputs are broadcast. So an image is read as it lies, with no padded copy."""
    if not (shape := _plain_shape(node)):
        return None
    assert isinstance(node.operator, ops.Conv)
    (filters, channels, *taps), window, image = shape, node.operator.windows[-1], node.inputs[0]
    is_shallow = channels <= _MAX_STEM_CHANNELS and channels * guess(sizes.product(taps)) <= _MAX_STEM_DEPTH
    shares_loads = window.dilation == 1 and window.stride < taps[-1]
    if not is_shallow or not shares_loads or filters <= _MAX_HEAD_FILTERS:
        return None
    read = Read(image, order=channels_last(image.rank), upcasts=True)
    return _plan_along_filters(
        node, target, "conv", read, node.inputs[1], lambda k, *_: ((each, each) for each in k.loop(channels))
    )


def plan_head(node: Node, target: Target) -> Plan | None:
    """Each lane sums some of the channels. Adding up a run's lanes leaves one pixel in each, for the epilogue."""
    if not (shape := _plain_shape(node)):
        return None
    assert isinstance(node.operator, ops.Conv)
    (filters, channels, *_), (image, weights), windows = shape, node.inputs, node.operator.windows
    lanes, width = target.vector_bytes // FLOAT32.itemsize, node.output.shape[-1]
    if filters > min(_MAX_HEAD_FILTERS, lanes // 2) or channels < lanes or sizes.proves_at_most(width, lanes // 2):
        return None
    depth = sizes.product(weights.shape[1:])

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, taps: Accessor, zeros: Accessor) -> None:
        store, results = epilogue(row_major(image.rank)), k.scratch(FLOAT32, lanes)
        for batch, position, pixels, _ in each_run(k, node.output.shape, windows, lanes, 1, filters * depth):
            run = Run(k, windows, x, zeros, True, batch, position, pixels, lanes)
            for filter in k.loop(filters):
                for is_at_edge in run.cases():
                    sums = [k.variable(0, FLOAT32, lanes=lanes) for _ in range(lanes)]
                    for channel in k.vectors(channels):
                        run.accumulate(sums, is_at_edge, channel, lambda tap: taps[filter, channel, *tap])
                    results.store(0, _sum_lanes([total.get() for total in sums]))
                with k.vector(active=pixels.count) as lane:
                    store((batch, filter, *position, k.let(pixels.start + lane, below=width)), results.load(0, lanes))

    reads = [
        Read(image, order=channels_last(image.rank), dense_axes=1, upcasts=True),
        Read(weights, order=channels_last(image.rank), dense_axes=1),
        Read.dense(ops.broadcast_to(fill_of(node), [channels])),
    ]
    return Plan("conv", reads, build, 2 * depth * node.output.count)


def _plain_shape(node: Node) -> tuple[int, ...] | None:
    """The weights' shape, if it is known, and the convolution is in fp32, of one group and can be unrolled."""
    assert isinstance(node.operator, ops.Conv)
    image, weights = node.inputs
    is_known = all(isinstance(size, int) and size for size in weights.shape)
    is_plain = node.operator.groups == 1 and image.dtype.computed is FLOAT32
    return numbers(weights.shape) if is_known and is_plain and is_unrollable(node.operator.windows[-1]) else None


def _sum_lanes(vectors: Sequence[Value]) -> Value:
    """As many vectors as lanes become one, which holds the sum of each."""
    while len(vectors) > 1:
        even, odd = (range(start, 2 * vectors[0].lanes, 2) for start in (0, 1))
        vectors = [shuffle(a, b, even) + shuffle(a, b, odd) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _plan_along_filters(
    node: Node,
    target: Target,
    kind: str,
    image: Read,
    weights: Tensor,
    channels_of: Callable[[KernelBuilder, Size, Sequence[Variable]], Iterator[tuple[Size, Size]]],
) -> Plan:
    """`channels_of` loops over the channels that a filter reads, as the image and the weights number them."""
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    windows, result, fill = node.operator.windows, node.output, fill_of(node)
    filters, width, depth = numbers([result.shape[1]])[0], result.shape[-1], sizes.product(weights.shape[1:])
    length, line = run_length(target, width), CACHE_LINE // FLOAT32.itemsize
    block = min(guess(round_up(ceil_divide(filters, ceil_divide(filters, _MAX_BLOCK)), line)), filters)
    # Counted in whole vectors if there are only such, a short last block needs no masks.
    grain = line if filters % line == 0 else 1

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, taps: Accessor, padding: Accessor) -> None:
        store, results = epilogue(channels_last(result.rank)), k.scratch(FLOAT32, length * block)
        for batch, position, pixels, number in each_run(
            k, result.shape, windows, length, -(-filters // block), block * depth
        ):
            run = Run(k, windows, x, padding, ops.number_in(fill) == 0, batch, position, pixels, length)
            count = grain * minimum(block // grain, (filters - number * block) // grain)
            own = Chunk(number * block, count if filters % block else block)
            for is_at_edge in run.cases():
                for offset in k.vectors(own.count):
                    filter = k.let(own.start + offset, below=filters)
                    sums = [k.variable(0, FLOAT32) for _ in range(length)]
                    for channel, in_filter in channels_of(k, filter, sums):
                        run.accumulate(sums, is_at_edge, channel, lambda tap: taps[filter, in_filter, *tap])
                    for place, total in enumerate(sums):
                        results[place * block + offset] = total.get()
            for pixel in k.loop(pixels.count):
                at = k.let(pixels.start + pixel, below=width)
                for offset in k.vectors(own.count):
                    index = batch, k.let(own.start + offset, below=filters), *position, at
                    # Stores come in bursts, which would wait for a large map's memory.
                    if isinstance(store, Prefetching) and filters <= _MAX_BLOCK:
                        store.prefetch((*index[:-1], at + _PREFETCH_ELEMENTS // filters))
                    store(index, results[pixel * block + offset].to(result.dtype.computed))

    is_integer = isinstance(node.operator, IntegerConv)
    reads = [
        image,
        Read(ops.cast(weights, FLOAT32) if is_integer else weights, order=(*range(1, result.rank), 0), dense_axes=1),
        Read.dense(ops.broadcast_to(fill, [filters])),
    ]
    return Plan(kind, reads, build, 2 * depth * result.count)

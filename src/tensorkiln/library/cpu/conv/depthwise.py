"""Depthwise convolution: vectors run along the channels, and a run of neighbouring pixels shares its loads."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.library.cpu.conv.implicit_gemm import fill_of
from tensorkiln.library.cpu.partition import Chunk, parallel_for
from tensorkiln.library.depthwise import accumulate_row, is_unrollable
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last
from tensorkiln.ops.nn.conv_pool import Window, visit_taps, window_sources
from tensorkiln.ops.quantized.matmul import IntegerConv
from tensorkiln.sizes import Index, Size, ceil_divide
from tensorkiln.targets import Target

#: Pixels in a run: enough independent sums to hide the latency of two multiply-add units.
_RUN = 8
#: Eight-bit integers are multiplied as floats, which hold a sum of this many of their products exactly.
_MAX_INTEGER_TAPS = 512


def plan_depthwise(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv | IntegerConv)
    (image, weights), (*outer_windows, window) = node.inputs[:2], node.operator.windows
    batches, channels, *outer_space, width = node.output.shape
    is_depthwise = node.operator.groups == channels == image.shape[1] != 1
    taps, length = sizes.product(weights.shape[2:]), image.shape[-1]
    is_integer = isinstance(node.operator, IntegerConv)
    is_exact = sizes.proves_at_most(taps, _MAX_INTEGER_TAPS) if is_integer else image.dtype.computed is FLOAT32
    if not is_depthwise or not is_exact or not is_unrollable(window) or not isinstance(channels, int):
        return None
    fill, space = fill_of(node), image.shape[2:-1]
    is_padded_with_zeros = ops.number_in(fill) == 0

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, filters: Accessor, padding: Accessor) -> None:
        store = epilogue(channels_last(image.rank))
        results = k.scratch(FLOAT32, _RUN * channels)

        runs = (batches, *outer_space, ceil_divide(width, _RUN))
        for batch, *position, run in parallel_for(k, runs, _RUN * channels * taps):
            pixels = Chunk.of(run, _RUN, width)

            def lines() -> Iterator[tuple[Index, Size]]:
                """The lines of the window that matter, and whether each is inside. Padding of zeros does not."""
                if is_padded_with_zeros:
                    yield from ((tap, 1) for tap in visit_taps(k, outer_windows, tuple(position), space))
                    return
                for tap in k.loops([each.size for each in outer_windows]):
                    yield tap, sizes.product(map(Window.is_inside, outer_windows, position, tap, space))

            def convolve(is_at_edge: bool) -> None:
                for channel in k.vectors(channels):
                    sums = [k.variable(0, FLOAT32) for _ in range(_RUN)]
                    for tap, is_inside in lines():
                        line = (batch, channel, *window_sources(outer_windows, tuple(position), tap))

                        def load(offset: int) -> Value:
                            at = window.source(pixels.start, 0) + offset
                            if not is_at_edge:
                                return x[*line, at].to(FLOAT32)
                            own = x.pointer((*line[:1], 0, *line[2:], at)).integer
                            is_own = k.value(is_inside * sizes.within(at, length), BOOL)
                            source = k.pointer(where(is_own, own, padding.pointer((0,)).integer), x.storage)
                            return source[channel].to(FLOAT32)

                        accumulate_row(window, sums, load, lambda last: filters[channel, 0, *tap, last])
                    for pixel, total in enumerate(sums):
                        results[pixel * channels + channel] = total.get()

            is_interior = sizes.at_most(0, window.source(pixels.start, 0))
            is_interior *= sizes.less(window.source(pixels.start + _RUN - 1, window.size - 1), length)
            for corner in () if is_padded_with_zeros else ([0] * len(position), [w.size - 1 for w in outer_windows]):
                is_interior *= sizes.product(map(Window.is_inside, outer_windows, position, corner, space))
            with k.when(is_interior), k.confined():
                convolve(is_at_edge=False)
            with k.otherwise(), k.confined():
                convolve(is_at_edge=True)
            for pixel in k.loop(pixels.count):
                at = k.let(pixels.start + pixel, below=width)
                for channel in k.vectors(channels):
                    store(
                        (batch, channel, *position, at),
                        results[pixel * channels + channel].to(node.output.dtype.computed),
                    )

    reads = [
        Read(image, order=channels_last(image.rank), dense_axes=1, upcasts=True),
        Read(ops.cast(weights, FLOAT32) if is_integer else weights, order=(*range(1, image.rank), 0), dense_axes=1),
        Read.dense(ops.broadcast_to(fill, [channels])),
    ]
    return Plan("int8 " * is_integer + "depthwise conv", reads, build, 2 * taps * node.output.count)

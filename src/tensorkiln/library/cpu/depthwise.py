"""Depthwise convolution: vectors run along the channels, and a run of neighbouring pixels shares its loads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, Variable, multiply_add, where
from tensorkiln.library.cpu.work import Span, share_out
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, channels_last
from tensorkiln.ops.windows import Window, visit_taps, window_sources
from tensorkiln.sizes import ceil_divide
from tensorkiln.targets import Target

#: Pixels in a run: enough independent sums to hide the latency of two multiply-add units.
_RUN = 8
#: The last axis of the window is unrolled.
_WIDEST_WINDOW = 32


def plan_depthwise(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ops.Conv)
    (image, weights), (*outer_windows, window) = node.inputs, node.operator.windows
    batches, channels, *outer_space, width = node.output.shape
    is_depthwise = node.operator.groups == channels == image.shape[1] != 1
    if not is_depthwise or image.dtype.computed is not FLOAT32 or not sizes.proves_at_most(window.size, _WIDEST_WINDOW):
        return None
    if not isinstance(window.size, int) or not isinstance(channels, int):
        return None
    taps, length = sizes.product(weights.shape[2:]), image.shape[-1]

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, filters: Source, zeros: Source) -> None:
        store = epilogue(channels_last(image.rank))
        results = k.scratch(FLOAT32, _RUN * channels)

        for batch, *places, run in share_out(
            k, (batches, *outer_space, ceil_divide(width, _RUN)), _RUN * channels * taps
        ):
            pixels = Span.of(run, _RUN, width)

            def convolve(is_at_edge: bool) -> None:
                for channel in k.vectors(channels):
                    sums = [k.variable(0, FLOAT32) for _ in range(_RUN)]
                    for tap in visit_taps(k, outer_windows, tuple(places), image.shape[2:-1]):
                        line = (batch, channel, *window_sources(outer_windows, tuple(places), tap))

                        def load(offset: int) -> Value:
                            at = window.source(pixels.start, 0) + offset
                            if not is_at_edge:
                                return x[*line, at]
                            own = x.pointer((*line[:1], 0, *line[2:], at)).integer
                            source = where(k.value(sizes.within(at, length), BOOL), own, zeros.pointer((0,)).integer)
                            return k.pointer(source, x.dtype)[channel]

                        _slide(window, sums, load, lambda last: filters[channel, 0, *tap, last])
                    for pixel, total in enumerate(sums):
                        results[pixel * channels + channel] = total.get()

            is_clear = sizes.at_most(0, window.source(pixels.start, 0))
            is_clear *= sizes.less(window.source(pixels.start + _RUN - 1, window.size - 1), length)
            with k.when(is_clear), k.confined():
                convolve(is_at_edge=False)
            with k.otherwise(), k.confined():
                convolve(is_at_edge=True)
            for pixel in k.loop(pixels.count):
                at = k.let(pixels.start + pixel, below=width)
                for channel in k.vectors(channels):
                    store((batch, channel, *places, at), results[pixel * channels + channel])

    reads = [
        Read(image, order=channels_last(image.rank), dense_axes=1),
        Read(weights, order=(*range(1, image.rank), 0), dense_axes=1),
        Read.dense(ops.constant(np.zeros(channels, image.dtype.numpy))),
    ]
    return Plan("depthwise conv", reads, build, 2 * taps * node.output.count)


def _slide(window: Window, sums: list[Variable], load: Callable[[int], Value], weight: Callable[[int], Value]) -> None:
    """Add one line of the window to each sum, loading each input and each weight once."""
    assert isinstance(window.size, int)
    weights = [weight(tap) for tap in range(window.size)]
    users: dict[int, list[tuple[Variable, Value]]] = {}
    for pixel, total in enumerate(sums):
        for tap, factor in enumerate(weights):
            users.setdefault(pixel * window.stride + tap * window.dilation, []).append((total, factor))
    for offset in sorted(users):
        seen = load(offset)
        for total, factor in users[offset]:
            total.set(multiply_add(seen, factor, total.get()))

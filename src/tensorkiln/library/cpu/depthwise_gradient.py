"""The gradient of a depthwise convolution's weights. Vectors run along the channels, and each tap sweeps a line."""

from __future__ import annotations

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, multiply_add
from tensorkiln.library.cpu.outer import clear
from tensorkiln.library.cpu.parts import Parts
from tensorkiln.library.cpu.work import Span, locate, share_out, wide_lanes
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, channels_last
from tensorkiln.ops.gradients import ConvWeightGradient
from tensorkiln.ops.windows import visit_taps, window_sources
from tensorkiln.sizes import ceil_divide
from tensorkiln.targets import Target

_FEWEST_PART_LINES = 16
#: A task takes up to this many channels, so that it reads long runs of memory.
_BLOCK = 512


def plan_depthwise_gradient(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, ConvWeightGradient)
    (image, gradient), (*outer_windows, window) = node.inputs, node.operator.windows
    (batch, channels, *outer_space, width), window_shape = gradient.shape, node.output.shape[2:]
    if not node.operator.groups == channels == image.shape[1] != 1 or image.dtype.computed is not FLOAT32:
        return None
    lines, taps, block = (batch, *outer_space), sizes.product(window_shape), sizes.minimum(channels, _BLOCK)
    parts = Parts.of(node.output.type, sizes.product(lines), _FEWEST_PART_LINES, ceil_divide(channels, block))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, gradients: Source) -> None:
        store, sums = parts.store_transposed(k, epilogue), k.scratch(FLOAT32, taps * block)
        for part, number in share_out(k, (parts.count, ceil_divide(channels, block)), parts.length * width * block):
            span, own = parts.span(part), Span.of(number, block, channels)
            clear(k, sums, taps * block)
            for step in k.loop(span.count):
                sample, *places = locate(k, span.start + step, lines)
                for member in k.vectors(own.count, lanes=wide_lanes(k, channels)):
                    channel = k.let(own.start + member, below=channels)
                    for outer in visit_taps(k, outer_windows, tuple(places), x.shape[2:-1]):
                        line = (sample, channel, *window_sources(outer_windows, tuple(places), outer))
                        for tap in k.loop(window.size):
                            first, stop = (
                                ceil_divide(edge - window.source(0, tap), window.stride) for edge in (0, x.shape[-1])
                            )
                            total = k.variable(0, FLOAT32)
                            for at in k.loop(sizes.minimum(stop, width), start=sizes.maximum(first, 0)):
                                seen = x[*line, window.source(at, tap)]
                                total.set(multiply_add(seen, gradients[sample, channel, *places, at], total.get()))
                            sums[sizes.flatten((*outer, tap), window_shape) * block + member] += total.get()
            store(part, own, Span(0, taps), sums, block)

    reads = [Read(x, order=channels_last(x.rank), dense_axes=1, widens=True) for x in node.inputs]
    return Plan("depthwise weight gradient", reads, build, 2 * taps * gradient.count, parts.split)

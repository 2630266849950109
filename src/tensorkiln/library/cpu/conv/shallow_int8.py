"""Weight-stationary convolution of eight-bit integers, for layers that sum only a few words for each result.

A GEMM's microkernel would spend longer on starting and on storing its tile than on multiplying. Here the weights stay
in registers while pixels pass, and each sum goes straight into the epilogue.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT8, INT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.conv.sliding_window import run_within
from tensorkiln.library.cpu.gemm.microkernels import selection
from tensorkiln.library.cpu.gemm.microkernels.x86 import VPDPBUSD
from tensorkiln.library.cpu.gemm.packing import pad_axis
from tensorkiln.library.cpu.partition import Chunk, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last
from tensorkiln.ops.nn.conv_pool import margins, unpadded, window_sources
from tensorkiln.ops.quantized.matmul import IntegerConv
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import ceil_divide, minimum
from tensorkiln.targets import Target

_WORD = VPDPBUSD.word
#: With more words than this, a GEMM's tile is as fast.
_MAX_WORDS = 12
#: Those that the epilogue's constants and intermediate values need.
_RESERVED_REGISTERS = 12
#: Each vector of filters has a copy of the epilogue.
_MAX_VECTORS = 3
#: Of a task's results, which stay in L1 while each group of filters fills in its part.
_TASK_BYTES = 12 * 1024


def plan_shallow_integer_conv(node: Node, target: Target) -> Plan | None:
    assert isinstance(node.operator, IntegerConv)
    (image, weights, fill), windows, result = node.inputs, node.operator.windows, node.output
    is_known = all(isinstance(size, int) and size for size in weights.shape)
    if VPDPBUSD not in selection.microkernels_for(target, INT8) or not is_known or node.operator.groups > 1:
        return None
    filters, channels, *window_shape = numbers(weights.shape)
    lanes, words = target.vector_bytes // _WORD, math.prod(window_shape) * -(-channels // _WORD)
    room = (target.vector_registers - _RESERVED_REGISTERS) // words
    if words > _MAX_WORDS or not room:
        return None
    needed = -(-filters // lanes)
    vectors = max(count for count in range(1, min(room, _MAX_VECTORS) + 1) if needed % count == 0)
    batches, _, *planes, width = result.shape
    length = run_within(width, max(_TASK_BYTES // filters, lanes))

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, taps: Accessor) -> None:
        store, units = epilogue(channels_last(result.rank)), (batches, *planes, ceil_divide(width, length))
        for batch, *position, run in parallel_for(k, units, minimum(length, width) * filters * words):
            pixels = Chunk.of(run, length, width)
            for group in k.loop(needed // vectors):
                firsts = [(group * vectors + vector) * lanes for vector in range(vectors)]
                factors = [
                    [taps.pointer((word, first, 0)).as_type(INT32).load(0, lanes) for first in firsts]
                    for word in range(words)
                ]
                for pixel in k.loop(pixels.count):
                    at = (*position, k.let(pixels.start + pixel, below=width))
                    sums = [k.constant(0, INT32, lanes)] * vectors
                    places = np.ndindex(*window_shape, words // math.prod(window_shape))
                    for (*tap, word), row in zip(places, factors, strict=True):
                        source = x.pointer((batch, word * _WORD, *window_sources(unpadded(windows), at, tuple(tap))))
                        inputs = source.as_type(INT32)[0].splat(lanes)
                        sums = [VPDPBUSD.add(inputs, factor, total) for factor, total in zip(row, sums, strict=True)]
                    for first, total in zip(firsts, sums, strict=True):
                        is_ragged = filters % lanes and first is firsts[-1]
                        with k.vector(lanes, active=minimum(filters - first, lanes) if is_ragged else None) as lane:
                            store((batch, k.let(first + lane, below=filters), *at), total)

    padded = ops.pad(pad_axis(image, 1, _WORD), *margins(windows), fill)
    by_word = ops.transpose(pad_axis(pad_axis(weights, 1, _WORD), 0, lanes), channels_last(image.rank))
    reads = [
        Read(padded, order=channels_last(image.rank), dense_axes=1),
        Read.dense(ops.transpose(ops.reshape(by_word, (needed * lanes, words, _WORD)), (1, 0, 2))),
    ]
    return Plan("int8 conv", reads, build, 2 * sizes.product(weights.shape[1:]) * result.count)

"""Convolution as a stencil: with few channels and few filters, as in an image filter, only pixels fill a vector."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.partition import Chunk, parallel_indices
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.ops.nn.conv_pool import margins, unpadded
from tensorkiln.targets import Target

#: With more channels or filters than this, those fill enough of a vector.
_MAX_PLANES = 4
#: So many vectors are summed side by side, to hide the latency of a multiply-add.
_VECTORS = 4
#: A longer line is shared among tasks.
_SEGMENT = 1024


def plan_stencil(node: Node, target: Target) -> Plan | None:
    """The image is padded first, which is little work beside that of the taps, and leaves their loops with no tests."""
    assert isinstance(node.operator, ops.Conv)
    (image, weights), windows, (batches, filters, *outer, width) = node.inputs, node.operator.windows, node.output.shape
    if image.dtype.computed is not FLOAT32 or not all(
        sizes.proves_at_most(n, _MAX_PLANES) for n in (image.shape[1], filters)
    ):
        return None
    if windows[-1].stride > 2 or sizes.proves_at_most(width, target.vector_bytes // FLOAT32.itemsize - 1):
        return None
    conv, depth = replace(node.operator, windows=unpadded(windows)), sizes.product(weights.shape[1:])

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, taps: Accessor) -> None:
        store = epilogue(row_major(image.rank))
        units = (batches, *outer, sizes.ceil_divide(width, _SEGMENT), filters)
        for batch, *line, segment, filter in parallel_indices(k, units, sizes.minimum(width, _SEGMENT) * depth):
            pixels = Chunk(0, width) if units[-2] == 1 else Chunk.of(segment, _SEGMENT, width)
            for pixel in k.peeled_vectors(pixels.count, _VECTORS * k.width):
                index = batch, filter, *line, k.let(pixels.start + pixel, below=width)
                store(index, conv.element(k, index, x, taps))

    padded = ops.pad(image, *margins(windows))
    reads = [Read(padded, order=row_major(image.rank), dense_axes=1, upcasts=True), Read(weights)]
    return Plan("conv", reads, build, 2 * depth * node.output.count)

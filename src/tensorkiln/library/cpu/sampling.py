"""Weighted gathers whose positions all channels share: RoI align, grid sampling and deformable convolution."""

from __future__ import annotations

from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.partition import parallel_vectors
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, channels_last
from tensorkiln.ops.nn.resize import WeightedGather
from tensorkiln.sizes import guess
from tensorkiln.targets import Target


def plan_sampling(node: Node, target: Target) -> Plan | None:
    """With channels last, positions are scalars and each tap is a plain load. That repays a copy of the image."""
    gather, (image, *tables), shape = node.operator, node.inputs, node.output.shape
    assert isinstance(gather, WeightedGather)
    if image.rank < 3 or len(gather.axes) < 2 or 1 in gather.axes or any(table.shape[2] != 1 for table in tables):
        return None
    if guess(shape[1]) < target.vector_bytes // 8:
        return None
    order, cost = channels_last(len(shape)), gather.cost(*(tensor.type for tensor in node.inputs))

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store = epilogue(order)
        for index in parallel_vectors(k, shape, order, guess(cost)):
            store(index, gather.element(k, index, *sources))

    reads = [Read(image, order=channels_last(image.rank), dense_axes=1, upcasts=True), *map(Read, tables)]
    return Plan("sampling", reads, build, cost * node.output.count)
